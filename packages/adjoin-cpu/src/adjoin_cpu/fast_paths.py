"""The composite ops that run as one routine each. Their definitions make many passes over memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from adjoin.backend import External, Operand, Strides
from adjoin_cpu import scanning, sorting
from adjoin_cpu.launch import Launch
from adjoin_cpu.target import Target


class Routine(External):
    """Native work, which runs like any kernel."""

    call: Callable[[Target], Launch]


def claim(
    op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
) -> Routine | None:
    if op == "sorted_places" and inputs[0].shape[-1] <= sorting.MAX_LENGTH:
        (x,), (places,) = inputs, outputs
        sort = sorting.Sort(
            x.dtype, math.prod(x.shape[:-1]), x.shape[-1], attrs["count"], attrs["descending"]
        )
        strides = [_dense(each.shape, range(len(each.shape))) for each in (x, places)]
        return Routine(op, partial(sorting.launch, sort), (strides[0],), (strides[1],), sort.workspace)
    if op in scanning.KINDS:
        # The axes keep their order in memory, so that a scan down columns needs no transposing.
        (shape, dtype, given, _), last = inputs[0], len(inputs[0].shape) - 1
        order = sorted(range(last + 1), key=lambda axis: -given[axis] or -math.inf)
        dense, inner = _dense(shape, order), math.prod(shape[axis] for axis in order[order.index(last) + 1 :])
        scan = scanning.Scan(op, dtype, math.prod(shape[:-1]) // inner, shape[-1], inner)
        return Routine(op, partial(scanning.launch, scan), (dense,) * len(inputs), (dense,))
    return None


def _dense(shape: Sequence[int], order: Sequence[int]) -> Strides:
    """The strides with no gaps that put the axes in `order`, outermost first."""
    steps = {axis: math.prod(shape[inner] for inner in order[at + 1 :]) for at, axis in enumerate(order)}
    return tuple(steps[axis] if size > 1 else 0 for axis, size in enumerate(shape))
