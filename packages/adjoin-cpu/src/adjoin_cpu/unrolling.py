"""Products that no tile suits, such as depthwise convolutions, rewritten so that their loops load less.

Neighbouring results are computed together, and a short sum is written out. Equal loads are one expression,
so a filter's weight, or a pixel that several windows cover, is then loaded once.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from adjoin.backend import Access, Expr, Kernel, Store, call, const, dtypes, rewrite
from adjoin_cpu.target import Target

FEW = 4
"""A product with no more rows than this can have all of them computed together."""
_SHORT = 7


def unrolled(kernel: Kernel, vector: int, target: Target, generic: bool) -> Kernel:
    """For a kernel whose one reduction is a sum of products, with lanes along the axis `vector`."""

    def best_axis(loads: Sequence[Expr], most: int) -> tuple[int, int]:
        """How many neighbours to take, along an axis on which one of `loads` stays the same."""
        choices = [
            (copies, axis)
            for axis, extent in enumerate(kernel.parallel)
            if axis != vector and any(axis not in kernel.axes[load] for load in loads)
            for copies in range(2, most + 1)
            # The first axis is likely the batch, whose larger sizes should share their code.
            if extent % copies == 0 and not (generic and axis == 0 and extent > FEW)
        ]
        return max(choices, default=(1, 0))

    factors = kernel.reductions[0].args[0].args
    if vector >= len(kernel.parallel):  # a small tile of dot products
        (rows, down), (columns, across) = (best_axis([factor], FEW) for factor in factors)
        if down == across or rows * columns > target.registers // 2:
            return _jammed(kernel, *max((rows, down), (columns, across)))
        return _jammed(_jammed(kernel, rows, down), columns, across)
    copies, axis = best_axis(factors, min(_SHORT, target.registers // 4))
    if copies > 1 and len(kernel.reduced) > 1 and kernel.reduced[-1] <= _SHORT:
        kernel = _written_out(kernel)
    return _jammed(kernel, copies, axis)


def _jammed(kernel: Kernel, copies: int, axis: int) -> Kernel:
    """Each point does the work of so many neighbours along a parallel `axis`."""
    if copies == 1:
        return kernel
    parallel = (*kernel.parallel[:axis], kernel.parallel[axis] // copies, *kernel.parallel[axis + 1 :])
    stores = [
        Store(_moved(store.access, axis, copies, i), value)
        for i in range(copies)
        for store, value in zip(kernel.stores, _copy([s.value for s in kernel.stores], axis, copies, i))
    ]
    return replace(kernel, parallel=parallel, stores=tuple(stores))


def _written_out(kernel: Kernel) -> Kernel:
    """Each term becomes the sum of those along the last axis, which is left with one point."""
    axis, count = len(kernel.shape) - 1, kernel.reduced[-1]

    def summed(node: Expr) -> Expr | None:
        if node.op != "sum":
            return None
        terms = [_copy(node.args, axis, count, i)[0] for i in range(count)]
        return Expr("sum", node.dtype, (functools.reduce(functools.partial(call, "add"), terms),))

    return replace(kernel.rewritten(summed), reduced=(*kernel.reduced[:-1], 1))


def _moved(access: Access, axis: int, copies: int, i: int) -> Access:
    stride = access.strides[axis]
    strides = (*access.strides[:axis], stride * copies, *access.strides[axis + 1 :])
    return Access(access.buffer, strides, access.offset + i * stride)


def _copy(values: Sequence[Expr], axis: int, copies: int, i: int) -> list[Expr]:
    """`values` at the position `copies * p + i` along `axis`, where the new position is `p`."""

    def move(node: Expr) -> Expr | None:
        if node.op == "load":
            return Expr("load", node.dtype, node.args, _moved(node.attr, axis, copies, i))
        if node.op == "axis" and node.attr == axis:
            return call("add", call("mul", node, const(copies, dtypes.int64)), const(i, dtypes.int64))
        return None

    return rewrite(values, move)
