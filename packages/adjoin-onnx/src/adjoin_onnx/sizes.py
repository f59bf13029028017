"""Numbers that depend on the free axes.

A function is traced at several sizes, and the traces are translated together. A number that differs between
them is a `Size`: its value in each trace. Rules compute with one as with an int.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any


class ExportError(RuntimeError):
    """Something in a model cannot be expressed in ONNX."""


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], "Dim"]:
    return lambda a, b: each(function, b, a) if reflected else each(function, a, b)


@dataclass(frozen=True)
class Size:
    """Two sizes are equal if they are in every trace, and none is equal to a plain number."""

    values: tuple[Any, ...]

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)


Dim = int | Size
Dims = tuple[Dim, ...]


def joined(values: Sequence[Any]) -> Any:
    """The number that has these values in the traces."""
    return values[0] if len(set(map(repr, values))) == 1 else Size(tuple(values))


def values_of(*numbers: Any) -> list[tuple[Any, ...]]:
    """For each trace, the values of `numbers`."""
    count = max((len(n.values) for n in numbers if isinstance(n, Size)), default=1)
    return [tuple(n.values[i] if isinstance(n, Size) else n for n in numbers) for i in range(count)]


def each(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function` of `numbers`, trace by trace."""
    return joined([function(*values) for values in values_of(*numbers)])


def product(dims: Sequence[Dim]) -> Any:
    return each(lambda *sizes: math.prod(sizes), *dims)


def is_fixed(*numbers: Any) -> bool:
    return not any(isinstance(n, Size) for n in numbers)


Polynomial = dict[tuple[str, ...], Fraction]
"""The coefficient of each product of distinct free axes."""


def fit(size: Size, traces: Sequence[Mapping[str, int]]) -> Polynomial | None:
    """The polynomial that gives `size` in every trace, if one does.

    The first traces are all combinations of two sizes for each axis, and decide it. The others test it.
    """
    if not all(map(math.isfinite, size.values)):
        return None

    def solve(names: Sequence[str], first: int) -> Polynomial:
        if not names:
            return {(): Fraction(size.values[first])}
        second = first + 2 ** (len(names) - 1)
        a, b = traces[first][names[0]], traces[second][names[0]]
        at_a, at_b = solve(names[1:], first), solve(names[1:], second)
        slopes = {term: (at_b[term] - at_a[term]) / (b - a) for term in at_a}
        return {(names[0], *term): slope for term, slope in slopes.items()} | {
            term: at_a[term] - a * slope for term, slope in slopes.items()
        }

    found = {term: factor for term, factor in solve(list(traces[0]), 0).items() if factor}
    holds = all(
        value == sum(factor * math.prod(map(trace.__getitem__, term)) for term, factor in found.items())
        for value, trace in zip(size.values, traces)
    )
    return found if holds else None


def described(size: Size, traces: Sequence[Mapping[str, int]]) -> str:
    """For errors: the values of `size`, each with the sizes of just the axes that it depends on."""

    def cases(names: Sequence[str]) -> list[tuple[tuple[int, ...], str]]:
        return sorted({(tuple(t[name] for name in names), repr(n)) for t, n in zip(traces, size.values)})

    names = list(traces[0])
    for name in traces[0]:
        rest = [other for other in names if other != name]
        if len(dict(cases(rest))) == len(cases(rest)):
            names = rest
    return ", ".join(f"{n} at {' and '.join(map('{} {}'.format, names, at))}" for at, n in cases(names))
