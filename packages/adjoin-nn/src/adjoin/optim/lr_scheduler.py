"""Schedules of the learning rate, with PyTorch's names. Call `step()` after each update, or each epoch.

`step()` works inside a compiled function too. There the count and the rate are computed on the device.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import adjoin as aj
from adjoin.core.interrupts import uninterrupted
from adjoin.core.modes import is_tracing, untraced
from adjoin.optim.optimizer import Optimizer
from adjoin.optim.states import entries

__all__ = [
    "CosineAnnealingLR", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR",
    "OneCycleLR", "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip


def _descent(fraction: Any) -> Any:
    """Half a cosine wave: from 1 at 0 down to 0 at 1."""
    return (1 + (math.cos if isinstance(fraction, float) else aj.cos)(math.pi * fraction)) / 2


class LRScheduler:
    """The base of schedules. A subclass sets its attributes, calls this constructor, and writes `rate`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        # Kept in the groups, so that several schedules on one optimizer agree on where it started.
        self.base_lrs = [
            float(group.setdefault("initial_lr", group["lr"])) for group in optimizer.param_groups
        ]
        self._go_to(0)

    def rate(self, base: float, step: Any) -> Any:
        """The rate after `step` steps, for a group that started at `base`. Under `aj.compile`, a kernel."""
        raise NotImplementedError

    def step(self) -> None:
        """Moves on by one, and sets the optimizer's rates."""
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            raise ValueError(
                "step: the optimizer has gained a group; make the schedule after add_param_group"
            )
        if is_tracing():
            self._step_on_device()
        else:
            self._go_to(self.last_epoch + 1)

    @property
    def last_epoch(self) -> int:
        """The number of steps so far."""
        return int(self._count) if self._known is None else self._known

    def _go_to(self, step: int, rates: Sequence[float] = ()) -> None:
        groups = self.optimizer.param_groups
        for group, rate in zip(groups, rates or [self.rate(base, step) for base in self.base_lrs]):
            group["lr"] = rate
        self._count = aj.asarray(step, device=groups[0].rate.device)
        self._known: int | None = step  # saves waiting for the device

    def _step_on_device(self) -> None:
        groups = self.optimizer.param_groups
        for group in groups:  # the model may have moved since the schedule was made
            group.follow()
        if self._count.device is not groups[0].rate.device:
            with untraced():
                self._count = self._count.to(groups[0].rate.device)
        self._count += 1
        self._known = None
        # A device's integers are not Python's: `2 ** -step` would be 0, and `2 ** step` would overflow.
        count = self._count.astype(
            aj.float64 if aj.float64 in self._count.device.backend.dtypes else aj.float32
        )
        for group, base in zip(groups, self.base_lrs):
            group["lr"] = aj.kernel(lambda step, base: self.rate(base, step))(count, base)

    def get_last_lr(self) -> list[float]:
        """Each group's rate."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs), "lrs": self.get_last_lr()}

    @uninterrupted
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues a schedule that was built with the same arguments."""
        step, bases = entries(self, state, "last_epoch", "base_lrs")
        step, bases = int(step), [float(base) for base in bases]
        # A compiled step works out its rates on the device, which may round them otherwise than `rate` does.
        rates = [float(rate) for rate in state.get("lrs") or ()]
        for count in len(bases), len(rates or bases):
            if count != len(self.base_lrs):
                raise ValueError(
                    f"load_state_dict: the state is for {count} groups, not {len(self.base_lrs)}"
                )
        self.base_lrs = bases
        self._go_to(step, rates)


