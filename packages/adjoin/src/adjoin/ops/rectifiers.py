"""The relatives of `relu`. At a kink, each has the derivative that PyTorch gives it."""

from typing import Any

from adjoin.core.op import Shortcut
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.creation import as_number
from adjoin.ops.elementwise import expm1, logaddexp, real, sigmoid, tanh, to_dtype, where
from adjoin.ops.kernel import builtin
from adjoin.ops.shapes import as_axis
from adjoin.ops.views import split

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
"""With these, a layer keeps a mean of 0 and a variance of 1."""


@builtin
def _leaky_relu(x: Any, slope: Any) -> Any:
    return where(x > 0, x, real(x) * slope)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, else `negative_slope * x`."""
    return _leaky_relu(x, negative_slope)


@streamlined
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with learned slopes: one for all of `x (N, C, ...)`, or one for each channel."""
    require_tensors("prelu", x, weight)
    if weight.ndim > 1 or weight.size not in (1, *x.shape[1:2]):
        raise ValueError(
            f"prelu: weight {weight.shape} must be one slope, or one for each channel of input {x.shape}"
        )
    slopes = weight.reshape(() if weight.size == 1 else (weight.size, *[1] * (x.ndim - 2)))
    return _leaky_relu(x, to_dtype(slopes, x.dtype) if x.dtype.is_float else slopes)


@builtin
def _hardtanh(x: Any, low: float, high: float) -> Any:
    return where(x <= low, low, where(x >= high, high, x))


def hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`x`, kept between two bounds."""
    if as_number("hardtanh", min_val) > as_number("hardtanh", max_val):
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return _hardtanh(x, min_val, max_val)


@builtin
def relu6(x: Any) -> Any:
    """`x`, kept between 0 and 6."""
    return _hardtanh(x, 0, 6)


@builtin
def hardsigmoid(x: Any) -> Any:
    """0 up to -3, 1 from 3 on, and a straight line between."""
    return relu6(real(x) + 3) / 6


@builtin
def hardswish(x: Any) -> Any:
    """`x * hardsigmoid(x)`."""
    return where(x <= -3, 0, where(x >= 3, x, x * hardsigmoid(x)))


@builtin
def _elu(x: Any, alpha: float) -> Any:
    return x if x > 0 else alpha * expm1(x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _elu(x, alpha)


@builtin
def selu(x: Any) -> Any:
    """`elu`, scaled so that a deep network's activations stay standardised."""
    return _SELU_SCALE * _elu(x, _SELU_ALPHA)


@builtin
def _softplus(x: Any, beta: float, threshold: float) -> Any:
    scaled = real(x) * beta
    return where(scaled > threshold, x, logaddexp(scaled, 0) / beta)


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, a smooth `relu`. Where `beta * x` is above `threshold`, it is `x`."""
    return _softplus(x, beta, threshold)


@builtin
def logsigmoid(x: Any) -> Any:
    """The logarithm of `sigmoid`, accurate for very negative `x` too."""
    return -logaddexp(-real(x), 0)


@builtin
def mish(x: Any) -> Any:
    """`x * tanh(softplus(x))`."""
    return x * tanh(logaddexp(x, 0))


@builtin
def _glu(x: Any, gate: Any) -> Any:
    return x * sigmoid(gate)


@Shortcut
def _gated(x: Tensor, *, axis: int) -> Tensor:
    first, second = split(x, 2, axis=axis)
    return _glu(first, second)


def glu(x: Tensor, axis: int = -1) -> Tensor:
    """The first half of `x` along `axis`, times the `sigmoid` of the second half."""
    require_tensors("glu", x)
    if x.shape[along := as_axis("glu", axis, x.ndim)] % 2:
        raise ValueError(f"glu: axis {axis} of input {x.shape} must have an even size")
    return _gated(x, axis=along)
