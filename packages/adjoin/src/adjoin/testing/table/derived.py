"""Ops that are a few lines of others. Those have been through every dtype and size, so these get few."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.core.dtypes import DType
from adjoin.testing.accuracy import Accuracy, Array
from adjoin.testing.samples import Row, Sample, corner, distinct, edges, given, indices, numbers, sample

Function = Callable[..., Any]

_LARGEST = aj.finfo(aj.float32).max


def _row(
    function: Function,
    reference: Function,
    empty: Sample,
    *samples: Sample,
    accuracy: Accuracy = "exact",
    order: int = 1,
    dtypes: Sequence[DType] = (aj.float32,),
) -> Row:
    return Row(function, reference, samples, [empty], dtypes, accuracy, order)


def _reading(function: Function, reference: Function, *samples: Sample) -> Row:
    """An op whose result has a shape that depends on data."""
    empty, *rest = (each.but(compiles=False) for each in (sample(_NOTHING), *samples))
    return _row(function, reference, empty, *rest, order=0)


def _unique(*fields: int) -> Function:
    def unique(x: Array) -> list[Array]:
        found = np.unique(x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False)
        return [found[0], *[found[i].reshape(x.shape) if i == 2 else found[i] for i in fields]]

    return unique


def _topk(x: Array, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    places = np.take(np.argsort(-x if largest else x, axis, kind="stable"), range(k), axis)
    return np.take_along_axis(x, places, axis), places


def _scatter_add(x: Array, places: Array, values: Array | int, axis: int = -1) -> Array:
    result = x.copy()
    index: list[Any] = list(np.indices(places.shape))
    index[axis] = places
    np.add.at(result, tuple(index), values)
    return result


def _one_hot(places: Array, classes: int, dtype: DType = aj.int64) -> Array:
    return np.eye(classes, dtype=np.int64)[places]


def _nextafter(x: Array, y: Array) -> Any:
    return np.nextafter(x.astype(np.float32), y.astype(np.float32)).astype(np.float64)


def _nan_to_num(x: Array, nan: float = 0, posinf: float = _LARGEST, neginf: float = -_LARGEST) -> Array:
    return np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


def _cumulative_prod(x: Array, axis: int = 0, include_initial: bool = False) -> Array:
    products = np.cumprod(x, axis)
    return np.insert(products, 0, 1, axis) if include_initial else products


_MATRIX, _BLOCK, _NOTHING = numbers(3, 4), numbers(3, 4, 5), numbers(0, 3)
_REPEATED = given([[2, 0, math.nan], [-1, 2, math.nan], [0, 2, math.inf]])
_SORTED = given([-math.inf, 0, 2, 2, 3, math.nan])

ROWS = [
    _row(aj.empty, np.zeros, sample(0), sample((3, 4)), order=0),
    _row(aj.empty_like, np.zeros_like, sample(_NOTHING), sample(_MATRIX), order=0),
    _row(aj.positive, np.positive, sample(_NOTHING), sample(_MATRIX)),
    _row(aj.real, np.real, sample(_NOTHING), sample(_MATRIX)),
    _row(aj.conj, np.conj, sample(_NOTHING), sample(_MATRIX)),
    _row(aj.imag, np.imag, sample(_NOTHING), sample(_MATRIX), order=0),
    _row(aj.signbit, np.signbit, sample(_NOTHING), sample(edges(-1)), order=0),
    _row(aj.nextafter, _nextafter, sample(_NOTHING, _NOTHING), sample(edges(-1), edges(-1, 1)), order=0),
    _row(
        aj.nan_to_num,
        _nan_to_num,
        sample(_NOTHING),
        sample(_MATRIX),
        corner(edges(-1)),
        corner(edges(-1), nan=1.0, posinf=2.0, neginf=0.0),
    ),
    _row(
        aj.repeat,
        np.repeat,
        sample(_MATRIX, 0, axis=0),
        sample(_MATRIX, 2, axis=0),
        sample(numbers(3), (2, 0, 1)),
        sample(numbers(3), given([2, 0, 1], aj.int64)).but(compiles=False),
    ),
    _row(aj.tile, np.tile, sample(_NOTHING, (2, 2)), sample(_MATRIX, (2, 1, 3))),
    _row(aj.roll, np.roll, sample(_NOTHING, 1, axis=0), sample(_MATRIX, (1, -5), axis=(0, 1))),
    _row(aj.meshgrid, np.meshgrid, sample(numbers(0), numbers(2)), sample(numbers(3), numbers(4))),
    _row(
        aj.diff,
        np.diff,
        sample(_NOTHING, axis=0),
        sample(_MATRIX, n=2, prepend=numbers(3, 1)),
        accuracy="overall",
    ),
    _row(
        aj.cumulative_prod,
        _cumulative_prod,
        sample(_NOTHING, axis=0, include_initial=True),
        sample(given([[2, 3, 0, 4, 0.5], [1, -2, 3, 0.25, 5]]), axis=1),
        sample(numbers(37, 3, low=0.5, high=1.5), axis=0),
        accuracy="overall",
        order=2,
    ),
    _row(aj.count_nonzero, np.count_nonzero, sample(_NOTHING, 0), sample(_REPEATED, 1), order=0),
    _reading(aj.nonzero, np.nonzero, sample(_REPEATED)),
    _reading(aj.unique_all, _unique(1, 2, 3), sample(_REPEATED)),
    _reading(aj.unique_counts, _unique(3), sample(_REPEATED)),
    _reading(aj.unique_inverse, _unique(2), sample(_REPEATED)),
    _reading(aj.unique_values, _unique(), sample(_REPEATED)),
    _row(
        aj.searchsorted,
        np.searchsorted,
        sample(numbers(0), _MATRIX),
        sample(_SORTED, _REPEATED),
        corner(_SORTED, _REPEATED, side="right"),
        order=0,
    ),
    _row(
        aj.isin,
        np.isin,
        sample(_MATRIX, _NOTHING),
        sample(_REPEATED, _SORTED, invert=True),
        corner(indices(40, high=500, dtype=aj.int32), indices(257, high=400, dtype=aj.int32)),
        order=0,
    ),
    _row(
        aj.topk,
        _topk,
        sample(_MATRIX, 0),
        sample(distinct(3, 7), 2),
        corner(_REPEATED, 1, axis=0, largest=False),
    ),
    _row(aj.one_hot, _one_hot, sample(indices(0, high=3), 3), sample(indices(3, 4, high=5), 5), order=0),
    _row(
        aj.scatter_add,
        _scatter_add,
        sample(_MATRIX, indices(3, 0, high=4), numbers(3, 0)),
        sample(_MATRIX, indices(6, 4, low=-3, high=3), numbers(6, 1), axis=0),
        corner(numbers(4), indices(9, high=4), 1).on(aj.int64),
        accuracy="overall",
    ),
    _row(
        aj.einsum,
        np.einsum,
        sample("ij,jk", numbers(3, 0), numbers(0, 2)),
        sample("bij,bkj->kbi", _BLOCK, numbers(3, 2, 5)),
        corner("...ii,...j,jk", numbers(2, 3, 3), numbers(1, 4), numbers(4, 2)),
        accuracy="overall",
    ),
    _row(
        aj.tensordot,
        np.tensordot,
        sample(_NOTHING, _MATRIX, axes=1),
        sample(_BLOCK, numbers(5, 2, 3), axes=([0, -1], [2, 0])),
        accuracy="overall",
    ),
    _row(
        aj.vecdot,
        np.vecdot,
        sample(_NOTHING, numbers(3)),
        sample(_BLOCK, numbers(4, 1), axis=-2),
        accuracy="overall",
    ),
    _row(
        aj.linalg.vector_norm,
        np.linalg.vector_norm,
        sample(_NOTHING, axis=0),
        sample(_MATRIX, axis=1),
        sample(_MATRIX, ord=-1.5, keepdims=True),
        *[corner(_REPEATED, axis=0, ord=order) for order in (1, -math.inf)],
        accuracy="overall",
    ),
]
