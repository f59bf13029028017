"""Gradients checked against finite differences of a float64 function."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from adjoin.core.tensor import Tensor
from adjoin.testing.accuracy import Array, precise, tolerance

Terms = Callable[[Sequence[Array]], Array]
"""A scalar function, given as the terms of a sum: those that a step leaves alone then cancel exactly."""

STEP = 1e-6
"""Near the cube root of float64's epsilon, where the error of a difference is least."""
ROUNDING = 4 * float(np.finfo(np.float64).eps)
"""The error of a function, relative to its largest result."""

_ALL_UP_TO = 48
_PROBES, _PROBED_UP_TO = 6, 2**18
"""Each probe costs two evaluations of the whole function."""


def slope(function: Terms, directions: Sequence[Array | float], step: float) -> Terms:
    """The derivative of `function` along `directions`, by central differences."""

    def moved(arrays: Sequence[Array], by: float) -> Array:
        return function([x + by * d if np.any(d) else x for x, d in zip(arrays, directions)])

    return lambda arrays: (moved(arrays, step) - moved(arrays, -step)) / (2 * step)


def assert_gradient(
    gradient: Tensor, function: Terms, arrays: Sequence[Array], position: int, step: float, noise: float
) -> None:
    """Checks the gradient for `arrays[position]`, where each term's difference by `step` is good to `noise`.

    A large one is checked at a few places, and along a direction that takes in every element.
    """
    x, rng = arrays[position], np.random.default_rng(position)
    if gradient.shape != x.shape:
        raise AssertionError(f"operand {position} has shape {x.shape}, but its gradient {gradient.shape}")
    got, relative = precise(gradient.numpy()).ravel(), tolerance(gradient.dtype, "overall")

    def check(direction: Array, scale: float, where: str) -> None:
        directions = [direction.reshape(x.shape) if i == position else 0.0 for i in range(len(arrays))]
        terms = slope(function, directions, step)(arrays)
        actual, expected = (got * direction).sum(), terms.sum()
        allowed = relative * scale + noise * np.count_nonzero(terms)
        if not abs(actual - expected) <= allowed < math.inf:
            raise AssertionError(
                f"the gradient for operand {position} is {actual} {where}, not {expected} ± {allowed:.2g}"
            )

    if x.size <= _PROBED_UP_TO:
        for place in range(x.size) if x.size <= _ALL_UP_TO else [0, x.size - 1, *rng.choice(x.size, _PROBES)]:
            check(np.eye(1, x.size, place)[0], np.abs(got).max(), f"at element {place}")
    if x.size > _ALL_UP_TO:
        # With random signs, the norm of the errors is the standard deviation of their sum. Allow three.
        check(rng.choice([-1.0, 1.0], x.size), 3 * float(np.linalg.norm(got)), "along a random direction")
