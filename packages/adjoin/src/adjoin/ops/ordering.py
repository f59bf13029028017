"""Sorting, and running sums and products, each a logarithmic number of passes."""

import math
from typing import Any, NamedTuple

from adjoin.core.dtypes import DType
from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.creation import diagonals, iota
from adjoin.ops.elementwise import isnan, to_dtype, where
from adjoin.ops.gather import gather
from adjoin.ops.joining import concat, pad
from adjoin.ops.kernel import builtin
from adjoin.ops.reductions import sum_type, total
from adjoin.ops.shapes import as_axis, integers, replaced
from adjoin.ops.views import broadcast_to, flip, moveaxis, narrow

_SCAN_BLOCK = 16
_SIEVE_BLOCK = 32


@builtin
def _exchange(
    key: Any, place: Any, other: Any, other_place: Any, upper: Any, size: int, descending: bool
) -> Any:
    """One side of a comparison. NaN is the largest key, ties keep their order, and padding goes last."""
    low, high = (other, key) if descending else (key, other)
    tied = (key == other) | (isnan(key) & isnan(other)) | (place >= size) | (other_place >= size)
    stays = where(tied, place < other_place, (low < high) | isnan(high)) != upper
    return where(stays, key, other), where(stays, place, other_place)


def _network(x: Tensor, descending: bool, count: int) -> Tensor:
    """The first `count` of the positions that sort the last axis, from a bitonic network.

    Once the sorted runs are as long as that, each merge keeps only its better half.
    """
    *outer, size = x.shape
    full, kept = (1 << max(n - 1, 0).bit_length() for n in (size, count))
    keys = pad(x.detach(), [(0, 0)] * len(outer) + [(0, full - size)])
    places = broadcast_to(iota(size=full, device=x.device), keys.shape)
    upper = (iota(size=2, device=x.device) == 1).reshape(2, 1)
    for level in [min(level, kept.bit_length() - 1) for level in range(full.bit_length() - 1)]:
        for gap in (1 << power for power in range(level, -1, -1)):
            shape = (*outer, full // (2 * gap), 2, gap)
            keys, places = keys.reshape(shape), places.reshape(shape)
            axes = (-2, -1) if gap == 1 << level else -2  # merging starts with mirror images
            partners = flip(keys, axis=axes), flip(places, axis=axes)
            keys, places = _exchange.all(keys, places, *partners, upper, size, descending)
            if gap == kept:
                keys, places, full = keys[..., 0, :], places[..., 0, :], full // 2
    return places.reshape(*outer, full)[..., :count]


@Composite
def _sorted_places(x: Tensor, *, descending: bool, count: int) -> Tensor:
    """As `_network`, but for a few of many: the best `k` lie in the `k` blocks whose own best are best."""
    (*outer, size), k = x.shape, count
    if not 0 < 4 * k * _SIEVE_BLOCK <= size:
        return _network(x, descending, k)
    number, rank = -(-size // _SIEVE_BLOCK), len(outer)
    low, high = x.dtype.limits
    worst = low if descending else math.nan if x.dtype.is_float else high
    padded = pad(x, [(0, 0)] * rank + [(0, number * _SIEVE_BLOCK - size)], constant_values=worst)
    blocks = padded.reshape(*outer, number, _SIEVE_BLOCK)
    if descending:
        leaders = blocks.max(-1)
    else:  # NaN is the largest, so it leads only a block that has nothing else
        leaders = where(isnan(blocks).all(-1), worst, where(isnan(blocks), high, blocks).min(-1))
    # In their own order, so that ties keep theirs.
    chosen = sort(_sorted_places(leaders, descending=descending, count=k))
    candidates = gather(blocks, chosen, batch=rank).reshape(*outer, k * _SIEVE_BLOCK)
    found = _sorted_places(candidates, descending=descending, count=k)
    return gather(chosen, found // _SIEVE_BLOCK, batch=rank) * _SIEVE_BLOCK + found % _SIEVE_BLOCK


@Composite
def _argsort(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    return moveaxis(
        _sorted_places(moveaxis(x, axis, -1), descending=descending, count=x.shape[axis]), -1, axis
    )


@Composite
def _picked(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """An op of its own, so that the tape keeps the indices and does not sort again."""
    return moveaxis(gather(moveaxis(x, axis, -1), moveaxis(indices, axis, -1), batch=x.ndim - 1), -1, axis)


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort `x` along `axis`. Ties always keep their order, and NaN counts as largest."""
    require_tensors("argsort", x)
    return _argsort(x, axis=as_axis("argsort", axis, x.ndim), descending=bool(descending))


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`. NaN counts as largest."""
    require_tensors("sort", x)
    axis = as_axis("sort", axis, x.ndim)
    return _picked(x, _argsort(x, axis=axis, descending=bool(descending)), axis=axis)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@Composite
def _topk(x: Tensor, *, k: int, axis: int, largest: bool) -> Tensor:
    return moveaxis(_sorted_places(moveaxis(x.detach(), axis, -1), descending=largest, count=k), -1, axis)


@streamlined
def topk(x: Tensor, k: int, /, *, axis: int = -1, largest: bool = True) -> TopK:
    """The `values` and `indices` of the `k` largest or smallest elements along `axis`, in sorted order."""
    require_tensors("topk", x)
    (k,), axis = integers("topk", [k]), as_axis("topk", axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"topk: axis {axis} of shape {x.shape} does not have k={k} elements")
    indices = _topk(x, k=k, axis=axis, largest=bool(largest))
    return TopK(_picked(x, indices, axis=axis), indices)


def _gaps(size: int) -> list[int]:
    return [1 << power for power in range(max(size - 1, 0).bit_length())]


def _delayed(x: Tensor, steps: int, fill: int) -> Tensor:
    """`x` after `steps` elements of `fill`, along the last axis."""
    return pad(x, [(0, 0)] * (x.ndim - 1) + [(steps, 0)], constant_values=fill)


@Composite
def _running_sums(x: Tensor) -> Tensor:
    """Along the last axis: within short blocks directly, and then over the blocks' totals."""
    *lead, size = x.shape
    if size <= _SCAN_BLOCK:
        return total(where(diagonals(size, size, x.device) <= 0, x[..., None, :], 0), (x.ndim,))[..., 0]
    count, rest = -(-size // _SCAN_BLOCK), [(0, 0)] * len(lead)
    blocks = pad(x, [*rest, (0, count * _SCAN_BLOCK - size)]).reshape(*lead, count, _SCAN_BLOCK)
    within = _running_sums(blocks)
    before = _delayed(_running_sums(within[..., :-1, -1]), 1, 0)
    return (within + before[..., None]).reshape(*lead, count * _SCAN_BLOCK)[..., :size]


_running_sums.gradient(lambda g, out, x: flip(_running_sums(flip(g, axis=-1)), axis=-1))


@Composite
def _running_products(x: Tensor) -> Tensor:
    """Along the last axis, by doubling."""
    for gap in _gaps(x.shape[-1]):
        x = x * _delayed(x[..., :-gap], gap, 1)
    return x


@Composite
def _linear_recurrence(terms: Tensor, factors: Tensor) -> Tensor:
    """`y[0] = terms[0]` and `y[i] = y[i - 1] * factors[i] + terms[i]` along the last axis, by doubling."""
    for gap in _gaps(terms.shape[-1]):
        terms = terms + _delayed(terms[..., :-gap] * factors[..., gap:], gap, 0)
        factors = factors * _delayed(factors[..., :-gap], gap, 1)
    return terms


@_running_products.gradient
def _(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    # What comes before each element, times what comes after. It never divides, so zeros do no harm.
    after = _linear_recurrence(flip(g, axis=-1), _delayed(flip(x, axis=-1), 1, 1)[..., :-1])
    return _delayed(out, 1, 1)[..., :-1] * flip(after, axis=-1)


@Composite
def _cumulative_sum(x: Tensor, *, axis: int, dtype: DType, include_initial: bool) -> Tensor:
    sums = _running_sums(to_dtype(moveaxis(x, axis, -1), dtype.wide))
    return moveaxis(to_dtype(_delayed(sums, int(include_initial), 0), dtype), -1, axis)


def _running(op: Composite, x: Tensor, axis: int | None, dtype: DType | None, initial: bool) -> Tensor:
    require_tensors(op.name, x)
    if axis is None and x.ndim != 1:
        raise ValueError(f"{op.name}: shape {x.shape} needs an axis")
    axis, dtype = as_axis(op.name, axis or 0, x.ndim), sum_type(op.name, x, dtype)
    return op(x, axis=axis, dtype=dtype, include_initial=initial)


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """The running sums along `axis`, which only a vector may leave out. `include_initial` puts a 0 first."""
    return _running(_cumulative_sum, x, axis, dtype, include_initial)


@Composite
def _cumulative_prod(x: Tensor, *, axis: int, dtype: DType, include_initial: bool) -> Tensor:
    products = _running_products(to_dtype(moveaxis(x, axis, -1), dtype.wide))
    return moveaxis(to_dtype(_delayed(products, int(include_initial), 1), dtype), -1, axis)


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Running products along `axis`, which only a vector may leave out. `include_initial` puts a 1 first."""
    return _running(_cumulative_prod, x, axis, dtype, include_initial)


@streamlined
def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """The differences of neighbours along `axis`, `n` times over, after joining `prepend` and `append` on."""
    pieces = [piece for piece in (prepend, x, append) if piece is not None]
    require_tensors("diff", x, *pieces)
    (n,), axis = integers("diff", [n]), as_axis("diff", axis, x.ndim)
    if n < 0:
        raise ValueError(f"diff: n must not be negative, but is {n}")
    if any(p.ndim != x.ndim or replaced(p.shape, axis) != replaced(x.shape, axis) for p in pieces):
        raise ValueError(f"diff: shapes {[p.shape for p in pieces]} differ on more than axis {axis}")
    x = concat(pieces, axis=axis) if len(pieces) > 1 else x.copy()
    for size in range(x.shape[axis])[::-1][:n]:
        later, earlier = narrow(x, axis, 1, size), narrow(x, axis, 0, size)
        x = later != earlier if x.dtype.kind == "bool" else later - earlier
    return x
