"""Tensors whose elements are repeated or rotated."""

import math
from collections.abc import Sequence

import numpy as np

from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape
from adjoin.ops.gather import take
from adjoin.ops.host import asarray
from adjoin.ops.joining import concat
from adjoin.ops.shapes import as_axis, as_shape, integers, replaced
from adjoin.ops.views import broadcast_to, expand_dims, narrow


@streamlined
def repeat(x: Tensor, repeats: int | Sequence[int] | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Each slice of `x` along `axis`, `repeats` times in a row. With no axis, `x` is flattened first.

    `repeats` is one count, or one for each slice. A tensor of counts has to be read, so it does not compile.
    """
    require_tensors("repeat", x)
    x, axis = (x.reshape(-1), 0) if axis is None else (x, as_axis("repeat", axis, x.ndim))
    size = x.shape[axis]
    counts = integers("repeat", repeats.tolist() if isinstance(repeats, Tensor) else repeats)
    if len(counts) not in (1, size) or min(counts, default=0) < 0:
        raise ValueError(f"repeat: axis {axis} of shape {x.shape} needs 1 or {size} counts, none negative")
    if len(counts) != 1:
        places = np.repeat(np.arange(size), np.array(counts, np.int64))
        return take(x, asarray(places, device=x.device), axis=axis)
    copies = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, size, *counts))
    return copies.reshape(replaced(x.shape, axis, size * counts[0]))


def tile(x: Tensor, repetitions: int | Sequence[int], /) -> Tensor:
    """Copies of `x` side by side: as many along each of the last axes as `repetitions` says."""
    require_tensors("tile", x)
    counts = as_shape("tile", repetitions)
    rank = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    return broadcast_to(spaced, [n for pair in pairs for n in pair]).reshape([*map(math.prod, pairs)])


@Composite
def _roll(x: Tensor, *, shifts: Shape) -> Tensor:
    for axis, (size, shift) in enumerate(zip(x.shape, shifts)):
        if shift:
            x = concat([narrow(x, axis, size - shift, shift), narrow(x, axis, 0, size - shift)], axis=axis)
    return x


def roll(x: Tensor, /, shift: int | Sequence[int], *, axis: int | Sequence[int] | None = None) -> Tensor:
    """`x` moved `shift` places along `axis`, or as if flat. What leaves at one end enters at the other."""
    require_tensors("roll", x)
    if axis is None:
        return roll(x.reshape(-1), shift, axis=0).reshape(x.shape)
    steps, axes = integers("roll", shift), [as_axis("roll", a, x.ndim) for a in integers("roll", axis)]
    if len(steps) not in (1, len(axes)):
        raise ValueError(f"roll: shift {shift} must be one number, or one for each of the axes {axis}")
    shifts = [0] * x.ndim
    for a, step in zip(axes, steps * len(axes)):
        shifts[a] = (shifts[a] + step) % (x.shape[a] or 1)
    return _roll(x, shifts=tuple(shifts))


@streamlined
def meshgrid(*vectors: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector repeated over the grid that they span. `"xy"` swaps the first two axes; `"ij"` does not."""
    require_tensors("meshgrid", *vectors)
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(f"meshgrid: expected vectors, not shapes {[x.shape for x in vectors]}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape, ones = [vectors[axis].size for axis in axes], [1] * len(axes)
    return tuple(
        broadcast_to(x.reshape(replaced(ones, axis, x.size)), shape) for x, axis in zip(vectors, axes)
    )
