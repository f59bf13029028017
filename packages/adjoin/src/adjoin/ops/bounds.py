"""Bad indices. A device cannot raise, so it keeps a fault that the next read of data reports.

The fault is an ordinary tensor: 0, or the bad index and a number for the check that met it. Until it is
reported, optimizers leave their parameters alone.
"""

import zlib
from collections.abc import Callable

import numpy as np

from adjoin.core import dtypes
from adjoin.core.device import Device
from adjoin.core.modes import untraced
from adjoin.core.op import Composite
from adjoin.core.tensor import Tensor
from adjoin.core.value import download, upload
from adjoin.ops.elementwise import clip, minimum, to_dtype, where
from adjoin.ops.reductions import reduce

_CHECK_BITS = 22
_LIMIT = 2**40 - 1
_checks: dict[int, tuple[str, int]] = {}
_errors: list[Callable[[], Exception]] = []


def fault(device: Device) -> Tensor:
    """The device's fault: a 0-d tensor that is 0 while all is well."""
    with device.lock:
        if device.fault is None:
            device.fault = Tensor(upload(np.zeros((), np.int64), dtypes.int64, device))
        return device.fault


def fault_for(error: Callable[[], Exception]) -> int:
    """A value of the fault that is reported as `error()`. It is below that of any bad index."""
    _errors.append(error)
    return len(_errors)


def as_int64(index: Tensor) -> Tensor:
    """Indices as int64. One too large for that stays too large."""
    return to_dtype(minimum(index, 2**62) if index.dtype is dtypes.uint64 else index, dtypes.int64)


@Composite
def _check_indices(
    fault: Tensor, index: Tensor, *, check: int, low: int, size: int, ignore: int | None
) -> Tensor:
    moving = [slice(None if stride else 1) for stride in index._current()._value.spec.strides]
    index = as_int64(index[tuple(moving)])  # what is only repeated is checked once
    bad = (index < low) | (index >= size)
    if ignore is not None:
        bad &= index != ignore
    codes = where(bad, (clip(index, -_LIMIT, _LIMIT) + _LIMIT + 1) << _CHECK_BITS | check, 0)
    worst = reduce(codes, kind="amax", axes=tuple(range(index.ndim))).reshape(())
    return where(fault == 0, worst, fault)


def check_indices(op: str, index: Tensor, size: int, *, from_end: bool, ignore: int | None = None) -> None:
    """Has the device check that `index` lies within `size`, counting negative ones `from_end` if allowed."""
    if not index.dtype.is_integer:
        raise TypeError(f"{op}: indices must be integers, not {index._value.spec}")
    if not index.size or not index.device.has_data:
        return
    if not size:
        raise IndexError(f"{op}: there is nothing to index in an axis of size 0")
    check = zlib.crc32(f"{op} {size}".encode()) % 2**_CHECK_BITS  # the same in every process, for the cache
    _checks[check] = op, size
    with index.device.lock:
        low = -size if from_end else 0
        _check_indices.update([fault(index.device)], index, check=check, low=low, size=size, ignore=ignore)


def report(device: Device) -> None:
    """Raises the device's fault, if it has one, and clears it."""
    if device.fault is None:
        return
    with device.lock:
        code = int(download(device.fault._value))
        if not code:
            return
        with untraced():
            device.fault._become(Tensor(upload(np.zeros((), np.int64), dtypes.int64, device)))
    if code <= len(_errors):
        raise _errors[code - 1]()
    index = (code >> _CHECK_BITS) - _LIMIT - 1
    beyond = " or beyond" if abs(index) == _LIMIT else ""
    if code % 2**_CHECK_BITS not in _checks:  # ranks pass their faults on
        raise IndexError(f"index {index}{beyond} is out of range in another process")
    op, size = _checks[code % 2**_CHECK_BITS]
    raise IndexError(f"{op}: index {index}{beyond} is out of range for size {size}")
