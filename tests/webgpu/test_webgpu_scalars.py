"""Each scalar op and each conversion, on every dtype that the device has."""

import math

import numpy as np
import pytest
from kernel_runner import Runner
from scalar_cases import elementwise, exact_ops, load, math_inputs, pairs, samples

from adjoin.backend import MATH, call, cast, dtypes
from adjoin.partial.scalars import decomposed
from adjoin.testing.reference import ReferenceBackend
from adjoin_webgpu import WebGpuBackend, linking
from adjoin_webgpu.codegen import module_text

TYPES = [dtype for dtype in dtypes.ALL if dtype in WebGpuBackend.dtypes]
INTEGERS = [dtype for dtype in TYPES if dtype.is_integer]
TINY = np.finfo(np.float32).tiny


@pytest.fixture
def runner(backend):
    return Runner(backend, generic=True)


def flushed(array):
    """Denormal numbers as zeros, which is what a GPU may make of them."""
    if array.dtype not in (np.float32, dtypes.bfloat16.numpy):
        return array
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(array) < TINY, np.copysign(np.zeros_like(array), array), array).astype(
            np.float32
        )


def assert_same(runner, work, arrays):
    with np.errstate(invalid="ignore"):
        arrays = [flushed(array).astype(array.dtype) for array in arrays]
    for got, wanted in zip(runner.run(work, arrays), runner.run(work, arrays, ReferenceBackend())):
        np.testing.assert_array_equal(flushed(got), flushed(wanted))


def random_bits(dtype, count=20_000):
    """Numbers of every size."""
    rng = np.random.default_rng(dtype.itemsize + count)
    values = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype.numpy)
    return (
        values >> rng.integers(0, 8 * dtype.itemsize, count).astype(dtype.numpy)
        if dtype.is_integer
        else values
    )


@pytest.mark.parametrize("dtype", [dtype for dtype in TYPES if dtype.wide is dtype], ids=str)
def test_exact_ops(runner, dtype):
    work, arrays = exact_ops(dtype)
    stores = tuple(store for store in work.stores if store.value.op != "sqrt")  # it may be 2 ulp off
    assert_same(runner, type(work)(work.parallel, (), work.buffers, stores), arrays)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_on_numbers_of_every_size(runner, dtype):
    x, y = (
        np.concatenate(each)
        for each in zip(pairs(samples(dtype)), [random_bits(dtype), random_bits(dtype, 20_001)[1:]])
    )
    y[(y == 0) | (x == dtype.limits[0])] = 3
    shifts = (np.arange(len(x)) % (8 * dtype.itemsize)).astype(dtype.numpy)
    a, b, by = (load(i, dtype) for i in range(3))
    values = [call(op, a, b) for op in ("quot", "rem", "mul", "add", "sub", "lt", "max")]
    assert_same(runner, *elementwise([x, y, shifts], [*values, call("shl", a, by), call("shr", a, by)]))


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts(runner, source):
    x = samples(source) if source is dtypes.bool else np.concatenate([samples(source), random_bits(source)])
    assert_same(
        runner, *elementwise([x], [cast(load(0, source), dtype) for dtype in TYPES if dtype is not source])
    )


@pytest.mark.parametrize("error", [0, 3, -3])
def test_quotients_and_remainders_are_exact(monkeypatch, error):
    """Software divides exactly, so a GPU's `error` in ulp is put in by hand."""

    def with_error(shader):
        rough = f"bitcast<f32>(bitcast<i32>(1.0 / f32(divisor)) + ({error}));"
        head, found, tail = module_text(shader).partition("1.0 / f32(divisor);")
        assert found
        return head + rough + tail

    monkeypatch.setattr(linking, "module_text", with_error)
    runner = Runner(WebGpuBackend(), generic=True)
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((2, 50_000)) * 2.0 ** rng.integers(-25, 25, (2, 50_000))).astype(np.float32)
    whole = pairs(np.arange(1, 256, dtype=np.float32))
    odd = np.arange(2**24 - 201, 2**24, dtype=np.float32)  # their quotients come closest to halfway
    any_size = [random_bits(dtypes.float32), random_bits(dtypes.float32, 20_001)[1:]]
    a, b = load(0, dtypes.float32), load(1, dtypes.float32)
    for inputs in [x, y], whole, pairs(odd), any_size:
        assert_same(runner, *elementwise(inputs, [call("div", a, b), call("fmod", a, b)]))


@pytest.mark.parametrize("op", sorted(MATH - {"floor", "ceil", "trunc", "rint", "copysign", "fmod"}))
def test_math_is_within_four_ulp(runner, op):
    inputs = [flushed(x) for x in math_inputs(op, dtypes.float32)]
    value = call(op, *(load(i, dtypes.float32) for i in range(len(inputs))))
    value = decomposed(runner.backend, value) or value
    got = runner.run(*elementwise(inputs, [value]))[-1]
    with np.errstate(all="ignore"):
        function = np.vectorize(math.erf) if op == "erf" else getattr(np, op)
        exact = function(*(x.astype(np.float64) for x in inputs))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        ulps = (np.abs(got - exact) - 2 * TINY)[finite] / np.spacing(np.abs(rounded[finite]))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert ulps.max() <= 4, [x[finite][ulps.argmax()] for x in inputs]
    assert (np.signbit(got) == np.signbit(rounded))[finite].all()
