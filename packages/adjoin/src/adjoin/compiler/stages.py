"""What ops are lowered to: arrays, and the stages and calls that fill them."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from adjoin.backend import Expr, External, Scatter
from adjoin.compiler.index import Index, combine, unravel, weighted_sum
from adjoin.core.value import Spec, Value

Position = Sequence[Index]
Read = Callable[[Value, Position], Expr]
Body = Callable[[Read, Position], Expr]
Region = tuple[tuple[int, int], ...]
"""A start and a step for each axis."""


@dataclass(eq=False)
class Array:
    """The source of values during lowering. It gets memory only if some other kernel reads it."""

    spec: Spec
    slot: int | None = None
    """Set from the start for inputs."""
    writers: list["Stage | Call"] = field(default_factory=list)
    pinned: bool = False
    """Whether it has to be in memory, whatever that costs."""
    inlined: bool = False
    """Whether its readers compute it themselves."""
    parent: tuple["Array", int] | None = None
    """The array that it lives in, and at which byte."""
    parts: list["Array"] = field(default_factory=list)
    """The arrays that fill it by living in it, in order of address."""
    base: "Array | None" = None
    """The array that it starts as. Its one writer changes some elements, in place if the base is spent."""
    padded: tuple[Value, Region] | None = None
    """Set if it is all zeros but for this one piece."""

    @property
    def value(self) -> Value:
        return Value(self.spec, self)

    @property
    def root(self) -> tuple["Array", int]:
        """The array that owns its memory, and its first byte there."""
        array, offset = self, 0
        while array.parent:
            array, start = array.parent
            offset += start
        return array, offset


def start_in_parent(part: Array) -> int:
    return part.parent[1] if part.parent else 0


def is_whole(value: Value) -> bool:
    """Whether a value is its array, and not some other view of it."""
    return value.spec is value.source.spec and not value.offset


def covers(value: Value) -> bool:
    """Whether a value is all of its array, in any shape or order of axes."""
    return value.spec.dense and not value.offset and value.spec.size == value.source.spec.size


@dataclass(eq=False)
class Stage:
    """A loop over `shape` that stores `body` in `target`, summing it up over the last `length` points."""

    shape: tuple[int, ...]
    order: Sequence[int]
    """The axes from the outermost loop to the innermost."""
    body: Body
    target: Value
    inputs: Sequence[Value]
    reads: Sequence[int]
    """How many elements the loop reads from each input, counting repeats."""
    cost: int
    """About how many simple operations the body takes."""
    label: str
    length: int = 1
    product: bool = False
    hosts: bool = True
    """Whether its kernel may have stores at every point."""
    after: "Stage | None" = None
    """A stage that writes the same elements first."""
    is_piece: bool = False
    """Whether it only copies its input to a part of an array that nothing else writes."""
    passes_by: bool = False
    """Whether it sums parts of columns whose rows other work goes along."""

    @property
    def outputs(self) -> Sequence[Value]:
        return [self.target]


@dataclass(eq=False)
class Call:
    """Work that nothing fuses with. Its buffers are those of `operands`, in order."""

    work: External | Scatter
    operands: Sequence[Value]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    label: str
    offer: Callable[[Sequence[Spec]], External | None] | None = None
    """Asks the backend again, with other layouts suggested for the outputs."""


class Address(NamedTuple):
    array: Array
    at: Index

    def holder(self) -> Array:
        """The smallest part of the array that has all the elements. A loop's step needs no other step's."""
        array, size = self.array, self.array.spec.dtype.itemsize
        low, high = (bound * size for bound in self.at.bounds)
        while number := bisect.bisect(array.parts, low, key=start_in_parent):
            part = array.parts[number - 1]
            start = start_in_parent(part)
            if high >= start + part.spec.nbytes:
                break
            array, low, high = part, low - start, high - start
        return array


def address(value: Value, position: Position) -> Address:
    return Address(value.source, combine(position, value.spec.strides, value.start))


def load(place: Address) -> Expr:
    """The expression that reads memory. It becomes the IR's `load` once the kernel's axes are known."""
    computed = [(term.expr, term.weight) for term in place.at.computed]
    return Expr("read", place.array.spec.dtype, (weighted_sum(computed),) if computed else (), place)


class Evaluation:
    """A stage at point number `counter`, with the arrays that are inlined into it written out."""

    def __init__(self, stage: Stage, counter: Index) -> None:
        self.loads: list[Address] = []
        self.labels = {stage.label: None}
        self._known: dict[Address, Expr] = {}
        position = unravel(counter, stage.shape, stage.order)
        self.value = stage.body(self._read, position)
        self.target = address(stage.target, position)

    def _read(self, value: Value, position: Position) -> Expr:
        place = address(value, position)
        if place not in self._known:
            self._known[place] = self._compute(place, position if is_whole(value) else None)
        return self._known[place]

    def _compute(self, place: Address, position: Position | None) -> Expr:
        array = place.array
        if not array.inlined:
            self.loads.append(place)
            return load(place)
        (stage,) = array.writers
        assert isinstance(stage, Stage)
        self.labels[stage.label] = None
        if position is None:
            position = unravel(place.at, array.spec.shape, array.spec.order)
        return stage.body(self._read, position)
