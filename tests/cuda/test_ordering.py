"""Sorts, scans and long scatters on the card, at lengths on either side of each tile and part."""

import numpy as np
import pytest
from sort_cases import keys, order_of

import adjoin as aj
from adjoin.backend import dtypes
from adjoin.ops.indexing import places_and_count

both_modes = pytest.mark.parametrize(
    "run", [lambda function: function, aj.compile], ids=["eager", "compiled"]
)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_each_dtype(card, dtype, descending):
    x = keys(dtype, (3, 700))
    found = aj.argsort(aj.asarray(x, device=card), descending=descending)
    np.testing.assert_array_equal(found.numpy(), order_of(x, descending))


@both_modes
@pytest.mark.parametrize("dtype", [aj.float32, aj.int64], ids=str)
@pytest.mark.parametrize(
    ("rows", "length", "count"),
    [
        (300, 1, 1),
        (131, 5, 3),
        (70, 10, 10),
        (5, 289, 40),
        (2, 4608, 4608),
        (3, 4609, 4609),
        (2, 23_041, 5000),
        (2, 23_041, 30),
        (1, 80_000, 80_000),
    ],
)
def test_sorting_each_length(card, run, dtype, rows, length, count):
    x = keys(dtype, (rows, length))
    x[0] = np.sort(x[0]) if rows > 1 else x[0]  # so that whole runs pass each other
    found = run(lambda x: aj.topk(x, count).indices)(aj.asarray(x, device=card))
    np.testing.assert_array_equal(found.numpy(), order_of(x, True)[:, :count])


@both_modes
@pytest.mark.parametrize("shape", [(37, 17), (5, 512), (3, 2048), (3, 2049), (200, 2500), (1, 70_001)])
def test_scans(card, run, shape):
    rng = np.random.default_rng(0)
    whole, terms = rng.integers(-(2**62), 2**62, shape), rng.random(shape, np.float32)
    sums = run(lambda x: aj.cumulative_sum(x, axis=1))
    np.testing.assert_array_equal(sums(aj.asarray(whole, device=card)).numpy(), whole.cumsum(1))
    np.testing.assert_allclose(sums(aj.asarray(terms, device=card)).numpy(), terms.cumsum(1, float), 1e-6)

    def products_and_gradient(x):
        y = aj.cumulative_prod(x, axis=1)
        return y.detach(), y.sum().backward()[x]

    factors = rng.uniform(0.99, 1.01, shape)
    products, gradient = run(products_and_gradient)(aj.asarray(factors, device=card, requires_grad=True))
    expected = factors.cumprod(1)
    np.testing.assert_allclose(products.numpy(), expected, 1e-11)
    np.testing.assert_allclose(gradient.numpy(), expected[:, ::-1].cumsum(1)[:, ::-1] / factors, 1e-11)


def test_a_long_running_sum_stays_accurate(card):
    found = aj.cumulative_sum(aj.full(2**21, 0.3, device=card)).numpy()
    np.testing.assert_allclose(found, np.arange(1, 2**21 + 1) * float(np.float32(0.3)), 1e-6)


@both_modes
@pytest.mark.parametrize("dtype", [aj.float32, aj.int8], ids=str)
@pytest.mark.parametrize(
    ("batch", "rows", "count", "width"),
    [(9, 40, 333, 1), (1, 7, 1000, 3), (1, 3000, 20_001, 1), (2, 50, 16_385, 6), (1, 900, 17_000, 16)],
)
def test_scatters_with_rows_that_are_picked_never_and_very_often(card, run, dtype, batch, rows, count, width):
    rng = np.random.default_rng(0)
    index = (rng.zipf(1.5, (batch, count)) % rows).astype(np.int64)
    target, source = (rng.integers(-9, 9, (batch, n, width)).astype(dtype.numpy) for n in (rows, count))
    lines = np.arange(batch)[:, None]

    def scattered(target, index, source):
        written = target.copy()
        written[aj.asarray(lines, device=card), index] = source
        return aj.scatter_add(
            target, aj.broadcast_to(index[..., None], source.shape), source, axis=1
        ), written

    added, written = run(scattered)(*(aj.asarray(x, device=card) for x in (target, index, source)))
    expected = target.copy()
    np.add.at(expected, (lines, index), source)
    np.testing.assert_array_equal(added.numpy(), expected)
    expected = target.copy()
    expected[lines, index] = source
    np.testing.assert_array_equal(written.numpy(), expected)


@pytest.mark.parametrize("op", ["unique_all", "unique_counts", "unique_inverse"])
def test_unique_values_of_a_tensor_too_long_for_the_host(card, op):
    x = np.random.default_rng(0).choice(keys(aj.float32, (3000,)), (2, 2**16 + 1))
    found, expected = (getattr(aj, op)(aj.asarray(x, device=device)) for device in (card, "cpu"))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
def test_the_places_of_a_mask_too_long_for_the_host(card, share):
    mask = np.random.default_rng(0).random((515, 257)) < share
    for found, expected in zip(aj.nonzero(aj.asarray(mask, device=card).mT), mask.T.nonzero(), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected)


@pytest.mark.parametrize("dtype", [aj.float16, aj.float64], ids=str)
def test_compiles_for_the_oldest_card_and_fits_its_shared_memory(dtype):
    from adjoin_cuda import tasks
    from adjoin_cuda.offline import OfflineBackend

    backend, shared = OfflineBackend("sm_75"), []

    def noting(program, fixed, link=backend.link):
        routines = [task.work[0] for task in tasks.lower(program, backend.target)]
        shared.extend(routine.shared for routine in routines if routine.kind in ("sort", "scan"))
        return link(program, fixed)

    backend.link = noting
    x = aj.asarray(np.ones(20_000), dtype=dtype, device=aj.Device("offline", backend), requires_grad=True)
    aj.cumulative_prod(aj.sort(x)).sum().backward()
    places_and_count.apply([x > 0], {})
    backend.synchronize()
    assert 0 < max(shared) <= 48 * 1024
