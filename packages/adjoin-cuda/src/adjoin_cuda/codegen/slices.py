"""A kernel with a `dot` for each slice of an operand, as one product with their columns interleaved."""

import itertools
from dataclasses import replace

from adjoin.backend import Access, Expr, Kernel, Matrices

_COUNTS = 2, 4
"""Those that divide every tile's width."""
_SMALL = 2**26
"""The most multiplications for which a launch saved is worth more than wide stores."""


def applies(kernel: Kernel) -> bool:
    if len(kernel.reductions) not in _COUNTS or _operands(kernel) is None:
        return False
    shape = Matrices(stacked(kernel))
    left, right = shape.sides
    return bool(left.axes) and 16 < left.rows * right.rows <= _SMALL // shape.inner


def _operands(kernel: Kernel) -> tuple[Expr, list[Expr]] | None:
    """The load that the dots share and their others, if those lie evenly spaced in one buffer."""
    first, second, *_ = kernel.reductions
    which = int(first.args[0] is second.args[0])
    shared, others = first.args[1 - which], [dot.args[which] for dot in kernel.reductions]
    others.sort(key=lambda load: load.attr.offset)
    steps = {(b.attr.offset - a.attr.offset, a.attr[:2] == b.attr[:2]) for a, b in itertools.pairwise(others)}
    is_even = len(steps) == 1 and all(steps.pop())
    return (
        (shared, others)
        if is_even and all(dot.args[1 - which] is shared for dot in kernel.reductions)
        else None
    )


def stacked(kernel: Kernel) -> Kernel:
    """The slices become a last parallel axis, and each old dot a `slice`: the new one at position `attr`."""
    operands, axis = _operands(kernel), len(kernel.parallel)
    assert operands
    shared, others = operands

    def moved(access: Access, stride: int = 0) -> Access:
        return access._replace(strides=(*access.strides[:axis], stride, *access.strides[axis:]))

    offsets = [load.attr.offset for load in others]
    left = Expr("load", shared.dtype, attr=moved(shared.attr))
    right = Expr("load", shared.dtype, attr=moved(others[0].attr, offsets[1] - offsets[0]))

    def pick(node: Expr) -> Expr | None:
        if node.op != "dot":
            return None
        (own,) = (load for load in node.args if load is not left)
        return Expr(
            "slice", node.dtype, (Expr("dot", node.dtype, (left, right)),), offsets.index(own.attr.offset)
        )

    return replace(kernel.rewritten(pick, moved), parallel=(*kernel.parallel, len(others)))
