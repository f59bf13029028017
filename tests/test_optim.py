"""Optimizers: ties, half precision, saved state and mistakes."""

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim


def parameter(values, dtype=None):
    return nn.Parameter(aj.asarray(values, dtype=dtype))


def test_a_tied_parameter_is_stepped_once():
    p = parameter(1.0)
    optim.SGD([p, p], lr=0.25).step((p * 1).backward())
    assert p.item() == 0.75


def test_a_step_leaves_other_holders_of_the_value_alone():
    p = parameter([1.0, 2.0])
    opt, snapshot, view = optim.SGD([p], lr=1.0), p.detach(), p[1:]
    loss = (p * p).sum()
    opt.step(loss.backward(retain_graph=True))
    assert (p.tolist(), snapshot.tolist(), view.tolist()) == ([-1, -2], [1, 2], [2])
    assert loss.backward()[p].tolist() == [2, 4]


def test_an_eager_step_updates_in_place(device):
    p = nn.Parameter(aj.ones(100_000))
    opt, grads = optim.Adam([p]), {p: aj.ones(100_000)}
    opt.step(grads)
    memory = p._value.source.buffer
    opt.step(grads)
    assert p._value.source.buffer is memory
    assert p[0].item() == pytest.approx(0.998)


def test_float16_adam_survives_a_zero_gradient():
    p = parameter([1.0, 1.0], aj.float16)
    optim.Adam([p], lr=0.25).step({p: aj.asarray([0, 2], dtype=aj.float16)})
    assert p.tolist() == [1, 0.75]


def test_small_updates_to_half_precision_add_up_and_assignments_count():
    p = parameter(1.0, aj.bfloat16)
    opt, grads = optim.SGD([p], lr=2**-12), {p: aj.ones((), dtype=aj.bfloat16)}
    for _ in range(64):
        opt.step(grads)
    assert p.item() == 1 - 2**-6
    nn.init.constant_(p, 8)
    opt.step(grads)
    assert p.item() == 8


def test_a_resumed_run_matches_bit_for_bit():
    def run(p, opt, steps):
        for _ in range(steps):
            opt.step(aj.sin(p).sum().backward())

    p = parameter([1.0, 2.0])
    opt = optim.AdamW([p], lr=0.1, betas=(0.5, 0.9))
    run(p, opt, 3)
    q, saved = nn.Parameter(p.copy()), opt.state_dict()
    run(p, opt, 3)
    resumed = optim.AdamW([q])
    resumed.load_state_dict(saved)
    run(q, resumed, 3)
    assert (q.tolist(), resumed.lr) == (p.tolist(), 0.1)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: optim.Adam([parameter([1.0]), parameter([1.0])]), r"have \[2\] parameters"),
        (lambda: optim.Adam([parameter([1.0, 2.0])]), r"exp_avg 0 is \(2,\)"),
        (lambda: optim.SGD([parameter([1.0])]), "another optimizer"),
    ],
)
def test_a_load_that_fails_changes_nothing(other, message):
    opt = optim.Adam([parameter([1.0])], lr=0.5)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(other().state_dict())
    assert opt.lr == 0.5


def test_a_rate_computed_on_the_device():
    p, clock = parameter(0.0), aj.zeros(())
    opt = optim.SGD([p])

    @aj.compile
    def step():
        clock[...] += 1
        opt.lr = 1 / clock
        opt.step((p * 1).backward())

    for _ in range(4):
        step()
    assert p.item() == pytest.approx(-25 / 12)
    assert opt.lr.item() == 0.25


def test_a_thawed_parameter_gets_its_state_when_first_stepped():
    frozen, free = nn.Parameter(aj.zeros(2), requires_grad=False), parameter([0.0])
    opt = optim.Adam([frozen, free], lr=0.5)
    step = aj.compile(lambda: opt.step((frozen + free).sum().backward()))
    step()
    assert list(opt.state_dict()["state"][0]) == ["step"]
    frozen.requires_grad = True
    step(), step(), step()
    np.testing.assert_allclose(frozen.numpy(), -1.5, rtol=1e-5)


