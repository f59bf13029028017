"""Successive reductions as passes over the reduced axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from adjoin.backend import Expr, Kernel, Store, walk

_WORTH_KEEPING = 6
"""The number of ops from which a value is cheaper to load than to compute again."""


def is_float_sum(node: Expr) -> bool:
    return node.op == "sum" and node.dtype.is_float


def factors(reduction: Expr) -> Sequence[Expr]:
    """What to evaluate for one term: the two factors if a multiply-add takes them, else the term."""
    term = reduction.args[0]
    return term.args if is_float_sum(reduction) and term.op == "mul" else [term]


@dataclass
class Pass:
    reductions: list[Expr]
    stores: list[Store]
    keeps: list[Expr] = field(default_factory=list)
    """Values that it saves for later passes, as the exponentials of a softmax."""
    reuses: list[Expr] = field(default_factory=list)

    @property
    def roots(self) -> list[Expr]:
        terms = [term for node in self.reductions for term in factors(node)]
        return [*(store.value for store in self.stores), *terms, *self.keeps]


def passes(kernel: Kernel, most_kept: int) -> list[Pass]:
    """A pass for each level of reductions. A store at every point goes into the first that can make it."""
    found = [Pass(sweep.reductions, sweep.stores) for sweep in kernel.sweeps]
    if len(found) > 1:
        _share_values(kernel, found, most_kept)
    return found


def _share_values(kernel: Kernel, found: Sequence[Pass], most_kept: int) -> None:
    cost: dict[Expr, int] = {}
    for node in kernel.nodes:
        varies = any(axis >= len(kernel.parallel) for axis in kernel.axes[node])
        cost[node] = min(1 + sum(cost[arg] for arg in node.args), _WORTH_KEEPING) if varies else 0
    maker: dict[Expr, Pass] = {}
    kept: set[Expr] = set()
    for each in found:
        for node in walk(each.roots, lambda node: node in maker or not cost[node]):
            if node not in maker:
                if cost[node] == _WORTH_KEEPING:
                    maker[node] = each
            elif node in kept or len(kept) < most_kept:
                each.reuses.append(node)
                if node not in kept:
                    kept.add(node)
                    maker[node].keeps.append(node)
