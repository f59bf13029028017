"""Indexing, assignment and the other ops that take positions."""

from typing import Any

import numpy as np

import adjoin as aj
from adjoin.ops.gather import embedding
from adjoin.testing.accuracy import Array
from adjoin.testing.samples import (
    EACH_SIZE,
    Data,
    Row,
    Sample,
    corner,
    flags,
    given,
    indices,
    numbers,
    sample,
)


def getitem(x: Any, key: Any) -> Any:
    return x[key]


def setitem(x: Any, key: Any, value: Any) -> Any:
    x = x.copy()
    x[key] = value
    return x


def _dynamic_slice(x: Array, start: Any, size: int, axis: int = 0) -> Array:
    return np.take(x, int(start) + np.arange(size), axis)


def _embedding(positions: Array, weight: Array, padding_idx: int | None = None) -> Any:
    return weight[positions]


_BLOCK, _NOTHING, _AT = numbers(4, 5, 6), numbers(4, 0, 6), np.s_
_PICKS = indices(2, 3, low=-4, high=4)

_BASIC_KEYS: list[Any] = [
    _AT[1],
    _AT[-1, 2, 3],
    _AT[1:, None, ::2],
    _AT[..., ::-1],
    _AT[3:0:-2, -9:9, 4],
    _AT[...],
    _AT[None, ..., 5:],
]
_ADVANCED_KEYS: list[Any] = [
    (_PICKS, _PICKS),
    (_AT[:], _PICKS, indices(3, high=6, dtype=aj.uint8)),
    (_PICKS, _AT[::-2], _PICKS),
    (1, _AT[:], [0, 5, 5]),
    (..., indices(high=6, dtype=aj.int32)),
    (None, [2, -1], None, 1),
    (_AT[:], [1, 3], ..., [0, 2]),
]
_MASKS: list[Any] = [flags(4, 5, 6), (_AT[1:], flags(5)), (..., flags(5, 6))]


def _assigned(key: Any) -> Sample:
    """A sample that assigns as many values as `key` selects."""
    plain = key if isinstance(key, tuple) else (key,)
    rng = np.random.default_rng(0)
    selected = np.empty((4, 5, 6))[tuple(k.make(rng, aj.int64) if isinstance(k, Data) else k for k in plain)]
    return sample(_BLOCK, key, numbers(*selected.shape))


ROWS = [
    Row(
        getitem,
        getitem,
        [
            sample(_BLOCK, (_AT[1:], _PICKS)),
            *[sample(_BLOCK, key) for key in _BASIC_KEYS + _ADVANCED_KEYS],
            *[sample(_BLOCK, key).but(compiles=False) for key in _MASKS],
            sample(numbers(3, 4099), _AT[:, 1::3]).but(strided=True),
            sample(numbers(4099), indices(5000, high=4099)),
        ],
        [
            sample(_BLOCK, _AT[2:2]),
            sample(_NOTHING, _PICKS),
            sample(_BLOCK, []),
            sample(_BLOCK, flags(4, chance=0)),
            sample(_NOTHING, (_AT[:], indices(0, high=1))),
        ],
        EACH_SIZE,
        "exact",
        order=2,
    ),
    Row(
        setitem,
        setitem,
        [
            _assigned((_AT[1:], _PICKS)),
            *map(_assigned, _BASIC_KEYS + _ADVANCED_KEYS),
            sample(_BLOCK, _AT[:, 1:3], numbers(1, 1, 2, 1)).but(strided=True),
            sample(_BLOCK, _AT[::2, 1], 7).on(aj.uint8, aj.float32),
            sample(_BLOCK, _AT[0, 0, :2], [1.5, 2.5]),
            sample(_BLOCK, flags(4, 5, 6), -1.0),
            sample(_BLOCK, flags(4, 5), numbers(6)),
            sample(_BLOCK, given([1, 0, 1, 1], aj.bool), numbers(3, 5, 1)).but(compiles=False),
            sample(numbers(3, 4099), _AT[:, 1:], numbers(4098)),
            sample(numbers(70, 33), indices(500, high=70), numbers(500, 33)),
        ],
        [
            sample(_BLOCK, _AT[2:2], numbers(6)),
            sample(_NOTHING, _PICKS, numbers(6)),
            sample(_BLOCK, [], numbers(0, 5, 6)),
        ],
        EACH_SIZE,
        "exact",
        order=2,
    ),
    Row(
        aj.take,
        np.take,
        [sample(_BLOCK, _PICKS, axis=1), sample(_BLOCK, indices(7, low=-120, high=120, dtype=aj.int8))],
        [sample(_BLOCK, indices(0, high=1), axis=-1), sample(_NOTHING, _PICKS, axis=0)],
        EACH_SIZE,
        "exact",
    ),
    Row(
        aj.take_along_axis,
        np.take_along_axis,
        [
            sample(_BLOCK, indices(4, 7, 6, low=-5, high=5), axis=1),
            sample(numbers(1, 4099), indices(3, 2, high=4099), axis=-1),
            sample(_BLOCK, indices(1, 7, 1, low=-5, high=5), axis=1),
        ],
        [
            sample(_NOTHING, indices(4, 0, 2, high=6), axis=2),
            sample(_BLOCK, indices(0, 5, 6, high=1), axis=0),
        ],
        EACH_SIZE,
        "exact",
    ),
    Row(
        aj.dynamic_slice,
        _dynamic_slice,
        [sample(_BLOCK, indices(high=3, dtype=aj.uint64), 3, axis=1), sample(_BLOCK, 2, 2)],
        [sample(_BLOCK, 1, 0)],
        EACH_SIZE,
        "exact",
    ),
    Row(
        embedding,
        _embedding,
        [
            sample(indices(3, 4, high=5), numbers(5, 6)),
            sample(indices(16, 70, high=65, dtype=aj.int32), numbers(65, 96)).on(aj.float32, aj.bfloat16),
            sample(indices(2, high=3), numbers(3, 4099)),
            corner(indices(9, high=3), numbers(3, 2), padding_idx=1),
        ],
        [sample(indices(0, 2, high=5), numbers(5, 6)), sample(indices(2, high=5), numbers(5, 0))],
        accuracy="exact",
        order=2,
    ),
]
