"""The short cuts of eager code give what the long ways give, and spare it programs."""

import operator

import numpy as np
import pytest

import adjoin as aj
from adjoin.compiler.resizing import elementwise_plan
from adjoin.core import numbers
from adjoin.core.caches import BoundedCache
from adjoin.core.modes import is_tracing
from adjoin.nn import functional as F
from adjoin.ops import kernel


@pytest.fixture
def programs(device, monkeypatch):
    """Those linked from here on."""
    found, link = [], device.backend.link
    monkeypatch.setattr(device.backend, "link", lambda *args: found.append(args[0]) or link(*args))
    return found


def test_a_known_call_still_tells_arguments_that_are_only_equal():
    x = aj.ones((1, 1, 4, 4))
    for size, wrong in (2, 2.0), ((2, 2), (2, 2.0)):
        assert F.max_pool2d(x, size).shape == (1, 1, 2, 2)
        with pytest.raises(TypeError, match="integer"):
            F.max_pool2d(x, wrong)
    assert [aj.signbit(aj.full_like(x, zero)).any().item() for zero in (0.0, -0.0)] == [False, True]


def test_a_known_call_follows_the_modes(device):
    x, w = aj.ones((2, 3)), aj.ones((4, 3))
    assert not F.linear(x, w).requires_grad
    with aj.autocast(aj.bfloat16):
        assert F.linear(x, w).dtype is aj.bfloat16
    w.requires_grad = True
    assert F.linear(x, w).sum().backward()[w].tolist() == [[2] * 3] * 4


def test_a_known_call_marks_its_views_and_checks_its_indices():
    x = aj.arange(4).reshape(2, 2).copy()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="is a view"):
            aj.unstack(x)[1][0] = 9
        with pytest.raises(IndexError, match="take: index 7"):
            aj.take(x, aj.asarray([7]), axis=0).tolist()
        assert aj.take(x, aj.asarray([1]), axis=0).tolist() == [[2, 3]]


def test_a_known_call_advances_the_generator_and_leaves_its_saved_state(device):
    p = aj.full(64, 0.5)
    aj.random.bernoulli(p)
    state = device.rng_state()
    draws = [aj.random.bernoulli(p).tolist() for _ in range(3)]
    device.set_rng_state(state)
    assert draws[1] != draws[2] and draws == [(aj.random.uniform(64) < p).tolist() for _ in range(3)]


def test_a_known_call_gives_no_result_that_an_outside_owner_can_change(device):
    if device.name != "cpu":
        pytest.skip("it needs memory that NumPy can share")
    array = np.ones(3, np.float32)
    results = [aj.diff(x, n=0) for x in (aj.ones(3), aj.asarray(array, copy=False))]
    array[:] = 5
    assert results[1].tolist() == [1, 1, 1]


@pytest.mark.parametrize("mode", [aj.compile, lambda function: function], ids=["compiled", "eager"])
def test_indices_that_are_only_repeated_move_whole_rows(mode):
    def spread(x, index, values):
        return aj.scatter_add(x, aj.broadcast_to(index[:, :, None], values.shape), values, axis=1)

    index, values = np.array([[2, -1, 2, 0], [1, 1, 0, 3]]), np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    expected, spread = np.ones((2, 5, 3), np.float32), mode(spread)
    np.add.at(expected, (np.arange(2)[:, None], index), values)
    np.testing.assert_array_equal(spread(aj.ones((2, 5, 3)), aj.asarray(index), aj.asarray(values)), expected)
    with pytest.raises(IndexError, match="index 5"):
        spread(aj.ones((2, 5, 3)), aj.asarray(index + 2), aj.asarray(values)).tolist()


def in_place(operation):
    return lambda x, number: operation(x.copy(), number)


WITH_NUMBERS = [
    *(operator.add, operator.mul, operator.truediv, operator.lt, operator.ge, operator.eq, aj.maximum),
    *map(in_place, (operator.iadd, operator.imul)),
    lambda x, number: number - x,
    lambda x, number: aj.where(x > 1, x, number),
    lambda x, number: aj.clip(x, None, number),
    lambda x, number: aj.full(x.shape, number, dtype=x.dtype),
]


