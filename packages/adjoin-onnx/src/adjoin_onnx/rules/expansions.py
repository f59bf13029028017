"""Scalar ops that ONNX lacks, or defines for fewer values than adjoin, in terms of those that it has."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import adjoin as aj
from adjoin import where
from adjoin.backend import DType, Expr, dtypes
from adjoin.ops.scalar import Scalar
from adjoin_onnx.sizes import ExportError


def _native(op: str, dtype: DType, *args: Any) -> Any:
    """ONNX's own version of an op that is being expanded."""
    return Scalar(Expr("native", dtype, tuple(arg.expr for arg in args), op))


def _is_negative(x: Any) -> Any:
    return (x < 0) | (1 / x < 0)


def _copysign(x: Any, y: Any) -> Any:
    return abs(x) * where(_is_negative(y), -1, 1).astype(x.dtype)


def _expm1(x: Any) -> Any:
    power = aj.exp(x)  # near 0, its rounding error cancels in the quotient
    return where(power == 1, x, where(abs(x) < 1, (power - 1) * (x / aj.log(power)), power - 1))


def _log1p(x: Any) -> Any:
    total = 1 + x
    return where((total == 1) | (x == math.inf), x, aj.log(total) * (x / (total - 1)))


def _hypot(x: Any, y: Any) -> Any:
    large, small = aj.maximum(abs(x), abs(y)), aj.minimum(abs(x), abs(y))
    length = where(large == 0, 0, large * aj.sqrt(1 + aj.square(small / large)))
    return where(aj.isinf(x) | aj.isinf(y), math.inf, length)


def _atan2(y: Any, x: Any) -> Any:
    slope = where(abs(y) == abs(x), (y != 0).astype(y.dtype), abs(y) / abs(x))
    return _copysign(where(_is_negative(x), math.pi - aj.atan(slope), aj.atan(slope)), y)


def _truncated(x: Any, dtype: DType) -> Any:
    low, high = dtype.limits
    inside = _native("cast", dtype, where(aj.isnan(x), 0, x))
    return where(x <= float(low), low, where(x >= float(high), high, inside))


def _shift(op: str, x: Any, count: Any) -> Any:
    unsigned = dtypes.from_numpy(np.dtype(f"u{x.dtype.itemsize}"))

    def shifted(bits: Any) -> Any:
        return _native(op, unsigned, bits.astype(unsigned), count.astype(unsigned)).astype(x.dtype)

    return shifted(x) if op == "shl" else where(x < 0, ~shifted(~x), shifted(x))


def _bits(x: Any) -> Any:
    """The bits of a float32, worked out in float64."""
    size = aj.minimum(abs(x).astype(dtypes.float64), 2.0**128)
    exponent = aj.maximum(aj.floor(aj.log2(size) + 1e-9), -126)
    bits = where(aj.isnan(x), 0x7FC00000, (exponent + 126) * 2**23 + size * 2 ** (23 - exponent))
    return _native("cast", dtypes.int32, bits - _is_negative(x).astype(dtypes.float64) * 2**31)


def _from_bits(bits: Any) -> Any:
    exponent, fraction = (part.astype(dtypes.float64) for part in (bits >> 23 & 255, bits & 2**23 - 1))
    size = where(exponent == 0, fraction * 2.0**-149, (fraction + 2**23) * 2 ** (exponent - 150))
    size = where((exponent == 255) & (fraction != 0), math.nan, size)
    return size.astype(dtypes.float32) * where(bits < 0, -1, 1)


_EXPANSIONS: dict[str, Callable[..., Any]] = {
    "ne": lambda x, y: ~(x == y),
    "rem": lambda x, y: x - _native("quot", x.dtype, x, y) * y,
    "trunc": lambda x: _copysign(aj.floor(abs(x)), x),
    "log2": lambda x: aj.log(x) / math.log(2),
    "log10": lambda x: aj.log(x) / math.log(10),
    "copysign": _copysign,
    "expm1": _expm1,
    "log1p": _log1p,
    "hypot": _hypot,
    "atan2": _atan2,
}


def expanded(node: Expr) -> Expr | None:
    """What to write for `node`, or None if ONNX's op of that name will do."""
    op, dtype, args = node.op, node.dtype, [Scalar(arg) for arg in node.args]
    result: Any = None
    if op in _EXPANSIONS:
        result = _EXPANSIONS[op](*args)
    elif op == "cast" and dtype.is_integer and args[0].dtype.is_float:
        result = _truncated(args[0], dtype)
    elif op == "neg" and dtype.kind == "uint":
        result = 0 - args[0]
    elif op in ("shl", "shr") and dtype.kind == "int":
        result = _shift(op, *args)
    elif op == "bitcast" and dtype in (dtypes.int32, dtypes.float32):
        result = _bits(args[0]) if dtype is dtypes.int32 else _from_bits(args[0])
    elif op == "bitcast":
        raise ExportError("ONNX cannot read the bits of a float64")
    return result if result is None else result.expr
