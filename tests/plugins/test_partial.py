"""Backends that lack some of the IR: decomposition, the error, and the host as a fallback."""

import itertools
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.backend import dtypes
from adjoin.nn import functional as F
from adjoin.testing import test_ops as suite
from adjoin.testing.accuracy import assert_close
from adjoin.testing.reference import ReferenceBackend
from adjoin.testing.table import ROWS

PartialBackend = runpy.run_path(str(Path(__file__).with_name("partial_backend.py")))["PartialBackend"]

DECOMPOSED = """abs acos acosh argmax asinh atanh bitwise_invert bitwise_xor ceil copysign cosh erf exp floor
hypot less_equal log10 matmul max maximum min minimum negative not_equal prod round scatter_add setitem sinh
pow sin subtract sum tan trunc"""


def lacking(*ops):
    """A device with all dtypes but not `ops`."""

    class Lacking(PartialBackend):
        dtypes = ReferenceBackend.dtypes

        def supports(self, op, dtype):
            return op not in ops

        def link(self, program, fixed):
            assert not {node.op for step in program.steps for node in step.work.nodes} & {*ops}
            return ReferenceBackend.link(self, program, fixed)

    return aj.Device("lacking", Lacking())


@pytest.fixture(scope="module")
def partial():
    return aj.Device("partial", PartialBackend())


def cases(name, *kinds):
    (row,) = (row for row in ROWS if row.name == name)
    found = [case for case in row.cases() if case.dtype in kinds and not case.sample.large]
    assert found
    return found


@pytest.mark.parametrize("name", DECOMPOSED.split())
def test_an_elementwise_backend_with_few_ops_runs_the_others(partial, name):
    with partial:
        for case in cases(name, aj.float32, aj.int32)[:3]:
            suite.test_values(case)


@pytest.mark.parametrize(
    "name", ["acosh", "asinh", "atanh", "ceil", "copysign", "cosh", "hypot", "round", "sinh"]
)
def test_float64_functions_are_decomposed_too(name):
    with lacking(name, "rint"):
        for case in cases(name, aj.float64):
            suite.test_values(case)


def test_random_numbers_are_the_same_without_unsigned_integers(partial):
    def draws(device):
        with aj.device(device, seed=3):
            spans = [(0, 10), (-(2**62), 2**62 + 12345), (-(2**63), 2**63 - 1), (7, 2**61)]
            found = [aj.random.uniform(50), aj.random.permutation(9)]
            return [x.tolist() for x in found + [aj.random.randint(*span, 200) for span in spans]]

    assert draws(partial) == draws(aj.device())


@pytest.mark.parametrize("dtype", [aj.int8, aj.uint16, aj.uint32, aj.uint64], ids=str)
def test_a_kernel_may_use_integer_types_that_the_backend_lacks(partial, dtype):
    @aj.kernel
    def mix(x, y):
        a, b = x.astype(dtype), y.astype(dtype)
        results = (
            a * b - a,
            a // b,
            a % b,
            a >> (b & 7),
            a << (b & 7),
            ~a,
            max(a, b),
            aj.minimum(a, b),
            a <= b,
        )
        return tuple(each.astype(aj.int64) for each in results)

    edges = np.array([0, 1, 2, 7, 127, 128, 65535, 2**31, 2**32 - 1, 2**63 - 1, -(2**63), -2, -1])
    got, expected = (
        [x.tolist() for x in mix(aj.asarray(edges, device=on), aj.asarray(edges[:, None], device=on))]
        for on in (partial, lacking())
    )
    assert got == expected


def test_a_cnn_trains_as_on_a_whole_backend(partial, mode):
    def losses(device):
        with aj.device(device, seed=0):
            layers = nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(27, 4)
            model, x, y = nn.Sequential(*layers), aj.random.normal((5, 1, 8, 8)), aj.random.randint(0, 4, 5)
        opt = optim.AdamW(model.parameters(), lr=0.05)

        @mode
        def step():
            loss = F.cross_entropy(model(x), y)
            opt.step(loss.backward())
            return loss

        return [step().item() for _ in range(3)]

    np.testing.assert_allclose(losses(partial), losses(aj.device()), rtol=1e-4)


