"""Half-precision products whose operands pass through shared memory, in pieces of 16 bytes."""

import math

from adjoin.backend import MATH, Matrices
from adjoin_cuda.codegen import scalars
from adjoin_cuda.codegen.code import Target, ceil_div
from adjoin_cuda.codegen.matrices import Frame, Tiling, runs_along
from adjoin_cuda.codegen.point import is_aligned

_PIECE = 8
_STEP = 64
"""The stretch of the inner axis in one slot of shared memory."""
_SHARED_BYTES = 48 * 1024
_WIDE_SHAPES = [Tiling((64, 64), (4, 1, 1), 0), Tiling((64, 64), (1, 4, 1), 0)]
"""For products that fill the card several times, and have next to no epilogue to write out."""
_SHAPES = [
    Tiling((32, 32), (4, 2, 1), 0),
    Tiling((32, 32), (2, 4, 1), 0),
    Tiling((32, 32), (2, 2, 2), 0),
    Tiling((32, 32), (4, 1, 1), 0),
    Tiling((32, 32), (2, 1, 4), 0),
    Tiling((16, 16), (2, 2, 2), 0),
    Tiling((16, 16), (1, 2, 4), 0),
    Tiling((16, 16), (1, 1, 4), 0),
]
"""From the largest tile to the smallest."""


class Staged:
    headers = ("mma.cuh", "staged.cuh")
    finite_only = False

    def __init__(self, shape: Matrices, target: Target) -> None:
        self._shape, self._target = shape, target
        last = shape.inner_axes[-1]
        self._along = [is_aligned(side.load.attr, last, _PIECE, shape.dtype) for side in shape.sides]
        # Pieces that lie along the last inner axis may end early; the rest of them is filled with zeros.
        self._extents = list(shape.kernel.reduced)
        if any(self._along):
            self._extents[-1] = ceil_div(self._extents[-1], _PIECE) * _PIECE
        self._inner = math.prod(self._extents)

    def applies(self) -> bool:
        shape = self._shape
        across = [runs_along(shape, side, side.axes[-1], _PIECE) for side in shape.sides]
        return self._target.arch >= 80 and scalars.is_half(shape.dtype) and all(map(max, self._along, across))

    def tiling(self, generic: bool) -> Tiling:
        shape, processors = self._shape, self._target.processors
        for each in _WIDE_SHAPES if len(shape.kernel.nodes) <= 4 and not generic else ():
            if shape.fills(each.tile) and shape.tiles(each.tile) >= 1.5 * processors:
                return each._replace(ahead=2)
        useful = [each for each in _SHAPES if shape.fills(each.tile)]
        # An epilogue that computes much wants more warps on each processor.
        share = 1.8 if any(node.op in MATH for node in shape.kernel.nodes) else 0.7
        chosen = next((each for each in useful if shape.tiles(each.tile) >= share * processors), useful[-1])
        if shape.tiles(chosen.tile) >= 2 * processors:  # other blocks hide the latency
            return chosen._replace(ahead=2)
        if generic:
            return Tiling((16, 16), (2, 2, 2), 4)
        slots = max(_SHARED_BYTES // (2 * sum(self._sizes(chosen))), 2)
        return chosen._replace(ahead=min(slots, ceil_div(self._inner, _STEP)))

    def _lines(self, tiling: Tiling) -> list[tuple[int, int]]:
        """The number and the length of each operand's lines in a slot."""
        return [(rows, _STEP) if along else (_STEP, rows) for rows, along in zip(tiling.tile, self._along)]

    def _sizes(self, tiling: Tiling) -> list[int]:
        return [rows * _STEP for rows in tiling.tile]

    def multiply(self, frame: Frame) -> int:
        """Leaves each warp's sums in `tile`, and returns the bytes of shared memory used."""
        code, tiling = frame.code, frame.tiling
        index, sizes = scalars.ctype(code.unsigned), self._sizes(tiling)
        starts = [f"(u16*)scratch + slot * {sum(sizes)} + {start}" for start in (0, sizes[0])]
        code.add(f"StagedTile<{tiling.warp_tile[0]}, {tiling.warp_tile[1]}, mma_{self._shape.dtype}> tile;")
        with code.block(f"auto fetch = [&](u32 slot, {index} k)", ";"):
            for which, start in enumerate(starts):
                self._fetch(frame, which, start)
        with code.block(f"auto use = [&](u32 slot, {index} k)", ";"):
            operands = [
                code.let("auto", f"Shared<{length}, {int(not along)}>{{{start}}}")
                for (_, length), along, start in zip(self._lines(tiling), self._along, starts)
            ]
            for step in range(0, _STEP, 16 * tiling.warps[2]):
                code.add(f"tile.multiply({', '.join(operands + frame.within)}, {step} + 16 * {frame.depth});")
        code.add(f"pipeline<{tiling.ahead}, {_STEP}, {index}>(0, {code.count(self._inner)}, fetch, use);")
        code.add("__syncthreads();")
        return 2 * sum(sizes) * tiling.ahead

    def _fetch(self, frame: Frame, which: int, start: str) -> None:
        code, shape, threads = frame.code, self._shape, frame.tiling.threads
        side, along = shape.sides[which], self._along[which]
        count, length = self._lines(frame.tiling)[which]
        per_line, last = length // _PIECE, shape.kernel.reduced[-1]
        reused = len(side.axes) + len(shape.inner_axes) > 2  # such as a convolution's windows, which overlap
        may_end_early = last != self._extents[-1] or (code.generic and any(self._along))
        access, end = side.load.attr, ""
        if along and may_end_early:
            reach = sum(max(stride, 0) * (n - 1) for stride, n in zip(access.strides, shape.kernel.shape))
            end = f", a.p{access.buffer} + {code.number(access.offset + reach + 1)}"
        for first in range(0, count, threads // per_line):
            line = code.let("u32", f"{first} + threadIdx.x / {per_line}")
            place = code.let("u32", f"threadIdx.x % {per_line} * {_PIECE}")
            with code.when(f"{line} < {count}" if count * per_line < threads else None):
                rows, _ = frame.row(which, line if along else place, 1 if along else _PIECE)
                width = _PIECE if along else 1
                k, inside = code.clamp(
                    f"k + {place if along else line}", self._inner - width, self._inner % _STEP == 0
                )
                inner = code.unravel(k, self._extents)
                size = "16"
                if may_end_early:
                    left = code.let(code.index, f"{code.number(last)} - {inner[-1]}")
                    size = (
                        f"2 * smaller<{scalars.ctype(code.index)}>({left}, 8)"
                        if along
                        else f"16 * ({left} > 0)"
                    )
                    inner[-1] = code.let(code.index, f"{left} > 0 ? {inner[-1]} : 0")
                source = frame.point({**rows, **dict(zip(shape.inner_axes, inner))}).address(access)
                target = f"{start} + swizzled<{length}>({line}, {place})"
                size = f"{inside or 'true'} ? {size} : 0"
                code.add(f"copy_async<16, {int(reused)}>({target}, {source}, {size}{end});")
