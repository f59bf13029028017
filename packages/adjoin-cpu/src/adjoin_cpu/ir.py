"""A small writer of LLVM IR text.

It does the little optimising that generated code needs, so that LLVM's slow passes need not run: a pure
instruction is written once, in the outermost loop that has its operands, and Python integers fold.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

ENTRY = "entry"
"""The name of a module's one public function."""


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def times(self, lanes: int) -> "Type":
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def size(self) -> int:
        """The bytes of one element."""
        return {"float": 4, "double": 8, "ptr": 8}.get(self.element) or int(self.element[1:]) // 8

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


VOID, BOOL, I8, I16, I32, I64 = (Type(name) for name in ("void", "i1", "i8", "i16", "i32", "i64"))
FLOAT, DOUBLE, POINTER = Type("float"), Type("double"), Type("ptr")


@dataclass(slots=True, eq=False)
class Value:
    """An operand. Its operators are those of signed integers; adding to a pointer counts bytes."""

    code: "Function"
    type: Type
    name: str
    depth: int = 0
    """The number of scopes around its definition."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, other: "Int") -> "Value":
        if other == 0:
            return self
        if self.type == POINTER:
            offset = self.code.value(other)
            return self.code.pure(POINTER.times(offset.type.lanes), "getelementptr i8, {}, {}", self, offset)
        return self.code.binary("add", self, other)

    def __sub__(self, other: "Int") -> "Value":
        return self if other == 0 else self.code.binary("sub", self, other)

    def __rsub__(self, other: int) -> "Value":
        return self.code.value(other, self.type) - self

    def __mul__(self, other: "Int") -> "Value":
        return self if other == 1 else self.code.binary("mul", self, other)

    def __floordiv__(self, other: "Int") -> "Value":
        return self if other == 1 else self.code.binary("udiv", self, other)

    def __rfloordiv__(self, other: int) -> "Value":
        return self.code.value(other, self.type) // self

    def __mod__(self, other: "Int") -> "Value":
        return self.code.binary("urem", self, other)

    def __and__(self, other: "Int") -> "Value":
        return self.code.binary("and", self, other)

    def __or__(self, other: "Int") -> "Value":
        return self.code.binary("or", self, other)

    def __lt__(self, other: "Int") -> "Value":
        return self.code.compare("icmp slt", self, other)

    def __gt__(self, other: "Int") -> "Value":
        return self.code.compare("icmp sgt", self, other)

    def equals(self, other: "Int") -> "Value":
        return self.code.compare("icmp eq", self, other)

    def differs(self, other: "Int") -> "Value":
        return self.code.compare("icmp ne", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Int = int | Value
"""An integer that is known now, or only when the code runs."""


class Variable(NamedTuple):
    """A value that changes. LLVM turns it into registers."""

    place: Value
    type: Type

    def get(self) -> Value:
        return self.place.code.load(self.type, self.place)

    def set(self, value: Int) -> None:
        self.place.code.store(self.place.code.value(value, self.type), self.place)


@dataclass
class _Scope:
    floor: int
    """The depth of the nearest branch around it, out of which nothing is hoisted."""
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Function:
    def __init__(self, *parameters: Type, name: str = ENTRY, result: Type = VOID) -> None:
        self.name, self.result = name, result
        self.parameters = [Value(self, type, f"%p{index}") for index, type in enumerate(parameters)]
        self.intrinsics: dict[str, None] = {}
        """The declarations that the module needs."""
        self._variables: list[str] = []
        self._scopes = [_Scope(0)]
        self._names = 0

    def __str__(self) -> str:
        linkage = "" if self.name == ENTRY else "internal "
        head = (
            f"define {linkage}{self.result} @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        )
        end = "ret void" if self.result == VOID else "unreachable"
        return "\n".join([head, *self._variables, *self._scopes[0].lines, end, "}"])

    # Instructions

    def do(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    def emit(self, type: Type, text: str) -> Value:
        """An instruction that stays where it is."""
        value = Value(self, type, f"%{self._name()}", len(self._scopes) - 1)
        self.do(text if type == VOID else f"{value.name} = {text}")
        return value

    def pure(self, type: Type, template: str, *operands: Value) -> Value:
        """An instruction that depends on its operands alone, and is safe to run early."""
        text = template.format(*operands)
        for scope in self._scopes:
            if text in scope.known:
                return scope.known[text]
        depth = max(self._scopes[-1].floor, *(operand.depth for operand in operands))
        value = self._scopes[depth].known[text] = Value(self, type, f"%{self._name()}", depth)
        self._scopes[depth].lines.append(f"{value.name} = {text}")
        return value

    def value(self, value: Int | float, type: Type = I64) -> Value:
        """`value` as an operand: a number becomes a constant of `type`."""
        if isinstance(value, Value):
            return value
        text = "0x" + struct.pack(">d", value).hex() if type.is_float else str(int(value))
        return Value(self, type, text if type.lanes == 1 else f"splat ({type.element} {text})")

    def vector(self, type: Type, items: Sequence[int]) -> Value:
        """A constant with one integer for each lane."""
        elements = ", ".join(f"{type.element} {int(item)}" for item in items)
        return Value(self, type.times(len(items)), f"<{elements}>")

    def binary(self, op: str, a: Value, b: Int) -> Value:
        return self.pure(a.type, op + " {}, {.name}", a, self.value(b, a.type))

    def compare(self, op: str, a: Value, b: Int) -> Value:
        return self.pure(BOOL.times(a.type.lanes), op + " {}, {.name}", a, self.value(b, a.type))

    def select(self, condition: Value, a: Value, b: Int) -> Value:
        return self.pure(a.type, "select {}, {}, {}", condition, a, self.value(b, a.type))

    def convert(self, op: str, x: Value, element: Type) -> Value:
        type = element.times(x.type.lanes)
        return x if type == x.type else self.pure(type, f"{op} {{}} to {type}", x)

    def minimum(self, a: Int, b: Int) -> Int:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.intrinsic("smin", self.value(a), self.value(b))

    def declare(self, type: Type, name: str, *arguments: Value) -> str:
        """Declares an outside function, and returns the template of a call to it."""
        self.intrinsics[f"declare {type} @{name}({', '.join(str(a.type) for a in arguments)})"] = None
        return f"call {type} @{name}({', '.join('{}' for _ in arguments)})"

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """A pure intrinsic whose result has the type of its first argument."""
        type = arguments[0].type
        return self.pure(type, self.declare(type, f"llvm.{name}.{type.suffix}", *arguments), *arguments)

    def call(self, callee: "Function | Value", *arguments: Int, result: Type = VOID) -> Value:
        """Calls a function of this module, or one at an address."""
        name = callee.name if isinstance(callee, Value) else f"@{callee.name}"
        return self.emit(result, f"call {result} {name}({', '.join(str(self.value(a)) for a in arguments)})")

    # Memory

    def load(self, type: Type, address: Value) -> Value:
        return self.emit(type, f"load {type}, {address}, align {type.size or 1}")

    def read(self, type: Type, address: Value) -> Value:
        """A load from memory that does not change once `address` is known."""
        return self.pure(type, f"load {type}, {{}}, align {type.size}", address)

    def store(self, value: Int, address: Value) -> None:
        value = self.value(value)
        self.do(f"store {value}, {address}, align {value.type.size or 1}")

    def pin(self, address: Value) -> Value:
        """`address` anew, so that a `read` through it sees what has been written so far."""
        return self.emit(POINTER, f"getelementptr i8, {address}, i64 0")

    def variable(self, initial: Int) -> Variable:
        initial = self.value(initial)
        variable = Variable(Value(self, POINTER, f"%{self._name()}"), initial.type)
        self._variables.append(f"{variable.place.name} = alloca {initial.type}")
        variable.set(initial)
        return variable

    # Control

    @contextmanager
    def loop(self, begin: Int, end: Int, step: Int = 1) -> Iterator[Int]:
        """Like `range`. What is hoisted out of it runs even if it is empty."""
        if isinstance(begin, int) and isinstance(end, int) and isinstance(step, int):  # noqa: SIM102
            if 0 < end - begin <= step:
                yield begin
                return
        label, first, last = self._name(), self.value(begin), self.value(end)
        entered = first < last
        with self._scope(self._scopes[-1].floor):
            self.do(f"br label %{label}.head\n{label}.head:")
            self.do(f"br {entered}, label %{label}.body, label %{label}.end\n{label}.body:")
            position = self.emit(
                I64, f"phi i64 [{first.name}, %{label}.head], [%{label}.next, %{label}.latch]"
            )
            yield position
            self.do(f"br label %{label}.latch\n{label}.latch:")
            self.do(f"%{label}.next = add nsw {position}, {self.value(step).name}")
            again = self.emit(BOOL, f"icmp slt i64 %{label}.next, {last.name}")
            self.do(f"br {again}, label %{label}.body, label %{label}.end\n{label}.end:")

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop that only `leave` ends. It gives the label to pass to that."""
        label = self._name()
        with self._scope(len(self._scopes)):
            self.do(f"br label %{label}\n{label}:")
            yield f"{label}.end"
            self.do(f"br label %{label}\n{label}.end:")

    def leave(self, label: str, condition: Value) -> None:
        stay = self._name()
        self.do(f"br {condition}, label %{label}, label %{stay}\n{stay}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = self._name()
        with self._scope(len(self._scopes)):
            self.leave(label, self.emit(BOOL, f"xor {condition}, true"))
            yield
            self.do(f"br label %{label}\n{label}:")

    def cases(self, condition: Value) -> Iterator[bool]:
        """Yields True inside the branch where `condition` holds, and then False inside the other."""
        label = self._name()
        self.do(f"br {condition}, label %{label}.True, label %{label}.False")
        for holds in (True, False):
            with self._scope(len(self._scopes)):
                self.do(f"{label}.{holds}:")
                yield holds
                self.do(f"br label %{label}.end")
        self.do(f"{label}.end:")

    def finish(self, result: Int | None = None) -> None:
        """Returns from the function."""
        self.do(f"ret {VOID if result is None else self.value(result, self.result)}\n{self._name()}:")

    @contextmanager
    def _scope(self, floor: int) -> Iterator[None]:
        self._scopes.append(_Scope(floor))
        yield
        inner = self._scopes.pop()
        self._scopes[-1].lines += inner.lines

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"


def module(*functions: Function) -> str:
    declarations = {line: None for function in functions for line in function.intrinsics}
    return "\n".join([*declarations, *map(str, functions)])


def times(a: Int, b: Int) -> Int:
    """`a * b`, which is known to be 0 if either is."""
    return 0 if a == 0 or b == 0 else a * b


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
