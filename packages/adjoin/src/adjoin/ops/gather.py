"""Reading and writing at places that are themselves data."""

import math
from collections.abc import Sequence

from adjoin.backend import Expr
from adjoin.compiler.builder import Builder
from adjoin.compiler.index import Index
from adjoin.compiler.stages import Position, Read
from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.op import Composite, Primitive
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape, Value
from adjoin.ops.bounds import as_int64, check_indices
from adjoin.ops.creation import as_operands, iota, zeros, zeros_like
from adjoin.ops.elementwise import to_dtype, where, widened
from adjoin.ops.shapes import as_axis, broadcast, integers, replaced
from adjoin.ops.views import broadcast_to, moveaxis


@Primitive
def gather(build: Builder, x: Value, *indices: Value, batch: int = 0) -> Value:
    """`out[b, j, r] = x[b, indices[0][b, j], indices[1][b, j], …, r]`, where `b` is `batch` axes.

    The indices are int64 and share a shape. One out of range reads the nearest element, with no gradient.
    """
    places = indices[0].spec.shape
    sizes, rest = x.spec.shape[batch : batch + len(indices)], x.spec.shape[batch + len(indices) :]

    def body(read: Read, at: Position) -> Expr:
        chosen = [Index.of(read(index, at[: len(places)]), size) for index, size in zip(indices, sizes)]
        return read(x, [*at[:batch], *chosen, *at[len(places) :]])

    return build.fill(build.empty(places + rest, x.spec.dtype), body, [x, *indices], 2)


@gather.gradient
def _(g: Tensor, out: Tensor, x: Tensor, *indices: Tensor, batch: int = 0) -> Tensor:
    empty = zeros(x.shape, dtype=x.dtype.wide, device=x.device)
    return to_dtype(scatter(empty, widened(g), indices, batch, accumulate=True), x.dtype)


@Primitive
def _scatter(build: Builder, target: Value, index: Value, source: Value, *, accumulate: bool) -> Value:
    if claimed := build.claim("scatter", [target, index, source], [target.spec], {"accumulate": accumulate}):
        return claimed[0]
    count = index.spec.shape[1] * accumulate  # terms are added one by one, and all may land on one row
    total = build.scatter(
        build.widened_for(target, count), index, build.widened_for(source, count), accumulate
    )
    return build.converted(total, target.spec.dtype)


@_scatter.gradient
def _(
    g: Tensor, out: Tensor, target: Tensor, index: Tensor, source: Tensor, accumulate: bool
) -> list[Tensor | None]:
    lands = index >= 0
    if not accumulate:  # of several writes to one row, only the last counts
        turns = broadcast_to(iota(size=index.shape[1], device=g.device), index.shape)
        blank = zeros((*target.shape[:2], 1), dtype=dtypes.int64, device=g.device)
        last = _scatter(blank, index, turns[..., None], accumulate=False)
        lands &= gather(last, index, batch=1)[..., 0] == turns
    kept = g if accumulate else _scatter(g, index, zeros_like(source), accumulate=False)
    return [kept, None, where(lands[..., None], gather(g, index, batch=1), 0)]


def scatter(
    target: Tensor, source: Tensor, indices: Sequence[Tensor], batch: int, accumulate: bool
) -> Tensor:
    """The reverse of `gather`: `target` with `source` put, or added, at `indices`. Bad ones are skipped."""
    sizes = target.shape[batch : batch + len(indices)]
    row, inside = indices[0], (indices[0] >= 0) & (indices[0] < sizes[0])
    for index, size in zip(indices[1:], sizes[1:]):
        row, inside = row * size + index, inside & (index >= 0) & (index < size)
    outer, width = math.prod(target.shape[:batch]), math.prod(target.shape[batch + len(indices) :])
    count = math.prod(row.shape[batch:])
    flat = target.reshape(outer, math.prod(sizes), width), where(inside, row, -1).reshape(outer, count)
    return _scatter(*flat, source.reshape(outer, count, width), accumulate=accumulate).reshape(target.shape)


def from_front(index: Tensor, size: int) -> Tensor:
    """Indices as int64, with negative ones counted from the end."""
    index = as_int64(index)
    return where(index < 0, index + size, index)


