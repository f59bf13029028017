"""The elementwise functions. Each takes tensors and Python numbers, or inside a kernel, scalars."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, Literal

from adjoin.backend import COMPARISONS, MATH, call, const
from adjoin.core import dtypes
from adjoin.core.device import Device
from adjoin.core.dtypes import DType
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.formula import RULES, Formula, Rule, argument, pointwise
from adjoin.ops.kernel import Elementwise, builtin, promoted
from adjoin.ops.scalar import Scalar, convert, result_type, select, to_expr

Takes = Literal["any", "numbers", "floats", "bits"]

_UNARY = MATH - {"pow", "atan2", "fmod", "copysign", "hypot"} | {"neg", "abs", "not"}
_SIGNATURES = {1: inspect.signature(lambda x, /: None), 2: inspect.signature(lambda x, y, /: None)}


def _primitive(name: str, op: str, takes: Takes, doc: str, rule: Rule | None = None) -> Elementwise:
    """One of the IR's ops, with its derivative. Where it takes floats, integers are converted."""
    arity = 1 if op in _UNARY else 2

    def function(*args: Any) -> Scalar:
        if len(args) != arity:
            raise TypeError(f"expected {arity} operand(s)")
        exprs = promoted(_comparable(args) if op in COMPARISONS else args, floating=takes == "floats")
        dtype = exprs[0].dtype
        if (takes == "numbers" and dtype is dtypes.bool) or (takes == "bits" and dtype.is_float):
            raise TypeError(f"{name} is not defined on {dtype}; convert with astype")
        return Scalar(call(op, *exprs))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    vars(function)["__signature__"] = _SIGNATURES[arity]
    if rule:
        RULES[op] = rule
    return Elementwise(function)


def _comparable(args: Sequence[Any]) -> Sequence[Any]:
    """Rounds a number that meets a half-precision element as that was, so that `full(0.1) == 0.1`.

    An integer beyond the range of the element that it meets compares as an infinity does.
    """
    for arg, other in zip(args, args[::-1]):
        if isinstance(arg, Scalar) and arg.dtype.is_integer and isinstance(other, int):
            low, high = arg.dtype.limits
            if not low <= other <= high:
                return [x if x is arg else math.inf if other > high else -math.inf for x in args]
        if isinstance(arg, Scalar) and arg.expr.op == "cast":
            stored = arg.expr.args[0].dtype
            if stored.wide is arg.dtype:
                return [const(x, stored).attr if isinstance(x, int | float) else x for x in args]
    return args


def _math(name: str, doc: str, rule: Rule | None = None) -> Elementwise:
    return _primitive(name, name, "floats", doc, rule)


def _shared(t: Any, wins: Any, ties: Any) -> Any:
    return where(ties, t * 0.5, where(wins, t, 0))


def _over(x: Any, length: Any) -> Any:
    """A share of a length, which is zero at the origin."""
    return where(length == 0, 0, x / length)


def _flat(t: Any, out: Any, x: Any) -> Any:
    """The derivative of a staircase: zeros, and not no gradient at all."""
    return where(False, t, 0)


