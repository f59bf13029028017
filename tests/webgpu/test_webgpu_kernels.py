"""Loops, products and scatters over awkward shapes and strides."""

import numpy as np
import pytest
from kernel_cases import Builder, every_case, matmul, reduction, scatter, softmax
from kernel_runner import Runner

from adjoin.backend import cast, dtypes
from adjoin.core.dtypes import float32
from adjoin_webgpu import codegen, linking
from adjoin_webgpu.codegen.layout import TILINGS

TOLERANCE = 4e-6
"""32 epsilons of the largest result, as in the conformance suite."""


@every_case
def test_matches_the_reference(webgpu, case):
    webgpu.check(*case[0](*case[1:]), tolerance=TOLERANCE)


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: f"{tiling.tile}x{tiling.depth}")
def test_every_tiling(backend, monkeypatch, tiling):
    """Which one a product gets depends on the adapter's size, so each is forced in turn."""
    monkeypatch.setattr(codegen, "choose_tiling", lambda shape, target: tiling)
    monkeypatch.setattr(linking, "generate", codegen.generate.__wrapped__)
    Runner(backend, generic=False).check(*matmul(131, 150, 70), tolerance=TOLERANCE)


@pytest.mark.parametrize("layout", [(0, 1), (1, 0)])
def test_long_sums_stay_accurate(webgpu, layout):
    work, (terms, result) = reduction("sum", float32, [2], [2**19], layout)
    sums = webgpu.run(work, [np.full_like(terms, 0.3), result])[1]
    np.testing.assert_allclose(sums / 2**19, 0.3, rtol=1e-6)


def test_a_long_product_that_cannot_be_cut_stays_accurate(backend):
    terms = 200_003
    work, (left, right, bias, result) = matmul(6, 6, terms)
    arrays = [np.full_like(left, 0.3), np.ones_like(right), np.zeros_like(bias), result]
    np.testing.assert_allclose(Runner(backend, generic=True).run(work, arrays)[-1] / terms, 0.3, rtol=1e-5)


def test_a_scatter_of_many_indices_keeps_their_order(backend):
    Runner(backend, generic=True).check(*scatter(dtypes.int32, 2, 50, 70_001, 1, False))


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.int8, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "pitch", "step"), [(8, 12, 1), (7, 9, 1), (8, 20, 2)])
def test_small_elements_leave_their_neighbours_alone(backend, dtype, width, pitch, step):
    b = Builder([70, width])
    b.store((pitch, step), cast(b.load(b.dense(0, 1)), dtype))
    Runner(backend, generic=True).check(*b.done())


@pytest.mark.parametrize(
    "make",
    [
        lambda size: softmax(size, 10, (0, 1)),
        lambda size: reduction("sum", float32, [64], [size], (1, 0)),
        lambda size: matmul(128, 100, size, (2, 0)),
        lambda size: scatter(float32, 1, 9, size, 32, True),
    ],
)
def test_a_new_batch_size_needs_no_new_code(backend, make):
    shaders = [codegen.generate(make(size)[0], backend.target, True) for size in (16, 23, 64, 100, 1000)]
    assert len({shader.text for (shader,) in shaders}) == 1
