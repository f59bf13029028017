"""Every layer is exported at one batch size, and run at others."""

import inspect

import pytest

import adjoin as aj
from adjoin import nn

B = "batch"
ROWS, SIGNALS, IMAGES, TEXTS = (B, 6), (B, 4, 9), (B, 4, 7, 6), (B, 5, 8)
SMALL = {"dim_feedforward": 6, "batch_first": True}


def labels(*shape):
    return lambda n: aj.random.randint(0, 6, sized(shape, n))


def shares(*shape):
    return lambda n: aj.random.uniform(sized(shape, n))


def sized(shape, batch):
    return tuple(batch if n == B else n for n in shape)


def layer(name, *args, on, op=None, **kwargs):
    """`on` holds a shape or a function of the batch size for each input. `op` must be in the file."""
    return pytest.param(lambda: getattr(nn, name)(*built(args), **kwargs), on, op, id=name)


def built(args):
    return [arg() if callable(arg) else arg for arg in args]


ACTIVATIONS = {
    "ELU": "Elu",
    "GELU": "Gelu",
    "SELU": "Selu",
    "ReLU": "Relu",
    "SiLU": "Sigmoid",
    "Tanh": "Tanh",
}
ACTIVATIONS |= {"Sigmoid": "Sigmoid", "Hardswish": "HardSwish", "Hardsigmoid": "HardSigmoid"}
ACTIVATIONS |= dict.fromkeys(["GLU", "Hardtanh", "LeakyReLU", "LogSigmoid", "Mish", "ReLU6", "Softplus"])
ACTIVATIONS |= dict.fromkeys(
    ["Identity", "Dropout", "Flatten", "GlobalAvgPool", "GlobalMaxPool", "GlobalMinPool"]
)
POOLS = {"Avg": "AveragePool", "Max": "MaxPool", "Min": "MaxPool"}

