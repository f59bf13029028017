"""Random programs: eager, compiled and a float64 reference must agree, on results, writes and gradients.

The reference is NumPy on complex numbers, whose tiny imaginary parts carry a derivative along. How far a
result may be off is found by running it again with every rounding exaggerated, so cancellation and near ties
widen the bound of just the programs that have them.
"""

import functools
import math
import os
import types
from typing import NamedTuple

import numpy as np
import pytest

import adjoin as aj
from adjoin.core import dtypes
from adjoin.nn import functional as F
from adjoin.testing import layouts
from adjoin.testing.accuracy import float_info, precise
from adjoin.testing.reference import ReferenceBackend

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

PROGRAMS = int(os.environ.get("ADJOIN_TEST_PROGRAMS", "40"))
INPUTS = 3
SIZES = [3, 2, 4, 1, 6, 12, 17, 1, 2, 3, 4, 5, 8, 33, 0]
DTYPES = (
    [aj.float32] * 6 + [aj.float64] * 4 + [aj.float16, aj.bfloat16, aj.int32, aj.int64, aj.uint8, aj.bool]
)
LARGE = [(130, 64), (2, 4099), (1030, 5), (257, 33), (3, 48, 70), (96, 96), (8, 16, 40)]
LAYOUTS = [aj.asarray, aj.asarray, layouts.transposed, layouts.sliced, layouts.misaligned]
TINY = 2.0**-600  # its square is 0, so it never shows in a real part
EXAGGERATION = 8

MOVES = [
    "{x}[{key}]",
    "{x}[{picking}]",
    "{x}.reshape({reshaped})",
    "xp.permute_dims({x}, {order})",
    "xp.broadcast_to({x}, {wider})",
    "xp.pad({x}, {widths})",
    "xp.roll({x}, {small}, axis={axis})",
    "xp.take({x}, xp.asarray({picks}), axis={axis})",
    "xp.max({x}, axis={axes}, keepdims={flag})",
    "xp.min({x}, axis={axes}, keepdims=True)",
    "xp.argmax({x}, axis={axis}, keepdims={flag})",
    "xp.sort({x}, axis={axis})",
    "xp.tril({x}.mT)",
    "xp.take_along_axis({x}, xp.argmax({y}, {axis}, keepdims=True) % {x}.shape[{axis}], axis={axis})",
    "xp.repeat({x}, 2, axis={axis})",
    "{x} // 3",
    "F.relu({x})",
    "detached({x})",
]
"""Steps that round nothing."""
SUMS = [
    "{x} + {y}",
    "{x} - {y}",
    "{x} * {y}",
    "{x} * {small}",
    "{x} - {y}.reshape({x}.shape)",
    "{x} / ({y} * {y} + 1.5)",
    "xp.sin({x})",
    "xp.tanh({x})",
    "xp.maximum({x}, {y})",
    "xp.where(xp.less({x}, {y}), {x}, {z})",
    "xp.astype({x}, xp.{dtype})",
    "xp.sum({x}, axis={axes}, keepdims={flag})",
    "{x} - xp.mean({x}, axis={axes}, keepdims=True)",
    "{x} / xp.sqrt(xp.var({x}, axis={axes}, keepdims=True) + 1)",
    "F.softmax({x}, {axis})",
    "F.layer_norm({x}, {x}.shape[-1], {y}.reshape(-1, {x}.shape[-1])[-1], eps=0.5)",
    "F.linear({x}, {y}.reshape(-1, {x}.shape[-1])[:{few}], {y}.reshape(-1, {x}.shape[-1])[:{few}, 0])",
    "F.scaled_dot_product_attention({x}, {y}, {z}, is_causal={flag})",
    "F.conv1d({x}, {y}[:{few}, :, :{reach}], stride={stride}, padding={small})",
    "F.cross_entropy({x}, xp.argmax({y}, axis=-1) % {x}.shape[-1], reduction='none', axis=-1)",
    "xp.checkpoint(lambda x, y: xp.tanh(x * y) * x)({x}, {y})",
    "xp.cumulative_sum({x}, axis={axis})",
    "xp.concat([{x}, {y}], axis={axis})",
    "xp.stack([{x}, {y}, {x}], axis={axis})",
    "{x} @ {y}",
    "{x} @ {y}.mT",
    "{x}.mT @ {y}",
    "assigned({x}, at[{key}], {y}[{key}])",
    "assigned({x}, at[{key}], xp.sum({y}))",
    "assigned({x}, at[{picking}], {y}[{picking}])",
    "increased({x}, at[{key}], {y}[{key}])",
    "xp.random.{distribution}({x}.shape)",
]


