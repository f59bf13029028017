"""Random programs: whatever the compiler inlines, fuses and overwrites, it must agree with NumPy."""

import os

import numpy as np
import pytest

import adjoin as aj
from adjoin.testing.reference import ReferenceBackend

PROGRAMS = int(os.environ.get("ADJOIN_TEST_PROGRAMS", "60"))
SIZES = [1, 2, 3, 4, 6, 12, 17]


class Cramped(ReferenceBackend):
    """Makes the compiler split reductions and limit kernels, at sizes that are quick to test."""

    max_buffers = 6

    def can_host(self, reduction):
        return reduction.contiguous

    def split(self, reduction):
        return min(5, reduction.length // 4)


@pytest.fixture(params=["under test", "cramped"], autouse=True)
def target(request, device):
    with aj.Device("cramped", Cramped()) if request.param == "cramped" else device:
        yield


def draw_slices(rng, shape):
    def draw(size):
        start = int(rng.integers(size))
        bounds = start, int(rng.integers(start, size)) + 1, int(rng.choice([1, 1, 2]))
        return [slice(None), slice(None), slice(*bounds), slice(None, None, -1)][rng.integers(4)]

    return tuple(map(draw, shape))


def draw_shape(rng, size):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def assigned(xp, x, key, value):
    x = x.copy()
    x[key] = value
    return x


def draw_op(rng, x, y):
    """A function of an array namespace and two arrays shaped like `x` and `y`. It may turn out not to fit."""
    axis = int(rng.integers(x.ndim)) if x.ndim else None
    axes = tuple(a for a in range(x.ndim) if rng.random() < 0.5)
    keep, key, order = bool(rng.integers(2)), draw_slices(rng, x.shape), rng.permutation(x.ndim).tolist()
    shape = draw_shape(rng, x.size)
    widths = [tuple(rng.integers(3, size=2).tolist()) for _ in x.shape]
    picks = rng.integers(x.shape[axis], size=5) if x.ndim else None
    ops = [
        lambda xp, x, y: x + y,
        lambda xp, x, y: x * xp.tanh(y),
        lambda xp, x, y: x - y.reshape(x.shape),
        lambda xp, x, y: xp.sin(x) + 0.5,
        lambda xp, x, y: x.sum(axis=axes, keepdims=keep) * 0.25,
        lambda xp, x, y: x - x.mean(axis=axes, keepdims=True),
        lambda xp, x, y: x * xp.tanh(x.max(axis=axes, keepdims=True)),
        lambda xp, x, y: x / xp.sqrt(x.var(axis=axes, keepdims=True) + 1),
        lambda xp, x, y: x[key],
        lambda xp, x, y: x.reshape(shape),
        lambda xp, x, y: xp.permute_dims(x, order),
        lambda xp, x, y: xp.broadcast_to(x, (2, *x.shape)),
        lambda xp, x, y: xp.pad(x, widths),
        lambda xp, x, y: xp.concat([x, y], axis=axis),
        lambda xp, x, y: xp.stack([x * 2, y, x], axis=axis),
        lambda xp, x, y: xp.take(x, xp.asarray(picks), axis=axis),
        lambda xp, x, y: xp.tanh(x @ y.mT),
        lambda xp, x, y: xp.tanh(x.mT @ y),
        lambda xp, x, y: assigned(xp, x, key, y[key] * 2),
        lambda xp, x, y: assigned(xp, x, key, y.mean()),
        lambda xp, x, y: assigned(xp, x, (slice(None),) * axis + (np.unique(picks),), y.mean()),
    ]
    return ops[rng.integers(len(ops))]


def draw_program(rng):
    """Input arrays, and a function of them that gives some results and a new value for each input."""
    shape = tuple(rng.choice(SIZES, size=rng.integers(1, 4)).tolist())
    inputs = [rng.standard_normal(shape) for _ in range(3)]
    values, steps = list(inputs), []
    while len(steps) < 14:
        i, j = (len(values) - 1 - min(int(rng.exponential(3)), len(values) - 1) for _ in range(2))
        op = draw_op(rng, values[i], values[j])
        try:
            value = np.asarray(op(np, values[i], values[j]))
        except (ValueError, IndexError, TypeError):
            continue
        if 0 < value.size <= 20_000 and value.ndim <= 5:
            values.append(value)
            steps.append((op, i, j))
    results = [-1, *rng.integers(len(values), size=2)]
    updates = rng.choice([i for i, value in enumerate(values) if value.shape == shape], size=3)

    def program(xp, *inputs):
        values = list(inputs)
        for op, i, j in steps:
            value = op(xp, values[i], values[j])
            values.append(np.asarray(value) if xp is np else value)
        return [values[i] for i in results], [values[i] for i in updates]

    return inputs, program


def assert_close(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_allclose(tensor.numpy(), np.asarray(array), rtol=1e-9, atol=1e-9, strict=True)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_results_and_updates_in_place_match_numpy(seed):
    arrays, program = draw_program(np.random.default_rng(seed))
    state = [aj.asarray(array) for array in arrays]

    @aj.compile
    def step():
        results, updates = program(aj, *[tensor.copy() for tensor in state])
        for tensor, update in zip(state, updates):
            tensor[...] = update
        return results

    found, expected = [], []
    for _ in range(2):
        results, arrays = program(np, *arrays)
        found += step()
        expected += results
    assert_close(found + state, expected + arrays)
    assert step.traces == 1


@pytest.mark.parametrize("seed", range(PROGRAMS // 2))
def test_gradients_match_finite_differences(seed):
    rng = np.random.default_rng(10**6 + seed)
    arrays, program = draw_program(rng)

    def loss(xp, *inputs):
        return sum(xp.sin(result).mean() for result in program(xp, *inputs)[0])

    gradient = aj.grad(lambda *inputs: loss(aj, *inputs), argnums=(0, 1, 2))
    tensors = [aj.asarray(array) for array in arrays]
    compiled = aj.compile(gradient)(*tensors)
    direction = [rng.standard_normal(array.shape) for array in arrays]
    ahead, behind = (loss(np, *[a + h * d for a, d in zip(arrays, direction)]) for h in (1e-6, -1e-6))
    slope = sum(np.sum(g.numpy() * d) for g, d in zip(compiled, direction))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-6)
    if seed % 4 == 0:
        assert_close(compiled, gradient(*tensors))
