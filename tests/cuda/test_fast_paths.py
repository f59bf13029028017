"""Every route that a product, a convolution or attention can take on the card, against float64 on the CPU."""

import numpy as np
import pytest

import adjoin as aj
from adjoin.nn import functional as F

pytest.importorskip("adjoin_cpu")

RELATIVE_ERROR = {aj.float64: 1e-13, aj.float32: 2e-6, aj.float16: 1e-3, aj.bfloat16: 8e-3}
both_modes = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def value_and_gradients(function, arrays, device, dtype, compiled=False):
    def run(*tensors):
        out = function(*tensors)
        upstream = aj.asarray(
            np.sign(np.sin(np.arange(out.size) ** 2)).reshape(out.shape), dtype=dtype, device=device
        )
        gradients = out.backward(upstream)
        return [out.detach(), *(gradients[tensor] for tensor in tensors)]

    tensors = [aj.asarray(array, dtype=dtype, device=device, requires_grad=True) for array in arrays]
    return [result.numpy().astype(float) for result in (aj.compile(run) if compiled else run)(*tensors)]


def check(card, function, shapes, dtype, compiled):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype.numpy).astype(float) for shape in shapes]
    expected = value_and_gradients(function, arrays, aj.device("cpu"), aj.float64)
    found, again = (value_and_gradients(function, arrays, card, dtype, compiled) for _ in range(2))
    for result, repeat, wanted in zip(found, again, expected):
        assert np.linalg.norm(result - wanted) <= RELATIVE_ERROR[dtype] * np.linalg.norm(wanted)
        np.testing.assert_array_equal(result, repeat)


@both_modes
@pytest.mark.parametrize("dtype", list(RELATIVE_ERROR))
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(1024, 768), (1032, 768), (1032,)]),
        (F.linear, [(1023, 769), (1031, 769), (1031,)]),
        (lambda a, b: a.mT @ b[:, 1:, 8:], [(6, 512, 400), (6, 513, 520)]),
        (lambda a, b: a.swapaxes(1, 2) @ b, [(3, 400, 2, 512), (1, 2, 512, 512)]),
    ],
)
def test_large_products(card, function, shapes, dtype, compiled):
    check(card, function, shapes, dtype, compiled)


def test_sums_down_columns_whose_terms_are_read_in_two_orders(card):
    def function(x, y):
        return F.softmax(x + y.swapaxes(0, 1)).sum((0, 1))

    x, y = (aj.random.normal(shape, device=card) for shape in [(256, 64, 512), (64, 256, 512)])
    np.testing.assert_allclose(aj.compile(function)(x, y).numpy(), function(x, y).numpy(), rtol=1e-5)


@pytest.mark.parametrize("rows", [(4, 1056), (4301,)])
def test_a_large_block_fuses_to_what_eager_ops_give(card, rows):
    def block(x, gain, shift, up, up_bias, down, down_bias):
        hidden = F.gelu(F.linear(F.layer_norm(x, 1024, gain, shift), up / 32, up_bias), "tanh")
        return F.layer_norm(x + F.linear(hidden, down / 45, down_bias), 1024)

    shapes = (*rows, 1024), (1024,), (1024,), (2056, 1024), (2056,), (1024, 2056), (1024,)
    arrays = [np.random.default_rng(i).standard_normal(shape, "f4") for i, shape in enumerate(shapes)]
    with aj.autocast(aj.bfloat16):
        eager, fused = (value_and_gradients(block, arrays, card, aj.float32, each) for each in (False, True))
    for found, expected in zip(fused, eager):
        assert np.linalg.norm(found - expected) <= RELATIVE_ERROR[aj.bfloat16] * np.linalg.norm(expected)


@both_modes
@pytest.mark.parametrize("dtype", list(RELATIVE_ERROR))
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(4, 3, 32, 30), (16, 3, 7, 7)], {"stride": 2, "padding": 3}),
        ([(3, 1, 40, 41), (8, 1, 3, 5)], {"padding": (1, 0), "dilation": (2, 1)}),
        ([(2, 5, 9, 9), (24, 5, 2, 3)], {"stride": (1, 3), "padding": 2}),
        ([(4, 16, 12, 12), (32, 16, 3, 3)], {"padding": 1}),
        ([(64, 64, 24, 24), (16, 64, 4, 4)], {"stride": 2, "padding": 1}),
        ([(3, 16, 30, 9), (8, 16, 8, 3)], {"stride": (4, 1)}),
        ([(2, 12, 11, 9), (6, 4, 3, 2)], {"stride": 2, "dilation": 2, "groups": 3}),
        ([(2, 8, 6, 6), (8, 1, 3, 3)], {"padding": 1, "groups": 8}),
    ],
)
def test_convolutions(card, shapes, options, dtype, compiled):
    check(card, lambda x, weight: F.conv2d(x, weight, **options), shapes, dtype, compiled)


