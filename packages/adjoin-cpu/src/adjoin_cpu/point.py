"""A kernel's expressions, loads and stores at one point of its grid, or at one vector of points."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from adjoin.backend import Access, Expr, Kernel, Store, approximate, approximate_mostly, rewrite, walk
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import (
    apply,
    cast,
    else_library,
    from_memory,
    memory_type,
    register_type,
    to_memory,
)
from adjoin_cpu.ir import Int, Type, Value, times
from adjoin_cpu.launch import KernelCode
from adjoin_cpu.schedule import Schedule, spacings
from adjoin_cpu.vectors import Mask, splat


class Place(NamedTuple):
    """An address, and the bytes that a step along each axis adds to it."""

    origin: Value
    strides: Sequence[Int]


class Run(NamedTuple):
    """Indices that count up from `first` across the lanes, but stay within any bounds, as a pad's do."""

    first: Value
    low: Value | None = None
    high: Value | None = None

    def after(self, op: str, number: Value) -> "Run | None":
        if op == "add":
            return Run(self.first + number, self.low and self.low + number, self.high and self.high + number)
        if op == "max" and not (self.low or self.high):
            return self._replace(low=number)
        return self._replace(high=number) if op == "min" and not self.high else None


def _contract(node: Expr) -> Expr | None:
    """Fuses here and not in LLVM, which would also fuse `sub`, and might choose differently in each loop."""
    if node.op == "add" and node.dtype.is_float:
        for product, other in (node.args, node.args[::-1]):
            if product.op == "mul":
                return Expr("mad", node.dtype, (*product.args, other))
    return None


def _approximate(node: Expr) -> Expr | None:
    mostly = approximate_mostly(node)
    return Expr("else library", node.dtype, (*mostly, *node.args), node.op) if mostly else approximate(node)