@builtin
def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` holds, else `y`."""
    if result_type([condition]) is not dtypes.bool:
        raise TypeError("the condition must be bool; compare it with something")
    return select(to_expr(condition), x, y)


@builtin
def sign(x: Any) -> Any:
    """-1, 0 or 1 by the sign of `x`, or NaN."""
    if result_type([x]).kind == "uint":
        return minimum(x, 1)
    return where(x > 0, 1, where(x < 0, -1, abs(x) if result_type([x]).is_float else x))


sign.derivative(_flat)


add = _primitive("add", "add", "numbers", "`x` plus `y`.", lambda t, out, x, y: (t, t))
subtract = _primitive("subtract", "sub", "numbers", "`x` minus `y`.", lambda t, out, x, y: (t, -t))
negative = _primitive("negative", "neg", "numbers", "Minus `x`.", lambda t, out, x: -t)
abs = _primitive("abs", "abs", "numbers", "The magnitude of `x`.", lambda t, out, x: t * sign(x))
divide = _primitive(
    "divide", "div", "floats", "`x` over `y`.", lambda t, out, x, y: (t / y, -t * (x / y / y))
)
_times = _primitive("multiply", "mul", "numbers", "`x` times `y`.", lambda t, out, x, y: (t * y, t * x))
maximum = _primitive(
    "maximum", "max", "any", "The larger of `x` and `y`, or NaN. A tie splits the gradient.",
    lambda t, out, x, y: (_shared(t, ~(x < y), x == y), _shared(t, ~(y < x), x == y)),
)  # fmt: skip
minimum = _primitive(
    "minimum", "min", "any", "The smaller of `x` and `y`, or NaN. A tie splits the gradient.",
    lambda t, out, x, y: (_shared(t, ~(x > y), x == y), _shared(t, ~(y > x), x == y)),
)  # fmt: skip

less = _primitive("less", "lt", "any", "Whether `x` is below `y`.")
less_equal = _primitive("less_equal", "le", "any", "Whether `x` is at most `y`.")
equal = _primitive("equal", "eq", "any", "Whether `x` equals `y`.")
not_equal = _primitive("not_equal", "ne", "any", "Whether `x` differs from `y`.")

bitwise_and = _primitive("bitwise_and", "and", "bits", "The bits set in both `x` and `y`.")
bitwise_or = _primitive("bitwise_or", "or", "bits", "The bits set in `x` or `y`.")
bitwise_xor = _primitive("bitwise_xor", "xor", "bits", "The bits set in just one of `x` and `y`.")
bitwise_invert = _primitive("bitwise_invert", "not", "bits", "The bits not set in `x`.")

sqrt = _math("sqrt", "The square root of `x`.", lambda t, out, x: t / (2 * out))
exp = _math("exp", "e to the power `x`.", lambda t, out, x: t * out)
expm1 = _math("expm1", "`exp(x) - 1`, accurate near 0.", lambda t, out, x: t * exp(x))
log = _math("log", "The natural logarithm of `x`.", lambda t, out, x: t / x)
log1p = _math("log1p", "`log(1 + x)`, accurate near 0.", lambda t, out, x: t / (1 + x))
log2 = _math("log2", "The logarithm of `x` to base 2.", lambda t, out, x: t / (x * math.log(2)))
log10 = _math("log10", "The logarithm of `x` to base 10.", lambda t, out, x: t / (x * math.log(10)))
erf = _math("erf", "The error function of `x`.", lambda t, out, x: t * (2 / math.sqrt(math.pi)) * exp(-x * x))
sin = _math("sin", "The sine of `x`.", lambda t, out, x: t * cos(x))
cos: Elementwise = _math("cos", "The cosine of `x`.", lambda t, out, x: -t * sin(x))
tan = _math("tan", "The tangent of `x`.", lambda t, out, x: t * (1 + out * out))
asin = _math("asin", "The inverse sine of `x`.", lambda t, out, x: t / sqrt((1 - x) * (1 + x)))
acos = _math("acos", "The inverse cosine of `x`.", lambda t, out, x: -t / sqrt((1 - x) * (1 + x)))
atan = _math("atan", "The inverse tangent of `x`.", lambda t, out, x: t / (1 + x * x))
sinh = _math("sinh", "The hyperbolic sine of `x`.", lambda t, out, x: t * cosh(x))
cosh: Elementwise = _math("cosh", "The hyperbolic cosine of `x`.", lambda t, out, x: t * sinh(x))
tanh = _math("tanh", "The hyperbolic tangent of `x`.", lambda t, out, x: t * (1 - out * out))
asinh = _math("asinh", "The inverse hyperbolic sine of `x`.", lambda t, out, x: t / hypot(x, 1))
acosh = _math("acosh", "The inverse hyperbolic cosine of `x`.", lambda t, out, x: t / sqrt((x - 1) * (x + 1)))
atanh = _math("atanh", "The inverse hyperbolic tangent of `x`.", lambda t, out, x: t / ((1 - x) * (1 + x)))
atan2 = _math(
    "atan2", "The angle of the point with height `x` and abscissa `y`.",
    lambda t, out, x, y: tuple(t * _over(_over(z, hypot(x, y)), hypot(x, y)) for z in (y, -x)),
)  # fmt: skip
hypot: Elementwise = _math(
    "hypot", "The length of the vector of `x` and `y`.",
    lambda t, out, x, y: (t * _over(x, out), t * _over(y, out)),
)  # fmt: skip
copysign = _math(
    "copysign",
    "The magnitude of `x` with the sign of `y`.",
    lambda t, out, x, y: (t * sign(x) * sign(out), None),
)
_fmod = _math("fmod", "C's remainder of `x` over `y`.", lambda t, out, x, y: (t, -t * round((x - out) / y)))
_float_pow: Elementwise = _math(
    "pow", "`x` to the power `y`.",
    lambda t, out, x, y: (
        where(y == 0, 0, t * y * _float_pow(x, y - 1)), where((x == 0) & (y >= 0), 0, t * out * log(x))
    ),
)  # fmt: skip


def _rounding(name: str, op: str, doc: str) -> Elementwise:
    def function(x: Any) -> Any:
        return Scalar(call(op, to_expr(x))) if result_type([x]).is_float else x

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    RULES[op] = _flat
    return Elementwise(function)


floor = _rounding("floor", "floor", "The largest integer that is at most `x`.")
ceil = _rounding("ceil", "ceil", "The smallest integer that is at least `x`.")
trunc = _rounding("trunc", "trunc", "`x` without its fraction.")
round: Elementwise = _rounding("round", "rint", "The nearest integer, and the even one at a tie.")


@builtin
def multiply(x: Any, y: Any) -> Any:
    """`x` times `y`. For booleans, whether both hold."""
    return x & y if result_type([x, y]) is dtypes.bool else _times(x, y)


@builtin
def greater(x: Any, y: Any) -> Any:
    """Whether `x` is above `y`."""
    return less(y, x)


@builtin
def greater_equal(x: Any, y: Any) -> Any:
    """Whether `x` is at least `y`."""
    return less_equal(y, x)


def real(x: Any) -> Any:
    """For kernels: `x` as a float, before any arithmetic that would wrap around in an integer type."""
    return Scalar(promoted([x], floating=True)[0])


def _truth(x: Any) -> Any:
    return Scalar(to_expr(x, dtypes.bool))


@builtin
def logical_and(x: Any, y: Any) -> Any:
    """Whether `x` and `y` are both true."""
    return _truth(x) & _truth(y)


@builtin
def logical_or(x: Any, y: Any) -> Any:
    """Whether `x` or `y` is true."""
    return _truth(x) | _truth(y)


@builtin
def logical_xor(x: Any, y: Any) -> Any:
    """Whether just one of `x` and `y` is true."""
    return _truth(x) ^ _truth(y)


@builtin
def logical_not(x: Any) -> Any:
    """Whether `x` is false."""
    return ~_truth(x)


@builtin
def isnan(x: Any) -> Any:
    """Whether `x` is NaN."""
    return not_equal(x, x)


@builtin
def isinf(x: Any) -> Any:
    """Whether `x` is an infinity."""
    return abs(real(x)) == math.inf


@builtin
def isfinite(x: Any) -> Any:
    """Whether `x` is neither NaN nor an infinity."""
    return abs(real(x)) < math.inf


@builtin
def square(x: Any) -> Any:
    """`x` times itself."""
    return x * x


@builtin
def reciprocal(x: Any) -> Any:
    """One over `x`."""
    return 1 / x


@builtin
def rsqrt(x: Any) -> Any:
    """One over the square root of `x`."""
    return 1 / sqrt(x)


rsqrt.derivative(lambda t, out, x: -0.5 * t * out * out * out)


@builtin
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + exp(-real(x)))


sigmoid.derivative(lambda t, out, x: t * out * (1 - out))


@builtin
def logaddexp(x: Any, y: Any) -> Any:
    """`log(exp(x) + exp(y))`, without overflow."""
    x, y = map(Scalar, promoted([x, y], floating=True))
    return where(x == y, x + math.log(2), maximum(x, y) + log1p(exp(-abs(x - y))))


@logaddexp.derivative
def _(t: Any, out: Any, x: Any, y: Any) -> Any:
    return tuple(where(out == -math.inf, 0, t * sigmoid(lead)) for lead in (x - y, y - x))


@builtin
def _clip(x: Any, low: Any, high: Any) -> Any:
    x = Scalar(to_expr(x, result_type([x, *(bound for bound in (low, high) if bound is not None)])))
    if low is not None:
        x = where((x < low) | (low != low), low, x)
    return x if high is None else where((x > high) | (high != high), high, x)


_COMPARING = less, less_equal, greater, greater_equal, equal, not_equal
for _op in add, subtract, multiply, divide, maximum, minimum, where, _clip, *_COMPARING:
    _op.only_converts_numbers = True


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x`, raised to `min` and then lowered to `max`. On a bound, the gradient goes to `x`."""
    return _clip(x, min, max)  # type: ignore[no-any-return]


def _divided(x: Any, y: Any) -> tuple[Any, Any]:
    """Python's `divmod`. An integer divided by zero gives zeros, as in NumPy."""
    x, y = map(Scalar, promoted([x, y]))
    if x.dtype is dtypes.bool:
        raise TypeError("division is not defined on bool; convert with astype")
    if x.dtype.is_float:
        rest = _fmod(x, y)
        quotient = round((x - rest) / y)
    else:
        # Hardware traps on a divisor of zero, and on the lowest number over -1.
        negates = y == -1 if x.dtype.kind == "int" else False
        safe = where((y == 0) | negates, 1, y)
        quotient, rest = (Scalar(call(op, x.expr, safe.expr)) for op in ("quot", "rem"))
        quotient = where(y == 0, 0, where(negates, -quotient, quotient))
    crossed = (rest != 0) & ((rest < 0) != (y < 0))
    quotient, rest = where(crossed, quotient - 1, quotient), where(crossed, rest + y, rest)
    if x.dtype.is_float:
        quotient = where(y == 0, floor(x / y), where(quotient == 0, copysign(0, floor(x / y)), quotient))
        rest = where(rest == 0, copysign(0, y), rest)
    return quotient, rest


