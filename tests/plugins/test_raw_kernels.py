"""`aj.raw_kernel`, on a backend whose own language is Python. tests/cuda has those in CUDA C and PTX."""

import math

import numpy as np
import pytest

import adjoin as aj
from adjoin.backend import External, RawLaunch
from adjoin.testing.reference import ReferenceBackend

SOURCE = """
def scale(x, out, factor):
    assert not np.shares_memory(x, out)
    out[:] = x * factor
def halves(low, x, high):
    low[:], high[:] = np.split(x, 2)
def count(x, out, n):
    out[0] += n
"""
scale, halves, count = (aj.raw_kernel(SOURCE, name) for name in ("scale", "halves", "count"))
ONE = {"grid": 1, "block": 1}


class PythonBackend(ReferenceBackend):
    def claim(self, op, inputs, outputs, attrs):
        if op != "raw_kernel":
            return None
        launch, scope = attrs["launch"], {"np": np}
        exec(launch.source, scope)

        def call(*buffers):
            operands = zip(buffers, [*inputs, *outputs])
            arrays = [b[: math.prod(x.shape) * x.dtype.itemsize].view(x.dtype.numpy) for b, x in operands]
            for array, zeroed in zip(arrays[len(inputs) :], launch.zeroed):
                array[:] = 0 if zeroed else 77
            scope[launch.name](
                *[arrays[a.buffer] if isinstance(a, RawLaunch.Pointer) else a for a in launch.arguments]
            )

        dense = [np.empty(x.shape, np.uint8).strides for x in outputs]
        return External(launch.name, call, (None,) * len(inputs), tuple(dense))


@pytest.fixture(scope="module")
def device_under_test():
    return aj.Device("python", PythonBackend())


def scaled(x, factor):
    return scale(x, aj.Output(x.shape, x.dtype), factor, **ONE)


@aj.custom_gradient
def tripled(x):
    return scaled(x, 3)


tripled.gradient(lambda g, out, x: scaled(g, 3))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::-2], lambda x: x[0, 1]])
def test_tensors_arrive_contiguous(mode, view):
    data = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert mode(lambda x: scaled(view(x), 2) + 1)(aj.asarray(data)).tolist() == (view(data) * 2 + 1).tolist()


def test_outputs_may_be_anywhere_among_the_arguments(mode):
    def swapped(x):
        low, high = halves(aj.Output(3, x.dtype), x, aj.Output(3, x.dtype), **ONE)
        return aj.concat([high, low])

    assert mode(swapped)(aj.arange(6)).tolist() == [3, 4, 5, 0, 1, 2]


def test_numbers_that_are_equal_but_differ_reach_the_kernel():
    signs = [aj.signbit(scaled(aj.ones(1), zero)).item() for zero in (0.0, -0.0, np.float32(0))]
    assert signs == [False, True, False]


def test_empty_tensors(mode):
    assert mode(lambda x: scale(x, aj.Output(x.shape, x.dtype), 2, grid=0, block=1))(
        aj.ones((0, 3))
    ).shape == (0, 3)
    assert mode(lambda x: count(x, aj.Output(1, aj.int32, zeroed=True), 5, **ONE))(aj.ones(0)).tolist() == [5]
    assert count(None, aj.Output(1, aj.int32, zeroed=True), 6, **ONE).tolist() == [6]


def test_a_step_with_a_custom_gradient(mode):
    weight = aj.asarray([1.0, 2.0], requires_grad=True)

    @mode
    def step():
        gradient = aj.square(tripled(weight)).sum().backward()[weight]
        with aj.no_grad():
            weight[...] = scaled(weight, 19) - gradient
        return gradient

    assert [step().tolist() for _ in range(3)] == [[18, 36]] * 3
    assert aj.grad(lambda x: mode(tripled)(x).sum())(weight).tolist() == [3, 3]


def test_a_gradient_is_never_lost_silently(mode):
    x = aj.asarray([1.0], requires_grad=True)
    y = mode(lambda x: scaled(x, 2) + x)(x)
    assert y.tolist() == [3]
    with pytest.raises(RuntimeError, match="scale: a raw kernel has no gradient"):
        y.backward()
    with pytest.raises(RuntimeError, match="scale: a raw kernel has no gradient"):
        aj.grad(aj.grad(lambda x: aj.square(tripled(x))))(x[0])


def test_other_devices():
    assert scaled(aj.ones((2, 3), device="meta"), 2).shape == (2, 3)
    with pytest.raises(aj.UnsupportedError, match="scale: device other runs no raw kernels"):
        scaled(aj.ones(2, device=aj.Device("other", ReferenceBackend())), 2)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {}, "pass an aj.Output for each result"),
        ((aj.Output(2, "float"),), {}, "dtype must be one of adjoin's"),
        ((aj.Output(2, aj.int8), np.ones(2)), {}, "not ndarray"),
        ((aj.Output(2, aj.int8),), {"grid": 0}, "grid must be one to three sizes of at least 1"),
        ((aj.Output(2, aj.int8),), {"grid": 2.5}, "grid: expected an integer"),
        ((aj.Output(2, aj.int8),), {"block": (1, 1, 1, 1)}, "block must be one to three sizes"),
    ],
)
def test_bad_calls(args, options, message):
    with pytest.raises((TypeError, ValueError), match=f"scale: .*{message}"):
        scale(aj.ones(2), *args, **ONE | options)
