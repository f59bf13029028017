"""`export`: free axes, names, files, and what it refuses."""

import collections
import json
import math
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import adjoin as aj
from adjoin import nn
from adjoin.nn import functional as F
from adjoin.random import normal, randint
from adjoin_onnx import ExportError, export, files

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
BOTH = {"x": {0: "batch", 1: "length"}}


@aj.kernel
def softshrink(x, t):
    return x - t if x > t else (x + t if x < -t else 0.0)


def written(x):
    y = x.copy()
    y[:, 0, ::2] = 1
    y[aj.arange(len(x)), x[:, :, 0].argmax(1)] = 7
    return y


FREE = {
    "kernel": lambda x: softshrink(x, 0.5),
    "joined": lambda x: x.reshape(-1, 4).reshape(x.shape[1], x.shape[0], 2, 2),
    "squared": lambda x: (x @ x.mT).flatten(1),
    "last": lambda x: x[:, -1],
    "ends": lambda x: (x[:8], x[:, -3:], x[:, 1:] - x[:, :-1], x[::2], x[:, ::-1]),
    "count": lambda x: x.sum(0) / len(x) + (x.shape[0] * x.shape[1] - 1),
    "statistics": lambda x: (x.mean(), x.std((0, 2), correction=1), x.max(1), aj.logsumexp(x, 1)),
    "order": lambda x: (aj.sort(x, axis=1), aj.argsort(x, axis=0), aj.cumulative_sum(x, axis=1), x.argmin()),
    "made": lambda x: aj.concat([aj.ones((len(x), 1, 4)), x], axis=1) * aj.arange(x.shape[1] + 1)[:, None],
    "mask": lambda x: aj.tril(x @ x.mT),
    "broadcast": lambda x: x @ aj.ones((1, 4, 2)),
    "causal": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "padded": lambda x: aj.pad(x, [(0, 1), (2, 0), (0, 0)]),
    "host": lambda x: x * aj.asarray([1.0, 2, 3, 4]) + x[:, :, [3, 0, 1, 1]],
    "written": written,
    "rolled": lambda x: aj.roll(x, (-1, 3, 1), axis=(0, 1, 2)),
    "einsum": lambda x: aj.einsum("btc,bsc->ts", x, x),
}


@pytest.mark.parametrize("function", FREE.values(), ids=FREE)
@pytest.mark.parametrize("example", [(1, 1), (4, 4)], ids=str)
def test_two_free_axes(function, example, exported):
    file = exported(function, normal((*example, 4)), BOTH)
    for sizes in (1, 1), (3, 6), (11, 2):
        file.check(normal((*sizes, 4)))