def _positive(schedule: LRScheduler, name: str, steps: int) -> int:
    if steps < 1:
        raise ValueError(f"{type(schedule).__name__}: {name} must be at least 1, not {steps}")
    return steps


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. To step inside `aj.compile`, it must suit `aj.kernel`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Any], Any]) -> None:
        if not callable(lr_lambda):
            raise TypeError(f"LambdaLR: give one function for all groups, not a {type(lr_lambda).__name__}")
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def rate(self, base: float, step: Any) -> Any:
        return base * self.lr_lambda(step)


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = _positive(self, "step_size", step_size), float(gamma)
        super().__init__(optimizer)

    def rate(self, base: float, step: Any) -> Any:
        return base * self.gamma ** (step // self.step_size)


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class LinearLR(LRScheduler):
    """A warm-up: the rate's factor goes from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = _positive(self, "total_iters", total_iters)
        super().__init__(optimizer)

    def rate(self, base: float, step: Any) -> Any:
        done = min(step / self.total_iters, 1.0)
        return base * (self.start_factor + (self.end_factor - self.start_factor) * done)


class CosineAnnealingLR(LRScheduler):
    """A cosine wave that reaches `eta_min` after `T_max` steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = _positive(self, "T_max", T_max), eta_min
        super().__init__(optimizer)

    def rate(self, base: float, step: Any) -> Any:
        return self.eta_min + (base - self.eta_min) * _descent(step / self.T_max)


class OneCycleLR(LRScheduler):
    """Up from `max_lr / div_factor` for `pct_start` of the steps, then down to `final_div_factor` below that.

    The rate stays at its last value after `total_steps`, which defaults to `epochs * steps_per_epoch`. Unlike
    PyTorch's, it leaves the momentum alone.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int = 0,
        steps_per_epoch: int = 0,
        pct_start: float = 0.3,
        *,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        if not 0 <= pct_start < 1:
            raise ValueError(f"OneCycleLR: pct_start must be from 0 up to 1, not {pct_start}")
        total_steps = epochs * steps_per_epoch if total_steps is None else total_steps
        self.peak, self.end = pct_start * total_steps - 1, _positive(self, "total_steps", total_steps) - 1
        self.div_factor, self.final_div_factor = div_factor, final_div_factor
        groups = optimizer.param_groups
        tops = max_lr if isinstance(max_lr, Sequence) else [max_lr] * len(groups)
        if len(tops) != len(groups):
            raise ValueError(f"OneCycleLR: max_lr has {len(tops)} rates for {len(groups)} groups")
        for group, top in zip(groups, tops):
            group["initial_lr"] = top / div_factor
        super().__init__(optimizer)

    def rate(self, base: float, step: Any) -> Any:
        top, last = base * self.div_factor, base / self.final_div_factor
        if self.peak > 0 and step < self.peak:
            return top + (base - top) * _descent(step / self.peak)
        return last + (top - last) * _descent(min((step - self.peak) / (self.end - self.peak), 1.0))


class SequentialLR(LRScheduler):
    """One schedule after another, such as a warm-up and a decay. Each counts from its milestone."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(milestones) != len(schedulers) - 1 or list(milestones) != sorted(milestones):
            raise ValueError("SequentialLR: give a milestone between each two schedules, in rising order")
        self.phases = list(zip([0, *milestones], schedulers))
        super().__init__(optimizer)

    def rate(self, base: float, step: Any) -> Any:
        for start, schedule in self.phases[:0:-1]:
            if step >= start:
                return schedule.rate(base, step - start)
        return self.phases[0][1].rate(base, step)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the steps in `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer)

    def rate(self, base: float, step: Any) -> Any:
        for milestone in self.milestones:
            if step < milestone:
                break
            base *= self.gamma
        return base


class ReduceLROnPlateau:
    """Multiplies the rate by `factor` once a metric has not improved for more than `patience` steps.

    `step(metric)` reads the metric, so it belongs outside compiled functions. To count, a gain must exceed
    `threshold` times the best so far.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        *,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        if mode not in ("min", "max") or not 0 <= factor < 1:
            raise ValueError("ReduceLROnPlateau: mode must be 'min' or 'max', and factor from 0 up to 1")
        self.optimizer, self.factor, self.patience, self.threshold = optimizer, factor, patience, threshold
        self.cooldown, self.min_lr, self.sign = cooldown, min_lr, 1 if mode == "min" else -1
        self.best, self.num_bad_epochs, self.cooldown_counter = self.sign * math.inf, 0, 0

    def step(self, metric: float | aj.Tensor) -> None:
        """Takes the latest value of the metric."""
        value = float(metric)
        is_better = self.sign * value < self.sign * self.best * (1 - self.sign * self.threshold)
        self.best = value if is_better else self.best
        self.num_bad_epochs = 0 if is_better or self.cooldown_counter else self.num_bad_epochs + 1
        self.cooldown_counter = max(0, self.cooldown_counter - 1)
        if self.num_bad_epochs > self.patience:
            for group in self.optimizer.param_groups:
                rate = float(group["lr"])
                group["lr"] = min(rate, max(rate * self.factor, self.min_lr))
            self.num_bad_epochs, self.cooldown_counter = 0, self.cooldown

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "bad": self.num_bad_epochs, "cooldown": self.cooldown_counter}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues a schedule with the same arguments. The rate itself is in the optimizer's state."""
        self.best, self.num_bad_epochs, self.cooldown_counter = entries(
            self, state, "best", "bad", "cooldown"
        )
