"""`aj.compile` returns what eager returns: state, results, gradients and memory."""

import contextlib
import copy
import dataclasses
import gc
import io
import pickle
import threading
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F
from adjoin.testing.reference import ReferenceBackend


def close(a, b):
    np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=2e-5, atol=2e-6)


def make_trainer(device, compiled):
    device.seed(1)
    model = nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2))
    model.append(nn.Linear(16, 3))
    opt = optim.AdamW(model.parameters(), lr=0.01)

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        opt.step(loss.backward(), max_norm=1.0)
        return loss

    return model, opt, aj.compile(step) if compiled else step


def batch(seed, size=8):
    rng = np.random.default_rng(seed)
    return aj.asarray(rng.standard_normal((size, 6), "f4")), aj.asarray(rng.integers(3, size=size))


def test_a_run_with_all_that_users_do_between_steps_matches_eager(device):
    def run(compiled):
        model, opt, step = make_trainer(device, compiled)
        saved = {}

        def checkpoint():
            saved.update(model=model.state_dict(), opt=opt.state_dict(), rng=device.rng_state())

        def restore():
            model.load_state_dict(saved["model"])
            opt.load_state_dict(saved["opt"])
            device.set_rng_state(saved["rng"])

        events = [
            checkpoint,
            lambda: setattr(opt, "lr", 0.05),
            model.eval,
            model.train,
            lambda: model[0].requires_grad_(False),
            lambda: model[0].requires_grad_(True),
            lambda: setattr(model[3], "p", 0.5),
            lambda: model.__setitem__(2, nn.Tanh()),
            lambda: device.seed(7),
            lambda: opt.step(model(batch(99)[0]).var().backward()),
            restore,
            model.reset_parameters,
            lambda: opt.param_groups[0].update(weight_decay=0.5),
            lambda: None,
        ]
        losses = []
        for i, event in enumerate(events):
            losses += [step(*batch(i)), step(*batch(i, size=5))]
            event()
        return aj.stack(losses), model.state_dict()

    (eager, eager_state), (compiled, compiled_state) = run(False), run(True)
    np.testing.assert_allclose(compiled.numpy(), eager.numpy(), rtol=1e-4)
    for name, value in eager_state.items():
        np.testing.assert_allclose(compiled_state[name].numpy(), value.numpy(), rtol=1e-3, atol=1e-4)


def test_new_values_cost_no_trace(device):
    model, opt, step = make_trainer(device, compiled=True)
    step(*batch(0))
    opt.lr = 0.5
    opt.param_groups[0]["lr"] = 0.25
    model.load_state_dict(model.state_dict())
    opt.load_state_dict(opt.state_dict())
    device.seed(3)
    x, y = batch(1, size=20)
    step(x[3:11], y[3:11])
    assert step.traces == 1


def test_loading_optimizer_state_keeps_no_old_moments(device):
    p = nn.Parameter(aj.zeros(10_000))
    opt = optim.Adam([p])
    step = aj.compile(lambda: opt.step(p.sum().backward()))
    step()
    gc.collect()
    before = device.memory().used
    opt.load_state_dict(opt.state_dict())
    step()
    assert device.memory().used - before < 40_000


def test_resuming_from_a_file_repeats_the_run_with_no_new_trace(device, tmp_path):
    model, opt, step = make_trainer(device, compiled=True)
    step(*batch(0))
    path = tmp_path / "run.safetensors"
    aj.save(path, {"model": model.state_dict(), "opt": opt.state_dict(), "rng": device.rng_state()})
    expected, saved = [step(*batch(i)).item() for i in (1, 2)], aj.load(path)
    for _ in range(2):
        model.load_state_dict(saved["model"])
        opt.load_state_dict(saved["opt"])
        device.set_rng_state(saved["rng"])
        assert [step(*batch(i)).item() for i in (1, 2)] == expected
    assert step.traces == 1


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adam])
def test_the_rate_reaches_a_compiled_step(optimizer):
    p = nn.Parameter(aj.zeros(()))
    opt = optimizer([p], lr=1)
    step = aj.compile(lambda: opt.step((p * 1).backward()))
    for opt.lr in 1, 0.5, 0.25, 0:
        step()
    assert p.item() == pytest.approx(-1.75)
    assert step.traces == 1


def test_state_dict_keeps_its_values_between_steps(device):
    model, _, step = make_trainer(device, compiled=True)
    taken, expected = [], []
    for i in range(3):
        step(*batch(i))
        taken.append((model.state_dict(), model[0].weight[1:3]))
        expected.append({name: value.numpy() for name, value in taken[-1][0].items()})
    step(*batch(9))
    for (state, rows), arrays in zip(taken, expected):
        for name, array in arrays.items():
            np.testing.assert_array_equal(state[name].numpy(), array)
        np.testing.assert_array_equal(rows.numpy(), arrays["0.weight"][1:3])
    assert not np.array_equal(expected[0]["0.weight"], expected[1]["0.weight"])


