"""The IR's types, constants and scalar ops in CUDA C."""

import math
from collections.abc import Sequence

import numpy as np

from adjoin.backend import MATH, DType, dtypes

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "quot": "/", "rem": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip
_WRAPPING = frozenset({"add", "sub", "mul", "shl"})


def is_half(dtype: DType) -> bool:
    return dtype.wide is not dtype


def ctype(dtype: DType) -> str:
    if dtype is dtypes.bool:
        return "bool"
    if dtype.is_float and not is_half(dtype):
        return "float" if dtype is dtypes.float32 else "double"
    return f"{'i' if dtype.kind == 'int' else 'u'}{8 * dtype.itemsize}"


def literal(value: float, dtype: DType) -> str:
    if dtype is dtypes.bool:
        return "true" if value else "false"
    if dtype is dtypes.int32 and value > -(2**31):
        return str(value) if value >= 0 else f"({value})"
    if dtype is dtypes.uint32:
        return f"{value}u"
    if dtype.is_integer:
        return f"{ctype(dtype)}({int(value) % 2**64}ull)"
    if math.isfinite(value) and not is_half(dtype):
        return f"({float(value)!r}{'f' if dtype is dtypes.float32 else ''})"
    bits = np.array(value, dtype.numpy).view(f"u{dtype.itemsize}").item()
    return f"bitcast<{ctype(dtype)}>(u{8 * dtype.itemsize}({bits:#x}))"


def convert(x: str, source: DType, dtype: DType) -> str:
    """The IR's `cast`."""
    if source is dtype:
        return x
    if is_half(source):
        return convert(f"from_{source}({x})", dtypes.float32, dtype)
    if is_half(dtype):
        return f"to_{dtype}({convert(x, source, dtypes.float32)})"
    if source.is_float and dtype.is_integer:
        low, high = (literal(limit, dtype) for limit in dtype.limits)
        return f"saturate<{ctype(dtype)}>({x}, {low}, {high})"
    return f"{ctype(dtype)}({x})"


def apply(op: str, dtype: DType, args: Sequence[str]) -> str:
    """An elementwise op on operands of `dtype`. Small integers come out promoted, as in C."""
    if op == "where":
        return "{} ? {} : {}".format(*args)
    if op in ("max", "min"):
        return f"{'larger' if op == 'max' else 'smaller'}<{ctype(dtype)}>({', '.join(args)})"
    if op in MATH or (op == "abs" and dtype.is_float):
        name = "fabs" if op == "abs" else op
        return f"{name}{'f' if dtype is dtypes.float32 else ''}({', '.join(args)})"
    if op == "div" and dtype is dtypes.float32:
        return f"divide({', '.join(args)})"
    if op == "not":
        return f"{'!' if dtype is dtypes.bool else '~'}{args[0]}"
    if op == "abs":
        return f"{args[0]} > 0 ? {args[0]} : {apply('neg', dtype, args)}"
    if op == "neg":
        return f"-{args[0]}" if dtype.is_float else apply("sub", dtype, ["0", args[0]])
    if op in _WRAPPING and dtype.is_integer:  # signed overflow is undefined in C
        args = [f"{'u64' if dtype.itemsize == 8 else 'u32'}({arg})" for arg in args]
    return f"{args[0]} {_OPERATORS[op]} {args[1]}"
