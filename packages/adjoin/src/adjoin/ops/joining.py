"""Tensors put together from pieces: concatenation, padding, and the sum of a tensor's gradients."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from adjoin.backend import Expr, const
from adjoin.compiler.builder import Builder
from adjoin.compiler.stages import Region, is_whole
from adjoin.core.dtypes import Number
from adjoin.core.op import Primitive, Shortcut
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape, Value
from adjoin.ops.elementwise import common_type, to_dtype, widened
from adjoin.ops.shapes import as_axis, as_shape, integers, replaced
from adjoin.ops.views import along, expand_dims, getitem


@Primitive
def place(build: Builder, *pieces: Value, shape: Shape, regions: tuple[Region, ...]) -> Value:
    """Zeros of `shape`, with each piece in its region. The regions are disjoint."""
    return build.place(pieces, shape, regions)


@place.gradient
def _(g: Tensor, out: Tensor, *pieces: Tensor, shape: Shape, regions: tuple[Region, ...]) -> list[Tensor]:
    return [getitem(g, sizes=x.shape, region=region, shape=x.shape) for x, region in zip(pieces, regions)]


@Shortcut
def _concat(*tensors: Tensor, axis: int | None) -> Tensor:
    dtype = common_type("concat", tensors)
    pieces = [x.reshape(-1) for x in tensors] if axis is None else list(tensors)
    first = pieces[0]
    axis = as_axis("concat", axis or 0, first.ndim)
    for x in pieces:
        if x.ndim != first.ndim or replaced(x.shape, axis) != replaced(first.shape, axis):
            raise ValueError(f"concat: shapes {first.shape} and {x.shape} differ on more than axis {axis}")
    *starts, total = itertools.accumulate([x.shape[axis] for x in pieces], initial=0)
    regions = tuple(along(first.ndim, axis, start) for start in starts)
    pieces = [to_dtype(x, dtype) for x in pieces]
    return place(*pieces, shape=replaced(first.shape, axis, total), regions=regions)


@Shortcut
def _stack(*tensors: Tensor, axis: int) -> Tensor:
    common_type("stack", tensors)
    for x in tensors:
        if x.shape != tensors[0].shape:
            raise ValueError(f"stack: shapes {tensors[0].shape} and {x.shape} differ")
    axis = as_axis("stack", axis, tensors[0].ndim + 1)
    return _concat(*[expand_dims(x, axis) for x in tensors], axis=axis)


def _joined(op: Shortcut, tensors: Sequence[Tensor], axis: int | None) -> Tensor:
    if isinstance(tensors, Tensor) or not tensors:
        raise ValueError(f"{op.name}: expected a list or tuple of at least one tensor")
    require_tensors(op.name, *tensors)
    return op(*tensors, axis=axis if axis is None else integers(op.name, [axis])[0])


def concat(tensors: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis that they have. With `axis=None` they are flattened first."""
    return _joined(_concat, tensors, axis)


def stack(tensors: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    return _joined(_stack, tensors, axis)


@Primitive
def _pad(build: Builder, x: Value, *, shape: Shape, region: Region, fill: Expr) -> Value:
    return build.pad(x, shape, region, fill) if shape != x.spec.shape else x


_pad.gradient(lambda g, out, x, shape, region, fill: getitem(g, sizes=x.shape, region=region, shape=x.shape))


def pad(x: Tensor, pad_width: int | Sequence[tuple[int, int]], /, *, constant_values: Number = 0) -> Tensor:
    """`x` with a constant around it. `pad_width` is one number, or `(before, after)` for each axis."""
    require_tensors("pad", x)
    pairs = [(pad_width, pad_width)] * x.ndim if isinstance(pad_width, int | np.integer) else pad_width
    widths = [as_shape("pad", pair) for pair in pairs]
    if len(widths) != x.ndim or any(len(pair) != 2 for pair in widths):
        raise ValueError(f"pad: shape {x.shape} needs (before, after) for each axis, not {pad_width}")
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths))
    return _pad(
        x, shape=shape, region=tuple((pair[0], 1) for pair in widths), fill=const(constant_values, x.dtype)
    )


def _apart(a: tuple[Value, Region], b: tuple[Value, Region]) -> bool:
    def spans(piece: Value, region: Region) -> list[tuple[int, int]]:
        return [(start, start + (size - 1) * step) for size, (start, step) in zip(piece.spec.shape, region)]

    return any(x[1] < y[0] or y[1] < x[0] for x, y in zip(spans(*a), spans(*b)))


@Primitive
def accumulate(build: Builder, *terms: Value) -> Value:
    """The sum of like tensors. Those that are zero but for disjoint pieces become one concatenation.

    Without that, a loop over the slices of a tensor would have a backward pass of quadratic cost.
    """
    pieces: list[tuple[Value, Region]] = []
    rest = []
    for term in terms:
        piece = term.source.padded if is_whole(term) else None
        if piece and all(_apart(piece, other) for other in pieces):
            pieces.append(piece)
        else:
            rest.append(term)
    if pieces:
        rest.append(
            build.place([x for x, _ in pieces], terms[0].spec.shape, [region for _, region in pieces])
        )
    if len(rest) == 1:
        return rest[0]
    with build.active():
        total = functools.reduce(Tensor.__add__, [widened(Tensor(x)) for x in rest])
        return to_dtype(total, terms[0].spec.dtype)._value


accumulate.gradient(lambda g, out, *terms: [g] * len(terms))
