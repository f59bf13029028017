"""Sorting and scans, which the CPU runs as routines of its own, against NumPy."""

import numpy as np
import pytest
from sort_cases import keys, order_of

from adjoin.backend import Operand, dtypes
from adjoin_cpu.codegen import generate
from adjoin_cpu.jit import object_code
from adjoin_cpu.target import named


def operand(array):
    strides = tuple(stride // array.itemsize * (size > 1) for stride, size in zip(array.strides, array.shape))
    return Operand(array.shape, dtypes.from_numpy(array.dtype), strides)


def claimed(backend, op, inputs, result, **attrs):
    return backend.claim(op, [*map(operand, inputs)], [operand(result)], attrs)


def run(cpu, op, inputs, result, **attrs):
    work = claimed(cpu.backend, op, inputs, result, **attrs)
    assert work.inputs == tuple(operand(x).strides for x in inputs)
    assert work.outputs == (operand(result).strides,)
    arrays = [x.ravel("K") for x in (*inputs, result)] + [np.empty(work.workspace, np.uint8)] * bool(
        work.workspace
    )
    flat = cpu.run(work, arrays)[len(inputs)]
    return np.lib.stride_tricks.as_strided(flat, result.shape, result.strides)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.parametrize(
    ("rows", "length", "count"),
    [
        (70, 1, 1),
        (99, 5, 5),
        (40, 77, 3),
        (40, 77, 30),
        (5, 999, 40),
        (37, 129, 100),
        (2, 5001, 5001),
        (2, 5001, 700),
    ],
)
def test_sorting(generic, dtype, rows, length, count):
    x = keys(dtype, (rows, length))
    for descending in False, True:
        got = run(
            generic,
            "sorted_places",
            [x],
            np.empty((rows, count), np.int64),
            count=count,
            descending=descending,
        )
        np.testing.assert_array_equal(got, order_of(x, descending)[:, :count])


@pytest.mark.parametrize("low_bits", [3, 20, 40, 62])
def test_sorting_wide_keys_whose_top_bits_tell_little(generic, low_bits):
    x = np.random.default_rng(0).integers(0, 2**low_bits, (3, 5000))
    x[1, ::1000], x[2, ::2] = 2**62, x[2, 1::2] ^ 1
    got = run(generic, "sorted_places", [x], np.empty_like(x), count=5000, descending=False)
    np.testing.assert_array_equal(got, np.argsort(x, kind="stable"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.int64])
@pytest.mark.parametrize("shape", [(300, 1, 1), (70, 201, 1), (50, 40, 3), (2, 30, 2051)])
def test_scans(generic, dtype, shape):
    rng = np.random.default_rng(0)
    x, factors = (rng.uniform(-3, 3, shape).astype(dtype).swapaxes(1, 2) for _ in range(2))
    wide = np.float64 if x.dtype.kind == "f" else dtype
    for op, reference in ("running_sums", np.cumsum), ("running_products", np.cumprod):
        expected = reference(x, -1, wide).astype(dtype)
        np.testing.assert_array_equal(run(generic, op, [x], np.empty_like(x)), expected)
    if wide is np.float64:
        factors, expected = factors / 3, x.astype(wide)
        for i in range(1, x.shape[-1]):
            expected[..., i] += expected[..., i - 1] * factors[..., i]
        got = run(generic, "linear_recurrence", [x, factors], np.empty_like(x))
        np.testing.assert_allclose(got, expected, rtol=np.finfo(dtype).eps, atol=1e-14)


@pytest.mark.parametrize("shape", [(3, 5), (3, 500)])
def test_routines_compile_for_arm(host, shape):
    x, target = np.zeros(shape, np.float32), named("neon")
    sort = claimed(host.backend, "sorted_places", [x], x.astype(np.int64), count=shape[1], descending=False)
    for work in sort, *(claimed(host.backend, "running_sums", [each], each) for each in (x, x.T)):
        assert object_code(generate(work, target, generic=True).source, target)
