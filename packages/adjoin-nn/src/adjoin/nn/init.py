"""Initial values. Each function assigns to its tensor, drawing from the generator of the tensor's device."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import adjoin as aj
from adjoin import Tensor

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_",
    "ones_", "orthogonal_", "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zero_init",
    "zeros_",
]  # fmt: skip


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


@aj.kernel
def _inverse_erf(y: Any) -> Any:
    # Winitzki's estimate has three digits, and each of Newton's steps doubles them.
    logarithm = aj.log1p(-y * y)
    half = 2 / (math.pi * 0.147) + logarithm / 2
    x = aj.copysign(aj.sqrt(aj.maximum(aj.sqrt(half * half - logarithm / 0.147) - half, 0)), y)
    for _ in range(3):
        x = x - (aj.erf(x) - y) * aj.exp(x * x) * (math.sqrt(math.pi) / 2)
    return x


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Draws from the part of a normal distribution that lies between the values `a` and `b`."""
    if not (std > 0 and a < b and a - 3 * std <= mean <= b + 3 * std):
        raise ValueError(
            f"trunc_normal_: needs std > 0 and a < b, with the mean at most 3 std outside them, "
            f"not mean={mean}, std={std}, a={a}, b={b}"
        )
    edge = 1 - 2.0**-23  # the inverse of 1 is infinite
    low, high = (min(max(math.erf((bound - mean) / std / math.sqrt(2)), -edge), edge) for bound in (a, b))
    shares = aj.random.uniform(tensor.shape, dtype=tensor.dtype.wide, device=tensor.device)
    return _assign(
        tensor, aj.clip(mean + std * math.sqrt(2) * _inverse_erf(low + (high - low) * shares), a, b)
    )


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The scale of weights that makes up for a nonlinearity. `param` is the slope of "leaky_relu"."""
    gains = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4, "sigmoid": 1.0, "linear": 1.0}
    gains["leaky_relu"] = math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    gains |= {f"conv{kind}{rank}d": 1.0 for kind in ("", "_transpose") for rank in (1, 2)}
    if nonlinearity not in gains:
        raise ValueError(
            f"calculate_gain: nonlinearity must be one of {', '.join(gains)}, not {nonlinearity!r}"
        )
    return gains[nonlinearity]


def _fans(op: str, tensor: Tensor) -> tuple[int, int]:
    """For a weight `(out, in, ...)`: the inputs that each output reads, and the outputs of each input."""
    if tensor.ndim < 2:
        raise ValueError(f"{op}: the tensor must be (out, in, ...), not {tensor.shape}")
    window = math.prod(tensor.shape[2:])
    return tensor.shape[1] * window, tensor.shape[0] * window


def _xavier_std(op: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_fans(op, tensor)), 1))


def _kaiming_std(op: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"{op}: mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(_fans(op, tensor)[mode == "fan_out"], 1))


def _evenly(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Draws evenly, with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _evenly(tensor, _xavier_std("xavier_uniform_", tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """As `xavier_uniform_`, from a normal distribution."""
    return normal_(tensor, std=_xavier_std("xavier_normal_", tensor, gain))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Draws evenly, with a deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return _evenly(tensor, _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """As `kaiming_uniform_`, from a normal distribution."""
    return normal_(tensor, std=_kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Draws orthonormal rows, or columns if those are fewer, times `gain`. The host orthogonalises them."""
    columns, _ = _fans("orthogonal_", tensor)
    shape = len(tensor), columns
    if not tensor.device.has_data or not tensor.size:
        return tensor
    tall = aj.random.normal((max(shape), min(shape)), dtype=tensor.dtype.wide, device=tensor.device)
    q, r = np.linalg.qr(tall.numpy().astype(np.float64))
    q = gain * q * np.sign(np.diagonal(r))  # without the signs, QR would favour some matrices
    values = (q if q.shape == shape else q.T).reshape(tensor.shape)
    return _assign(tensor, aj.asarray(values, dtype=tensor.dtype, device=tensor.device))


def eye_(tensor: Tensor) -> Tensor:
    """Makes a matrix the identity, as far as its shape allows."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: the tensor must be a matrix, not {tensor.shape}")
    return _assign(tensor, aj.eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Makes a convolution's weight pass on as many channels of each group as it can, unchanged."""
    if tensor.ndim < 3 or groups < 1 or len(tensor) % groups:
        raise ValueError(f"dirac_: the tensor {tensor.shape} must be (out, in, window...) in {groups} groups")
    out, channels, *window = tensor.shape
    identity = aj.eye(out // groups, channels, dtype=tensor.dtype, device=tensor.device)
    centers = aj.concat([identity] * groups).reshape(out, channels, *[1] * len(window))
    return _assign(tensor, aj.pad(centers, [(0, 0), (0, 0), *[(n // 2, (n - 1) // 2) for n in window]]))


def by_fan_in(fan_in: int, *tensors: Tensor | None) -> None:
    """The default of linear, convolutional and recurrent layers: evenly within `1 / sqrt(fan_in)` of 0."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    for tensor in tensors:
        if tensor is not None:
            uniform_(tensor, -bound, bound)
