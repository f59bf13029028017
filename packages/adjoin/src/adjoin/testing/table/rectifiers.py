"""The relatives of `relu`. They are made of functions that have rows of their own, so one dtype is enough."""

from collections.abc import Callable
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.ops import rectifiers
from adjoin.testing.accuracy import Array
from adjoin.testing.samples import Row, Sample, corner, given, numbers, sample
from adjoin.testing.table.elementwise import sigmoid

_WIDE = numbers(2, 4, 7, low=-8, high=8)
_FAR = given([[[np.nan, -1e4, -100, 0, 100, 1e4, 1e30]] * 4] * 2)


def _row(function: Callable[..., Any], reference: Callable[..., Any], *settings: Any) -> Row:
    samples: list[Sample] = [sample(_WIDE, *settings), corner(_FAR, *settings)]
    return Row(function, reference, samples, [], [aj.float32])


def _leaky_relu(x: Array, slope: Any) -> Any:
    return np.where(x > 0, x, slope * x)


def _elu(x: Array, alpha: float) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Any:
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


def _hardsigmoid(x: Array) -> Any:
    return np.clip(x / 6 + 0.5, 0, 1)


def _glu(x: Array, axis: int) -> Any:
    first, second = np.split(x, 2, axis)
    return first * sigmoid(second)


ROWS = [
    _row(rectifiers.leaky_relu, _leaky_relu, 0.2),
    _row(rectifiers.prelu, lambda x, weight: _leaky_relu(x, weight[:, None]), numbers(4)),
    _row(rectifiers.hardtanh, np.clip, -2.0, 3.0),
    _row(rectifiers.relu6, lambda x: np.clip(x, 0, 6)),
    _row(rectifiers.hardsigmoid, _hardsigmoid),
    _row(rectifiers.hardswish, lambda x: x * _hardsigmoid(x)),
    _row(rectifiers.elu, _elu, 0.5),
    _row(rectifiers.selu, lambda x: 1.05070098735548 * _elu(x, 1.67326324235438)),
    _row(rectifiers.softplus, _softplus, 2.0, 6.0),
    _row(rectifiers.logsigmoid, lambda x: -_softplus(-x, threshold=np.inf)),
    _row(rectifiers.mish, lambda x: x * np.tanh(_softplus(x))),
    _row(rectifiers.glu, _glu, 1),
]
