"""Optimizers. `opt.step(loss.backward())` is a whole update: there is nothing to zero."""

from adjoin.optim.adam import Adam, AdamW
from adjoin.optim.optimizer import Optimizer
from adjoin.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
