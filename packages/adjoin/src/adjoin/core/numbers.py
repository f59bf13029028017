"""Python numbers that change from call to call, as a step's count or a schedule's factor does.

A number is normally part of an op's program, and planning a program takes as long as hundreds of calls. So
once eager code has come with many, those that it does not soon repeat are sent to the device as data.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from adjoin.core.caches import BoundedCache
from adjoin.core.device import Device
from adjoin.core.dtypes import DType
from adjoin.core.modes import modes
from adjoin.core.tensor import Tensor
from adjoin.core.value import upload

PYTHON_NUMBERS = frozenset({bool, int, float})
PATIENCE = 32
"""How many programs an op gets before its new numbers count as passing."""

_recent: BoundedCache[None] = BoundedCache(64)


def is_passing(key: Hashable, programs: int) -> bool:
    """Whether to send the numbers of a call that `key` stands for, to an op with so many other programs."""
    if programs < PATIENCE or modes.tracer is not None or modes.detect_nan or key in _recent:
        return False
    _recent.store(key, None)
    return True


def as_data(number: Any, dtype: DType, device: Device) -> Tensor | None:
    """A 0-d tensor, if beside operands of `dtype` that means just what `number` does."""
    if dtype.is_float:
        fits = dtype.wide is dtype and type(number) in (int, float)
    else:
        fits = dtype.is_integer and type(number) is int and dtype.limits[0] <= number <= dtype.limits[1]
    # A larger integer may round to float32 in two ways, and a larger float overflow.
    if fits and abs(number) < 2**53 and device.has_data and dtype in device.backend.dtypes:
        return Tensor(upload(np.array(number, dtype.numpy), dtype, device))
    return None
