"""Strides, as libraries want them."""

from collections.abc import Sequence

from adjoin.backend import Strides

WORKSPACE_ALIGNMENT = 256
CHANNELS_LAST = (0, 2, 3, 1)
MOST_ELEMENTS = 2**31 - 1
MOST_BATCHES = 65535
"""Libraries put a batch on an axis of the grid that has room for no more."""


def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> Strides:
    """The strides of an array without gaps, whose axes lie in memory in `order`, outermost first."""
    strides, size = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = size
        size *= shape[axis]
    return tuple(strides)


def span(shape: Sequence[int], strides: Strides) -> int:
    """The elements from an array's first to its last."""
    return sum((size - 1) * abs(stride) for size, stride in zip(shape, strides)) + 1


def padded(workspace: int) -> int:
    """The bytes to ask of core so that `aligned` leaves `workspace` of them."""
    return workspace and workspace + WORKSPACE_ALIGNMENT


def aligned(address: int) -> int:
    return address + -address % WORKSPACE_ALIGNMENT
