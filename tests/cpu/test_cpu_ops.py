"""Each scalar op and each conversion, on every dtype that it takes."""

import math

import numpy as np
import pytest
from scalar_cases import elementwise, exact_ops, load, math_inputs, pairs, samples

from adjoin.backend import MATH, call, cast, dtypes


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.ALL if dtype.wide is dtype], ids=str)
def test_exact_ops(cpu, dtype):
    cpu.check(*exact_ops(dtype))


@pytest.mark.parametrize(
    "dtype", [dtypes.int8, dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64], ids=str
)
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


def test_any_64_bits_are_divided_exactly_by_a_short_number(cpu):
    rng = np.random.default_rng(0)
    b = np.exp2(rng.uniform(0, 31, 9000)).astype(np.uint64)
    a = rng.integers(0, 2**64, len(b), np.uint64) >> rng.choice(np.uint64([0, 0, 11, 40]), len(b))
    a[:3000], a[3000:6000], a[-9:] = (a // b * b)[:3000], (a // b * b - np.uint64(1))[3000:6000], 2**64 - 1
    operands = load(0, dtypes.uint64), load(1, dtypes.uint64)
    got = cpu.run(*elementwise([a, b], [call("quot", *operands), call("rem", *operands)]))
    np.testing.assert_array_equal(got[-2:], np.divmod(a, b))


@pytest.mark.parametrize("op", ["sin", "cos", "tan"])
def test_float64_angles_next_to_a_quarter_turn(cpu, op):
    x = np.concatenate([np.arange(1, 3000), np.geomspace(3000, 2**22, 9000).round()]) * (np.pi / 2)
    got = cpu.run(*elementwise([x], [call(op, load(0, dtypes.float64))]))[-1]
    np.testing.assert_array_max_ulp(got, [*map(getattr(math, op), x)], 3)


def test_float64_powers_that_can_be_exact_are(cpu):
    cases = [(n, power, n**power) for n in range(-300, 300) for power in range(54) if abs(n**power) < 2**53]
    x, y, exact = np.array([*cases, *((n * n, 0.5, n) for n in range(3000))], np.float64).T.copy()
    got = cpu.run(*elementwise([x, y], [call("pow", load(0, dtypes.float64), load(1, dtypes.float64))]))[-1]
    np.testing.assert_array_equal(got, exact)


def test_log10_is_exact_for_powers_of_ten(cpu):
    x = np.array([float(f"1e{power}") for power in range(-300, 300)])
    got = cpu.run(*elementwise([x], [call("log10", load(0, dtypes.float64))]))[-1]
    assert got.tolist() == [*range(-300, 300)]
