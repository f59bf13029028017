"""Initial values. Each function assigns to its tensor, drawing from the generator of the tensor's device."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import adjoin as aj
from adjoin import Tensor

__all__ = ["constant_", "normal_", "ones_", "uniform_", "zero_init", "zeros_"]


class _Mode(threading.local):
    zeros_only = False


_mode = _Mode()


@contextmanager
def zero_init() -> Iterator[None]:
    """Layers built in this block keep their zeros and draw nothing: for models about to be loaded."""
    before, _mode.zeros_only = _mode.zeros_only, True
    try:
        yield
    finally:
        _mode.zeros_only = before


def is_wanted() -> bool:
    """Whether a layer that is being built should go on to `reset_parameters()`."""
    return not _mode.zeros_only


@aj.no_grad()
def _assign(tensor: Tensor, value: Tensor | float) -> Tensor:
    tensor[...] = value
    return tensor


def constant_(tensor: Tensor, value: float) -> Tensor:
    """Sets every element to `value`."""
    return _assign(tensor, value)


def zeros_(tensor: Tensor) -> Tensor:
    """Sets every element to 0."""
    return _assign(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Sets every element to 1."""
    return _assign(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Draws evenly from `a` up to `b`."""
    return _assign(
        tensor, a + (b - a) * aj.random.uniform(tensor.shape, dtype=tensor.dtype.wide, device=tensor.device)
    )


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Draws from a normal distribution."""
    return _assign(
        tensor, mean + std * aj.random.normal(tensor.shape, dtype=tensor.dtype.wide, device=tensor.device)
    )


def by_fan_in(fan_in: int, *tensors: Tensor | None) -> None:
    """The default of linear, convolutional and recurrent layers: evenly within `1 / sqrt(fan_in)` of 0."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    for tensor in tensors:
        if tensor is not None:
            uniform_(tensor, -bound, bound)
