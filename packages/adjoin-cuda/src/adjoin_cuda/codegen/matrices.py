"""A block's place among the tiles of a product."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adjoin.backend import Integers, Matrices, Side
from adjoin_cuda.codegen.code import Code, index_dtype
from adjoin_cuda.codegen.point import Point, is_aligned


def runs_along(shape: Matrices, side: Side, axis: int, width: int) -> bool:
    """Whether an operand can be loaded as whole vectors along `axis`."""
    fits = shape.kernel.shape[axis] % width == 0
    return width > 1 and fits and is_aligned(side.load.attr, axis, width, shape.dtype)


class Tiling(NamedTuple):
    warp_tile: tuple[int, int]
    warps: tuple[int, int, int]
    """A block's warps along the rows, the columns and the inner axis."""
    ahead: int
    """How many stretches of the inner axis are loaded before the first is used."""

    @property
    def tile(self) -> tuple[int, int]:
        return self.warp_tile[0] * self.warps[0], self.warp_tile[1] * self.warps[1]

    @property
    def threads(self) -> int:
        return 32 * math.prod(self.warps)


class Frame:
    """The code that tells a block and each of its warps which results are theirs."""

    def __init__(self, shape: Matrices, tiling: Tiling, generic: bool) -> None:
        self.shape, self.tiling = shape, tiling
        self.code = code = Code(shape.kernel.buffers, generic, index_dtype(shape.kernel))
        self._integers = Integers(shape.kernel)
        batch, *corner = code.unravel("block", shape.grid(tiling.tile))
        self._batch = self.unravel(batch, shape.batch_axes)
        self._corner = [code.let(code.unsigned, f"{at} * {size}") for at, size in zip(corner, tiling.tile)]
        _, wide, deep = tiling.warps
        code.add("u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;")
        self.depth = code.let("u32", f"warp % {deep}")
        self.within = [
            code.let("u32", f"warp / {deep * wide} * {tiling.warp_tile[0]}"),
            code.let("u32", f"warp / {deep} % {wide} * {tiling.warp_tile[1]}"),
        ]

    def unravel(self, flat: str, axes: Sequence[int]) -> dict[int, str]:
        return dict(zip(axes, self.code.unravel(flat, [self.shape.kernel.shape[axis] for axis in axes])))

    def point(self, positions: Mapping[int, str], axis: int = -1, width: int = 1) -> Point:
        return Point(self.code, self.shape.kernel, self._integers, {**self._batch, **positions}, axis, width)

    def row(self, which: int, at: str, width: int) -> tuple[dict[int, str], str | None]:
        """The positions of row `at` of a side's tile, moved back so that `width` rows from it exist."""
        side = self.shape.sides[which]
        exact = side.rows % self.tiling.tile[which] == 0
        row, inside = self.code.clamp(f"{self._corner[which]} + {at}", side.rows - width, exact)
        return self.unravel(row, side.axes), inside
