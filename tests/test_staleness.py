"""Random sequences of compiled calls, among all that a user does between them, match the eager sequence."""

import contextlib
import copy
import os

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.testing.reference import ReferenceBackend

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

SEQUENCES = int(os.environ.get("ADJOIN_TEST_SEQUENCES", "8"))
OTHER = aj.Device("other", ReferenceBackend())
GAIN = 1.0


class Model(nn.Module):
    def __init__(self):
        self.first, self.norm, self.activation = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()
        self.dropout, self.last = nn.Dropout(0.25), nn.Linear(4, 4)
        self.register_buffer("memory", aj.zeros(4))
        self.gain, self.config, self.table = 1.0, {"shifts": [0.0]}, np.ones(4, "f4")

    def forward(self, x):
        x = self.activation(self.norm(self.first(x * getattr(x, "weight", 1))) + self.memory)
        self.memory = x.mean(0).detach()
        x = self.last(self.dropout(x)) * self.gain * GAIN * getattr(self.last.weight, "gain", 1)
        return x * aj.asarray(self.table, device=x.device) + sum(self.config["shifts"])


class User:
    """Each public method is a thing to do, in one of three variants `n`."""

    def __init__(self, wrap, device, path):
        self._devices, self._path = [device, OTHER, device], path
        for each in self._devices:
            each.seed(0)
        self.set_a_global(0)
        self._model = model = Model()
        # With a large eps, rounding cannot turn a gradient of zero into a full step.
        self._opt = opt = optim.AdamW(model.parameters(), lr=0.05, eps=0.1)
        self._average = average = optim.EMA(model, 0.5)
        self._hooks, self._kept, self._rng = [], [], np.random.default_rng(0)

        def step(x):
            loss = aj.sin(model(x)).mean()
            opt.step(loss.backward(), max_norm=1.0)
            return loss

        self._step, self._eager_step, self._forward = wrap(step), step, wrap(model)
        self._update_average = wrap(lambda: average.update())
        self.save(0)

    def _batch(self, n):
        x = aj.asarray(self._rng.standard_normal((6, 4), "f4"), device=self._model.memory.device)
        return [x, x[1:], x[:4].T][n]

    def step(self, n):
        self._kept.append(self._step(self._batch(n)))

    def step_eagerly(self, n):
        self._kept.append(self._eager_step(self._batch(n)))

    def step_on_a_weighted_batch(self, n):
        x = self._batch(0)
        x.weight = 1 + n
        self._kept.append(self._step(x))

    def step_through_the_compiled_model(self, n):
        first, second = self._forward(self._batch(0)), self._forward(self._batch(n))
        self._opt.step((first.mean() * second.var()).backward())

    def step_on_a_wrong_batch(self, n):
        with contextlib.suppress(ValueError):
            self._step(self._batch(n)[:, 1:])

    def predict(self, n):
        with aj.no_grad():
            self._kept.append(self._forward(self._batch(n)))

    def average(self, n):
        with contextlib.suppress(ValueError):  # while two parameters are tied, the average has one too many
            self._update_average()
        self._kept += self._average.state_dict().values()

    def keep_old_values(self, n):
        model = self._model
        self._kept += [
            [*model.state_dict().values()],
            [model.first.weight[1:], model.memory],
            [model.memory.copy()],
        ][n]

    def set_an_attribute(self, n):
        self._model.gain = 1 + n / 2

    def set_a_global(self, n):
        global GAIN
        GAIN = 1 - n / 4

    def change_a_container(self, n):
        self._model.config["shifts"][1:] = [0.3] * n

    def write_to_an_array(self, n):
        self._model.table[n] *= -1

    def tag_a_parameter(self, n):
        self._model.last.weight.gain = 1 + n

    def set_the_rate(self, n):
        self._opt.lr = 0.05 * n

    def set_other_settings(self, n):
        self._opt.param_groups[0].update(betas=(0.9 - n / 4, 0.9), weight_decay=n / 2)

    def freeze(self, n):
        self._model.first.requires_grad_(n == 0)

    def swap_a_layer(self, n):
        self._model.activation = [nn.Tanh, nn.SiLU, nn.Sigmoid][n]()

    def hook(self, n):
        if n:
            self._hooks.append(self._model.norm.register_forward_hook(lambda module, args, y: y / (1 + n)))
        elif self._hooks:
            self._hooks.pop().remove()

    def evaluate(self, n):
        [self._model.train, self._model.eval, self._model.dropout.eval][n]()

    def write_to_a_parameter(self, n):
        with aj.no_grad():
            self._model.first.weight[n] = 0.5

    def share_a_value(self, n):
        with aj.no_grad():
            self._model.last.weight[...] = [self._model.first.weight, self._model.last.weight.T, 0.25][n]

    def replace_a_buffer(self, n):
        self._model.memory = self._batch(n)[0]

    def replace_a_parameter(self, n):
        self._model.last.bias = self._model.first.bias if n else nn.Parameter(self._batch(0)[0])

    def reset(self, n):
        self._model.reset_parameters()

    def copy_the_model(self, n):
        self._kept += copy.deepcopy(self._model).parameters()

    def save(self, n):
        rng = self._model.memory.device.rng_state()
        aj.save(self._path, [self._model.state_dict(), self._opt.state_dict(), rng])

    def load(self, n):
        model, opt, rng = aj.load(self._path)
        self._model.load_state_dict(model)
        self._opt.load_state_dict(opt)
        self._model.memory.device.set_rng_state(rng)

    def move(self, n):
        everything = nn.ParameterList(self._opt.param_groups[0]["params"])  # some may have left the model
        for module in everything, self._model, self._average.module:
            module.to(self._devices[n])

    def reseed(self, n):
        self._model.memory.device.seed(n)

    def _outcome(self):
        moments = [x for state in self._opt.state_dict()["state"].values() for x in state.values()]
        tensors = (
            *self._kept,
            *self._model.state_dict().values(),
            *moments,
            *[d.rng_state() for d in self._devices],
        )
        return [x.numpy() for x in tensors]


DEEDS = [name for name in vars(User) if not name.startswith("_")]
CALLS = ["step", "predict", "step_through_the_compiled_model"]


@st.composite
def sequences(draw):
    """Rounds of a deed or two and then a call. With few kinds of each, old traces come into use again."""
    deeds = draw(st.permutations(DEEDS))[:5]
    calls = [("step", 0)] * 3 + [(draw(st.sampled_from(CALLS)), draw(st.integers(0, 2)))]
    between = st.lists(st.tuples(st.sampled_from(deeds), st.integers(0, 2)), min_size=1, max_size=2)
    return draw(st.lists(st.tuples(between, st.sampled_from(calls)), min_size=12, max_size=20))


def test_compiled_sequences_match_eager(device, tmp_path, drawing):
    def outcome(wrap, rounds):
        user = User(wrap, device, tmp_path / "checkpoint")
        for deeds, call in [([], ("step", 0)), *rounds]:
            for name, n in *deeds, call:
                getattr(user, name)(n)
        return user._outcome()

    @drawing(SEQUENCES)
    @hypothesis.given(sequences())
    def agree(rounds):
        for got, expected in zip(outcome(aj.compile, rounds), outcome(lambda f: f, rounds), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, equal_nan=False, strict=True)

    agree()