class Point:
    """Loops set `position` and `mask`. What does not depend on the innermost of them is hoisted."""

    def __init__(self, code: KernelCode, kernel: Kernel, plan: Schedule) -> None:
        self.code, self.plan = code, plan
        self.position: list[Int] = [0] * len(kernel.shape)
        self.mask: Mask = None
        self.given = {node: code.constant(node) for node in kernel.nodes if node.op == "argument"}
        """Arguments, and the results of reductions."""
        self.places: dict[Access, Place] = {}
        """An access that is entered here in advance does not use its buffer."""
        self._runs: dict[str, Run] = {}
        values = rewrite(rewrite((store.value for store in kernel.stores), _approximate), _contract)
        self.kernel = replace(kernel, stores=tuple(Store(s.access, v) for s, v in zip(kernel.stores, values)))
        """In the ops that `apply` has."""

    def evaluate(self, roots: Sequence[Expr], known: Mapping[Expr, Value] | None = None) -> dict[Expr, Value]:
        """The values of `roots`, among others. Each is a scalar, unless it varies along the vector axis."""
        values = {**self.given, **(known or {})}
        for node in walk(roots, values.__contains__):
            if node not in values:
                values[node] = self._value(node, [values[arg] for arg in node.args])
        return values

    def store(self, stores: Sequence[Store], values: Mapping[Expr, Value]) -> None:
        for access, node in stores:
            place, value = self.place(access), to_memory(values[node], node.dtype)
            step = self._lane_step(place)
            if step == 0:
                self.code.store(value, self.address(place))
            elif isinstance(step, int) and step > 0 and step // value.type.size in spacings(self.code.target):
                spacing = step // value.type.size
                vectors.write_spaced(splat(value, self.plan.lanes), self.address(place), spacing, self.mask)
            else:
                lanes = self._lane_addresses(self.address(place), step, value.type)
                vectors.write(splat(value, self.plan.lanes), lanes, self.mask)

    def steps(self, access: Access) -> list[Int]:
        """Its strides in bytes."""
        size = self.kernel.buffers[access.buffer].itemsize
        return [self.code.revealed(stride) * size for stride in access.strides]

    def place(self, access: Access) -> Place:
        if access not in self.places:
            code, size = self.code, self.kernel.buffers[access.buffer].itemsize
            origin = code.buffers[access.buffer] + code.revealed(access.offset) * size
            self.places[access] = Place(origin, self.steps(access))
        return self.places[access]

    def address(self, place: Place, position: Sequence[Int] | None = None) -> Value:
        """Of the first lane. Outer axes are added first, so that their part is hoisted."""
        address = place.origin
        for axis in self.plan.order:
            address += times((position or self.position)[axis], place.strides[axis])
        return address

    def _value(self, node: Expr, args: list[Value]) -> Value:
        code = self.code
        if node.op == "const":
            return code.constant(node)
        if node.op == "axis":
            at = self.position[node.attr]
            if node.attr != self.plan.vector:
                return code.value(at)
            self._runs[(ramp := vectors.ramp(code, at, 1, self.plan.lanes)).name] = Run(code.value(at))
            return ramp
        if node.op == "load":
            return from_memory(self._load(memory_type(node.dtype), self.place(node.attr), *args), node.dtype)
        if node.op == "cast":
            return cast(args[0], node.args[0].dtype, node.dtype)
        if node.op == "else library":
            return else_library(args[0], args[1], node.attr, args[2:])
        if node.op == "bitcast":
            return code.convert("bitcast", args[0], register_type(node.dtype))
        if node.op in ("quot", "rem", "fmod") and self.mask and args[1].type.lanes > 1:
            args[1] = code.select(self.mask, args[1], 1)  # unused lanes must not divide by zero
        result = apply(node.op, node.args[-1].dtype, args)
        for vector, number in (args, args[::-1]) if len(args) == 2 else ():
            if (
                number.type.lanes == 1
                and (run := self._runs.get(vector.name))
                and (run := run.after(node.op, number))
            ):
                self._runs[result.name] = run
        return result

    def _lane_step(self, place: Place) -> Int:
        return 0 if self.plan.vector is None else place.strides[self.plan.vector]

    def _lane_addresses(self, first: Value, step: Int, type: Type) -> Value:
        return first if step == type.size else first + vectors.ramp(self.code, 0, step, self.plan.lanes)

    def _load(self, type: Type, place: Place, index: Value | None = None) -> Value:
        address, step = self.address(place), self._lane_step(place)
        if index is not None and step == 0 and (run := self._runs.get(index.name)) and run.low and run.high:
            return vectors.read_clamped(type.times(self.plan.lanes), address, run.first, run.low, run.high)
        if index is not None and index.type.lanes > 1:
            return self._gather(type, address, step, index * type.size)
        if index is not None:
            address += index * type.size
        if step == 0:
            return self.code.read(type, address)
        if isinstance(step, int) and step // type.size in spacings(self.code.target):
            return vectors.read_spaced(type.times(self.plan.lanes), address, step // type.size, self.mask)
        return vectors.read(type.times(self.plan.lanes), self._lane_addresses(address, step, type), self.mask)

    def _gather(self, type: Type, address: Value, step: Int, offsets: Value) -> Value:
        """Gathers are slow, and the indices of padding and shifting are mostly consecutive or equal."""
        code, lanes, mask = self.code, self.plan.lanes, self.mask
        if step != 0:
            offsets += vectors.ramp(code, 0, step, lanes)
        first, vector = vectors.lane(offsets, 0), type.times(lanes)
        result = code.variable(code.value(0, vector))
        in_a_row = vectors.all_lanes(offsets.equals(vectors.ramp(code, first, type.size, lanes)), mask)
        for consecutive in code.cases(in_a_row):
            if consecutive:
                result.set(vectors.read(vector, address + first, mask))
                continue
            for equal in code.cases(vectors.all_lanes(offsets.equals(splat(first, lanes)), mask)):
                if equal:
                    result.set(splat(code.read(type, address + first), lanes))
                else:
                    result.set(vectors.read(vector, address + offsets, mask))
        return result.get()
