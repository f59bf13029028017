"""The tiled product. Rows, columns and terms may each span several axes, so a convolution is one too.

Operands pass through the workgroup's memory as vectors of four rows that lie a quarter of a tile apart. So
neighbouring threads load neighbouring elements, of any dtype and any alignment, along rows or along terms.
"""

from collections.abc import Mapping, Sequence

from adjoin.backend import Matrices, dtypes
from adjoin_webgpu.codegen import scalars
from adjoin_webgpu.codegen.code import THREADS, Shader, ceil_div
from adjoin_webgpu.codegen.layout import Tiling
from adjoin_webgpu.codegen.point import KernelCode, Point

_LONGEST_SUM, _SUM_BLOCK = 8192, 512
"""A thread with more terms than the first adds them in blocks of the second, which keeps the sum accurate."""


def generate(shape: Matrices, tiling: Tiling, generic: bool) -> Shader:
    code = KernelCode(shape.kernel, generic)
    code.declarations[f"var<workgroup> stage: array<vec4f, {tiling.shared}>;"] = None
    tile = _Tile(code, shape, tiling)
    tile.finish(tile.multiply())
    return code.shader(shape.tiles(tiling.tile))


class _Tile:
    """One workgroup's part of the result."""

    def __init__(self, code: KernelCode, shape: Matrices, tiling: Tiling) -> None:
        self.code, self.shape, self.tiling = code, shape, tiling
        place = code.unravel("group", range(3), shape.grid(tiling.tile))
        self.batch = self.unravel(place[0], shape.batch_axes)
        self.corner = [code.let(f"{place[1 + side]} * {size}u") for side, size in enumerate(tiling.tile)]

    def unravel(self, flat: str, axes: Sequence[int]) -> dict[int, str]:
        return self.code.unravel(flat, axes, self.shape.kernel.shape)

    def row(self, side: int, at: str) -> tuple[dict[int, str], str | None]:
        """The positions of a side's row `at` of the tile, and the condition that there is such a row."""
        rows = self.shape.sides[side]
        row, inside = self.code.clamp(f"{self.corner[side]} + {at}", rows.rows, self.tiling.tile[side])
        return self.unravel(row, rows.axes), inside

    def multiply(self) -> list[list[str]]:
        """The thread's sums: for each of its rows, vectors of columns."""
        code, tiling = self.code, self.tiling
        (down, across), pitches, share = tiling.threads, tiling.pitches, tiling.depth // tiling.layers
        operands = [_Operand(self, 0, 0), _Operand(self, 1, tiling.depth * pitches[0])]
        layer = f"thread / {down * across}u * {share}u"
        firsts = [
            code.let(f"{operand.start}u + {layer} * {pitch}u + {place}")
            for operand, pitch, place in zip(
                operands, pitches, [f"thread / {across}u % {down}u", f"thread % {across}u"]
            )
        ]
        sums = [[code.var("vec4f()") for _ in range(tiling.vectors[1])] for _ in range(4 * tiling.vectors[0])]
        is_long = self.shape.inner > _LONGEST_SUM * tiling.layers
        totals = {name: code.var("vec4f()") for row in sums for name in row if is_long}
        for operand in operands:
            operand.fetch("0u")
        steps = code.count(ceil_div(self.shape.inner, tiling.depth))
        with code.loop("0u", steps, "1u") as step:
            for operand in operands:
                operand.stage(step)
            code.add("workgroupBarrier();")
            with code.when(f"{step} + 1u < {steps}"):  # the next terms are on their way during the work
                for operand in operands:
                    operand.fetch(f"({step} + 1u)")
            for term in range(share):
                left, right = (
                    [code.let(f"stage[{first} + {term * pitch + i * threads}u]") for i in range(vectors)]
                    for first, pitch, threads, vectors in zip(firsts, pitches, tiling.threads, tiling.vectors)
                )
                for i, row in enumerate(sums):
                    for total, columns in zip(row, right):
                        code.add(f"{total} = fma(vec4f({left[i // 4]}[{i % 4}]), {columns}, {total});")
            code.add("workgroupBarrier();")
            if totals:
                with code.when(f"{step} % {_SUM_BLOCK // share}u == 0u"):
                    for name, total in totals.items():
                        code.add(f"{total} += {name}; {name} = vec4f();")
        return [[f"{totals[name]} + {name}" if totals else name for name in row] for row in sums]

    def finish(self, sums: Sequence[Sequence[str]]) -> None:
        """The sums meet in the workgroup's memory, a row of each thread at a time, for the epilogue."""
        code, tiling, kernel = self.code, self.tiling, self.shape.kernel
        (down, across), (height, width) = tiling.threads, tiling.tile
        quarter = width // 4
        first = code.let(f"thread / {across}u * {quarter}u + thread % {across}u")
        column = code.let(f"thread % {width}u")
        columns, has_column = self.row(1, column)
        point = Point(code, {**self.batch, **columns})
        with code.loop("0u", f"{len(sums)}u", "1u") as turn:
            for i, row in enumerate(sums):
                with code.when(f"{turn} == {i}u"):
                    for j, total in enumerate(row):
                        code.add(f"stage[{first} + {j * across}u] = {total};")
            code.add("workgroupBarrier();")
            with code.loop(f"thread / {width}u", f"{down}u", f"{THREADS // width}u") as owner:
                at = code.let(f"{owner} * {quarter}u + {column} % {quarter}u")
                parts = [f"stage[{at} + {layer * down * quarter}u]" for layer in range(tiling.layers)]
                rows, has_row = self.row(0, f"{turn} % 4u * {height // 4}u + {turn} / 4u * {down}u + {owner}")
                result = point.moved(rows)
                total = " + ".join(f"{part}[{column} / {quarter}u]" for part in parts)
                result.known[kernel.reductions[0]] = code.let(total)
                with code.when(has_row, has_column):
                    result.store(kernel.stores)
            code.add("workgroupBarrier();")