def test_an_optimizer_of_ones_own():
    class Sign(optim.Optimizer):
        @staticmethod
        def update(p, g, moments, coefficients, settings):
            return [p - coefficients[0] * aj.sign(g)]

    p = parameter([1.0, -3.0])
    Sign([p], lr=0.5).step((p * p).sum().backward())
    assert p.tolist() == [0.5, -2.5]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda p: optim.SGD([p]).step(), TypeError, r"opt\.step\(loss\.backward\(\)\)"),
        (lambda p: optim.SGD([p]).zero_grad(), AttributeError, r"opt\.step\(loss\.backward\(\)\)"),
        (lambda p: optim.SGD([parameter(1.0)]).step((p * 2).backward()), ValueError, "none of"),
        (lambda p: optim.SGD([p]).step({p: aj.ones(3)}), ValueError, r"gradient \(3,\)"),
        (lambda p: optim.SGD([]), ValueError, "no parameters"),
        (lambda p: optim.SGD(p), TypeError, "list of parameters"),
        (lambda p: optim.SGD([p * 2]), ValueError, "computed from"),
        (lambda p: optim.SGD([{"params": [p]}, {"params": [p]}]), ValueError, "more than one group"),
        (lambda p: optim.SGD([p], lr=-1), ValueError, "at least 0"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), ValueError, "betas"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(parameter(1.0))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.AdamW, lambda t: {"betas": [0.9 - t, 0.99 - t], "eps": t / 9, "weight_decay": t}),
        (optim.SGD, lambda t: {"momentum": 0.9 - t, "dampening": t, "weight_decay": t}),
        (optim.RMSprop, lambda t: {"alpha": 0.9 - t, "momentum": t, "eps": t / 9, "weight_decay": t}),
    ],
)
def test_scheduled_settings_cost_no_trace(kind, settings):
    p, q = parameter([1.0, -2.0]), parameter([1.0, -2.0])
    opt = kind([p], lr=0.1)
    schedule = optim.lr_scheduler.StepLR(opt, 100)
    step = aj.compile(lambda: (opt.step((p * p).sum().backward()), schedule.step()))
    state = None
    for t in 0.1, 0.2, 0.3, 0.4, 0.5:
        opt.param_groups[0].update(settings(t))
        step()
        fresh = kind([q], lr=0.1, **settings(t))
        fresh.load_state_dict(fresh.state_dict() | (state or {}))
        fresh.step((q * q).sum().backward())
        state = {"state": fresh.state_dict()["state"]}
    np.testing.assert_allclose(p.numpy(), q.numpy(), rtol=1e-5)
    assert step.traces <= 2  # the second is for the schedule's count, which moves to the device


def test_a_state_that_lacks_a_moment_is_refused():
    p = parameter([1.0])
    opt = optim.Adam([p])
    opt.step(p.sum().backward())
    state = opt.state_dict()
    del state["state"][0]["exp_avg_sq"]
    with pytest.raises(ValueError, match="parameter 0 has no exp_avg_sq"):
        opt.load_state_dict(state)


def test_the_rate_follows_a_model_into_float64(device):
    if aj.float64 not in device.backend.dtypes:
        pytest.skip(f"{device} has no float64")
    layer = nn.Linear(1, 1)
    opt = optim.SGD(layer.parameters(), lr=0.1)
    nn.init.zeros_(layer.to(aj.float64).bias)
    opt.step(layer.bias.sum().backward())
    assert layer.bias.item() == -0.1


@pytest.mark.parametrize("wrap", [lambda function: function, aj.compile])
def test_an_optimizer_of_ones_own_follows_what_it_reads(wrap):
    class Plain(optim.Optimizer):
        @staticmethod
        def update(p, g, moments, coefficients, settings):
            return [rule(p, factors[0] * g)]

    p, factors, rule = parameter(0.0), [1], aj.kernel(lambda p, g: p - g)
    opt = Plain([p], lr=1)
    step, found = wrap(lambda: opt.step((p * 1).backward())), []
    for change in [(1, rule), (1, rule), (10, rule), (10, aj.kernel(lambda p, g: p + 10 * g))]:
        factors[0], rule = change
        step()
        found.append(p.item())
    assert found == [-1, -2, -12, 88]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved.pop("param_groups"), "no param_groups; is it Adam's"),
        (lambda saved: saved["state"].update({"0": saved["state"].pop(0)}), "state for '0'"),
        (lambda saved: saved["state"][0].pop("step"), "parameter 0 has no step"),
        (lambda saved: saved["state"][0].update(exp_avg=None), "parameter 0 has no exp_avg"),
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad=True, which Adam lacks"),
        (lambda saved: saved["param_groups"][0].update(eps=float("nan")), "must be at least 0"),
    ],
)
def test_a_state_that_would_be_used_only_in_part_is_refused(spoil, message):
    p = parameter([1.0])
    opt = optim.Adam([p])
    opt.step(p.sum().backward())
    saved = opt.state_dict()
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert opt.state_dict()["state"][0]["step"].item() == 1


def test_sgd_keeps_a_momentum_that_comes_without_a_step_as_from_pytorch():
    p = parameter([0.0])
    opt = optim.SGD([p], lr=1, momentum=0.5)
    opt.load_state_dict(opt.state_dict() | {"state": {0: {"momentum_buffer": aj.asarray([4.0])}}})
    opt.step(p.sum().backward())
    assert p.tolist() == [-3]


def test_the_wrong_thing_to_load_is_named():
    layer = nn.Linear(1, 1)
    opt, schedules = optim.SGD(layer.parameters()), optim.lr_scheduler
    for owner in opt, optim.LossScaler(), schedules.StepLR(opt, 1), schedules.ReduceLROnPlateau(opt):
        with pytest.raises(ValueError, match=f"is it {type(owner).__name__}'s"):
            owner.load_state_dict(layer.state_dict())
    for owner in opt, layer:
        with pytest.raises(TypeError, match="not a str"):
            owner.load_state_dict("run.safetensors")
