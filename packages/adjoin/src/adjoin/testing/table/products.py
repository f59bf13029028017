"""Products, convolution, attention and the recurrent layer: the ops that backends have fast paths for."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import adjoin as aj
from adjoin.ops.attention import scaled_dot_product_attention
from adjoin.ops.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from adjoin.ops.products import linear
from adjoin.ops.recurrent import gru, lstm, rnn
from adjoin.testing.accuracy import Array
from adjoin.testing.samples import FLOATS, HALVES, TRAINING, Row, Sample, flags, numbers, positive, sample
from adjoin.testing.table.elementwise import sigmoid
from adjoin.testing.table.neural import softmax


def _linear(x: Array, weight: Array, bias: Any = 0) -> Any:
    return x @ weight.T + bias


def _conv2d(
    x: Array,
    weight: Array,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if x.ndim == 3:
        return _conv2d(x[None], weight, bias, stride, padding, dilation, groups)[0]
    (down, across), gaps = np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2)
    reach = (np.array(weight.shape[2:]) - 1) * gaps
    if padding == "same":
        margins = [(r // 2, r - r // 2) for r in reach]
    else:
        margins = [(p, p) for p in np.broadcast_to(0 if padding == "valid" else padding, 2)]
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), *margins]), tuple(reach + 1), (2, 3))
    windows = windows[:, :, ::down, ::across, :: gaps[0], :: gaps[1]]
    parts = zip(np.split(windows, groups, axis=1), np.split(weight, groups))
    y = np.concatenate([np.tensordot(part, filters, ((1, 4, 5), (1, 2, 3))) for part, filters in parts], -1)
    return np.moveaxis(y if bias is None else y + bias, -1, 1)


def _conv1d(x: Array, weight: Array, bias: Array, stride: int, padding: int) -> Any:
    return _conv2d(x[..., None], weight[..., None], bias, (stride, 1), (padding, 0))[..., 0]


def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tril(np.ones(scores.shape[-2:])), scores, -np.inf)
    return softmax(scores) @ v


def _lstm(inputs: Array, h: Array, c: Array, weight: Array) -> tuple[Array, Array]:
    hiddens = []
    for step in inputs:
        enter, forget, candidate, leave = np.split(step + h @ weight.T, 4, axis=1)
        c = sigmoid(forget) * c + sigmoid(enter) * np.tanh(candidate)
        h = sigmoid(leave) * np.tanh(c)
        hiddens.append(h)
    return np.stack(hiddens), c


def _gru(inputs: Array, h: Array, weight: Array, bias: Any = 0) -> Any:
    hiddens = []
    for step in inputs:
        x, own = np.split(step, 3, axis=1), np.split(h @ weight.T + bias, 3, axis=1)
        reset, keep = sigmoid(x[0] + own[0]), sigmoid(x[1] + own[1])
        h = keep * h + (1 - keep) * np.tanh(x[2] + reset * own[2])
        hiddens.append(h)
    return np.stack(hiddens)


def _rnn(inputs: Array, h: Array, weight: Array, nonlinearity: str = "tanh") -> Any:
    hiddens = []
    for step in inputs:
        gate = step + h @ weight.T
        h = np.tanh(gate) if nonlinearity == "tanh" else np.maximum(gate, 0)
        hiddens.append(h)
    return np.stack(hiddens)


def _conv_transpose2d(
    x: Array,
    weight: Array,
    bias: Any = 0,
    stride: int = 1,
    padding: int = 0,
    output_padding: int = 0,
    groups: int = 1,
) -> Any:
    """Each input pixel stamps the filters onto the result."""
    (batch, _, height, width), (_, out, tall, wide) = x.shape, weight.shape
    sizes = [(n - 1) * stride + k + output_padding for n, k in ((height, tall), (width, wide))]
    y = np.zeros((batch, groups * out, *sizes))
    pairs = list(zip(np.split(x, groups, axis=1), np.split(weight, groups)))
    for i, j in np.ndindex(height, width):
        stamp = np.concatenate([np.tensordot(part[:, :, i, j], filters, 1) for part, filters in pairs], 1)
        y[:, :, i * stride : i * stride + tall, j * stride : j * stride + wide] += stamp
    return y[:, :, padding : sizes[0] - padding, padding : sizes[1] - padding] + np.reshape(bias, (-1, 1, 1))


def _conv_transpose1d(x: Array, weight: Array, bias: Array, stride: int) -> Any:
    return _conv_transpose2d(x[..., None], weight[..., None], bias, stride)[..., 0]


def _heads(batch: tuple[int, ...], queries: int, keys: int, size: int, *mask: Any, **options: Any) -> Sample:
    q, k, v = (numbers(*batch, length, size, low=-1.5, high=1.5) for length in (queries, keys, keys))
    return sample(q, k, v, *mask, **options)


def _steps(steps: int, batch: int, size: int, gates: int = 4, *rest: Any) -> Sample:
    states, bound = [numbers(batch, size, low=-1, high=1)] * (2 if gates == 4 else 1), size**-0.5
    weight = numbers(gates * size, size, low=-bound, high=bound)
    return sample(numbers(steps, batch, gates * size), *states, weight, *rest)


ROWS = [
    Row(
        aj.matmul,
        np.matmul,
        [
            sample(numbers(2, 3, 5), numbers(2, 5, 4)),
            sample(numbers(131, 259), numbers(259, 197)).on(*FLOATS).but(strided=True),
            sample(numbers(3, 64, 32), numbers(3, 32, 128)).on(*TRAINING),
            sample(numbers(5, 4099), numbers(4099, 3)),
            sample(numbers(8, 16384), numbers(16384, 24)).on(*TRAINING),
            sample(numbers(2, 1, 3, 5), numbers(4, 5, 2)),
            sample(numbers(2, 3, 5), numbers(5, 4)),
            sample(numbers(67, 35), numbers(35)),
            sample(numbers(35), numbers(2, 35, 3)),
            sample(positive(4099), positive(4099)),
            sample(numbers(5, 1), numbers(1, 7)),
            sample(numbers(2, 648, 520), numbers(2, 520, 808)).on(*TRAINING).but(large=True),
        ],
        [
            sample(numbers(3, 0), numbers(0, 4)),
            sample(numbers(0, 3), numbers(3, 4)),
            sample(numbers(0, 2, 3), numbers(0, 3, 4)),
        ],
        (aj.int8, aj.int64, *FLOATS),
        order=2,
    ),
    Row(
        linear,
        _linear,
        [
            sample(numbers(2, 3, 5), numbers(4, 5), numbers(4)),
            sample(numbers(130, 72), numbers(200, 72), numbers(200)).on(*TRAINING),
            sample(numbers(35), numbers(10, 35)),
            sample(numbers(649, 1024), numbers(816, 1024), numbers(816)).on(*TRAINING).but(large=True),
        ],
        [sample(numbers(0, 5), numbers(4, 5), numbers(4)), sample(numbers(3, 0), numbers(4, 0), numbers(4))],
        order=2,
    ),
    Row(
        conv2d,
        _conv2d,
        [
            sample(numbers(2, 3, 6, 5), numbers(4, 3, 3, 2), numbers(4), stride=(2, 1), padding=1),
            sample(numbers(2, 16, 13, 13), numbers(32, 16, 3, 3), padding=1).on(aj.float32, *HALVES),
            sample(numbers(2, 3, 17, 18), numbers(16, 3, 7, 7), stride=2, padding=3).on(aj.bfloat16),
            sample(numbers(3, 1, 12, 12), numbers(8, 1, 3, 3), numbers(8)).on(*TRAINING),
            sample(numbers(2, 24, 8, 8), numbers(40, 24, 1, 1), stride=2).on(*TRAINING),
            sample(numbers(2, 4, 9, 8), numbers(6, 2, 2, 3), dilation=(3, 2), stride=(1, 3), groups=2),
            sample(numbers(2, 8, 7, 7), numbers(8, 1, 3, 3), padding=(3, 0), groups=8).on(*TRAINING),
            sample(numbers(2, 5, 6), numbers(3, 2, 4, 3), padding="same"),
            sample(numbers(1, 4, 9, 8), numbers(6, 2, 4, 3), stride=(2, 3), padding=(0, 1), groups=2),
        ],
        [sample(numbers(0, 3, 5, 5), numbers(4, 3, 3, 3), numbers(4), padding="valid")],
        order=2,
    ),
    Row(
        scaled_dot_product_attention,
        _attention,
        [
            _heads((2, 2), 3, 5, 4, flags(2, 1, 3, 5, chance=0.7)),
            _heads((2, 3), 70, 70, 32, is_causal=True).on(aj.float32, *HALVES),
            _heads((1, 2), 131, 193, 64).on(aj.bfloat16).but(strided=True),
            _heads((2, 1), 33, 100, 64, flags(33, 100, chance=0.03)).on(aj.float16),
            _heads((1, 1), 128, 256, 256, is_causal=True).on(aj.bfloat16),
            _heads((2,), 7, 5, 8, numbers(7, 5), scale=0.7).on(*TRAINING),
            sample(numbers(2, 2, 2, 6, 3), numbers(2, 1, 4, 3), numbers(4, 5), is_causal=True),
            _heads((2, 4), 1024, 1024, 64, is_causal=True).on(aj.bfloat16).but(large=True),
            sample(numbers(2, 6, 3, 4), numbers(2, 2, 5, 4), numbers(2, 2, 5, 4), enable_gqa=True),
        ],
        [_heads((0, 2), 3, 5, 8), _heads((2,), 0, 5, 8), _heads((2,), 3, 0, 8).on(*TRAINING)],
        order=2,
    ),
    Row(lstm, _lstm, [_steps(3, 2, 3), _steps(1, 2, 3), _steps(6, 17, 32)], [_steps(2, 0, 3)], order=2),
    Row(gru, _gru, [_steps(3, 2, 3, 3, numbers(9)), _steps(4, 17, 32, 3)], [_steps(2, 0, 3, 3)], order=2),
    Row(rnn, _rnn, [_steps(3, 2, 3, 1), _steps(2, 5, 16, 1, "relu")], [_steps(2, 0, 3, 1)]),
    Row(
        conv_transpose2d,
        _conv_transpose2d,
        [
            sample(numbers(2, 4, 3, 4), numbers(4, 3, 3, 2), numbers(6), 3, 1, 2, groups=2),
            sample(numbers(2, 32, 7, 7), numbers(32, 16, 2, 2), stride=2).on(*TRAINING),
            sample(numbers(2, 4, 3, 4), numbers(4, 3, 4, 6), numbers(6), 2, 1, 1, groups=2),
        ],
        [sample(numbers(0, 2, 3, 3), numbers(2, 3, 2, 2))],
    ),
    # These two are the rows above on images of one row.
    Row(conv1d, _conv1d, [sample(numbers(2, 3, 9), numbers(4, 3, 3), numbers(4), 2, 1)], [], [aj.float32]),
    Row(
        conv_transpose1d,
        _conv_transpose1d,
        [sample(numbers(2, 4, 4), numbers(4, 3, 3), numbers(3), 2)],
        [],
        [aj.float32],
    ),
]
