"""Losses."""

from collections.abc import Callable
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.ops import losses, pointwise_losses
from adjoin.testing.accuracy import Array
from adjoin.testing.samples import TRAINING, Row, Sample, corner, given, indices, numbers, positive, sample
from adjoin.testing.table.neural import log_softmax


def _reduced(each: Array, count: float, reduction: str) -> Any:
    return {"none": each, "sum": each.sum(), "mean": each.sum() / count}[reduction]


def _cost(weight: Any, logarithm: Any) -> Any:
    return np.where((weight == 0) & (logarithm == -np.inf), 0, -weight * logarithm)


def _nll_loss(
    logs: Array,
    labels: Array,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int = -1,
    label_smoothing: float = 0,
) -> Any:
    logs = np.moveaxis(logs, axis, -1)
    weight = np.ones(logs.shape[-1]) if weight is None else weight
    if labels.dtype.kind == "f":
        each = _cost(np.moveaxis(labels, axis, -1) * weight, logs).sum(-1)
        return _reduced(each, each.size, reduction)
    counted = labels.astype(np.int64) != ignore_index
    chosen = np.where(counted, labels, 0)
    each = -np.take_along_axis(logs * weight, chosen[..., None], -1)[..., 0]
    if label_smoothing:
        each = (1 - label_smoothing) * each - label_smoothing * (logs * weight).mean(-1)
    return _reduced(np.where(counted, each, 0), (weight[chosen] * counted).sum() or 1, reduction)


def _cross_entropy(logits: Array, *rest: Any, **options: Any) -> Any:
    return _nll_loss(log_softmax(logits, options.get("axis", -1)), *rest, **options)


def _mse_loss(x: Array, target: Array, reduction: str = "mean") -> Any:
    return _reduced((x - target) ** 2, x.size, reduction)


def _huber(x: Array, target: Array, delta: float) -> Any:
    near = np.minimum(abs(x - target), delta)
    return near * (abs(x - target) - near / 2)


def _logistic(logits: Array, target: Array, weight: Any = 1, pos_weight: Any = 1) -> Any:
    positive, negative = -np.logaddexp(0, -logits), -np.logaddexp(0, logits)
    return weight * (_cost(pos_weight * target, positive) + _cost(1 - target, negative))


def _binary(p: Array, target: Array) -> Any:
    return _cost(target, np.maximum(np.log(p), -100)) + _cost(1 - target, np.maximum(np.log(1 - p), -100))


def _kl(x: Array, target: Array) -> Any:
    return _cost(target, x) - _cost(target, np.log(target))


def _pointwise(function: Callable[..., Any], each: Callable[..., Any], *samples: Sample) -> Row:
    """The row of a loss that shares its reductions and dtypes with `mse_loss`, which tests those."""

    def reference(x: Array, *rest: Any, reduction: str = "mean", **options: Any) -> Any:
        return _reduced(each(x, *rest, **options), x.size, reduction)

    return Row(function, reference, samples, [], [aj.float32])


_PAIR, _SHARES = numbers(3, 7), numbers(3, 7, low=0.1, high=0.9)

ROWS = [
    Row(
        losses.cross_entropy,
        _cross_entropy,
        [
            sample(numbers(5, 11), indices(5, high=4), ignore_index=2),
            sample(numbers(3, 4099), indices(3, high=4099), reduction="none").on(*TRAINING).but(strided=True),
            sample(numbers(1031, 10), indices(1031, high=10, dtype=aj.uint8)).on(*TRAINING),
            sample(numbers(2, 5, 3), indices(2, 3, high=5), reduction="sum", axis=1),
            sample(numbers(5), indices(high=5)),
            sample(numbers(2, 3), given([-100, -100], aj.int32)),
            sample(given([[-np.inf, 0, 1], [-np.inf] * 3]), given([1, -100], aj.int64)),
            sample(
                numbers(5, 4),
                given([0, 3, 2, 3, 1], aj.int64),
                positive(4),
                ignore_index=2,
                label_smoothing=0.2,
            ),
            sample(numbers(2, 5, 3), positive(2, 5, 3), axis=1),
            corner(given([[-np.inf, 0, 1]] * 2), given([[0, 0.5, 0.5], [0.5, 0, 0.5]]), reduction="none"),
        ],
        [sample(numbers(0, 3), indices(0, high=3))],
        order=2,
    ),
    Row(
        losses.nll_loss,
        _nll_loss,
        [
            sample(numbers(5, 4), indices(5, high=4), positive(4), ignore_index=2),
            corner(given([[np.nan, -np.inf, -1]] * 2), given([2, -100], aj.int64), reduction="none"),
        ],
        [sample(numbers(0, 3), indices(0, high=3))],
        [aj.float32],
    ),
    Row(
        pointwise_losses.mse_loss,
        _mse_loss,
        [
            sample(numbers(3, 7), numbers(3, 7)),
            sample(numbers(3, 4099), numbers(3, 4099), reduction="sum"),
            sample(numbers(5), numbers(5), reduction="none"),
        ],
        [sample(numbers(0, 3), numbers(0, 3), reduction="sum")],
        order=2,
    ),
    _pointwise(pointwise_losses.l1_loss, lambda x, target: abs(x - target), sample(_PAIR, _PAIR)),
    _pointwise(pointwise_losses.huber_loss, _huber, sample(_PAIR, _PAIR, delta=1.5)),
    _pointwise(
        pointwise_losses.smooth_l1_loss,
        lambda x, target, beta: _huber(x, target, beta) / beta,
        sample(_PAIR, _PAIR, beta=1.5),
    ),
    _pointwise(
        pointwise_losses.binary_cross_entropy_with_logits,
        _logistic,
        sample(_PAIR, _SHARES, positive(3, 1), pos_weight=positive(7)),
        corner(given([-np.inf, np.inf, -200, 200, np.inf]), given([0, 1, 1, 0, 0]), reduction="none"),
    ),
    _pointwise(
        pointwise_losses.binary_cross_entropy,
        _binary,
        sample(_SHARES, _SHARES),
        corner(given([0, 1, 0, 1, 1.5]), given([0, 1, 1, 0, 1]), reduction="none"),
    ),
    _pointwise(
        pointwise_losses.kl_div,
        _kl,
        sample(_PAIR, _SHARES),
        corner(given([-np.inf, -np.inf, -1]), given([0, 0.5, 0]), reduction="none"),
    ),
]
