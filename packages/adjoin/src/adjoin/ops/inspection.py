"""Questions about dtypes and devices, as the Array API standard asks them."""

import functools
from typing import Any, NamedTuple

import numpy as np

from adjoin.core import dtypes
from adjoin.core.device import Device, devices
from adjoin.core.device import device as find_device
from adjoin.core.dtypes import DType, Number
from adjoin.core.tensor import Tensor

Kinds = DType | str | tuple[DType | str, ...]

_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": (),
    "numeric": ("int", "uint", "float"),
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(op: str, x: DType | Tensor) -> DType:
    return x.dtype if isinstance(x, Tensor) else dtypes.checked(op, x)


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The precision and the finite range of a floating-point dtype, or of a tensor's."""
    dtype = _dtype_of("finfo", type)
    if not dtype.is_float:
        raise TypeError(f"finfo: {dtype} is not floating-point; use iinfo for integers")
    import ml_dtypes  # slow to import

    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    return FloatInfo(
        info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype
    )


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    """The range of an integer dtype, or of a tensor's."""
    dtype = _dtype_of("iinfo", type)
    if not dtype.is_integer:
        raise TypeError(f"iinfo: {dtype} is not an integer type; use finfo for floats")
    low, high = dtype.limits
    return IntegerInfo(8 * dtype.itemsize, int(high), int(low), dtype)


def isdtype(dtype: DType, kind: Kinds) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "integral" or "real floating", or one of a tuple."""
    dtypes.checked("isdtype", dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, DType):
        return dtype is kind
    if kind not in _KINDS:
        raise ValueError(f"isdtype: kind must be a dtype or one of {list(_KINDS)}, not {kind!r}")
    return dtype.kind in _KINDS[kind]


def result_type(*operands: Tensor | DType | Number) -> DType:
    """The dtype that tensors, dtypes and Python numbers promote to. Numbers never widen the others."""
    numbers = [x for x in operands if isinstance(x, int | float)]
    typed = [_dtype_of("result_type", x) for x in operands if not isinstance(x, int | float)]
    if not typed:
        raise ValueError("result_type: at least one operand must be a tensor or a dtype")
    try:
        return functools.reduce(dtypes.promote_number, numbers, functools.reduce(dtypes.promote, typed))
    except TypeError as error:
        raise TypeError(f"result_type: {error}") from None


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether `from_` promotes to `to` with every value unchanged."""
    source, target = _dtype_of("can_cast", from_), dtypes.checked("can_cast", to)
    if source.is_integer and target.is_float:
        return source.itemsize < target.itemsize
    if source.is_integer and target.is_integer:
        return bool(np.can_cast(source.numpy, target.numpy))
    return dtypes.promote(source, target) is target


class NamespaceInfo:
    """What `aj.__array_namespace_info__()` gives: this library's abilities, devices and dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """Shapes that depend on data work eagerly, though not under `aj.compile`."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": None}

    def default_device(self) -> Device:
        return find_device()

    def devices(self) -> tuple[Device, ...]:
        return tuple(dict.fromkeys([*devices(), find_device()]))

    def default_dtypes(self, *, device: Device | str | None = None) -> dict[str, DType]:
        return {"real floating": dtypes.float32, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: Device | str | None = None, kind: Kinds | None = None) -> dict[str, DType]:
        """The standard's dtypes that `device` has. Half precision is not among them."""
        standard = [x for x in dtypes.ALL if x in find_device(device).backend.dtypes and x.wide is x]
        return {x.name: x for x in standard if kind is None or isdtype(x, kind)}