@pytest.mark.parametrize("dtype", [aj.float32, aj.bfloat16, aj.int32, aj.uint8], ids=str)
def test_numbers_sent_as_data_give_the_same_results(device, dtype, monkeypatch):
    def outcome(function, number):
        try:
            result = function(x, number)
        except (TypeError, OverflowError) as error:
            return type(error)
        return result.dtype, result.numpy().tobytes()

    if dtype not in device.backend.dtypes:
        pytest.skip(f"{device} has no {dtype}")
    x = aj.asarray([0, 1, 4, 77], dtype=dtype)
    monkeypatch.setattr(numbers, "PATIENCE", 0)
    for function in WITH_NUMBERS:
        for number in 77, -13, 0.3071, 2**40 + 1:
            numbers._recent.clear()
            assert outcome(function, number) == outcome(function, number)  # sent, and then a constant


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / (2**60 + 2**36 + 1),
        lambda x: aj.clip(x.astype(aj.int8) > 1, -1, x.astype(aj.int8)),
        lambda x: aj.where(x[:2] > 1, x, 5),
        lambda x: aj.where(x, 5, 6),
    ],
)
def test_whether_a_number_is_sent_shows_in_no_dtype_rounding_or_error(function, monkeypatch):
    def outcome(sends):
        monkeypatch.setattr(kernel, "is_passing", lambda *_: sends and not is_tracing())
        try:
            result = function(aj.asarray([0, 1, 3]))
        except (TypeError, ValueError) as error:
            return str(error)
        return result.dtype, result.tolist()

    for op in aj.divide, aj.where, aj.ops.elementwise._clip:
        monkeypatch.setattr(op, "_traced", BoundedCache(8))
    assert outcome(sends=True) == outcome(sends=False)


def test_clip_promotes_all_its_operands_together(device):
    high = aj.asarray([0, 5], dtype=aj.int32)
    assert aj.clip(high > 0, -1, high).dtype is aj.int32
    if aj.uint64 in device.backend.dtypes:
        assert aj.clip(aj.asarray([1, 2**64 - 1], dtype=aj.uint64), 2**63).tolist() == [2**63, 2**64 - 1]


def test_changing_numbers_and_positions_need_no_new_programs(programs):
    x, rows = aj.asarray([1.0, 2.0], requires_grad=True), aj.zeros((300, 3))

    def step(i):
        rows[i] = aj.full(3, i + 0.25)
        rows[i, 1:] = rows[i - 1, :2]
        return (x * (i + 0.5)).sum().backward()[x].tolist()

    for i in range(1, 100):
        step(i)
    programs.clear()
    assert [step(i) for i in range(100, 300)] == [[i + 0.5] * 2 for i in range(100, 300)]
    assert not programs and rows[299].tolist() == [299.25, 298.25, 297.25]


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8])
@pytest.mark.parametrize("shape", [(70,), (70, 3), (70, 2, 4)])
def test_writes_to_late_rows(device, dtype, shape):
    expected = np.zeros(shape, dtype)
    if expected.dtype.name not in map(str, device.backend.dtypes):
        pytest.skip(f"{device} has no {expected.dtype}")
    x = aj.asarray(expected)
    for value, key in enumerate([-1, 37, np.s_[17:60:7], np.s_[65:40:-3], np.s_[50:50], np.s_[None, 33]], 1):
        before, kept = expected.copy(), x.copy() if value == 3 else None
        expected[key] = x[key] = value
        np.testing.assert_array_equal(x, expected)
        np.testing.assert_array_equal(before if kept is None else kept, before)


@pytest.mark.parametrize(
    "operands",
    [
        lambda x, n: (x[:, :n].copy(), x[:, :n].copy()),
        lambda x, n: (x[0, :n], x[1, 0]),
        lambda x, n: (x[0, :n, :1], x[0, 0]),
        lambda x, n: (x[:, :n], x[0, 0, 0]),
        lambda x, n: (x[0, :n, 1::2], x[1, :n, ::2]),
        lambda x, n: (x.reshape(-1)[n : 2 * n], x.reshape(-1)[:n].astype(aj.int8)),
        lambda x, n: (x[0, :n].mT, x[0, :n, 0]),
    ],
)
def test_an_elementwise_plan_for_other_rows_is_the_one_that_the_compiler_makes(device, operands, monkeypatch):
    def checked(formula, specs, result, make):
        plans.append((elementwise_plan(formula, specs, result, make), make()))
        return plans[-1][0]

    data, plans = aj.arange(2 * 20 * 6, dtype=aj.float32).reshape(2, 20, 6), []
    pairs = [operands(data, n) for n in (2, 3, 6, 1, 0, 7, 20, 4)]
    monkeypatch.setattr("adjoin.core.op.elementwise_plan", checked)
    for function in aj.kernel(lambda a, b: a * 2 - b), aj.kernel(lambda a, b: a + 1):
        for a, b in pairs:
            function(a, b)
    assert len(plans) == 2 * len(pairs)
    assert all(quick == slow for quick, slow in plans)


def test_an_elementwise_op_is_compiled_once_for_any_number_of_rows(device, monkeypatch):
    function, bias = aj.kernel(lambda a, b: a * 2 - b), aj.ones(5)
    batches = [aj.ones((2, n, 5)) for n in range(1, 9)]
    function(batches[0], bias)
    monkeypatch.setattr("adjoin.core.op.compile_graph", lambda *args, **kwargs: pytest.fail("planned"))
    for x in batches:
        np.testing.assert_array_equal(function(x, bias).numpy(), x.numpy())
