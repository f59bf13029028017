"""What goes wrong with devices."""


class DeviceError(RuntimeError):
    """A device is missing or broken, or tensors on different devices met in one op."""
