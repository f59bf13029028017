"""All that the code of a nest of loops depends on.

Writing code takes far longer than planning it. A generic kernel's outline holds only stand-ins for its sizes,
strides and constants, so other shapes have an equal one, and their code is written once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from adjoin.backend import Access, Expr, Kernel, dtypes
from adjoin_cpu.ir import round_up
from adjoin_cpu.launch import SCRATCH_BYTES, STAGING_START, Numbers, Span, bits
from adjoin_cpu.schedule import Schedule, spacings
from adjoin_cpu.target import Target
from adjoin_cpu.transpose import TRANSPOSE_PADDING

KEPT_BYTES = 129 << 10
"""The room for one value of each term. Its size is odd, so that several do not share sets of the cache."""
_SUM_BLOCK = 32
"""How many terms a lane adds in their own precision, before their sum joins a float64 total."""
_FIXED = dtypes.bool, dtypes.uint32, dtypes.uint64
"""Wide unsigned constants serve to mix bits, and LLVM needs them to pick cheap instructions."""


class Staging(NamedTuple):
    """Where in the scratch the transposed copy of a load starts, and the bytes of each of its rows."""

    access: Access
    start: int
    pitch: int


class Outline(NamedTuple):
    kernel: Kernel
    plan: Schedule
    grid: tuple[Span, ...]
    staging: tuple[Staging, ...]
    whole: bool
    """Whether every task's stretch of the vector axis is whole vectors."""
    can_keep: bool
    """Whether the scratch has room for a value of each term."""
    sum_block: tuple[int, int] | None
    """For long sums, the place among the reduced loops of the one to cut, and the size of its parts."""


def outline(
    kernel: Kernel, plan: Schedule, grid: Sequence[Span], target: Target, numbers: Numbers
) -> Outline:
    """For tasks that take a block of `grid` each. What is hidden from it goes to `numbers`."""
    hide, vector, blocks = numbers.hide, plan.vector, [*(span.block for span in grid), *kernel.reduced]
    whole = vector is not None and kernel.shape[vector] % plan.lanes == blocks[vector] % plan.lanes == 0
    whole &= not (numbers.generic and vector == 0)  # likely the batch, whose every size shares this code
    can_keep = len(kernel.reduced) == 1
    can_keep = can_keep and kept_step(kernel, plan, 8) * (kernel.reduced[0] + plan.lanes) <= KEPT_BYTES
    sum_block = _sum_block(kernel, plan, numbers)
    hidden, accesses = _hidden(kernel, vector, target, numbers) if numbers.generic else (kernel, {})
    staging = tuple(
        Staging(accesses.get(access, access), hide(start), hide(pitch))
        for access, start, pitch in _staging(kernel, plan, blocks)
    )
    plan = Schedule(tuple(plan.order), vector, plan.lanes, tuple(accesses.get(a, a) for a in plan.staged))
    spans = tuple(Span(*map(hide, span)) for span in grid)
    return Outline(hidden, plan, spans, staging, whole, can_keep, sum_block)


def kept_step(kernel: Kernel, plan: Schedule, itemsize: int) -> int:
    """The bytes between the kept values of neighbouring terms."""
    return itemsize * (1 if plan.vector == len(kernel.parallel) else plan.lanes)


def _hidden(
    kernel: Kernel, vector: int | None, target: Target, numbers: Numbers
) -> tuple[Kernel, dict[Access, Access]]:
    """`kernel` with only the numbers that choose instructions, and what became of each access."""
    hide, spaced = numbers.hide, spacings(target)
    shared: dict[tuple[int, ...], tuple[int, ...]] = {}
    accesses: dict[Access, Access] = {}

    def move(access: Access) -> Access:
        if access.strides not in shared:
            shared[access.strides] = tuple(
                stride if stride in (0, 1) or (axis == vector and stride in spaced) else hide(stride)
                for axis, stride in enumerate(access.strides)
            )
        if access not in accesses:
            accesses[access] = Access(access.buffer, shared[access.strides], hide(access.offset))
        return accesses[access]

    def argument(node: Expr) -> Expr | None:
        is_number = node.op == "const" and node.dtype not in _FIXED
        return Expr("argument", node.dtype, attr=hide(bits(node))) if is_number else None

    parallel, reduced = tuple(map(hide, kernel.parallel)), tuple(map(hide, kernel.reduced))
    return Kernel(parallel, reduced, kernel.buffers, kernel.rewritten(argument, move).stores), accesses


def _staging(kernel: Kernel, plan: Schedule, blocks: Sequence[int]) -> list[Staging]:
    """Those of the transposed copies that fit the scratch."""
    found, start = [], STAGING_START
    for access in plan.staged:
        rows, columns = (round_up(blocks[axis], TRANSPOSE_PADDING) for axis in plan.order[-2:])
        pitch = columns * kernel.buffers[access.buffer].itemsize
        if start + rows * pitch <= SCRATCH_BYTES:
            found.append(Staging(access, start, pitch))
            start += rows * pitch
    return found


def _sum_block(kernel: Kernel, plan: Schedule, numbers: Numbers) -> tuple[int, int] | None:
    axes, lanes = plan.order[len(kernel.parallel) :], plan.lanes
    long = math.prod(kernel.reduced) > _SUM_BLOCK * (lanes if plan.vector in axes else 1)
    long |= numbers.generic and len(axes) == 1  # a lone axis may be the batch: one kernel for all sizes
    if not long:
        return None
    cut, steps = len(axes) - 1, 1
    while cut:
        extent = kernel.shape[axes[cut]]
        inside = steps * (round_up(extent, lanes) // lanes if axes[cut] == plan.vector else extent)
        if inside > _SUM_BLOCK:
            break
        cut, steps = cut - 1, inside
    return cut, numbers.hide(_SUM_BLOCK // steps * (lanes if axes[cut] == plan.vector else 1))
