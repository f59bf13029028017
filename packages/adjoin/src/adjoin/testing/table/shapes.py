"""Ops that make tensors, or rearrange them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.core.dtypes import ALL, DType
from adjoin.testing.accuracy import Accuracy, Array
from adjoin.testing.samples import EACH_SIZE, Row, Sample, corner, numbers, sample

Function = Callable[..., Any]


def _maker(
    function: Function, reference: Function, empty: Sample, *samples: Sample, accuracy: Accuracy = "exact"
) -> Row:
    def made(*args: Any, dtype: DType | None = None, **kwargs: Any) -> Any:
        result = reference(*args, **kwargs)
        return result if dtype is None or dtype.is_float else result.astype(dtype.numpy)

    return Row(function, made, samples, [empty], [aj.float32], accuracy, order=0)


def _mover(function: Function, reference: Function, empty: Sample, *samples: Sample, order: int = 1) -> Row:
    return Row(function, reference, samples, [empty], EACH_SIZE, "exact", order)


def _flatten(x: Array, start_axis: int = 0, end_axis: int = -1) -> Array:
    shape = x.shape or (1,)
    start, stop = start_axis % len(shape), end_axis % len(shape) + 1
    return x.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


def _unstack(x: Array, axis: int = 0) -> list[Array]:
    return list(np.moveaxis(x, axis, 0))


_BLOCK, _NOTHING = numbers(3, 4, 5), numbers(3, 0, 5)

ROWS = [
    _maker(aj.asarray, np.asarray, sample([[], []]), sample(_BLOCK), sample([[1, 2]]), sample([1, 2.5])),
    _maker(aj.zeros, np.zeros, sample((0, 3)), sample((3, 4099)), sample((), dtype=aj.bool)),
    _maker(aj.ones, np.ones, sample(0), *[sample((5, 7), dtype=dtype) for dtype in ALL]),
    _maker(
        aj.full,
        np.full,
        sample(0, 1),
        sample(3, 0.1),
        sample(3, -(2**63)),
        sample((), True),
        sample(3, 2**64 - 1, dtype=aj.uint64),
        corner(3, math.nan, dtype=aj.bfloat16),
        sample(3, 0.1, dtype=aj.float64),
        corner(3, -math.inf, dtype=aj.float16),
    ),
    _maker(aj.zeros_like, np.zeros_like, sample(_NOTHING), sample(_BLOCK), sample(_BLOCK, dtype=aj.int8)),
    _maker(aj.ones_like, np.ones_like, sample(_NOTHING), sample(_BLOCK), sample(_BLOCK).on(aj.bool)),
    _maker(
        aj.full_like, np.full_like, sample(_NOTHING, 2), sample(_BLOCK, 2), sample(_BLOCK, 7).on(aj.uint8)
    ),
    _maker(
        aj.arange,
        np.arange,
        sample(5, 2),
        sample(4099),
        sample(10, -7, -3, dtype=aj.int8),
        sample(0.5, 9.0, 0.25),
        sample(2**60, 2**60 + 3),
        sample(3000, dtype=aj.bfloat16),
    ),
    _maker(
        aj.linspace,
        np.linspace,
        sample(0, 1, 0),
        sample(-1, 2.3, 4099),
        sample(0, 1, 5, endpoint=False),
        sample(2, 3, 1),
        sample(0.1, 0.7, 9, dtype=aj.float64),
        accuracy="overall",
    ),
    _maker(aj.eye, np.eye, sample(0), sample(67), sample(3, 5, k=1, dtype=aj.int32)),
    _mover(aj.tril, np.tril, sample(_NOTHING), sample(_BLOCK), sample(numbers(67, 35), k=-2)),
    _mover(aj.triu, np.triu, sample(_NOTHING), sample(_BLOCK), sample(numbers(5, 3), k=1)),
    _mover(
        aj.reshape,
        np.reshape,
        sample(_NOTHING, (0, 7)),
        sample(_BLOCK, (6, -1)),
        sample(numbers(1, 1), ()),
        sample(numbers(131, 67), -1).but(strided=True),
        sample(_BLOCK, (3, 2, 1, 2, 5)).but(strided=True),
    ),
    _mover(aj.flatten, _flatten, sample(_NOTHING, 1), sample(_BLOCK, 1), sample(numbers())),
    _mover(aj.expand_dims, np.expand_dims, sample(_NOTHING, 1), sample(_BLOCK, -1), sample(numbers(), 0)),
    _mover(aj.squeeze, np.squeeze, sample(numbers(0, 1), 1), sample(numbers(1, 3, 1, 2), (0, -2))),
    _mover(
        aj.permute_dims,
        np.transpose,
        sample(_NOTHING, (1, 0, 2)),
        sample(_BLOCK, (2, 0, -2)),
        sample(numbers(2, 3, 2, 3, 2, 3, 2), (6, 4, 2, 0, 5, 3, 1)),
    ),
    _mover(aj.swapaxes, np.swapaxes, sample(_NOTHING, 0, 1), sample(_BLOCK, 0, -1)),
    _mover(aj.matrix_transpose, np.matrix_transpose, sample(_NOTHING), sample(_BLOCK)),
    _mover(
        aj.moveaxis,
        np.moveaxis,
        sample(_NOTHING, 1, 0),
        sample(_BLOCK, 0, -1),
        sample(_BLOCK, (0, 1), (2, 0)),
    ),
    _mover(
        aj.broadcast_to,
        np.broadcast_to,
        sample(numbers(3, 1), (3, 0)),
        sample(numbers(3, 1, 5), (2, 3, 4, 5)),
        sample(numbers(), (3, 4099)),
    ),
    _mover(
        aj.broadcast_arrays,
        np.broadcast_arrays,
        sample(_NOTHING, numbers(5)),
        sample(numbers(3, 1, 5), numbers(4, 1)),
    ),
    _mover(aj.flip, np.flip, sample(_NOTHING), sample(_BLOCK, axis=(0, -1)), sample(numbers(3, 4099))),
    _mover(
        aj.split, np.split, sample(_NOTHING, 3), sample(_BLOCK, 2, axis=1), sample(_BLOCK, [1, 1, 9], axis=-1)
    ),
    _mover(aj.unstack, _unstack, sample(_NOTHING), sample(_BLOCK, axis=1), sample(numbers(2))),
    _mover(
        aj.concat,
        np.concatenate,
        sample([_NOTHING, _BLOCK, _NOTHING], axis=1),
        sample([_BLOCK, numbers(3, 1, 5), _BLOCK], axis=-2),
        sample([numbers(4099), numbers(3), numbers(64)]),
        sample([_BLOCK, numbers()], axis=None),
        sample([numbers(2, 3)] * 40, axis=1),
        sample([numbers(3, dtype=aj.int8), numbers(2)]),
        order=2,
    ),
    _mover(
        aj.stack, np.stack, sample([_NOTHING] * 2), sample([_BLOCK] * 3, axis=-1), sample([numbers()] * 2)
    ),
    _mover(
        aj.pad,
        np.pad,
        sample(_NOTHING, 1, constant_values=3),
        sample(_BLOCK, [(1, 0), (0, 0), (2, 3)]),
        sample(numbers(3, 4099), 2, constant_values=-1.5),
    ),
]
