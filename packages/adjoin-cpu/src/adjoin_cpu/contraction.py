"""A `dot` seen as a batch of matrix products: which way round to compute it, and in what blocks."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from adjoin.backend import Expr, Kernel
from adjoin_cpu.ir import ceil_div, round_up
from adjoin_cpu.packing import Axes
from adjoin_cpu.schedule import ENOUGH_TASKS, TASK_CYCLES, even_block
from adjoin_cpu.target import Target
from adjoin_cpu.tiles import MAX_DEPTH, MAX_SIDE, TILE_ROWS, tile_vectors

_PANEL_BYTES = 32 << 10
"""A panel is read once for each tile, so it should stay in the first cache."""
_RESIDENT_BYTES = 512 << 10
"""The panels that a thread keeps should stay in the second, with room for a block of results."""
_BLOCK_BYTES = 128 << 10
_TASK_OVERHEAD = 300


class Blocking(NamedTuple):
    """About how many rows and columns a task takes, and how it goes through them. See `tiles.Settings`."""

    height: int
    width: int
    depth: int
    panel: int
    in_place: bool
    resident: bool
    by_rows: bool
    """Whether threads should get different rows, rather than different columns."""


class Contraction:
    """One way to compute a kernel's `dot`: `left` gives the rows of a tile, and `right` its lanes."""

    def __init__(self, kernel: Kernel, left: Expr, right: Expr, target: Target) -> None:
        self.kernel, self.left, self.right, self.target = kernel, left, right, target
        self.dtype = right.dtype.wide
        self.lanes = target.vector_bytes // self.dtype.itemsize
        on_left, on_right, stored = left.attr.strides, right.attr.strides, kernel.stores[0].access.strides

        # Results are laid out like the first store, so that the epilogue's loops merge.
        parallel = [axis for axis, extent in enumerate(kernel.parallel) if extent > 1]
        parallel.sort(key=lambda axis: -abs(stored[axis]))
        self.batch = [axis for axis in parallel if bool(on_left[axis]) == bool(on_right[axis])]
        self.rows = [axis for axis in parallel if on_left[axis] and not on_right[axis]]
        self.columns = [axis for axis in parallel if on_right[axis] and not on_left[axis]]
        self.height, self.width = self._size(self.rows), self._size(self.columns)
        self.transposes = not self.columns or stored[self.columns[-1]] != 1

        # Terms may come in any order: take the one that walks the right operand forwards.
        self.reduced = list(range(len(kernel.parallel), len(kernel.shape)))
        self.reduced.sort(key=lambda axis: -abs(on_right[axis]) or -math.inf)
        self.reversed = {axis for axis in self.reduced if on_right[axis] < 0}
        self.terms = self._size(self.reduced)

    def _size(self, axes: Sequence[int]) -> int:
        return math.prod(self.kernel.shape[axis] for axis in axes)

    def walk(self, operand: Expr, axes: Sequence[int]) -> Axes:
        """`axes` as `operand` sees them, merged where it allows."""
        walk: list[tuple[int, int]] = []
        for axis in reversed(axes):
            extent, stride = self.kernel.shape[axis], operand.attr.strides[axis] * operand.dtype.itemsize
            stride = -stride if axis in self.reversed else stride
            if walk and stride == walk[-1][0] * walk[-1][1]:
                walk[-1] = walk[-1][0] * extent, walk[-1][1]
            elif extent > 1:
                walk.append((extent, stride))
        return walk or [(1, 0)]

    def _run(self, axes: Sequence[int]) -> int:
        """How many of the right operand's elements along `axes` lie side by side."""
        extent, stride = self.walk(self.right, axes)[0]
        return extent if stride == self.right.dtype.itemsize else 1

    @cached_property
    def cycles(self) -> float:
        """An estimate that compares with a `Schedule`'s."""
        registers, run = ceil_div(self.width, self.lanes), self._run(self.columns)
        multiplying = round_up(self.height, 2) * max(registers, 1.4) * self.terms / 2
        packing: float = registers * self.terms * ceil_div(self.height, 512)
        if run != self.width and run % self.lanes:
            packing *= 4 * self.lanes / min(self._run(self.reduced), self.lanes)
        if self.height == 1 and run % self.lanes:
            packing *= 3  # it cannot be read in place, and the copy is used only once
        storing = self.height * registers * (7 if self.transposes else 2)
        return self._size(self.batch) * (_TASK_OVERHEAD + multiplying + packing + storing)

    def blocking(self, line: int, threads: int) -> Blocking:
        """For blocks that start afresh every `line` columns. `threads` never changes the sums."""
        size, lanes, terms = self.dtype.itemsize, self.lanes, self.terms
        panel = round_up(even_block(self.width, tile_vectors(self.target) * lanes), lanes)
        depth = even_block(terms, min(_PANEL_BYTES // (panel * size), MAX_DEPTH), lanes)
        in_place = self._suits_in_place(min(self._run(self.columns), line), panel)
        fitting = min(_RESIDENT_BYTES // (terms * size), MAX_SIDE) // panel * panel
        by_rows = in_place and fitting >= self.width
        width = round_up(even_block(self.width, fitting or 1024 // size), panel)
        # Without resident panels each task packs its own, which pays only over many rows.
        height = (16 if fitting else 48) * TILE_ROWS
        while fitting and height * width * size > _BLOCK_BYTES:
            height //= 2
        height = min(height, self.height)
        tasks = max(ENOUGH_TASKS // 2, 3 * threads)
        fewest_rows = (4 if fitting or in_place else 12) * TILE_ROWS
        while (
            self._size(self.batch) * ceil_div(self.height, height) * ceil_div(self.width, width) < tasks
            and height * width * terms // (2 * lanes) > 2 * TASK_CYCLES
        ):
            # Threads that share rows of results disturb each other, but those that share columns pack twice.
            cuts_rows = height > fewest_rows
            if cuts_rows and (by_rows or width == panel or self.height >= min(self.width, 2 * terms)):
                height = round_up(height // 2, 2 if height < 2 * fewest_rows else TILE_ROWS)
            elif width > panel:
                width = round_up(width // 2, panel)
            else:
                break
        return Blocking(height, width, depth, panel, in_place, fitting > 0 and not in_place, by_rows)

    def _suits_in_place(self, run: int, panel: int) -> bool:
        """Panels whose rows lie far apart crowd a few sets of the cache, which pays only for few tiles."""
        if self.right.dtype is not self.dtype or (run % panel and (run < self.width or run % self.lanes)):
            return False
        spacing = abs(self.walk(self.right, self.reduced)[0][1])
        return (
            spacing <= panel * self.dtype.itemsize or self.height <= (8 if spacing <= 4096 else 2) * TILE_ROWS
        )


def best_contraction(kernel: Kernel, target: Target, generic: bool) -> Contraction | None:
    """The faster way round for a kernel's `dot`, if it has one."""
    if not kernel.reductions or kernel.reductions[0].op != "dot":
        return None
    a, b = kernel.reductions[0].args
    ways = Contraction(kernel, a, b, target), Contraction(kernel, b, a, target)
    # The other way round is other code, which a small gain at some batch size does not pay for.
    return min(ways, key=lambda way: way.cycles * (1.6 if generic and way.transposes else 1))