LAYERS = [
    *[layer(name, on=[IMAGES], op=op) for name, op in ACTIVATIONS.items()],
    layer("GELU", "tanh", on=[ROWS], op="Gelu"),
    layer("PReLU", 4, on=[IMAGES]),
    layer("Softmax", 1, on=[IMAGES], op="Softmax"),
    layer("LogSoftmax", -1, on=[IMAGES], op="LogSoftmax"),
    layer("Linear", 6, 3, on=[ROWS], op="Gemm"),
    layer("Linear", 8, 3, bias=False, on=[TEXTS], op="MatMul"),
    layer("Embedding", 6, 3, padding_idx=0, on=[labels(B, 5)], op="Gather"),
    layer("Conv1d", 4, 6, 2, padding="same", dilation=3, groups=2, on=[SIGNALS], op="Conv"),
    layer("Conv2d", 4, 6, (3, 2), 2, (1, 0), on=[IMAGES], op="Conv"),
    layer("ConvTranspose1d", 4, 3, 3, 2, 1, 1, dilation=2, on=[SIGNALS], op="ConvTranspose"),
    layer("ConvTranspose2d", 4, 6, 3, (2, 3), 1, (1, 2), groups=2, on=[IMAGES], op="ConvTranspose"),
    layer("Upsample", scale_factor=2, on=[IMAGES], op="Resize"),
    layer("Upsample", (5, 9), on=[IMAGES]),
    layer("Upsample", (5, 9), mode="bilinear", on=[IMAGES], op="Resize"),
    layer("Upsample", scale_factor=3, mode="bilinear", align_corners=True, on=[IMAGES], op="Resize"),
    *[layer(f"{kind}Pool1d", 3, 2, 1, on=[SIGNALS], op=op) for kind, op in POOLS.items()],
    *[layer(f"{kind}Pool2d", (2, 3), 2, 1, ceil_mode=True, on=[IMAGES], op=op) for kind, op in POOLS.items()],
    layer("AvgPool2d", 3, 2, 1, count_include_pad=False, on=[IMAGES], op="AveragePool"),
    *[layer(f"Adaptive{kind}Pool1d", 4, on=[SIGNALS]) for kind in ("Avg", "Max")],
    *[layer(f"Adaptive{kind}Pool2d", (3, 2), on=[IMAGES]) for kind in ("Avg", "Max")],
    layer("AdaptiveAvgPool2d", 1, on=[IMAGES], op="GlobalAveragePool"),
    layer("BatchNorm1d", 6, on=[ROWS], op="BatchNormalization"),
    layer("BatchNorm2d", 4, on=[IMAGES], op="BatchNormalization"),
    layer("BatchNorm2d", 4, track_running_stats=False, on=[IMAGES]),
    layer("GroupNorm", 2, 4, on=[IMAGES], op="GroupNormalization"),
    layer("LayerNorm", (7, 6), on=[IMAGES], op="LayerNormalization"),
    layer("LayerNorm", 8, elementwise_affine=False, on=[TEXTS], op="LayerNormalization"),
    layer("RMSNorm", 8, on=[TEXTS]),
    *[
        layer(kind, 8, 3, 2, batch_first=True, bidirectional=True, on=[TEXTS], op=kind)
        for kind in ("LSTM", "GRU", "RNN")
    ],
    layer("GRU", 8, 3, bias=False, batch_first=True, on=[TEXTS], op="GRU"),
    layer("RNN", 8, 3, 1, "relu", batch_first=True, on=[TEXTS], op="RNN"),
    *[layer(f"{kind}Cell", 6, 3, on=[ROWS]) for kind in ("LSTM", "GRU", "RNN")],
    layer("MultiheadAttention", 8, 2, batch_first=True, on=[TEXTS] * 3, op="Softmax"),
    layer("MultiheadAttention", 8, 1, batch_first=True, on=[*[TEXTS] * 3, lambda n: labels(B, 5)(n) > 3]),
    layer("TransformerEncoderLayer", 8, 2, **SMALL, on=[TEXTS], op="LayerNormalization"),
    layer("TransformerDecoderLayer", 8, 2, **SMALL, norm_first=True, on=[TEXTS, (B, 3, 8)]),
    layer("TransformerEncoder", lambda: nn.TransformerEncoderLayer(8, 2, **SMALL), 2, on=[TEXTS]),
    layer("TransformerDecoder", lambda: nn.TransformerDecoderLayer(8, 2, **SMALL), 2, on=[TEXTS] * 2),
    layer("Transformer", 8, 2, 1, 1, **SMALL, on=[TEXTS, (B, 3, 8)]),
    *[layer(name, lambda: nn.Linear(6, 6), nn.ReLU, on=[ROWS]) for name in ("Sequential", "Residual")],
    *[layer(f"{name}Loss", on=[ROWS, ROWS]) for name in ("Huber", "L1", "MSE", "SmoothL1")],
    *[layer(f"{name}Loss", on=[shares(B, 6)] * 2) for name in ("BCE", "BCEWithLogits")],
    *[layer(f"{name}Loss", on=[ROWS, labels(B)]) for name in ("CrossEntropy", "NLL")],
    layer("CrossEntropyLoss", label_smoothing=0.1, ignore_index=2, on=[ROWS, labels(B)]),
    layer("KLDivLoss", reduction="batchmean", on=[ROWS, shares(B, 6)]),
]


@pytest.mark.parametrize(("build", "on", "op"), LAYERS)
def test_layer(build, on, op, exported):
    def inputs(batch):
        return [x(batch) if callable(x) else 3 * aj.random.normal(sized(x, batch)) for x in on]

    model = build().eval()
    state = {name: x for name, x in model.state_dict().items() if x.dtype.is_float}
    model.load_state_dict(
        {name: x + aj.random.uniform(x.shape) / 4 for name, x in state.items()}, strict=False
    )
    file = exported(model, inputs(2))
    assert op is None or op in file.ops
    assert set(state) <= {weight.name for weight in file.graph.initializer}
    for batch in 1, 5:
        file.check(*inputs(batch))


def test_no_layer_is_left_out():
    kinds = [kind for kind in vars(nn).values() if inspect.isclass(kind) and issubclass(kind, nn.Module)]
    callable_ones = {kind.__name__ for kind in kinds if kind.forward is not nn.Module.forward}
    assert callable_ones - {entry.id for entry in LAYERS} == set()
