"""The same values laid out in memory in other ways. Results must not depend on that."""

from collections.abc import Callable

import numpy as np

import adjoin as aj
from adjoin.core.dtypes import from_numpy
from adjoin.testing.accuracy import Array


def _filler(shape: int | list[int], like: Array) -> Array:
    """What lies around the elements, and spoils a result if it is read."""
    return np.full(shape, np.nan if from_numpy(like.dtype).is_float else 99, like.dtype)


def transposed(array: Array) -> aj.Tensor:
    return aj.asarray(array.T.copy()).permute(range(array.ndim)[::-1])


def sliced(array: Array) -> aj.Tensor:
    """Every other element along the last axis, and a margin on all."""
    steps = [2 if axis == array.ndim - 1 else 1 for axis in range(array.ndim)]
    key = tuple(slice(1, 1 + size * step, step) for size, step in zip(array.shape, steps))
    whole = _filler([part.stop + 1 for part in key], array)
    whole[key] = array
    return aj.asarray(whole)[key]


def misaligned(array: Array) -> aj.Tensor:
    """Contiguous, but starting one element after an aligned address."""
    return aj.asarray(np.concatenate([_filler(1, array), array.ravel()]))[1:].reshape(array.shape)


def broadcast(array: Array) -> aj.Tensor:
    """The first slice in the place of all: the only layout that changes the values."""
    return aj.broadcast_to(aj.asarray(array[:1] if array.ndim else array), array.shape)


LAYOUTS: tuple[Callable[[Array], aj.Tensor], ...] = transposed, sliced, misaligned, broadcast
