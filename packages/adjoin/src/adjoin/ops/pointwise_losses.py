"""Losses that compare an input with a target of the same shape, element by element."""

import math
from typing import Any

from adjoin.core.dtypes import DType
from adjoin.core.op import Composite
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.activations import statistic_type
from adjoin.ops.creation import as_number
from adjoin.ops.elementwise import abs, exp, log, log1p, maximum, square, to_dtype, where
from adjoin.ops.kernel import Elementwise, builtin
from adjoin.ops.losses import REDUCTIONS, check_reduction, reduced, weighted_log
from adjoin.ops.rectifiers import logsigmoid
from adjoin.ops.shapes import broadcast


@Composite
def _loss(
    *tensors: Tensor, kernel: Elementwise, arguments: tuple[Any, ...], reduction: str, dtype: DType
) -> Tensor:
    """`arguments` are the kernel's, with None in the place of each tensor."""
    operands = (to_dtype(tensor, dtype.wide) for tensor in tensors)
    losses = kernel(*[next(operands) if argument is None else argument for argument in arguments])
    return to_dtype(reduced(losses, reduction), dtype)


def _compare(kernel: Elementwise, reduction: str, x: Tensor, target: Tensor, *rest: Tensor | float) -> Tensor:
    """Checks the operands of the loss that `kernel` is named after, and computes it."""
    op, dtype = kernel.name, statistic_type(kernel.name, x)
    require_tensors(op, x, target)
    check_reduction(op, reduction)
    if x.shape != target.shape:
        raise ValueError(f"{op}: input {x.shape} and target {target.shape} must have the same shape")
    tensors = [x, target]
    arguments: tuple[float | None, ...] = None, None
    for operand in rest:
        if isinstance(operand, int | float):
            arguments += (operand,)
            continue
        require_tensors(op, x, operand)
        if broadcast(op, x.shape, operand.shape) != x.shape:
            raise ValueError(f"{op}: a weight {operand.shape} must broadcast to the input's shape {x.shape}")
        tensors.append(operand)
        arguments += (None,)
    return _loss(*tensors, kernel=kernel, arguments=arguments, reduction=reduction, dtype=dtype)


@builtin
def _mse_loss(x: Any, target: Any) -> Any:
    return square(x - target)


def mse_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared differences of two tensors of the same shape."""
    return _compare(_mse_loss, reduction, x, target)


@builtin
def _l1_loss(x: Any, target: Any) -> Any:
    return abs(x - target)


def l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute differences of two tensors of the same shape."""
    return _compare(_l1_loss, reduction, x, target)


@builtin
def _huber_loss(x: Any, target: Any, delta: float) -> Any:
    gap = x - target
    return 0.5 * gap * gap if abs(gap) < delta else delta * (abs(gap) - 0.5 * delta)


def huber_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared differences up to `delta`, and beyond that a straight line of slope `delta`."""
    delta = as_number("huber_loss: delta", delta)
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}")
    return _compare(_huber_loss, reduction, x, target, delta)


@builtin
def _smooth_l1_loss(x: Any, target: Any, beta: float) -> Any:
    return _huber_loss(x, target, beta) / beta if beta else _l1_loss(x, target)


def smooth_l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`l1_loss`, with its kink rounded off over differences below `beta`: `huber_loss` over its `delta`."""
    beta = as_number("smooth_l1_loss: beta", beta)
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must be at least 0, not {beta}")
    return _compare(_smooth_l1_loss, reduction, x, target, beta)


@builtin
def _binary_cross_entropy_with_logits(x: Any, target: Any, weight: Any, pos_weight: Any) -> Any:
    return -weight * (
        weighted_log(pos_weight * target, logsigmoid(x)) + weighted_log(1 - target, logsigmoid(-x))
    )


def binary_cross_entropy_with_logits(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Minus the log-probability that `sigmoid(logits)` gives to targets between 0 and 1.

    `weight` scales each loss, and `pos_weight` only its positive side. Both broadcast to the logits.
    """
    weights: list[Tensor | float] = [1.0 if scale is None else scale for scale in (weight, pos_weight)]
    return _compare(_binary_cross_entropy_with_logits, reduction, logits, target, *weights)


@builtin
def _surprise(p: Any, target: Any) -> Any:
    return -target * maximum(log(p), -100) - (1 - target) * maximum(log1p(-p), -100)


@_surprise.derivative
def _(t: Any, out: Any, p: Any, target: Any) -> Any:
    # PyTorch's bound keeps the gradient finite, and not zero, at a probability of 0 or 1.
    return t * (p - target) / maximum(p * (1 - p), 1e-12), t * (_surprise(p, 1) - _surprise(p, 0))


@builtin
def _binary_cross_entropy(p: Any, target: Any, weight: Any) -> Any:
    return weight * _surprise(p, target)


def binary_cross_entropy(
    probabilities: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`binary_cross_entropy_with_logits` after the `sigmoid`, which is less accurate.

    Logarithms stop at -100. A probability that is not between 0 and 1 gives NaN.
    """
    return _compare(
        _binary_cross_entropy, reduction, probabilities, target, 1.0 if weight is None else weight
    )


@builtin
def _kl_div(x: Any, target: Any, log_target: bool) -> Any:
    if log_target:
        return 0 if target == -math.inf else exp(target) * (target - x)
    return weighted_log(target, log(where(target == 0, 1, target))) - weighted_log(target, x)


def kl_div(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - x)`, for log-probabilities `x`. With `log_target`, `target` is such too.

    The Kullback-Leibler divergence is the `reduction` "batchmean": the sum over the size of the first axis.
    """
    check_reduction("kl_div", reduction, (*REDUCTIONS, "batchmean"))
    if reduction != "batchmean":
        return _compare(_kl_div, reduction, x, target, bool(log_target))
    return _compare(_kl_div, "sum", x, target, bool(log_target)) / (len(x) if x.ndim else 1)
