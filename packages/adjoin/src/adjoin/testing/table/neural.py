"""Softmax, normalization, resizing and pooling."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import adjoin as aj
from adjoin.ops import activations, normalization, pooling, resizing
from adjoin.testing.accuracy import Array
from adjoin.testing.samples import TRAINING, Row, corner, distinct, given, numbers, positive, sample
from adjoin.testing.table.reductions import logsumexp


def log_softmax(x: Array, axis: int = -1) -> Any:
    return np.where(x == -np.inf, x, x - logsumexp(x, axis, keepdims=True))


def softmax(x: Array, axis: int = -1) -> Any:
    lowest = np.finfo(x.dtype).min
    powers = np.exp(x - x.max(axis, keepdims=True, initial=lowest))
    return powers / np.maximum(powers.sum(axis, keepdims=True), 1)  # below 1 only if all are `-inf`


def _last(shape: Any) -> tuple[int, ...]:
    return tuple(range(-np.size(shape), 0))


def _layer_norm(x: Array, shape: Any, weight: Any = 1, bias: Any = 0, eps: float = 1e-5) -> Any:
    centered = x - x.mean(_last(shape), keepdims=True)
    return _rms_norm(centered, shape, weight, eps) + bias


def _rms_norm(x: Array, shape: Any, weight: Any = 1, eps: float = 0) -> Any:
    return x / np.sqrt((x * x).mean(_last(shape), keepdims=True) + eps) * weight


def batch_norm(x: aj.Tensor, mean: Any, var: Any, *affine: Any, **options: Any) -> Any:
    """Gives the running statistics too, where they change."""
    if mean is None or not options.get("training"):
        return normalization.batch_norm(x, mean, var, *affine, **options)
    mean, var = mean.copy(), var.copy()
    return normalization.batch_norm(x, mean, var, *affine, **options), mean, var


def _batch_norm(
    x: Array,
    mean: Any,
    var: Any,
    weight: Any = 1,
    bias: Any = 0,
    training: bool = False,
    momentum: float = 0.1,
) -> Any:
    last = np.moveaxis(x, 1, -1)
    rows = last.reshape(-1, x.shape[1])
    center, spread = (rows.mean(0), rows.var(0)) if training else (mean, var)
    y = np.moveaxis((last - center) / np.sqrt(spread + 1e-5) * weight + bias, -1, 1)
    if mean is None or not training:
        return y
    return y, mean + momentum * (center - mean), var + momentum * (rows.var(0, ddof=1) - var)


def _group_norm(x: Array, groups: int, weight: Any = 1, bias: Any = 0) -> Any:
    rows = x.reshape(len(x), groups, np.prod(x.shape[1:]) // groups)
    last = np.moveaxis(_layer_norm(rows, 1).reshape(x.shape), 1, -1)
    return np.moveaxis(last * weight + bias, -1, 1)


def _interpolate(
    x: Array, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool = False
) -> Any:
    def mixing(old: int, new: int) -> Any:
        """The matrix that gives each new pixel from the old ones."""
        if mode == "nearest":
            return np.eye(old)[np.arange(new) * old // new]
        places = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * old / new - 0.5
        return np.maximum(0, 1 - abs(np.clip(places, 0, old - 1)[:, None] - np.arange(old)))

    rows, columns = map(mixing, x.shape[2:], size or [int(n * scale_factor) for n in x.shape[2:]])
    return rows @ x @ columns.T


def _pool(combine: Callable[..., Any], fill: float) -> Callable[..., Any]:
    def pooled(x: Array, size: Any, stride: Any = None, padding: Any = 0) -> Any:
        down, across = np.broadcast_to(stride or size, 2)
        margins = [(0, 0)] * (x.ndim - 2) + [(p, p) for p in np.broadcast_to(padding, 2)]
        window: Any = np.broadcast_to(size, 2), (-2, -1)
        windows = sliding_window_view(np.pad(x, margins, constant_values=fill), *window)
        return combine(windows[..., ::down, ::across, :, :], axis=(-2, -1))

    return pooled


def _adaptive(combine: Callable[..., Any], rank: int) -> Callable[..., Any]:
    def pooled(x: Array, size: Any) -> Any:
        for axis, cells in zip(range(-rank, 0), np.broadcast_to(size, rank)):
            length = x.shape[axis]
            pixel, cell = np.arange(length), np.arange(cells)[:, None]
            touches = ((pixel + 1) * cells > cell * length) & (pixel * cells < (cell + 1) * length)
            x = np.stack([combine(x.compress(inside, axis), axis) for inside in touches], axis)
        return x

    return pooled


def _pool1d(combine: Callable[..., Any], fill: float) -> Callable[..., Any]:
    def pooled(x: Array, size: int, stride: int, padding: int) -> Any:
        return _pool(combine, fill)(x[..., None], (size, 1), (stride, 1), (padding, 0))[..., 0]

    return pooled


def _variant(function: Callable[..., Any], reference: Callable[..., Any], *arguments: Any) -> Row:
    """The row of a pool that is a thin layer over another, whose row tests the dtypes and sizes."""
    return Row(function, reference, [sample(*arguments)], [], [aj.float32])


_LOGITS = [
    sample(numbers(3, 13)),
    sample(numbers(3, 4099)).on(*TRAINING).but(strided=True),
    sample(numbers(2, 35, 33), axis=1),
    sample(numbers(2, 70_001)),
    corner(given([[-np.inf, 0, 1], [-np.inf] * 3, [90, 90, -90], [np.nan, 0, 1]])),
]
_NO_LOGITS = [sample(numbers(0, 3)), sample(numbers(3, 0))]
_IMAGES, _NO_IMAGES, _CHANNEL = numbers(2, 3, 7, 6), numbers(0, 3, 4, 4), numbers(3)
_SIGNALS = distinct(2, 3, 7)
_WINDOWS = [
    sample(distinct(2, 3, 7, 6), 3, 2, 1),
    sample(numbers(2, 16, 12, 12), 2),
    sample(_IMAGES, (2, 3), (3, 1), (1, 0)),
    sample(numbers(3, 9, 9), 5, 3),
]

ROWS = [
    Row(activations.softmax, softmax, _LOGITS, _NO_LOGITS, order=2),
    Row(activations.log_softmax, log_softmax, _LOGITS, _NO_LOGITS, order=2),
    Row(
        normalization.layer_norm,
        _layer_norm,
        [
            sample(numbers(2, 3, 11), 11, numbers(11), numbers(11)),
            sample(numbers(3, 4099), [4099]).but(strided=True),
            sample(numbers(1030, 128), 128, numbers(128), numbers(128)).on(*TRAINING),
            sample(numbers(2, 3, 4), (3, 4), numbers(3, 4), eps=0.5),
        ],
        [sample(numbers(0, 5), 5, numbers(5), numbers(5))],
        order=2,
    ),
    Row(
        normalization.rms_norm,
        _rms_norm,
        [sample(numbers(2, 3, 11), 11, numbers(11), eps=1e-3), sample(numbers(2, 3, 4099), (3, 4099))],
        [sample(numbers(0, 5), 5, numbers(5))],
        order=2,
    ),
    Row(
        batch_norm,
        _batch_norm,
        [
            sample(numbers(4, 3, 2, 3), None, None, _CHANNEL, _CHANNEL, training=True),
            sample(numbers(32, 16, 28, 28), None, None, numbers(16), numbers(16), training=True).on(
                *TRAINING
            ),
            sample(numbers(67, 3), None, None, training=True),
            sample(_IMAGES, _CHANNEL, positive(3), _CHANNEL, _CHANNEL),
            corner(_IMAGES, _CHANNEL, positive(3), training=True, momentum=0.3),
        ],
        [sample(_NO_IMAGES, _CHANNEL, positive(3), _CHANNEL, _CHANNEL)],
        order=2,
    ),
    Row(
        normalization.normalize,
        lambda x, p=2, axis=1: (
            x / np.maximum(np.linalg.vector_norm(x, axis=axis, ord=p, keepdims=True), 1e-12)
        ),
        [sample(numbers(3, 13, 2)), corner(given([[0, 0], [3, -4]]), 1, -1)],
        [sample(numbers(0, 3))],
    ),
    Row(
        normalization.group_norm,
        _group_norm,
        [sample(numbers(2, 6, 3, 2), 2, numbers(6), numbers(6)), sample(numbers(3, 32, 257), 8)],
        [sample(numbers(0, 4, 3), 2)],
    ),
    Row(
        resizing.interpolate,
        _interpolate,
        [
            sample(_IMAGES, (9, 4), mode="bilinear"),
            sample(_IMAGES, (1, 11), mode="bilinear", align_corners=True),
            sample(numbers(2, 16, 5, 5), scale_factor=2).on(*TRAINING),
            sample(_IMAGES, (3, 8)),
        ],
        [sample(_NO_IMAGES, scale_factor=2)],
    ),
    Row(
        pooling.max_pool2d,
        _pool(np.max, -np.inf),
        [*_WINDOWS, corner(given([[[-np.inf, -np.inf, 1, np.nan], [-np.inf, -np.inf, 2, 0]]]), 2)],
        [sample(_NO_IMAGES, 2)],
        accuracy="exact",
        order=2,
    ),
    Row(pooling.avg_pool2d, _pool(np.mean, 0), _WINDOWS, [sample(_NO_IMAGES, 2)], order=2),
    Row(
        pooling.adaptive_avg_pool2d,
        _adaptive(np.mean, 2),
        [sample(_IMAGES, (1, 3)), sample(numbers(2, 35, 7, 7), 1), sample(numbers(2, 5, 2), 3)],
        [sample(_NO_IMAGES, 2)],
    ),
    _variant(pooling.min_pool2d, _pool(np.min, np.inf), distinct(2, 3, 7, 6), 3, 2, 1),
    _variant(pooling.adaptive_max_pool2d, _adaptive(np.max, 2), distinct(2, 3, 7, 6), (3, 4)),
    _variant(pooling.max_pool1d, _pool1d(np.max, -np.inf), _SIGNALS, 3, 2, 1),
    _variant(pooling.min_pool1d, _pool1d(np.min, np.inf), _SIGNALS, 3, 2, 1),
    _variant(pooling.avg_pool1d, _pool1d(np.mean, 0), _SIGNALS, 3, 2, 1),
    _variant(pooling.adaptive_avg_pool1d, _adaptive(np.mean, 1), _SIGNALS, 1),
    _variant(pooling.adaptive_max_pool1d, _adaptive(np.max, 1), _SIGNALS, 1),
]
