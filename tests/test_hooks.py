"""Forward hooks, and `nn.summary`, which is built on them."""

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn

either_way = pytest.mark.parametrize("wrap", [lambda model: model, aj.compile], ids=["eager", "compiled"])


class Scale(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(aj.asarray(2.0))

    def forward(self, x, shift=0):
        return x * self.weight + shift


def number(value):
    return aj.asarray(float(value))


@either_way
def test_hooks_replace_arguments_and_results_until_removed(wrap):
    model = wrap(nn.Sequential(Scale()))
    assert model(number(1)).item() == 2
    after = model[0].register_forward_hook(lambda module, args, result: result + args[0])
    assert model(number(1)).item() == 3
    with model[0].register_forward_pre_hook(lambda module, args: args[0] * 10):
        assert model(number(1)).item() == 30
        with model[0].register_forward_hook(lambda module, args, result: -result, prepend=True):
            assert model(number(1)).item() == -10
    after.remove()
    after.remove()
    assert model(number(1)).item() == 2
    if wrap is aj.compile:
        assert model.traces == 4


@either_way
def test_hooks_with_keywords_on_the_outermost_module(wrap):
    model = wrap(Scale())
    model.register_forward_pre_hook(lambda module, args, kwargs: (args, {"shift": 5}), with_kwargs=True)
    model.register_forward_hook(lambda module, args, kwargs, y: y * kwargs["shift"], with_kwargs=True)
    assert model(number(1)).item() == 35
    assert model.forward(number(1)).item() == 2


@either_way
def test_a_hook_keeps_features_that_gradients_flow_through(wrap):
    model, features = wrap(nn.Sequential(Scale(), Scale())), {}

    def keep(module, args, result):
        features["first"] = result

    model[0].register_forward_hook(keep)
    for x in range(1, 5):
        loss = model(number(x)) + 10 * features["first"]
        assert features["first"].item() == 2 * x
        assert loss.backward()[model[0].weight].item() == 12 * x
    if wrap is aj.compile:
        assert model.traces == 2  # the first call adds the key


def test_a_compiled_hook_that_appends_at_every_call_raises():
    model, seen = aj.compile(nn.Sequential(Scale())), []
    model[0].register_forward_hook(lambda module, args, result: seen.append(result))
    model(number(1))
    with pytest.raises(aj.TraceError, match="changes seen"):
        model(number(1))


class Remembering(nn.Module):
    def __init__(self):
        self.features = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
        self.cell = nn.LSTMCell(6, 3).requires_grad_(False)
        self.offset, self.state = aj.ones(4), None

    def forward(self, x, steps=1):
        x = self.features(x + self.offset)
        for _ in range(steps):
            self.state = self.cell(x, self.state)
        return self.state[0]


def test_summary_lists_each_call():
    assert repr(nn.summary(Remembering(), aj.zeros((5, 4)), steps=2)).splitlines() == [
        "layer       kind         result          parameters",
        "(model)     Remembering  (5, 3)                 174",
        "features    Sequential   (5, 6)                  42",
        "features.0  Linear       (5, 6)                  30",
        "features.1  BatchNorm1d  (5, 6)                  12",
        "features.2  Dropout      (5, 6)                   0",
        "cell        LSTMCell     (5, 3), (5, 3)         132",
        "cell        LSTMCell     (5, 3), (5, 3)         132",
        "174 parameters, 42 trainable, 752 bytes of state",
    ]


def test_summary_allocates_nothing_and_changes_nothing(device):
    model = aj.compile(Remembering())
    x = aj.broadcast_to(aj.zeros(4), (2**40, 4))
    names, generator = set(vars(model.cell)), device.rng_state()
    peak = device.memory().peak
    assert nn.summary(model, x).calls[0].shapes == [(2**40, 3)]
    with pytest.raises(ValueError, match="do not broadcast"):
        nn.summary(model, x[:, :3])
    assert device.memory().peak == peak
    assert (model.state, model.traces, set(vars(model.cell))) == (None, 0, names)
    assert model.features[1].num_batches_tracked.item() == 0
    np.testing.assert_equal(device.rng_state().numpy(), generator.numpy())
