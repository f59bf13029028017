"""Rearranging a kernel's axes and accesses, without changing what it computes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from adjoin.backend import Access, Expr, Kernel, const, dtypes


def accesses(kernel: Kernel) -> list[Access]:
    return [node.attr for node in kernel.nodes if node.op == "load"] + [s.access for s in kernel.stores]


def runs(kernel: Kernel, axes: Sequence[int]) -> list[list[int]]:
    """`axes` in groups of neighbours that can be walked as one. Axes of one point are left out."""
    strides = {access.strides for access in accesses(kernel)}
    named = {node.attr for node in kernel.nodes if node.op == "axis"}
    groups: list[list[int]] = []
    for axis in (axis for axis in axes if kernel.shape[axis] > 1):
        outer = groups[-1][-1] if groups else None
        if (
            outer is not None
            and not named & {outer, axis}
            and all(each[outer] == each[axis] * kernel.shape[axis] for each in strides)
        ):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def regrouped(kernel: Kernel, parallel: list[list[int]], reduced: list[list[int]]) -> Kernel:
    """`kernel` with one axis for each of these `runs`."""
    groups = parallel + reduced
    if groups == [[axis] for axis in range(len(kernel.shape))]:
        return kernel
    renamed = {group[-1]: index for index, group in enumerate(groups)}

    def rename(node: Expr) -> Expr | None:
        if node.op != "axis":
            return None
        return (
            Expr("axis", node.dtype, attr=renamed[node.attr])
            if node.attr in renamed
            else const(0, dtypes.int64)
        )

    extents = tuple(math.prod(kernel.shape[axis] for axis in group) for group in groups)
    moved = kernel.rewritten(rename, lambda a: a._replace(strides=tuple(a.strides[old] for old in renamed)))
    return replace(moved, parallel=extents[: len(parallel)], reduced=extents[len(parallel) :])


def merged(kernel: Kernel) -> Kernel:
    """`kernel` with as few axes as its order of them allows."""
    axes, split = range(len(kernel.shape)), len(kernel.parallel)
    return regrouped(kernel, runs(kernel, axes[:split]), runs(kernel, axes[split:]))
