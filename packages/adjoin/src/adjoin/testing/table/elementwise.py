"""Elementwise functions. Rows of 4099 leave a remainder for every vector width."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.core.dtypes import ALL, DType
from adjoin.ops import activations
from adjoin.testing.accuracy import Accuracy, Array
from adjoin.testing.samples import (
    EACH_KIND,
    EACH_SIZE,
    FLOATS,
    INTEGERS,
    NUMBERS,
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

_SHAPE = 2, 4099
_ANY, _POSITIVE, _UNIT = numbers(*_SHAPE), positive(*_SHAPE), numbers(*_SHAPE, low=-0.9, high=0.9)
_BITS = aj.bool, aj.int8, aj.uint16, aj.int32, aj.uint64
_SOME_NUMBERS = aj.int8, aj.uint16, aj.int64, *FLOATS


def _row(
    function: Function,
    reference: Function,
    main: Sample,
    *more: Sample,
    dtypes: Sequence[DType] = FLOATS,
    accuracy: Accuracy = "each",
    order: int = 1,
) -> Row:
    """A row with the samples that all get: no elements, and every combination of edge values."""
    arity = len(main.args)
    corners = corner(*[edges(-1, *[1] * i) for i in range(arity)])
    wide = [dtype for dtype in dtypes if dtype.wide is dtype and (arity == 1 or dtype is not aj.float64)]
    empty = sample(*[numbers(3, 0)] * arity)
    return Row(function, reference, [main, corners.on(*wide), *more], [empty], dtypes, accuracy, order)


def _math(function: Function, reference: Function, *data: Any, **options: Any) -> Row:
    """A function of real numbers, to which integers are converted."""
    return _row(function, lambda *xs: reference(*map(np.float64, xs)), sample(*data), **options)


def _flat(function: Function, reference: Function, arity: int, dtypes: Sequence[DType]) -> Row:
    """A function that gives booleans or integers."""
    return _row(function, reference, sample(*[_ANY] * arity), dtypes=dtypes, accuracy="exact", order=0)


def _rounding(function: Function, reference: Function) -> Row:
    def rounded(x: Array) -> Any:
        return reference(x) if x.dtype.kind == "f" else x

    return _row(function, rounded, sample(_ANY), dtypes=(aj.int64, *FLOATS), accuracy="exact")


def _arithmetic(function: Function, reference: Function, *more: Sample, y: Any = _ANY, **options: Any) -> Row:
    options.setdefault("dtypes", NUMBERS)
    return _row(function, reference, sample(_ANY, y), *more, **options)


_erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: Array, approximate: str = "none") -> Any:
    cumulative = np.tanh((x + 0.044715 * x**3.0) * math.sqrt(2 / math.pi)) if approximate == "tanh" else None
    return x / 2 * (1 + (_erf(x / math.sqrt(2)) if cumulative is None else cumulative))


def _pow(x: Any, y: Any) -> Any:
    if np.result_type(x, y).kind == "f":
        return np.power(x, np.broadcast_to(y, np.broadcast(x, y).shape).copy())  # a lone 0.5 would be `sqrt`
    whole = np.power(x, np.where(y < 0, y & 1, y).astype(np.result_type(x, y)))
    return np.where((y < 0) & (x != 1) & (x != -1), 0, whole)


def astype(x: aj.Tensor, dtype: DType) -> aj.Tensor:
    return aj.astype(x, dtype)


def _astype(x: Array, dtype: DType) -> Array:
    if dtype.is_float:
        return x.astype(np.float64)
    if dtype.is_integer and x.dtype.kind == "f":
        low, high = dtype.limits
        saturated = [0 if math.isnan(n) else int(min(max(n, low), high)) for n in x.ravel().tolist()]
        return np.array(saturated, dtype.numpy).reshape(x.shape)
    return x.astype(dtype.numpy)


_BROADCAST = sample(numbers(4, 1, 3), positive(5, 1))
_MIXED = sample(numbers(7, dtype=aj.int32), positive(7)).on(aj.bfloat16)

ROWS = [
    _arithmetic(aj.add, np.add, _BROADCAST, _MIXED, sample(numbers(), 2.5), sample(numbers(600, 1001), 1)),
    _arithmetic(aj.subtract, np.subtract, _BROADCAST, sample(3, numbers(5)).on(aj.uint8, aj.float16)),
    _arithmetic(
        aj.multiply,
        np.multiply,
        _BROADCAST.on(aj.float32, aj.bfloat16),
        sample(numbers(5), 0.5).on(aj.int32),
        dtypes=ALL,
        order=2,
    ),
    _math(aj.divide, np.divide, _ANY, _POSITIVE, dtypes=(aj.int32, *FLOATS), order=2),
    _arithmetic(aj.floor_divide, np.floor_divide, sample(numbers(9), 3).on(aj.int32), y=_POSITIVE),
    _arithmetic(aj.remainder, np.remainder, sample(numbers(9), -3).on(aj.int64), y=_POSITIVE),
    _row(
        aj.pow,
        _pow,
        sample(_POSITIVE, _ANY),
        sample(2, numbers(9)),
        sample(positive(9), -0.5),
        sample(positive(9), 0.5),
        corner(edges(-1), 0.5),
        corner(edges(-1), -0.5),
        sample(numbers(9), 3).on(aj.int32, aj.float32),
        sample(numbers(9), 0),
        sample(numbers(9), 5),
        dtypes=(aj.int8, aj.uint16, *FLOATS),
    ),
    _arithmetic(aj.maximum, np.maximum, dtypes=EACH_KIND, accuracy="exact"),
    _arithmetic(aj.minimum, np.minimum, dtypes=EACH_KIND, accuracy="exact"),
    _row(aj.negative, np.negative, sample(_ANY), dtypes=_SOME_NUMBERS, accuracy="exact"),
    _row(aj.abs, np.abs, sample(_ANY), dtypes=_SOME_NUMBERS, accuracy="exact"),
    _row(aj.sign, np.sign, sample(_ANY), dtypes=_SOME_NUMBERS, accuracy="exact"),
    _row(aj.square, np.square, sample(_ANY), dtypes=_SOME_NUMBERS),
    _math(aj.reciprocal, np.reciprocal, _POSITIVE),
    _math(aj.sqrt, np.sqrt, _POSITIVE, dtypes=(aj.int32, *FLOATS)),
    _math(aj.rsqrt, lambda x: 1 / np.sqrt(x), _POSITIVE),
    _math(aj.exp, np.exp, _ANY),
    _math(aj.expm1, np.expm1, _ANY),
    _math(aj.log, np.log, _POSITIVE),
    _math(aj.log1p, np.log1p, _UNIT),
    _math(aj.log2, np.log2, _POSITIVE),
    _math(aj.log10, np.log10, _POSITIVE),
    _math(aj.logaddexp, np.logaddexp, _POSITIVE, _ANY, dtypes=(aj.uint8, *FLOATS), accuracy="overall"),
    _math(aj.erf, _erf, _ANY),
    _math(aj.sin, np.sin, _ANY),
    _math(aj.cos, np.cos, _ANY),
    _math(aj.tan, np.tan, _UNIT),
    _math(aj.asin, np.arcsin, _UNIT),
    _math(aj.acos, np.arccos, _UNIT),
    _math(aj.atan, np.arctan, _ANY),
    _math(aj.atan2, np.arctan2, _POSITIVE, _ANY),
    _math(aj.sinh, np.sinh, _ANY),
    _math(aj.cosh, np.cosh, _ANY),
    _math(aj.tanh, np.tanh, _ANY, order=2),
    _math(aj.asinh, np.arcsinh, _ANY),
    _math(aj.acosh, np.arccosh, numbers(*_SHAPE, low=1.1, high=4)),
    _math(aj.atanh, np.arctanh, _UNIT),
    _math(aj.hypot, np.hypot, _POSITIVE, _ANY),
    _math(aj.copysign, np.copysign, _ANY, _ANY, accuracy="exact"),
    _math(aj.sigmoid, sigmoid, _ANY, dtypes=(aj.uint8, *FLOATS), order=2),
    _row(activations.relu, lambda x: np.maximum(x, 0), sample(_ANY), accuracy="exact"),
    _math(activations.silu, lambda x: x * sigmoid(x), _ANY, accuracy="overall"),
    _row(
        activations.gelu,
        _gelu,
        sample(_ANY),
        sample(_ANY, "tanh").on(aj.int8, aj.float32),
        accuracy="overall",
        order=2,
    ),
    _rounding(aj.floor, np.floor),
    _rounding(aj.ceil, np.ceil),
    _rounding(aj.trunc, np.trunc),
    _rounding(aj.round, np.rint),
    _flat(aj.equal, np.equal, 2, EACH_KIND),
    _flat(aj.not_equal, np.not_equal, 2, EACH_SIZE),
    _flat(aj.less, np.less, 2, ALL),
    _flat(aj.less_equal, np.less_equal, 2, EACH_KIND),
    _flat(aj.greater, np.greater, 2, EACH_SIZE),
    _flat(aj.greater_equal, np.greater_equal, 2, EACH_SIZE),
    _flat(aj.isnan, np.isnan, 1, EACH_SIZE),
    _flat(aj.isinf, np.isinf, 1, EACH_SIZE),
    _flat(aj.isfinite, np.isfinite, 1, EACH_SIZE),
    _flat(aj.logical_and, np.logical_and, 2, (aj.bool, aj.float32)),
    _flat(aj.logical_or, np.logical_or, 2, (aj.bool, aj.int8)),
    _flat(aj.logical_xor, np.logical_xor, 2, (aj.bool,)),
    _flat(aj.logical_not, np.logical_not, 1, (aj.bool, aj.float16)),
    _flat(aj.bitwise_and, np.bitwise_and, 2, _BITS),
    _flat(aj.bitwise_or, np.bitwise_or, 2, _BITS),
    _flat(aj.bitwise_xor, np.bitwise_xor, 2, _BITS),
    _flat(aj.bitwise_invert, np.invert, 1, _BITS),
    _flat(aj.bitwise_left_shift, np.left_shift, 2, _BITS[1:]),
    _flat(aj.bitwise_right_shift, np.right_shift, 2, INTEGERS),
    Row(
        aj.where,
        np.where,
        [
            sample(flags(*_SHAPE), _ANY, _ANY),
            sample(flags(4, 1), numbers(3), -1.5),
            corner(flags(2, 1, 1), edges(-1), edges(-1, 1)),
        ],
        [sample(flags(0, 1), numbers(3), 0.0)],
        EACH_SIZE,
        "exact",
    ),
    _row(
        aj.clip,
        np.clip,
        sample(_ANY, _UNIT, _POSITIVE),
        sample(numbers(9), -1, 1).on(aj.int32, aj.float32),
        sample(numbers(9), None, 0.5),
        sample(numbers(9), 0.5, None),
        dtypes=_SOME_NUMBERS,
        accuracy="exact",
    ),
    Row(
        astype,
        _astype,
        [
            sample(_ANY, dtype=aj.float32),
            sample(_ANY, dtype=aj.float64).on(aj.float16),
            *[corner(edges(-1), dtype=dtype).on(aj.int64, aj.float32) for dtype in ALL],
            corner(edges(-1), dtype=aj.int32).on(aj.uint8, aj.int8, aj.uint64, aj.bfloat16, aj.float64),
            corner(given([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38]), dtype=aj.bfloat16),
            corner(given([1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, 2**-24, 2**-25]), dtype=aj.float16),
        ],
        [sample(numbers(0), dtype=aj.float16)],
        ALL,
        "exact",
    ),
]
