"""What is known about a kernel's int64 values: most are positions, which fit in 32 bits."""

import math
import operator
from collections.abc import Callable

from adjoin.backend.expr import Expr
from adjoin.backend.kernel import Kernel
from adjoin.core import dtypes

Range = tuple[int, int]

_ANY: Range = (-(2**63), 2**63 - 1)
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": max,
    "min": min,
}


class Integers:
    """The range of each int64 expression, and a power of two that divides it."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.ranges: dict[Expr, Range] = {}
        self.divisors: dict[Expr, int] = {}
        for node in kernel.nodes:
            if node.dtype is dtypes.int64:
                low, high = self._range(node)
                self.ranges[node] = (low, high) if _ANY[0] <= low and high <= _ANY[1] else _ANY
                self.divisors[node] = math.gcd(self._divisor(node), 16)

    def is_small(self, node: Expr) -> bool:
        """Whether `node` is an int64 that an int32 can stand for."""
        low, high = self.ranges.get(node, _ANY)
        return low > -(2**31) and high < 2**31

    def extents(self) -> list[int]:
        """How many elements into each buffer the kernel may go. An index from memory may add any number."""
        kernel = self._kernel
        elements = [1] * len(kernel.buffers)
        loads = [node for node in kernel.nodes if node.op == "load"]
        shifted = [(node.attr, sum(self.ranges[arg][1] for arg in node.args)) for node in loads]
        for access, shift in shifted + [(store.access, 0) for store in kernel.stores]:
            span = sum(max(stride, 0) * (size - 1) for stride, size in zip(access.strides, kernel.shape))
            elements[access.buffer] = max(elements[access.buffer], access.offset + span + shift + 1)
        return elements

    def _range(self, node: Expr) -> Range:
        args = [self.ranges.get(arg, _ANY) for arg in node.args]
        if node.op == "const":
            return node.attr, node.attr
        if node.op == "axis":
            return 0, self._kernel.shape[node.attr] - 1
        if node.op == "cast" and not node.args[0].dtype.is_float:
            low, high = node.args[0].dtype.limits
            return int(low), int(high)
        if node.op in _MONOTONE:
            corners = [_MONOTONE[node.op](a, b) for a in args[0] for b in args[1]]
            return min(corners), max(corners)
        if node.op == "where":
            return min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
        if node.op in ("amax", "amin"):
            return args[0]
        if node.op == "neg":
            return -args[0][1], -args[0][0]
        if node.op == "quot" and args[1][0] > 0:
            return min(args[0][0], 0), max(args[0][1], 0) // args[1][0]
        if node.op == "rem" and args[1][0] > 0:
            return (0 if args[0][0] >= 0 else -args[1][1]), args[1][1]
        return _ANY

    def _divisor(self, node: Expr) -> int:
        args = [self.divisors[arg] for arg in node.args if arg in self.divisors]
        if node.op == "const":
            return int(node.attr)
        if node.op == "mul":
            return math.prod(args)
        return math.gcd(*args) if node.op in ("add", "sub", "neg", "max", "min", "where") else 1
