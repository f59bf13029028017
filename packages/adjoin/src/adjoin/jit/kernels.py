"""`aj.kernel`: users' elementwise ops, which follow the Python data that they read as `aj.compile` does."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from adjoin.backend import walk
from adjoin.jit.memo import Memo
from adjoin.ops.kernel import Elementwise, Traced
from adjoin.ops.scalar import Scalar, explore


class UserKernel(Elementwise):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._memo = Memo[Traced]()

    def _find(self, key: Hashable, args: Sequence[Any]) -> Traced:
        return self._memo.get(key, self, lambda: self._trace(args))

    def _trace(self, args: Sequence[Any]) -> Traced:
        """Equal expressions with equal derivatives give one formula, whose programs are then found again."""
        traced = super()._trace(args)
        results, key = traced.attrs["formula"].results, []
        for node in (node for node in walk(results) if node.op == "ruled"):
            slopes = explore(node.attr, [Scalar(node), *map(Scalar, node.args)])
            key += [getattr(x, "expr", x) for x in (slopes if isinstance(slopes, tuple) else [slopes])]
        found = self._traced.get(whole := (results, traced.several, *key))
        return found or self._traced.store(whole, traced)


def kernel(function: Callable[..., Any]) -> Elementwise:
    """Turns a function of scalars into an elementwise op on tensors, for every device.

    The op broadcasts and fuses, and its derivative is derived. The function may use operators, `aj`'s
    elementwise functions, other kernels and `if` on its values, and may return a tuple. Only the branch taken
    contributes to the gradient. Python numbers reach it unchanged.
    """
    return UserKernel(function)