def test_results_belong_to_the_caller():
    f = aj.compile(lambda x: 3 * x)
    results = [f(aj.asarray([i])) for i in range(6)]
    later = aj.full(4, 7)
    f(aj.asarray([100]))
    assert [r.item() for r in results] == [0, 3, 6, 9, 12, 15]
    assert later.tolist() == [7] * 4


def test_state_that_is_returned_swapped_or_shared():
    a, b = aj.asarray([1.0, 2.0]), aj.asarray([3.0, 4.0])
    twin = a.copy()

    @aj.compile
    def step():
        old = a.copy()
        a[...] = b
        b[...] = old + twin
        return old, b.copy(), twin[1:]

    first, second = step(), step()
    assert [t.tolist() for t in first + second] == [[1, 2], [2, 4], [2], [3, 4], [4, 6], [2]]
    assert (a.tolist(), b.tolist(), twin.tolist()) == ([2, 4], [4, 6], [1, 2])


def test_two_functions_share_state():
    total = aj.zeros(3)
    add, double = aj.compile(lambda: total.__iadd__(1)), aj.compile(lambda: total.__imul__(2))
    for _ in range(3):
        assert add() is total
        double()
    assert total.tolist() == [14] * 3


def test_copies_that_two_functions_update_stay_where_they_are():
    a = aj.zeros(3)
    b = a.copy()
    read, write = aj.compile(lambda: a + 1), aj.compile(lambda: b.__iadd__(1))
    read(), write()
    buffers = a._value.source.buffer, b._value.source.buffer
    assert read().tolist() == [1] * 3
    assert a._value.source.buffer is buffers[0] and b._value.source.buffer is buffers[1]
    assert write().tolist() == [2] * 3


def current_device():
    return aj.zeros(()).device


def pickled(value):
    """Through `pickle` and back, also on a device that has no plug-in to be found by."""
    file = io.BytesIO()
    writer = pickle.Pickler(file)
    writer.dispatch_table = {aj.Device: lambda _: (current_device, ())}
    writer.dump(value)
    return pickle.loads(file.getvalue())


@dataclasses.dataclass
class Counter:
    stride: int
    calls: int = 0

    def __post_init__(self):
        self.total = aj.zeros(())

    @aj.compile(max_traces=1)
    def add(self, x):
        self.total = self.total + x * self.stride
        return self.total


def test_each_object_has_its_own_compiled_methods():
    first, one = Counter(2), aj.ones(())
    for first.calls in range(3):
        first.add(one)
    for other in copy.copy(first), copy.deepcopy(first), pickled(first):
        assert [other.add(one).item(), other.add(one).item(), other.add.traces] == [8, 10, 1]
    assert (first.total.item(), first.add.traces) == (6, 1)


def test_a_compiled_method_lets_its_object_go():
    counter = Counter(2)
    counter.add(aj.ones(()))
    alive = weakref.ref(counter)
    del counter
    gc.collect()
    assert alive() is None


def test_a_dataclass_argument_keeps_attributes_that_are_not_fields():
    assert aj.compile(lambda counter: counter.total + counter.stride)(Counter(2)).item() == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_of_compiled_modules_and_functions_use_their_own_state(duplicate):
    model, x = nn.Linear(1, 1).requires_grad_(False), aj.zeros((1, 1))
    model.bias[...] = 2
    originals = aj.compile(model), aj.compile(model.forward)
    assert [f(x).item() for f in originals] == [2, 2]
    copies = duplicate(originals)
    copies[0].bias[...] = 5
    assert [f(x).item() for f in (*originals, *copies)] == [2, 2, 5, 5]
    assert [f.traces for f in (*originals, *copies)] == [1] * 4


def test_a_write_to_an_argument_reaches_the_caller_in_place():
    @aj.compile
    def put(cache, position, value):
        cache[:, position] = value

    cache = aj.zeros((2, 4))
    for i in range(3):
        put(cache, aj.asarray(i), aj.full(2, i + 1.0))
    assert cache.tolist() == [[1, 2, 3, 0]] * 2
    assert put.traces == 1
    assert "copy before" not in put.explain() and "write back" not in put.explain()


def test_one_tensor_as_two_arguments():
    @aj.compile
    def f(a, b):
        a += 1
        return b * 1

    x, y = aj.zeros(()), aj.zeros(())
    assert [f(x, y).item(), f(x, x).item(), f(y, x).item()] == [0, 2, 2]


