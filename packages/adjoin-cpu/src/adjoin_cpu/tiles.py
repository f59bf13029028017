"""The routine behind every product: one block of results, computed into the scratch by register tiles.

Operands are reached through tables of offsets, one entry for each row, column and term. So one routine
serves any strides over any number of axes, and a convolution needs no copy of its input. The *left* operand
gives rows, and is broadcast from where it lies. The *right* one gives columns, and is loaded as vectors:
from where it lies if that suits, else from packed panels.

Multiplying leaves the memory system idle, so meanwhile it prefetches for the next pass and the epilogue.
"""

from functools import cache
from typing import NamedTuple

from adjoin.backend import DType, dtypes
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import apply, memory_type
from adjoin_cpu.ir import I32, I64, POINTER, VOID, Function, Int, Type, Value, Variable, module
from adjoin_cpu.launch import STAGING_START
from adjoin_cpu.packing import (
    SLACK,
    Axes,
    after,
    encode,
    entry,
    fill_evenly,
    fill_function,
    pack_function,
    pair_function,
)
from adjoin_cpu.target import CACHE_LINE, Target

TILE_ROWS = 6
MAX_SIDE = 1024
"""The most rows or columns in a block."""
MAX_DEPTH = 256
"""The most terms added in one pass."""

# The scratch holds which columns are packed, then five tables, then these, with room to spare between them.
_TABLE_BYTES = (MAX_SIDE + SLACK) * 8
RESULTS_START = 64 << 10
_RIGHT_START = 512 << 10
_LEFT_START = 1152 << 10
_URGENT_START = 1728 << 10
WANTED_START = 1792 << 10
"""The addresses to prefetch. More urgent ones are put in front of them."""
MAX_WANTED = (STAGING_START - WANTED_START) // 8 - MAX_DEPTH - SLACK
_PREFETCH = 0, 2, 1  # for reading, into the second cache, as data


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
    return [*settings, *(word for axes in (rows, columns, left, right) for word in encode(axes))]


def tile_vectors(target: Target) -> int:
    """The registers in a row of the widest tile."""
    return (target.registers - 2) // (TILE_ROWS + 1)


def _prefetch(address: Value) -> None:
    code = address.code
    arguments = address, *(code.value(setting, I32) for setting in _PREFETCH)
    code.do(code.declare(VOID, "llvm.prefetch.p0", *arguments).format(*arguments))


class _Pass(NamedTuple):
    """What the tiles of one panel need."""

    results: Value
    left: Value
    rows: Value
    left_terms: Value
    right: Value
    right_terms: Value
    wanted: Value
    wanted_end: Value
    pitch: Value
    height: Value
    depth: Value
    earlier: Value
    """How many terms the results hold already."""


def _add_pairs(element: Value, factors: Value, total: Value) -> Value:
    """As `mad`, where each float32 holds the bits of two bfloat16 numbers."""
    code, lanes = total.code, total.type.lanes
    halves = Type("bfloat", 2 * lanes)
    cast = f"bitcast {{}} to {halves}"
    pairs = [code.pure(halves, cast, vectors.splat(x, lanes)) for x in (element, factors)]
    call = code.declare(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)
    return code.pure(total.type, call, total, *pairs)


