"""Scalars: what the arguments of an `aj.kernel` function are while it is turned into an expression."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import adjoin as aj
from adjoin.backend import Expr, call, cast, const
from adjoin.core import dtypes
from adjoin.core.dtypes import DType

MAX_PATHS = 512


class _Context(threading.local):
    decided: Mapping[Expr, bool] | None = None
    """The way taken at each `if` so far. None outside kernels."""
    float_type = dtypes.float32
    """The type of Python floats that meet no other."""


context = _Context()


class _Undecided(BaseException):
    """An `if` on a value. Not an Exception, so that users' handlers let it through."""

    def __init__(self, condition: Expr) -> None:
        self.condition = condition


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: getattr(aj, name)(*(args[::-1] if reflected else args))


class Scalar:
    """One element of a tensor. It has the operators of a number, and `aj`'s elementwise functions take it."""

    __array_ufunc__ = None

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def astype(self, dtype: DType) -> "Scalar":
        """The value rounded to `dtype`. Arithmetic on half precision goes on in float32."""
        return Scalar(cast(convert(self.expr, dtype), dtype.wide))

    def __bool__(self) -> bool:
        condition = convert(self.expr, dtypes.bool)
        if context.decided is None:
            raise TypeError("a kernel's argument was used after the kernel returned")
        if condition not in context.decided:
            raise _Undecided(condition)
        return context.decided[condition]

    def __pos__(self) -> "Scalar":
        return self

    def __float__(self) -> float:
        raise TypeError(
            "a kernel's values are not Python numbers: use aj.exp, aj.sqrt and the like, not math"
        )

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("bitwise_invert")


def convert(x: Expr, dtype: DType) -> Expr:
    """As the IR's cast, and to bool as well."""
    if dtype is dtypes.bool and x.dtype is not dtype:
        x = cast(x, x.dtype.wide)
        return call("ne", x, const(0, x.dtype))
    return cast(x, dtype)


def result_type(values: Sequence[Any]) -> DType:
    """The type that scalars and Python numbers promote to."""
    typed = [value.dtype for value in values if isinstance(value, Scalar)]
    dtype = dtypes.bool
    for other in typed:
        dtype = dtypes.promote(dtype, other)
    for value in values:
        if not isinstance(value, Scalar | int | float):
            raise TypeError(f"expected a tensor or a number, not {type(value).__name__}")
        if isinstance(value, float) and not dtype.is_float:
            dtype = context.float_type
        elif not isinstance(value, Scalar):
            dtype = dtypes.promote_number(dtype, value)
    return dtype


def to_expr(value: Any, dtype: DType | None = None) -> Expr:
    """A scalar or a Python number as an expression of `dtype`, or of its own type."""
    dtype = dtype or result_type([value])
    return convert(value.expr, dtype) if isinstance(value, Scalar) else const(value, dtype)


def select(condition: Expr, a: Any, b: Any) -> Scalar:
    dtype = result_type([a, b])
    x, y = to_expr(a, dtype), to_expr(b, dtype)
    return Scalar(x if x is y else call("where", condition, x, y))


def explore(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Calls `function` once for each way through its `if`s, and joins the results with `where`."""
    outer = context.decided
    paths = 0

    def follow(decided: Mapping[Expr, bool]) -> Any:
        nonlocal paths
        context.decided = decided
        try:
            return function(*args)
        except _Undecided as fork:
            condition = fork.condition
        paths += 1
        if paths > MAX_PATHS or len(decided) > 64:
            raise ValueError("there are too many ways through its `if`s; a loop cannot depend on its values")
        yes, no = follow({**decided, condition: True}), follow({**decided, condition: False})
        if not isinstance(yes, tuple) and not isinstance(no, tuple):
            return select(condition, yes, no)
        if not (isinstance(yes, tuple) and isinstance(no, tuple) and len(yes) == len(no)):
            raise ValueError("its branches return different numbers of results")
        return tuple(select(condition, a, b) for a, b in zip(yes, no))

    try:
        return follow(outer or {})
    finally:
        context.decided = outer
