"""`Scatter`. A task owns a range of target rows and reads every index, so the order of writes is kept."""

from adjoin.backend import Scatter
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import apply, memory_type
from adjoin_cpu.ir import I64, ceil_div
from adjoin_cpu.launch import KernelCode, Launch
from adjoin_cpu.schedule import ENOUGH_TASKS, TASK_CYCLES, even_block
from adjoin_cpu.target import Target

_INDEX_LANES = 64
"""Looking at an index costs about as much as moving this many elements."""


def scatter_launch(scatter: Scatter, target: Target, generic: bool) -> Launch:
    cycles = scatter.batch * scatter.count * (2 + 2 * ceil_div(scatter.width, target.lanes))
    tasks = min(max(cycles // TASK_CYCLES, 1), ENOUGH_TASKS)
    row_parts = max(min(tasks // scatter.batch, scatter.width // _INDEX_LANES), 1)
    extents = scatter.batch, scatter.rows
    blocks = [even_block(size, ceil_div(size, parts)) for size, parts in zip(extents, (tasks, row_parts))]

    code = KernelCode(target, 3, generic)
    batches, (first_row, end_row) = code.task_box(extents, blocks, (0, 1))
    destination, indices, source = code.buffers
    rows, count = code.number(scatter.rows), code.number(scatter.count)
    width = 1 if scatter.width == 1 else code.number(scatter.width)
    lanes = 1 if scatter.width == 1 else target.lanes
    type = memory_type(scatter.dtype).times(lanes)
    with code.loop(*batches) as batch, code.loop(0, count) as i:
        row = code.read(I64, indices + batch * count * 8 + i * 8)
        with code.when(code.compare("icmp ult", row - first_row, end_row - first_row)):
            to = destination + (row + batch * rows) * width * type.size
            of = source + (batch * count + i) * width * type.size
            for at, mask in [(0, None)] if lanes == 1 else vectors.strips(code, 0, width, lanes):
                value = vectors.read(type, of + at * type.size, mask)
                if scatter.accumulate:
                    old = vectors.read(type, code.pin(to + at * type.size), mask)
                    value = apply("add", scatter.dtype, [old, value])
                vectors.write(value, to + at * type.size, mask)
    return code.launch()
