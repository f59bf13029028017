"""Tensors: making and reading them, dtypes, operators and methods."""

import copy
import operator
import pickle

import numpy as np
import pytest

import adjoin as aj
from adjoin.core.dtypes import ALL
from adjoin.ops.attention import scaled_dot_product_attention
from adjoin.ops.convolution import conv2d
from adjoin.ops.losses import cross_entropy
from adjoin.ops.pointwise_losses import mse_loss
from adjoin.ops.products import linear
from adjoin.testing.accuracy import assert_close


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, aj.float32),
        (1, aj.int64),
        (True, aj.bool),
        ([[1, 2.5]], aj.float32),
        ([], aj.float32),
        (range(3), aj.int64),
        (np.float64(1.5), aj.float64),
        ([np.ones(2), np.ones(2)], aj.float64),
        (np.arange(3, dtype=">i2"), aj.int16),
        (np.arange(6, dtype=np.uint8).reshape(2, 3).T[::-1], aj.uint8),
    ],
)
def test_asarray_infers_the_dtype(data, dtype):
    x = aj.asarray(data)
    assert x.dtype is dtype
    assert x.tolist() == np.asarray(data).tolist()


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_every_dtype_reads_back_as_python_numbers(dtype):
    x = aj.asarray([[0, 1]], dtype=dtype)
    kind = {"bool": bool, "float": float}.get(dtype.kind, int)
    assert np.asarray(x).dtype == dtype.numpy
    assert x.tolist() == [[0, 1]]
    assert type(x[0, 1].item()) is type(x.tolist()[0][1]) is kind


def test_host_data_is_copied_both_ways():
    data = np.ones(3, np.float32)
    x = aj.asarray(data)
    data[0] = 5
    x.numpy()[1] = 5
    assert x.tolist() == [1, 1, 1]


def test_asarray_stacks_tensors_and_keeps_their_gradients():
    x = aj.asarray(2.0, requires_grad=True)
    y = aj.asarray([[x, 1.0], [x * x, x]])
    assert y.tolist() == [[2, 1], [4, 2]]
    assert y.sum().backward()[x].item() == 6


def test_asarray_finds_tensors_that_follow_numbers():
    x = aj.asarray(2.0, requires_grad=True)
    y = aj.asarray([1.0, x * x])
    assert y.dtype is aj.float32
    assert y.sum().backward()[x].item() == 4


def test_one_element_converts_to_python():
    x = aj.asarray([2.75])
    assert (float(x), int(x), bool(x), f"{x:.1f}") == (2.75, 2, True, "2.8")
    assert "abc"[aj.asarray(1)] == "b"
    with pytest.raises(TypeError):
        "abc"[x]


def test_size_length_and_iteration():
    x = aj.arange(6).reshape(2, 3)
    assert (x.shape, x.ndim, x.size, len(x)) == ((2, 3), 2, 6, 2)
    assert [row.tolist() for row in x] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(TypeError, match="0-d"):
        iter(x[0, 0])


def test_repr_shows_data_dtype_and_device(device):
    x = aj.asarray([1.5, 2], dtype=aj.bfloat16, requires_grad=True)
    assert repr(x) == f"Tensor([1.5, 2. ], dtype=bfloat16, device={device}, requires_grad=True)"
    assert repr(aj.zeros(2, device="meta")) == "Tensor(shape=(2,), dtype=float32, device=meta)"


def test_copies_and_pickles_are_tensors_of_their_own():
    x = aj.asarray([[1.0, 2.0]], device="cpu", requires_grad=True)
    for other in copy.deepcopy(x), pickle.loads(pickle.dumps(x)):
        assert (other.tolist(), other.device) == ([[1, 2]], x.device)
        assert list(map(id, other.sum().backward())) == [id(other)]


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (aj.bool, aj.int8, aj.int8),
        (aj.uint8, aj.int8, aj.int16),
        (aj.uint32, aj.int32, aj.int64),
        (aj.uint8, aj.uint64, aj.uint64),
        (aj.int64, aj.float16, aj.float16),
        (aj.float16, aj.bfloat16, aj.float32),
        (aj.bfloat16, aj.float32, aj.float32),
        (aj.float16, aj.float64, aj.float64),
    ],
    ids=str,
)
def test_tensors_promote(a, b, result):
    x, y = aj.ones(2, dtype=a), aj.full(2, 3, dtype=b)
    for found, expected in [(x + y, [4, 4]), (aj.concat([y, x]), [3, 3, 1, 1]), (x @ y, 6)]:
        assert (found.dtype, found.tolist()) == (result, expected)


@pytest.mark.parametrize(
    ("dtype", "number", "result"),
    [
        (aj.int8, 2, aj.int8),
        (aj.uint8, np.int64(2), aj.uint8),
        (aj.bfloat16, 2.0, aj.bfloat16),
        (aj.float32, np.float64(2), aj.float32),
        (aj.int64, 2.0, aj.float32),
        (aj.bool, 2, aj.int64),
    ],
)
def test_numbers_never_widen_a_tensor(dtype, number, result):
    x = aj.ones(1, dtype=dtype)
    for found in x * number, number * x:
        assert (found.dtype, found.item()) == (result, 2)


def test_equal_numbers_of_different_kinds_are_told_apart():
    x = aj.asarray([1], dtype=aj.int32)
    assert [(x * n).dtype for n in (1, 1.0, True)] == [aj.int32, aj.float32, aj.int32]
    assert [(1 / (x * zero)).item() for zero in (0.0, -0.0)] == [aj.inf, -aj.inf]


def test_a_number_keeps_the_precision_of_a_float64_tensor():
    assert (aj.ones((), dtype=aj.float64) * 0.1).item() == 0.1


