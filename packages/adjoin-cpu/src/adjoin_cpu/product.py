"""Kernels with a `dot`: each task multiplies one block, then runs the epilogue on it while it is in cache."""

import math
from collections.abc import Sequence
from dataclasses import replace

from adjoin.backend import Access, Expr, Kernel
from adjoin_cpu import tiles
from adjoin_cpu.contraction import Contraction
from adjoin_cpu.ir import Int, Value, round_up, times
from adjoin_cpu.launch import Box, KernelCode, Launch
from adjoin_cpu.layout import regrouped, runs
from adjoin_cpu.loops import Nest
from adjoin_cpu.point import Place
from adjoin_cpu.schedule import blocks, schedule


def product_launch(dot: Contraction, generic: bool, threads: int) -> Launch:
    size, buffers = dot.dtype.itemsize, len(dot.kernel.buffers)
    epilogue, rows, columns = _epilogue(dot)
    extents = epilogue.parallel
    plan = dot.blocking(extents[-1] if dot.columns else 1, threads)
    row_blocks = blocks(extents[rows], plan.height, math.gcd(plan.height, tiles.TILE_ROWS))
    column_blocks = blocks(extents[columns], plan.width, plan.panel)
    sizes = [1] * rows.start + row_blocks + column_blocks

    # One more register in each row keeps the rows from competing for the same sets of the cache.
    pitch = round_up(math.prod(column_blocks), dot.lanes) + dot.lanes
    results = Access(buffers, (0,) * rows.start + _strides(row_blocks, pitch) + _strides(column_blocks, 1))
    epilogue = epilogue.rewritten(lambda _: None, lambda each: results if each.buffer == buffers else each)

    code = KernelCode(dot.target, buffers, generic)
    axes = range(len(sizes))
    # With rows last, a thread's successive tasks share their packed columns.
    order = axes if plan.by_rows else [*axes[: rows.start], *axes[columns], *axes[rows]]
    box = code.task_box(extents, sizes, order)
    nest = Nest(code, epilogue, schedule(epilogue, dot.target, generic), sizes, box)
    settings = tiles.Settings(dot.terms, plan.depth, plan.panel, pitch * size, plan.in_place, plan.resident)
    description = tiles.describe(
        settings,
        dot.walk(dot.left, dot.rows),
        dot.walk(dot.right, dot.columns),
        dot.walk(dot.left, dot.reduced),
        dot.walk(dot.right, dot.reduced),
    )
    code.call(
        code.routine(tiles.multiply_routine(dot.target, dot.left.dtype, dot.right.dtype)),
        code.table(description),
        code.scratch,
        nest.list_lines(code.scratch + tiles.WANTED_START, tiles.MAX_WANTED, but=results),
        _origin(code, dot, dot.left, box),
        *_flat_range(code, extents[rows], box[rows]),
        _origin(code, dot, dot.right, box),
        *_flat_range(code, extents[columns], box[columns]),
    )
    steps = [stride * size if stride in (0, 1) else code.number(stride * size) for stride in results.strides]
    corner = sum(times(begin, step) for (begin, _), step in zip(box, steps))
    nest.point.places[results] = Place(code.pin(code.scratch + (tiles.RESULTS_START - corner)), steps)
    nest.emit()
    return code.launch()


def _epilogue(dot: Contraction) -> tuple[Kernel, slice, slice]:
    """The stores, over axes for the batch, the rows and the columns, and where the last two groups are.

    The `dot` is loaded from one more buffer. Its strides are left 0, which puts no limit on merging axes.
    """
    kernel, split = dot.kernel, len(dot.kernel.parallel)
    results = Expr("load", dot.dtype, attr=Access(len(kernel.buffers), (0,) * split))
    plain = kernel.rewritten(
        lambda node: results if node.op == "dot" else None,
        lambda access: access._replace(strides=access.strides[:split]),
    )
    plain = replace(plain, reduced=(), buffers=(*kernel.buffers, dot.dtype))
    batch, rows, columns = [[axis] for axis in dot.batch], runs(plain, dot.rows), runs(plain, dot.columns)
    middle = len(batch) + len(rows)
    return regrouped(plain, batch + rows + columns, []), slice(len(batch), middle), slice(middle, None)


def _strides(extents: Sequence[int], step: int) -> tuple[int, ...]:
    return tuple(step * math.prod(extents[axis + 1 :]) for axis in range(len(extents)))


def _origin(code: KernelCode, dot: Contraction, operand: Expr, box: Box) -> Value:
    """The address of the first term of the first row or column, in the task's batch."""
    access: Access = operand.attr
    size = operand.dtype.itemsize
    offset = access.offset + sum((dot.kernel.shape[axis] - 1) * access.strides[axis] for axis in dot.reversed)
    address = code.buffers[access.buffer] + code.number(offset * size)
    for axis, (position, _) in zip(dot.batch, box):
        address += times(position, code.number(access.strides[axis] * size))
    return address


def _flat_range(code: KernelCode, extents: Sequence[int], box: Box) -> tuple[Int, Int]:
    """The first point and the number of points of a box that is one run of its grid."""
    start: Int = 0
    count: Int = 1
    for extent, (begin, end) in zip(extents, box):
        start, count = times(start, code.number(extent)) + begin, count * (end - begin)
    return start, count
