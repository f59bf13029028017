"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

from collections.abc import Mapping
from typing import Any

import adjoin as aj
from adjoin import Device, Gradients, Tensor
from adjoin.core.interrupts import uninterrupted
from adjoin.optim.optimizer import Optimizer
from adjoin.optim.states import entries


@aj.kernel
def _next_scale(factor: Any, streak: Any, finite: Any, growth: float, backoff: float, interval: int) -> Any:
    if not finite:
        return factor * backoff, streak * 0
    if streak + 1 < interval:
        return factor, streak + 1
    return factor * growth if aj.isfinite(factor * growth) else factor, streak * 0


class LossScaler:
    """Use it as `scaler.step(opt, scaler.scale(loss).backward())`. It never waits for the device.

    A step whose gradients overflow is skipped, and the factor shrinks. After `growth_interval` good steps in
    a row it grows.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        *,
        device: Device | str | None = None,
    ) -> None:
        if not (init_scale > 0 and growth_factor >= 1 > backoff_factor > 0 and growth_interval >= 1):
            raise ValueError("LossScaler: needs a positive scale and interval, and growth >= 1 > backoff > 0")
        self.rule = growth_factor, backoff_factor, growth_interval
        self.factor = aj.full((), float(init_scale), device=device)
        self.streak = aj.full((), 0, device=device)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward()` on."""
        return loss.astype(loss.dtype.wide) * self.factor

    @uninterrupted
    @aj.no_grad()
    def step(
        self, optimizer: Optimizer, grads: Mapping[Tensor, Tensor], *, max_norm: float | None = None
    ) -> Tensor:
        """`optimizer.step` on the unscaled `grads` if all are finite. Returns whether they were."""
        true = Gradients((p, g.astype(g.dtype.wide) / self.factor) for p, g in grads.items())
        finite = aj.isfinite(true.norm())
        optimizer.step(true, max_norm=max_norm, only_if=finite)
        self.factor[...], self.streak[...] = _next_scale.all(self.factor, self.streak, finite, *self.rule)
        return finite

    def state_dict(self) -> dict[str, Tensor]:
        return {"factor": self.factor.copy(), "streak": self.streak.copy()}

    @uninterrupted
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        factor, streak = entries(self, state, "factor", "streak")
        self.factor[...], self.streak[...] = float(factor), int(streak)
