"""The kernel IR: the two kinds of work that every backend must run.

Both say what to compute and leave loops, tiles and threads to the backend. Every size is a plain
integer of at least 1, every address is in bounds, and every buffer starts on a 16-byte boundary.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from adjoin.backend.expr import REDUCTIONS, Expr, levels, rewrite, walk
from adjoin.core.dtypes import DType

ALIGNMENT = 16


class Access(NamedTuple):
    """The element `offset + sum(position * stride)` of a kernel's buffer, with one stride for each axis."""

    buffer: int
    strides: tuple[int, ...]
    offset: int = 0


class Store(NamedTuple):
    """A result. No two points write the same element."""

    access: Access
    value: Expr


class Sweep(NamedTuple):
    """One pass over the reduced axes: all that needs only the results of earlier passes."""

    reductions: list[Expr]
    stores: list[Store]

    @property
    def roots(self) -> list[Expr]:
        """What it evaluates at each point."""
        return [arg for node in self.reductions for arg in node.args] + [store.value for store in self.stores]


@dataclass(frozen=True)
class Kernel:
    """Expressions evaluated over a grid of points, and stored.

    The axes are `parallel + reduced`, each group ordered from the largest strides to the smallest.
    Either may be empty. Points that differ along a parallel axis are independent.

    A reduction may use the results of others (a row's maximum, then its sum of exponentials). A
    store whose strides are zero along the reduced axes happens once for each parallel point; any
    other happens at every point. A kernel with a `dot` has no other reduction, and only stores of the
    first sort: its epilogue.

    Stored buffers overlap no other. One is loaded as well only to update it in place: then the load
    has the store's access and sees the old value. So that this holds for a store at every point, a backend
    sweeps the reduced axes once for each of `levels`, and no later sweep uses the load.

    The order of a reduction may depend on the kernel and the target, never on the number of threads or on
    timing. Long float sums must stay accurate (add in blocks, or pairwise).
    """

    parallel: tuple[int, ...]
    reduced: tuple[int, ...]
    buffers: tuple[DType, ...]
    stores: tuple[Store, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parallel + self.reduced

    @cached_property
    def nodes(self) -> list[Expr]:
        """Every expression once, arguments first."""
        return walk(store.value for store in self.stores)

    @cached_property
    def reductions(self) -> list[Expr]:
        """The reductions, each after those that it uses."""
        return [node for node in self.nodes if node.op in REDUCTIONS]

    @cached_property
    def tallies(self) -> list[Store]:
        """The stores of sums over parallel axes, which a backend gets only if it `welcomes` them."""
        return [store for store in self.stores if store.value.op == "tally"]

    @cached_property
    def axes(self) -> dict[Expr, frozenset[int]]:
        """The axes along which each expression varies."""
        found: dict[Expr, frozenset[int]] = {}
        for node in self.nodes:
            axes: frozenset[int] = frozenset().union(*map(found.__getitem__, node.args))
            if node.op == "axis":
                axes = frozenset([node.attr])
            elif node.op == "load":
                axes |= {axis for axis, stride in enumerate(node.attr.strides) if stride}
            elif node.op in REDUCTIONS:
                axes = frozenset(axis for axis in axes if axis < len(self.parallel))
            elif node.op == "tally":
                axes = frozenset(range(len(self.shape))) - {*node.attr}
            found[node] = axes
        return found

    @cached_property
    def levels(self) -> dict[Expr, int]:
        """For each expression, how many sweeps over the reduced axes must come before it is known."""
        return levels(self.nodes)

    def at_every_point(self, store: Store) -> bool:
        """Whether `store` moves along the reduced axes."""
        return any(store.access.strides[len(self.parallel) :])

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """The passes over the reduced axes, in order, with the stores that happen at every point."""
        level = self.levels
        sweeps = [Sweep([], []) for _ in range(max(level.values()) + 1)]
        for node in self.reductions:
            sweeps[level[node] - 1].reductions.append(node)
        for store in filter(self.at_every_point, self.stores):
            sweeps[level[store.value]].stores.append(store)
        return [sweep for sweep in sweeps if sweep.reductions or sweep.stores]

    def rewritten(
        self, rule: Callable[[Expr], Expr | None], move: Callable[[Access], Access] = lambda access: access
    ) -> "Kernel":
        """The kernel with `move` applied to each access, and `rule` to each node that is not a load."""

        def step(node: Expr) -> Expr | None:
            return Expr("load", node.dtype, node.args, move(node.attr)) if node.op == "load" else rule(node)

        values = rewrite((store.value for store in self.stores), step)
        stores = tuple(Store(move(store.access), value) for store, value in zip(self.stores, values))
        return replace(self, stores=stores)


@dataclass(frozen=True)
class Scatter:
    """`target[b, index[b, i], :] = source[b, i, :]`, or `+=`, in place and as if in order of `i`.

    The buffers, all contiguous, are `target (batch, rows, width)`, `index (batch, count)` of int64 and
    `source (batch, count, width)`. An index is below `rows`; a negative one is skipped. Half precision
    and bool are never accumulated.
    """

    dtype: DType
    batch: int
    rows: int
    count: int
    width: int
    accumulate: bool
