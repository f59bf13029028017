"""Reductions, running sums and sorting."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.core.dtypes import DType
from adjoin.testing.accuracy import Array
from adjoin.testing.samples import (
    EACH_KIND,
    FLOATS,
    Data,
    Row,
    Sample,
    corner,
    edges,
    flags,
    given,
    numbers,
    positive,
    sample,
)

Function = Callable[..., Any]

_SPECIAL = given([[-2, np.nan, 3, np.nan], [-np.inf] * 4, [np.inf, 0, 1, np.inf], [1e4, -1e4, 1e4, -np.inf]])
_SOME = aj.int32, *FLOATS


def _along(data: Callable[..., Data]) -> list[Sample]:
    """Rows, columns and whole tensors; short enough to be written out, and long enough to be split."""
    return [
        sample(data(3, 4099), axis=-1),
        sample(data(67, 35), axis=0, keepdims=True),
        sample(data(5, 3, 7), axis=1),
        sample(data(1_000_003)),
    ]


def _summing(reference: Function) -> Function:
    def summed(x: Array, *, dtype: DType | None = None, **kwargs: Any) -> Any:
        return reference(x, dtype=dtype and (np.float64 if dtype.is_float else dtype.numpy), **kwargs)

    return summed


def _statistic(reference: Function) -> Function:
    def quiet(x: Array, **kwargs: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # about no data, for which NaN is right
            return reference(x.astype(np.float64), **kwargs)

    return quiet


def logsumexp(x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    peak = np.max(x, axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    result = peak + np.log(np.exp(x - peak).sum(axis, keepdims=True))
    return result if keepdims else np.squeeze(result, axis)


def _cumulative_sum(x: Array, axis: int = 0, include_initial: bool = False, dtype: Any = None) -> Array:
    sums = np.cumsum(x, axis, dtype)
    return np.insert(sums, 0, 0, axis) if include_initial else sums


def _argsort(x: Array, axis: int = -1, descending: bool = False) -> Any:
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def _sort(x: Array, axis: int = -1, descending: bool = False) -> Array:
    return np.take_along_axis(x, _argsort(x, axis, descending), axis)


def _extreme(function: Function, reference: Function, dtypes: Sequence[DType], order: int) -> Row:
    *short, long = _along(numbers)
    samples = [*short, long.but(smooth=not order), corner(_SPECIAL, axis=1), corner(edges(-1)).on(aj.int64)]
    return Row(function, reference, samples, [sample(numbers(0, 3), axis=1)], dtypes, "exact", order)


def _truth(function: Function, reference: Function, chance: float) -> Row:
    samples = [sample(flags(9, 4099, chance=chance), axis=1), sample(flags(3, 5), axis=0, keepdims=True)]
    samples += [corner(_SPECIAL, axis=1).on(aj.float16), sample(flags())]
    return Row(function, reference, samples, _NOTHING, [aj.bool], "exact", order=0)


_NOTHING = [sample(numbers(0, 3), axis=0), sample(numbers(0, 3), axis=1)]
_SEVERAL_AXES = sample(positive(6, 5, 7, 11), axis=(0, -1, 2))
_LONG_COLUMNS = sample(positive(40_009, 24), axis=0)

ROWS = [
    Row(
        aj.sum,
        _summing(np.sum),
        [
            *_along(positive),
            _SEVERAL_AXES,
            _LONG_COLUMNS.on(aj.float32, aj.bfloat16, aj.int32),
            sample(positive(70_001, 3), axis=1),
            sample(positive(2, 3), axis=()),
            sample(positive()),
            sample(positive(99), dtype=aj.float32).on(aj.float16),
            sample(positive(99), dtype=aj.int8).on(aj.int32),
            corner(_SPECIAL, axis=1),
        ],
        _NOTHING,
        EACH_KIND,
        order=2,
    ),
    Row(
        aj.prod,
        _summing(np.prod),
        [
            sample(numbers(3, 13, low=0.5, high=1.5), axis=1),
            sample(given([[2, 3, 4], [2, 0, 4], [0, 3, 0]]), axis=1, keepdims=True),
            sample(numbers(400_001, low=-0.1, high=0.1)).on(aj.int32),
        ],
        _NOTHING,
        EACH_KIND,
        order=2,
    ),
    Row(aj.mean, _statistic(np.mean), [*_along(positive), _SEVERAL_AXES], _NOTHING[1:], (aj.bool, *_SOME)),
    Row(
        aj.var,
        _statistic(np.var),
        [
            sample(numbers(3, 13), axis=1, correction=1),
            *_along(numbers),
            _SEVERAL_AXES,
            sample(numbers(64, 16, 32, 32), axis=(0, 2, 3)),
            corner(numbers(3, 1), axis=1, correction=1),
        ],
        [each.but(smooth=False) for each in _NOTHING],
        _SOME,
        order=2,
    ),
    Row(aj.std, _statistic(np.std), _along(numbers)[:3], _NOTHING[1:], _SOME),
    Row(
        aj.logsumexp,
        _statistic(logsumexp),
        [sample(numbers(3, 13), axis=1), *_along(numbers), corner(_SPECIAL, axis=1)],
        [each.but(smooth=False) for each in _NOTHING],
        _SOME,
        order=2,
    ),
    _extreme(aj.max, np.max, EACH_KIND, order=1),
    _extreme(aj.min, np.min, EACH_KIND, order=1),
    _extreme(aj.argmax, np.argmax, EACH_KIND, order=0),
    _extreme(aj.argmin, np.argmin, _SOME, order=0),
    _truth(aj.any, np.any, 1 / 4099),
    _truth(aj.all, np.all, 1 - 1 / 4099),
    Row(
        aj.cumulative_sum,
        _summing(_cumulative_sum),
        [
            sample(positive(3, 7), axis=1),
            sample(positive(4099)),
            sample(positive(5, 2), axis=0, include_initial=True),
        ],
        [sample(numbers(0), include_initial=True), sample(numbers(0, 3), axis=1)],
        EACH_KIND,
    ),
    Row(
        aj.sort,
        _sort,
        [
            sample(numbers(3, 4)),
            sample(numbers(7, 2), axis=0, descending=True),
            corner(_SPECIAL),
            sample(numbers(1)),
        ],
        [sample(numbers(3, 0)), sample(numbers(0, 3))],
        EACH_KIND,
        "exact",
    ),
    Row(
        aj.argsort,
        _argsort,
        [
            sample(numbers(3, 4)),
            corner(numbers(2, 1031), descending=True).on(aj.int32),
            corner(edges(-1)),
            corner(_SPECIAL, descending=True),
        ],
        [sample(numbers(3, 0))],
        [aj.int32, aj.float32],
        "exact",
        order=0,
    ),
]
