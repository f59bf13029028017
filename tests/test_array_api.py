"""What the table's samples leave open about the Array API's functions and their kin."""

import math

import numpy as np
import pytest

import adjoin as aj
from adjoin.testing.accuracy import assert_close


def test_dtypes_describe_themselves():
    assert aj.finfo(aj.bfloat16)[:2] == (16, 2**-7)
    assert aj.finfo(aj.ones(1)).max == float(np.finfo(np.float32).max)
    assert aj.iinfo(aj.int8) == (8, 127, -128, aj.int8)
    assert aj.isdtype(aj.uint8, ("bool", "integral")) and not aj.isdtype(aj.bool, "numeric")
    assert aj.result_type(aj.int8, aj.uint8, 1) is aj.int16
    assert aj.result_type(aj.ones(1, dtype=aj.bfloat16), 0.5) is aj.bfloat16
    assert aj.can_cast(aj.uint8, aj.int16) and aj.can_cast(aj.int16, aj.float32)
    assert not aj.can_cast(aj.int64, aj.float32) and not aj.can_cast(aj.float16, aj.bfloat16)
    assert aj.broadcast_shapes((3, 1), (4,)) == (3, 4)


def test_the_namespace_describes_itself(device):
    info = aj.ones(1).__array_namespace__(api_version="2023.12").__array_namespace_info__()
    assert info.default_device() is device and device in info.devices()
    assert info.dtypes(kind="bool") == {"bool": aj.bool}
    assert info.default_dtypes()["real floating"] is aj.asarray(0.5).dtype


def test_masks_without_axes_or_elements():
    x = aj.ones((2, 3))
    assert [x[aj.asarray(flag)].shape for flag in (True, False)] == [(1, 2, 3), (0, 2, 3)]
    assert x[aj.zeros(0, dtype=aj.bool)].shape == (0, 3)


def test_asarray_without_a_copy_gives_the_tensor_itself():
    x = aj.zeros(2)
    assert aj.asarray(x, copy=False) is x
    assert aj.asarray(x, copy=False, requires_grad=True).requires_grad and not x.requires_grad


def test_the_sign_of_negative_zero_is_zero():
    assert aj.signbit(aj.sign(aj.asarray([-0.0, -2.0]))).tolist() == [False, True]


def test_a_row_of_zeros_has_a_norm_with_a_gradient_of_zeros():
    x = aj.asarray([[0.0, 0.0], [3.0, 4.0]])
    gradient = aj.grad(lambda x: aj.linalg.vector_norm(x, axis=1).sum())
    for function in gradient, aj.compile(gradient):
        assert_close(function(x), [[0, 0], [0.6, 0.8]])
    assert aj.grad(lambda x: aj.linalg.vector_norm(x, ord=0.5))(x)[0].tolist() == [0, 0]
    assert aj.linalg.vector_norm(x, axis=1, ord=0).tolist() == [0, 2]


@pytest.mark.parametrize("dtype", [aj.float16, aj.bfloat16], ids=str)
def test_nextafter_steps_through_every_half_precision_number(device, dtype):
    if dtype not in device.backend.dtypes:
        pytest.skip(f"{device} has no {dtype}")
    infinity = int(np.array(math.inf, dtype.numpy).view(np.uint16))
    ladder = aj.asarray(np.arange(infinity + 1, dtype=np.uint16).view(dtype.numpy))
    assert aj.nextafter(ladder[:-1], math.inf).tolist() == ladder[1:].tolist()
    assert aj.nextafter(-ladder[1:], 1).tolist() == (-ladder[:-1]).tolist()


def test_gradients_pass_through_nextafter_and_to_first_occurrences():
    x = aj.asarray([2.0, 1.0, 2.0])
    assert aj.grad(lambda x: aj.nextafter(x, 0).sum())(x).tolist() == [1, 1, 1]
    assert aj.grad(lambda x: aj.unique_values(x).sum())(x).tolist() == [1, 1, 0]


@pytest.mark.parametrize("k", [1, 5, 37])
def test_topk_is_the_start_of_a_stable_sort(k):
    data = np.random.default_rng(k).integers(0, 12, (2, 37)).astype(np.float32)
    data[0, 20] = math.nan
    order = np.argsort(-np.nan_to_num(data, nan=99), kind="stable")[:, :k]
    found = aj.topk(aj.asarray(data), k)
    assert found.indices.tolist() == order.tolist()
    assert_close(found.values, np.take_along_axis(data, order, 1), "exact")


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("ii", [(3, 3)]),
        ("iiji->ji", [(2, 2, 3, 2)]),
        ("ba", [(2, 3)]),
        ("i, j", [(2,), (3,)]),
        (",i->", [(), (3,)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        ("a...b,...b->...a", [(2, 3, 1, 4), (2, 4)]),
        ("ab,cd,bc,a->d", [(2, 3), (4, 2), (3, 4), (2,)]),
    ],
)
def test_einsum_follows_numpy(equation, shapes):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.integers(-5, 5, shape), np.int32) for shape in shapes]
    result = aj.einsum(equation, *map(aj.asarray, arrays))
    assert result.dtype is aj.int32
    assert_close(result, np.einsum(equation, *arrays))


