"""The tests that every row of the table goes through."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pytest

import adjoin as aj
from adjoin.core.dtypes import from_numpy
from adjoin.testing import layouts
from adjoin.testing.accuracy import Array, assert_close, precise
from adjoin.testing.differences import ROUNDING, STEP, Terms, assert_gradient, slope
from adjoin.testing.reference import ReferenceBackend
from adjoin.testing.samples import Case
from adjoin.testing.table import ROWS

Layout = Callable[[Array], aj.Tensor]

_SECOND_STEP = 1e-4
"""Near the fourth root of float64's epsilon, where the error of a second difference is least."""


def _differentiable(case: Case) -> bool:
    return case.row.order > 0 and case.sample.smooth and case.dtype.is_float


_CASES = [case for row in ROWS for case in row.cases()]
_THOROUGH = [case for case in _CASES if case.thorough]
_STRIDED = [case for case in _THOROUGH if case.sample.strided or (not case.number and case.arrays())]
_DIFFERENTIABLE = [case for case in _CASES if _differentiable(case) and (case.thorough or case.row.order > 1)]


def _each(cases: Iterable[Case]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("case", list(cases), ids=str)


def _tensors(case: Case, arrays: Sequence[Array], layout: Layout = aj.asarray) -> list[aj.Tensor]:
    """The operands on the default device, whose generator is restarted for the random ops."""
    device = aj.device(seed=0)
    needed = {case.dtype, case.sample.result, case.sample.kwargs.get("dtype")}
    needed |= {from_numpy(array.dtype) for array in arrays}
    if missing := needed - {None, *device.backend.dtypes}:
        pytest.skip(f"{device} has no {missing.pop()}")
    if case.sample.large and isinstance(device.backend, ReferenceBackend):
        pytest.skip("the reference evaluates whole grids at once")
    return [layout(array) for array in arrays]


def _leaves(case: Case, tensors: Sequence[aj.Tensor]) -> list[aj.Tensor]:
    """Makes the floating-point operands take gradients, if the case has any."""
    leaves = [tensor for tensor in tensors if tensor.dtype.is_float and _differentiable(case)]
    for leaf in leaves:
        leaf.requires_grad = True
    return leaves


def _random_like(tensors: Iterable[aj.Tensor]) -> list[Array]:
    rng = np.random.default_rng(1)
    return [np.asarray(rng.uniform(-1, 2, tensor.shape)).astype(tensor.dtype.numpy) for tensor in tensors]


def _gradients(
    results: Sequence[aj.Tensor], upstream: Sequence[aj.Tensor], leaves: Sequence[aj.Tensor]
) -> list[aj.Tensor]:
    if not leaves:
        return []
    found = aj.Gradients()
    for result, weights in zip(results, upstream):
        if result.dtype.is_float:
            found += result.backward(weights, retain_graph=True)
    return [found[leaf] if leaf in found else aj.zeros_like(leaf) for leaf in leaves]


def _weighted(case: Case, weights: Sequence[Array], power: int) -> Terms:
    def terms(arrays: Sequence[Array]) -> Array:
        return np.concatenate(
            [(precise(w) * y**power).ravel() for w, y in zip(weights, case.expected(arrays))]
        )

    return terms


def _check_values(case: Case, arrays: Sequence[Array], results: Sequence[aj.Tensor]) -> None:
    for result, expected in zip(results, case.expected(arrays), strict=True):
        assert result.dtype is case.result_type(expected)
        assert result.device is aj.device()
        assert_close(result, expected, case.row.accuracy)


def _check_gradients(case: Case, layout: Layout = aj.asarray) -> None:
    arrays = case.arrays()
    tensors = _tensors(case, arrays, layout)
    leaves = _leaves(case, tensors)
    results = case.run(tensors)
    _check_values(case, arrays, results)
    weights = _random_like(results)
    gradients = _gradients(results, [*map(layout, weights)], leaves)
    function, point = _weighted(case, weights, 1), [*map(precise, arrays)]
    noise = ROUNDING * np.abs(function(point)).max(initial=0) / STEP
    for position, gradient in zip((i for i, x in enumerate(tensors) if x.requires_grad), gradients):
        assert gradient.dtype is tensors[position].dtype
        assert_gradient(gradient, function, point, position, STEP, noise)


@_each(_CASES)
def test_values(case: Case) -> None:
    arrays = case.arrays()
    tensors = _tensors(case, arrays)
    _check_values(case, arrays, case.run(tensors))
    for tensor, array in zip(tensors, arrays):
        assert_close(tensor, array, "exact")


@_each(_DIFFERENTIABLE)
def test_gradients(case: Case) -> None:
    _check_gradients(case)


@_each(case for case in _DIFFERENTIABLE if case.row.order > 1 and not case.number and case.thorough)
def test_second_gradients(case: Case) -> None:
    """The results are squared, so that the gradient of even a linear op has a gradient."""
    arrays = case.arrays()
    tensors = _tensors(case, arrays)
    floats = [i for i, tensor in enumerate(tensors) if tensor.dtype.is_float]
    weights, directions = _random_like(case.run(tensors)), _random_like(tensors)

    def loss(*operands: aj.Tensor) -> Any:
        aj.device(seed=0)
        return sum((y * y * aj.asarray(w)).sum() for w, y in zip(weights, case.run(operands)))

    def penalty(*operands: aj.Tensor) -> Any:
        gradients = aj.grad(loss, floats)(*operands)
        return sum((g * aj.asarray(directions[i])).sum() for i, g in zip(floats, gradients))

    squares, point = _weighted(case, weights, 2), [*map(precise, arrays)]
    function = slope(squares, [precise(d) * (i in floats) for i, d in enumerate(directions)], _SECOND_STEP)
    noise = ROUNDING * np.abs(squares(point)).max() / _SECOND_STEP**2
    for position, gradient in zip(floats, aj.grad(penalty, floats)(*tensors)):
        assert_gradient(gradient, function, point, position, _SECOND_STEP, noise)


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
@_each(_STRIDED)
def test_layouts(case: Case, layout: Layout) -> None:
    if case.row.order > 1 and _differentiable(case) and layout is not layouts.broadcast:
        _check_gradients(case, layout)
        return
    arrays = case.arrays()
    tensors = _tensors(case, arrays, layout)
    if layout is layouts.broadcast:
        arrays = [np.broadcast_to(array[:1], array.shape) if array.ndim else array for array in arrays]
    _check_values(case, arrays, case.run(tensors))


@_each(case for row in ROWS for case in row.cases(empty=True))
def test_empty(case: Case) -> None:
    if _differentiable(case):
        _check_gradients(case)
    else:
        test_values(case)


@_each(case for case in _THOROUGH if case.sample.compiles and (case.sample.smooth or case.row.order > 1))
def test_compiled(case: Case) -> None:
    """One program for the op and its gradients gives what eager calls give, also when it is replayed."""

    def step(tensors: list[aj.Tensor], leaves: list[aj.Tensor], upstream: list[aj.Tensor]) -> Any:
        results = case.run(tensors)
        return [result.detach() for result in results], _gradients(results, upstream, leaves)

    compiled = aj.compile(step)
    for variant in range(2):
        arrays = case.arrays(variant)
        tensors = _tensors(case, arrays)
        leaves = _leaves(case, tensors)
        upstream = [*map(aj.asarray, _random_like(case.run(tensors)))]
        outcomes = []
        for function in step, compiled:
            aj.device(seed=0)
            outcomes.append(function(tensors, leaves, upstream))
        (_, eager_gradients), (results, gradients) = outcomes
        _check_values(case, arrays, results)
        for gradient, eager in zip(gradients, eager_gradients, strict=True):
            assert gradient.dtype is eager.dtype
            assert_close(gradient, precise(eager.numpy()))
    assert compiled.traces == 1


@_each(case for case in _THOROUGH if case.sample.compiles and not case.sample.large)
def test_meta_device(case: Case) -> None:
    arrays = case.arrays()
    with aj.device("meta"):
        tensors = _tensors(case, arrays)
        leaves = _leaves(case, tensors)
        results = case.run(tensors)
        gradients = _gradients(results, [*map(aj.ones_like, results)], leaves)
    expected = case.expected(arrays)
    assert [(y.shape, y.dtype) for y in results] == [(y.shape, case.result_type(y)) for y in expected]
    assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype) for x in leaves]
