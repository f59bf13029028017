"""A moving average of a model's weights."""

import copy
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import adjoin as aj
from adjoin import Tensor
from adjoin.core.interrupts import uninterrupted
from adjoin.core.op import Composite
from adjoin.nn import Module

M = TypeVar("M", bound=Module)


@Composite
def _moving_average(*tensors: Tensor, averaged: int, decay: float) -> list[Tensor]:
    """Takes the old values, then the new. The first `averaged` of them are averaged, and the rest copied."""
    olds, news = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    news = tuple(new.astype(old.dtype) for old, new in zip(olds, news))
    return [old + (1 - decay) * (new - old) for old, new in zip(olds[:averaged], news)] + list(
        news[averaged:]
    )


class EMA(Generic[M]):
    """Keeps `module`, a frozen copy of `model` in evaluation mode whose parameters are moving averages.

    They start as the model's own. Buffers are copied, not averaged. Half precision becomes float32, in which
    small steps are not lost.
    """

    def __init__(self, model: M, decay: float = 0.999) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"EMA: decay must lie between 0 and 1, not {decay}")
        self.model, self.decay = model, decay
        self.module = copy.deepcopy(model).requires_grad_(False).eval()
        if any(p.dtype.wide is not p.dtype for p in model.parameters()):
            self.module.to(aj.float32)

    @uninterrupted
    @aj.no_grad()
    def update(self) -> None:
        """Moves the averages toward the model's parameters. Call it after each `opt.step`."""
        averages: list[Tensor] = list(self.module.parameters())
        targets = [*averages, *self.module.buffers()]
        sources = [*self.model.parameters(), *self.model.buffers()]
        if [tensor.shape for tensor in targets] != [tensor.shape for tensor in sources]:
            raise ValueError("EMA: the model's parameters or buffers have changed shape; make a new EMA")
        if targets:
            _moving_average.update(targets, *sources, averaged=len(averages), decay=self.decay)

    def state_dict(self) -> dict[str, Tensor]:
        return self.module.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.module.load_state_dict(state)
