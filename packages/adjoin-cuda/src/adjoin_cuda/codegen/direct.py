"""Products whose warps load operands straight into registers. This serves any dtype and any strides.

Small products are bound by latency, so the warps of a block share out the inner axis.
"""

from collections.abc import Mapping, Sequence

from adjoin.backend import Matrices, dtypes
from adjoin_cuda.codegen import scalars
from adjoin_cuda.codegen.code import Target, ceil_div, power_of_two
from adjoin_cuda.codegen.matrices import Frame, Tiling, runs_along


class Direct:
    headers = ("mma.cuh", "direct.cuh")

    def __init__(self, shape: Matrices, target: Target) -> None:
        self._shape, self._target = shape, target
        self._plain = target.arch < 80 or shape.dtype is dtypes.float64
        self._dtype = shape.dtype.wide if self._plain else shape.dtype
        self._steps = 8 if scalars.is_half(self._dtype) else 4
        """How many steps of the inner axis a thread loads at a time."""
        self._chunk = self._steps if self._plain else 4 * self._steps
        """How many a warp does."""
        self.finite_only = not self._plain and shape.dtype is dtypes.float32

    def tiling(self, generic: bool) -> Tiling:
        """Large tiles read the least, but there must be some for every processor."""
        shape, processors = self._shape, self._target.processors
        sizes = [(32, 16), (16, 16)] if self._plain else [(32, 32), (16, 32), (16, 16)]
        if generic:
            large = Tiling(sizes[0], (2, 2, 1), 1)
            if shape.fills(large.tile) and shape.tiles(large.tile) >= 4 * processors:
                return large
            # A short inner axis would leave all warps but one without work.
            is_short = shape.inner <= 2 * self._chunk and shape.tiles((16, 16)) >= 16 * processors
            return Tiling((16, 16), (1, 1, 1 if is_short else 8), 2)
        tile = next((t for t in sizes if shape.fills(t) and shape.tiles(t) >= 0.9 * processors), (16, 8))
        chunks, tiles = ceil_div(shape.inner, self._chunk), shape.tiles(tile)
        deep = min(8, power_of_two(chunks), power_of_two(8 * processors // tiles + 1) // 2 or 1)
        wide = min(8 // deep, 2, power_of_two(ceil_div(shape.sides[1].rows, tile[1])))
        tall = min(8 // (deep * wide), power_of_two(ceil_div(shape.sides[0].rows, tile[0])))
        rounds = ceil_div(ceil_div(chunks, deep), 4 if sum(tile) <= 48 else 2)
        return Tiling(tile, (tall, wide, deep), ceil_div(chunks, deep * rounds))

    def multiply(self, frame: Frame) -> int:
        """Leaves each warp's sums in `tile`, and returns the bytes of shared memory used."""
        code, shape, tiling = frame.code, self._shape, frame.tiling
        counts = tiling.warp_tile[0] // 8, tiling.warp_tile[1] // (4 if self._plain else 8)
        code.add(f"typedef {self._tile_type(*counts)} Tile;")
        code.add("Tile tile;")
        rows = []
        for which, (side, count) in enumerate(zip(shape.sides, counts)):
            first = f"{frame.within[which]} + Tile::{('row', 'column')[which]}(lane)"
            width = count if not code.generic and runs_along(shape, side, side.axes[-1], count) else 1
            rows.append([frame.row(which, f"{first} + {row}", width)[0] for row in range(0, count, width)])

        stride = self._chunk * tiling.warps[2]
        span = stride * tiling.ahead
        first = f"{scalars.ctype(code.unsigned)} k = {frame.depth} * {self._chunk}"
        code.add("#pragma unroll 1")
        with code.block(f"for ({first}; k < {code.count(shape.inner)}; k += {span})"):
            operands = []
            for ahead in range(0, span, stride):
                start = f"k + {ahead} + Tile::quarter(lane) * {self._steps}"
                exact = shape.inner % span == 0 or (ahead == 0 and shape.inner % self._chunk == 0)
                operands.append([self._load(frame, i, rows[i], counts[i], start, exact) for i in (0, 1)])
            code.add("__syncwarp();")  # or the compiler spreads the loads out, and each is waited for in turn
            for left, right in operands:
                code.add(f"tile.multiply({left}, {right});")
        return 0

    def _tile_type(self, a: int, b: int) -> str:
        if self._plain:
            return f"PlainTile<{a}, {b}, {scalars.ctype(self._dtype)}>"
        return (
            f"SplitTile<{a}, {b}, mma_tf32>" if self.finite_only else f"HalfTile<{a}, {b}, mma_{self._dtype}>"
        )

    def _load(
        self, frame: Frame, which: int, rows: Sequence[Mapping[int, str]], count: int, start: str, exact: bool
    ) -> str:
        """An array of a thread's `count` rows of one operand, for the steps from `start`; 0 past the end."""
        code, shape, side = frame.code, self._shape, self._shape.sides[which]
        across = count // len(rows)
        along = (
            self._steps if across == 1 and runs_along(shape, side, shape.inner_axes[-1], self._steps) else 1
        )
        axis = side.axes[-1] if across > 1 else shape.inner_axes[-1]
        name = code.name()
        code.add(f"{scalars.ctype(self._dtype)} {name}[{count}][{self._steps}];")
        for step in range(0, self._steps, along):
            k, inside = code.clamp(f"{start} + {step}", shape.inner - along, exact)
            inner = frame.unravel(k, shape.inner_axes)
            for group, row in enumerate(rows):
                for i, value in enumerate(
                    frame.point({**row, **inner}, axis, across * along).each(side.load)
                ):
                    r, s = (group * across + i, step) if across > 1 else (group, step + i)
                    value = scalars.convert(value, shape.dtype, self._dtype)
                    code.add(f"{name}[{r}][{s}] = {f'{inside} ? {value} : 0' if inside else value};")
        return name