@builtin
def floor_divide(x: Any, y: Any) -> Any:
    """`x // y`, as in Python. An integer divided by zero gives 0."""
    return _divided(x, y)[0]


@builtin
def remainder(x: Any, y: Any) -> Any:
    """`x % y`, as in Python: it has the sign of `y`. An integer divided by zero leaves 0."""
    return _divided(x, y)[1]


remainder.derivative(lambda t, out, x, y: (t, -t * (x // y)))


@builtin
def _root(x: Any, y: float) -> Any:
    """`x ** y` for `y` of plus or minus a half, where it differs from `sqrt` at -0 and -inf."""
    root = where(x == -math.inf, math.inf, abs(sqrt(x)))
    return root if y > 0 else 1 / root


_root.derivative(lambda t, out, x, y: (t * y * where(y > 0, 1 / out, out / abs(x)), None))


@builtin
def pow(x: Any, y: Any) -> Any:
    """`x` to the power `y`. For integers, a negative power is truncated."""
    dtype = result_type([x, y])
    if not isinstance(y, Scalar) and y in (1, 2, 3):
        return math.prod([x] * int(y - 1), start=Scalar(to_expr(x, dtype)))
    if dtype.is_float:
        return _root(real(x), y) if not isinstance(y, Scalar) and y in (0.5, -0.5) else _float_pow(x, y)
    base, power = map(Scalar, promoted([x, y]))
    result: Any = 1
    for bit in range(y.bit_length() or 1 if isinstance(y, int) else 8 * dtype.itemsize):
        result, base = where((power >> bit) & 1 != 0, result * base, result), base * base
    return where((power < 0) & (abs(x) != 1), 0, result)


def _shift(op: str, x: Any, count: Any, beyond: Callable[[Any], Any]) -> Any:
    value, by = map(Scalar, promoted([x, count]))
    if not value.dtype.is_integer:
        raise TypeError(f"shifts are not defined on {value.dtype}")
    width = 8 * value.dtype.itemsize
    if isinstance(count, int) and 0 <= count < width:
        return Scalar(call(op, value.expr, by.expr))
    shifted = Scalar(call(op, value.expr, call("and", by.expr, const(width - 1, by.dtype))))
    return where((by >= 0) & (by < width), shifted, beyond(value))


@builtin
def bitwise_left_shift(x: Any, count: Any) -> Any:
    """`x << count`. Bits shifted out are lost."""
    return _shift("shl", x, count, lambda value: 0)


@builtin
def bitwise_right_shift(x: Any, count: Any) -> Any:
    """`x >> count`, keeping the sign."""
    return _shift("shr", x, count, lambda value: -(value < 0).astype(value.dtype))


@cache
def _conversion(source: DType, dtype: DType) -> Formula:
    return Formula("astype", (convert(argument(0, source), dtype),))


def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: Device | str | None = None) -> Tensor:
    """`x` converted to `dtype`. Floats truncate to integers, within the type's range; NaN gives 0."""
    dtypes.checked("astype", dtype)
    if isinstance(x, Scalar):
        return x.astype(dtype)
    require_tensors("astype", x)
    x = x if device is None else x.to(device)
    if x.dtype is dtype:
        return x.copy() if copy else x
    return pointwise(x, formula=_conversion(x.dtype, dtype))


def to_dtype(x: Tensor, dtype: DType) -> Tensor:
    """`astype` for use inside ops, where no new handle is needed."""
    return x if x.dtype is dtype else pointwise(x, formula=_conversion(x.dtype, dtype))


def common_type(op: str, tensors: Sequence[Tensor]) -> DType:
    """The type that `tensors` promote to."""
    try:
        return reduce(dtypes.promote, [x.dtype for x in tensors])
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None


def widened(x: Tensor) -> Tensor:
    """`x` in the type that its arithmetic happens in."""
    return to_dtype(x, x.dtype.wide)