def test_nan_stays_inside_the_windows_that_hold_it(card):
    images = np.ones((1, 3, 8, 16), np.float32)
    images[0, 1, 4, 7] = np.nan
    x = aj.asarray(images, dtype=aj.bfloat16, device=card)
    found = F.conv2d(x, aj.ones((8, 3, 3, 3), dtype=aj.bfloat16, device=card), stride=2)
    expected = np.full((1, 8, 3, 7), 27.0)
    expected[:, :, 1:, 3] = np.nan
    np.testing.assert_array_equal(found.numpy().astype(float), expected)


@both_modes
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "keys", "sizes", "masked"),
    [
        (aj.bfloat16, (2, 3), 128, 128, (32, 32), False),
        (aj.float16, (2, 1), 191, 100, (64, 40), True),
        (aj.float16, (1, 2), 1, 257, (8, 128), False),
        (aj.bfloat16, (1, 2), 70, 193, (96, 96), True),
        (aj.bfloat16, (2, 6), 1000, 1000, (64, 64), False),
        (aj.float16, (4, 85), 200, 135, (64, 40), False),
        (aj.bfloat16, (5, 70), 197, 197, (48, 64), True),
        (aj.bfloat16, (2, 6), 600, 650, (128, 72), False),
        (aj.bfloat16, (3, 8), 900, 900, (32, 32), False),
        (aj.float32, (1, 2), 128, 64, (64, 64), False),
        (aj.float32, (2, 40), 70, 93, (8, 40), True),
        (aj.float32, (3, 50), 17, 150, (128, 72), False),
        (aj.float32, (2, 6), 1000, 1000, (64, 64), False),
        (aj.float32, (2, 8), 600, 650, (128, 128), True),
    ],
)
def test_attention(card, dtype, heads, queries, keys, sizes, masked, causal, compiled):
    allowed = np.random.default_rng(1).random((heads[0], 1, queries, keys)) < 0.7
    allowed[:, :, queries // 2] = False

    def attend(q, k, v):
        mask = aj.asarray(allowed, device=q.device) if masked else None
        return F.scaled_dot_product_attention(q.swapaxes(1, 2), k, v, mask, is_causal=causal)

    shapes = [(heads[0], queries, heads[1], sizes[0]), (*heads, keys, sizes[0]), (*heads, keys, sizes[1])]
    check(card, attend, shapes, dtype, compiled)


@pytest.mark.parametrize(
    ("heads", "queries", "keys"), [(1, 192, 192), (1, 100, 193), (1, 1, 256), (256, 191, 191)]
)
def test_attention_with_very_low_scores(card, heads, queries, keys):
    q, k, v = (
        aj.asarray(np.full((1, heads, rows, 64), value), dtype=aj.bfloat16, device=card, requires_grad=True)
        for rows, value in [(queries, 4.0), (keys, -4.0), (keys, 1.0)]
    )
    out = F.scaled_dot_product_attention(q, k, v)
    gradients = out.sum().backward()
    for found, expected in [(out, 1), (gradients[q], 0), (gradients[k], 0), (gradients[v], queries / keys)]:
        np.testing.assert_allclose(found.detach().numpy().astype(float), expected, rtol=2**-7)


def test_float32_attention_treats_infinities_and_nan_as_its_definition_does(card):
    q, k, v = np.random.default_rng(0).uniform(0.5, 1, (3, 1, 2, 40, 16)).astype(np.float32)
    q[0, 0, 3, 1], k[0, 0, 5, 2], v[0, 1, 7, 4] = np.uint32(0x7FFFFFFF).view(np.float32), -np.inf, np.inf
    v[0, 0, 9, 3] = np.finfo(np.float32).min
    found, expected = (
        F.scaled_dot_product_attention(*(aj.asarray(x, device=device) for x in (q, k, v))).numpy()
        for device in (card, "cpu")
    )
    assert (np.isnan(expected).sum(), np.isinf(expected).sum()) == (16, 40)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("size", [100, 10_000])
def test_float32_attention_has_whole_weights_at_any_size_of_score(card, size):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 48, 64), np.float32) * size
    q[0, 0], k[0, 0] = size, -size
    q, k, v = (aj.asarray(x, device=card, requires_grad=True) for x in (q, k, v))
    gradient = F.scaled_dot_product_attention(q, k, v).sum().backward()[v].numpy()
    np.testing.assert_allclose(gradient[0, 0], 1, rtol=1e-6)
    np.testing.assert_allclose(gradient[0, 1].sum(0), 48, rtol=1e-6)
