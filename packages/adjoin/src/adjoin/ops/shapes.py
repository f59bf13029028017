"""Checks of shapes and axes that many ops share."""

import operator
from collections.abc import Sequence

from numpy.exceptions import AxisError

from adjoin.core.value import Shape


def as_shape(op: str, shape: int | Sequence[int]) -> Shape:
    sizes = integers(op, shape)
    if sizes and min(sizes) < 0:
        raise ValueError(f"{op}: shape {sizes} has a negative size")
    return sizes


def integers(op: str, values: int | Sequence[int]) -> tuple[int, ...]:
    if type(values) is int:
        return (values,)
    try:  # a test for `Sequence` is slow, so the usual kinds come first
        return tuple(map(operator.index, values if isinstance(values, (tuple, list, Sequence)) else [values]))
    except TypeError:
        raise TypeError(f"{op}: expected an integer or a sequence of integers, not {values!r}") from None


def as_axis(op: str, axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    if type(axis) is not int:
        (axis,) = integers(op, [axis])
    if not -ndim <= axis < ndim:
        # It is a ValueError, and the IndexError that the standard asks for.
        raise AxisError(f"{op}: axis {axis} is out of range for {ndim} dimensions")
    return axis % ndim


def as_axes(op: str, axes: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front. None means all."""
    if axes is None:
        return tuple(range(ndim))
    if type(axes) is int:
        return (as_axis(op, axes, ndim),)
    found = tuple([as_axis(op, axis, ndim) for axis in integers(op, axes)])
    if len(set(found)) < len(found):
        raise ValueError(f"{op}: axes {axes} name an axis twice")
    return found


def as_pair(op: str, name: str, value: int | Sequence[int], least: int) -> tuple[int, int]:
    """A setting for height and width."""
    pair = integers(op, value)
    if len(pair) not in (1, 2) or min(pair) < least:
        raise ValueError(f"{op}: {name} must be one or two integers of at least {least}, not {value}")
    return pair[0], pair[-1]


def broadcast(op: str, *shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                raise ValueError(
                    f"{op}: shapes {' and '.join(map(str, shapes))} do not broadcast: "
                    f"sizes {result[axis]} and {size} meet on axis {axis - len(result)}"
                )
            if size != 1:
                result[axis] = size
    return tuple(result)


def replaced(values: Sequence[int], axis: int, *new: int) -> tuple[int, ...]:
    """`values` with `new` in the place of one of them."""
    return (*values[:axis], *new, *values[axis + 1 :])
