"""Devices, and the one object for each."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import adjoin as aj
from adjoin.backend import Backend, Buffer, DType, Memory, Program, Run
from adjoin.core import plugins
from adjoin.core.errors import DeviceError as DeviceError
from adjoin.core.errors import UnsupportedError
from adjoin.core.locks import new_lock
from adjoin.core.modes import modes

if TYPE_CHECKING:
    import adjoin.ops.philox
    from adjoin.core.tensor import Tensor
    from adjoin.core.value import Spec


def mixed_devices(op: str, operands: "Iterable[Spec]") -> DeviceError:
    described = ", ".join(f"{spec} on {spec.device}" for spec in operands)
    return DeviceError(
        f"{op}: the operands are on different devices: {described}; move them to one with .to(device)"
    )


def unsupported(op: str, device: "Device", lack: str) -> UnsupportedError:
    return UnsupportedError(
        f"{op}: device {device} {lack}; use another dtype or device, or let the host run it inside "
        "`with aj.allow_host_fallback():`"
    )


class Device:
    """Where tensors live and ops run. Get one from `aj.device`; `with device:` makes it the default."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name = name
        self.backend = backend
        self.has_data = not isinstance(backend, _NoData)
        # Both are ordinary tensors, made on first use, so compiled functions treat them as any state.
        self.generator: Tensor | None = None
        self.fault: Tensor | None = None
        self.lock = new_lock()
        """Held by whoever writes to either."""
        self.rng_stream = 0
        """Which of a seed's sequences it draws, so that processes with one seed or saved state differ."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.name,)

    def __deepcopy__(self, memo: object) -> "Device":
        return self

    def __enter__(self) -> "Device":
        modes.devices += (self,)
        return self

    def __exit__(self, *error: object) -> None:
        modes.devices = modes.devices[:-1]

    def require(self, op: str, dtype: DType) -> None:
        if dtype not in self.backend.dtypes and modes.host_runs is None:
            raise unsupported(op, self, f"has no {dtype}")

    def synchronize(self) -> None:
        """Waits until all work given to the device is done."""
        self.backend.synchronize()

    def memory(self) -> Memory:
        """The bytes `used` now, their `peak`, and the bytes `cached` for reuse."""
        return self.backend.memory()

    def seed(self, seed: int) -> None:
        """Restarts the device's generator."""
        aj.ops.philox.restart(self, seed)

    def rng_state(self) -> "Tensor":
        """The generator's seed and position, for `set_rng_state`."""
        return aj.ops.philox.generator(self).detach()

    def set_rng_state(self, state: "Tensor") -> None:
        """Continues from a state that `rng_state` gave, on this or any other device."""
        aj.ops.philox.restore(self, state)


class _NoData(Backend):
    """The backend of `meta`, where ops only work out shapes."""

    def allocate(self, size: int) -> None: ...

    def offset(self, buffer: Buffer, start: int) -> None: ...

    def upload(self, buffer: Buffer, data: object) -> None: ...

    def download(self, buffer: Buffer, data: object) -> None: ...

    def synchronize(self) -> None: ...

    def memory(self) -> Memory:
        return Memory(0, 0, 0)

    def link(self, program: Program, fixed: Mapping[int, Buffer]) -> Run:
        return lambda buffers: None


_opened = {"meta": Device("meta", _NoData())}
_opening = new_lock()


def _open(name: str) -> Device:
    parts = re.fullmatch(r"([^:]+)(?::(\d+))?", name)
    if not parts:
        raise DeviceError(f"{name!r} is not a device's name; these are: 'cpu', 'cuda:1', 'auto'")
    kind, index = parts[1], int(parts[2] or 0)
    name = f"{kind}:{index}" if index else kind
    with _opening:
        if name not in _opened:
            _opened[name] = Device(name, plugins.start(kind, index))
        return _opened[name]


def _survey() -> tuple[list[Device], list[str]]:
    usable, reasons = [], []
    for name in plugins.installed():
        try:
            usable.append(_open(name))
        except DeviceError as error:
            reasons.append(str(error))
    return sorted(usable, key=lambda found: -found.backend.speed), reasons


def devices() -> list[Device]:
    """The first device of each backend that works here, fastest first."""
    return _survey()[0]


@cache
def _fastest() -> Device:
    usable, reasons = _survey()
    if not usable:
        raise DeviceError("; ".join(reasons) or "no backend is installed; install one, such as adjoin-cpu")
    return usable[0]


def device(name: "str | Device | None" = None, seed: int | None = None) -> Device:
    """The one object for a device: `"cpu"`, `"cuda"`, `"cuda:1"`, `"meta"` or a plug-in's name.

    `"auto"` is the fastest that works. None is the default: the innermost `with device:` of this thread,
    else `$ADJOIN_DEVICE`, else the CPU, else the one installed. A `seed` restarts its generator.
    """
    if name is None:
        name = modes.devices[-1] if modes.devices else os.environ.get("ADJOIN_DEVICE") or _usual()
    if isinstance(name, str):
        name = _opened.get(name) or (_fastest() if name == "auto" else _open(name))
    elif not isinstance(name, Device):
        raise TypeError(f"a device must be a name such as 'cpu' or a result of aj.device, not {name!r}")
    if seed is not None:
        name.seed(seed)
    return name


def _usual() -> str:
    return "cpu" if "cpu" in plugins.installed() else "auto"
