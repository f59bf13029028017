"""What a kernel's parameters are, and whether a call's arguments fit them."""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adjoin.backend import DType, Operand, RawLaunch, dtypes


class Parameter(NamedTuple):
    takes: tuple[str, ...]
    """Which of "tensor", "int", "float" and "bytes". PTX often leaves several open."""
    size: int
    dtype: DType | None = None
    """Its own, or that of what it points to, if that is known."""


_LONG = 8 * struct.calcsize("l")
_C_TYPES: dict[str, DType] = {
    "bool": dtypes.bool,
    "short": dtypes.int16, "unsigned short": dtypes.uint16,
    "int": dtypes.int32, "unsigned": dtypes.uint32,
    "long": getattr(dtypes, f"int{_LONG}"), "unsigned long": getattr(dtypes, f"uint{_LONG}"),
    "long long": dtypes.int64, "unsigned long long": dtypes.uint64,
    "__half": dtypes.float16, "__nv_bfloat16": dtypes.bfloat16,
    "float": dtypes.float32, "double": dtypes.float64,
}  # fmt: skip
_PTX_TYPES: dict[str, tuple[str, ...]] = {"f32": ("float",), "f64": ("float",), "b32": ("int", "float")}
_PTX_TYPES |= {"u64": ("int", "tensor"), "b64": ("int", "float", "tensor")}

PROBE = """
struct __half; struct __nv_bfloat16;
template <class @T> struct @Type { enum { @number = 0, @pointer = 0 }; };
template <class @T> struct @Type<const @T> : @Type<@T> {};
template <class @T> struct @Type<volatile @T> : @Type<@T> {};
template <class @T> struct @Type<const volatile @T> : @Type<@T> {};
template <class @T> struct @Type<@T*> { enum { @number = @Type<@T>::@number, @pointer = 1 }; };
template <class @T> struct @Type<@T* __restrict__> : @Type<@T*> {};
template <int...> struct @List {};
template <class... @T> __device__
@List<(int(sizeof(@T)) * 1000 + @Type<@T>::@pointer * 100 + @Type<@T>::@number)...>
@describe(void (*)(@T...));
template <class> __global__ void @probe() {}
"""
"""Follows the user's source. The mangled name of `probe(kernel)` then holds a number for each parameter."""
PROBE += "".join(
    f"template <> struct @Type<{name}> {{ enum {{ @number = {number}, @pointer = 0 }}; }};\n"
    for number, name in enumerate(_C_TYPES, 1)
)
PROBE = PROBE.replace("@", "adjoin_")  # a namespace would not keep out the user's macros, such as T


def probe(kernel: str) -> str:
    return f"adjoin_probe<decltype(adjoin_describe({kernel}))>"


def from_probe(mangled: str) -> list[Parameter]:
    found = []
    for code in map(int, re.findall(r"Li(\d+)E", mangled)):
        size, is_pointer, dtype = code // 1000, code // 100 % 10, [None, *_C_TYPES.values()][code % 100]
        if is_pointer:
            takes = "tensor"
        elif dtype is not None and dtype.wide is dtype:
            takes = "float" if dtype.is_float else "int"
        else:
            takes = "int" if size == 1 else "bytes"
        found.append(Parameter((takes,), size, dtype))
    return found


def from_ptx(ptx: str, name: str) -> list[Parameter]:
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.DOTALL)
    entries = dict(re.findall(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?", code))
    if name not in entries:
        raise ValueError(f"{name}: the PTX has no such kernel; it has {', '.join(entries) or 'none'}")
    found = []
    for text in filter(str.strip, entries[name].split(",")):
        scalar, array = re.search(r"\.([busf])(8|16|32|64)\b", text), re.search(r"\[\s*(\d+)\s*\]", text)
        if not scalar:
            raise ValueError(f"{name}: cannot pass the parameter `{text.strip()}`")
        size = int(scalar[2]) // 8
        if array:
            found.append(Parameter(("bytes",), size * int(array[1])))
        elif re.search(r"\.ptr\b", text):
            found.append(Parameter(("tensor",), size))
        else:
            found.append(Parameter(_PTX_TYPES.get(scalar[1] + scalar[2], ("int",)), size))
    return found


def packed(
    launch: RawLaunch, parameters: Sequence[Parameter], operands: Sequence[Operand]
) -> list[bytes | int]:
    """For each parameter, its bytes or else the number of the buffer whose address it is."""
    if len(launch.arguments) != len(parameters):
        raise TypeError(
            f"{launch.name}: the kernel takes {len(parameters)} arguments, but got {len(launch.arguments)}"
        )
    found = []
    for number, (argument, parameter) in enumerate(zip(launch.arguments, parameters)):
        try:
            found.append(_packed(argument, parameter, operands))
        except (TypeError, OverflowError) as error:
            raise type(error)(f"{launch.name}: argument {number} {error}") from None
    return found


def _packed(argument: object, parameter: Parameter, operands: Sequence[Operand]) -> bytes | int:
    takes, size, dtype = parameter
    if isinstance(argument, RawLaunch.Pointer) and "tensor" in takes:
        given = operands[argument.buffer].dtype
        if dtype and given is not dtype and not _same_but_for_sign(given, dtype):
            raise TypeError(f"is {given}, but the kernel takes a pointer to {dtype}; convert it with astype")
        return argument.buffer
    if argument is None and "tensor" in takes:
        return bytes(size)
    if isinstance(argument, bytes) and len(argument) == size and takes != ("tensor",):
        return argument
    if isinstance(argument, int) and "int" in takes:
        low, high = dtype.limits if dtype else (-(2 ** (8 * size - 1)), 2 ** (8 * size) - 1)
        if not low <= argument <= high:
            raise OverflowError(f"is {argument}, which does not fit the kernel's {dtype or 'parameter'}")
        return argument.to_bytes(size, "little", signed=argument < 0)
    if isinstance(argument, int | float) and "float" in takes:
        with np.errstate(over="ignore"):
            return np.array(argument, f"f{size}").tobytes()
    described = "a tensor" if isinstance(argument, RawLaunch.Pointer) else repr(argument)
    wanted = {"tensor": "a tensor", "bytes": f"{size} bytes"}.get(takes[0], f"a {8 * size}-bit {takes[0]}")
    raise TypeError(f"is {described}, but the kernel takes {wanted}")


def _same_but_for_sign(a: DType, b: DType) -> bool:
    return a.is_integer and b.is_integer and a.itemsize == b.itemsize
