"""Ops that make and move data."""

import itertools
from collections.abc import Sequence
from typing import Any

from adjoin.backend import Expr, const, dtypes
from adjoin_onnx.rules.table import rule
from adjoin_onnx.sizes import Dim, Dims, each, is_fixed, product, values_of
from adjoin_onnx.writer import Array, Source, Writer, carrier

Region = Sequence[tuple[Dim, Dim]]
"""The start and the step along each axis."""

_END = 2**63 - 1


@rule("identity", "contiguous", "relaid", "duplicate", "detach", "to")
def _identity(w: Writer, out: Array, x: Array, **attrs: Any) -> str:
    return x.name


def filled(w: Writer, shape: Dims, fill: Expr) -> str:
    inner = carrier(fill.dtype) if fill.dtype is dtypes.bfloat16 else fill.dtype
    number = w.constant(fill.attr, inner)
    return w.cast(w.op("Expand", number, w.vector(shape)) if shape else number, inner, fill.dtype)


@rule("full")
def _full(w: Writer, out: Array, *, fill: Expr, **attrs: Any) -> str:
    return filled(w, out.shape, fill)


def counting(w: Writer, size: Dim, step: int = 1) -> str:
    return w.op("Range", w.constant(0), w.constant(size * step), w.constant(step))


@rule("iota")
def _iota(w: Writer, out: Array, **attrs: Any) -> str:
    return counting(w, out.shape[0])


