"""The routine behind every product: one block of results, computed into the scratch by register tiles.

Operands are reached through tables of offsets, one entry for each row, column and term. So one routine
serves any strides over any number of axes, and a convolution needs no copy of its input. The *left* operand
gives rows, and is broadcast from where it lies. The *right* one gives columns, and is loaded as vectors:
from where it lies if it suits, else from packed panels.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from adjoin.backend import DType
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import apply, cast, memory_type
from adjoin_cpu.ir import BOOL, I64, POINTER, Function, Int, Value, module
from adjoin_cpu.launch import STAGING_START
from adjoin_cpu.target import Target

TILE_ROWS = 6
MAX_SIDE = 1088
"""The most rows or columns in a block."""
MAX_DEPTH = 512
"""The most terms added in one go."""
SLACK = 16
"""Tables and panels are written in whole vectors, so each is followed by this many spare entries."""

# The scratch: which columns are packed, five tables, the results, and the panels of each operand.
_TABLE_BYTES = (max(MAX_SIDE, MAX_DEPTH) + SLACK) * 8
RESULTS_START, RESULTS_BYTES = 64 << 10, 448 << 10
_RIGHT_START, RIGHT_BYTES = RESULTS_START + RESULTS_BYTES, 768 << 10
_LEFT_START = _RIGHT_START + RIGHT_BYTES
LEFT_BYTES = STAGING_START - _LEFT_START

Axes = Sequence[tuple[int, int]]
"""The extent and the stride in bytes of each of some axes, innermost first."""


class Settings(NamedTuple):
    """The head of a product's description. Four lists of axes follow it."""

    terms: int
    depth: int
    """The terms of one pass over the block."""
    panel: int
    """The columns of a tile: a multiple of the lanes."""
    pitch: int
    """The bytes from one row of results to the next."""
    in_place: int
    """Whether the right operand needs no packing."""
    resident: int
    """Whether all its panels fit the scratch at once, so that the thread's next task can use them too."""


def describe(settings: Settings, rows: Axes, columns: Axes, left: Axes, right: Axes) -> list[int]:
    """The words that the routine reads. `left` and `right` are the reduced axes."""
    lists = [[len(axes), *(word for axis in axes for word in axis)] for axes in (rows, columns, left, right)]
    return [*settings, *(word for words in lists for word in words)]


def tile_vectors(target: Target) -> int:
    """The registers in a row of the widest tile."""
    return (target.registers - 2) // (TILE_ROWS + 1)


def _entry(table: Value, index: Int) -> Value:
    return table.code.read(I64, table + index * 8)


