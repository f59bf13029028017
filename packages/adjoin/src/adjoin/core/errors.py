"""What goes wrong with devices."""


class DeviceError(RuntimeError):
    """A device is missing or broken, or tensors on different devices met in one op."""


class UnsupportedError(TypeError):
    """A backend lacks an op or a dtype, and nothing that it has can stand in."""
