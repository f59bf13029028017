"""Gradients checked against finite differences of a float64 function."""

import math
from collections.abc import Callable, Sequence

import numpy as np

import adjoin as aj
from adjoin.testing.accuracy import Array, precise, tolerance

Terms = Callable[[Sequence[Array]], Array]
"""A scalar function, given as the terms of a sum: those that a step leaves alone then cancel exactly."""

_ALL_UP_TO = 48
_PROBES = 6


def slope(function: Terms, directions: Sequence[Array | float], step: float) -> Terms:
    """The derivative of `function` along `directions`, by central differences."""

    def moved(arrays: Sequence[Array], by: float) -> Array:
        return function([x + by * d if np.any(d) else x for x, d in zip(arrays, directions)])

    return lambda arrays: (moved(arrays, step) - moved(arrays, -step)) / (2 * step)


def assert_gradient(
    gradient: aj.Tensor, function: Terms, arrays: Sequence[Array], position: int, step: float, noise: float
) -> None:
    """Checks the gradient for `arrays[position]`, where each term's difference by `step` is good to `noise`.

    A large one is checked at its ends, at random places, and along a direction that takes in every element.
    """
    x, rng = arrays[position], np.random.default_rng(position)
    if gradient.shape != x.shape:
        raise AssertionError(f"operand {position} has shape {x.shape}, but its gradient {gradient.shape}")
    got = precise(gradient.numpy()).ravel()
    bound = tolerance(gradient.dtype, "overall") * np.abs(got).max(initial=0)

    def check(direction: Array, where: str) -> None:
        directions = [direction.reshape(x.shape) if i == position else 0.0 for i in range(len(arrays))]
        terms = slope(function, directions, step)(arrays)
        # With random signs, the elements' errors add up as a Euclidean norm.
        allowed = bound * math.sqrt(np.count_nonzero(direction)) + noise * np.count_nonzero(terms)
        actual, expected = (got * direction).sum(), terms.sum()
        if not abs(actual - expected) <= allowed < math.inf:
            raise AssertionError(
                f"the gradient for operand {position} is {actual} {where}, not {expected} ± {allowed:.2g}"
            )

    everywhere = x.size <= _ALL_UP_TO
    for place in range(x.size) if everywhere else [0, x.size - 1, *rng.choice(x.size, _PROBES)]:
        check(np.eye(1, x.size, place)[0], f"at element {place}")
    if not everywhere:
        check(rng.choice([-1.0, 1.0], x.size), "along a random direction")