@pytest.mark.parametrize("dtype", [aj.float16, aj.bfloat16, aj.float32], ids=str)
def test_a_tensor_equals_the_number_that_filled_it(dtype):
    x = aj.full((), 0.1, dtype=dtype)
    found = [x == 0.1, x <= 0.1, x >= 0.1, x != 0.1, x < 0.1, x > 0.1]
    assert list(map(bool, found)) == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ],
)
def test_operators_match_numpy(name):
    function, a, b = getattr(operator, name), np.array([1, 2, 7]), np.array([3, 2, 1])
    x, y = aj.asarray(a), aj.asarray(b)
    assert_close(function(x, y), function(a, b), "each")
    assert_close(function(5, y), function(5, b), "each")
    if in_place := name != "truediv" and getattr(operator, f"i{name.strip('_')}", None):
        assert in_place(x, y) is x
        assert_close(x, function(a, b))


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all"]
)
def test_reductions_are_methods(name):
    data = np.array([[0, 2, 1], [4, 3, 5]], np.float32)
    found = getattr(aj.asarray(data), name)(1, keepdims=True)
    assert_close(found, getattr(data, name)(1, keepdims=True))


def test_other_methods():
    data = np.arange(1.0, 25).reshape(2, 3, 4)
    x = aj.asarray(data, dtype=aj.float32)
    pairs = [
        (x.reshape(4, 6), data.reshape(4, 6)),
        (x.reshape((4, np.int64(6))), data.reshape(4, 6)),
        (x.permute(2, 0, 1), data.transpose(2, 0, 1)),
        (x.swapaxes(0, 1).mT, data.swapaxes(0, 1).mT),
        (x[:1].squeeze(0).T.flatten(), data[0].T.ravel()),
        (abs(-x).sqrt().log().exp().tanh(), np.tanh(np.sqrt(data))),
        (~(+x).clip(2, 5).astype(aj.int8), ~data.clip(2, 5).astype(np.int8)),
        (aj.split(x, np.int64(2))[1], data[1:]),
        (aj.pad(x, np.int64(1)), np.pad(data, 1)),
    ]
    for got, expected in pairs:
        assert_close(got, expected)
    assert x.__array_namespace__() is aj


def test_results_keep_the_layout_of_their_operands():
    x = aj.ones((3, 5)).T
    assert (x * 2).numpy().flags.f_contiguous


@pytest.mark.parametrize("half", [aj.float16, aj.bfloat16], ids=str)
def test_autocast_halves_products_and_keeps_losses_in_float32(half):
    x, labels = aj.ones((1, 1, 8, 8)), aj.zeros(8, dtype=aj.int64)
    matrix = x[0, 0]
    with aj.autocast(half):
        products = [x @ x, linear(x, matrix), conv2d(x, x), scaled_dot_product_attention(x, x, x)]
        logits = matrix @ matrix
        losses = [cross_entropy(logits, labels), mse_loss(logits, matrix)]
        untouched = [x + x, labels @ labels, matrix.astype(aj.float64) @ matrix]
        with aj.autocast(None):
            assert (x @ x).dtype is aj.float32
        assert (x @ x).dtype is half
    assert [y.dtype for y in products] == [half] * 4
    assert [(y.dtype, y.item()) for y in losses] == [(aj.float32, pytest.approx(np.log(8))), (aj.float32, 49)]
    assert [y.dtype for y in untouched] == [aj.float32, aj.int64, aj.float64]
    assert (x @ x).dtype is aj.float32


def test_under_autocast_a_gradient_has_its_tensors_dtype():
    weight = aj.asarray([[1.0, 2.0]], requires_grad=True)
    with aj.autocast(aj.bfloat16):
        gradient = linear(aj.full((3, 2), 1 + 2**-12), weight).sum().backward()[weight]
    assert (gradient.dtype, gradient.tolist()) == (aj.float32, [[3, 3]])


def test_tf32_is_allowed_only_inside_its_block():
    x, identity = aj.full((64, 64), 1 + 2**-12), aj.eye(64)
    with aj.allow_tf32():
        assert set((x @ identity).numpy().flat) <= {1, 1 + 2**-12}
    assert set((x @ identity).numpy().flat) == {1 + 2**-12}


def test_integers_compare_with_numbers_beyond_their_range():
    x = aj.asarray([0, 255], dtype=aj.uint8)
    assert [(x != -1).tolist(), (x < 256).tolist(), aj.less(300, x).tolist()] == [[1, 1], [1, 1], [0, 0]]


def test_host_floats_become_integers_as_in_astype():
    assert aj.asarray(np.array([np.nan, 1e9, -1.5]), dtype=aj.int8).tolist() == [0, 127, -1]


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_large_mask_selects_as_in_numpy(share):
    rng = np.random.default_rng(0)
    data, mask = rng.random((301, 437), "f4"), share > rng.random((437, 301)).T
    x, key = aj.asarray(data), aj.asarray(mask.T).T
    np.testing.assert_array_equal(x[key].numpy(), data[mask])
    np.testing.assert_array_equal(aj.stack(aj.nonzero(key)).numpy(), np.nonzero(mask))
    # The way of devices with memory of their own, on any device.
    places, count = aj.ops.indexing.places_and_count.apply([key], {})
    np.testing.assert_array_equal(places.numpy()[: count.item()], np.flatnonzero(mask))


def test_the_direction_of_a_sort_may_be_a_bool_of_numpy():
    x, yes = aj.asarray([2, 9, 4, 1, 7, 0, 3]), np.True_
    assert aj.argsort(x, descending=yes)[0].item() == aj.topk(x, 1, largest=yes).indices.item() == 1
    assert aj.sort(x, descending=yes)[0].item() == 9
