"""Sorting and running sums, each a logarithmic number of passes."""

from typing import Any

from adjoin.core.dtypes import DType
from adjoin.core.op import Composite
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.creation import diagonals, iota
from adjoin.ops.elementwise import isnan, to_dtype, where
from adjoin.ops.gather import gather
from adjoin.ops.joining import pad
from adjoin.ops.kernel import builtin
from adjoin.ops.reductions import sum_type, total
from adjoin.ops.shapes import as_axis
from adjoin.ops.views import broadcast_to, flip, moveaxis

_SCAN_BLOCK = 16


@builtin
def _exchange(
    key: Any, place: Any, other: Any, other_place: Any, upper: Any, size: int, descending: bool
) -> Any:
    """One side of a comparison. NaN is the largest key, ties keep their order, and padding goes last."""
    low, high = (other, key) if descending else (key, other)
    tied = (key == other) | (isnan(key) & isnan(other)) | (place >= size) | (other_place >= size)
    stays = where(tied, place < other_place, (low < high) | isnan(high)) != upper
    return where(stays, key, other), where(stays, place, other_place)


def _order(x: Tensor, descending: bool) -> Tensor:
    """The positions that sort the last axis, from a bitonic network."""
    *outer, size = x.shape
    full = 1 << max(size - 1, 0).bit_length()
    keys = pad(x.detach(), [(0, 0)] * len(outer) + [(0, full - size)])
    places = broadcast_to(iota(size=full, device=x.device), keys.shape)
    upper = (iota(size=2, device=x.device) == 1).reshape(2, 1)
    for level in range(full.bit_length() - 1):
        for gap in (1 << power for power in range(level, -1, -1)):
            shape = (*outer, full // (2 * gap), 2, gap)
            keys, places = keys.reshape(shape), places.reshape(shape)
            axes = (-2, -1) if gap == 1 << level else -2  # merging starts with mirror images
            partners = flip(keys, axis=axes), flip(places, axis=axes)
            keys, places = _exchange.all(keys, places, *partners, upper, size, descending)
    return places.reshape(*outer, full)[..., :size]


@Composite
def _sort(x: Tensor, *, axis: int, descending: bool, values: bool) -> Tensor:
    rows = moveaxis(x, axis, -1)
    order = _order(rows, descending)
    return moveaxis(gather(rows, order, batch=x.ndim - 1) if values else order, -1, axis)


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort `x` along `axis`. Ties always keep their order, and NaN counts as largest."""
    require_tensors("argsort", x)
    return _sort(x, axis=as_axis("argsort", axis, x.ndim), descending=descending, values=False)


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`. NaN counts as largest."""
    require_tensors("sort", x)
    return _sort(x, axis=as_axis("sort", axis, x.ndim), descending=descending, values=True)


def _running_sums(x: Tensor) -> Tensor:
    """Along the last axis: within short blocks directly, and then over the blocks' totals."""
    *lead, size = x.shape
    if size <= _SCAN_BLOCK:
        return total(where(diagonals(size, size, x.device) <= 0, x[..., None, :], 0), (x.ndim,))[..., 0]
    count, rest = -(-size // _SCAN_BLOCK), [(0, 0)] * len(lead)
    blocks = pad(x, [*rest, (0, count * _SCAN_BLOCK - size)]).reshape(*lead, count, _SCAN_BLOCK)
    within = _running_sums(blocks)
    before = pad(_running_sums(within[..., :-1, -1]), [*rest, (1, 0)])
    return (within + before[..., None]).reshape(*lead, count * _SCAN_BLOCK)[..., :size]


@Composite
def _cumulative_sum(x: Tensor, *, axis: int, dtype: DType, include_initial: bool) -> Tensor:
    sums, rest = _running_sums(to_dtype(moveaxis(x, axis, -1), dtype.wide)), [(0, 0)] * (x.ndim - 1)
    return moveaxis(to_dtype(pad(sums, [*rest, (int(include_initial), 0)]), dtype), -1, axis)


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """The running sums along `axis`, which only a vector may leave out. `include_initial` puts a 0 first."""
    require_tensors("cumulative_sum", x)
    if axis is None and x.ndim != 1:
        raise ValueError(f"cumulative_sum: shape {x.shape} needs an axis")
    axis, dtype = as_axis("cumulative_sum", axis or 0, x.ndim), sum_type("cumulative_sum", x, dtype)
    return _cumulative_sum(x, axis=axis, dtype=dtype, include_initial=include_initial)
