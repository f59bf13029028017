"""Memory shared with other libraries, through DLPack. adjoin reads it, and never writes to it or moves it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import ALIGNMENT, HOST, Finalized, Sharing
from adjoin.core import dtypes
from adjoin.core.capsules import VERSION, Exposed
from adjoin.core.device import Device, devices
from adjoin.core.device import device as find_device
from adjoin.core.graph import TraceError
from adjoin.core.modes import modes, untraced
from adjoin.core.tensor import Tensor
from adjoin.core.value import Borrowed, Spec, Storage, Value
from adjoin.ops import bounds
from adjoin.ops.host import asarray
from adjoin.ops.views import duplicate, flip

_PINNED_HOST = 3


def _lend(storage: Storage, device: Device) -> Finalized:
    """Keeps a storage alive and marks it as shared, for as long as another library holds the result."""
    loan = Finalized()
    loans = storage.shared = storage.shared or []
    loans += [storage]  # not `append`, since Ctrl-C can follow any call
    loan.finalizer = loans.pop
    if storage.home:  # compiled functions go on writing there
        storage.home.vacate(device)
    return loan


def _refuse_tracing(op: str) -> None:
    if modes.tracer is not None and not modes.tracer.has_data:
        raise TraceError(f"{op}: a compiled function cannot share memory; do that before or after the call")


def sharing_of(x: Tensor) -> Sharing:
    if x.device.backend.sharing is None:
        raise BufferError(f"__dlpack__: device {x.device} cannot share its memory; copy it with .numpy()")
    return x.device.backend.sharing


def _exposed(array: NDArray[Any]) -> Exposed:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    dtype = dtypes.from_numpy(array.dtype)
    return Exposed(array.ctypes.data, array.shape, strides, dtype, not array.flags.writeable, array)


def export(
    x: Tensor,
    stream: int | None,
    version: tuple[int, int] | None,
    place: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """See `Tensor.__dlpack__`."""
    _refuse_tracing("__dlpack__")
    own, versioned = x.device.backend.sharing, version is not None and version[0] >= VERSION[0]
    if place is not None and (own is None or tuple(place) != own.device):
        if tuple(place) != HOST or copy is False:
            raise BufferError(f"__dlpack__: memory on {x.device} cannot be shared with DLPack device {place}")
        return _exposed(x.numpy()).capsule(HOST, versioned, copied=True)
    sharing = sharing_of(x)
    with untraced():
        value = duplicate(x)._value if copy else x._value
    bounds.report(x.device)
    spec, storage, loan = value.spec, value.source, _lend(value.source, x.device)
    address, held = sharing.lend(value.buffer, stream, loan)
    readonly = isinstance(storage, Borrowed) and storage.readonly
    first = address + spec.skew * spec.dtype.itemsize
    exposed = Exposed(first, spec.shape, spec.strides, spec.dtype, readonly, held)
    return exposed.capsule(sharing.device, versioned, copied=bool(copy))


def _device_at(place: tuple[int, int], likely: Device) -> Device | None:
    """The device whose memory DLPack calls `place`. Others are opened only if it is not the `likely` one."""

    def others() -> Iterator[Device]:
        for first in devices():
            if first.backend.sharing and first.backend.sharing.device[0] == place[0]:
                yield find_device(f"{first.name}:{place[1]}")

    candidates = itertools.chain([likely], others())
    return next((d for d in candidates if d.backend.sharing and d.backend.sharing.device == place), None)


def _request(x: Any, stream: int | None) -> Exposed:
    try:
        capsule = x.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # from before DLPack had versions
        capsule = x.__dlpack__(stream=stream)
    return Exposed.of(capsule)


def _obstacle(exposed: Exposed) -> str | None:
    """What keeps a tensor from having this very memory, if anything does."""
    if 0 in exposed.shape:
        return None
    if exposed.address % exposed.dtype.itemsize:
        return "unaligned data"
    return "a negative stride" if _backwards(exposed) else None


def _backwards(exposed: Exposed) -> list[int]:
    return [axis for axis, stride in enumerate(exposed.strides) if stride < 0 and exposed.shape[axis] > 1]


def _borrow(exposed: Exposed, device: Device) -> Tensor:
    shape, dtype, sharing = exposed.shape, exposed.dtype, device.backend.sharing
    assert sharing
    if dtype not in device.backend.dtypes:
        raise TypeError(f"device {device} has no {dtype}")
    if 0 in shape:
        return asarray(np.empty(shape, dtype.numpy), device=device)
    if exposed.address % dtype.itemsize:
        raise BufferError(f"from_dlpack: this {dtype} data on {device} is not aligned; copy it first")
    if axes := _backwards(exposed):
        lowest = exposed.address + sum((shape[a] - 1) * exposed.strides[a] for a in axes) * dtype.itemsize
        forwards = dataclasses.replace(exposed, address=lowest, strides=tuple(map(abs, exposed.strides)))
        return flip(_borrow(forwards, device), axis=axes)
    lead = exposed.address % ALIGNMENT
    spec = Spec(shape, dtype, device, exposed.strides, lead // dtype.itemsize)
    size = spec.span * dtype.itemsize
    buffer = sharing.borrow(exposed.address - lead, size, exposed.owner)
    return Tensor(Value(spec, Borrowed(buffer, size, exposed.readonly)))


def _from_host(op: str, array: NDArray[Any], target: Device | None, copy: bool | None) -> Tensor:
    device = target or _device_at(HOST, find_device()) or find_device()
    exposed, sharing = _exposed(array), device.backend.sharing
    if sharing is None or sharing.device != HOST:
        obstacle: str | None = f"moving host data to {device}"
    elif not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        obstacle = "this array's byte order or layout"
    else:
        obstacle = _obstacle(exposed)
    _refuse_copy(op, obstacle, copy)
    return asarray(array, device=device) if copy or obstacle else _borrow(exposed, device)


def _refuse_copy(op: str, obstacle: str | None, copy: bool | None) -> None:
    if obstacle and copy is False:
        raise ValueError(f"{op}: {obstacle} needs a copy, but copy=False")


def _by_way_of_host(
    op: str, x: Any, place: tuple[int, int], target: Device | None, copy: bool | None
) -> Tensor:
    """For memory that no installed device can read: its owner is asked for a copy on the host."""
    try:
        capsule = x.__dlpack__(max_version=VERSION, dl_device=HOST, copy=copy)
    except (TypeError, ValueError, BufferError) as error:
        raise BufferError(
            f"{op}: no installed device can read the memory of DLPack device {place}"
        ) from error
    exposed = Exposed.of(capsule)
    if exposed.device != HOST:
        raise BufferError(f"{op}: asked for host memory, {type(x).__name__} gave that of {exposed.device}")
    return _from_host(op, exposed.bits().view(exposed.dtype.numpy), target, copy)


def adopt(op: str, x: Any, target: Device | None, copy: bool | None) -> Tensor:
    """`from_dlpack` of what is not a tensor, with errors in the name of `op`."""
    _refuse_tracing(op)
    if not hasattr(x, "__dlpack__"):  # only with copy=False, which a Python buffer can meet
        try:
            x = np.asarray(memoryview(x))
        except TypeError:
            raise ValueError(f"{op}: a {type(x).__name__} needs a copy, but copy=False") from None
    if isinstance(x, np.ndarray):  # directly, since NumPy does not export bfloat16
        return _from_host(op, x, target, copy)
    kind, number = map(int, x.__dlpack_device__())
    if kind in (HOST[0], _PINNED_HOST):
        exposed = _request(x, None)
        return _from_host(op, exposed.bits().view(exposed.dtype.numpy), target, copy)
    device = _device_at((kind, number), target or find_device())
    if device is None or device.backend.sharing is None:
        return _by_way_of_host(op, x, (kind, number), target, copy)
    exposed, target = _request(x, device.backend.sharing.stream()), target or device
    _refuse_copy(op, _obstacle(exposed) if target is device else f"moving from {device} to {target}", copy)
    tensor = _borrow(exposed, device)
    return tensor.to(target) if copy or target is not device else tensor


def from_dlpack(x: Any, /, *, device: Device | str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of another library's array, on the device where that is, or on `device`.

    It copies only if it must; `copy=False` raises instead, and `copy=True` always copies. Writes by the other
    library show in the tensor. A write to the tensor first moves it to memory of its own.
    """
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; convert it with aj.asarray")
    return adopt("from_dlpack", x, None if device is None else find_device(device), copy)
