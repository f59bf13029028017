"""Large half-precision products on sm_90, whose epilogue runs while the next tile is multiplied."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from adjoin.backend import Integers, Kernel, Matrices, Side, cast, dtypes, walk
from adjoin_cuda.codegen import scalars
from adjoin_cuda.codegen.code import Code, Routine, Target, TensorMap, ceil_div, index_dtype, largest_divisor
from adjoin_cuda.codegen.point import Point

ARCH = 90
_THREADS, _FINISHING = 480, 192
_BOX, _ROWS, _WIDTH = 64, 128, 8
_SLOTS = {192: 4, 128: 5, 64: 8}
"""For each width of tile, how many stretches of the inner axis fit into shared memory beside the results."""
_PAIRED_WAVES = 4
"""Blocks that have this many tiles to do work in pairs, which fetch less but take longer to start."""
_RUNS = 4, 8, 16
"""The lengths of tally that leave work for all finishing threads."""
_BARRIER_BYTES = 256
_CACHED_BYTES = 16 << 20
FEWEST = 2**28
"""Up to this many multiplications, smaller tiles are quicker."""


class _Output(NamedTuple):
    """Neighbouring results that one thread finishes."""

    point: Point
    place: str
    conditions: tuple[str | None, ...]


def _as_operands_lie(kernel: Kernel) -> Matrices:
    """The product, with each side's rows numbered in its operand's order, whatever order the stores have."""
    shape = Matrices(kernel)
    for side in shape.sides:
        side.axes.sort(key=side.load.attr.strides.__getitem__, reverse=True)
    return shape


def applies(kernel: Kernel, target: Target) -> bool:
    shape = _as_operands_lie(kernel)
    if target.arch != ARCH or not scalars.is_half(shape.dtype) or shape.batch > 1 or not shape.sides[0].axes:
        return False
    left, right = shape.sides
    rounded = cast(kernel.reductions[0], shape.dtype)
    epilogue = walk((store.value for store in kernel.stores), lambda node: node is rounded)
    return (
        left.rows * right.rows * shape.inner > FEWEST
        and max(left.rows, right.rows, shape.inner) < 2**30
        and kernel.reductions[0] not in epilogue
        and all(_matrix(shape, side) for side in shape.sides)
        and all(
            node.attr == (left.axes[-1],)
            and node.dtype is dtypes.float32
            and kernel.shape[left.axes[-1]] in _RUNS
            for _, node in kernel.tallies
        )
    )


def _stride(shape: Matrices, side: Side, axes: Sequence[int]) -> int:
    """The stride of `axes` taken as one, or 0 if they cannot be."""
    strides, sizes = side.load.attr.strides, shape.kernel.shape
    nested = all(strides[a] == strides[b] * sizes[b] for a, b in itertools.pairwise(axes))
    return strides[axes[-1]] if nested else 0


def _matrix(shape: Matrices, side: Side) -> TensorMap | None:
    """An operand as the copy engine reads it, if it can."""
    access = side.load.attr
    down, along = _stride(shape, side, side.axes), _stride(shape, side, shape.inner_axes)
    length, lines, pitch = (shape.inner, side.rows, down) if along == 1 else (side.rows, shape.inner, along)
    if 1 not in (down, along) or pitch < length or pitch % _WIDTH or access.offset % _WIDTH:
        return None
    return TensorMap(access.buffer, 2 * access.offset, length, lines, 2 * pitch, _BOX)


def _columns(shape: Matrices, target: Target) -> int:
    """The width of tile that ends soonest. Narrow tiles fill the last wave better, but fetch more."""

    def time(columns: int) -> int:
        return ceil_div(shape.tiles((_ROWS, columns)), target.processors) * (columns + 48)

    return min(_SLOTS, key=time)


def generate(kernel: Kernel, target: Target) -> Routine:
    shape, code = _as_operands_lie(kernel), Code(kernel.buffers, False, index_dtype(kernel))
    columns = _columns(shape, target)
    is_long = shape.tiles((_ROWS, columns)) >= _PAIRED_WAVES * target.processors
    cluster = 2 if is_long and ceil_div(shape.sides[0].rows, _ROWS) % 2 == 0 else 1
    tile = cluster * _ROWS, columns
    across = [int(_stride(shape, side, shape.inner_axes) != 1) for side in shape.sides]

    _place(code, shape, tile)
    _multiply(code, shape, columns, across)
    _Epilogue(code, shape, columns).finish()
    operands = ", ".join(f"Boxes<{each}>" for each in across)
    options = f"{columns}, {_SLOTS[columns]}, {cluster}, {operands}, pair_to_{shape.dtype}"
    sizes = f"{shape.tiles(tile)}, {shape.inner}"
    code.add(f"Tiles<{options}>().run(a.maps, {sizes}, place, multiply, finish);")

    blocks = cluster * min(shape.tiles(tile), target.processors // cluster)
    shared = 2 * (_SLOTS[columns] * (_ROWS + columns) * _BOX + _ROWS * (columns + _WIDTH)) + _BARRIER_BYTES
    routine = code.finish("hopper", blocks, _THREADS, shared, "wgmma.cuh", "hopper.cuh")
    maps = tuple(filter(None, (_matrix(shape, side) for side in shape.sides)))
    return routine._replace(
        fields=f"{routine.fields} TensorMap maps[2];", maps=maps, cluster=cluster, resident=1
    )


def _place(code: Code, shape: Matrices, tile: tuple[int, int]) -> None:
    """Tiles go along the shorter side first, in bands whose operand stays in the cache."""
    counts = shape.grid(tile)[1:]
    quick = int(shape.sides[1].rows < shape.sides[0].rows)
    most = max(_CACHED_BYTES // (2 * tile[quick] * shape.inner), 8)
    band = largest_divisor(counts[quick], most)
    with code.block("auto place = [&](u32 tile)", ";"):
        outer, slow, inner = code.unravel("tile", [counts[quick] // band, counts[1 - quick], band])
        at = [f"({outer} * {band} + {inner})", slow][:: -1 if quick else 1]
        code.add(f"return Pack<u32, 2>{{{{u32({at[0]}) * {tile[0]}, u32({at[1]}) * {tile[1]}}}}};")


def _multiply(code: Code, shape: Matrices, columns: int, across: Sequence[int]) -> None:
    """The instruction names each of its registers, so no template can write it."""
    count, kind = columns // 2, "bf16" if shape.dtype is dtypes.bfloat16 else "f16"
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    with code.block(f"auto multiply = [](float (&sums)[{count}], u64 left, u64 right, u32 add)", ";"):
        code.add(f'asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 2}, 0;"')
        code.add(f'    "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {{{registers}}},"')
        code.add(f'    "%{count}, %{count + 1}, add, 1, 1, {across[0]}, {across[1]}; }}"')
        code.add(f'    : {sums} : "l"(left), "l"(right), "r"(add));')


class _Epilogue:
    """A finishing thread keeps to a few neighbouring columns of a tile, and takes a run of rows at a time."""

    def __init__(self, code: Code, shape: Matrices, columns: int) -> None:
        self.code, self.shape, self.columns = code, shape, columns
        kernel, self.integers = shape.kernel, Integers(shape.kernel)
        self.width = math.gcd(_WIDTH, kernel.shape[shape.sides[1].axes[-1]])
        self.stores = [store for store in kernel.stores if store not in kernel.tallies]
        self.terms = [store.value.args[0] for store in kernel.tallies]
        self.roots = [store.value for store in self.stores] + self.terms
        self.rounded = cast(kernel.reductions[0], shape.dtype)
        nodes = walk(self.roots, lambda node: node is self.rounded)
        self.loads = [node for node in nodes if node.op == "load"]

    def finish(self) -> None:
        code, kernel = self.code, self.shape.kernel
        streams = [x for x in self.loads if all(kernel.axes[x] & {*side.axes} for side in self.shape.sides)]
        loaded = sum(node.dtype.itemsize * self.width for node in streams)
        together = 4 if loaded <= 48 else 2 if loaded <= 96 else 1
        run = kernel.shape[self.shape.sides[0].axes[-1]] if self.terms else together
        together = math.gcd(together, run)
        opening = "auto finish = [&](u32 thread, u32 threads, u32 row, u32 column, const u16* results)"
        with code.block(opening, ";"), self._runs(run) as output:
            first = output("run")
            sums = [[code.let(dtypes.float32, "0") for _ in range(self.width)] for _ in self.terms]
            code.add("#pragma unroll 1")
            with code.block(f"for (u32 line = 0; line < {run}; line += {together})"):
                self._finish([output(f"run + line + {i}") for i in range(together)], sums)
            for store, totals in zip(kernel.tallies, sums):
                first.point.known[store.value] = totals
                with code.when(*first.conditions):
                    first.point.store(store)

    def _finish(self, outputs: Sequence[_Output], sums: Sequence[Sequence[str]]) -> None:
        code, kind = self.code, scalars.ctype(self.shape.dtype)
        for point, place, _ in outputs:
            point.start_loads(self.roots)
            pack = code.let("auto", f"load_pack<{kind}, {self.width}>(results + {place})")
            point.known[self.rounded] = [f"{pack}.at[{i}]" for i in range(self.width)]
        for point, _, conditions in outputs:
            for root in self.roots:
                point.values(root)
            for totals, term in zip(sums, self.terms):
                for total, value in zip(totals, point.each(term)):
                    code.add(f"{total} += {value};")
            with code.when(*conditions):
                for store in self.stores:
                    point.store(store)

    @contextlib.contextmanager
    def _runs(self, length: int) -> Iterator[Callable[[str], _Output]]:
        """A loop over a thread's runs of rows, each from row `run` on. Gives the thread's part of any row."""
        code, (left, right), abreast = self.code, self.shape.sides, self.columns // self.width
        at = code.let("u32", f"thread % {abreast} * {self.width}")
        column, inside = self._positions(right, f"column + {at}", self.width, self.columns)
        top = Point(code, self.shape.kernel, self.integers, column, right.axes[-1], self.width)

        for node in self.loads:
            if not self.shape.kernel.axes[node] & {*left.axes}:
                top.values(node)

        def output(line: str) -> _Output:
            row, row_inside = self._positions(left, f"row + {line}", 1, _ROWS)
            return _Output(top.moved(row), f"({line}) * {self.columns + _WIDTH} + {at}", (inside, row_inside))

        start, step = (f"{count} / {abreast} * {length}" for count in ("thread", "threads"))
        if _FINISHING % abreast:
            code.add(f"if (thread >= threads / {abreast} * {abreast}) return;")
        code.add("#pragma unroll 1")
        with code.block(f"for (u32 run = {start}; run < {_ROWS}; run += {step})"):
            yield output

    def _positions(self, side: Side, at: str, width: int, tile: int) -> tuple[dict[int, str], str | None]:
        at, inside = self.code.clamp(at, side.rows - width, side.rows % tile == 0)
        sizes = [self.shape.kernel.shape[axis] for axis in side.axes]
        return dict(zip(side.axes, self.code.unravel(at, sizes))), inside
