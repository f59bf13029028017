"""The examples that load pretrained models, offline on tiny made-up checkpoints.

`tests/benchmarks/generation.py` compares GPT-2 with `transformers`.
"""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import adjoin as aj
from adjoin.testing.table import ROWS

REFERENCE = {row.name: row.reference for row in ROWS}


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / f"docs/examples/{name}.py")))


def write_checkpoint(folder, config, shapes):
    """Random weights, named and laid out as on the hub."""
    rng = np.random.default_rng(0)
    state = {name: 0.4 * rng.standard_normal(shape, "f4") for name, shape in shapes.items()}
    state |= {name: 1 + abs(state[name]) for name in state if name.endswith("running_var")}
    state |= {name: np.array(7) for name in state if name.endswith("num_batches_tracked")}
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return {name.removeprefix("transformer."): array.astype("f8") for name, array in state.items()}


def close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=0, atol=1e-5 * abs(expected).max())


GPT2 = {"vocab_size": 50, "n_positions": 16, "n_embd": 8, "n_head": 2, "n_layer": 2}
GPT2 |= {"model_type": "gpt2", "layer_norm_epsilon": 1e-5, "resid_pdrop": 0.1}


@pytest.fixture
def gpt2(tmp_path):
    shapes = {"wte.weight": (50, 8), "wpe.weight": (16, 8), "ln_f.weight": 8, "ln_f.bias": 8}
    layers = {"ln_1": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8)}
    layers |= {"ln_2": (8,), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    for i in range(2):
        shapes[f"h.{i}.attn.bias"] = 1, 1, 16, 16
        for name, shape in layers.items():
            shapes |= {f"h.{i}.{name}.weight": shape, f"h.{i}.{name}.bias": shape[-1]}
    module = example("gpt2")
    module.state = write_checkpoint(tmp_path, GPT2, {f"transformer.{k}": v for k, v in shapes.items()})
    return module


def gpt2_logits(state, tokens):
    def norm(name, x):
        return REFERENCE["layer_norm"](x, 8, state[f"{name}.weight"], state[f"{name}.bias"])

    def project(name, x):
        return x @ state[f"{name}.weight"] + state[f"{name}.bias"]

    x = state["wte.weight"][tokens] + state["wpe.weight"][: len(tokens)]
    for block in "h.0", "h.1":
        q, k, v = np.reshape(
            np.split(project(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), 6, 1), (3, 2, -1, 4)
        )
        heads = REFERENCE["scaled_dot_product_attention"](q, k, v, is_causal=True)
        x = x + project(f"{block}.attn.c_proj", np.hstack(heads))
        hidden = REFERENCE["gelu"](project(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)), "tanh")
        x = x + project(f"{block}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ state["wte.weight"].T


def test_gpt2_generates_from_its_cache_with_one_trace(gpt2, tmp_path):
    model = gpt2.load(tmp_path)
    for prompt, count in ([3, 1, 4], 13), ([9], 7):
        text = prompt + gpt2.generate(model, prompt, count)
        expected = gpt2_logits(gpt2.state, text)
        assert text[len(prompt) :] == expected.argmax(1)[len(prompt) - 1 : -1].tolist()
    assert gpt2.advance.traces == 1
    close(model(aj.asarray([text]))[0], expected)

    caches = [(aj.zeros((1, 2, 16, 4)), aj.zeros((1, 2, 16, 4))) for _ in range(2)]
    with aj.no_grad():
        for start, end in (0, 3), (3, 4), (4, 8):
            close(model(aj.asarray([text[start:end]]), start, caches)[0], expected[end - 1])


def test_gpt2_fine_tunes_and_saves(gpt2, tmp_path):
    model = gpt2.load(tmp_path)
    losses = [loss.item() for loss in gpt2.fine_tune(model, [5, 6, 7] * 9, steps=60, rate=0.03)]
    assert losses[-1] < losses[0] / 10
    (tmp_path / "tokenizer.json").write_text("{}")
    gpt2.save(model, tmp_path, tmp_path / "tuned")
    assert gpt2.generate(gpt2.load(tmp_path / "tuned"), [5, 6, 7], 1) == [5]


def test_gpt2_refuses_what_it_cannot_do(gpt2, tmp_path):
    model = gpt2.load(tmp_path)
    with pytest.raises(ValueError, match="together at most 16"):
        gpt2.generate(model, [1, 2], 15)
    with pytest.raises(ValueError, match="it has 16 tokens, and training needs 17"):
        next(gpt2.fine_tune(model, [1] * 16, steps=1))
    with pytest.raises(ValueError, match="activation_function is gelu_new, not relu"):
        gpt2.from_state(GPT2 | {"activation_function": "relu"}, gpt2.state)


RESNET = {"architecture": "resnet18", "num_classes": 5, "num_features": 16}
RESNET["pretrained_cfg"] = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}


def resnet_features(convolve, x):
    """All but the last layer. `convolve` stands for a convolution and its batch norm."""
    x = REFERENCE["max_pool2d"](np.maximum(convolve("conv1", "bn1", x, 2, 7, 2), 0), 3, 2, 1)
    for stage, block in np.ndindex(4, 2):
        name, width, stride = f"layer{stage + 1}.{block}", 2 << stage, 2 if stage and not block else 1
        y = np.maximum(convolve(f"{name}.conv1", f"{name}.bn1", x, width, 3, stride), 0)
        if stride == 2:
            x = convolve(f"{name}.downsample.0", f"{name}.downsample.1", x, width, 1, stride)
        x = np.maximum(x + convolve(f"{name}.conv2", f"{name}.bn2", y, width, 3, 1), 0)
    return x.mean((2, 3))


def test_resnet_loads_and_fine_tunes_with_a_frozen_trunk(tmp_path):
    shapes, statistics = (
        {"fc.weight": (5, 16), "fc.bias": 5},
        ["running_mean", "running_var", "weight", "bias"],
    )

    def declare(conv, norm, x, width, size, stride):
        shapes[f"{conv}.weight"], shapes[f"{norm}.num_batches_tracked"] = (width, x.shape[1], size, size), 1
        shapes.update({f"{norm}.{name}": width for name in statistics})
        return np.zeros((1, width, 1, 1))

    def convolve(conv, norm, x, width, size, stride):
        y = REFERENCE["conv2d"](x, state[f"{conv}.weight"], stride=stride, padding=size // 2)
        return REFERENCE["batch_norm"](y, *[state[f"{norm}.{name}"] for name in statistics])

    resnet_features(declare, np.zeros((1, 3, 1, 1)))
    state, resnet = write_checkpoint(tmp_path, RESNET, shapes), example("resnet")
    model, config = resnet.load(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (4, 40, 40, 3), np.uint8)
    x = ((pixels / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.4]).transpose(0, 3, 1, 2)
    images = aj.asarray(pixels)
    with aj.no_grad():
        logits = model(resnet.standardised(images, config))
    close(logits, resnet_features(convolve, x) @ state["fc.weight"].T + state["fc.bias"])

    training = resnet.fine_tune(
        model, config, ["a", "b"], images, aj.asarray([1] * 4), 20, rate=0.03, batch=4
    )
    losses = [loss.item() for loss in training]
    assert losses[-1] < losses[0] / 2
    resnet.save(model, config, tmp_path / "tuned")
    tuned, config = resnet.load(tmp_path / "tuned")
    assert (tuned.fc.out_features, config["label_names"]) == (2, ["a", "b"])
    for name, tensor in tuned.state_dict().items():
        assert name.startswith("fc.") or np.array_equal(tensor.numpy(), state[name])
