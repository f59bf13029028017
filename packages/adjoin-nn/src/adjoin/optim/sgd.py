"""Stochastic gradient descent."""

from collections.abc import Mapping, Sequence
from typing import Any

from adjoin import Tensor
from adjoin.ops.kernel import builtin
from adjoin.optim.optimizer import Optimizer, Params, nonzero


@builtin
def _sgd(
    p: Any,
    g: Any,
    velocity: Any,
    lr: Any,
    step: Any,
    momentum: Any,
    share: Any,
    decay: Any,
    nesterov: bool,
) -> Any:
    g = g if decay is None else g + decay * p
    if momentum is None:
        return (p - lr * g,)
    velocity = g if step == 1 else momentum * velocity + share * g
    return p - lr * (g + momentum * velocity if nesterov else velocity), velocity


class SGD(Optimizer):
    """Gradient descent, with optional momentum as in PyTorch."""

    scheduled = "momentum", "dampening", "weight_decay"
    _needs_step = False  # PyTorch's state has none

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def check(self, settings: Mapping[str, Any]) -> None:
        if not (settings["momentum"] >= 0 and settings["weight_decay"] >= 0):
            raise ValueError("SGD: momentum and weight_decay must be at least 0")
        if settings["nesterov"] and (not settings["momentum"] or settings["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening")

    @staticmethod
    def moments(settings: Mapping[str, Any]) -> Sequence[str]:
        return ("momentum_buffer",) if settings["momentum"] else ()

    @staticmethod
    def numbers(settings: Mapping[str, Any]) -> Mapping[str, float]:
        return {"share": 1 - settings["dampening"], **nonzero(settings, "momentum", "weight_decay")}

    @staticmethod
    def coefficients(lr: Tensor, step: Tensor, settings: Mapping[str, Any]) -> Sequence[Tensor]:
        return lr, step

    @staticmethod
    def update(
        p: Tensor,
        g: Tensor,
        moments: Sequence[Tensor],
        coefficients: Sequence[Tensor],
        settings: Mapping[str, Any],
    ) -> Sequence[Tensor]:
        options = [settings.get(key) for key in ("momentum", "share", "weight_decay", "nesterov")]
        return _sgd.all(p, g, moments[0] if moments else None, *coefficients, *options)
