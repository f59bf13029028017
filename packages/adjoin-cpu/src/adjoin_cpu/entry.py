"""The way from Python into a program: a generated built-in function.

Through ctypes, the call alone would cost more than a small op's work. Only the interpreter's stable ABI is
used, so the cached code suits every version.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_void_p, py_object
from functools import cache
from struct import Struct

import llvmlite.binding as llvm

from adjoin_cpu import dispatch
from adjoin_cpu.ir import BOOL, I32, I64, POINTER, VOID, Function, Int, Type, Value, module
from adjoin_cpu.jit import Jit
from adjoin_cpu.memory import Buffer

_HEAD = Struct("4P")
"""What comes before the program: the routine that runs it, a scratch or 0, `_ADDRESS`, how many buffers."""
_ADDRESS = sys.intern("address")
_ONE_ARGUMENT = 8  # METH_O

_new_function = PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(("PyCFunction_NewEx", ctypes.pythonapi))


class _Definition(ctypes.Structure):
    """A `PyMethodDef`."""

    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


def entry_routine() -> str:
    """`entry(head and program, buffers)` finds the buffers' addresses, and runs without the GIL."""
    code = Function(POINTER, POINTER, result=POINTER)
    data, buffers = code.parameters

    def python(result: Type, name: str, *arguments: Int) -> Value:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), c_void_p).value)
        values = [code.value(argument) for argument in arguments]
        return code.emit(result, code.declare(result, name, *values).format(*values))

    def unless_raised(result: Value) -> Value:
        with code.when(code.emit(BOOL, f"icmp eq {result}, null")):
            code.finish(result)
        return result

    head = python(POINTER, "PyBytes_AsString", data)
    run, scratch, name = (code.load(POINTER, head + 8 * word) for word in range(3))
    count = code.load(I64, head + 24)
    slots = code.emit(POINTER, f"alloca i64, {count + 1}")
    code.store(0, slots)
    with code.loop(0, count) as i:
        buffer = unless_raised(python(POINTER, "PySequence_GetItem", buffers, i))
        address = python(POINTER, "PyObject_GetAttr", buffer, name)
        python(VOID, "Py_DecRef", buffer)
        code.store(python(POINTER, "PyLong_AsVoidPtr", unless_raised(address)), slots + (i + 1) * 8)
        python(VOID, "Py_DecRef", address)
    thread = python(POINTER, "PyEval_SaveThread")
    status = code.call(run, head + _HEAD.size, slots, scratch, result=I32)
    python(VOID, "PyEval_RestoreThread", thread)
    code.finish(python(POINTER, "PyLong_FromSsize_t", code.convert("zext", status, I64)))
    return module(code)


@cache
def _definition(jit: Jit) -> int:
    """Its address. It is never freed, since functions refer to it until the very end of the process."""
    definition = _Definition(b"run", jit.address(entry_routine()), _ONE_ARGUMENT)
    ctypes.pythonapi.Py_IncRef(py_object(definition))
    return ctypes.addressof(definition)


def entry(jit: Jit, program: bytes, buffers: int, scratch: int = 0) -> Callable[[Sequence[Buffer]], int]:
    """`dispatch.run_routine` for `program`, as a function of that many buffers."""
    head = _HEAD.pack(jit.address(dispatch.run_routine(jit.target)), scratch, id(_ADDRESS), buffers)
    return _new_function(_definition(jit), head + program, None)  # type: ignore[no-any-return]
