"""Where a reduction is cut in two: one kernel for its parts, and one that combines them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from adjoin.backend import Reduction
from adjoin.core.value import Spec

SHORT_RUN = 32
"""Fewer neighbouring elements than this fill neither a cache line nor a vector."""


class Cut(NamedTuple):
    """`axis` is cut into `parts`, of which the last are shorter if they do not divide it."""

    axis: int
    parts: int
    within: Sequence[int]
    """The axes that the first kernel reduces, beginning with what is left of `axis`."""


def outline(spec: Spec, axes: Sequence[int], product: bool) -> Reduction:
    length = math.prod(spec.shape[axis] for axis in axes)
    return Reduction(spec.size // length, length, any(spec.strides[axis] == 1 for axis in axes), product)


def choose_cut(
    spec: Spec, inner: Sequence[int], product: bool = False, passed_by: bool = False
) -> Cut | None:
    """The cut for a reduction over the axes `inner`, outermost first, if it should have one."""
    axes = list(inner) if product else _without_short_run(spec, inner)
    reduction = outline(spec, axes, product)._replace(passed_by=passed_by)
    length = reduction.length
    wanted = min(spec.device.backend.split(reduction), length // 2)
    if wanted < 2:
        return Cut(axes[0], 1, axes) if len(axes) < len(inner) else None
    outer = 1
    while outer * spec.shape[axes[0]] < wanted:
        outer *= spec.shape[axes.pop(0)]
    size, ideal = spec.shape[axes[0]], wanted / outer
    near = range(max(1, math.ceil(ideal / 4)), min(size, int(ideal * 4)) + 1)
    divisors = [n for n in near if size % n == 0 and 1 < outer * n < length]
    if divisors:
        return Cut(axes[0], min(divisors, key=lambda n: abs(math.log(n / ideal))), axes)
    return None if product else Cut(axes[0], math.ceil(ideal), axes)


def _without_short_run(spec: Spec, inner: Sequence[int]) -> list[int]:
    """`inner`, less any innermost axes that lie in short runs between the results of other reductions.

    A group norm's few channels in channels-last images are such a run. Leaving them to the second kernel
    lets the first read whole rows.
    """
    axes, run = [axis for axis in inner if spec.shape[axis] > 1], 1
    while axes and spec.strides[axes[-1]] == run:
        run *= spec.shape[axes.pop()]
    is_long = math.prod(spec.shape[axis] for axis in axes) >= SHORT_RUN
    return axes if 1 < run < SHORT_RUN and is_long else list(inner)