def test_rebound_state():
    class Cell(nn.Module):
        def __init__(self):
            self.state = None

        def forward(self, x):
            h, count = self.state or (aj.zeros_like(x), aj.zeros(()))
            self.state = h + x, count + 1
            return self.state[0]

    cell = Cell()
    step = aj.compile(cell)
    results = [step(aj.ones(2)) for _ in range(5)]
    assert [r.tolist()[0] for r in results] == [1, 2, 3, 4, 5]
    assert cell.state[1].item() == 5
    assert step.traces == 2


def test_gradients_accumulate_across_calls():
    p = nn.Parameter(aj.ones(2))
    opt = optim.SGD([p], lr=1.0)
    micro = aj.compile(lambda total, x: total + (p * x).sum().backward())
    apply = aj.compile(lambda grads: opt.step(grads / 4))
    total = aj.Gradients()
    for i in range(4):
        total = micro(total, aj.full(2, float(i)))
    apply(total)
    assert p.tolist() == [-0.5, -0.5]
    assert micro.traces == 2


class Pair(NamedTuple):
    left: aj.Tensor
    scale: float


@dataclasses.dataclass
class Report:
    value: aj.Tensor
    name: str


def test_arguments_and_results_are_nests():
    @aj.compile
    def f(batch, *, pair):
        return {"report": Report(batch["x"][0] + pair.left * pair.scale, batch["name"]), "none": None}

    for scale, name in (2.0, "a"), (2.0, "a"), (3.0, "b"):
        result = f({"x": [aj.ones(())], "name": name}, pair=Pair(aj.ones(()), scale))
        assert (result["report"].value.item(), result["report"].name, result["none"]) == (
            1 + scale,
            name,
            None,
        )
    assert f.traces == 2


def test_what_is_left_in_two_places_is_one_object_at_each_call():
    box = {"last": [aj.zeros(2)]}

    @aj.compile
    def f(x):
        box["last"] = both = [x + 1]
        return both, {"again": both}

    results = [f(aj.full(2, float(i))) for i in range(3)]
    assert f.traces == 1 and box["last"] is results[-1][0]
    assert all(first is second["again"] for first, second in results)
    assert [first[0].tolist() for first, _ in results] == [[1, 1], [2, 2], [3, 3]]


def test_host_data_inside_is_made_anew_at_each_call():
    @aj.compile
    def f(x):
        table = aj.asarray([1.0, 2.0])
        table[0] += x
        return table

    assert [f(aj.ones(())).tolist() for _ in range(3)] == [[2, 2]] * 3


def test_a_compiled_submodule_in_an_eager_model_gives_eager_gradients(device):
    class Model(nn.Module):
        def __init__(self):
            self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 1)
            self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.25))

        def forward(self, x):
            h = self.block(self.first(x))
            h = h * 2 if x.sum() > 0 else h - 1
            return self.last(self.block(h)).var()

    def run(compiled):
        device.seed(0)
        model = Model()
        keys = list(model.state_dict())
        model.block = aj.compile(model.block) if compiled else model.block
        assert list(model.state_dict()) == keys
        x = aj.abs(batch(0)[0])
        grads = [model(x * sign).backward() for sign in (1, -1, 1)]
        return [g[p] for g in grads for p in model.parameters()] + list(model.buffers())

    for compiled, eager in zip(run(True), run(False), strict=True):
        close(compiled, eager)


def test_only_the_results_that_are_used_send_gradients():
    a, b = nn.Parameter(aj.ones(2)), nn.Parameter(aj.zeros(2))
    f = aj.compile(lambda: (a * a, aj.log(b)))
    grads = f()[0].sum().backward()
    assert list(map(id, grads)) == [id(a)]
    assert grads[a].tolist() == [2, 2]


def test_backward_uses_the_values_seen_in_forward():
    w = nn.Parameter(aj.asarray([2.0]))
    x = aj.asarray([3.0], requires_grad=True)
    y = aj.compile(lambda x: w * x * x)(x)

    @aj.compile
    @aj.no_grad()
    def overwrite():
        w[...] = 100

    overwrite()
    assert y.sum().backward()[x].item() == 12


def test_higher_derivatives_through_a_compiled_function():
    cube = aj.compile(lambda x: x * x * x)
    assert aj.grad(aj.grad(cube))(aj.asarray(2.0)).item() == 12
    assert aj.compile(aj.grad(aj.grad(cube)))(aj.asarray(2.0)).item() == 12


def test_a_spent_loss_cannot_be_differentiated_again(device):
    loss = make_trainer(device, compiled=True)[2](*batch(0))
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()


def test_a_bad_label_leaves_parameters_and_optimizer_alone(device):
    model, opt, step = make_trainer(device, compiled=True)
    x, y = batch(0)
    step(x, y)

    def state():
        moments = [value for entry in opt.state_dict()["state"].values() for value in entry.values()]
        return [tensor.numpy() for tensor in [*model.parameters(), *moments]]

    before = state()
    with pytest.raises(IndexError, match="cross_entropy: index 3 "):
        step(x, aj.full(8, 3)).item()
    for old, new in zip(before, state(), strict=True):
        np.testing.assert_array_equal(new, old)
    assert np.isfinite(step(x, y).item())
    assert not np.array_equal(state()[0], before[0])


