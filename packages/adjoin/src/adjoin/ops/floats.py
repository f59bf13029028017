"""Elementwise functions of how a number is stored: its sign bit, its neighbours, NaN, its real part."""

import math
from typing import Any

from adjoin.backend import Expr
from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops import elementwise as E
from adjoin.ops.creation import as_number, as_operands, zeros_like
from adjoin.ops.inspection import finfo
from adjoin.ops.kernel import builtin
from adjoin.ops.scalar import Scalar


def _bitcast(x: Scalar, dtype: DType) -> Scalar:
    return Scalar(Expr("bitcast", dtype, (x.expr,)))


def _bits(x: Scalar) -> Scalar:
    return _bitcast(x, dtypes.int64 if x.dtype is dtypes.float64 else dtypes.int32)


@builtin
def signbit(x: Any) -> Any:
    """Whether the sign bit of `x` is set, as it is in -0.0."""
    return _bits(E.real(x)) < 0


@builtin
def _nextafter(x: Any, y: Any, eps: float, normal: float, largest: float) -> Any:
    """`x` may be half precision held in float32, so the limits are those of the type that stores it."""
    size, grows = abs(x), (y > x) == (x > 0)
    step, tiny = int(eps / finfo(x.dtype).eps), normal * eps
    moved = _bitcast(E.where(grows, _bits(size) + step, _bits(size) - step), x.dtype)
    moved = E.where(size <= normal, E.where(grows, size + tiny, size - tiny), moved)
    moved = E.where(size == math.inf, largest, moved)
    result = E.where(x == 0, E.copysign(tiny, y), E.copysign(moved, x))
    return E.where(E.isnan(x) | E.isnan(y), math.nan, E.where(x == y, y, result))


_nextafter.derivative(lambda t, out, *args: (t, None, None, None, None))


@streamlined
def nextafter(x: Tensor | float, y: Tensor | float, /) -> Tensor:
    """The number next to `x` in the direction of `y`. The gradient goes to `x`."""
    x, y = as_operands("nextafter", x, y)
    if not x.dtype.is_float:
        raise TypeError(f"nextafter: the operands must be floating-point, not {x.dtype}")
    info = finfo(x)
    return _nextafter(x, y, info.eps, info.smallest_normal, info.max)


@builtin
def _nan_to_num(x: Any, nan: float, posinf: float, neginf: float) -> Any:
    return E.where(E.isnan(x), nan, E.where(x == math.inf, posinf, E.where(x == -math.inf, neginf, x)))


@streamlined
def nan_to_num(
    x: Tensor, /, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`x` with NaN and infinities replaced, the latter by default with the dtype's finite limits."""
    require_tensors("nan_to_num", x)
    if not x.dtype.is_float:
        return x.copy()
    fills = nan, finfo(x).max if posinf is None else posinf, finfo(x).min if neginf is None else neginf
    return _nan_to_num(x, *[as_number("nan_to_num", fill) for fill in fills])


def positive(x: Tensor, /) -> Tensor:
    """`+x`."""
    require_tensors("positive", x)
    return x.copy()


def real(x: Tensor, /) -> Tensor:
    """`x` itself, since adjoin has no complex dtypes."""
    require_tensors("real", x)
    return x.copy()


def conj(x: Tensor, /) -> Tensor:
    """`x` itself, since adjoin has no complex dtypes."""
    require_tensors("conj", x)
    return x.copy()


@streamlined
def imag(x: Tensor, /) -> Tensor:
    """Zeros, since adjoin has no complex dtypes."""
    require_tensors("imag", x)
    return zeros_like(x)
