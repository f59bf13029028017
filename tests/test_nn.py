"""Modules: their members, state, devices and errors."""

import copy
import pickle

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.testing.reference import ReferenceBackend


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("scale", aj.ones(()), persistent=False)

    def forward(self, x):
        return self.head(self.body(self.table(x))) * self.scale


def arrays(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def test_names():
    net = Net()
    parameters = ["table.weight", "body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"]
    buffers = ["body.1.running_mean", "body.1.running_var", "body.1.num_batches_tracked"]
    assert [name for name, _ in net.named_parameters()] == parameters
    assert [name for name, _ in net.named_buffers()] == ["scale", *buffers]
    assert list(net.state_dict()) == [*parameters, *buffers, "head.weight"]
    assert "(0): Linear(4, 4, bias=True)" in repr(net)


def test_members_can_be_replaced_and_removed_but_not_by_mistake():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"weight\[\.\.\.\] = value"):
        layer.weight = aj.ones((2, 2))
    layer.bias = None
    assert list(layer.state_dict()) == ["weight"]
    del layer.weight
    assert not layer.state_dict()


def test_containers():
    layers = [nn.ReLU(), nn.Tanh(), nn.Identity()]
    model = nn.Sequential(*layers, layers[0])
    assert (len(model), model[-1], list(model[1:3])) == (4, layers[0], layers[1:])
    assert isinstance(model[:2], nn.Sequential)
    with pytest.raises(TypeError, match="holds modules"):
        nn.Sequential(aj.tanh)


def test_zero_init_draws_nothing_and_reset_parameters_does_the_rest(device):
    device.seed(3)
    expected = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.LSTM(3, 4), nn.LayerNorm(4))
    device.seed(3)
    with nn.zero_init():
        model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.LSTM(3, 4), nn.LayerNorm(4))
    assert not any(array.any() for array in arrays(model).values())
    parameters = list(model.parameters())
    model.reset_parameters()
    np.testing.assert_equal(arrays(model), arrays(expected))
    assert list(map(id, model.parameters())) == list(map(id, parameters))


def test_initial_values():
    weight = nn.Linear(400, 100).weight.numpy()
    assert np.abs(weight).max() <= 0.05
    assert weight.std() == pytest.approx(0.05 / 3**0.5, rel=0.02)
    table = nn.Embedding(400, 100, padding_idx=1).weight.numpy()
    assert table.std() == pytest.approx(1, rel=0.02)
    assert not table[1].any()


def test_layers_draw_from_their_own_device(device):
    other = aj.Device("other", ReferenceBackend())
    other.seed(5)
    device.seed(5)
    there = nn.Linear(3, 3, device=other)
    assert there.weight.device is other
    np.testing.assert_allclose(nn.Linear(3, 3).weight.numpy(), there.weight.numpy(), atol=1e-7)


def test_moving_keeps_objects_ties_and_values(device):
    net, other = Net(), aj.Device("other", ReferenceBackend())
    before, weight = arrays(net), net.table.weight
    assert net.to(other) is net
    assert net.head.weight is weight and weight.requires_grad
    assert {tensor.device for tensor in [*net.parameters(), *net.buffers()]} == {other}
    with pytest.raises(aj.DeviceError, match=r"other.*Net\.table"):
        net(aj.asarray([0, 1]))
    np.testing.assert_equal(arrays(net.to(device)), before)


def test_converting_leaves_integers_alone():
    norm = nn.BatchNorm1d(2).to(aj.bfloat16)
    assert [t.dtype for t in norm.state_dict().values()] == [aj.bfloat16] * 4 + [aj.int64]
    assert norm(aj.ones((3, 2), dtype=aj.bfloat16)).dtype is aj.bfloat16


def test_a_huge_model_runs_on_meta():
    with aj.device("meta"):
        model = nn.Sequential(nn.Linear(10**6, 10**6), nn.ReLU(), nn.Linear(10**6, 10))
        grads = model(aj.zeros((10**5, 10**6))).sum().backward()
    assert grads[model[0].weight].shape == (10**6, 10**6)


def test_one_name_of_a_tied_pair_is_enough():
    source, net = Net(), Net()
    state = source.state_dict()
    del state["table.weight"]
    assert net.load_state_dict(state) == ([], [])
    np.testing.assert_equal(arrays(net), arrays(source))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("body.1.bias"), "missing keys: body.1.bias"),
        (lambda state: state.update(extra=aj.ones(1)), "unexpected keys: extra"),
        (
            lambda state: state.update({"body.1.bias": aj.ones(1)}),
            r"body.1.bias is \(1,\) but must be \(4,\)",
        ),
    ],
)
def test_a_load_that_fails_changes_nothing(change, message):
    net, state = Net(), Net().state_dict()
    before = arrays(net)
    change(state)
    with pytest.raises(ValueError, match=message):
        net.load_state_dict(state)
    np.testing.assert_equal(arrays(net), before)