class Cramped(ReferenceBackend):
    """Makes the compiler split reductions and limit kernels, at sizes that are quick to test."""

    max_buffers = 6

    def can_host(self, reduction):
        return reduction.contiguous

    def split(self, reduction):
        return min(5, reduction.length // 4)


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def increased(x, key, value):
    x = x.copy()
    x[key] += value
    return x


ADJOIN = {"xp": aj, "F": F, "detached": aj.Tensor.detach}
ADJOIN |= {"at": np.s_, "assigned": assigned, "increased": increased}


# The reference. Floats are complex128 and all else int64. Only the real part decides a comparison.


def extreme(find, x, axis, keepdims):
    best = find(x.real, axis=axis, keepdims=True)
    if np.iscomplexobj(x):  # ties share the derivative
        best = best + 1j * np.mean(x.imag, axis=axis, keepdims=True, where=x.real == best)
    return best if keepdims else best.squeeze(axis)


def softmax(x, axis):
    powers = np.exp(x - x.real.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x, size, weight, eps):
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def attention(q, k, v, is_causal):
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    hidden = np.triu(np.ones(scores.shape[-2:], bool), 1) & is_causal
    return softmax(np.where(hidden, -1e30, scores), -1) @ v


def conv1d(x, weight, stride, padding):
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2], axis=2)
    return np.einsum("nclk,ock->nol", windows[:, :, ::stride], weight)


def cross_entropy(x, labels, reduction, axis):
    return -np.log(np.take_along_axis(softmax(x, axis), np.asarray(labels)[..., None], axis)[..., 0])


class Reference(types.SimpleNamespace):
    def __getattr__(self, name):
        return getattr(np if name not in map(str, DTYPES) else aj, name)


REFERENCE = ADJOIN | {
    "xp": Reference(
        max=functools.partial(extreme, np.max),
        min=functools.partial(extreme, np.min),
        maximum=lambda x, y: extreme(np.max, np.stack(np.broadcast_arrays(x, y)), 0, False),
        less=lambda x, y: x.real < y.real,
        argmax=lambda x, axis, **options: np.argmax(x.real, axis, **options),
        sort=lambda x, axis: np.take_along_axis(x, np.argsort(x.real, axis, stable=True), axis),
        var=lambda x, **options: np.mean((x - np.mean(x, **options)) ** 2, **options),
        astype=lambda x, dtype: x,
        checkpoint=lambda function: function,
    ),
    "F": types.SimpleNamespace(
        relu=lambda x: np.where(x.real > 0, x, 0),
        linear=lambda x, weight, bias: x @ weight.T + bias,
        softmax=softmax,
        layer_norm=layer_norm,
        scaled_dot_product_attention=attention,
        conv1d=conv1d,
        cross_entropy=cross_entropy,
    ),
    "detached": np.real,
    "assigned": lambda x, key, value: assigned(x.astype(np.result_type(x, value)), key, value),
}


def stored(array, dtype):
    array = np.asarray(array)
    if dtype.is_float:
        return array.astype(complex)
    return dtypes.converted(array.real, dtype).astype(np.int64)


def rounding(*types):
    return max([float(float_info(dtype).eps) for dtype in types if dtype.is_float], default=0)


