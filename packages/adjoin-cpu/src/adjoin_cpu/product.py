"""Kernels with a `dot`: each task multiplies one block, then runs the epilogue on it while it is in cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from adjoin.backend import Access, DType, Expr, Kernel
from adjoin_cpu import tiles
from adjoin_cpu.contraction import Contraction
from adjoin_cpu.ir import Int, Value, round_up, times
from adjoin_cpu.launch import KernelCode, Launch, Numbers, task_grid
from adjoin_cpu.layout import accesses, regrouped, runs
from adjoin_cpu.loops import Nest
from adjoin_cpu.outline import Outline, outline
from adjoin_cpu.point import Place
from adjoin_cpu.schedule import blocks, schedule
from adjoin_cpu.target import Target


class _Side(NamedTuple):
    """All that code depends on in an operand."""

    dtype: DType
    buffer: int
    offset: int
    """The bytes to the first term of the first row or column."""
    batch_steps: tuple[int, ...]
    axes: range
    """Those of the epilogue that are its rows or columns."""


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

    axes = range(len(sizes))
    # With rows last, a thread's successive tasks share their packed columns.
    order = axes if plan.by_rows else [*axes[: rows.start], *axes[columns], *axes[rows]]
    grid, numbers = task_grid(extents, sizes, order), Numbers(generic)
    loops = outline(epilogue, schedule(epilogue, dot.target, generic), grid, dot.target, numbers)
    sides = _side(dot, dot.left, axes[rows], numbers), _side(dot, dot.right, axes[columns], numbers)
    settings = tiles.Settings(dot.terms, plan.depth, plan.panel, pitch * size, plan.in_place, plan.resident)
    description = tiles.describe(
        settings,
        dot.walk(dot.left, dot.rows),
        dot.walk(dot.right, dot.columns),
        dot.walk(dot.left, dot.reduced),
        dot.walk(dot.right, dot.reduced),
    )
    hidden = tuple(map(numbers.hide, description))
    return numbers.launch(_written(loops, *sides, hidden, dot.target, generic, len(numbers)), grid)


@lru_cache(maxsize=1024)
def _written(
    loops: Outline,
    left: _Side,
    right: _Side,
    description: tuple[int, ...],
    target: Target,
    generic: bool,
    hidden: int,
) -> Launch:
    buffers = len(loops.kernel.buffers) - 1
    results = next(access for access in accesses(loops.kernel) if access.buffer == buffers)
    code = KernelCode(target, buffers, generic, hidden)
    nest = Nest(code, loops)
    code.call(
        code.routine(tiles.multiply_routine(target, left.dtype, right.dtype)),
        code.table(description),
        code.scratch,
        nest.list_lines(code.scratch + tiles.WANTED_START, tiles.MAX_WANTED, but=results),
        *_block(nest, left),
        *_block(nest, right),
    )
    steps = nest.point.steps(results)
    corner = sum(times(begin, step) for (begin, _), step in zip(nest.box, steps))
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


def _side(dot: Contraction, operand: Expr, axes: range, numbers: Numbers) -> _Side:
    buffer, strides, offset = operand.attr
    size = operand.dtype.itemsize
    offset += sum((dot.kernel.shape[axis] - 1) * strides[axis] for axis in dot.reversed)
    steps = tuple(numbers.hide(strides[axis] * size) for axis in dot.batch)
    return _Side(operand.dtype, buffer, numbers.hide(offset * size), steps, axes)


def _block(nest: Nest, side: _Side) -> tuple[Value, Int, Int]:
    """An operand's address in the task's batch, the task's first row or column, and how many it has."""
    code = nest.code
    address = code.buffers[side.buffer] + code.number(side.offset)
    for step, (position, _) in zip(side.batch_steps, nest.box):
        address += times(position, code.number(step))
    start: Int = 0
    count: Int = 1
    for axis in side.axes:
        begin, end = nest.box[axis]
        start, count = times(start, code.number(nest.kernel.shape[axis])) + begin, count * (end - begin)
    return address, start, count