def _fill(target: Target) -> Function:
    """`fill(table, axes, start, count)` writes the offsets of consecutive points, and repeats the last."""
    code = Function(POINTER, POINTER, I64, I64, name="fill")
    table, axes, start, count = code.parameters
    lanes, extent, stride = target.vector_bytes // 8, _entry(axes, 1), _entry(axes, 2)
    done = code.variable(0)
    with code.forever() as end:
        at = done.get()
        inner, rest = (start + at) % extent, code.variable((start + at) // extent)
        offset = code.variable(inner * stride)
        with code.loop(1, _entry(axes, 0)) as axis:
            outer, size = rest.get(), _entry(axes, 2 * axis + 1)
            offset.set(offset.get() + outer % size * _entry(axes, 2 * axis + 2))
            rest.set(outer // size)
        run = code.minimum(extent - inner, count - at)
        offsets = code.variable(vectors.ramp(code, offset.get(), stride, lanes))
        with code.loop(at, at + run, lanes) as index:
            code.store(offsets.get(), table + index * 8)
            offsets.set(offsets.get() + vectors.splat(stride * lanes, lanes))
        done.set(at + run)
        code.leave(end, (at + run).equals(count))
    code.store(vectors.splat(code.load(I64, table + (count - 1) * 8), SLACK), table + count * 8)
    return code


def _consecutive(table: Value, index: Int, itemsize: int, lanes: int) -> Value:
    """How many elements from `index` on, up to `lanes`, are neighbours in memory."""
    code = table.code
    expected = vectors.ramp(code, _entry(table, index), itemsize, lanes)
    breaks = vectors.lane_bits(code.read(I64.times(lanes), table + index * 8).differs(expected))
    return code.convert("zext", code.intrinsic("cttz", breaks, code.value(0, BOOL)), I64)


def _pack(target: Target, dtype: DType) -> Function:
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
                        row = read(operand + _entry(columns, left) + _entry(terms, term), mask)
                        code.store(row, to + term * pitch)
                continue
            # Transposes as many terms at once as lie side by side. What is written past them is overwritten.
            done = code.variable(0)
            with code.forever() as end:
                term = done.get()
                run, first = _consecutive(terms, term, dtype.itemsize, lanes), operand + _entry(terms, term)
                for mask in vectors.partial(code, target, run, lanes):
                    square = [read(first + _entry(columns, left + i), mask) for i in range(lanes)]
                    address = to + term * pitch
                    for row in vectors.transposed(square):
                        code.store(row, address)
                        address += pitch
                done.set(term + run)
                code.leave(end, term + run > depth - 1)
    return code


def _column_of_tiles(target: Target, dtype: DType, width: int) -> Function:
    """All rows of a block, by `width` registers. Sums start from 0, so that their error does not pile up."""
    code = Function(
        POINTER, I64, POINTER, POINTER, I64, POINTER, POINTER, POINTER, I64, I64, name=f"tiles{width}"
    )
    results, pitch, left, rows, height, left_terms, right, right_terms, depth, earlier = code.parameters
    scalar = memory_type(dtype)
    vector = scalar.times(target.vector_bytes // dtype.itemsize)

    def tile(top: Int, count: int) -> None:
        lines = [left + _entry(rows, top + i) for i in range(count)]
        sums = {(i, j): code.variable(code.value(0, vector)) for i in range(count) for j in range(width)}
        with code.loop(0, depth) as term:
            offset, row = _entry(left_terms, term), right + _entry(right_terms, term)
            factors = [code.read(vector, row + j * target.vector_bytes) for j in range(width)]
            for (i, j), total in sums.items():
                total.set(
                    apply("mad", dtype, [code.read(scalar, lines[i] + offset), factors[j], total.get()])
                )
        for adding in code.cases(earlier > 0):
            for (i, j), total in sums.items():
                address, value = results + pitch * (top + i) + j * target.vector_bytes, total.get()
                code.store(
                    code.binary("fadd", value, code.load(vector, address)) if adding else value, address
                )

    whole = (height + 1) // TILE_ROWS * TILE_ROWS
    with code.loop(0, whole, TILE_ROWS) as top:
        tile(top, TILE_ROWS)
    with code.loop(whole, height, 2) as top:
        tile(top, 2)
    return code


@cache
def multiply_routine(target: Target, left_dtype: DType, right_dtype: DType) -> str:
    """`multiply(description, scratch, left, top, height, right, first_column, width)`."""
    code = Function(POINTER, POINTER, POINTER, I64, I64, POINTER, I64, I64)
    description, scratch, left, top, height, right, first_column, width = code.parameters
    dtype, size = right_dtype.wide, right_dtype.wide.itemsize
    lanes, widens_left = target.vector_bytes // size, left_dtype is not dtype
    fill = _fill(target)
    packs = {each: _pack(target, each) for each in [right_dtype] + [left_dtype] * widens_left}
    tiles = [_column_of_tiles(target, dtype, count + 1) for count in range(tile_vectors(target))]

    terms, most, panel, pitch, in_place, resident = (
        _entry(description, i) for i in range(len(Settings._fields))
    )
    lists = [description + 8 * len(Settings._fields)]
    for _ in range(3):
        lists.append(lists[-1] + (_entry(lists[-1], 0) * 16 + 8))
    row_axes, column_axes, left_axes, right_axes = lists
    rows, columns, left_terms, right_terms, panel_rows = (scratch + (64 + i * _TABLE_BYTES) for i in range(5))

    def fill_evenly(table: Value, step: Int, count: Int) -> None:
        with code.loop(0, count, 8) as index:
            code.store(vectors.ramp(code, index * step, step, 8), table + index * 8)

    held = code.load(POINTER, scratch).equals(right) & code.load(I64, scratch + 8).equals(first_column)
    must_pack = in_place.equals(0) & code.select(held, resident.equals(0), 1)
    code.store(right, scratch)
    code.store(first_column, scratch + 8)
    code.call(fill, columns, column_axes, first_column, width)
    with code.when(must_pack):
        fill_evenly(panel_rows, panel * size, most)
    if not widens_left:
        code.call(fill, rows, row_axes, top, height)

    next_panel = code.variable(scratch + _RIGHT_START)
    with code.loop(0, terms, most) as start:
        depth = code.minimum(terms - start, most)
        code.call(fill, left_terms, left_axes, start, depth)
        with code.when(must_pack | (in_place > 0)):
            code.call(fill, right_terms, right_axes, start, depth)
        if widens_left:
            copy, copy_pitch = scratch + _LEFT_START, ((height + lanes) // lanes) * target.vector_bytes
            code.call(fill, rows, row_axes, top, height)
            code.call(packs[left_dtype], copy, copy_pitch, left, rows, height, left_terms, depth)
            fill_evenly(rows, size, height + 1)
            fill_evenly(left_terms, copy_pitch, depth)
        with code.loop(0, width, panel) as column:
            count, packed = code.value(code.minimum(width - column, panel)), next_panel.get()
            with code.when(must_pack):
                code.call(
                    packs[right_dtype],
                    packed,
                    panel * size,
                    right,
                    columns + column * 8,
                    count,
                    right_terms,
                    depth,
                )
            next_panel.set(packed + resident * depth * panel * size)
            arguments = (
                scratch + RESULTS_START + column * size, pitch,
                copy if widens_left else left, rows, height, left_terms,
                code.select(in_place > 0, right + code.load(I64, columns + column * 8), packed),
                code.select(in_place > 0, right_terms, panel_rows), depth, start,
            )  # fmt: skip
            for index, function in enumerate(tiles):
                with code.when(((count - 1) // lanes).equals(index)):
                    code.call(function, *arguments)
    return module(code, fill, *packs.values(), *tiles)
