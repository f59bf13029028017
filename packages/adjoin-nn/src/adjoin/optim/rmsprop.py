"""RMSprop."""

from collections.abc import Mapping, Sequence
from typing import Any

import adjoin as aj
from adjoin import Tensor
from adjoin.optim.optimizer import Optimizer, Params, nonzero


class RMSprop(Optimizer):
    """Divides each gradient by a running root mean square, or if `centered` by a running deviation."""

    scheduled = "alpha", "eps", "weight_decay", "momentum"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )

    def check(self, settings: Mapping[str, Any]) -> None:
        if not all(settings[key] >= 0 for key in ("alpha", "eps", "weight_decay", "momentum")):
            raise ValueError("RMSprop: alpha, eps, weight_decay and momentum must be at least 0")

    @staticmethod
    def moments(settings: Mapping[str, Any]) -> Sequence[str]:
        wanted = {
            "square_avg": True,
            "grad_avg": settings["centered"],
            "momentum_buffer": settings["momentum"],
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @staticmethod
    def numbers(settings: Mapping[str, Any]) -> Mapping[str, float]:
        always = {"alpha": settings["alpha"], "rest": 1 - settings["alpha"], "eps": settings["eps"]}
        return always | nonzero(settings, "weight_decay", "momentum")

    @staticmethod
    def update(
        p: Tensor,
        g: Tensor,
        moments: Sequence[Tensor],
        coefficients: Sequence[Tensor],
        settings: Mapping[str, Any],
    ) -> Sequence[Tensor]:
        alpha, rest = settings["alpha"], settings["rest"]
        g = g + settings["weight_decay"] * p if "weight_decay" in settings else g
        new = [alpha * moments[0] + rest * g * g]
        if settings["centered"]:
            new.append(alpha * moments[1] + rest * g)
        move = g / (aj.sqrt(new[0] - new[1] * new[1] if settings["centered"] else new[0]) + settings["eps"])
        if "momentum" in settings:
            move = settings["momentum"] * moments[-1] + move
            new.append(move)
        return [p - coefficients[0] * move, *new]
