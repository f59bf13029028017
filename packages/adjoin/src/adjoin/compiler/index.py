"""Index arithmetic.

All points of a kernel are numbered by one counter. A position along an axis is then a *digit* of that
counter, and an address a weighted sum of digits. Views and reshapes regroup digits, so most addresses stay
linear, and two addresses are equal exactly when they are written the same way.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adjoin.backend import Expr, call, const
from adjoin.core.dtypes import int64


class Digit(NamedTuple):
    """`counter // unit % size * weight`"""

    unit: int
    size: int
    weight: int = 1


class Computed(NamedTuple):
    """`expr * weight`, for what no digits can say. `expr` lies in `range(size)`."""

    expr: Expr
    size: int
    weight: int = 1


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The one way to write a sum of digits."""
    out: list[Digit] = []
    for digit in sorted(digits):
        if digit.size == 1 or not digit.weight:
            continue
        if (
            out
            and digit.unit == out[-1].unit * out[-1].size
            and digit.weight == out[-1].weight * out[-1].size
        ):
            out[-1] = Digit(out[-1].unit, out[-1].size * digit.size, out[-1].weight)
        else:
            out.append(digit)
    return tuple(out)


def number(value: int) -> Expr:
    return const(value, int64)


def weighted_sum(terms: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    parts = [expr if weight == 1 else call("mul", expr, number(weight)) for expr, weight in terms]
    if constant or not parts:
        parts.append(number(constant))
    total = parts[0]
    for part in parts[1:]:
        total = call("add", total, part)
    return total


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes three times as long to make
class Index:
    """An integer that depends on the point."""

    digits: tuple[Digit, ...] = ()
    computed: tuple[Computed, ...] = ()
    constant: int = 0

    @staticmethod
    def counter(size: int) -> "Index":
        return Index(merged([Digit(1, size)]))

    @staticmethod
    def of(expr: Expr, size: int) -> "Index":
        """Data as an index, forced into `range(size)`."""
        return Index(computed=(Computed(call("min", call("max", expr, number(0)), number(size - 1)), size),))

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.digits, self.computed, self.constant + other)
        return combine([self, other], [1, 1])

    def __mul__(self, factor: int) -> "Index":
        return combine([self], [factor])

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        if divisor == 1:
            return self, Index()
        high, low = [], []
        for unit, size, weight in self.digits:
            ratio = divisor // weight
            if weight % divisor == 0:
                high.append(Digit(unit, size, weight // divisor))
            elif 0 < ratio < size and divisor % weight == 0 and size % ratio == 0:
                high.append(Digit(unit * ratio, size // ratio))
                low.append(Digit(unit, ratio, weight))
            else:
                low.append(Digit(unit, size, weight))
        whole = tuple(
            [c._replace(weight=c.weight // divisor) for c in self.computed if c.weight % divisor == 0]
        )
        rest = Index(merged(low), tuple([c for c in self.computed if c.weight % divisor]), self.constant)
        lowest, highest = rest.bounds
        carry = lowest // divisor
        quotient, rest = Index(merged(high), whole, carry), rest + -carry * divisor
        if highest // divisor == carry:
            return quotient, rest
        more = Computed(call("quot", rest.expr, number(divisor)), highest // divisor - carry + 1)
        remainder = Computed(call("rem", rest.expr, number(divisor)), divisor)
        return quotient + Index(computed=(more,)), Index(computed=(remainder,))

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest value that it can have."""
        lowest = highest = self.constant
        for _, size, weight in (*self.digits, *self.computed):
            if weight < 0:
                lowest += (size - 1) * weight
            else:
                highest += (size - 1) * weight
        return lowest, highest

    @property
    def expr(self) -> Expr:
        digits = [
            (Expr("digit", int64, attr=Digit(unit, size)), weight) for unit, size, weight in self.digits
        ]
        return weighted_sum(digits + [(c.expr, c.weight) for c in self.computed], self.constant)

    def clamped(self, size: int) -> tuple["Index", list[Expr]]:
        """The nearest index in `range(size)`, and the conditions under which that is the index itself."""
        lowest, highest = self.bounds
        if lowest >= 0 and highest < size:
            return self, []
        inside = [call("le", number(0), self.expr)] if lowest < 0 else []
        inside += [call("lt", self.expr, number(size))] if highest >= size else []
        return Index.of(self.expr, size) if size > 1 else Index(), inside

    def undone(self, step: int, size: int) -> tuple["Index", list[Expr]]:
        """As `clamped`, for the `i` with `i * step == self`."""
        quotient, remainder = divmod(self, step)
        index, inside = quotient.clamped(size)
        return index, inside + remainder.clamped(1)[1]


def combine(indices: Sequence[Index], weights: Sequence[int], constant: int = 0) -> Index:
    """The weighted sum of `indices`."""
    digits: list[Digit] = []
    computed: list[Computed] = []
    for index, factor in zip(indices, weights):
        if factor:
            for unit, size, weight in index.digits:
                digits.append(Digit(unit, size, weight * factor))
            for expr, size, weight in index.computed:
                computed.append(Computed(expr, size, weight * factor))
            constant += index.constant * factor
    return Index(merged(digits), tuple(computed), constant)


def unravel(flat: Index, shape: Sequence[int], order: Sequence[int]) -> list[Index]:
    """The position of element number `flat`, counting through the axes in `order`."""
    position = [Index()] * len(shape)
    axes = [axis for axis in order if shape[axis] > 1]
    for axis in reversed(axes[1:]):
        flat, position[axis] = divmod(flat, shape[axis])
    if axes:
        position[axes[0]] = flat
    return position


def unused(digits: Iterable[Digit], size: int) -> tuple[Digit, ...] | None:
    """The digits of a counter of `size` that `digits` leave out, weighted to count densely.

    None if `digits` overlap, or cut the counter in ways that do not nest.
    """
    gaps, reached, weight = [], 1, 1
    for unit, span, _ in (*sorted(digits), Digit(size, 1)):
        if unit % reached:
            return None
        gaps.append(Digit(reached, unit // reached, weight))
        weight *= unit // reached
        reached = unit * span
    return merged(gaps)
