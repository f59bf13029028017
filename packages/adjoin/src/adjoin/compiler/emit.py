"""From a fused group to a kernel of the IR: the counter is cut into axes, and arrays become buffers."""

import itertools
import math
from collections.abc import Container, Mapping

from adjoin.backend import ALIGNMENT, REDUCTIONS, Access, Expr, Kernel, Store, call, rewrite, walk
from adjoin.backend.expr import levels
from adjoin.compiler.fusion import Group, nested
from adjoin.compiler.index import Digit, Index, number, unused, weighted_sum
from adjoin.compiler.stages import Address, Array
from adjoin.core.dtypes import int64


def settle(group: Group, needed: Container[Array]) -> None:
    """Passes values between a group's stages directly, and keeps only the stores of `needed` arrays."""
    values: dict[Address, Expr] = {}
    for place, value in group.stores.items():
        if values:
            (value,) = rewrite([value], lambda node: values.get(node.attr) if node.op == "read" else None)
        values[place] = value
    group.stores = {place: value for place, value in values.items() if place.array in needed}
    group.writes = {array: None for array in group.writes if array in needed}


def can_overwrite(group: Group, new: Array, old: Array) -> bool:
    """Whether the kernel may store `new` in the memory of `old`, as far as its own loads go."""
    if old not in group.reads:
        return True
    (at, *others) = [place.at for place in group.stores if place.array is new]
    nodes = walk(group.stores.values())
    if others or any(node.op == "read" and node.attr.array is old and node.attr.at != at for node in nodes):
        return False
    if group.kept is None:
        return True
    # No sweep over the reduced axes may read `old` after the one that stores over it.
    level = levels(nodes)
    sweeping = {place: x for place, x in group.stores.items() if unused(place.at.digits, group.size) == ()}
    last = level[sweeping[Address(new, at)]] if Address(new, at) in sweeping else -1
    terms = [arg for node in nodes if node.op in REDUCTIONS or node.op == "tally" for arg in node.args]
    terms += sweeping.values()
    later = walk(term for term in terms if level[term] > last)
    return not any(node.op == "read" and node.attr.array is old for node in later)


class _Axes:
    """The digits of a group's counter that become the kernel's axes."""

    def __init__(self, group: Group, nodes: list[Expr]) -> None:
        loads: list[Address] = [node.attr for node in nodes if node.op == "read"]
        digits = [digit for place in loads for digit in place.at.digits]
        cuts = set(group.cuts)
        for unit, size, _ in digits + [node.attr for node in nodes if node.op == "digit"]:
            if nested(cuts | {unit, unit * size}):
                cuts |= {unit, unit * size}
        self.cuts = cuts
        ordered = sorted(cuts)
        self.digits = [Digit(low, high // low) for low, high in itertools.pairwise(ordered)]
        kept = self.strides(Index(group.kept)) if group.kept is not None else [1] * len(self.digits)
        is_reduced = {digit: not stride for digit, stride in zip(self.digits, kept)}
        self.parallel = sum(map(bool, kept))
        # A product's operands are packed anyway, so its stores decide the order of its parallel axes.
        by_stores, by_all = self._distances(list(group.stores)), self._distances([*group.stores, *loads])
        self.digits.sort(
            key=lambda d: (
                is_reduced[d],
                -(by_stores if group.product and not is_reduced[d] else by_all)[d],
                -d.unit,
            )
        )

    def _distances(self, places: list[Address]) -> dict[Digit, float]:
        """How far a step along each axis moves in memory: a geometric mean, weighted by traffic."""
        totals, weights = dict.fromkeys(self.digits, 0.0), dict.fromkeys(self.digits, 1e-9)
        for array, at in places:
            traffic = math.prod(digit.size for digit in at.digits) * array.spec.dtype.itemsize
            for digit, stride in zip(self.digits, self.strides(at)):
                if stride:
                    totals[digit] += traffic * math.log(abs(stride))
                    weights[digit] += traffic
        return {digit: totals[digit] / weights[digit] for digit in self.digits}

    def fits(self, digit: Digit) -> bool:
        return digit.unit in self.cuts and digit.unit * digit.size in self.cuts

    def strides(self, at: Index) -> list[int]:
        """The stride along each axis, from the digits that are whole axes."""
        digits = list(filter(self.fits, at.digits))
        return [
            sum(d.weight * (axis.unit // d.unit) for d in digits if d.unit <= axis.unit < d.unit * d.size)
            for axis in self.digits
        ]

    def position(self, digit: Digit) -> Expr:
        """The value of any digit, from the positions along the axes."""
        low = max(cut for cut in self.cuts if digit.unit % cut == 0)
        high = min(cut for cut in self.cuts if cut % (digit.unit * digit.size) == 0 or cut == max(self.cuts))
        strides = self.strides(Index((Digit(low, high // low),)))
        value = weighted_sum(
            (Expr("axis", int64, attr=axis), stride) for axis, stride in enumerate(strides) if stride
        )
        if digit.unit != low:
            value = call("quot", value, number(digit.unit // low))
        return value if digit.unit * digit.size == high else call("rem", value, number(digit.size))


def emit(group: Group, replaces: Mapping[Array, Array]) -> tuple[Kernel, list[tuple[Array, int]]]:
    """The group's kernel, and the array and first byte of each of its buffers.

    `replaces` gives the arrays that are stored over others, and so must share a buffer with them.
    """
    nodes = walk(group.stores.values())
    axes = _Axes(group, nodes)
    # A buffer starts at the lowest element used, so that kernels on different slices are equal.
    starts: dict[Array, int] = {}
    for array, at in [*group.stores, *(node.attr for node in nodes if node.op == "read")]:
        array, block = replaces.get(array, array), ALIGNMENT // array.spec.dtype.itemsize
        start = max(at.bounds[0], 0) // block * block
        starts[array] = min(start, starts.get(array, start))
    numbers = {array: i for i, array in enumerate(starts)}

    def access(place: Address) -> Access:
        array = replaces.get(place.array, place.array)
        return Access(numbers[array], tuple(axes.strides(place.at)), place.at.constant - starts[array])

    def finish(node: Expr) -> Expr | None:
        if node.op == "digit":
            return axes.position(node.attr)
        if node.op == "tally":
            summed = tuple(axis for axis, stride in enumerate(axes.strides(Index((node.attr,)))) if stride)
            return Expr("tally", node.dtype, node.args, summed)
        if node.op != "read":
            return None
        terms = [
            (axes.position(digit), digit.weight) for digit in node.attr.at.digits if not axes.fits(digit)
        ]
        terms += [(arg, 1) for arg in node.args]
        return Expr("load", node.dtype, (weighted_sum(terms),) if terms else (), access(node.attr))

    stores = tuple(map(Store, map(access, group.stores), rewrite(group.stores.values(), finish)))
    shape = tuple(digit.size for digit in axes.digits)
    dtypes = tuple(array.spec.dtype for array in starts)
    kernel = Kernel(shape[: axes.parallel], shape[axes.parallel :], dtypes, stores)
    return kernel, [(array, start * array.spec.dtype.itemsize) for array, start in starts.items()]
