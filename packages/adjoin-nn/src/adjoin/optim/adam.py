"""Adam and AdamW."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import adjoin as aj
from adjoin import Tensor
from adjoin.ops.kernel import builtin
from adjoin.optim.optimizer import Optimizer, Params


@builtin
def _adam(
    p: Any,
    g: Any,
    mean: Any,
    square: Any,
    lr: Any,
    stride: Any,
    gain: Any,
    beta1: float,
    beta2: float,
    eps: float,
    penalty: float,
    decay: float,
) -> Any:
    g = g + penalty * p if penalty else g
    p = p - lr * decay * p if decay else p
    mean = beta1 * mean + (1 - beta1) * g
    square = beta2 * square + (1 - beta2) * g * g
    return p - stride * mean / (aj.sqrt(square) * gain + eps), mean, square


def _unbiased(beta: float, step: Tensor) -> Tensor:
    """`1 - beta ** step`, without the cancellation."""
    return -aj.expm1(step * (math.log(beta) if beta else -math.inf))


class Adam(Optimizer):
    """Adam. `weight_decay` is a penalty that is added to the gradient."""

    decoupled = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def check(self, settings: Mapping[str, Any]) -> None:
        betas = settings["betas"]
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers from 0 up to 1, not {betas}")
        if settings["eps"] < 0 or settings["weight_decay"] < 0:
            raise ValueError(f"{type(self).__name__}: eps and weight_decay must be at least 0")

    @staticmethod
    def moments(settings: Mapping[str, Any]) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    @staticmethod
    def coefficients(lr: Tensor, step: Tensor, settings: Mapping[str, Any]) -> Sequence[Tensor]:
        beta1, beta2 = settings["betas"]
        return lr, lr / _unbiased(beta1, step), aj.rsqrt(_unbiased(beta2, step))

    @classmethod
    def update(
        cls,
        p: Tensor,
        g: Tensor,
        moments: Sequence[Tensor],
        coefficients: Sequence[Tensor],
        settings: Mapping[str, Any],
    ) -> Sequence[Tensor]:
        decays = (0.0, settings["weight_decay"]) if cls.decoupled else (settings["weight_decay"], 0.0)
        return _adam.all(p, g, *moments, *coefficients, *settings["betas"], settings["eps"], *decays)


class AdamW(Adam):
    """Adam with weight decay that shrinks the parameters directly."""

    decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