@Composite
def _take(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    index = broadcast_to(from_front(indices, x.shape[axis]), x.shape[:axis] + indices.shape)
    return gather(x, index, batch=axis)


@streamlined
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`. With no axis, `x` is flattened first."""
    require_tensors("take", x, indices)
    x, axis = (x.reshape(-1), 0) if axis is None else (x, as_axis("take", axis, x.ndim))
    check_indices("take", indices, x.shape[axis], from_end=True)
    return _take(x, indices, axis=axis)


def _row_indices(indices: Tensor, axis: int) -> Tensor | None:
    """`indices` without the axes after `axis`, if it only repeats along those: then whole rows can move."""
    if not indices.size or any(indices._current()._value.spec.strides[axis + 1 :]):
        return None
    return indices[(..., *[0] * (indices.ndim - axis - 1))]


@Composite
def _take_along_axis(x: Tensor, indices: Tensor, *, axis: int, others: Shape) -> Tensor:
    if (index := _row_indices(indices, axis)) is not None:
        index = broadcast_to(from_front(index, x.shape[axis]), (*others[:axis], index.shape[-1]))
        return gather(broadcast_to(x, (*others[:axis], x.shape[axis], *others[axis:])), index, batch=axis)
    rows = broadcast_to(moveaxis(x, axis, -1), (*others, x.shape[axis]))
    index = broadcast_to(
        moveaxis(from_front(indices, x.shape[axis]), axis, -1), (*others, indices.shape[axis])
    )
    return moveaxis(gather(rows, index, batch=len(others)), -1, axis)


@streamlined
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """From each line of `x` along `axis`, the elements at that line's `indices`."""
    require_tensors("take_along_axis", x, indices)
    axis = as_axis("take_along_axis", axis, x.ndim)
    described = f"take_along_axis: x {x.shape} and indices {indices.shape}"
    if indices.ndim != x.ndim:
        raise ValueError(f"{described} must have the same number of axes")
    others = broadcast(described, replaced(x.shape, axis), replaced(indices.shape, axis))
    check_indices("take_along_axis", indices, x.shape[axis], from_end=True)
    return _take_along_axis(x, indices, axis=axis, others=others)


@Composite
def _scatter_add(x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Tensor:
    places, terms = _row_indices(indices, axis), broadcast_to(widened(values), indices.shape)
    if places is not None:
        return to_dtype(scatter(widened(x), terms, [from_front(places, x.shape[axis])], axis, True), x.dtype)
    operands = widened(x), from_front(indices, x.shape[axis]), terms
    rows, index, terms = (moveaxis(each, axis, -1) for each in operands)
    return to_dtype(moveaxis(scatter(rows, terms, [index], x.ndim - 1, accumulate=True), -1, axis), x.dtype)


@streamlined
def scatter_add(x: Tensor, indices: Tensor, values: Tensor | float, /, *, axis: int = -1) -> Tensor:
    """`x` with `values` added at `indices` along `axis`: the reverse of `take_along_axis`.

    `indices` has the sizes of `x` on the other axes, and `values` broadcasts to it. Repeated indices add up,
    in the same order in every run.
    """
    require_tensors("scatter_add", x, indices)
    x, values = as_operands("scatter_add", x, values)
    axis = as_axis("scatter_add", axis, x.ndim)
    described = f"scatter_add: x {x.shape}, indices {indices.shape} and values {values.shape}"
    if indices.ndim != x.ndim or replaced(indices.shape, axis) != replaced(x.shape, axis):
        raise ValueError(f"{described}: x and indices may differ only on axis {axis}")
    if broadcast(described, indices.shape, values.shape) != indices.shape:
        raise ValueError(f"{described}: there are more values than indices")
    if x.dtype is dtypes.bool:
        raise TypeError("scatter_add: sums are not defined on bool; convert with astype")
    check_indices("scatter_add", indices, x.shape[axis], from_end=True)
    return _scatter_add(x, indices, values, axis=axis)


@Composite
def _one_hot(indices: Tensor, *, classes: int, dtype: DType) -> Tensor:
    return to_dtype(as_int64(indices)[..., None] == iota(size=classes, device=indices.device), dtype)


@streamlined
def one_hot(indices: Tensor, /, num_classes: int, *, dtype: DType = dtypes.int64) -> Tensor:
    """A new last axis of `num_classes` zeros, with a one at each of `indices`, which may not be negative."""
    require_tensors("one_hot", indices)
    (classes,), dtype = integers("one_hot", [num_classes]), dtypes.checked("one_hot", dtype)
    if classes < 0:
        raise ValueError(f"one_hot: num_classes is never inferred, and cannot be {classes}")
    check_indices("one_hot", indices, classes, from_end=False)
    return _one_hot(indices, classes=classes, dtype=dtype)


@streamlined
def dynamic_slice(x: Tensor, start: Tensor | int, size: int, /, *, axis: int = 0) -> Tensor:
    """`size` elements from `start` on. A 0-d tensor as `start` can move without a new trace."""
    require_tensors("dynamic_slice", x, *[start] * isinstance(start, Tensor))
    axis = as_axis("dynamic_slice", axis, x.ndim)
    if not 0 <= size <= x.shape[axis] or (isinstance(start, Tensor) and start.ndim):
        raise ValueError(f"dynamic_slice: needs a 0-d start and a size that fits axis {axis} of {x.shape}")
    if isinstance(start, Tensor) and start.dtype.is_integer:
        start = as_int64(start)
    index = iota(size=size, device=x.device) + start
    check_indices("dynamic_slice", index, x.shape[axis], from_end=False)
    return _take(x, index, axis=axis)


@Composite
def _embedding(weight: Tensor, indices: Tensor, *, padding_idx: int | None) -> Tensor:
    index = as_int64(indices)
    rows = gather(weight, index)
    return rows if padding_idx is None else where((index == padding_idx)[..., None], rows.detach(), rows)


@streamlined
def embedding(indices: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at `indices`, which may not be negative. Row `padding_idx` gets no gradient."""
    require_tensors("embedding", indices, weight)
    if weight.ndim != 2:
        raise ValueError(f"embedding: weight must be (rows, features), not {weight.shape}")
    if padding_idx is not None:
        if not -len(weight) <= padding_idx < len(weight):
            raise ValueError(f"embedding: padding_idx {padding_idx} is not a row of weight {weight.shape}")
        padding_idx %= len(weight)
    check_indices("embedding", indices, weight.shape[0], from_end=False)
    return _embedding(weight, indices, padding_idx=padding_idx)
