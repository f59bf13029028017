"""`aj.checkpoint`: the same gradients from less memory."""

import gc

import pytest

import adjoin as aj
from adjoin import nn
from adjoin.nn import functional as F
from adjoin.testing.accuracy import assert_close


def plain(function):
    return function


def make_block():
    aj.device(seed=0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh())


@pytest.mark.parametrize("compiled", ["nothing", "step", "forward"])
def test_gradients_dropout_and_statistics_are_those_of_a_plain_run(device, compiled):
    def run(wrap, compile_forward, compile_step):
        block = make_block()
        forward = compile_forward(lambda x: wrap(block)(wrap(block)(x)))
        step = compile_step(lambda x: (forward(x) * x).sum().backward())
        for _ in range(2):
            grads = step(aj.random.normal((8, 4)))
        return [grads[block[0].weight], grads[block[1].bias], block[1].running_mean, device.rng_state()]

    where = [aj.compile if compiled == part else plain for part in ("forward", "step")]
    for found, expected in zip(run(aj.checkpoint, *where), run(plain, plain, plain)):
        assert_close(found, expected.numpy())


def test_the_backward_pass_sees_the_values_and_modes_of_the_forward_pass():
    block, x = make_block(), aj.random.normal((8, 4))
    losses = []
    for wrap in plain, aj.checkpoint:
        aj.device(seed=1)
        losses.append((wrap(block)(x) * x).sum())
    block.eval()
    with aj.no_grad():
        block[0].weight[...] = 0
    expected = losses[0].backward()[block[0].weight].tolist()
    for retain in True, False:
        assert losses[1].backward(retain_graph=retain)[block[0].weight].tolist() == expected


def test_a_compiled_function_watches_the_module_inside():
    dropout = nn.Dropout(0.5)
    forward, x = aj.compile(aj.checkpoint(dropout)), aj.ones(64)
    assert set(forward(x).tolist()) == {0, 2}
    dropout.eval()
    assert set(forward(x).tolist()) == {1}


def test_it_nests_and_has_second_derivatives():
    def inner(x):
        return {"y": F.dropout(aj.sin(x * x), 0.25), "positive": x > 0}

    def outer(x):
        return aj.tanh(aj.checkpoint(inner)(aj.exp(x))["y"]) * x

    aj.testing.gradcheck(aj.checkpoint(outer), aj.asarray([0.3, -0.5, 0.1], dtype=aj.float64), order=2)


def test_eager_code_inside_may_read_data_and_runs_once():
    seen = []

    @aj.checkpoint
    def logged(x):
        seen.append((x * 2).item())
        return aj.square(x * aj.asarray(2.0))

    assert aj.grad(logged)(aj.asarray(3.0)).item() == 24
    assert seen == [6]


def deep_loss(wrap, weights, x):
    def block(x, weight):
        hidden = aj.tanh(x @ weight)
        return x + aj.tanh(aj.tanh(hidden @ weight) @ weight) @ weight

    for weight in weights:
        x = wrap(block)(x, weight)
    return aj.square(x).mean()


def deep_operands():
    return [nn.Parameter(aj.random.normal((16, 16)) / 8) for _ in range(8)], aj.random.normal((1024, 16))


def test_only_inputs_are_kept_and_they_go_without_the_collector(device):
    weights, x = deep_operands()
    gc.collect()
    gc.disable()
    try:
        before = device.memory().used
        loss = deep_loss(aj.checkpoint, weights, x)
        assert (device.memory().used - before) // (4 * x.size) == len(weights)
        del loss
        assert device.memory().used == before
    finally:
        gc.enable()


def test_a_compiled_step_needs_less_memory(device, monkeypatch):
    monkeypatch.setattr(device.backend, "arena_slack", 0)
    weights, x = deep_operands()

    def run(wrap):
        step = aj.compile(lambda x: deep_loss(wrap, weights, x).backward()[weights[0]])
        gc.collect()
        before, gradient = device.memory().used, step(x)
        return gradient, device.memory().used - before

    (expected, usual), (found, less) = run(plain), run(aj.checkpoint)
    assert_close(found, expected.numpy())
    assert less < usual / 2