def _tiles_function(target: Target, dtype: DType, width: int, paired: bool) -> Function:
    """Takes a `_Pass` of `width` registers over all rows of a block. Returns what is still `wanted`."""
    code = Function(*[POINTER] * 8, *[I64] * 4, name=f"tiles{width}", result=POINTER)
    given, scalar = _Pass(*code.parameters), memory_type(dtype)
    vector = scalar.times(target.vector_bytes // dtype.itemsize)
    wanted = code.variable(given.wanted)

    def tile(top: Int, height: int) -> None:
        lines = [given.left + entry(given.rows, top + i) for i in range(height)]
        # Sums start from 0 in each pass, so that their error does not pile up.
        sums = {(i, j): code.variable(code.value(0, vector)) for i in range(height) for j in range(width)}
        addresses = wanted.get()
        with code.loop(0, given.depth) as term:
            offset, row = entry(given.left_terms, term), given.right + entry(given.right_terms, term)
            _prefetch(code.read(POINTER, addresses + term * 8))
            factors = [code.read(vector, row + j * target.vector_bytes) for j in range(width)]
            for (i, j), total in sums.items():
                operands = code.read(scalar, lines[i] + offset), factors[j], total.get()
                total.set(_add_pairs(*operands) if paired else apply("mad", dtype, operands))
        rest = addresses + given.depth * 8
        wanted.set(code.select(rest < given.wanted_end, rest, given.wanted_end))
        for adding in code.cases(given.earlier > 0):
            for (i, j), total in sums.items():
                address = given.results + given.pitch * (top + i) + j * target.vector_bytes
                value = (
                    code.binary("fadd", total.get(), code.load(vector, address)) if adding else total.get()
                )
                code.store(value, address)

    # An odd last row is computed twice.
    whole = (given.height + 1) // TILE_ROWS * TILE_ROWS
    with code.loop(0, whole, TILE_ROWS) as top:
        tile(top, TILE_ROWS)
    for height in range(2, TILE_ROWS, 2):
        with code.when(((given.height - whole + 1) & -2).equals(height)):
            tile(whole, height)
    code.finish(wanted.get())
    return code


class _Side(NamedTuple):
    """The rows of the left operand, or the columns of the right one, in a block."""

    origin: Value
    dtype: DType
    axes: Value
    first: Value
    size: Value
    offsets: Value
    """The table of the rows or columns."""
    term_axes: Value
    terms: Value
    """The table of the terms of this pass, and of the first of the next."""


def _want_next_pass(wanted: Variable, limit: Value, side: _Side, depth: Value, shift: Int = 0) -> None:
    """Puts the next terms first in `wanted`, if each has cache lines of its own: hardware misses those."""
    code, in_line = limit.code, CACHE_LINE // side.dtype.itemsize
    with code.when(entry(side.axes, 2).equals(side.dtype.itemsize)):
        offsets, terms, length = code.pin(side.offsets), code.pin(side.terms), depth & -8
        origin = side.origin + (entry(terms, depth) - entry(terms, 0) + shift)
        with code.loop(0, side.size + (in_line - 1), in_line) as index, code.when(wanted.get() > limit):
            first = code.convert("ptrtoint", origin + entry(offsets, code.minimum(index, side.size - 1)), I64)
            wanted.set(wanted.get() + length * -8)
            with code.loop(0, length, 8) as term:
                steps = code.read(I64.times(8), terms + term * 8)
                code.store(steps + vectors.splat(first, 8), wanted.get() + term * 8)


@cache
def multiply_routine(target: Target, left_dtype: DType, right_dtype: DType) -> str:
    """`multiply(description, scratch, wanted_end, left, top, height, right, first_column, width)`."""
    code = Function(POINTER, POINTER, POINTER, POINTER, I64, I64, POINTER, I64, I64)
    description, scratch, wanted_end, left_origin, top, height, right_origin, first, width = code.parameters
    dtype, size = right_dtype.wide, right_dtype.wide.itemsize
    lanes, widens_left = target.vector_bytes // size, left_dtype is not dtype
    paired = target.pairs_bfloat16 and left_dtype is right_dtype is dtypes.bfloat16
    fill, pair = fill_function(), pair_function(target)
    packs = {each: pack_function(target, each) for each in [right_dtype] + [left_dtype] * widens_left}
    tiles = [_tiles_function(target, dtype, count + 1, paired) for count in range(tile_vectors(target))]

    head = len(Settings._fields)
    terms, most, panel, pitch, in_place, resident = (entry(description, index) for index in range(head))
    axes = [description + 8 * head]
    for _ in range(3):
        axes.append(after(axes[-1]))
    *tables, panel_rows = (scratch + (CACHE_LINE + index * _TABLE_BYTES) for index in range(5))
    left = _Side(left_origin, left_dtype, axes[0], top, height, tables[0], axes[2], tables[2])
    right = _Side(right_origin, right_dtype, axes[1], first, width, tables[1], axes[3], tables[3])

    def fill_offsets(side: _Side) -> None:
        code.call(fill, side.offsets, side.axes, side.first, side.size)

    def pack(side: _Side, to: Value, step: Value, start: Int, count: Value, depth: Value) -> None:
        code.call(
            packs[side.dtype], to, step, side.origin, side.offsets + start * 8, count, side.terms, depth
        )
        if paired:
            code.call(pair, to, step, depth)

    held = code.load(POINTER, scratch).equals(right.origin) & code.load(I64, scratch + 8).equals(first)
    must_pack = in_place.equals(0) & code.select(held, resident.equals(0), 1)
    code.store(right.origin, scratch)
    code.store(first, scratch + 8)
    fill_offsets(right)
    if not widens_left:
        fill_offsets(left)
    with code.when(must_pack):
        fill_evenly(panel_rows, 0, panel * size, most)
    fill_evenly(wanted_end, code.convert("ptrtoint", scratch, I64), 0, most)  # for when nothing is wanted

    next_panel, wanted = code.variable(scratch + _RIGHT_START), code.variable(scratch + WANTED_START)
    with code.loop(0, terms, most) as start:
        depth = code.value(code.minimum(terms - start, most))
        more, elements = start + depth < terms, left.origin
        code.call(fill, left.terms, left.term_axes, start, depth + 1)
        with code.when(must_pack | (in_place > 0)):
            code.call(fill, right.terms, right.term_axes, start, depth + 1)
            with code.when(more):
                _want_next_pass(wanted, scratch + _URGENT_START, right, depth)
        if widens_left:
            elements, step = scratch + _LEFT_START, (height + lanes) // lanes * target.vector_bytes
            fill_offsets(left)
            pack(left, elements, step, 0, height, depth)
            fill_evenly(left.offsets, 0, size, height + 1)
            fill_evenly(left.terms, 0, step, depth)
        else:
            # After the last pass the terms start over, for the next rows: likely this thread's next task.
            next_rows = code.select(more, code.value(0), height * size)
            _want_next_pass(wanted, scratch + _URGENT_START, left, depth, next_rows)
        with code.loop(0, width, panel) as column:
            count, packed = code.value(code.minimum(width - column, panel)), next_panel.get()
            with code.when(must_pack):
                pack(right, packed, panel * size, column, count, depth)
            next_panel.set(packed + resident * depth * panel * size)
            unpacked = right.origin + code.load(I64, right.offsets + column * 8)
            arguments = _Pass(
                results=scratch + RESULTS_START + column * size,
                left=elements,
                rows=left.offsets,
                left_terms=left.terms,
                right=code.select(in_place > 0, unpacked, packed),
                right_terms=code.select(in_place > 0, right.terms, panel_rows),
                wanted=wanted.get(),
                wanted_end=wanted_end,
                pitch=pitch,
                height=height,
                depth=(depth + 1) // 2 if paired else depth,
                earlier=code.value(start),
            )
            for index, function in enumerate(tiles):
                with code.when(((count - 1) // lanes).equals(index)):
                    wanted.set(code.call(function, *arguments, result=POINTER))
    return module(code, fill, *[pair] * paired, *packs.values(), *tiles)
