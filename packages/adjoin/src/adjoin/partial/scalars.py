"""Scalar ops in terms of other scalar ops. No rule leads back to the op that it stands for."""

import math
from collections.abc import Callable, Iterator

from adjoin.backend import COMPARISONS, Backend, DType, Expr, approximate, dtypes, rewrite, walk
from adjoin.backend.term import Term
from adjoin.partial.integers import in_int64

_LARGE = 2.0**28
"""From here on, `x * x + 1` is `x * x` in any float type."""


def _neg(x: Term) -> Term:
    return x * (x.dtype.limits[1] if x.dtype.kind == "uint" else -1)


def _max(a: Term, b: Term) -> Term:
    return a.unless((a < b) | b.op("ne", b), b)


def _min(a: Term, b: Term) -> Term:
    return a.unless((b < a) | b.op("ne", b), b)


def _not(x: Term) -> Term:
    return x.op("eq", False) if x.dtype is dtypes.bool else x.op("neg") - 1


def _copysign(x: Term, sign: Term) -> Term:
    bits = sign.view(dtypes.int64 if x.dtype is dtypes.float64 else dtypes.int32)
    return abs(x).unless(bits < 0, abs(x).op("neg"))


def _rint(x: Term) -> Term:
    whole = 2.0 ** (52 if x.dtype is dtypes.float64 else 23)  # so large that adding it rounds
    return x.unless(abs(x) < whole, (abs(x) + whole - whole).op("copysign", x))


def _floor(x: Term) -> Term:
    nearest = x.op("rint")
    return nearest.unless(x < nearest, nearest - 1)


def _half_exp(x: Term) -> Term:
    """`exp(x) / 2`, which is finite a little further than `exp(x)`. For large `x`, where `x - 1` is exact."""
    return (x - 1).op("exp") * (math.e / 2)


def _sinh(x: Term) -> Term:
    t = abs(x).op("expm1")
    return ((t + t / (t + 1)) * 0.5).unless(abs(x) > 40, _half_exp(abs(x))).op("copysign", x)


def _cosh(x: Term) -> Term:
    t = abs(x).op("exp")
    return ((t + x.like(1) / t) * 0.5).unless(abs(x) > 40, _half_exp(abs(x)))


def _asinh(x: Term) -> Term:
    size = (abs(x) + x * x / ((x * x + 1).op("sqrt") + 1)).op("log1p")
    return size.unless(abs(x) > _LARGE, abs(x).op("log") + math.log(2)).op("copysign", x)


def _acosh(x: Term) -> Term:
    t = x - 1
    near = (t + (t * (t + 2)).op("sqrt")).op("log1p")
    return near.unless(x > _LARGE, x.op("log") + math.log(2)).unless(x < 1, math.nan)


def _hypot(x: Term, y: Term) -> Term:
    small, large = abs(x).op("min", abs(y)), abs(x).op("max", abs(y))
    ratio = small / large
    length = (large * (ratio * ratio + 1).op("sqrt")).unless(large.op("eq", 0), 0)
    return length.unless(abs(x).op("eq", math.inf) | abs(y).op("eq", math.inf), math.inf)


_RULES: dict[str, Callable[..., Term]] = {
    "neg": _neg,
    "sub": lambda a, b: a + b.op("neg"),
    "abs": lambda x: (x + 0).unless(x < 0, x.op("neg")),  # adding 0 clears the sign of -0.0
    "max": _max,
    "min": _min,
    "le": lambda a, b: (a < b) | a.op("eq", b),
    "ne": lambda a, b: a.op("eq", b).op("not"),
    "not": _not,
    "xor": lambda a, b: (a | b) & (a & b).op("not"),
    "rem": lambda a, b: a - a.op("quot", b) * b,
    "copysign": _copysign,
    "rint": _rint,
    "floor": _floor,
    "ceil": lambda x: x.op("neg").op("floor").op("neg"),
    "trunc": lambda x: abs(x).op("floor").op("copysign", x),
    "log10": lambda x: x.op("log") * math.log10(math.e),
    "tan": lambda x: x.op("sin") / x.op("cos"),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: ((abs(x) * 2 / (x.like(1) - abs(x))).op("log1p") * 0.5).op("copysign", x),
    "hypot": _hypot,
}


def missing_dtype(backend: Backend, node: Expr) -> DType | None:
    """The dtype on which the backend lacks the op of `node`, if it does."""
    if node.op in COMPARISONS:
        typed = node.args[:1]
    else:
        typed = (node,) if node.op in ("load", "where") else (node, *node.args)
    return next((x.dtype for x in typed if not backend.supports(node.op, x.dtype)), None)


def _spellings(node: Expr) -> Iterator[Expr]:
    if node.op in _RULES:
        yield _RULES[node.op](*map(Term, node.args)).expr
    for float64 in True, False:
        if approximation := approximate(node, float64):
            yield approximation


def decomposed(backend: Backend, node: Expr) -> Expr | None:
    """A rule for `rewrite`: `node` in ops that the backend has, if it lacks this one and there is a way."""
    if not missing_dtype(backend, node):
        return None
    holes = tuple(Expr("hole", arg.dtype, attr=i) for i, arg in enumerate(node.args))
    for spelling in _spellings(Expr(node.op, node.dtype, holes, node.attr)):
        (plain,) = rewrite(
            in_int64(backend, [spelling]) or [spelling], lambda part: decomposed(backend, part)
        )
        if not any(missing_dtype(backend, part) for part in walk([plain]) if part not in holes):
            return rewrite([plain], dict(zip(holes, node.args)).get)[0]
    return None
