"""Finding elements, and sets of them. Where a shape depends on data, the host must read it."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from adjoin.core import dtypes
from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Axes, Tensor, require_tensors
from adjoin.ops.creation import as_operands, zeros_like
from adjoin.ops.elementwise import isnan, to_dtype, where
from adjoin.ops.gather import gather, scatter, take
from adjoin.ops.host import asarray
from adjoin.ops.indexing import is_searched_on_device, places_and_count, true_places
from adjoin.ops.joining import pad
from adjoin.ops.kernel import builtin
from adjoin.ops.ordering import argsort, cumulative_sum, diff, sort
from adjoin.ops.shapes import as_axes
from adjoin.ops.views import duplicate

_COMPARED_DIRECTLY = 256
"""Up to this many candidates, comparing with each is quicker than sorting them."""


@streamlined
def count_nonzero(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    require_tensors("count_nonzero", x)
    return to_dtype(x, dtypes.bool).sum(as_axes("count_nonzero", axis, x.ndim), keepdims=keepdims)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero. It reads data, so does not compile."""
    require_tensors("nonzero", x)
    if not x.ndim:
        raise ValueError("nonzero: a 0-d tensor has no positions; reshape it to (1,)")
    return tuple(true_places(to_dtype(x, dtypes.bool)))


@builtin
def _advance(count: Any, probe: Any, value: Any, step: int, size: int, right: bool) -> Any:
    """One step of a binary search, in the order of `sort`: NaN is largest."""
    passes = (probe <= value) | isnan(value) if right else (probe < value) | (isnan(value) & ~isnan(probe))
    return where(passes & (count + step <= size), count + step, count)


@Composite
def _searchsorted(x: Tensor, values: Tensor, *, right: bool) -> Tensor:
    count = zeros_like(values, dtype=dtypes.int64)
    for step in (1 << power for power in reversed(range(x.size.bit_length()))):
        count = _advance(count, gather(x, count + (step - 1)), values, step, x.size, right)
    return count


@streamlined
def searchsorted(
    x: Tensor, values: Tensor | float, /, *, side: str = "left", sorter: Tensor | None = None
) -> Tensor:
    """Where `values` would go in the sorted vector `x`: before equal elements, or to their `"right"`.

    If `x` is not sorted, `sorter` gives the positions that sort it.
    """
    require_tensors("searchsorted", x, *([] if sorter is None else [sorter]))
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    if x.ndim != 1:
        raise ValueError(f"searchsorted: the sorted tensor must be a vector, not of shape {x.shape}")
    if sorter is not None and sorter.shape != x.shape:
        raise ValueError(f"searchsorted: sorter {sorter.shape} must have the shape {x.shape}")
    operands = as_operands("searchsorted", x if sorter is None else take(x, sorter), values)
    return _searchsorted(*operands, right=side == "right")


@Composite
def _isin(x: Tensor, candidates: Tensor, *, invert: bool) -> Tensor:
    candidates = candidates.reshape(-1)
    if candidates.size <= _COMPARED_DIRECTLY:
        found = (x[..., None] == candidates).any(-1)
    else:
        ordered = sort(candidates)
        found = gather(ordered, _searchsorted(ordered, x, right=False)) == x
    return ~found if invert else found


@streamlined
def isin(x: Tensor | float, candidates: Tensor | float, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x` equals one of `candidates`, or with `invert`, none."""
    return _isin(*as_operands("isin", x, candidates), invert=invert)


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@Composite
def _distinct(x: Tensor, *, wanted: tuple[str, ...]) -> list[Tensor]:
    """The number of values, and then "index" and what is `wanted`, each with as many elements as `x`."""
    order = argsort(flat := x.reshape(-1))
    ordered = gather(flat, order)
    is_new = pad(ordered[1:] != ordered[:-1], [(1, 0)], constant_values=True)
    starts, count = places_and_count.apply([is_new], {})
    found = {"index": gather(order, starts)}
    if "inverse" in wanted:
        ranks = cumulative_sum(is_new) - 1
        found["inverse"] = scatter(zeros_like(order), ranks, [order], 0, accumulate=False).reshape(x.shape)
    if "counts" in wanted:
        found["counts"] = diff(pad(starts, [(0, 1)], constant_values=x.size))
    return [count, *(found[name] for name in ("index", *wanted))]


def _unique(op: str, x: Tensor, *wanted: str) -> list[Tensor]:
    """The values, then those of "index", "inverse" and "counts" that are `wanted`."""
    require_tensors(op, x)
    if is_searched_on_device(x):
        count, *found = _distinct.apply([x.detach()], {"wanted": wanted})
        size, names = count.item(), ("index", *wanted)
        found = [each if name == "inverse" else duplicate(each[:size]) for name, each in zip(names, found)]
        return [take(x, found[0]), *found[1:]]
    data = x.numpy().ravel()
    options: dict[str, Any] = {f"return_{name}": True for name in ("index", *wanted)}
    _, first, *rest = np.unique(data.astype(x.dtype.wide.numpy, copy=False), equal_nan=False, **options)
    if "inverse" in wanted:
        rest[0] = rest[0].reshape(x.shape)
    send = partial(asarray, dtype=dtypes.int64, device=x.device)
    values = take(x, send(first)) if x.requires_grad else send(data[first], dtype=x.dtype)
    return [values, *map(send, [first] * ("index" in wanted) + rest)]


def unique_all(x: Tensor, /) -> UniqueAll:
    """`unique_values`, where each is first in the flattened `x`, which each element is, and their counts."""
    return UniqueAll(*_unique("unique_all", x, "index", "inverse", "counts"))


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    return UniqueCounts(*_unique("unique_counts", x, "counts"))


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """`unique_values`, and for each element of `x` its position among them."""
    return UniqueInverse(*_unique("unique_inverse", x, "inverse"))


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct elements, sorted. Each NaN is distinct, and a gradient goes to the first occurrence.

    It reads data, so does not compile.
    """
    return _unique("unique_values", x)[0]