class _Operand:
    """The vectors of one side that a thread carries from memory to the stage, which they enter at `start`."""

    def __init__(self, tile: _Tile, side: int, start: int) -> None:
        self.tile, self.code, self.start = tile, tile.code, start
        code, shape, depth = tile.code, tile.shape, tile.tiling.depth
        self.load, self.pitch = shape.sides[side].load, tile.tiling.pitches[side]
        self.strides = code.strides(self.load.attr)
        quarter = tile.tiling.tile[side] // 4
        repeats = range(quarter * depth // THREADS)
        steps = [abs(self.load.attr.strides[axis]) for axis in (shape.sides[side].axes[-1], -1)]
        if 0 < steps[1] < steps[0]:
            term = code.let(f"thread % {depth}u")
            self.places = [(code.let(f"thread / {depth}u + {i * THREADS // depth}u"), term) for i in repeats]
        else:
            rows = code.let(f"thread % {quarter}u")
            self.places = [
                (rows, code.let(f"thread / {quarter}u + {i * THREADS // quarter}u")) for i in repeats
            ]
        base = code.let(f"{self.strides[-1]} + {self._offset(tile.batch)}")
        self.rows = {
            rows: [
                code.let(f"{base} + {self._offset(tile.row(side, f'{rows} + {i * quarter}u')[0])}")
                for i in range(4)
            ]
            for rows in dict(self.places)
        }
        self.carried = [code.var("vec4f()") for _ in self.places]

    def _offset(self, positions: Mapping[int, str]) -> str:
        return (
            " + ".join(f"{at} * {self.strides[i]}" for i, at in positions.items() if self.strides[i]) or "0u"
        )

    def _term(self, step: str, term: str) -> tuple[str, str | None]:
        depth = self.tile.tiling.depth
        return self.code.clamp(f"{step} * {depth}u + {term}", self.tile.shape.inner, depth)

    def fetch(self, step: str) -> None:
        code, offsets = self.code, {}
        for (rows, term), name in zip(self.places, self.carried):
            if term not in offsets:
                positions = self.tile.unravel(self._term(step, term)[0], self.tile.shape.inner_axes)
                offsets[term] = code.let(self._offset(positions))
            loads = [code.load(self.load.attr.buffer, f"{row} + {offsets[term]}") for row in self.rows[rows]]
            widened = [scalars.convert(x, self.load.dtype, dtypes.float32) for x in loads]
            code.add(f"{name} = vec4f({', '.join(widened)});")

    def stage(self, step: str) -> None:
        """Terms past the end become zeros here, and not in `fetch`, which would then wait for its loads."""
        for (rows, term), name in zip(self.places, self.carried):
            inside = self._term(step, term)[1]
            value = f"select(vec4f(), {name}, {inside})" if inside else name
            self.code.add(f"stage[{self.start}u + {term} * {self.pitch}u + {rows}] = {value};")