def shaken(array, size, rng):
    """`array` with errors of up to `size`, in its values and in their derivatives."""
    parts = array.real, array.imag / TINY
    errors = size * rng.uniform(0.5, 1, (2, *array.shape)) * rng.choice([-1, 1], (2, *array.shape))
    real, slope = (x + (1 + abs(x)) * error for x, error in zip(parts, errors))
    return np.asarray(real + 1j * TINY * slope)


class Step(NamedTuple):
    code: str
    shape: tuple[int, ...]
    dtype: aj.DType
    rounding: float


class Program(NamedTuple):
    """Values are named v0, v1 and so on: the inputs, then the steps. The last is a loss."""

    arrays: list[np.ndarray]
    layouts: list
    steps: list[Step]
    results: list[int]
    updates: dict[int, int]
    """For some inputs, the value that is written over them."""

    def __repr__(self):
        lines = [f"{layout.__name__}({x.dtype}{x.shape})" for x, layout in zip(self.arrays, self.layouts)]
        lines += [step.code for step in self.steps]
        return (
            "".join(f"\nv{i} = {line}" for i, line in enumerate(lines)) + f"\n{self.results} {self.updates}"
        )

    def run(self, inputs):
        values = {f"v{i}": x for i, x in enumerate(inputs)}
        for step in self.steps:
            values[f"v{len(values)}"] = eval(step.code, ADJOIN | values)
        return list(values.values())

    def reference(self, inputs, drawn, noise=0, seed=0):
        """All values. Random ones are taken from `drawn`."""
        rng = np.random.default_rng(seed)
        values = {f"v{i}": x for i, x in enumerate(inputs)}
        for step in self.steps:
            value = drawn[len(values)] if "random" in step.code else eval(step.code, REFERENCE | values)
            value = stored(value, step.dtype)
            if noise and step.dtype.is_float:
                value = shaken(value, noise * step.rounding, rng)
            values[f"v{len(values)}"] = value
        return list(values.values())


class Blanks(dict):
    """Fills the blanks of a step on the value `x`, drawing each when it is first asked for."""

    def __init__(self, draw, values, usable):
        self.draw, self.values, self.usable = draw, values, usable
        self.shape = values[self["x"]].shape

    def pick(self, choices):
        return self.draw(st.sampled_from(list(choices))) if len(choices) else np.empty(0)[0]

    def part(self, size):
        start = self.pick(range(size + 1))
        bounded = f"{start % (size or 1)}:{self.pick(range(start, size + 1)) + 1}:{self.pick([1, 1, 2, 3])}"
        return self.pick([":", bounded, "::-1", ":", bounded, str(start - 1), "None, :"])

    def reshaped(self):
        shape, size = [], math.prod(self.shape)
        for _ in range(self.pick(range(3))):
            shape.append(self.pick([n for n in range(1, size + 1) if size % n == 0] or [2]))
            size //= shape[-1]
        return (*shape, size)

    def __missing__(self, name):
        pick, names = self.pick, list(self.values)[::-1]
        if name in ("x", "y", "z"):  # mostly recent values, so that chains grow long
            fitting = [other for other in names if name == "x" or self.values[other].shape == self.shape]
            return self.setdefault(name, pick([*fitting[:2] * 3, *fitting, *names]))
        shape, axes = self.shape, range(len(self.shape))
        fill = {
            "flag": lambda: pick([False, True]),
            "small": lambda: pick([2, 3, 1, 0]),
            "few": lambda: pick([4, 1, 17, 32]),
            "reach": lambda: pick([3, 1, 2]),
            "stride": lambda: pick([1, 2]),
            "dtype": lambda: pick(self.usable),
            "distribution": lambda: pick(["uniform", "normal"]),
            "axis": lambda: pick(axes),
            "axes": lambda: tuple(axis for axis in axes if pick([True, False])),
            "order": lambda: self.draw(st.permutations(axes)),
            "key": lambda: ", ".join([*map(self.part, shape), "..."]),
            "picks": lambda: [pick(range(-shape[self["axis"]], shape[self["axis"]])) for _ in range(5)],
            "picking": lambda: (
                ":, " * self["axis"] + str([*{i % shape[self["axis"]] for i in self["picks"]}])
            ),
            "reshaped": self.reshaped,
            "wider": lambda: (2, *[pick([3, 1]) if size == 1 else size for size in shape]),
            "widths": lambda: [(pick(range(3)), pick(range(3))) for _ in shape],
        }
        return self.setdefault(name, fill[name]())


