"""Tensors are values: a write changes one object, and a write meant for another raises."""

import operator

import pytest

import adjoin as aj
from adjoin import nn
from adjoin.testing.reference import ReferenceBackend

SIZE = 2**18


@pytest.fixture
def parameter():
    return pytest.importorskip("adjoin.nn").Parameter(aj.asarray([1.0, 2.0]))


def test_a_write_leaves_views_and_copies_alone():
    x = aj.arange(4)
    others = [x[:], x.reshape(2, 2).flatten(), x.copy(), x.detach(), aj.asarray(x), x.to(x.device)]
    same = x
    x[0] = 9
    x += 1
    assert same.tolist() == [10, 2, 3, 4]
    assert [other.tolist() for other in others] == [[0, 1, 2, 3]] * 6


def test_arithmetic_on_a_view_leaves_its_source_alone():
    x = aj.arange(4)
    view = x[1:]
    view += 10
    view[0] = 0
    assert (x.tolist(), view.tolist()) == ([0, 1, 2, 3], [0, 12, 13])


def test_a_broadcast_tensor_is_written_element_by_element():
    x, y = (aj.broadcast_to(aj.zeros(2), (2, 2)) for _ in range(2))
    x[0, 1] = 5
    y += x
    assert x.tolist() == y.tolist() == [[0, 5], [0, 0]]


def test_augmented_item_assignment():
    x = aj.zeros((2, 2))
    x[0] += 1
    x[:, 1] *= 3
    x[x == 0] -= 2
    assert x.tolist() == [[1, 3], [-2, -2]]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: operator.setitem(x, 5, 1),
        lambda x: operator.setitem(x, aj.asarray(5), 1),
        lambda x: operator.setitem(x, (slice(None), aj.asarray(5)), 1),
        lambda x: operator.iadd(x, 1),
        lambda x: operator.isub(x, aj.full(x.shape[1], -1.0)),
    ],
    ids=["integer", "tensor", "inner", "number", "row"],
)
def test_a_write_is_in_place_when_nothing_else_holds_the_memory(write):
    with aj.Device("fresh", ReferenceBackend()) as fresh:
        x = aj.zeros((512, 512))
        write(x)
    assert fresh.memory().peak < 1.1 * 4 * x.size
    assert x[5, 5].item() == 1


def test_slices_and_reshapes_share_memory(device):
    x = aj.zeros(SIZE)
    before = device.memory().used
    views = [x[1:], x.reshape(512, -1).T, x.copy(), aj.broadcast_to(x, (9, SIZE)), *aj.split(x, 2)]
    assert device.memory().used <= before
    assert sum(view.size for view in views) == 13 * SIZE - 1


def test_in_place_arithmetic_keeps_the_dtype():
    x = aj.ones(2, dtype=aj.float16)
    x += aj.ones(2)
    x *= -0.0
    assert (x.dtype, (1 / x).tolist()) == (aj.float16, [-aj.inf] * 2)
    x *= 0.0
    x *= -0.0
    assert (1 / x).tolist() == [aj.inf] * 2


@pytest.mark.parametrize(
    "view",
    [lambda x: x[0], lambda x: x.T, lambda x: x[::-1], lambda x: x.reshape(4)[1:], lambda x: next(iter(x))],
)
def test_assigning_into_a_view_raises_while_its_source_lives(view):
    x = aj.zeros((2, 2))
    with pytest.raises(RuntimeError, match=r"write `x\[i, j\] = v`"):
        view(x)[0] = 1
    own, orphan = view(x).copy(), view(aj.zeros((2, 2)))
    own[0] = orphan[0] = 1
    assert own.tolist() == orphan.tolist() != view(x).tolist()
    assert not x.any()


def test_a_tensor_that_takes_gradients_is_written_only_under_no_grad(parameter):
    same = parameter
    with pytest.raises(RuntimeError, match="no_grad"):
        parameter += 1
    with pytest.raises(RuntimeError, match="no_grad"):
        parameter[...] = 0
    with aj.no_grad():
        parameter += 1
        parameter[0] = 5
    assert parameter is same
    assert (parameter * parameter).sum().backward()[same].tolist() == [10, 6]


def test_writing_to_a_detached_parameter_raises(parameter):
    for alias in parameter.detach(), parameter.detach()[:1], parameter.detach().detach():
        with pytest.raises(RuntimeError, match=r"p\[...\] = value"):
            alias += 1
        with pytest.raises(RuntimeError, match=r"p\[...\] = value"):
            alias[0] = 1
    own = parameter.detach().copy()
    own += 1
    assert (own.tolist(), parameter.tolist()) == ([2, 3], [1, 2])


def test_gradients_use_the_values_seen_in_forward(parameter):
    x = aj.asarray([3.0, 4.0])
    y = aj.exp(parameter * x * parameter - 3)
    loss = y[0] * 1
    x[0] = 100
    y *= 7
    with aj.no_grad():
        parameter[...] = 0
    assert loss.backward()[parameter].tolist() == [6, 0]


def test_gradients_flow_through_writes():
    x = aj.asarray([1.0, 2.0], requires_grad=True)
    y = aj.ones(3)
    y[1:] = x
    y *= y
    y[2] = 0
    y += x[1]
    assert y.sum().backward()[x].tolist() == [2, 3]


def test_a_refused_write_changes_nothing():
    x = aj.arange(3)
    with pytest.raises(TypeError, match=r"divide.*float32.*int64"):
        x /= 2
    with pytest.raises(ValueError, match=r"add.*\(2, 3\).*\(3,\)"):
        x += aj.ones((2, 3), dtype=aj.int64)
    with pytest.raises(ValueError, match=r"assignment.*\(2,\).*\(3,\)"):
        x[:] = aj.ones(2)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[3] = 0
    assert x.tolist() == [0, 1, 2]


@pytest.mark.parametrize("part", [lambda x: x[0], lambda x: x.detach(), lambda x: x.T.detach()[1:]])
def test_a_replay_protects_what_it_takes_from_a_state_dict(part):
    layer, f = nn.Linear(2, 2), aj.compile(part)
    for _ in range(2):
        free = f(aj.ones((2, 2)))
        free += 1
        protected = f(layer.state_dict()["weight"])
        with pytest.raises(RuntimeError, match="detached from a parameter"):
            protected += 1


def test_a_replay_returns_views_as_views():
    f, whole = aj.compile(lambda x: x[0]), aj.zeros((2, 2, 2))
    for x in whole[0], whole[0].copy(), whole[1]:
        with pytest.raises(RuntimeError, match="is a view"):
            f(x)[0] = 1


def test_a_replay_refuses_the_writes_that_eager_code_does():
    layer, whole = nn.Linear(2, 2), aj.zeros((2, 2))
    assign, increase = aj.compile(lambda x: x.__setitem__(0, 1)), aj.compile(lambda x: x.__iadd__(1))
    assign(aj.zeros(2)), increase(aj.zeros(2))
    with pytest.raises(RuntimeError, match="is a view"):
        assign(whole[0])
    with pytest.raises(RuntimeError, match="detached from a parameter"):
        increase(layer.state_dict()["bias"])
    row = increase(whole[0])
    row[0] = 5
    assert (row.tolist(), whole.tolist()) == ([5, 1], [[0, 0], [0, 0]])
