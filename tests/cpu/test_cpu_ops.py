"""Each scalar op and each conversion, on every dtype that it takes."""

import math

import numpy as np
import pytest
from scalar_cases import elementwise, exact_ops, load, math_inputs, pairs, samples

from adjoin.backend import MATH, call, cast, dtypes


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.ALL if dtype.wide is dtype], ids=str)
def test_exact_ops(cpu, dtype):
    cpu.check(*exact_ops(dtype))


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.int32, dtypes.uint32, dtypes.int64], ids=str)
def test_division_is_safe_in_unused_lanes(cpu, dtype):
    a, b = load(0, dtype), load(1, dtype)
    values = samples(dtype)
    for chosen in (values[values != 0], np.arange(1, 100, 7, dtype.numpy)):
        cpu.check(*elementwise(pairs(chosen), [call("quot", a, b), call("rem", a, b)]))


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_casts(cpu, source):
    targets = [dtype for dtype in dtypes.ALL if dtype is not source and dtype in cpu.backend.dtypes]
    cpu.check(*elementwise([samples(source)], [cast(load(0, source), dtype) for dtype in targets]))


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
@pytest.mark.parametrize("op", sorted(MATH - {"floor", "ceil", "trunc", "rint", "copysign", "fmod", "sqrt"}))
def test_math_is_within_three_ulp(cpu, op, dtype):
    inputs = math_inputs(op, dtype)
    got = cpu.run(*elementwise(inputs, [call(op, *(load(i, dtype) for i in range(len(inputs))))]))[-1]
    with np.errstate(all="ignore"):
        if op == "erf":
            exact = np.array([math.erf(x) for x in inputs[0]])
        else:
            exact = getattr(np, op)(*(x.astype(np.longdouble) for x in inputs))
        rounded = exact.astype(dtype.numpy)
        finite = np.isfinite(rounded)
        ulps = np.abs(got - exact)[finite] / np.spacing(np.abs(rounded[finite]))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert ulps.max() <= 3, [x[finite][ulps.argmax()] for x in inputs]
    assert (np.signbit(got) == np.signbit(rounded))[finite].all()


def test_fmod_is_exact_for_quotients_of_every_size(cpu):
    rng = np.random.default_rng(0)
    y = rng.uniform(-2, 2, 20000).astype(np.float32)
    near_multiples = (y * np.rint(2 ** np.linspace(0, 40, len(y)))).astype(np.float32)
    for x in near_multiples, np.nextafter(near_multiples, np.float32(0)), y[::-1].copy():
        got = cpu.run(*elementwise([x, y], [call("fmod", load(0, dtypes.float32), load(1, dtypes.float32))]))
        assert got[-1].tobytes() == np.fmod(x, y).tobytes()
