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

Argument = int | str
"""A word, or the source of a shared routine, which stands for its address."""

Box = Sequence[tuple[Int, Int]]
"""The begin and end of a task along each axis."""


class Launch(NamedTuple):
    source: str
    arguments: list[Argument]
    """Those after the buffers."""
    tasks: int


class KernelCode(Function):
    """A kernel being written. Its numbers become constants, or arguments if it is generic."""

    def __init__(self, target: Target, buffers: int, generic: bool) -> None:
        super().__init__(POINTER, POINTER, I64, POINTER)
        self.target, self.generic = target, generic
        self._words, slots, self._task, self.scratch = self.parameters
        self._first_argument = 2 * buffers
        self._arguments: list[Argument] = []
        self._tasks = 1
        self.buffers = [
            self.read(POINTER, slots + self.read(I64, self._words + 16 * index) * 8)
            + self.read(I64, self._words + (16 * index + 8))
            for index in range(buffers)
        ]

    def table(self, words: Sequence[Argument]) -> Value:
        """The address of `words` among the arguments."""
        start = self._first_argument + len(self._arguments)
        self._arguments += words
        return self._words + 8 * start

    def number(self, value: int) -> Int:
        return self.read(I64, self.table([value])) if self.generic else value

    def constant(self, node: Expr, as_argument: bool = False) -> Value:
        type = register_type(node.dtype)
        bits = int.from_bytes(np.array(node.attr, node.dtype.numpy).tobytes(), "little", signed=True)
        if as_argument:
            return self.read(type, self.table([bits]))
        return self.value(node.attr if type.is_float else bits, type)

    def routine(self, source: str) -> Value:
        """The address of code that many kernels share."""
        return self.read(POINTER, self.table([source]))

    def task_box(self, extents: Sequence[int], blocks: Sequence[int], order: Sequence[int]) -> Box:
        """Makes a task of each block of a grid. Neighbouring tasks differ along the last axis of `order`."""
        counts = [ceil_div(extent, block) for extent, block in zip(extents, blocks)]
        self._tasks = math.prod(counts)
        box: list[tuple[Int, Int]] = []
        for axis, (extent, count) in enumerate(zip(extents, counts)):
            if count == 1 and not self.generic:
                box.append((0, extent))
                continue
            period = math.prod(counts[inner] for inner in order[order.index(axis) + 1 :])
            block = self.number(blocks[axis])
            begin = self._task // self.number(period) % self.number(count) * block
            ragged = self.generic or extent % blocks[axis]
            box.append((begin, self.minimum(begin + block, self.number(extent)) if ragged else begin + block))
        return box

    def launch(self) -> Launch:
        return Launch(module(self), self._arguments, self._tasks)