@st.composite
def programs(draw, usable):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    small = st.lists(st.sampled_from(SIZES), min_size=1, max_size=3).filter(lambda s: math.prod(s) < 2000)
    shape = draw(st.sampled_from(LARGE) if draw(st.integers(0, 9)) == 5 else small)
    kinds = [draw(st.sampled_from(usable if i else [x for x in usable if x.is_float])) for i in range(INPUTS)]
    arrays = [(rng.normal(size=shape) if x.is_float else rng.integers(4, size=shape)) for x in kinds]
    if draw(st.integers(0, 3)) == 2:  # with ties and zeros
        arrays = [np.round(array) for array in arrays]
    arrays = [array.astype(dtype.numpy) for array, dtype in zip(arrays, kinds)]
    values = {f"v{i}": stored(precise(array), kinds[i]) for i, array in enumerate(arrays)}
    specs = {f"v{i}": aj.asarray(array, device="meta") for i, array in enumerate(arrays)}
    steps = []

    def add(code, rounds=True):
        """Adds a step, unless it has no result. Only layers may refuse shapes that NumPy takes."""
        refusal = value = None
        try:
            with aj.device("meta"):
                spec = eval(code, ADJOIN | specs)
            if spec.size > 20_000 or spec.ndim > 5 or ("attention" in code and spec.shape[-2] > 300):
                return
        except (ValueError, IndexError, TypeError) as error:
            if isinstance(error, TypeError) or "F." in code:
                return
            refusal = error
        try:
            with np.errstate(all="raise", under="ignore"):
                value = None if "random" in code else np.asarray(eval(code, REFERENCE | values))
        except (ValueError, IndexError, TypeError, FloatingPointError, RuntimeWarning):
            return
        assert refusal is None, code
        value = stored(rng.random(spec.shape) if value is None else value, spec.dtype)
        assert value.shape == spec.shape, code
        if spec.dtype in usable and (abs(value).max(initial=0) < 100 or "loss" in code):
            operands = [specs[name].dtype for name in compile(code, "", "eval").co_names if name in specs]
            steps.append(Step(code, spec.shape, spec.dtype, rounds * rounding(spec.dtype, *operands)))
            values[f"v{len(values)}"], specs[f"v{len(specs)}"] = value, spec

    for _ in range(draw(st.sampled_from([16, 8, 24]))):
        template = draw(st.sampled_from(SUMS + MOVES))
        try:
            code = template.format_map(Blanks(draw, values, usable))
        except IndexError:  # there is nothing to pick from
            continue
        add(code, template in SUMS)
    numbers = list(range(len(values)))[::-1]
    results = [numbers[0], *draw(st.lists(st.sampled_from(numbers), min_size=2, max_size=2))]
    updates = {}
    for i in range(INPUTS):
        fitting = [n for n in numbers if specs[f"v{n}"]._value.spec.plain() is specs[f"v{i}"]._value.spec]
        if draw(st.booleans()):
            updates[i] = draw(st.sampled_from(fitting))
    widest = aj.float64 if aj.float64 in kinds else aj.float32
    add(" + ".join(f"xp.sum(xp.sin(xp.astype(v{i}, xp.{widest})))" for i in results) + "  # loss")
    return Program(arrays, [draw(st.sampled_from(LAYOUTS)) for _ in arrays], steps, results, updates)


def assert_within(got, expected, others, floor, what):
    """`got` is as near to `expected` as the `others` are, which were computed with larger errors."""
    bound = 2 * max(abs(other - expected).max(initial=0) for other in others) + floor
    np.testing.assert_allclose(got, expected, rtol=0, atol=bound, equal_nan=False, err_msg=what)


