"""`aj.detect_nan` names the first op that goes wrong, and the user's line."""

import inspect
import math

import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F


@pytest.fixture(params=[lambda function: function, aj.compile], ids=["eager", "compiled"])
def wrap(request):
    return request.param


def line(function, offset):
    return rf"test_detect_nan\.py:{inspect.getsourcelines(function)[1] + offset}"


def test_the_first_op_is_named(wrap):
    def f(x):
        y = aj.log(x - 2)
        return y * 3

    f, where = wrap(f), line(f, 1)
    assert math.isnan(f(aj.ones(1)).item())
    with aj.detect_nan():
        assert f(aj.full(1, 3.0)).item() == 0
        with pytest.raises(FloatingPointError, match=rf"^log\(float32\[1\]\) gave NaN at .*{where}$"):
            f(aj.ones(1))
        with pytest.raises(FloatingPointError, match=rf"^log.* gave an infinity at .*{where}$"):
            f(aj.full(1, 2.0))
        with pytest.raises(FloatingPointError, match=r"^subtract.* NaN, which an operand held already"):
            f(aj.asarray([math.nan]))


@pytest.mark.parametrize("keep", [lambda function: function, aj.checkpoint])
def test_a_backward_op_is_named_with_its_forward_line(wrap, keep):
    p = nn.Parameter(aj.zeros(2))

    def f():
        root = keep(lambda x: aj.sqrt(x))(p)
        return root.sum().backward()

    message = rf"^sqrt_backward.* infinity at .*{line(f, 2)}, for the forward call at .*{line(f, 1)}$"
    with aj.detect_nan(), pytest.raises(FloatingPointError, match=message):
        wrap(f)()


def test_a_layer_is_named():
    model = nn.Sequential(nn.Tanh(), nn.Linear(2, 2))
    nn.init.constant_(model[1].weight, 3e38)
    with aj.detect_nan(), pytest.raises(FloatingPointError, match=r"^linear.*test_detect_nan.*Sequential\.1"):
        model(aj.full((1, 2), 9.0))


def test_an_update_that_overflows_changes_nothing():
    p = nn.Parameter(aj.full(2, 3e38))
    opt = optim.SGD([p], lr=1)
    with aj.detect_nan(), pytest.raises(FloatingPointError, match=r"^optimizer_step"):
        opt.step({p: aj.full(2, -3e38)})
    assert aj.isfinite(p).all()


def test_masks_of_minus_infinity_are_no_error(wrap):
    p = nn.Parameter(aj.ones((1, 1, 2, 2)))
    opt = optim.Adam([p], betas=(0, 0.9))

    def step(keep):
        scores = aj.where(keep, p, -math.inf) + aj.triu(aj.full((2, 2), -math.inf), k=1)
        scores[..., 1] = -math.inf
        scores = aj.pad(scores, 1, constant_values=-math.inf)
        loss = F.softmax(scores).sum() + F.scaled_dot_product_attention(p, p, p, keep).sum()
        opt.step(loss.backward())
        return loss

    with aj.detect_nan():
        assert wrap(step)(aj.asarray([[True, True], [False, False]])).item() == pytest.approx(3)


def test_a_mask_does_not_hide_a_new_infinity(wrap):
    scores = aj.asarray([-math.inf, 100.0])
    with aj.detect_nan():
        assert wrap(lambda x: x * 2)(scores).tolist() == [-math.inf, 200]
        with pytest.raises(FloatingPointError, match=r"^exp.* gave an infinity"):
            wrap(aj.exp)(scores)


def test_a_block_inside_a_compiled_function_is_not_ignored():
    def f(x):
        with aj.detect_nan():
            return aj.log(x)

    with pytest.raises(aj.TraceError, match=r"test_detect_nan\.py:\d+: .*around the call"):
        aj.compile(f)(-aj.ones(1))