def test_a_gradient_is_exported_like_any_function(exported):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 1))
    exported(aj.grad(lambda x: model(x).sum()), normal((2, 2, 9, 9))).check(normal((5, 2, 9, 9)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_any_length_and_a_state(kind, exported):
    def inputs(length, batch):
        state = [normal((1, batch, 3)) for _ in range(kind.states)]
        return normal((length, batch, 4)), tuple(state) if kind.states > 1 else state[0]

    states = {name: {1: "batch"} for name in (["state.0", "state.1"] if kind.states > 1 else ["state"])}
    file = exported(kind(4, 3), inputs(3, 2), {"x": {0: "length", 1: "batch"}, **states})
    assert file.ops.count(kind.__name__) == 1
    file.check(*inputs(9, 1))


def test_images_of_any_size(exported):
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    exported(model, normal((1, 3, 16, 16)), {"x": [0, 2, 3]}).check(normal((2, 3, 21, 10)))


@pytest.mark.parametrize(("mode", "corners"), [("nearest", False), ("bilinear", False), ("bilinear", True)])
def test_an_image_is_resized_to_another_of_any_size(mode, corners, exported):
    def function(x):
        small = F.avg_pool2d(x, 3, 3, 1)
        return F.interpolate(small, x.shape[2:], None, mode, corners), F.adaptive_max_pool2d(x, 1)

    exported(function, normal((1, 2, 3, 8)), {"x": [3]}).check(normal((1, 2, 3, 2000)))


@pytest.mark.parametrize(
    "function",
    [nn.MaxPool2d(3, 2, 1), nn.MinPool2d(2), nn.AdaptiveMaxPool2d(2), nn.Hardswish(), nn.Softmax()],
    ids=lambda layer: type(layer).__name__,
)
def test_nan_and_minus_infinity_stay_what_they_are(function, exported):
    x = np.random.default_rng(0).standard_normal((2, 16, 4, 4), "f4")
    x[0], x[1, 0] = -np.inf, np.finfo("f4").min
    for i in range(16):
        x[:, i, i // 4, i % 4] = np.nan
    exported(function, normal(x.shape)).check(aj.asarray(x))


def test_statistics_survive_a_large_mean_and_a_long_batch(exported):
    file, x = exported(nn.GroupNorm(2, 4), normal((2, 4, 64))), normal((3, 4, 64)) + 1000
    np.testing.assert_allclose(file.run(x)[0], file.model(x).numpy(), atol=1e-4)
    exported(lambda x: x.mean(0), normal((1, 2))).check(aj.full((2**21, 2), 0.3))


def test_the_logarithm_of_a_tiny_probability_is_right(exported):
    exported(lambda x: aj.log(aj.sigmoid(x)), normal(2)).check(aj.asarray([-60.0, -20, -12, 3]))


def test_gpt2_takes_any_text_that_it_has_positions_for(exported):
    config = {"vocab_size": 50, "n_positions": 16, "n_embd": 8, "n_head": 2, "n_layer": 2}
    config |= {"layer_norm_epsilon": 1e-5, "resid_pdrop": 0.1}
    model = runpy.run_path(str(EXAMPLES / "gpt2.py"))["GPT2"](config).eval()
    model.load_state_dict({name: normal(x.shape) / 3 for name, x in model.state_dict().items()})
    file = exported(model, randint(0, 50, (1, 4)), {"tokens": {0: "batch", 1: "length"}})
    assert [axis.dim_param or axis.dim_value for axis in file.graph.output[0].type.tensor_type.shape.dim] == [
        "batch",
        "length",
        50,
    ]
    for shape in (1, 1), (3, 16):
        file.check(randint(0, 50, shape))
    with pytest.raises(Exception, match="/wpe/"):
        file.run(randint(0, 50, (1, 17)))


def test_the_example_compares_the_two(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    config = {"architecture": "resnet18", "num_features": 16, "num_classes": 5}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": {"input_size": [3, 32, 32]}})
    )
    example = runpy.run_path(str(EXAMPLES / "export_onnx.py"))
    aj.save(tmp_path / "model.safetensors", example["resnet"].ResNet((2, 2, 2, 2), 2, 5).state_dict())
    example["main"](["resnet", str(tmp_path / "resnet.onnx"), "--model", str(tmp_path)])
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
    assert not {"Shape", "Einsum"} & {node.op_type for node in onnx.load(tmp_path / "resnet.onnx").graph.node}


def test_a_table_of_positions_bounds_the_length(exported):
    table = normal((6, 4))
    file = exported(lambda x: x + table[: x.shape[1]], normal((2, 6, 4)), BOTH)
    file.check(normal((3, 2, 4)))
    assert "table" in [weight.name for weight in file.graph.initializer]


@pytest.mark.parametrize("index", [-1, 6])
def test_a_bad_index_is_an_error_in_the_runtime_too(index, exported):
    file = exported(nn.Sequential({"words": nn.Embedding(6, 3)}), aj.asarray([1, 2]))
    with pytest.raises(Exception, match="/words/"):
        file.run(aj.asarray([0, index]))


def test_a_query_with_no_key_gives_zeros(exported):
    q, mask = normal((2, 2, 3)), aj.asarray([[[True, True], [False, False]]] * 2)
    exported(F.scaled_dot_product_attention, (q, q, q, mask)).check(q, q, q, mask)


@pytest.mark.parametrize("dtype", [aj.float16, aj.bfloat16], ids=str)
def test_half_precision_weights_stay_half(dtype, exported):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)).to(dtype)

    def function(x):
        return model(x.astype(dtype)).astype(aj.float32)

    file, x = exported(function, normal((2, 4))), normal((5, 4))
    assert {len(w.raw_data) // math.prod(w.dims) for w in file.graph.initializer if "weight" in w.name} == {2}
    np.testing.assert_allclose(file.run(x)[0], function(x).numpy(), atol=4 * aj.finfo(dtype).eps)


def names(entries):
    return [entry.name for entry in entries if not entry.name.startswith("/")]


def test_names_come_from_the_code(exported):
    def function(pair, scale, *, mask):
        return {"sum": (pair.left + pair.right) * scale, "rest": [mask, ~mask], "note": "text"}

    pair = collections.namedtuple("Pair", "left right")(normal((2, 3)), normal((2, 3)))
    file = exported(function, {"pair": pair, "scale": 2, "mask": normal(3) > 0})
    assert names(file.graph.input) == ["pair.left", "pair.right", "mask"]
    assert names(file.graph.output) == ["sum", "rest.0", "rest.1"]
    file.check(type(pair)(normal((5, 3)), normal((5, 3))), 2, mask=normal(3) > 0)


def test_names_can_be_chosen_as_in_pytorch(exported):
    axes = {"in put": {0: "n"}, "weight": {0: "n"}}
    file = exported(
        nn.Linear(3, 2), np.ones((2, 3), "f4"), axes, input_names=["in put"], output_names=["weight"]
    )
    assert names([*file.graph.input, *file.graph.output]) == ["in put", "weight"]
    file.check(normal((4, 3)))


def test_a_tied_weight_is_written_once_also_from_a_compiled_module(exported):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    file = exported(aj.compile(model), aj.asarray([1, 2]))
    assert names(file.graph.initializer) == ["0.weight"]
    file.check(aj.asarray([4, 0, 3]))


def test_several_modules_in_a_function_keep_their_weights_apart(exported):
    encoder, decoder = nn.Linear(3, 2), nn.Linear(2, 3, bias=False)
    file = exported(lambda x: decoder(encoder(x)), normal((2, 3)))
    assert set(names(file.graph.initializer)) == {"encoder.weight", "encoder.bias", "decoder.weight"}


def test_a_large_model_has_its_weights_beside_it(exported, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "LIMIT", 50_000)
    exported(nn.Sequential(nn.Linear(30, 20), nn.Linear(20, 900)), normal((2, 30))).check(normal((3, 30)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert (tmp_path / "model.onnx").stat().st_size < 2000


class Does(nn.Module):
    def __init__(self, function):
        self.function, self.h = function, aj.zeros(4)

    def forward(self, x):
        return self.function(self, x)


def carried(self, x):
    self.h = self.h + x.sum(0)
    return x + self.h


def overwriting(self, x):
    x += 1
    return x


def raw(self, x):
    return aj.raw_kernel("", "fill")(x, aj.Output(x.shape, x.dtype), grid=1, block=1)


REFUSED = {
    "dropout": (nn.Dropout, r"draws random numbers .*a Dropout.*model\.eval\(\)"),
    "statistics": (lambda: nn.BatchNorm1d(4), r"changes block\.0\..*a BatchNorm1d.*model\.eval\(\)"),
    "carried": (lambda: Does(carried), "has no state"),
    "input": (lambda: Does(overwriting), "writes to its input x"),
    "data": (lambda: Does(lambda _, x: x if x.sum() > 0 else -x), "cannot read a tensor's data"),
    "numpy": (lambda: Does(lambda _, x: x * aj.asarray(np.arange(len(x)))[:, None]), "other work is done"),
    "loop": (lambda: Does(lambda _, x: aj.stack([row * 2 for row in x])), "other work is done"),
    "far": (lambda: Does(lambda _, x: x * 2 if len(x) > 100 else x + 1), "other work is done"),
    "one": (lambda: Does(lambda _, x: x * 2 if len(x) == 1 else aj.exp(x)), "other work is done"),
    "root": (lambda: Does(lambda _, x: x / math.sqrt(len(x))), "no sum of products"),
    "bounded": (lambda: Does(lambda _, x: x * min(len(x), 512)), "no sum of products"),
    "remainder": (lambda: Does(lambda _, x: x * (len(x) % 4 == 2)), "0.0 at batch 5, 1.0 at batch 6"),
    "empty": (lambda: Does(lambda _, x: x[9:] * 2), "no sum of products"),
    "product": (
        lambda: Does(lambda _, x: aj.cumulative_prod(x, axis=0)),
        "cumulative_prod along a free axis",
    ),
    "raw": (lambda: Does(raw), "nothing for the op fill"),
    "fixed": (lambda: Does(lambda _, x: x.reshape(3, 2, 2)), "'batch' is not free"),
    "bits": (lambda: Does(lambda _, x: aj.nextafter(x.astype(aj.float64), 0.0)), "bits of a float64"),
}


@pytest.mark.parametrize(("build", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_layer_and_changes_nothing(build, message, tmp_path, device):
    model, path = nn.Sequential({"block": nn.Sequential(build())}), tmp_path / "model.onnx"
    path.write_text("the last export")

    def state():
        return [x.tolist() for x in (*model.state_dict().values(), device.rng_state())], vars(
            model.block[0]
        ).copy()

    before = state()
    with pytest.raises(ExportError, match=message) as error:
        export(model, aj.ones((3, 4)), path)
    assert "block.0" in str(error.value)
    assert state() == before
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last export"]


def test_what_has_no_free_axis_can_be_exported_at_one_size(exported):
    exported(lambda x: aj.stack([row / math.sqrt(len(x)) for row in x]), normal((3, 4)), {}).check(
        normal((3, 4))
    )


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "model.onnx").touch(0o600)
    mode = path.stat().st_mode
    export(nn.Linear(40, 20), aj.ones((3, 40)), path, external_data=True)
    assert [file.stat().st_mode for file in tmp_path.iterdir()] == [mode, mode]


def test_a_failed_write_leaves_nothing(tmp_path):
    with aj.device("meta"), pytest.raises(aj.DeviceError, match="no data"):
        export(nn.Linear(4, 2), aj.ones((3, 4)), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"dynamic_axes": {"y": [0]}}, ValueError, r"names 'y', but the inputs are \['x'\]"),
        ({"dynamic_axes": {"x": [2]}}, ValueError, "has no axis 2"),
        ({"dynamic_axes": {"x": {0: "n", 1: "n"}}}, ValueError, "different names"),
        ({"dynamic_axes": [0]}, TypeError, "dynamic_axes must be a dict"),
        ({"input_names": ["a", "b"]}, ValueError, "a list of 1"),
        ({"output_names": ["x"]}, ValueError, "distinct"),
        ({"path": "nowhere/model.onnx"}, FileNotFoundError, "no folder nowhere"),
        ({"path": "."}, FileExistsError, "a folder"),
        ({"example_inputs": np.ones((3, 5), "f4")}, ValueError, "does not fit weight"),
        ({"model": lambda x: None}, ExportError, "returns no tensor"),
    ],
)
def test_bad_arguments(changes, kind, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kind, match=message):
        export(**{"model": nn.Linear(4, 2), "example_inputs": aj.ones((3, 4)), "path": "m.onnx", **changes})
    assert list(tmp_path.iterdir()) == []


def test_long_reductions_take_free_axes(exported):
    factors, whole = aj.ones((2, 9000)), aj.random.randint(0, 2**64, (3, 2**20), dtype=aj.uint64)
    exported(lambda x: x.prod(1), factors, {"x": [1]}).check(1 + aj.eye(2, 50_000))
    exported(lambda x: x.argmax(1), whole[:2]).check(whole)
