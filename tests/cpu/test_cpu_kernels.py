"""Loops, products and scatters over awkward shapes and strides."""

from functools import cache

import numpy as np
import pytest
from kernel_cases import Builder, every_case, matmul, reduction, scatter, softmax

from adjoin.backend import call
from adjoin.core.dtypes import bfloat16, float32
from adjoin_cpu import CpuBackend
from adjoin_cpu.codegen import generate
from adjoin_cpu.jit import object_code
from adjoin_cpu.target import named

compiled = cache(object_code)


@every_case
def test_matches_the_reference(cpu, case):
    cpu.check(*case[0](*case[1:]), tolerance=1e-6)


@pytest.mark.parametrize("sizes", [(47, 50, 300), (7, 130, 1), (200, 70, 2101), (300, 600, 33)])
@pytest.mark.parametrize("left", [(0, 2), (2, 0)])
def test_bfloat16_products_on_this_very_processor(host, sizes, left):
    """Some multiply them in pairs, which no named target does."""
    work, arrays = matmul(*sizes, left, types=(bfloat16, bfloat16))
    arrays[0][-1] = np.inf
    host.check(work, arrays, tolerance=1e-6)


@pytest.fixture(scope="module")
def one_and_many():
    return CpuBackend(threads=1), CpuBackend(threads=13)


@every_case
def test_results_do_not_depend_on_threads(host, one_and_many, case):
    work, arrays = case[0](*case[1:])
    one, many = (host.run(work, arrays, backend) for backend in one_and_many)
    assert [array.tobytes() for array in one] == [array.tobytes() for array in many]


@every_case
def test_compiles_for_arm(case):
    target = named("neon")
    source, arguments, _ = generate(case[0](*case[1:])[0], target, generic=True)
    for each in {source, *(argument for argument in arguments if isinstance(argument, str))}:
        assert compiled(each, target)


@pytest.mark.parametrize("layout", [(0, 1), (1, 0)])
def test_long_sums_stay_accurate(cpu, layout):
    work, (terms, result) = reduction("sum", float32, [2], [2**21], layout)
    sums = cpu.run(work, [np.full_like(terms, 0.3), result])[1]
    np.testing.assert_allclose(sums / 2**21, 0.3, rtol=1e-6)


@pytest.mark.parametrize("op", ["amax", "amin", "sum"])
@pytest.mark.parametrize("layout", [(0, 1), (1, 0)])
def test_reductions_keep_nan_and_infinity(cpu, op, layout):
    work, arrays = reduction(op, float32, [40], [45], layout)
    arrays[0][::97], arrays[0][5::131] = np.nan, -np.inf
    cpu.check(work, arrays, tolerance=1e-6)


def test_more_than_2_to_the_32_points(cpu):
    """Each row is a window into one short array, so the grid is huge and the memory small."""
    rows, length = 2**16 + 3, 2**16
    b = Builder([rows], [length])
    work, (terms, result) = b.store((1, 0), call("amax", b.load((1, 1)))).done()
    got = cpu.run(work, [np.arange(len(terms), dtype=np.float32), result])[1]
    np.testing.assert_array_equal(got, np.arange(rows) + length - 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda size: softmax(size, 10, (0, 1)),
        lambda size: reduction("sum", float32, [], [size], (0,)),
        lambda size: reduction("sum", float32, [64], [size], (1, 0)),
        lambda size: matmul(size, 128, 100),
        lambda size: matmul(size, 128, 100, (0, 2), (1, 2)),
        lambda size: matmul(128, 100, size, (2, 0)),
        lambda size: scatter(float32, 1, 9, size, 32, True),
    ],
)
def test_a_new_batch_size_needs_no_new_code(backend, make):
    sizes = 16, 23, 33, 64, 100, 256, 1000
    assert len({generate(make(size)[0], backend.jit.target, generic=True).source for size in sizes}) == 1
