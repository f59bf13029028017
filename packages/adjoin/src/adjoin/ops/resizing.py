"""Images at another size."""

import math
from collections.abc import Sequence

from adjoin.core.op import Composite
from adjoin.core.tensor import Tensor
from adjoin.ops.activations import statistic_type
from adjoin.ops.creation import iota
from adjoin.ops.elementwise import maximum, minimum, to_dtype, widened
from adjoin.ops.gather import gather
from adjoin.ops.shapes import as_pair, replaced
from adjoin.ops.views import broadcast_to, contiguous, expand_dims
from adjoin.ops.windows import Pair, channels_first, channels_last


def _lines(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return gather(x, broadcast_to(index, x.shape[:axis] + index.shape), batch=axis)


def _nearest(x: Tensor, axis: int, size: int) -> Tensor:
    length = x.shape[axis]
    if size % length:
        return _lines(x, axis, iota(size=size, device=x.device) * length // size)
    # Plain repetition has a gradient that is a sum, not a scatter.
    repeated = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, length, size // length))
    return repeated.reshape(replaced(x.shape, axis, size))


def _linear(x: Tensor, axis: int, size: int, align_corners: bool) -> Tensor:
    # Each source position is a fraction of integers, so that no rounding picks the wrong neighbours.
    length, steps = x.shape[axis], iota(size=size, device=x.device)
    if align_corners:
        above, below = steps * (length - 1), max(size - 1, 1)
    else:
        above, below = maximum((2 * steps + 1) * length - size, 0), 2 * size
    first = above // below
    share = (to_dtype(above - first * below, x.dtype) / below).reshape((size,) + (1,) * (x.ndim - axis - 1))
    return _lines(x, axis, first) * (1 - share) + _lines(x, axis, minimum(first + 1, length - 1)) * share


@Composite
def _interpolate(x: Tensor, *, size: Pair, mode: str, align_corners: bool) -> Tensor:
    y = widened(channels_last(x))
    for axis, length in zip((1, 2), size):
        y = _nearest(y, axis, length) if mode == "nearest" else _linear(y, axis, length, align_corners)
    return channels_first(contiguous(to_dtype(y, x.dtype)))


def interpolate(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Tensor:
    """Images `x (N, C, H, W)` at a new `size`, or scaled by a factor, in "nearest" or "bilinear" `mode`.

    A factor only sets the size, rounded down: the new pixels always span the same picture as the old.
    """
    statistic_type("interpolate", x)
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(f"interpolate: the input must be (batch, channels, height, width), not {x.shape}")
    if mode not in ("nearest", "bilinear"):
        raise ValueError(f"interpolate: mode must be 'nearest' or 'bilinear', not {mode!r}")
    if size is None and scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2
        size = [math.floor(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)]
    elif size is None or scale_factor is not None:
        raise ValueError("interpolate: give either size or scale_factor")
    return _interpolate(
        x, size=as_pair("interpolate", "size", size, 1), mode=mode, align_corners=align_corners
    )
