"""Tables of offsets, and copying an operand of a product into panels by them."""

from collections.abc import Sequence

from adjoin.backend import DType
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import cast, memory_type
from adjoin_cpu.ir import BOOL, I32, I64, POINTER, Function, Int, Value
from adjoin_cpu.target import Target

SLACK = 16
"""Tables and panels are written in whole vectors, so each needs this many spare entries."""

Axes = Sequence[tuple[int, int]]
"""The extent and the stride in bytes of each of some axes, innermost first."""


def encode(axes: Axes) -> list[int]:
    """The words that `fill` reads."""
    return [len(axes), *(word for axis in axes for word in axis)]


def after(axes: Value) -> Value:
    """Where the encoded `axes` end."""
    return axes + (entry(axes, 0) * 16 + 8)


def entry(table: Value, index: Int) -> Value:
    return table.code.read(I64, table + index * 8)


def fill_evenly(table: Value, first: Int, step: Int, count: Int) -> None:
    code = table.code
    entries = code.variable(vectors.ramp(code, first, step, 8))
    with code.loop(0, count, 8) as index:
        code.store(entries.get(), table + index * 8)
        entries.set(entries.get() + vectors.splat(code.value(step * 8), 8))


def fill_function() -> Function:
    """`fill(table, axes, start, count)` writes the offsets of consecutive points, and repeats the last."""
    code = Function(POINTER, POINTER, I64, I64, name="fill")
    table, axes, start, count = code.parameters
    extent, stride = entry(axes, 1), entry(axes, 2)
    done = code.variable(0)
    with code.forever() as end:
        at = done.get()
        inner, rest = (start + at) % extent, code.variable((start + at) // extent)
        offset = code.variable(inner * stride)
        with code.loop(1, entry(axes, 0)) as axis:
            outer, size = rest.get(), entry(axes, 2 * axis + 1)
            offset.set(offset.get() + outer % size * entry(axes, 2 * axis + 2))
            rest.set(outer // size)
        run = code.minimum(extent - inner, count - at)
        fill_evenly(table + at * 8, offset.get(), stride, run)
        done.set(at + run)
        code.leave(end, (at + run).equals(count))
    code.store(vectors.splat(code.load(I64, table + (count - 1) * 8), SLACK), table + count * 8)
    return code


def _consecutive(table: Value, index: Int, itemsize: int, lanes: int) -> Value:
    """How many elements from `index` on, up to `lanes`, are neighbours in memory."""
    code = table.code
    expected = vectors.ramp(code, entry(table, index), itemsize, lanes)
    breaks = vectors.lane_bits(code.read(I64.times(lanes), table + index * 8).differs(expected))
    return code.convert("zext", code.intrinsic("cttz", breaks, code.value(0, BOOL)), I64)


def pair_function(target: Target) -> Function:
    """`pair(panel, pitch, depth)` makes one row of pairs from each two rows of widened bfloat16."""
    code = Function(POINTER, I64, I64, name="pair")
    panel, pitch, depth = code.parameters
    type = I32.times(target.lanes)
    with code.loop(0, depth, 2) as term, code.loop(0, pitch, target.vector_bytes) as left:
        first, second = (code.load(type, panel + pitch * (term + row) + left) for row in range(2))
        pairs = code.binary("lshr", first, 16) | code.select(depth > term + 1, second, 0)
        code.store(pairs, panel + pitch * (term // 2) + left)
    return code


def pack_function(target: Target, dtype: DType) -> Function:
    """`pack(panel, pitch, operand, columns, width, terms, depth)` writes a row for each term."""
    code = Function(POINTER, I64, POINTER, POINTER, I64, POINTER, I64, name=f"pack_{dtype}")
    panel, pitch, operand, columns, width, terms, depth = code.parameters
    lanes = target.vector_bytes // dtype.wide.itemsize

    def read(address: Value, mask: vectors.Mask) -> Value:
        return cast(vectors.read(memory_type(dtype).times(lanes), address, mask), dtype, dtype.wide)

    with code.loop(0, width, lanes) as left:
        to, count = panel + left * dtype.wide.itemsize, code.minimum(width - left, lanes)
        for scattered in code.cases(_consecutive(columns, left, dtype.itemsize, lanes) < count):
            if not scattered:
                for mask in vectors.partial(code, target, count, lanes):
                    with code.loop(0, depth) as term:
                        row = read(operand + entry(columns, left) + entry(terms, term), mask)
                        code.store(row, to + term * pitch)
                continue
            # Transposes as many terms at once as lie side by side. What is written past them is overwritten.
            done = code.variable(0)
            with code.forever() as end:
                term = done.get()
                run, first = _consecutive(terms, term, dtype.itemsize, lanes), operand + entry(terms, term)
                for mask in vectors.partial(code, target, run, lanes):
                    square = [read(first + entry(columns, left + i), mask) for i in range(lanes)]
                    address = to + term * pitch
                    for row in vectors.transposed(square):
                        code.store(row, address)
                        address += pitch
                done.set(term + run)
                code.leave(end, term + run > depth - 1)
    return code
