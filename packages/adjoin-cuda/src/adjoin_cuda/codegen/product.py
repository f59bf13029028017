"""Kernels with a `dot`, for products too small or too irregular for a vendor's library.

Each warp multiplies its share of a tile. Their sums meet in shared memory, where the epilogue picks them up.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from adjoin.backend import Kernel, Matrices, as_sum
from adjoin_cuda.codegen import hopper, loops, scalars, slices
from adjoin_cuda.codegen.code import MOST_BLOCKS, Routine, Target
from adjoin_cuda.codegen.direct import Direct
from adjoin_cuda.codegen.matrices import Frame
from adjoin_cuda.codegen.point import Point, pack_type
from adjoin_cuda.codegen.staged import Staged

_PADDING = 4
"""Elements after each row of a tile in shared memory, which spread the rows over its banks."""
_PREFETCHED = 2
"""The most outputs for which a thread loads the epilogue's operands before the product."""


class _Output(NamedTuple):
    """Neighbouring results that one thread finishes."""

    point: Point
    width: int
    place: str
    """Where they lie in the tile."""
    conditions: list[str | None]


def generate(kernel: Kernel, target: Target, generic: bool) -> Routine:
    together = len(kernel.reductions)
    assert together == 1 or slices.applies(kernel)
    kernel = slices.stacked(kernel) if together > 1 else kernel
    shape = Matrices(kernel)
    left, right = shape.sides
    is_tiny = left.rows * right.rows <= 16 and not generic
    if not left.axes or is_tiny or shape.batch > MOST_BLOCKS:  # each matrix would take a block
        return loops.generate(kernel.rewritten(as_sum), target, generic)
    if not generic and hopper.applies(kernel, target):
        return hopper.generate(kernel, target)
    assert not kernel.tallies
    staged = Staged(shape, target)
    engine = staged if staged.applies() else Direct(shape, target)
    tiling = engine.tiling(generic)
    frame = Frame(shape, tiling, generic)
    code, dot = frame.code, kernel.reductions[0]
    pitch = tiling.tile[1] + _PADDING
    layer = tiling.tile[0] * pitch

    width = max(math.prod(tiling.tile) // tiling.threads, 1)
    width = 1 if generic and width < 16 else math.gcd(4, width, kernel.shape[right.axes[-1]])
    width = together if together > 1 else width
    starts = range(0, math.prod(tiling.tile), tiling.threads * width)
    outputs = [_output(frame, start, width, pitch, together > 1) for start in starts]
    if len(outputs) <= _PREFETCHED:
        _load_operands(kernel, outputs)

    shared = engine.multiply(frame)
    corner = f"{frame.depth} * {layer} + {frame.within[0]} * {pitch} + {frame.within[1]}"
    code.add(f"tile.spill(({scalars.ctype(dot.dtype)}*)scratch + {corner}, {pitch}, lane);")
    _load_operands(kernel, outputs)
    code.add("__syncthreads();")
    for output in outputs:
        with code.when(*output.conditions):
            _finish(frame, output, layer, engine.finite_only)
    shared = max(shared, tiling.warps[2] * layer * dot.dtype.itemsize)
    return code.finish("product", shape.tiles(tiling.tile), tiling.threads, shared, *engine.headers)


def _output(frame: Frame, start: int, width: int, pitch: int, of_slices: bool) -> _Output:
    size, columns = math.prod(frame.tiling.tile), frame.tiling.tile[1]
    flat, inside = frame.code.clamp(
        f"{start} + threadIdx.x * {width}", size - width, size >= frame.tiling.threads * width
    )
    row, row_inside = frame.row(0, f"{flat} / {columns}", 1)
    column, column_inside = frame.row(1, f"{flat} % {columns}", width)
    point = frame.point({**row, **column}, frame.shape.sides[1].axes[-1], 1 if of_slices else width)
    return _Output(
        point,
        width,
        f"{flat} / {columns} * {pitch} + {flat} % {columns}",
        [inside, row_inside, column_inside],
    )


def _load_operands(kernel: Kernel, outputs: list[_Output]) -> None:
    for output in outputs:
        output.point.start_loads(store.value for store in kernel.stores)


def _finish(frame: Frame, output: _Output, layer: int, finite_only: bool) -> None:
    code, kernel, point = frame.code, frame.shape.kernel, output.point
    dot = kernel.reductions[0]
    pack, first = pack_type(dot.dtype, output.width), f"({scalars.ctype(dot.dtype)}*)scratch + {output.place}"
    parts = [
        code.let(pack, f"*({pack}*)({first} + {depth * layer})") for depth in range(frame.tiling.warps[2])
    ]
    sums = [code.let(dot.dtype, " + ".join(f"{part}.at[{i}]" for part in parts)) for i in range(output.width)]
    for i, total in enumerate(sums if finite_only else ()):
        with code.when(f"!isfinite({total})"):
            _redo(frame, total, {**point.positions, point.axis: f"({point.positions[point.axis]} + {i})"})
    point.known[dot] = sums
    point.known.update((node, [sums[node.attr]]) for node in kernel.nodes if node.op == "slice")
    for store in kernel.stores:
        point.values(store.value)
    for store in kernel.stores:
        point.store(store)


def _redo(frame: Frame, total: str, positions: Mapping[int, str]) -> None:
    """Works out one result in plain float32, so that infinities and NaN come out as they should."""
    code, shape = frame.code, frame.shape
    code.add(f"{total} = 0;")
    code.add("#pragma unroll 1")
    with code.block(f"for ({scalars.ctype(code.unsigned)} k = 0; k < {code.count(shape.inner)}; k++)"):
        point = frame.point({**positions, **frame.unravel("k", shape.inner_axes)})
        code.add(f"{total} += {' * '.join(point.values(side.load)[0] for side in shape.sides)};")
