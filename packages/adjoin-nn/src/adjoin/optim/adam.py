"""Adam and AdamW."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import adjoin as aj
from adjoin import Tensor
from adjoin.ops.kernel import builtin
from adjoin.optim.optimizer import Optimizer, Params, nonzero


@builtin
def _adam(
    p: Any,
    g: Any,
    mean: Any,
    square: Any,
    lr: Any,
    stride: Any,
    gain: Any,
    beta1: Any,
    rest1: Any,
    beta2: Any,
    rest2: Any,
    eps: Any,
    penalty: Any,
    decay: Any,
) -> Any:
    g = g if penalty is None else g + penalty * p
    p = p if decay is None else p - lr * decay * p
    mean = beta1 * mean + rest1 * g
    square = beta2 * square + rest2 * g * g
    return p - stride * mean / (aj.sqrt(square) * gain + eps), mean, square


class Adam(Optimizer):
    """Adam. `weight_decay` is a penalty that is added to the gradient."""

    decoupled = False
    scheduled = "betas", "eps", "weight_decay"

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
        if not (settings["eps"] >= 0 and settings["weight_decay"] >= 0):
            raise ValueError(f"{type(self).__name__}: eps and weight_decay must be at least 0")

    @staticmethod
    def moments(settings: Mapping[str, Any]) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    @staticmethod
    def numbers(settings: Mapping[str, Any]) -> Mapping[str, float]:
        numbers = {"eps": settings["eps"], **nonzero(settings, "weight_decay")}
        for i, beta in zip("12", map(float, settings["betas"]), strict=True):
            # From a beta that has been rounded to float32, these two would lose most of their digits.
            rest, log = 1 - beta, math.log(beta) if beta else -math.inf
            numbers |= {f"beta{i}": beta, f"rest{i}": rest, f"log{i}": log}
        return numbers

    @staticmethod
    def coefficients(lr: Tensor, step: Tensor, settings: Mapping[str, Any]) -> Sequence[Tensor]:
        first, second = (-aj.expm1(step * settings[log]) for log in ("log1", "log2"))  # 1 - beta ** step
        return lr, lr / first, aj.rsqrt(second)

    @classmethod
    def update(
        cls,
        p: Tensor,
        g: Tensor,
        moments: Sequence[Tensor],
        coefficients: Sequence[Tensor],
        settings: Mapping[str, Any],
    ) -> Sequence[Tensor]:
        numbers = [settings[key] for key in ("beta1", "rest1", "beta2", "rest2", "eps")]
        decay = settings.get("weight_decay")
        decays = (None, decay) if cls.decoupled else (decay, None)
        return _adam.all(p, g, *moments, *coefficients, *numbers, *decays)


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