def test_a_model_can_move_between_steps(device):
    def run(other):
        model, _, step = make_trainer(device, compiled=True)
        model[3].p = 0.0
        losses = []
        for i, target in enumerate([device, other, other, device]):
            model.to(target)
            losses.append(step(*[tensor.to(target) for tensor in batch(i)]).item())
        return losses

    np.testing.assert_allclose(run(aj.Device("other", ReferenceBackend())), run(device), rtol=1e-4)


def test_arguments_can_be_moved_inside(device):
    other = aj.Device("other", ReferenceBackend())
    f = aj.compile(lambda x: x.to(device) + 1)
    results = [f(aj.asarray([i], device=other)) for i in range(2)]
    assert [(r.device, r.item()) for r in results] == [(device, 1), (device, 2)]
    with pytest.raises(aj.TraceError, match="one device"):
        aj.compile(lambda x: (x + 1).to(other))(aj.ones(1))


def test_a_step_compiles_on_meta():
    with aj.device("meta") as meta:
        step = make_trainer(meta, compiled=True)[2]
        loss = step(aj.zeros((10**6, 6)), aj.zeros(10**6, dtype=aj.int64))
    assert (loss.shape, loss.device) == ((), meta)


def test_threads_get_their_own_results(device):
    f = aj.compile(lambda x: aj.tanh(x @ x).sum() * 0 + x.sum())
    results = {}

    def work(i):
        results[i] = {f(aj.full((8, 8), float(i), device=device)).item() for _ in range(30)}

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {i: {64 * i} for i in range(4)}


@pytest.mark.parametrize("compiled", [False, True])
def test_memory_stays_flat_without_the_garbage_collector(device, compiled):
    step = make_trainer(device, compiled)[2]
    x, y = batch(0)
    total = aj.zeros(())
    gc.collect()
    gc.disable()
    try:
        used = []
        for _ in range(3):
            for _ in range(30):
                total = total + step(x, y)
            used.append(device.memory().used)
    finally:
        gc.enable()
    assert used[2] == used[1]


def test_traces_share_their_scratch_memory(device):
    def work(x):
        return aj.tanh(x @ x.T).sum()

    f = aj.compile(work)
    inputs = [aj.ones((rows, 4)) for rows in (300, 290, 280, 310)]
    gc.collect()
    before = device.memory().used
    for x in inputs * 2:
        close(f(x), work(x))
    assert device.memory().used - before < 2 * 310 * 310 * 4


def test_explain(device):
    model, _, step = make_trainer(device, compiled=True)
    assert "not been traced" in step.explain()
    step(*batch(0))
    step(*batch(0, size=4))
    model[3].p = 0.1
    step(*batch(0))
    text = step.explain()
    for part in "first call", "shapes", "['3'].p", "cross_entropy", "in place", "watched":
        assert part in text


def test_a_profiled_step_trains_as_any_other_and_names_its_kernels(device):
    def run(context):
        model, _, step = make_trainer(device, compiled=True)
        with context as found:
            losses = [step(*batch(i)).item() for i in range(2)]
        return found, step, [*losses, step(*batch(2)).item(), *model[0].weight.numpy().flat]

    (times, step, profiled), (_, _, plain) = run(aj.profile()), run(contextlib.nullcontext())
    assert profiled == plain
    assert all(name in step.explain() and name in str(times) for name in times.kernels)
    assert f"kernels: {sum(timing.calls for timing in times.kernels.values()) // 2} " in step.explain()


def test_optimizer_state_survives_moving_there_and_back(device):
    def run(wrap):
        layer, other = nn.Linear(1, 1), aj.Device("other", ReferenceBackend())
        nn.init.zeros_(layer.bias)
        opt = optim.SGD(layer.parameters(), lr=1, momentum=0.5)
        step = wrap(lambda: opt.step(layer.bias.sum().backward()))
        for target in other, device, other, device, other:
            layer.to(target)
            step()
        return layer.bias.item()

    assert run(aj.compile) == run(lambda f: f) == -8.0625


def test_state_that_a_step_creates_starts_anew_after_an_early_checkpoint():
    def run(wrap):
        p = nn.Parameter(aj.zeros(()), requires_grad=False)
        opt = optim.RMSprop([p], lr=1, alpha=0.75, eps=0)
        start, p.requires_grad = opt.state_dict(), True
        step = wrap(lambda: opt.step((p * 1).backward()))
        for _ in range(3):
            opt.load_state_dict(start)
            step()
        return p.item()

    assert run(aj.compile) == run(lambda f: f) == -6
