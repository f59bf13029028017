"""How a kernel's loops are laid out, and how work is cut into tasks.

Costs are rough counts of cycles. Nothing here depends on the number of threads, so no sum's order does.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from adjoin.backend import MATH, REDUCTIONS, Access, Expr, Kernel, Reduction
from adjoin_cpu.ir import ceil_div, round_up
from adjoin_cpu.target import Target

TASK_CYCLES = 4000
"""Less work than this is not worth handing to another core."""
MAX_TASKS = 256
ENOUGH_TASKS = 32
"""Work is cut this finely even at some cost, so that it spreads over many cores."""

_SINGLE_INSTRUCTIONS = {"sqrt", "floor", "ceil", "trunc", "rint", "copysign"}


class Schedule(NamedTuple):
    order: Sequence[int]
    """Every axis, from the outermost loop in. The parallel ones come first."""
    vector: int | None = None
    """The axis along which lanes lie."""
    lanes: int = 1
    staged: Sequence[Access] = ()
    """Loads that are contiguous along the loop around the vector loop, and are transposed before use."""
    cycles: float = 0


def schedule(kernel: Kernel, target: Target, generic: bool) -> Schedule:
    """The cheapest way to vectorise `kernel`."""
    options = [_along(kernel, axis, target, generic) for axis in reversed(range(len(kernel.shape)))]
    return min(options, key=lambda option: option.cycles, default=Schedule([]))


def spacings(target: Target) -> tuple[int, ...]:
    """The strides other than 0 and 1 that are loaded without a gather."""
    return (-1, 2, 3, 4) if target.masks else (-1,)


def _along(kernel: Kernel, vector: int, target: Target, generic: bool) -> Schedule:
    extent, split = kernel.shape[vector], len(kernel.parallel)
    across, staged = _transposable(kernel, vector, target)
    order = sorted(range(len(kernel.shape)), key=lambda axis: (axis >= split, axis == vector, axis == across))
    gather = 1.5 * min(extent, target.lanes) + 4

    def node_cycles(node: Expr) -> float:
        if node.op != "load":
            return 0 if node.op == "const" else 8 if node.op in MATH - _SINGLE_INSTRUCTIONS else 0.4
        stride = node.attr.strides[vector]
        if node.attr in staged:
            return 4
        if any(vector in kernel.axes[index] for index in node.args):
            return gather / 2
        return 1 if stride in (0, 1) else 1 + abs(stride) if stride in spacings(target) else gather

    # The cycles of a vector inside the reduced loops, and of what happens once after them.
    inside, after = 0.5, 0.0
    for node in kernel.nodes:
        if node.op in REDUCTIONS or any(axis >= split for axis in kernel.axes[node]):
            inside += node_cycles(node)
        else:
            after += node_cycles(node)
    for store in kernel.stores:
        # A store counts for more than a load, so that a tie goes to contiguous stores.
        stride = store.access.strides[vector]
        cost = (
            1.5
            if stride in (0, 1)
            else 3 * stride
            if stride > 0 and stride in spacings(target)
            else 3 * gather
        )
        inside, after = (inside + cost, after) if kernel.at_every_point(store) else (inside, after + cost)
    results, terms = math.prod(kernel.parallel), math.prod(kernel.reduced)
    vectors_per_point = ceil_div(extent, target.lanes) / extent
    if vector < split:
        cycles = results * vectors_per_point * (terms * inside + after)
    else:
        cycles = results * (terms * vectors_per_point * inside + after + 8 * len(kernel.reductions))
    return Schedule(order, vector, _lanes(kernel, vector, target, generic), staged, cycles)


def _transposable(kernel: Kernel, vector: int, target: Target) -> tuple[int | None, list[Access]]:
    """An axis along which loads that would be gathers are contiguous, and those loads."""
    if kernel.reduced or any(store.access.strides[vector] != 1 for store in kernel.stores):
        return None, []
    loads = [node for node in kernel.nodes if node.op == "load"]
    indexed = {node.attr for node in loads if node.args}
    strided = [
        node.attr
        for node in loads
        if node.attr not in indexed and node.attr.strides[vector] not in (0, 1, *spacings(target))
    ]
    for axis, extent in enumerate(kernel.parallel):
        found = [access for access in strided if access.strides[axis] == 1]
        if found and extent > 2:
            return axis, found
    return None, []


def _lanes(kernel: Kernel, vector: int, target: Target, generic: bool) -> int:
    """A reduction takes several registers at once, so that it does not wait on one chain of additions."""
    extent, lanes = kernel.shape[vector], target.lanes
    if extent <= lanes // 2 and not (generic and vector == 0):  # the first axis is likely the batch
        return max(4, 1 << (extent - 1).bit_length())
    # Down columns, a narrow vector uses one cache line of each row. That costs more than spilled registers.
    longest = 40 if vector >= len(kernel.parallel) else 64
    if not kernel.reductions or sum(vector in kernel.axes[node] for node in kernel.nodes) > longest:
        return lanes
    if vector >= len(kernel.parallel):
        return 2 * lanes if generic or extent >= 8 * lanes else lanes
    most = 4 if len(kernel.reductions) <= 2 else 2
    while most > 1 and round_up(extent, most * lanes) > 1.25 * round_up(extent, lanes):
        most //= 2
    return most * lanes


def even_block(extent: int, most: int, multiple: int = 1) -> int:
    """The size of equal blocks of about `most` or less that cover `extent`."""
    return min(extent, round_up(ceil_div(extent, ceil_div(extent, max(most, 1))), multiple))


def blocks(extents: Sequence[int], points: int, multiple: int = 1) -> list[int]:
    """A block of about `points` consecutive points of a grid. The last axis is cut at a `multiple`."""
    sizes: list[int] = []
    for extent in reversed(extents):
        sizes.insert(0, even_block(extent, points, 1 if sizes else multiple))
        points = points // extent if sizes[0] == extent else 1
    return sizes


def task_blocks(kernel: Kernel, plan: Schedule) -> list[int]:
    """The size of a task along each parallel axis."""
    order = plan.order[: len(kernel.parallel)]
    extents = [kernel.shape[axis] for axis in order]
    tasks = min(max(int(plan.cycles // TASK_CYCLES), 1), MAX_TASKS)
    points = ceil_div(math.prod(extents), tasks)
    if plan.staged:
        # A tile that stays in the first cache, tall enough to use whole cache lines of its source.
        width = even_block(extents[-1], 256, plan.lanes)
        height = even_block(extents[-2], max(4096 // width, 16), 16)
        sizes = [*blocks(extents[:-2], points // (width * height)), height, width]
    else:
        sizes = blocks(extents, points, plan.lanes if plan.vector in order else 1)
    return [sizes[order.index(axis)] for axis in range(len(order))]


def split(reduction: Reduction) -> int:
    """The parts that give a reduction enough tasks, as long as each is worth the cost of combining it."""
    results, length = reduction.results, reduction.length
    if reduction.product:
        results_in_task, shortest = (2048, 1024)
    elif reduction.contiguous:
        results_in_task, shortest = (1, 4096)
    else:
        results_in_task, shortest = (64, 64)
    wanted = ENOUGH_TASKS // ceil_div(results, results_in_task)
    # A weight gradient sums over the batch. In halves, each core reads rows that are in its own cache.
    halves = reduction.product and not reduction.contiguous and length >= max(shortest, results // 128)
    return max(2 if halves else 1, min(wanted, length // shortest, results * length // (8 * TASK_CYCLES)))