def check(program, device):
    floats = [i for i, array in enumerate(program.arrays) if dtypes.from_numpy(array.dtype).is_float]
    state = [layout(array) for array, layout in zip(program.arrays, program.layouts)]

    def step(first):
        def loss(*inputs):
            values = program.run(inputs)
            return values[-1], values

        # One input is an argument, and the others are state.
        inputs = [first, *state[1:]]
        gradients, values = aj.grad(loss, floats, has_aux=True)(*[x.copy() for x in inputs])
        for i, source in program.updates.items():
            inputs[i][...] = values[source]
        return [values[i] for i in program.results], gradients

    def outcome(function):
        device.seed(0)
        state[:] = [layout(array).copy() for array, layout in zip(program.arrays, program.layouts)]
        results, gradients = function(state[0])
        return [*results, *state], gradients

    compiled = aj.compile(step)
    outcomes = {"eager": outcome(step), "compiled": outcome(compiled), "replayed": outcome(compiled)}
    assert compiled.traces == 1, compiled.explain()
    for first, again in zip(*[[*found, *slopes] for found, slopes in list(outcomes.values())[1:]]):
        assert first.numpy().tobytes() == again.numpy().tobytes()

    device.seed(0)
    drawn = {
        number: eval(step.code, ADJOIN, {f"v{i}": x for i, x in enumerate(program.arrays + program.steps)})
        for number, step in enumerate(program.steps, INPUTS)
        if "random" in step.code
    }
    drawn = {number: x.numpy() for number, x in drawn.items()}
    kinds = [dtypes.from_numpy(array.dtype) for array in program.arrays] + [s.dtype for s in program.steps]
    if not all(aj.isfinite(gradient).all() for gradient in outcomes["eager"][1]):
        # Values are kept small, but the gradients on the way need not be.
        with aj.detect_nan(), pytest.raises(FloatingPointError, match=r"float16\[.* gave an infinity"):
            outcome(step)
        return
    rng = np.random.default_rng(0)
    for position, moved in enumerate(floats):
        direction = rng.normal(size=program.arrays[moved].shape)
        inputs = [stored(precise(array), dtype) for array, dtype in zip(program.arrays, kinds)]
        inputs[moved] = inputs[moved] + 1j * TINY * direction
        exact = program.reference(inputs, drawn)
        noisy = [
            program.reference(inputs, drawn, sign * EXAGGERATION, seed)
            for sign in (1, -1)
            for seed in range(3)
        ]
        for name in "eager", "compiled":
            found, gradients = outcomes[name]
            assert gradients[position].dtype is kinds[moved]
            terms = precise(gradients[position].numpy()) * direction
            exact_slope, *slopes = (values[-1].imag / TINY for values in [exact, *noisy])
            floor = 4 * rounding(*kinds) * np.linalg.norm(terms)
            assert_within(terms.sum(), exact_slope, slopes, floor, f"the {name} gradient of v{moved}")
            sources = [*program.results, *[program.updates.get(i, i) for i in range(INPUTS)]]
            for x, i in zip(found, sources if position == 0 else ()):
                assert (x.shape, x.dtype) == (exact[i].shape, kinds[i])
                others = [values[i].real for values in noisy]
                floor = 0 if i < INPUTS else 4 * rounding(kinds[i]) * abs(exact[i]).max(initial=1)
                assert_within(precise(x.numpy()), exact[i].real, others, floor, f"{name} v{i}")


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("target", ["under test", "cramped"])
def test_eager_and_compiled_match_the_reference(target, device, drawing):
    device = aj.Device("cramped", Cramped()) if target == "cramped" else device

    @drawing(PROGRAMS)
    @hypothesis.given(programs([dtype for dtype in DTYPES if dtype in device.backend.dtypes]))
    def agree(program):
        with device:
            check(program, device)

    agree()
