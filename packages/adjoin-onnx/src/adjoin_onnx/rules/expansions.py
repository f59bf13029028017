"""Scalar ops that ONNX lacks, or defines for fewer values than adjoin, in terms of those that it has."""

import math
from collections.abc import Callable

import numpy as np

from adjoin.backend import DType, Expr, Term, dtypes
from adjoin_onnx.sizes import ExportError


def _native(op: str, dtype: DType, *args: Term) -> Term:
    """ONNX's own version of an op that is being expanded."""
    return Term(Expr("native", dtype, tuple(arg.expr for arg in args), op))


def _is_negative(x: Term) -> Term:
    return (x < 0) | (x.like(1) / x < 0)


def _copysign(x: Term, y: Term) -> Term:
    return abs(x) * x.like(1).unless(_is_negative(y), -1)


def _expm1(x: Term) -> Term:
    power = x.op("exp")
    near = (power - 1) * (x / power.op("log"))  # the rounding error of `power` cancels in the quotient
    return (power - 1).unless(abs(x) < 1, near).unless(power.op("eq", 1), x)


def _log1p(x: Term) -> Term:
    total = x + 1
    return (total.op("log") * (x / (total - 1))).unless(total.op("eq", 1) | x.op("eq", math.inf), x)


def _hypot(x: Term, y: Term) -> Term:
    large = abs(x).op("max", abs(y))
    ratio = abs(x).op("min", abs(y)) / large
    length = (large * (ratio * ratio + 1).op("sqrt")).unless(large.op("eq", 0), 0)
    return length.unless(abs(x).op("eq", math.inf) | abs(y).op("eq", math.inf), math.inf)


def _atan2(y: Term, x: Term) -> Term:
    angle = (abs(y) / abs(x)).unless(abs(y).op("eq", abs(x)), y.op("ne", 0).to(y.dtype)).op("atan")
    return _copysign(angle.unless(_is_negative(x), x.like(math.pi) - angle), y)


def _truncated(x: Term, dtype: DType) -> Term:
    low, high = dtype.limits
    inside = _native("cast", dtype, x.unless(x.op("ne", x), 0))
    return inside.unless(x.op("le", float(low)), low).unless(x.like(float(high)).op("le", x), high)


def _shift(op: str, x: Term, count: Term) -> Term:
    unsigned = dtypes.from_numpy(np.dtype(f"u{x.dtype.itemsize}"))

    def shifted(bits: Term) -> Term:
        return _native(op, unsigned, bits.to(unsigned), count.to(unsigned)).to(x.dtype)

    return shifted(x) if op == "shl" else shifted(x).unless(x < 0, shifted(x.op("not")).op("not"))


def _bits(x: Term) -> Term:
    """The bits of a float32, worked out in float64."""
    size = abs(x).to(dtypes.float64).op("min", 2.0**128)
    exponent = (size.op("log2") + 1e-9).op("floor").op("max", -126)
    bits = (exponent + 126) * 2**23 + size * size.like(2).op("pow", size.like(23) - exponent)
    sign = _is_negative(x).to(dtypes.float64) * 2**31
    return _native("cast", dtypes.int32, bits.unless(x.op("ne", x), 0x7FC00000) - sign)


def _from_bits(bits: Term) -> Term:
    exponent = bits.op("shr", 23).op("and", 255).to(dtypes.float64)
    fraction = bits.op("and", 2**23 - 1).to(dtypes.float64)
    size = (fraction + 2**23) * fraction.like(2).op("pow", exponent - 150)
    size = size.unless(exponent.op("eq", 0), fraction * 2.0**-149)
    size = size.unless(exponent.op("eq", 255) & (fraction > 0), math.nan).to(dtypes.float32)
    return size * size.like(1).unless(bits < 0, -1)


_EXPANSIONS: dict[str, Callable[..., Term]] = {
    "ne": lambda x, y: x.op("eq", y).op("not"),
    "rem": lambda x, y: x - _native("quot", x.dtype, x, y) * y,
    "trunc": lambda x: _copysign(abs(x).op("floor"), x),
    "log2": lambda x: x.op("log") / math.log(2),
    "log10": lambda x: x.op("log") / math.log(10),
    "copysign": _copysign,
    "expm1": _expm1,
    "log1p": _log1p,
    "hypot": _hypot,
    "atan2": _atan2,
}


def expanded(node: Expr) -> Expr | None:
    """What to write for `node`, or None if ONNX's op of that name will do."""
    op, dtype, args = node.op, node.dtype, [Term(arg) for arg in node.args]
    if op in _EXPANSIONS:
        return _EXPANSIONS[op](*args).expr
    if op == "cast" and dtype.is_integer and args[0].dtype.is_float:
        return _truncated(args[0], dtype).expr
    if op == "neg" and dtype.kind == "uint":
        return (args[0].like(0) - args[0]).expr
    if op in ("shl", "shr") and dtype.kind == "int":
        return _shift(op, *args).expr
    if op == "bitcast" and dtype in (dtypes.int32, dtypes.float32):
        return (_bits if dtype is dtypes.int32 else _from_bits)(args[0]).expr
    if op == "bitcast":
        raise ExportError("ONNX cannot read the bits of a float64")
    return None
