"""Random ops. The references fix the first draw after seed 0, so all backends give the same numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.core.dtypes import DType
from adjoin.ops.activations import dropout
from adjoin.testing.accuracy import Array, float_info
from adjoin.testing.samples import FLOATS, Row, Sample, given, indices, numbers, sample

_WORD = 2**32 - 1


def philox(counter: Sequence[Any], key: Sequence[int]) -> list[Array]:
    """Philox 4x32-10, as in "Parallel random numbers: as easy as 1, 2, 3", on words held in uint64."""
    words: list[Array] = [np.asarray(word, np.uint64) for word in counter]
    for turn in range(10):
        first, second = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        low, high = (key[0] + turn * 0x9E3779B9) & _WORD, (key[1] + turn * 0xBB67AE85) & _WORD
        words = [second >> 32 ^ words[1] ^ low, second & _WORD, first >> 32 ^ words[3] ^ high, first & _WORD]
    return words


def _bits(shape: Any, pair: int = 0) -> Any:
    """64 bits for each element, from its first or second pair of words."""
    positions = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    high, low = philox([positions, 0, 0, 0], [0, 0])[2 * pair : 2 * pair + 2]
    return high << 32 | low


def _fractions(shape: Any, digits: int, pair: int = 0) -> Any:
    return (_bits(shape, pair) >> 64 - digits) / 2.0**digits


def _digits(dtype: DType) -> int:
    return float_info(dtype).nmant + 1


def _uniform(shape: Any, dtype: DType = aj.float32) -> Any:
    return _fractions(shape, _digits(dtype))


def _normal(shape: Any, dtype: DType = aj.float32) -> Any:
    radius, angle = (_fractions(shape, _digits(dtype.wide), pair) for pair in (0, 1))
    return np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * math.pi * angle)


def _randint(low: Any, high: Any, shape: Any, dtype: DType = aj.int64) -> Any:
    return (_bits(shape).astype(object) % (int(high) - int(low)) + int(low)).astype(dtype.numpy)


def _bernoulli(p: Any, shape: Any = None) -> Any:
    return _uniform(np.shape(p) if shape is None else shape) < p


def _categorical(logits: Array, axis: int = -1) -> Any:
    return np.argmax(logits - np.log(-np.log(_fractions(logits.shape, 23) + 2.0**-24)), axis)


def _dropout(x: Array, p: float = 0.5, training: bool = True) -> Any:
    return np.where(_fractions(x.shape, 31) >= p, x / (1 - p), 0) if training else x


def _draw(function: Any, reference: Any, empty: Sample, *samples: Sample, accuracy: Any = "exact") -> Row:
    return Row(function, reference, samples, [empty], [aj.float32], accuracy, order=0)


_IN_EACH_FLOAT = [sample((3, 4099), dtype=dtype) for dtype in FLOATS]

ROWS = [
    _draw(aj.random.uniform, _uniform, sample((0, 3)), sample(()), *_IN_EACH_FLOAT),
    _draw(aj.random.normal, _normal, sample(0), sample(5), *_IN_EACH_FLOAT, accuracy="overall"),
    _draw(
        aj.random.randint,
        _randint,
        sample(0, 5, 0),
        sample(-3, 1000, (3, 4099)),
        sample(0, 256, 99, dtype=aj.uint8),
        sample(indices(high=5), given(9, aj.int32), 7),
        sample(-(2**63), 2**63 - 1, 7),
    ),
    _draw(
        aj.random.bernoulli,
        _bernoulli,
        sample(0.5, 0),
        sample(numbers(3, 7, low=0, high=1)),
        sample(0.25, 4099),
    ),
    _draw(aj.random.permutation, lambda n: np.argsort(_bits(n)), sample(0), sample(7), sample(1)),
    _draw(
        aj.random.categorical,
        _categorical,
        sample(numbers(0, 3)),
        sample(numbers(67, 11)),
        sample(numbers(3, 5), axis=0),
    ),
    Row(
        dropout,
        _dropout,
        [sample(numbers(3, 4099), 0.3), sample(numbers(5), 1.0), sample(numbers(5), training=False)],
        [sample(numbers(0, 3))],
        accuracy="each",
    ),
]
