"""`aj.kernel`: Python functions of scalars as elementwise ops."""

import math

import numpy as np
import pytest

import adjoin as aj
from adjoin.testing.accuracy import assert_close

GAIN = 2


@aj.kernel
def softshrink(x, t):
    return x - t if x > t else (x + t if x < -t else 0.0)


def slope(function, points):
    return aj.grad(lambda x: function(x).sum())(aj.asarray(points))


@pytest.mark.parametrize("mode", [lambda f: f, aj.compile], ids=["eager", "compiled"])
def test_a_kernel_broadcasts_and_has_a_derivative(mode):
    def step(x, t):
        return softshrink(x, t), *aj.grad(lambda x, t: softshrink(x, t).sum(), (0, 1))(x, t)

    y, to_x, to_t = mode(step)(aj.asarray([-3.0, 0.5, 1.5]), aj.asarray([[1.0], [2.0]]))
    assert y.tolist() == [[-2, 0, 0.5], [-1, 0, 0]]
    assert (to_x.tolist(), to_t.tolist()) == ([2, 0, 1], [[0], [1]])


def test_arguments_may_be_numbers_and_keywords():
    @aj.kernel
    def affine(x, gain=2, shift=0):
        return +x * gain + shift

    x = aj.asarray([1.0])
    found = [affine(x), affine(3, x), affine(x, shift=x), affine(gain=x, x=5, shift=1), softshrink(x, t=0.25)]
    assert [y.item() for y in found] == [2, 3, 3, 6, 0.75]


def test_several_results_share_one_derivative():
    @aj.kernel
    def polar(radius, angle):
        return radius * aj.cos(angle), radius * aj.sin(angle), angle > 0

    radius, angle = (aj.asarray(value, requires_grad=True) for value in (2.0, 0.5))
    x, y, upper = polar(radius, angle)
    assert upper.dtype is aj.bool
    assert_close(x.backward(retain_graph=True)[angle], -2 * math.sin(0.5))
    assert_close((x * x + y * y).backward()[radius], 4)


def test_python_logic_and_other_kernels_work():
    @aj.kernel
    def function(x):
        if not (-2 < x < 2 or x == 5):
            return max(x, -3)
        for _ in range(2):
            x = softshrink(x, 0.5)
        return x

    assert function(aj.asarray([-4.0, -1.5, 0.2, 3, 5])).tolist() == [-3, -0.5, 0, 3, 4]


@aj.kernel
def positive_part(x):
    return x if x > 0 else 0.0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: aj.sqrt(x) if x > 0 else 0.0,
        lambda x: aj.where(x > 0, aj.sqrt(x), 0),
        lambda x: aj.sqrt(positive_part(x)),
        lambda x: aj.sqrt(aj.clip(x, 0, 9)),
        lambda x: aj.sqrt(2 * aj.maximum(x, 0) - positive_part(x)),
    ],
    ids=["if", "where", "inner if", "clip", "sum"],
)
def test_only_the_branch_taken_contributes_to_the_gradient(function):
    assert slope(aj.kernel(function), [-1.0, 4.0]).tolist() == [0, 0.25]


def test_second_derivative():
    cubic = aj.kernel(lambda x: x**3 if x > 0 else aj.exp(x))
    assert_close(slope(aj.grad(lambda x: cubic(x).sum()), [-1.0, 2.0]), [math.exp(-1), 12])


def test_a_derivative_can_be_replaced():
    straight_through = aj.kernel(lambda x: aj.round(x))
    straight_through.derivative(lambda t, out, x: t)
    assert slope(lambda x: straight_through(x) ** 2, [1.25, 2.75]).tolist() == [2, 6]


def test_half_precision_is_rounded_once():
    function = aj.kernel(lambda x: (x * x + 1) - x * x)
    y = function(aj.asarray([300], dtype=aj.float16))
    assert (y.dtype, y.item()) == (aj.float16, 1)


def test_a_kernel_follows_what_it_reads_from_outside(monkeypatch):
    shift, options = 1, {"power": 1}
    inner = aj.kernel(lambda x, weights=[1]: x * GAIN * weights[0])
    function = aj.kernel(lambda x: (inner(x) + shift) ** options["power"])
    x = aj.asarray(1.0)
    found = [function(x).item()]
    monkeypatch.setitem(globals(), "GAIN", 3)
    found.append(function(x).item())
    shift = 2
    found.append(function(x).item())
    options["power"] = 2
    found.append(function(x).item())
    inner.function.__defaults__[0][0] = 0
    assert [*found, function(x).item()] == [3, 4, 5, 25, 4]


def halving(x):
    while x > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: math.exp(x), TypeError, r"use aj\.exp"),
        (lambda x: np.exp(x), TypeError, r"\(float32\[2\]\)"),
        (lambda x: x + aj.ones(2), TypeError, "make it an argument"),
        (lambda x: (x, x) if x > 0 else x, ValueError, "different numbers of results"),
        (lambda x: x if x > 0 else None, TypeError, "NoneType"),
        (halving, ValueError, r"halving\(float32\[2\]\): .* a loop cannot depend on its values"),
    ],
)
def test_what_a_kernel_cannot_do_is_explained(function, error, message):
    with pytest.raises(error, match=message):
        aj.kernel(function)(aj.ones(2))


class Settings:
    gain = 2

    def read(self):
        return self.gain


@pytest.mark.parametrize("wrap", [lambda function: function, aj.compile])
@pytest.mark.parametrize("read", [lambda s: s.read(), lambda s, name="gain": getattr(s, name)])
def test_a_kernel_and_its_rule_follow_data_however_they_reach_it(wrap, read):
    value, slope, x = Settings(), Settings(), aj.ones(())
    scale = aj.kernel(lambda x: x * read(value))
    scale.derivative(lambda t, out, x: t * read(slope))
    assert scale(x).item() == 2
    both = wrap(aj.value_and_grad(lambda x: scale(x)))
    for value.gain, slope.gain in (2, 2), (5, 2), (5, 7), (2, 2), (2, 2):
        assert [y.item() for y in both(x)] == [value.gain, slope.gain]
