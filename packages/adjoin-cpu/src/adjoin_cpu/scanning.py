"""Running sums, products and linear recurrences, in one pass. Floats accumulate in float64."""

from typing import NamedTuple

from adjoin.backend import DType, dtypes
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import apply, cast, register_type
from adjoin_cpu.ir import Value, ceil_div
from adjoin_cpu.launch import KernelCode, Launch
from adjoin_cpu.schedule import ENOUGH_TASKS, TASK_CYCLES, even_block
from adjoin_cpu.target import CACHE_LINE, Target

KINDS = {"running_sums": "add", "running_products": "mul", "linear_recurrence": "mad"}
"""For each op, what gives the next total from the last one and the operands."""
_MAX_WIDTH = 1024
"""The totals of so many columns stay in the first cache."""


class Scan(NamedTuple):
    """Along the middle axis of contiguous arrays `(outer, length, inner)`."""

    op: str
    dtype: DType
    outer: int
    length: int
    inner: int


def launch(scan: Scan, target: Target) -> Launch:
    op, dtype, size = KINDS[scan.op], scan.dtype, scan.dtype.itemsize
    wide, lanes = dtypes.float64 if dtype.is_float else dtype, 1 if scan.inner == 1 else target.lanes
    cycles = 3 * scan.outer * scan.length * ceil_div(scan.inner, lanes)
    tasks = min(max(cycles // TASK_CYCLES, 1), ENOUGH_TASKS)
    width = min(max(ceil_div(scan.inner * scan.outer, tasks), _MAX_WIDTH // 4), _MAX_WIDTH)
    blocks = ceil_div(scan.outer, tasks), even_block(scan.inner, width, lanes)

    code = KernelCode(target, 3 if op == "mad" else 2, generic=True)
    outers, (left, right) = code.task_box((scan.outer, scan.inner), blocks, (0, 1))
    *operands, result = code.buffers
    length, pitch = code.number(scan.length), code.number(scan.inner * size)
    type, total_type = register_type(dtype).times(lanes), register_type(wide).times(lanes)

    def step(before: Value | None, offset: Value, mask: vectors.Mask = None) -> Value:
        total, *factor = (cast(vectors.read(type, x + offset, mask), dtype, wide) for x in operands)
        if before is not None:
            total = apply(op, wide, [before, *factor, total])
        vectors.write(cast(total, wide, dtype), result + offset, mask)
        return total

    def row(start: Value, is_first: bool) -> None:
        for at, mask in vectors.strips(code, left, right, lanes):
            place = code.scratch + CACHE_LINE + (at - left) * wide.itemsize
            code.store(
                step(None if is_first else code.load(total_type, place), start + at * size, mask), place
            )

    with code.loop(*outers) as outer:
        start = code.value(outer * length * pitch)
        if lanes == 1:
            total = code.variable(step(None, start))
            with code.loop(1, length) as index:
                total.set(step(total.get(), start + index * size))
        else:
            row(start, is_first=True)
            with code.loop(1, length) as index:
                row(start + index * pitch, is_first=False)
    return code.launch()
