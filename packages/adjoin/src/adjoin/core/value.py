"""Values: immutable arrays. A tensor is a handle to one; tapes and graphs hold them directly."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import ALIGNMENT, Buffer, Strides
from adjoin.core.device import Device
from adjoin.core.dtypes import DType
from adjoin.core.memory import allocate
from adjoin.core.modes import unwatched

Shape = tuple[int, ...]


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Strides:
    """The strides with no gaps that put the axes in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)


_specs: WeakValueDictionary[Hashable, "Spec"] = WeakValueDictionary()


class Spec:
    """All that code depends on in an array. Equal specs are one object, which makes them quick keys.

    Strides count elements, are never negative, and are 0 along axes of size 1. `skew` is the number of
    elements between the last 16-byte boundary and the first element.
    """

    __slots__ = (
        "__weakref__",
        "_plain",
        "dense",
        "device",
        "dtype",
        "order",
        "shape",
        "size",
        "skew",
        "strides",
    )
    shape: Shape
    dtype: DType
    device: Device
    strides: Strides
    skew: int
    size: int
    _plain: "Spec | None"
    order: tuple[int, ...]
    """The axes from the largest stride to the smallest. Those without one keep their places."""
    dense: bool
    """Whether the elements fill an aligned block of memory, each in a place of its own."""

    def __new__(
        cls, shape: Shape, dtype: DType, device: Device, strides: Sequence[int] | None = None, skew: int = 0
    ) -> "Spec":
        if strides is None or 0 in shape:
            strides = dense_strides(shape)
        strides = tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides)])
        key = shape, dtype, device, strides, skew
        self = _specs.get(key)
        if self is None:
            self = object.__new__(cls)
            self.shape, self.dtype, self.device, self.strides, self.skew = key
            self.size = math.prod(shape)
            axes = range(len(shape))
            moving = iter(sorted((axis for axis in axes if strides[axis]), key=lambda axis: -strides[axis]))
            self.order = tuple([next(moving) if strides[axis] else axis for axis in axes])
            self.dense = not skew and strides == dense_strides(shape, self.order)
            is_plain = not skew and strides == dense_strides(shape)
            self._plain = None if is_plain else Spec(shape, dtype, device)
            _specs[key] = self
        return self

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The number of elements from the 16-byte boundary to just past the last one."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return self.skew + last + 1 if self.size else 0

    def plain(self) -> "Spec":
        """The same shape, dtype and device, laid out contiguously."""
        return self._plain or self


_recent_spec = lru_cache(1024)(Spec)
"""For hot paths: even finding a spec that exists takes longer than copying a small array."""


def strides_as(spec: Spec, shape: Shape) -> Strides | None:
    """The strides with which the same memory has `shape`, if any do."""
    runs: list[tuple[int, int]] = []  # the sizes and strides of the evenly spaced runs, innermost first
    for size, stride in reversed(list(zip(spec.shape, spec.strides))):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size > 1:
            runs.append((size, stride))
    strides, left, stride = [], 1, 0
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop(0)
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(strides))


class Storage:
    """Owns a buffer. Counting the references to it tells whether anyone else can see the memory."""

    __slots__ = ("__weakref__", "buffer", "home", "shared", "size")

    def __init__(self, buffer: Buffer, size: int, home: Any = None) -> None:
        self.buffer = buffer
        self.size = size
        self.home = home
        """Set while the buffer is one whose address compiled functions rely on."""
        self.shared: list[object] | None = None
        """An entry for each outside owner of its address. With any, it is neither written nor moved."""


class Borrowed(Storage):
    """Another library's memory."""

    __slots__ = ("readonly",)

    def __init__(self, buffer: Buffer, size: int, readonly: bool) -> None:
        super().__init__(buffer, size)
        self.shared, self.readonly = [buffer], readonly


class Value:
    """An array that starts `spec.skew` elements after byte `offset` of `source`.

    The source is a `Storage`, or while tracing or lowering, what stands for one.
    """

    __slots__ = ("offset", "source", "spec")

    def __init__(self, spec: Spec, source: Any, offset: int = 0) -> None:
        self.spec = spec
        self.source = source
        self.offset = offset

    @property
    def start(self) -> int:
        """The position of the first element in the source."""
        return self.offset // self.spec.dtype.itemsize + self.spec.skew

    @property
    def buffer(self) -> Buffer:
        """The memory from `offset` on."""
        buffer = self.source.buffer
        return self.spec.device.backend.offset(buffer, self.offset) if self.offset else buffer

    @property
    def is_shared(self) -> bool:
        """Whether another library can see its memory, and change it."""
        return isinstance(self.source, Storage) and bool(self.source.shared)

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Value":
        """Other elements of the same source, beginning `shift` elements after this value's first."""
        dtype = self.spec.dtype
        block, skew = divmod(0 if 0 in shape else self.start + shift, ALIGNMENT // dtype.itemsize)
        spec = _recent_spec(tuple(shape), dtype, self.spec.device, tuple(strides), skew)
        return Value(spec, self.source, block * ALIGNMENT)


def upload(data: NDArray[Any], dtype: DType, device: Device) -> Value:
    """A copy of `data` on `device`."""
    device.require("asarray", dtype)
    data = np.asarray(data, dtype.numpy, order="C")
    with unwatched():
        buffer = allocate(device, data.nbytes)
        if data.size:
            device.backend.upload(buffer, data.ravel().view(np.uint8))
    return Value(_recent_spec(data.shape, dtype, device), Storage(buffer, data.nbytes))


def download(value: Value) -> NDArray[Any]:
    """A host copy of a dense value, with its axes in the same order in memory."""
    spec = value.spec
    is_plain = spec.plain() is spec
    data = np.empty(spec.shape if is_plain else [spec.shape[axis] for axis in spec.order], spec.dtype.numpy)
    if data.size:
        spec.device.backend.download(value.buffer, data.reshape(-1).view(np.uint8))
    return data if is_plain else data.transpose(np.argsort(spec.order).tolist())