def reshaped(w: Writer, x: Array, shape: Sequence[Dim]) -> str:
    """Where it can, this has the runtime work out the sizes that vary: 0 keeps one, and -1 takes the rest."""
    if tuple(shape) == x.shape:
        return x.name
    brief = [0 if not is_fixed(n) and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
    if sum(not is_fixed(n) for n in brief) == 1:
        brief = [n if is_fixed(n) else -1 for n in brief]
    return w.op("Reshape", x, w.vector(brief))


@rule("reshape")
def _reshape(w: Writer, out: Array, x: Array, **attrs: Any) -> str:
    return reshaped(w, x, out.shape)


@rule("permute_dims")
def _permute_dims(w: Writer, out: Array, x: Array, *, axes: Sequence[int]) -> str:
    return w.transposed(x.name, [axis % len(axes) for axis in axes])


@rule("broadcast_to")
def _broadcast_to(w: Writer, out: Array, x: Array, **attrs: Any) -> str:
    if x.shape == out.shape:
        return x.name
    have = (1,) * (len(out.shape) - len(x.shape)) + x.shape
    inner = x.dtype.wide if x.dtype is dtypes.bfloat16 else x.dtype
    shape = w.vector([1 if n == own else n for n, own in zip(out.shape, have)])
    return w.cast(w.op("Expand", w.cast(x, x.dtype, inner), shape), inner, x.dtype)


def _bound(position: Dim, length: Dim) -> Dim:
    """`position` as a fixed bound, if Python's rules for slices make one mean that at every length."""
    pairs = values_of(position, length)
    candidates = _END, max(at for at, _ in pairs), min(at - n for at, n in pairs)
    return next((c for c in candidates if all(slice(c).indices(n)[1] == at for at, n in pairs)), position)


def sliced(w: Writer, x: Array, sizes: Dims, region: Region) -> str:
    cuts = []
    for axis, (length, size, (start, steps)) in enumerate(zip(x.shape, sizes, region)):
        if size != length:
            step = max(values_of(steps))[0]  # a trace that takes one element says 1
            end = each(min, start + size * step, length)
            cuts.append((_bound(start, length), _bound(end, length), axis, step))
    return w.op("Slice", x, *map(w.vector, zip(*cuts))) if cuts else x.name


@rule("getitem")
def _getitem(w: Writer, out: Array, x: Array, *, sizes: Dims, region: Region, shape: Dims) -> str:
    return reshaped(w, Array(sliced(w, x, sizes, region), sizes, x.dtype), shape)


@rule("flip")
def _flip(w: Writer, out: Array, x: Array, *, axes: Sequence[int]) -> str:
    bounds = [-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes)
    return w.op("Slice", x, *map(w.constant, bounds)) if axes else x.name


@rule("roll")
def _roll(w: Writer, out: Array, x: Array, *, shifts: Dims) -> str | None:
    """The shifts come as remainders of the lengths. Along a free axis, the longest shows what was asked."""
    if is_fixed(*x.shape):
        return None
    y = x.name
    for axis, (length, shift) in enumerate(zip(x.shape, shifts)):
        pairs = values_of(length, shift)
        longest, last = max(pairs)
        likely = sorted([last, last - longest], key=abs)
        asked = next((c for c in likely if all(c % n == at for n, at in pairs)), shift)
        if asked != 0:
            places = w.op("Mod", w.op("Sub", counting(w, length), w.constant(asked)), w.constant(length))
            y = w.op("Gather", y, places, axis=axis)
    return y


@rule("put")
def _put(w: Writer, out: Array, x: Array, piece: Array, *, region: Region) -> str:
    if 0 in piece.shape or piece.shape == x.shape:
        return x.name if 0 in piece.shape else piece.name
    flat, shape = w.constant([-1]), w.vector(x.shape)
    places = Array(w.op("Reshape", counting(w, product(x.shape)), shape), x.shape, dtypes.int64)
    operands = x, sliced(w, places, piece.shape, region), piece
    return w.op("Reshape", w.op("ScatterElements", *[w.op("Reshape", y, flat) for y in operands]), shape)


@rule("pad")
def _pad(w: Writer, out: Array, x: Array, *, shape: Dims, region: Region, fill: Expr) -> str:
    if x.shape == shape:
        return x.name
    if 0 in x.shape or any(step != 1 for _, step in region):
        return _put(w, out, out._replace(name=filled(w, shape, fill)), x, region=region)
    before = [start for start, _ in region]
    after = [n - start - own for n, start, own in zip(shape, before, x.shape)]
    value = w.cast(w.constant(fill.attr, x.dtype), x.dtype, carrier(x.dtype))
    return w.narrow(w.op("Pad", w.wide(x), w.vector(before + after), value), x.dtype)


@rule("place")
def _place(w: Writer, out: Array, *pieces: Array, shape: Dims, regions: Sequence[Region]) -> str:
    zero = const(0, out.dtype)
    if len(pieces) == 1:
        return _pad(w, out, pieces[0], shape=shape, region=regions[0], fill=zero)
    for axis in range(len(shape)):
        *starts, end = itertools.accumulate([x.shape[axis] for x in pieces], initial=0)
        if end == shape[axis] and all(
            region[axis] == (start, 1) and (*x.shape[:axis], end, *x.shape[axis + 1 :]) == shape
            for x, region, start in zip(pieces, regions, starts)
        ):
            return w.op("Concat", *[x for x in pieces if 0 not in x.shape], axis=axis)
    result = filled(w, shape, zero)
    for piece, region in zip(pieces, regions):
        result = _put(w, out, out._replace(name=result), piece, region=region)
    return result


def _within(w: Writer, index: Source, low: Dim, size: Dim) -> str:
    """An index out of range reads the nearest element. Reporting it is a separate op's job."""
    return w.op("Clip", index, w.constant(low), w.constant(size - 1))


@rule("gather")
def _gather(w: Writer, out: Array, x: Array, *indices: Array, batch: int = 0) -> str:
    if 0 in x.shape:
        return filled(w, out.shape, const(0, out.dtype))
    inside = [_within(w, index, 0, size) for index, size in zip(indices, x.shape[batch:])]
    if len(inside) == 1 and not batch:
        return w.op("Gather", x, inside[0])
    columns = [w.op("Unsqueeze", index, w.constant([-1])) for index in inside]
    return w.op("GatherND", x, w.op("Concat", *columns, axis=-1), batch_dims=batch)


@rule("take")
def _take(w: Writer, out: Array, x: Array, index: Array, *, axis: int) -> str:
    size = x.shape[axis]
    return w.op("Gather", x, _within(w, w.cast(index, index.dtype, dtypes.int64), 0 - size, size), axis=axis)


@rule("checked_indices")
def _checked_indices(w: Writer, out: Array, index: Array, *, low: Dim, size: Dim, ignore: int | None) -> str:
    """The indices, after a look-up that makes the runtime raise if one is out of range."""
    wide = w.cast(index, index.dtype, dtypes.int64)
    bad = w.op("Not", w.op("Equal", wide, _within(w, wide, low, size)))
    if ignore is not None:
        bad = w.op("And", bad, w.op("Not", w.op("Equal", wide, w.constant(ignore))))
    zeros = w.op("Gather", w.constant([0]), w.cast(bad, dtypes.bool, dtypes.int64))
    return w.cast(w.op("Add", wide, zeros), dtypes.int64, index.dtype)


@rule("scatter")
def _scatter(w: Writer, out: Array, target: Array, index: Array, source: Array, *, accumulate: bool) -> str:
    if 0 in source.shape:
        return target.name
    # Rows that are to be skipped have the index -1, which is a spare row at the end.
    roomy = w.op("Pad", w.wide(target), w.constant([0, 0, 0, 0, 1, 0]))
    rows = w.op("Expand", w.op("Unsqueeze", index, w.constant([2])), w.vector(source.shape))
    result = w.op(
        "ScatterElements", roomy, rows, w.wide(source), axis=1, reduction="add" if accumulate else "none"
    )
    return w.narrow(w.op("Slice", result, w.constant([0]), w.constant([-1]), w.constant([1])), out.dtype)


def _window_places(w: Writer, count: Dim, size: Dim, stride: int, dilation: int) -> str:
    starts = w.op("Unsqueeze", counting(w, count, stride), w.constant([1]))
    return w.op("Add", starts, counting(w, size, dilation))


@rule("windows")
def _windows(w: Writer, out: Array, x: Array, *, axis: int, size: Dim, stride: int, dilation: int) -> str:
    return w.op("Gather", x, _window_places(w, out.shape[axis], size, stride, dilation), axis=axis)


@rule("fold")
def _fold(w: Writer, out: Array, x: Array, *, axis: int, length: Dim, stride: int, dilation: int) -> str:
    zeros = filled(w, out.shape, const(0, carrier(x.dtype)))
    if 0 in x.shape:
        return w.narrow(zeros, x.dtype)
    count, size, *rest = x.shape[axis:]
    shape = w.vector([*x.shape[:axis], count * size, *rest])
    places = w.op(
        "Reshape", _window_places(w, count, size, stride, dilation), w.constant([-1] + [1] * len(rest))
    )
    operands = zeros, w.op("Expand", places, shape), w.op("Reshape", w.wide(x), shape)
    return w.narrow(w.op("ScatterElements", *operands, axis=axis, reduction="add"), x.dtype)


@rule("accumulate")
def _accumulate(w: Writer, out: Array, *terms: Array) -> str:
    return w.narrow(w.fold("Add", [w.wide(term) for term in terms]), out.dtype)