def test_einsum_follows_autocast():
    with aj.device("meta"), aj.autocast(aj.bfloat16):
        assert aj.einsum("ij,jk", aj.ones((2, 3)), aj.ones((3, 4))).dtype is aj.bfloat16


@pytest.mark.parametrize("function", [aj.nonzero, aj.unique_all, aj.unique_values, lambda x: aj.repeat(x, x)])
def test_a_shape_that_depends_on_data_is_not_traced(function):
    with pytest.raises(aj.TraceError, match="cannot read a tensor's data"):
        aj.compile(lambda x: function(x))(aj.arange(3))


def test_bad_indices_are_reported():
    with pytest.raises(IndexError, match="one_hot: index -1"):
        aj.one_hot(aj.asarray([0, -1]), 3).tolist()
    with pytest.raises(IndexError, match="scatter_add: index 3"):
        aj.scatter_add(aj.zeros(3), aj.asarray([0, 3]), 1).tolist()


MISTAKES = {
    "einsum: .*'j' has the sizes 3 and 2": lambda x: aj.einsum("ij,jk", x, x),
    "einsum: .*'i' has the sizes 2 and 3": lambda x: aj.einsum("ii", x),
    "einsum: .*names 2 operands, but got 1": lambda x: aj.einsum("ij,jk", x),
    "einsum: .*does not name the axes": lambda x: aj.einsum("i", x),
    "einsum: .*must be letters": lambda x: aj.einsum("i.j", x),
    "einsum: .*each letter of the result": lambda x: aj.einsum("ij->k", x),
    "tensordot: .*sizes along those axes differ": lambda x: aj.tensordot(x, x, axes=1),
    "vecdot: .*same size on axis -1": lambda x: aj.vecdot(x, x[:, :1]),
    "topk: .*does not have k=4": lambda x: aj.topk(x, 4),
    "repeat: .*needs 1 or 2 counts": lambda x: aj.repeat(x, [1, 2, 3], axis=0),
    "roll: shift": lambda x: aj.roll(x, (1, 2), axis=0),
    "meshgrid: expected vectors": lambda x: aj.meshgrid(x),
    "diff: shapes": lambda x: aj.diff(x, append=x[0]),
    "searchsorted: .*must be a vector": lambda x: aj.searchsorted(x, 1),
    "scatter_add: .*differ only on axis 1": lambda x: aj.scatter_add(x, aj.asarray([[0]]), 1),
    "one_hot: indices must be integers": lambda x: aj.one_hot(x, 3),
    "nextafter: .*floating-point": lambda x: aj.nextafter(aj.arange(2), 1),
    "isin: expected a tensor": lambda x: aj.isin(x, [1, 2]),
    "iinfo: float32 is not an integer": aj.iinfo,
    "isdtype: kind must be": lambda x: aj.isdtype(x.dtype, "float"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with aj.device("meta"), pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message](aj.ones((2, 3)))


def test_einops_works_eagerly_and_compiled():
    einops = pytest.importorskip("einops.array_api")

    def mix(x):
        rows = einops.rearrange([x, x], "n (h p) w -> h (n p w)", p=2)
        means = einops.repeat(einops.reduce(rows, "h c -> h", "mean"), "h -> h c", c=2)
        packed, shapes = einops.pack([rows, means], "h *")
        return packed, einops.unpack(packed, shapes, "h *")[1]

    data = np.arange(12, dtype=np.float32).reshape(4, 3)
    compiled = aj.compile(mix)
    for function in compiled, compiled, compiled, mix:
        for result, expected in zip(function(aj.asarray(data)), mix(data), strict=True):
            assert_close(result, expected)
    assert compiled.traces == 1


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_few_of_many_are_the_start_of_a_stable_sort(dtype, largest):
    data = np.random.default_rng(0).integers(-900, 900, (4, 12_301)).astype(dtype)
    data[1] = 7
    if dtype == "float32":
        data[2, :-2], data[3, ::5000], data[3, 1:] = np.nan, np.nan, -np.inf
    keys = np.where(data != data, 1e30, np.nan_to_num(data.astype("f8"), neginf=-1e30))
    expected = np.argsort(-keys if largest else keys, kind="stable")[:, :3]
    np.testing.assert_array_equal(aj.topk(aj.asarray(data), 3, largest=largest).indices.numpy(), expected)
