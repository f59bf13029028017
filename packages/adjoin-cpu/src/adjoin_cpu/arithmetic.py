"""The kernel IR's scalar ops as LLVM instructions, on scalars and on vectors alike."""

from collections.abc import Sequence

from adjoin.backend import COMPARISONS, DType, dtypes
from adjoin_cpu.ir import BOOL, DOUBLE, FLOAT, I8, I16, I32, I64, Type, Value
from adjoin_cpu.vectors import all_lanes, lane, splat

_HALF = Type("half")
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_FLOAT_INTRINSICS = {"abs": "fabs", "mad": "fmuladd"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")
}
# The signed instruction, then the unsigned one.
_BY_SIGN = {
    "lt": ("slt", "ult"), "le": ("sle", "ule"), "max": ("smax", "umax"), "min": ("smin", "umin"),
    "shr": ("ashr", "lshr"), "quot": ("sdiv", "udiv"), "rem": ("srem", "urem"),
}  # fmt: skip


def register_type(dtype: DType) -> Type:
    """Half precision is held as its bits."""
    named = {dtypes.bool: BOOL, dtypes.float32: FLOAT, dtypes.float64: DOUBLE}
    return named.get(dtype) or Type(f"i{8 * dtype.itemsize}")


def memory_type(dtype: DType) -> Type:
    return I8 if dtype is dtypes.bool else register_type(dtype)


def from_memory(x: Value, dtype: DType) -> Value:
    return x.differs(0) if dtype is dtypes.bool else x


def to_memory(x: Value, dtype: DType) -> Value:
    return x.code.convert("zext", x, memory_type(dtype))


def apply(op: str, dtype: DType, args: Sequence[Value]) -> Value:
    """`op` on operands of `dtype`. Beside the IR's ops there is `mad`, which is `a * b + c`."""
    lanes = max(arg.type.lanes for arg in args)
    if op == "where" and args[0].type.lanes < lanes and dtype is not dtypes.bool:
        return _choose(args[0], splat(args[1], lanes), splat(args[2], lanes))
    args = [splat(arg, lanes) for arg in args]
    if op == "where":
        return args[0].code.select(*args)
    return _float_op(op, args) if dtype.is_float else _integer_op(op, dtype, args)


def _choose(condition: Value, a: Value, b: Value) -> Value:
    """By one condition for all lanes, as at a padded edge. LLVM would make a `select` a slow, masked load."""
    code, bits = a.code, Type(f"i{8 * a.type.size}")
    mask = splat(code.convert("sext", condition, bits), a.type.lanes)
    x, y = (code.convert("bitcast", each, bits) for each in (a, b))
    return code.convert("bitcast", (x & mask) | (y & code.binary("xor", mask, -1)), a.type)


def _float_op(op: str, args: Sequence[Value]) -> Value:
    a, b, code = args[0], args[-1], args[0].code
    if op in _FLOAT_OPS:
        return code.binary(_FLOAT_OPS[op], a, b)
    if op in _FLOAT_COMPARISONS:
        return code.compare(f"fcmp {_FLOAT_COMPARISONS[op]}", a, b)
    if op in _FLOAT_INTRINSICS:
        return code.intrinsic(_FLOAT_INTRINSICS[op], *args)
    if op == "neg":
        return code.pure(a.type, "fneg {}", a)
    if op in ("max", "min"):
        # The first select is one instruction and keeps a NaN in `a`. The second folds if `b` is a constant.
        best = code.select(code.compare("fcmp ogt" if op == "max" else "fcmp olt", b, a), b, a)
        return code.select(code.compare("fcmp uno", b, b), b, best)
    return _fmod(a, b) if op == "fmod" and a.type.size == 4 and a.type.lanes > 1 else _library_call(op, args)


def _fmod(a: Value, b: Value) -> Value:
    """Of float32 vectors. In float64, a quotient below 2**28 has the right integer part."""
    code = a.code
    x, y = (code.convert("fpext", each, DOUBLE) for each in (a, b))
    quotient = code.intrinsic("trunc", code.binary("fdiv", x, y))
    rest = code.convert("fptrunc", code.binary("fsub", x, code.binary("fmul", quotient, y)), FLOAT)
    is_exact = code.compare("fcmp olt", code.intrinsic("fabs", quotient), 2**28)
    is_number = code.compare("fcmp ord", rest, rest)
    return else_library(code.intrinsic("copysign", rest, a), is_exact & is_number, "fmod", [a, b])


def else_library(quick: Value, is_right: Value, name: str, args: Sequence[Value]) -> Value:
    """`quick` in the lanes where it `is_right`, and the C library's function in any others."""
    code = quick.code
    result = code.variable(quick)
    with code.when((all_lanes(is_right, None) if is_right.type.lanes > 1 else is_right).equals(0)):
        result.set(code.select(is_right, quick, _library_call(name, args)))
    return result.get()


