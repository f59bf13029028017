"""Element types, and the rules that combine them."""

import builtins
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Number = builtins.bool | int | float
Kind = Literal["bool", "int", "uint", "float"]


class DType:
    """An element type. There is one object for each, so `is` compares them."""

    __slots__ = ("is_float", "is_integer", "itemsize", "kind", "name", "numpy")

    def __init__(self, scalar: type, kind: Kind) -> None:
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        self.name = self.numpy.name
        self.itemsize = self.numpy.itemsize
        self.kind = kind
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name

    @property
    def wide(self) -> "DType":
        """The type that arithmetic happens in: half precision is only a way to store float32."""
        return float32 if self.is_float and self.itemsize == 2 else self

    @property
    def limits(self) -> tuple[Number, Number]:
        """The lowest and the highest value, infinities included."""
        if self.is_integer:
            info = np.iinfo(self.numpy)
            return int(info.min), int(info.max)
        return (-np.inf, np.inf) if self.is_float else (False, True)


bool = DType(np.bool_, "bool")
int8 = DType(np.int8, "int")
int16 = DType(np.int16, "int")
int32 = DType(np.int32, "int")
int64 = DType(np.int64, "int")
uint8 = DType(np.uint8, "uint")
uint16 = DType(np.uint16, "uint")
uint32 = DType(np.uint32, "uint")
uint64 = DType(np.uint64, "uint")
float16 = DType(np.float16, "float")
bfloat16 = DType(ml_dtypes.bfloat16, "float")
float32 = DType(np.float32, "float")
float64 = DType(np.float64, "float")

ALL = (bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, bfloat16, float32, float64)
_BY_NAME = {dtype.name: dtype for dtype in ALL}


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """adjoin's type for a NumPy dtype of either byte order."""
    if dtype.name not in _BY_NAME:
        raise TypeError(f"adjoin has no dtype for {dtype}; it has {', '.join(_BY_NAME)}")
    return _BY_NAME[dtype.name]


def converted(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """A host array as `dtype`. Floats become integers as on a device: they saturate, and NaN gives 0."""
    if not (dtype.is_integer and (array.dtype.kind == "f" or array.dtype == bfloat16.numpy)):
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
