"""Optimizers. `opt.step(loss.backward())` is a whole update: there is nothing to zero."""

from adjoin.optim import lr_scheduler
from adjoin.optim.adam import Adam, AdamW
from adjoin.optim.averaging import EMA
from adjoin.optim.optimizer import Optimizer
from adjoin.optim.rmsprop import RMSprop
from adjoin.optim.scaling import LossScaler
from adjoin.optim.sgd import SGD

__all__ = ["EMA", "SGD", "Adam", "AdamW", "LossScaler", "Optimizer", "RMSprop", "lr_scheduler"]
