"""Kernels with a `dot`: each task multiplies one block, then runs the epilogue on it while it is in cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from adjoin.backend import Access, Expr, Kernel
from adjoin_cpu import tiles
from adjoin_cpu.ir import Int, ceil_div, round_up, times
from adjoin_cpu.launch import Box, KernelCode, Launch
from adjoin_cpu.layout import regrouped, rewritten, runs
from adjoin_cpu.loops import Nest
from adjoin_cpu.point import Place
from adjoin_cpu.schedule import ENOUGH_TASKS, TASK_CYCLES, blocks, even_block, schedule
from adjoin_cpu.target import Target
from adjoin_cpu.tiles import TILE_ROWS

_PANEL_BYTES = 32 << 10
"""A panel is read once for each tile, so it should stay in the first cache."""
_RESIDENT_BYTES = 512 << 10
"""The panels that a thread keeps should stay in the second."""
_BLOCK_BYTES = 128 << 10
_TASK_OVERHEAD = 300


def _dense_strides(extents: Sequence[int], step: int) -> list[int]:
    return [step * math.prod(extents[axis + 1 :]) for axis in range(len(extents))]


def _flat_range(code: KernelCode, extents: Sequence[int], box: Box) -> tuple[Int, Int]:
    """The first point and the number of points of a box that is one run of its grid."""
    start: Int = 0
    count: Int = 1
    for extent, (begin, end) in zip(extents, box):
        start, count = times(start, code.number(extent)) + begin, count * (end - begin)
    return start, count


class Product:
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

    def _walk(self, operand: Expr, axes: Sequence[int]) -> tiles.Axes:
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
        extent, stride = self._walk(self.right, axes)[0]
        return extent if stride == self.right.dtype.itemsize else 1

    @cached_property
    def cycles(self) -> float:
        """An estimate that compares with a `Schedule`'s."""
        registers = ceil_div(self.width, self.lanes)
        multiplying = round_up(self.height, 2) * max(registers, 1.4) * self.terms / 2
        run = self._run(self.columns)
        side_by_side = run == self.width or run % self.lanes == 0
        packing = (
            registers
            * self.terms
            * (1 if side_by_side else 4 * self.lanes / min(self._run(self.reduced), self.lanes))
        )
        packing *= ceil_div(self.height, 512)
        storing = self.height * registers * (7 if self.transposes else 2)
        return self._size(self.batch) * (_TASK_OVERHEAD + multiplying + packing + storing)

    def _plan(self, line: int) -> tuple[int, int, tiles.Settings]:
        """About how many rows and columns a task takes, and how it goes through them.

        Blocks start afresh every `line` columns.
        """
        size, lanes, terms = self.dtype.itemsize, self.lanes, self.terms
        panel = round_up(even_block(self.width, tiles.tile_vectors(self.target) * lanes), lanes)
        depth = even_block(terms, min(_PANEL_BYTES // (panel * size), tiles.MAX_DEPTH // 2), lanes)
        run, spacing = min(self._run(self.columns), line), abs(self._walk(self.right, self.reduced)[0][1])
        in_place = (
            self.right.dtype is self.dtype
            and (run % panel == 0 or (run == self.width and run % lanes == 0))
            and (spacing <= panel * size or self.height <= 2 * TILE_ROWS)
        )
        fitting = min(_RESIDENT_BYTES // (terms * size), 1024) // panel * panel
        resident = fitting > 0 and not in_place
        width = round_up(even_block(self.width, fitting or 1024 // size), panel)
        # Without resident panels each task packs its own, which pays only over many rows.
        height = (16 if fitting else 48) * TILE_ROWS
        while fitting and height * width * size > _BLOCK_BYTES:
            height //= 2
        height, fewest_rows = min(height, self.height), (4 if fitting or in_place else 12) * TILE_ROWS
        batch = self._size(self.batch)
        while (
            batch * ceil_div(self.height, height) * ceil_div(self.width, width) < ENOUGH_TASKS // 2
            and height * width * terms // (2 * lanes) > 2 * TASK_CYCLES
        ):
            # Threads that share rows of results disturb each other, but those that share columns pack twice.
            cuts_rows = height > fewest_rows
            if width > panel and not (cuts_rows and self.height >= min(self.width, terms * 2)):
                width = round_up(width // 2, panel)
            elif cuts_rows:
                height = round_up(height // 2, TILE_ROWS)
            else:
                break
        return height, width, tiles.Settings(terms, depth, panel, 0, in_place, resident)

    def _epilogue(self, results: Access) -> Kernel:
        """The kernel's stores, with the `dot` loaded from one more buffer."""
        kernel, split = self.kernel, len(self.kernel.parallel)

        def rule(node: Expr) -> Expr | None:
            return Expr("load", node.dtype, attr=results) if node.op == "dot" else None

        plain = rewritten(kernel, rule, lambda access: access._replace(strides=access.strides[:split]))
        return replace(plain, reduced=(), buffers=(*kernel.buffers, self.dtype))

    def launch(self, generic: bool) -> Launch:
        kernel, size = self.kernel, self.dtype.itemsize

        # Until the blocks are known, the results stand in with strides that put no limit on merging.
        results = Access(len(kernel.buffers), (0,) * len(kernel.parallel))
        epilogue = self._epilogue(results)
        groups = [[axis] for axis in self.batch], runs(epilogue, self.rows), runs(epilogue, self.columns)
        epilogue = regrouped(epilogue, [run for group in groups for run in group], [])
        rows = slice(len(self.batch), len(self.batch) + len(groups[1]))
        columns = slice(rows.stop, None)
        height, width, settings = self._plan(epilogue.parallel[-1] if self.columns else 1)
        row_blocks = blocks(epilogue.parallel[rows], height, TILE_ROWS)
        column_blocks = blocks(epilogue.parallel[columns], width, settings.panel)
        sizes = [1] * len(self.batch) + row_blocks + column_blocks
        pitch = round_up(math.prod(column_blocks), self.lanes) + self.lanes
        strides = (
            *[0] * len(self.batch),
            *_dense_strides(row_blocks, pitch),
            *_dense_strides(column_blocks, 1),
        )
        results = results._replace(strides=strides)
        epilogue = rewritten(epilogue, lambda _: None, lambda a: results if a.buffer == results.buffer else a)

        code = KernelCode(self.target, len(kernel.buffers), generic)
        axes = range(len(sizes))
        # Rows come last, so that a thread's successive tasks share their packed columns.
        box = code.task_box(epilogue.parallel, sizes, [*axes[: rows.start], *axes[columns], *axes[rows]])
        routine = code.routine(tiles.multiply_routine(self.target, self.left.dtype, self.right.dtype))
        left = self._origin(code, self.left, box), *_flat_range(code, epilogue.parallel[rows], box[rows])
        right = (
            self._origin(code, self.right, box),
            *_flat_range(code, epilogue.parallel[columns], box[columns]),
        )
        steps = [stride * size if stride in (0, 1) else code.number(stride * size) for stride in strides]
        corner = sum(times(begin, step) for (begin, _), step in zip(box, steps))
        description = tiles.describe(
            settings._replace(pitch=pitch * size),
            self._walk(self.left, self.rows),
            self._walk(self.right, self.columns),
            self._walk(self.left, self.reduced),
            self._walk(self.right, self.reduced),
        )
        code.call(routine, code.table(description), code.scratch, *left, *right)

        nest = Nest(code, epilogue, schedule(epilogue, self.target, generic), sizes, box)
        nest.point.places[results] = Place(code.pin(code.scratch + (tiles.RESULTS_START - corner)), steps)
        nest.emit()
        return code.launch()

    def _origin(self, code: KernelCode, operand: Expr, box: Box) -> Int:
        """The address of the first term of the first row or column, in the task's batch."""
        access, size = operand.attr, operand.dtype.itemsize
        offset = access.offset + sum((self.kernel.shape[a] - 1) * access.strides[a] for a in self.reversed)
        address: Int = code.buffers[access.buffer] + code.number(offset * size)
        for axis, (position, _) in zip(self.batch, box):
            address += times(position, code.number(access.strides[axis] * size))
        return address


def best_product(kernel: Kernel, target: Target, generic: bool) -> Product | None:
    """The faster way round for a kernel's `dot`, if it has one."""
    if not kernel.reductions or kernel.reductions[0].op != "dot":
        return None
    a, b = kernel.reductions[0].args
    ways = Product(kernel, a, b, target), Product(kernel, b, a, target)
    # The other way round is other code, which a small gain at some batch size does not pay for.
    return min(ways, key=lambda way: way.cycles * (1.6 if generic and way.transposes else 1))