def test_loading_without_strict_reports_the_keys():
    layer = nn.Linear(1, 1)
    assert layer.load_state_dict({"weight": np.array([[3.0]]), "x": 0}, strict=False) == (["bias"], ["x"])
    assert (layer.weight.item(), layer.weight.dtype) == (3, aj.float32)


def test_writes_that_would_miss_the_parameter_raise():
    layer = nn.Linear(2, 2)
    for alias in layer.weight[0], layer.state_dict()["bias"]:
        with pytest.raises(RuntimeError, match="would not change"):
            nn.init.zeros_(alias)


def test_a_deep_copy_is_a_model_of_its_own():
    net = Net()
    twin = copy.deepcopy(net)
    before = arrays(net)
    optim.SGD(twin.parameters(), lr=1.0).step(twin(aj.asarray([0, 1, 2])).var().backward())
    assert twin.head.weight is twin.table.weight and isinstance(twin.head.weight, nn.Parameter)
    assert not np.array_equal(twin.head.weight.numpy(), before["head.weight"])
    np.testing.assert_equal(arrays(net), before)


def test_pickling():
    with aj.device("meta"):
        assert pickle.loads(pickle.dumps(nn.Sequential(nn.Dropout(0.25))))[0].p == 0.25


@pytest.mark.parametrize("wrap", [lambda model: model, aj.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: aj.ones((2, 4)), ValueError, r"linear: input \(2, 8\).*weight \(3, 9\).*\.1\.1, a Linear"),
        (
            lambda: aj.ones((2, 4), dtype=aj.float64),
            TypeError,
            r"linear: .*float64\[2, 4\].*float32.*\.0, a Linear",
        ),
        (lambda: aj.ones((2, 4), device="meta"), aj.DeviceError, r"linear: .* on meta, .*\.0, a Linear"),
        (lambda: np.ones((2, 4)), TypeError, r"linear: .*aj\.asarray.*\.0, a Linear"),
    ],
)
def test_errors_name_the_op_the_operands_and_the_layer(wrap, make, error, message):
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), nn.Linear(9, 3))))
    with pytest.raises(error, match=message):
        model(make())


def test_habits_from_pytorch_get_advice():
    layer = nn.Linear(1, 1)
    for habit, advice in (layer.cuda, r'to\("cuda"\)'), (layer.zero_grad, "backward"):
        with pytest.raises(AttributeError, match=advice):
            habit()


def test_append_overwrites_nothing_after_a_member_is_deleted():
    first, second, third = (nn.ReLU() for _ in range(3))
    modules = nn.ModuleList([first, second])
    delattr(modules, "0")
    assert list(modules.append(third)) == [second, third]


def test_insert_and_del_number_the_modules_anew():
    first, second, third = (nn.ReLU() for _ in range(3))
    modules = nn.ModuleList([first])
    modules += [second]
    modules.insert(1, third)
    del modules[0]
    with pytest.raises(TypeError, match="holds modules"):
        modules.insert(0, None)
    assert list(modules.named_children()) == [("0", third), ("1", second)]


def test_a_slice_of_a_sequential_keeps_its_keys():
    model = nn.Sequential(nn.ReLU(), nn.Linear(1, 1, bias=False))
    model.add_module("head", nn.Linear(1, 1, bias=False))
    assert list(model[1:].state_dict()) == ["1.weight", "head.weight"]


def test_a_checkpointed_module_cannot_be_stored_without_its_parameters():
    with pytest.raises(TypeError, match=r"aj.checkpoint\(self.block\)\(x\)"):
        nn.Module().block = aj.checkpoint(nn.Linear(1, 1))


def test_a_compiled_function_loads_a_copy_but_does_not_make_one():
    model, target = nn.Linear(1, 1), nn.Linear(1, 1)
    with pytest.raises(aj.TraceError, match="deepcopy the model outside"):
        aj.compile(lambda x: copy.deepcopy(model)(x))(aj.ones(1))
    aj.compile(lambda: target.load_state_dict(model.state_dict()))()
    assert target.weight.item() == model.weight.item()


@pytest.mark.parametrize("rebinds", [False, True])
def test_a_detached_buffer_from_any_compiled_call_refuses_writes(rebinds):
    layer = nn.BatchNorm1d(2)

    @aj.compile
    def read():
        if rebinds:
            layer.running_mean = layer.running_mean + 1
        return layer.running_mean.detach(), layer.state_dict()["weight"][:1]

    for _ in range(3):
        for alias in *read(), layer.running_mean.detach():
            with pytest.raises(RuntimeError, match="detached from a parameter or buffer"):
                alias += 1


def test_containers_of_parameters():
    model = nn.ModuleDict(
        {"list": nn.ParameterList([aj.ones(1)]), "dict": nn.ParameterDict({"a": aj.ones(2)})}
    )
    model["list"].append(model["dict"]["a"])
    model.register_parameter("gain", nn.Parameter(aj.ones(())))
    assert list(model.state_dict()) == ["gain", "list.0", "list.1", "dict.a"]
    assert [p.shape for p in model.get_submodule("list")] == [(1,), (2,)]
    assert [len(list(model.parameters(recurse))) for recurse in (True, False)] == [3, 1]
