"""Each device's generator: Philox 4x32-10, as an elementwise kernel.

Its state is a tensor of the seed and the number of draws so far. An element's bits depend on those two and
on its own position, so they are the same on every backend, eager or compiled, fused or not.
"""

import math
import operator
import secrets
from typing import Any

import numpy as np

from adjoin.core import dtypes
from adjoin.core.device import Device
from adjoin.core.graph import TraceError
from adjoin.core.modes import modes, untraced
from adjoin.core.op import Op
from adjoin.core.tensor import Tensor
from adjoin.core.value import Shape, upload
from adjoin.ops.creation import iota
from adjoin.ops.elementwise import where
from adjoin.ops.kernel import builtin

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_STREAM_LENGTH = 2**44
"""The draws in each of a seed's sequences."""


def _halves(x: Any) -> tuple[Any, Any]:
    return x.astype(dtypes.uint32), (x >> 32).astype(dtypes.uint32)


@builtin
def philox(position: Any, draw: Any, seed: Any) -> Any:
    """Four random 32-bit words."""
    a, b, c, d = *_halves(position), *_halves(draw)
    key = _halves(seed)
    for _ in range(10):
        low0, high0 = _halves(a.astype(dtypes.uint64) * _MULTIPLIERS[0])
        low1, high1 = _halves(c.astype(dtypes.uint64) * _MULTIPLIERS[1])
        a, b, c, d = high1 ^ b ^ key[0], low1, high0 ^ d ^ key[1], low0
        key = key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]
    return a, b, c, d


def advanced(state: Tensor) -> Tensor:
    """For definitions: the state after one draw."""
    return state + iota(size=2, device=state.device)


def counters(state: Tensor, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """For definitions: the arguments of `philox` for each element of a draw."""
    return iota(size=math.prod(shape), device=state.device).reshape(shape), state[1], state[0]


def draw(op: Op, device: Device, *tensors: Tensor, **attrs: Any) -> Tensor:
    """Runs an op that takes the generator's state first, and gives its next state and a sample."""
    with device.lock:
        return op.update([generator(device)], *tensors, **attrs)[0]


def generator(device: Device) -> Tensor:
    with device.lock:
        if device.generator is None:
            with untraced():
                device.generator = _state(device, secrets.randbits(64))
        return device.generator


def _state(device: Device, seed: int) -> Tensor:
    state = np.array([seed % 2**64, device.rng_stream * _STREAM_LENGTH], np.uint64)
    return Tensor(upload(state.view(np.int64), dtypes.int64, device))


def restart(device: Device, seed: int) -> None:
    if modes.tracer is not None:
        raise TraceError("a compiled function cannot seed a generator; seed it before the call")
    generator(device)._become(_state(device, operator.index(seed)))


def restore(device: Device, state: Tensor) -> None:
    if not isinstance(state, Tensor) or (state.shape, state.dtype) != ((2,), dtypes.int64):
        raise TypeError("set_rng_state: expected a result of rng_state()")
    state = state.to(device)
    moved = state % _STREAM_LENGTH + device.rng_stream * _STREAM_LENGTH
    generator(device)._become(where(iota(size=2, device=device) == 1, moved, state))