def _library_call(name: str, args: Sequence[Value]) -> Value:
    """The C library's function on each lane. Only the double versions have the same names everywhere."""
    code, type = args[0].code, args[0].type

    def scalar(operands: Sequence[Value]) -> Value:
        wide = [code.convert("fpext", operand, DOUBLE) for operand in operands]
        return code.convert("fptrunc", code.pure(DOUBLE, code.declare(DOUBLE, name, *wide), *wide), type)

    if type.lanes == 1:
        return scalar(args)
    result = code.variable(args[0])
    with code.loop(0, type.lanes) as index:
        item = scalar([lane(arg, index) for arg in args])
        result.set(code.emit(type, f"insertelement {result.get()}, {item}, {index}"))
    return result.get()


def _integer_op(op: str, dtype: DType, args: Sequence[Value]) -> Value:
    a, b, code = args[0], args[-1], args[0].code
    signed = dtype.kind == "int"
    name = _BY_SIGN[op][not signed] if op in _BY_SIGN else op
    if op in COMPARISONS:
        return code.compare(f"icmp {name}", a, b)
    if op in ("max", "min"):
        return code.intrinsic(name, a, b)
    if op == "neg":
        return 0 - a
    if op == "not":
        return code.binary("xor", a, -1)
    if op == "abs":
        return code.intrinsic("abs", a, code.value(0, BOOL)) if signed else a
    if op in ("quot", "rem") and a.type.lanes > 1:
        return _vector_division(name, dtype, a, b)
    return code.binary(name, a, b)


def _vector_division(instruction: str, dtype: DType, a: Value, b: Value) -> Value:
    """Processors divide integers one at a time. In float64 the quotient of 32-bit ones is exact."""
    code = a.code

    def through_floats(narrow: DType) -> Value:
        x, y = (cast(cast(each, dtype, narrow), narrow, dtypes.float64) for each in (a, b))
        back = "fptosi" if narrow.kind == "int" else "fptoui"
        quotient = cast(code.convert(back, code.binary("fdiv", x, y), register_type(narrow)), narrow, dtype)
        return quotient if instruction.endswith("div") else a - quotient * b

    if dtype.itemsize <= 4:
        return through_floats(dtype)
    result, signed = code.variable(a), dtype.kind == "int"
    # Signed numbers are mostly indices. Unsigned ones are mostly random bits, over a short range.
    for small in code.cases(all_lanes(code.compare("icmp ult", a | b if signed else b, 2**31), None)):
        if not small:
            result.set(code.binary(instruction, a, b))
        else:
            result.set(through_floats(dtypes.int32) if signed else _in_two_steps(instruction, a, b))
    return result.get()


def _in_two_steps(instruction: str, a: Value, b: Value) -> Value:
    """For a short `b`. A quotient that is a little too low leaves so little of `a` that the next is exact."""
    code, divisor = a.code, cast(b, dtypes.int64, dtypes.float64)
    rough = code.binary("fdiv", code.convert("uitofp", a, DOUBLE), divisor)
    first = code.convert("fptoui", code.binary("fmul", rough, code.value(1 - 2**-50, rough.type)), I64)
    rest = a - first * b
    second = code.convert("fptosi", code.binary("fdiv", code.convert("sitofp", rest, DOUBLE), divisor), I64)
    return first + second if instruction.endswith("div") else rest - second * b


def cast(x: Value, source: DType, dtype: DType) -> Value:
    code, type = x.code, register_type(dtype)
    if source.wide is not source:
        return cast(_widen_half(x, source), dtypes.float32, dtype)
    if dtype.wide is not dtype:
        return _narrow_to_half(cast(x, source, dtypes.float32), dtype)
    if dtype is dtypes.bool:
        return apply("ne", source, [x, code.value(0, x.type)])
    signed, grows = source.kind == "int", dtype.itemsize >= source.itemsize
    if source.is_float and dtype.is_float:
        return code.convert("fpext" if grows else "fptrunc", x, type)
    if source.is_float:
        return _saturate(x, dtype)
    if dtype.is_float:
        return code.convert("sitofp" if signed else "uitofp", x, type)
    return code.convert(("sext" if signed else "zext") if grows else "trunc", x, type)


def _saturate(x: Value, dtype: DType) -> Value:
    """Written out, since LLVM expands its own saturating conversion lane by lane."""
    code, type = x.code, register_type(dtype).times(x.type.lanes)
    low, high = (int(limit) for limit in dtype.limits)
    result = code.convert("fptosi" if dtype.kind == "int" else "fptoui", x, type)
    for test, bound, value in (("ole", low, low), ("oge", high + 1, high), ("uno", 0, 0)):
        result = code.select(code.compare(f"fcmp {test}", x, bound), code.value(value, type), result)
    return result


def _widen_half(x: Value, dtype: DType) -> Value:
    code = x.code
    if dtype is dtypes.float16:
        return code.convert("fpext", code.convert("bitcast", x, _HALF), FLOAT)
    return code.convert("bitcast", code.binary("shl", code.convert("zext", x, I32), 16), FLOAT)


def _narrow_to_half(x: Value, dtype: DType) -> Value:
    code = x.code
    if dtype is dtypes.float16:
        return code.convert("bitcast", code.convert("fptrunc", x, _HALF), I16)
    bits = code.convert("bitcast", x, I32)
    top = code.binary("lshr", bits, 16)
    nearest_even = code.binary("lshr", bits + 0x7FFF + (top & 1), 16)
    return code.convert("trunc", code.select(code.compare("fcmp uno", x, x), top | 0x40, nearest_even), I16)