class Narrow(ReferenceBackend):
    """It runs each step as late as `after` allows, so that a missing dependency shows."""

    max_buffers = 3

    def link(self, program, fixed):
        assert all(len(step.buffers) <= self.max_buffers for step in program.steps)
        order = {}

        def visit(number):
            if number not in order:
                for earlier in reversed(program.steps[number].after):
                    visit(earlier)
                order[number] = program.steps[number]

        for number in reversed(range(len(program.steps))):
            visit(number)
        return super().link(replace(program, steps=tuple(order.values())), fixed)


def test_an_op_may_have_more_operands_than_a_kernel_has_buffers(mode):
    @aj.kernel
    def weighed(*terms):
        return sum(x.astype(aj.float64) * (i + 1) for i, x in enumerate(terms))

    rng = np.random.default_rng(0)
    shapes = itertools.cycle([(3, 5), (), (5,), (3, 1)])
    arrays = [np.asarray(rng.integers(-99, 99, next(shapes))).astype(dtype.numpy) for dtype in dtypes.ALL]
    with aj.Device("narrow", Narrow()):
        tensors = [aj.flip(aj.asarray(np.flip(array))) for array in arrays]
        got = mode(lambda terms: [weighed(*terms), weighed(*terms[:8]), weighed(*terms[2:7])])(tensors)
    for result, terms in zip(got, [arrays, arrays[:8], arrays[2:7]]):
        expected = sum(x.astype(np.float64) * (i + 1) for i, x in enumerate(terms))
        np.testing.assert_array_equal(result.numpy(), expected)


@pytest.mark.parametrize("name", ["batch_norm", "concat", "cross_entropy", "layer_norm", "lstm", "where"])
def test_three_buffers_are_enough(name):
    with aj.Device("narrow", Narrow()):
        (case, *_) = cases(name, aj.float32)
        suite.test_gradients(case)
        suite.test_compiled(case)


def test_the_error_names_the_op_the_dtype_and_the_backend(partial, mode):
    x = aj.asarray([7.5], device=partial)
    with pytest.raises(
        aj.UnsupportedError, match=r"remainder: device partial cannot run fmod on float32.*allow_host"
    ):
        mode(lambda x: x % 2)(x)


@pytest.mark.parametrize("dtype", [aj.uint8, aj.uint32, aj.uint64, aj.float64], ids=str)
def test_no_result_has_a_dtype_that_the_backend_lacks(partial, mode, dtype):
    x = aj.asarray([7.5, 2], device=partial).astype(aj.int32)
    for operand in x, x[:0]:
        with pytest.raises(aj.UnsupportedError, match=f"astype: device partial has no {dtype};"):
            mode(lambda x: (x + 1).astype(dtype))(operand)
    with aj.allow_host_fallback():
        assert mode(lambda x: x.astype(dtype))(x[::-1]).tolist() == [2, 7]


def test_the_host_runs_only_what_is_missing_and_only_while_allowed(partial, mode):
    total = aj.zeros(2, device=partial)

    @mode
    def step(x):
        total[...] += (x @ x % 4).sum(0)

    x = aj.asarray([[1.0, 2.0], [3.0, 4.0]], device=partial)
    with aj.allow_host_fallback() as runs:
        step(x)
        with aj.allow_host_fallback() as inner:
            step(x)
        assert (x + 1).sum().item() == 14
    assert (runs.total(), inner.total()) == (2, 1) and all("remainder" in ops for ops in runs)
    with pytest.raises(aj.UnsupportedError):
        step(x)
    assert total.tolist() == [12, 8]


@pytest.mark.parametrize("name", ["conv2d", "embedding", "flip", "layer_norm", "max_pool2d", "sort"])
def test_the_host_lends_a_dtype(name):
    backend = ReferenceBackend()
    backend.dtypes -= {dtypes.float32}
    (case, *_), device = cases(name, aj.float32), aj.Device("other", backend)

    arrays = case.arrays()
    with aj.allow_host_fallback() as runs:
        tensors = [aj.asarray(array, device=device) for array in arrays]
        got = aj.compile(lambda tensors: case.run(tensors)[0])(tensors)
        assert_close(got, case.expected(arrays)[0])
    assert runs
