"""`gradcheck`, for authors of gradient rules."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.core import nest
from adjoin.core.tensor import Tensor
from adjoin.testing.accuracy import Array
from adjoin.testing.differences import ROUNDING, STEP, assert_gradient


def gradcheck(function: Callable[..., Any], *args: Any, order: int = 1) -> None:
    """Raises AssertionError unless the gradients of `function(*args)` agree with finite differences.

    Arguments and results may be nests. Every floating-point tensor among the arguments is checked, and must
    be float64. Derivatives are checked up to `order`. Each evaluation draws the same random numbers.
    """
    structure, tensors = nest.flatten(args)
    floats = [x for x in tensors if x.dtype.is_float]
    if not floats or any(x.dtype is not aj.float64 for x in floats):
        found = [x.dtype for x in tensors]
        raise TypeError(f"gradcheck: finite differences need float64 tensors, but the arguments have {found}")
    if order < 1:
        raise ValueError(f"gradcheck: order must be at least 1, not {order}")
    device = floats[0].device
    state = device.rng_state()

    def evaluate(*operands: Tensor) -> Any:
        device.set_rng_state(state)
        rest = iter(operands)
        return function(*nest.unflatten(structure, [next(rest) if x.dtype.is_float else x for x in tensors]))

    checked: Callable[..., Any] = evaluate
    for level in range(1, order + 1):
        terms = _weighted(checked)
        checked = _gradient_of(terms, len(floats))
        try:
            _compare(terms, checked, floats)
        except AssertionError as error:
            raise AssertionError(f"gradcheck: at order {level}, {error}") from None


def _weighted(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """All results in one vector, each with a random weight so that errors do not cancel."""

    def terms(*operands: Tensor) -> Tensor:
        results = [y for y in nest.flatten(function(*operands))[1] if y.dtype.is_float]
        if not results or any(y.dtype is not aj.float64 for y in results):
            raise TypeError(f"gradcheck: the results must be float64, not {[y.dtype for y in results]}")
        flat = aj.concat(results, axis=None)
        return flat * aj.asarray(np.random.default_rng(0).uniform(0.5, 2, flat.size), device=flat.device)

    return terms


def _gradient_of(terms: Callable[..., Tensor], count: int) -> Callable[..., Any]:
    return aj.grad(lambda *operands: terms(*operands).sum(), range(count))


def _compare(terms: Callable[..., Tensor], gradient: Callable[..., Any], point: list[Tensor]) -> None:
    def on_host(arrays: Sequence[Array]) -> Array:
        return terms(*[aj.asarray(array, device=x.device) for array, x in zip(arrays, point)]).numpy()

    arrays = [x.numpy() for x in point]
    # Twice the rounding of a NumPy reference, since a device's functions are a little less exact.
    noise = 2 * ROUNDING * np.abs(on_host(arrays)).max(initial=0) / STEP
    for position, found in enumerate(gradient(*point)):
        assert_gradient(found, on_host, arrays, position, STEP, noise)
