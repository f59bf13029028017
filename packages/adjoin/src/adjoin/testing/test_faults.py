"""Inputs on which other frameworks have gone wrong, each with its right value, eager and compiled."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import adjoin as aj
from adjoin.ops.activations import relu
from adjoin.ops.attention import scaled_dot_product_attention as attention
from adjoin.ops.convolution import conv2d
from adjoin.ops.gather import embedding
from adjoin.ops.losses import cross_entropy
from adjoin.ops.normalization import batch_norm, layer_norm, rms_norm
from adjoin.ops.pooling import max_pool2d
from adjoin.ops.products import linear
from adjoin.testing import layouts
from adjoin.testing.accuracy import assert_close, tolerance
from adjoin.testing.reference import ReferenceBackend

Function = Callable[..., Any]

nan, inf = math.nan, math.inf


@pytest.fixture(params=["eager", "compiled"])
def run(request: pytest.FixtureRequest) -> Function:
    """`run(function, *args)` calls the function in one of the two ways."""
    return lambda function, *args: (function if request.param == "eager" else aj.compile(function))(*args)


def with_gradients(function: Function, count: int = 1) -> Function:
    """Gives the result of `function`, and the gradients of its sum for the first `count` arguments."""

    def summed(*args: Any) -> tuple[aj.Tensor, aj.Tensor]:
        result = function(*args)
        return result.sum(), result

    def both(*args: Any) -> tuple[aj.Tensor, ...]:
        gradients, result = aj.grad(summed, range(count), has_aux=True)(*args)
        return result, *gradients

    return both


def needs(dtype: aj.DType) -> aj.DType:
    if dtype not in aj.device().backend.dtypes:
        pytest.skip(f"{aj.device()} has no {dtype}")
    return dtype


# Masks


@pytest.mark.parametrize("mask", [[[True, True], [False, False]], [[0, 0], [-inf, -inf]]])
def test_a_query_with_no_key_gives_zeros(run: Function, mask: Any) -> None:
    ones, values = aj.ones((2, 1)), aj.asarray([[2.0], [6.0]])
    found = run(with_gradients(attention, 3), ones, ones, values, aj.asarray(mask))
    for got, expected in zip(found, [[4, 0], [0, 0], [-1, 1], [0.5, 0.5]], strict=True):
        assert_close(got[:, 0], expected)


def test_a_query_with_no_key_has_finite_second_gradients(run: Function) -> None:
    def penalty(q: aj.Tensor, k: aj.Tensor, mask: aj.Tensor) -> Any:
        return aj.square(with_gradients(attention)(q, k, k, mask)[1]).sum()

    q, k = aj.random.normal((2, 4)), aj.random.normal((3, 4))
    mask = aj.asarray([[True] * 3, [False] * 3])
    to_q, to_k = run(aj.grad(penalty, (0, 1)), q, k, mask)
    first_q, first_k = aj.grad(penalty, (0, 1))(q[:1], k, mask[:1])
    assert_close(to_q, np.pad(first_q.numpy(), [(0, 1), (0, 0)]))
    assert_close(to_k, first_k.numpy())


def test_minus_infinity_is_an_ordinary_logit(run: Function) -> None:
    logits = aj.asarray([[-inf, 0, 0], [-inf, -inf, -inf]])
    result, gradient = run(with_gradients(lambda x: aj.logsumexp(x, axis=1)), logits)
    assert_close(result, [math.log(2), -inf])
    assert_close(gradient, [[0, 0.5, 0.5], [0, 0, 0]])
    result, gradient = run(with_gradients(lambda x: aj.logaddexp(x[:, 0], x[:, 1])), logits)
    assert_close(result, [0, -inf])
    assert_close(gradient, [[0, 1, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("queries", "keys", "masked"),
    [(192, 192, True), (192, 192, False), (100, 100, True), (191, 191, True), (193, 193, True)]
    + [(1, 256, masked) for masked in (True, False)],
)
def test_attention_with_very_negative_scores(run: Function, queries: int, keys: int, masked: bool) -> None:
    q, k, v = (
        aj.full((1, 1, length, 64), fill, dtype=needs(aj.bfloat16))
        for length, fill in [(queries, 4), (keys, -4), (keys, 1)]
    )
    mask = aj.ones((queries, keys), dtype=aj.bool) if masked else None
    out, to_q, to_k, to_v = run(with_gradients(attention, 3), q, k, v, mask)
    assert (out == 1).all() and not to_q.any() and not to_k.any()
    assert_close(to_v, np.full(v.shape, queries / keys))


# Precision


@pytest.mark.parametrize(("shape", "axis"), [((2**21, 2), 0), ((2, 2**21), 1), ((2**14, 256), 0)])
def test_long_sums_stay_accurate(run: Function, shape: tuple[int, int], axis: int) -> None:
    means = run(lambda x: x.mean(axis), aj.full(shape, 0.3))
    assert np.abs(means.numpy() - 0.3).max() < 1e-6


def test_a_long_product_stays_accurate(run: Function) -> None:
    needs(aj.float64)
    factors = np.random.default_rng(0).uniform(0.999, 1.001, 2**20).astype(np.float32)
    assert abs(run(aj.prod, aj.asarray(factors)).item() / factors.prod(dtype=float) - 1) < 1e-6


@pytest.mark.parametrize(("shape", "axis"), [((2**19,), 0), ((3, 2**17), 1), ((2**16, 3), 0)])
def test_the_first_extreme_of_a_long_line_is_found(run: Function, shape: tuple[int, ...], axis: int) -> None:
    x = np.random.default_rng(0).integers(0, 20_000, shape).astype(np.float32)
    for data in x, np.where(x == 7, np.nan, x):
        for name in "argmax", "argmin":
            found = run(functools.partial(getattr(aj, name), axis=axis), aj.asarray(data))
            np.testing.assert_array_equal(found.numpy(), getattr(np, name)(data, axis))


def test_a_row_that_is_picked_very_often_gets_an_accurate_gradient(run: Function) -> None:
    needs(aj.float64)
    rows = aj.zeros(2**17, dtype=aj.int64)
    gradient = run(aj.grad(lambda weight: (embedding(rows, weight) * 0.3).sum()), aj.ones((2, 1)))
    assert np.abs(gradient.numpy() / len(rows) - [[0.3], [0]]).max() < 1e-6


@pytest.mark.parametrize("dtype", [aj.float16, aj.bfloat16], ids=str)
def test_half_precision_accumulates_in_float32(run: Function, dtype: aj.DType) -> None:
    def sums(x: aj.Tensor) -> list[aj.Tensor]:
        rows = aj.zeros(x.shape, dtype=aj.int64)
        picked = with_gradients(lambda weight: embedding(rows, weight))(x[:1, None])[1]
        return [x.sum(), x @ x, aj.cumulative_sum(x)[-1], picked[0, 0]]

    assert [total.item() for total in run(sums, aj.ones(8192, dtype=needs(dtype)))] == [8192] * 4


def test_statistics_survive_a_large_mean(run: Function) -> None:
    def statistics(x: aj.Tensor) -> list[aj.Tensor]:
        columns = batch_norm(x.T, None, None, training=True, eps=0).T
        return [x.var(axis=1), layer_norm(x, x.shape[1], eps=0), columns]

    signs = np.resize([1, -1], (2, 2**17))
    variance, *standardised = run(statistics, aj.asarray(signs + 4096, dtype=aj.float32))
    assert_close(variance, [1, 1])
    for result in standardised:
        # The mean itself is only good to float32's epsilon.
        assert_close(result, signs, slack=4096 * tolerance(aj.float32, "each"))


def test_float32_products_keep_every_bit(run: Function) -> None:
    def products(x: aj.Tensor, identity: aj.Tensor) -> list[aj.Tensor]:
        rows = x.reshape(64, 64)
        return [conv2d(x, identity[..., None, None]), rows @ identity, linear(rows, identity)]

    for result in run(products, aj.full((1, 64, 8, 8), 1 + 2**-12), aj.eye(64)):
        assert (result.numpy() == 1 + 2**-12).all()


# Gradients at zeros, ties and repeated indices


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: aj.hypot(x[:, 0], x[:, 1]), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
        (lambda x: aj.atan2(x[:, 0], x[:, 1]), [[0, 0], [3, 4]], [[0, 0], [0.16, -0.12]]),
        (lambda x: x.std(axis=1), [[2, 2], [1, 3]], [[0, 0], [-0.5, 0.5]]),
        (aj.max, [5, 1, 5, 5], [1 / 3, 0, 1 / 3, 1 / 3]),
        (aj.min, [1, 1, 5], [0.5, 0.5, 0]),
        (aj.max, [1, nan, 5], [0, 1, 0]),
        (lambda x: max_pool2d(x, 2), [[[5, 1], [5, 5]]], [[[1, 0], [0, 0]]]),
        (lambda x: max_pool2d(x, 3, 2, 1), [[[-inf, -inf], [-inf, -inf]]], [[[1, 0], [0, 0]]]),
        (lambda x: aj.maximum(x[0], x[1]), [[1, 2], [1, 3]], [[0.5, 0], [0.5, 1]]),
        (lambda x: aj.clip(x, -1, 1), [-2, -1, 1, 2], [0, 1, 1, 0]),
        (relu, [-1, 0, 1], [0, 0, 1]),
        (aj.abs, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: x[0] ** x[1], [[0, 0, 0], [0, 1, 2]], [[0, 1, 0], [0, 0, 0]]),
        (lambda x: x[[0, 0, 2, 0]], [1, 2, 3], [3, 0, 1]),
        (lambda x: embedding(aj.asarray([1, 0, 1]), x, padding_idx=-2), [[1], [2]], [[0], [2]]),
    ],
    ids=[
        "hypot",
        "atan2",
        "std",
        "max",
        "min",
        "nan",
        "pool",
        "padded",
        "maximum",
        "clip",
        "relu",
        "abs",
        "pow",
        "repeated",
        "padding_idx",
    ],
)
def test_gradient_edges(run: Function, function: Function, x: Any, expected: Any) -> None:
    assert_close(run(with_gradients(function), aj.asarray(x, dtype=aj.float32))[1], expected)


# Lost gradients


@pytest.mark.parametrize("layout", [aj.asarray, layouts.sliced])
def test_one_element_of_a_norm_has_a_gradient(run: Function, layout: Function) -> None:
    gradient = run(aj.grad(lambda x: rms_norm(x, 2, eps=0)[0, 0]), layout(np.array([[3, 4]], np.float32)))
    assert_close(gradient, np.array([[16, -12]]) * math.sqrt(2) / 125)


def test_a_cast_made_without_gradients_is_not_reused_with_them(run: Function) -> None:
    weight = aj.asarray([[1.0, 2.0]], requires_grad=True)

    def step(x: aj.Tensor) -> aj.Tensor:
        with aj.autocast(needs(aj.bfloat16)):
            with aj.no_grad():
                before = linear(x, weight)
            return (linear(x, weight) + before).sum().backward()[weight]

    assert run(step, aj.asarray([[3.0, 4.0]])).tolist() == [[3, 4]]


# NaN and division


def test_nan_propagates(run: Function) -> None:
    found = run(lambda x: (relu(x), x.max(), x.argmax(), x.argmin()), aj.asarray([-2, nan, 3]))
    for got, expected in zip(found, [[0, nan, 3], nan, 1, 1]):
        assert_close(got, expected, "exact")


@pytest.mark.parametrize("dtype", [aj.int32, aj.int64, aj.float32], ids=str)
def test_division_follows_python(run: Function, dtype: aj.DType) -> None:
    pairs = [(a, b) for a in (7, -7, 6, 0) for b in (2, -2, -1)]
    x, y = aj.asarray(pairs, dtype=needs(dtype)).T
    quotients, rests = run(lambda x, y: (x // y, x % y), x, y)
    assert list(zip(quotients.tolist(), rests.tolist())) == [divmod(a, b) for a, b in pairs]


def test_integer_division_by_zero_is_survived(run: Function) -> None:
    x = aj.asarray([7, -(2**31)], dtype=aj.int32)
    found = run(lambda x, zero: (x // zero, x % zero, x // 0, x // (zero - 1)), x, aj.zeros_like(x))
    assert [each.tolist() for each in found] == [[0, 0], [0, 0], [0, 0], [-7, -(2**31)]]


# Alignment


def test_a_result_may_land_anywhere_in_a_concatenation(run: Function) -> None:
    def joined(lead: aj.Tensor, x: aj.Tensor, weight: aj.Tensor) -> list[aj.Tensor]:
        results = conv2d(x, weight).permute(0, 2, 3, 1), attention(x, x, x), x @ x
        return [aj.concat([lead, result.reshape(-1)]) for result in results]

    shapes = (1,), (1, 16, 8, 8), (16, 16, 1, 1)
    found = run(joined, *[aj.ones(shape, dtype=needs(aj.float16)) for shape in shapes])
    assert [result.tolist() for result in found] == [[1] + [value] * 1024 for value in (16, 1, 8)]


# Overlapping reads and writes


def _minus_transpose(a: Any) -> None:
    a -= a.T


def _doubled(a: Any) -> None:
    a += a


def _shifted(a: Any) -> None:
    a[1:] = a[:-1]


def _reversed_into_itself(a: Any) -> None:
    a[::-1] = a


@pytest.mark.parametrize("size", [2, 1024])
@pytest.mark.parametrize("write", [_minus_transpose, _doubled, _shifted, _reversed_into_itself])
def test_a_write_may_overlap_what_it_reads(run: Function, write: Function, size: int) -> None:
    data = np.random.default_rng(0).integers(0, 99, (size, size)).astype(np.float32)
    a = aj.asarray(data)
    run(write, a)
    write(data)
    assert_close(a, data, "exact")


def test_a_tensor_may_index_a_write_to_itself(run: Function) -> None:
    def invert(x: aj.Tensor) -> None:
        x[x] = aj.arange(len(x))

    data = np.random.default_rng(0).permutation(4099)
    x = aj.asarray(data)
    run(invert, x)
    assert_close(x, np.argsort(data))


# Huge


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (aj.matmul, [(2, 3), (3, 1)], 3),
        (lambda x: layer_norm(x, 11), [(11,)], 0),
        (lambda x: max_pool2d(x, 2), [(1, 2, 2)], 1),
        (lambda x: conv2d(x, aj.ones((2, 1, 2, 2))), [(1, 3, 2)], 4),
        (lambda x: attention(*[x.astype(needs(aj.float16))] * 3), [(1, 2, 8)], 1),
    ],
    ids=["matmul", "layer_norm", "max_pool2d", "conv2d", "attention"],
)
def test_over_65535_batches(run: Function, function: Function, shapes: Any, expected: int) -> None:
    result = run(function, *[aj.ones((70_000, *shape)) for shape in shapes])
    assert len(result) == 70_000
    assert_close(result, np.full(result.shape, expected))


def _host_has_free(size: int) -> bool:
    """A host promises more memory than it has, so asking for it is no test."""
    known = "SC_AVPHYS_PAGES" in getattr(os, "sysconf_names", ())
    return known and os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") > size


@pytest.mark.large
def test_over_four_billion_elements(device: aj.Device) -> None:
    rows, classes = 90_000, 50_000
    if isinstance(device.backend, ReferenceBackend):
        pytest.skip("the reference evaluates whole grids at once")
    if not _host_has_free(2 * 2 * rows * classes):
        pytest.skip("the host, whose memory the device may share, has too little to spare")
    try:
        logits = aj.zeros((rows, classes), dtype=needs(aj.bfloat16))
    except MemoryError:
        pytest.skip(f"{device} has too little memory")
    logits[-1, -1] = 8  # an address that wrapped around would move this to another row
    losses = cross_entropy(logits, aj.full(rows, classes - 1), reduction="none")
    last = math.log(classes - 1 + math.exp(8)) - 8
    assert_close(losses, [math.log(classes)] * (rows - 1) + [last], "each")


@pytest.mark.parametrize(
    "make",
    [
        lambda: aj.zeros((10**7, 10**7)),
        lambda: aj.ones((2**40, 2**40)),
        lambda: aj.arange(10**15),
        lambda: aj.eye(10**8),
        lambda: aj.random.normal(10**15),
        lambda: aj.ones((10**7, 1)) @ aj.ones((1, 10**7)),
        lambda: aj.tile(aj.ones(2), (10**15,)),
    ],
)
def test_an_absurd_shape_is_refused(run: Function, make: Function) -> None:
    with pytest.raises((MemoryError, ValueError), match=r"bytes were asked for|more than 2\*\*60 elements"):
        run(make)
    assert aj.ones(3).sum().item() == 3


# Users' names


def test_a_name_never_becomes_code(run: Function) -> None:
    def double(x: Any) -> Any:
        return 2 * x + 0.125

    double.__name__ = 'é"; */ }\n#error \\\n@main() {{'
    assert run(aj.kernel(double), aj.ones(3)).tolist() == [2.125] * 3


# Bad indices


def _assign(index: aj.Tensor) -> aj.Tensor:
    x = aj.zeros(4)
    x[index] = 1
    return x


@pytest.mark.parametrize(
    ("op", "function", "indices", "bad"),
    [
        ("embedding", lambda i: embedding(i, aj.ones((4, 2))), [1, 4], 4),
        ("embedding", lambda i: embedding(i, aj.ones((4, 2))), [-1], -1),
        ("embedding", lambda i: aj.grad(lambda w: embedding(i, w).sum())(aj.ones((4, 2))), [2**32], 2**32),
        ("index", lambda i: aj.arange(4)[i], [-5], -5),
        ("index", _assign, [0, 4], 4),
        ("take", lambda i: aj.take(aj.arange(4), i), [9], 9),
        ("take_along_axis", lambda i: aj.take_along_axis(aj.arange(4), i), [4], 4),
        ("dynamic_slice", lambda i: aj.dynamic_slice(aj.arange(4), i, 2), 3, 4),
        ("cross_entropy", lambda i: cross_entropy(aj.zeros((2, 3)), i), [0, 3], 3),
    ],
)
def test_a_bad_index_raises_by_the_next_read(
    run: Function, op: str, function: Function, indices: Any, bad: int
) -> None:
    with pytest.raises(IndexError, match=f"{op}: index {bad} is out of range"):
        run(function, aj.asarray(indices)).numpy()
    assert_close(cross_entropy(aj.zeros((2, 3)), aj.asarray([0, -100])), math.log(3))


# Deep graphs


def test_a_chain_of_100000_additions() -> None:
    x = aj.asarray(0.0, requires_grad=True)
    unused = y = x
    for _ in range(100_000):
        y, unused = y + x, unused + x
    del unused
    assert y.backward()[x].item() == 100_001
