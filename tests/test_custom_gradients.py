"""`aj.custom_gradient`, `gradcheck`, and penalties on gradients."""

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn
from adjoin.nn import functional as F
from adjoin.testing import gradcheck
from adjoin.testing.accuracy import assert_close


def with_rule(function, rule):
    custom = aj.custom_gradient(function)
    custom.gradient(rule)
    return custom


@pytest.fixture
def point(device):
    if aj.float64 not in device.backend.dtypes:
        pytest.skip(f"{device} has no float64")
    return aj.asarray([0.3, -0.5, 0.1], dtype=aj.float64)


def test_the_rule_replaces_the_derivative_and_sees_the_forward_values():
    rounded = with_rule(lambda x, scale: aj.round(x), lambda g, out, x, scale: g * x * scale)
    leaf = aj.asarray([0.25, 1.75], requires_grad=True)
    x = leaf * 1
    y = rounded(x, scale=2)
    x += 10
    assert y.tolist() == [0, 2]
    assert y.sum().backward()[leaf].tolist() == [0.5, 3.5]


def test_several_arguments_and_results():
    both = with_rule(
        lambda x, y, index: {"product": x * y, "sum": x + y, "index": index},
        lambda g, out, x, y, index: (g["product"] * y + g["sum"], None, None),
    )
    gradient = aj.grad(lambda x, y: both(x, y, aj.arange(2))["product"].sum(), (0, 1))
    for function in gradient, aj.compile(gradient):
        assert [g.tolist() for g in function(aj.ones(2), aj.full(2, 3.0))] == [[3, 3], [0, 0]]


def test_a_compiled_forward_pass_follows_what_the_rule_reads():
    settings, gain = {"sign": -1.0}, aj.asarray(2.0)
    reverse = with_rule(lambda x: x, lambda g, out, x: g * settings["sign"] * gain)
    forward, x = aj.compile(lambda x: reverse(x).sum()), aj.asarray([1.0], requires_grad=True)
    assert forward(x).backward()[x].tolist() == [-2]
    gain += 1
    assert forward(x).backward()[x].tolist() == [-3]
    settings["sign"] = 1.0
    assert forward(x).backward()[x].tolist() == [3]


def test_a_rule_is_differentiated_through_its_own_result(point):
    opaque = with_rule(lambda x: aj.asarray(np.exp(x.numpy())), lambda g, out, x: g * out)
    gradcheck(opaque, point, order=2)
    inside = with_rule(aj.exp, lambda g, out, x: g * out)
    gradcheck(aj.checkpoint(lambda x: aj.sin(inside(x * x))), point, order=2)


def test_mistakes_in_rules_are_explained():
    x, weight = aj.asarray([1.0, 2.0], requires_grad=True), nn.Parameter(aj.ones(2))
    with pytest.raises(RuntimeError, match="exp: it has no gradient rule"):
        aj.custom_gradient(aj.exp)(x)
    with pytest.raises(RuntimeError, match="not among its arguments"):
        with_rule(lambda x: x * weight, lambda g, out, x: g)(x)
    with pytest.raises(ValueError, match=r"exp: tensor argument 0 is \(2,\) .* gave \(\)"):
        with_rule(aj.exp, lambda g, out, x: g.sum())(x).sum().backward()
    with pytest.raises(ValueError, match="each of the 1 tensor arguments, but gave 2"):
        with_rule(aj.exp, lambda g, out, x: (g, None))(x).sum().backward()
    noisy = with_rule(aj.exp, lambda g, out, x: g * aj.random.uniform(2))
    with pytest.raises(aj.TraceError, match="draw random numbers"):
        aj.compile(lambda x: noisy(x))(x)


def test_gradcheck_notices_wrong_derivatives(point):
    with pytest.raises(AssertionError, match="at order 1, the gradient for operand 0"):
        gradcheck(with_rule(aj.exp, lambda g, out, x: g * out * 1.00001), point)
    with pytest.raises(AssertionError, match="at order 2"):
        gradcheck(with_rule(aj.exp, lambda g, out, x: g * out.detach()), point, order=2)
    with pytest.raises(TypeError, match="need float64"):
        gradcheck(aj.exp, aj.ones(2))


def convolution(functions, x, weight):
    return functions.conv2d(x, weight, stride=2, padding=1)


def attention(functions, x, weight):
    return functions.scaled_dot_product_attention(x @ weight, x, x, is_causal=True)


@pytest.mark.parametrize(
    "layer, shapes", [(convolution, [(2, 3, 6, 6), (4, 3, 3, 3)]), (attention, [(1, 2, 5, 8), (8, 8)])]
)
def test_a_gradient_penalty_reaches_the_weights(layer, shapes):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    arrays = [(rng.normal(size=shape) / 3).astype(np.float32) for shape in shapes]

    data, theirs = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        score = layer(torch.nn.functional, data, theirs).tanh().sum()
    (slopes,) = torch.autograd.grad(score, data, create_graph=True)
    (slopes.flatten(1).norm(dim=1) - 1).square().mean().backward()

    weight = nn.Parameter(aj.asarray(arrays[1]))

    def penalty_gradient(x):
        slopes = aj.grad(lambda x: layer(F, x, weight).tanh().sum())(x)
        return aj.square(aj.linalg.vector_norm(slopes, axis=(1, 2, 3)) - 1).mean().backward()[weight]

    for function in penalty_gradient, aj.compile(penalty_gradient):
        assert_close(function(aj.asarray(arrays[0])), theirs.grad.numpy())
