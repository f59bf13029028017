"""A kernel's `dot` seen as a batch of matrix products, or as a plain sum."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from adjoin.backend.expr import Expr, call, cast
from adjoin.backend.kernel import Kernel


def as_sum(node: Expr) -> Expr | None:
    """A rule for `rewrite`: a `dot` as a plain reduction, which suits products that reuse little."""
    if node.op != "dot":
        return None
    return Expr("sum", node.dtype, (call("mul", *(cast(arg, node.dtype) for arg in node.args)),))


class Side(NamedTuple):
    """An operand, and the parallel axes along which it alone varies: its rows."""

    load: Expr
    axes: list[int]
    rows: int


class Matrices:
    """The rows of the first side are the result's rows, and those of the second are its columns."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        parallel = range(len(kernel.parallel))
        a, b = kernel.reductions[0].args

        def side(load: Expr, other: Expr) -> Side:
            axes = [axis for axis in parallel if load.attr.strides[axis] and not other.attr.strides[axis]]
            return Side(load, axes, math.prod(kernel.shape[axis] for axis in axes))

        # Neighbouring threads store neighbouring columns, so those hold the innermost axis.
        self.sides = left, right = sorted([side(a, b), side(b, a)], key=lambda each: each.axes[-1:])
        self.batch_axes = [axis for axis in parallel if axis not in left.axes + right.axes]
        self.batch = math.prod(kernel.shape[axis] for axis in self.batch_axes)
        self.inner_axes = range(len(kernel.parallel), len(kernel.shape))
        self.inner = math.prod(kernel.reduced)
        self.dtype = a.dtype

    def grid(self, tile: Sequence[int]) -> list[int]:
        """The batch, and the number of tiles down and across each result."""
        return [self.batch, *(-(-side.rows // size) for side, size in zip(self.sides, tile))]

    def tiles(self, tile: Sequence[int]) -> int:
        return math.prod(self.grid(tile))

    def fills(self, tile: Sequence[int]) -> bool:
        """Whether a tile of this size is more than half full, or as small as tiles get."""
        return all(size < 2 * max(side.rows, 16) for side, size in zip(self.sides, tile))
