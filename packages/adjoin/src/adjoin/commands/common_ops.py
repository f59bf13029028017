"""What eager code commonly does with tensors, for `precompile` to rehearse.

An eager kernel serves all sizes within some range, so a few sizes far apart reach most kernels.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import adjoin as aj

_SHAPES = (8, 10), (128, 256), (2048, 1024)
_UNARY = aj.exp, aj.log, aj.sqrt, aj.square, aj.tanh, aj.sigmoid, aj.abs, aj.negative
_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv
_REDUCTIONS = aj.sum, aj.mean, aj.max, aj.argmax, aj.var


def run() -> None:
    for shape in _SHAPES:
        _creation(shape)
        x, y = (aj.asarray(np.ones(shape, np.float32)) for _ in range(2))
        _arithmetic(x, y)
        _movement(x, y)
        for reduction in _REDUCTIONS:
            for axis in None, 0, 1:
                _with_gradients(reduction, x, axis=axis)
        _with_gradients(lambda x, y: x @ y.T, x, y)


def _with_gradients(function: Callable[..., Any], *tensors: aj.Tensor, **options: Any) -> None:
    function(*tensors, **options)  # without them, it may be another program
    result = function(*[aj.asarray(x, requires_grad=True) for x in tensors], **options)
    if result.requires_grad:
        result.backward(aj.ones(result.shape))


def _creation(shape: tuple[int, int]) -> None:
    for dtype in aj.float32, aj.int64:
        aj.zeros(shape, dtype=dtype)
        aj.arange(shape[0], dtype=dtype)
    aj.random.uniform(shape)
    aj.random.normal(shape)
    aj.random.randint(0, 10, shape)
    aj.random.permutation(shape[0])


def _arithmetic(x: aj.Tensor, y: aj.Tensor) -> None:
    for function in _UNARY:
        _with_gradients(function, x)
    for operation in _ARITHMETIC:
        for other in y, y[0], y[0, 0]:
            _with_gradients(operation, x, other)
        operation(x, 2.0)
        operation(2.0, x)
        operation(y[0, 0], x)
        operation(x[0, 0], y[0, 0])
        operation(x[0, 0], 2.0)
    _with_gradients(lambda x: aj.where(x > 0, x**2, aj.clip(x, -1, 1)), x)
    labels = x.argmax(axis=1)
    matches = labels == aj.zeros_like(labels)
    matches.sum()
    matches.astype(aj.float32).mean()
    for dtype in {aj.uint8, aj.int64, aj.float16, aj.bfloat16} & x.device.backend.dtypes:
        x.astype(dtype).astype(aj.float32)


def _movement(x: aj.Tensor, y: aj.Tensor) -> None:
    rows = aj.zeros(len(x) // 2, dtype=aj.int64)
    for part in lambda x: x[rows], lambda x: x[1:], lambda x: x[:, 1:], lambda x: x.T.reshape(-1):
        _with_gradients(part, x)
    rows[rows]
    for axis in 0, 1:
        aj.concat([x, y], axis=axis)
    aj.stack([x, y])
