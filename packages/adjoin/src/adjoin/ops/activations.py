"""Activations, softmax and dropout."""

import math
from typing import Any

from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.modes import modes
from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.creation import as_number
from adjoin.ops.elementwise import erf, exp, log, maximum, real, sigmoid, to_dtype, where, widened
from adjoin.ops.kernel import builtin
from adjoin.ops.philox import advanced, counters, draw, philox
from adjoin.ops.reductions import shifted_exp, total
from adjoin.ops.shapes import as_axis


@builtin
def relu(x: Any) -> Any:
    """`x` where it is positive, else 0."""
    return maximum(x, 0)


relu.derivative(lambda t, out, x: where(out <= 0, 0, t))


@builtin
def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


@builtin
def _gelu(x: Any, approximate: str) -> Any:
    x = real(x)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper
        return x * sigmoid(x * (math.sqrt(8 / math.pi) + 0.044715 * math.sqrt(8 / math.pi) * (x * x)))
    if approximate != "none":
        raise ValueError("approximate must be 'none' or 'tanh'")
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's cumulative probability at `x`, or its "tanh" approximation."""
    return _gelu(x, approximate)


def statistic_type(op: str, x: Tensor) -> DType:
    """The dtype of a probability or a loss computed from `x`: float32 under autocast, else its own."""
    require_tensors(op, x)
    if not x.dtype.is_float:
        raise TypeError(f"{op}: the input must be floating-point, not {x._value.spec}")
    return x.dtype.wide if modes.autocast else x.dtype


def probabilities(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """For definitions: softmax and `logsumexp`. A line that is all `-inf` has probabilities of zero."""
    shift, powers, mass = shifted_exp(x, axes)
    return powers * (1 / where(mass == 0, 1, mass)), shift + log(mass)


@Composite
def _softmax(x: Tensor, *, axis: int, dtype: DType) -> Tensor:
    return to_dtype(probabilities(widened(x), (axis,))[0], dtype)


@_softmax.gradient
def _(g: Tensor, out: Tensor, x: Tensor, axis: int, dtype: DType) -> Tensor:
    g, p = widened(g), widened(out)
    return to_dtype(p * (g - total(g * p, (axis,))), x.dtype)


@streamlined
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)` scaled to sum to 1 along `axis`. A line that is all `-inf` gives zeros."""
    return _softmax(x, dtype=statistic_type("softmax", x), axis=as_axis("softmax", axis, x.ndim))


@Composite
def _log_softmax(x: Tensor, *, axis: int, dtype: DType) -> Tensor:
    shift, _, mass = shifted_exp(widened(x), (axis,))
    return to_dtype(widened(x) - shift - log(where(mass == 0, 1, mass)), dtype)


@_log_softmax.gradient
def _(g: Tensor, out: Tensor, x: Tensor, axis: int, dtype: DType) -> Tensor:
    return to_dtype(widened(g) - exp(widened(out)) * total(widened(g), (axis,)), x.dtype)


@streamlined
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, accurate for very small probabilities too."""
    return _log_softmax(x, dtype=statistic_type("log_softmax", x), axis=as_axis("log_softmax", axis, x.ndim))


@builtin
def _survives(position: Any, count: Any, seed: Any, p: float) -> Any:
    return (philox(position, count, seed)[0] >> 1).astype(dtypes.int32) > math.ceil(p * 2**31) - 1


@Composite
def _dropout_mask(state: Tensor, *, shape: tuple[int, ...], p: float) -> tuple[Tensor, Tensor]:
    return advanced(state), _survives(*counters(state, shape), p)


@builtin
def _dropout(x: Any, survives: Any, p: float) -> Any:
    return x * where(survives, 1 / (1 - p) if p < 1 else 0.0, 0.0)


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`."""
    statistic_type("dropout", x)
    p = as_number("dropout", p)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: the probability must lie between 0 and 1, not {p}")
    if not training or p == 0:
        return x.copy()
    return _dropout(x, draw(_dropout_mask, x.device, shape=x.shape, p=p), p)
