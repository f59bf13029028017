"""The IR's types and scalar ops in WGSL.

Small integers are held in 32 bits, half precision as its bits, and 64-bit integers as a low and a high word.
"""

from collections.abc import Sequence

import numpy as np

from adjoin.backend import DType, dtypes

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "quot": "/", "rem": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_SHIFTS = {"shl": "<<", "shr": ">>"}
BUILT_IN = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "round"}
_SIGNLESS = frozenset({"add", "sub", "mul", "neg", "shl"})


def wgsl_type(dtype: DType) -> str:
    if dtype is dtypes.bool:
        return "bool"
    if dtype is dtypes.float32:
        return "f32"
    return "vec2u" if dtype.itemsize == 8 else "i32" if dtype.kind == "int" else "u32"


def bits(value: float, dtype: DType) -> list[int]:
    """The words of a value in memory."""
    raw = np.array(value, dtype.numpy).tobytes()
    return [int.from_bytes(raw[at : at + 4], "little") for at in range(0, len(raw), 4)]


def from_words(words: Sequence[str], dtype: DType) -> str:
    """The value whose bits are the lowest of `words`."""
    if dtype.itemsize == 8:
        return f"vec2u({', '.join(words)})"
    if dtype is dtypes.bool:
        return f"({words[0]} != 0u)"
    return _wrapped(f"bitcast<{wgsl_type(dtype)}>({words[0]})", dtype)


def to_words(x: str, dtype: DType) -> str:
    """The bits of a value of at most one word, which a negative one fills."""
    return f"u32({x})" if dtype is dtypes.bool else f"bitcast<u32>({x})"


def literal(value: float, dtype: DType) -> str:
    if dtype is dtypes.float32 and np.isfinite(value) and (value == 0 or abs(value) > 1e-37):
        return f"({float(value)!r}f)"
    # WGSL refuses constant expressions that are not finite.
    return from_words(
        [f"opaque({word}u)" if dtype.is_float else f"({word}u)" for word in bits(value, dtype)], dtype
    )


def _wrapped(x: str, dtype: DType) -> str:
    return f"extractBits({x}, 0u, {8 * dtype.itemsize}u)" if dtype.itemsize < 4 else x


def convert(x: str, source: DType, dtype: DType) -> str:
    """The IR's `cast`."""
    if source is dtype:
        return x
    if source.wide is not source:
        return convert(f"from_{source}({x})", dtypes.float32, dtype)
    if dtype.wide is not dtype:
        return f"to_{dtype}({convert(x, source, dtypes.float32)})"
    if dtype is dtypes.bool:
        return apply("ne", source, [x, f"{wgsl_type(source)}()"])
    if dtype.is_float:
        return f"from_{source}({x})" if source.itemsize == 8 else f"f32({x})"
    if source.is_float:
        if dtype.itemsize >= 4:
            return f"to_{dtype}({x})"
        return "{}(clamp(to_int32({}), {}, {}))".format(wgsl_type(dtype), x, *dtype.limits)
    if source.itemsize == 8:
        return x if dtype.itemsize == 8 else from_words([f"({x}).x"], dtype)
    if dtype.itemsize == 8 and source.kind == "int":
        return f"widen({x})"
    return from_words([to_words(x, source), "0u"], dtype)


def reinterpret(x: str, source: DType, dtype: DType) -> str:
    """The IR's `bitcast`."""
    return x if dtype.itemsize == 8 else from_words([to_words(x, source)], dtype)


def apply(op: str, dtype: DType, args: Sequence[str]) -> str:
    """An elementwise op on operands of `dtype`. Functions that WGSL lacks are in the library."""
    a, b, listed = args[0], args[-1], ", ".join(args)
    if op == "where":
        return f"select({args[2]}, {args[1]}, {a})"
    if dtype.wide is not dtype:
        result = apply(op, dtypes.float32, [convert(x, dtype, dtypes.float32) for x in args])
        return convert(result, dtypes.float32, dtype) if op in ("max", "min") else result
    if dtype.is_float:
        return f"{BUILT_IN[op]}({a})" if op in BUILT_IN else f"{op}_float32({listed})"
    if dtype is dtypes.bool:
        bitwise = {"not": f"!{a}", "and": f"{a} & {b}", "or": f"{a} | {b}", "xor": f"{a} != {b}"}
        op = {"max": "or", "min": "and"}.get(op, op)
        return f"({bitwise.get(op) or f'u32({a}) {_OPERATORS[op]} u32({b})'})"
    if op == "abs" and dtype.kind == "uint":
        return a
    if op == "not":
        return _wrapped(f"~{a}", dtype)
    if dtype.itemsize == 8 and op not in ("and", "or", "xor"):
        if op in ("eq", "ne"):
            return f"{'all' if op == 'eq' else 'any'}({a} {_OPERATORS[op]} {b})"
        return f"{op}_{dtypes.uint64 if op in _SIGNLESS else dtype}({listed})"
    if op in ("lt", "le", "eq", "ne"):
        return f"(({a}) {_OPERATORS[op]} ({b}))"
    if op in ("max", "min", "abs"):
        return _wrapped(f"{op}({listed})", dtype)
    if op == "neg":
        return _wrapped(f"(0 - {a})", dtype)
    if op in _SHIFTS:
        return _wrapped(f"({a} {_SHIFTS[op]} u32({b}))", dtype)
    if op == "rem":  # some drivers get the remainder of a negative number wrong
        return f"({a} - {a} / {b} * {b})"
    return _wrapped(f"({a} {_OPERATORS[op]} {b})", dtype)


def formula(op: str, dtype: DType, source: DType, args: Sequence[str]) -> str:
    """Any op that is no load and no reduction. `source` is the type of its last argument."""
    if op == "cast":
        return convert(args[0], source, dtype)
    return reinterpret(args[0], source, dtype) if op == "bitcast" else apply(op, source, args)
