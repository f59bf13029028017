"""Element types, and the rules that combine them."""

import builtins
import importlib
from collections.abc import Hashable
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Number = builtins.bool | int | float
Kind = Literal["bool", "int", "uint", "float"]


class DType:
    """An element type. There is one object for each, so `is` compares them."""

    def __init__(self, kind: Kind, bits: int, name: str | None = None) -> None:
        self.name = name or f"{kind}{bits}"
        self.itemsize = bits // 8
        self.kind = kind
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's type for it."""
        if self is bfloat16:
            # It teaches NumPy the name, and takes longer to import than NumPy and adjoin together.
            importlib.import_module("ml_dtypes")
        return np.dtype(self.name)

    @cached_property
    def wide(self) -> "DType":
        """The type that arithmetic happens in: half precision is only a way to store float32."""
        return float32 if self.is_float and self.itemsize == 2 else self

    @cached_property
    def limits(self) -> tuple[Number, Number]:
        """The lowest and the highest value, infinities included."""
        if self.is_integer:
            info = np.iinfo(self.numpy)
            return int(info.min), int(info.max)
        return (-np.inf, np.inf) if self.is_float else (False, True)


bool = DType("bool", 8, "bool")
int8 = DType("int", 8)
int16 = DType("int", 16)
int32 = DType("int", 32)
int64 = DType("int", 64)
uint8 = DType("uint", 8)
uint16 = DType("uint", 16)
uint32 = DType("uint", 32)
uint64 = DType("uint", 64)
float16 = DType("float", 16)
bfloat16 = DType("float", 16, "bfloat16")
float32 = DType("float", 32)
float64 = DType("float", 64)

ALL = (bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, bfloat16, float32, float64)
_BY_NAME = {dtype.name: dtype for dtype in ALL}


@cache  # NumPy takes microseconds to work out a name
def from_numpy(dtype: np.dtype[Any]) -> DType:
    """adjoin's type for a NumPy dtype of either byte order."""
    if (found := _BY_NAME.get(dtype.name)) is None:
        raise TypeError(f"adjoin has no dtype for {dtype}; it has {', '.join(_BY_NAME)}")
    return found


def converted(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """A host array as `dtype`. Floats become integers as on a device: they saturate, and NaN gives 0."""
    if not (dtype.is_integer and (array.dtype.kind == "f" or array.dtype.type.__name__ == bfloat16.name)):
        return array.astype(dtype.numpy, copy=False)
    low, high = (np.array(limit, dtype.numpy) for limit in dtype.limits)
    array = np.nan_to_num(array.astype(np.float64))
    with np.errstate(invalid="ignore"):
        return np.where(array <= low, low, np.where(array >= high, high, array.astype(dtype.numpy)))


def checked(op: str, dtype: object) -> DType:
    """A user's `dtype=` argument."""
    if not isinstance(dtype, DType):
        raise TypeError(f"{op}: dtype must be one of adjoin's, such as aj.float32, not {dtype!r}")
    return dtype


def of_number(number: Number) -> DType:
    """The type that a Python number has on its own."""
    if isinstance(number, builtins.bool):
        return bool
    return int64 if isinstance(number, int) else float32


def number_key(value: Any) -> Hashable:
    """Equality would confuse 1 with 1.0 and 0.0 with -0.0, and never find a NaN."""
    return (value, value.__class__) if value and value == value else repr(value)


def promote(a: DType, b: DType) -> DType:
    """The type of an op's result on tensors of types `a` and `b`."""
    if a is b or b is bool:
        return a
    if a is bool:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float and a.itemsize == b.itemsize:
        return float32
    if a.kind == b.kind:
        return a if a.itemsize > b.itemsize else b
    if uint64 in (a, b):
        raise TypeError(f"no integer type holds both {a} and {b}; convert one with astype")
    return from_numpy(np.promote_types(a.numpy, b.numpy))


def promote_number(dtype: DType, number: Number) -> DType:
    """The type of an op's result on a tensor and a Python number, which never widens it."""
    own = of_number(number)
    return dtype if dtype.is_float or own is bool or (dtype.is_integer and own.is_integer) else own
