"""How generated code is called: `kernel(arguments, slots, task, scratch)`, once for each task.

`arguments` is an array of 64-bit words that starts with a slot and an offset for each buffer. `slots` holds
the address of each slot, and `scratch` is memory of the calling thread's own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adjoin.backend import Expr
from adjoin_cpu.arithmetic import register_type
from adjoin_cpu.ir import I64, POINTER, Function, Int, Value, ceil_div, module
from adjoin_cpu.target import Target

SCRATCH_BYTES = 3 << 20
"""The first word of the scratch is 0 when a thread starts on a kernel, and the rest is undefined."""
STAGING_START = 2 << 20
"""Products use the scratch below this offset, and transposed copies the rest."""

_HIDDEN = 2**64
"""No word holds this. It and the numbers after it stand for the arguments that follow the buffers."""

Argument = int | str
"""A word, or the source of a shared routine, which stands for its address."""

Box = Sequence[tuple[Int, Int]]
"""The begin and end of a task along each axis."""


class Launch(NamedTuple):
    source: str
    arguments: list[Argument]
    """Those after the buffers."""
    tasks: int


class Span(NamedTuple):
    """An axis that is cut into `parts` of one `block` each. Every `period` tasks, the next part begins."""

    extent: int
    block: int
    parts: int
    period: int


def task_grid(extents: Sequence[int], blocks: Sequence[int], order: Sequence[int]) -> list[Span]:
    """A task for each block of a grid. Neighbouring tasks differ along the last axis of `order`."""
    spans, period = {}, 1
    for axis in reversed(order):
        spans[axis] = Span(extents[axis], blocks[axis], ceil_div(extents[axis], blocks[axis]), period)
        period *= spans[axis].parts
    return [spans[axis] for axis in range(len(extents))]


def _tasks(grid: Sequence[Span]) -> int:
    return math.prod(span.parts for span in grid)


class Numbers(list[int]):
    """The first arguments of a generic kernel, whose code is written without seeing them."""

    def __init__(self, generic: bool) -> None:
        self.generic = generic

    def hide(self, value: int) -> int:
        """A stand-in for `value`, unless the kernel is specialised."""
        if not self.generic:
            return value
        self.append(value)
        return _HIDDEN + len(self) - 1

    def launch(self, written: Launch, grid: Sequence[Span]) -> Launch:
        """The launch, with these numbers, of the code that was `written` for their stand-ins."""
        return Launch(written.source, [*self, *written.arguments], _tasks(grid))


def bits(constant: Expr) -> int:
    return int.from_bytes(np.array(constant.attr, constant.dtype.numpy).tobytes(), "little", signed=True)


class KernelCode(Function):
    """A kernel being written. Its numbers become constants, or arguments if it is generic.

    Those arguments follow the `hidden` ones, which `Numbers` has.
    """

    def __init__(self, target: Target, buffers: int, generic: bool, hidden: int = 0) -> None:
        super().__init__(POINTER, POINTER, I64, POINTER)
        self.target, self.generic = target, generic
        self._words, slots, self._task, self.scratch = self.parameters
        self._first_hidden, self._first_argument = 2 * buffers, 2 * buffers + hidden
        self._arguments: list[Argument] = []
        self._tasks = 1
        self.buffers = [
            self.read(POINTER, slots + self.read(I64, self._words + 16 * index) * 8)
            + self.read(I64, self._words + (16 * index + 8))
            for index in range(buffers)
        ]

    def table(self, words: Sequence[Argument]) -> Value:
        """The address of `words` among the arguments. Stand-ins, if in order, are there already."""
        if isinstance(words[0], int) and words[0] >= _HIDDEN:
            return self._words + 8 * (self._first_hidden + words[0] - _HIDDEN)
        start = self._first_argument + len(self._arguments)
        self._arguments += words
        return self._words + 8 * start

    def number(self, value: int) -> Int:
        return self.read(I64, self.table([value])) if self.generic else value

    def revealed(self, value: int) -> Int:
        """What a stand-in stands for. Any other number is itself."""
        return self.number(value) if value >= _HIDDEN else value

    def constant(self, node: Expr) -> Value:
        type = register_type(node.dtype)
        if node.op == "argument":
            return self.read(type, self.table([node.attr]))
        return self.value(node.attr if type.is_float else bits(node), type)

    def routine(self, source: str) -> Value:
        """The address of code that many kernels share."""
        return self.read(POINTER, self.table([source]))

    def task_box(self, extents: Sequence[int], blocks: Sequence[int], order: Sequence[int]) -> Box:
        """Makes the tasks of `task_grid`."""
        grid = task_grid(extents, blocks, order)
        self._tasks = _tasks(grid)
        return self.box(grid)

    def box(self, grid: Sequence[Span]) -> Box:
        """The block of the task that is running."""
        box: list[tuple[Int, Int]] = []
        for span in grid:
            if span.parts == 1 and not self.generic:
                box.append((0, span.extent))
                continue
            extent, block, parts, period = map(self.number, span)
            begin = self._task // period % parts * block
            ragged = self.generic or span.extent % span.block
            box.append((begin, self.minimum(begin + block, extent) if ragged else begin + block))
        return box

    def launch(self) -> Launch:
        return Launch(module(self), self._arguments, self._tasks)
