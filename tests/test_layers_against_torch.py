"""Sequence layers, pools, activations, losses and initial values against PyTorch.

The conformance suite compiles every function, so only modules with logic of their own are compiled here.
"""

import math

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn
from adjoin.nn import functional as F

torch = pytest.importorskip("torch")

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "f4")


def shares(*shape):
    return RNG.uniform(0.1, 0.9, shape).astype("f4")


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in leaves(item)]
    return [] if result is None else [result]


def close(ours, theirs):
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-4, atol=2e-5, strict=True)


def converted(value, convert, made):
    """`value` with tensors for its arrays. An array that occurs twice is one tensor."""
    if isinstance(value, np.ndarray):
        return made.setdefault(id(value), convert(value))
    if isinstance(value, dict):
        return {name: converted(item, convert, made) for name, item in value.items()}
    return tuple(converted(item, convert, made) for item in value) if isinstance(value, tuple) else value


def run(layer, convert, args, kwargs):
    """The results, and the floating-point positional arguments, which take gradients."""
    made = {}
    inputs = converted(args, lambda array: convert(array, requires_grad=array.dtype.kind == "f"), made)
    results = leaves(layer(*inputs, **converted(kwargs, convert, {})))
    return results, [x for x in made.values() if x.requires_grad]


def compare(ours, theirs, *args, **kwargs):
    """Two modules or functions give the same results and gradients, from the same weights."""
    parameters = [[], []]
    if isinstance(ours, nn.Module):
        state = {key: value.numpy() for key, value in ours.state_dict().items()}
        assert list(state) == list(theirs.state_dict())
        state |= {key: normal(*p.shape) / 2 for key, p in ours.named_parameters()}
        ours.load_state_dict(state)
        theirs.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
        parameters = list(ours.parameters()), list(theirs.parameters())
    results, inputs = run(ours, aj.asarray, args, kwargs)
    their_results, their_inputs = run(theirs, torch.tensor, args, kwargs)
    upstream = [normal(*y.shape) for y in results]
    grads = sum((y * aj.asarray(g)).sum() for y, g in zip(results, upstream)).backward()
    wanted = [*their_inputs, *parameters[1]]
    their_grads = torch.autograd.grad(their_results, wanted, [*map(torch.tensor, upstream)])
    found = [*results, *[grads[x] for x in (*inputs, *parameters[0])]]
    for pair in zip(found, [*their_results, *their_grads], strict=True):
        close(*pair)


def both(name, *args, **kwargs):
    return [
        getattr(library, name)(*converted(args, convert, {}), **converted(kwargs, convert, {}))
        for library, convert in ((nn, aj.asarray), (torch.nn, torch.tensor))
    ]


KINKS = np.resize(np.array([-30, -4, -3, -2, -1, -0.5, 0, 0.5, 1, 3, 4, 6, 7, 30], "f4"), (2, 4, 7))
TIES = RNG.integers(0, 3, (2, 3, 7, 6)).astype("f4")
ACTIVATIONS = ["LeakyReLU", "PReLU", "ReLU6", "Hardtanh", "Hardsigmoid", "Hardswish", "ELU", "SELU"]
ACTIVATIONS += ["Softplus", "Mish", "LogSigmoid"]

LAYERS = [
    *[(name, (), {}, KINKS) for name in ACTIVATIONS],
    ("PReLU", (4,), {}, KINKS),
    ("GLU", (1,), {}, KINKS),
    ("Softmax", (-1,), {}, KINKS),
    ("LogSoftmax", (-1,), {}, KINKS),
    ("ReLU", (), {"inplace": False}, KINKS),
    ("Conv1d", (4, 6, 2), {"padding": "same", "dilation": 3, "groups": 2}, normal(4, 9)),
    ("ConvTranspose1d", (4, 3, 3, 2, 1, 1), {"dilation": 2}, normal(2, 4, 4)),
    ("MaxPool1d", (3, 2, 1), {}, TIES[:, :, :, 0]),
    ("MaxPool2d", ((2, 3), 2, (1, 0)), {"ceil_mode": True}, TIES),
    ("AvgPool1d", (3, 2, 1, False, False), {}, TIES[0, :, :, 0]),
    ("AvgPool2d", ((2, 3), 2, 1, True), {}, TIES),
    ("AdaptiveAvgPool1d", (3,), {}, TIES[:, :, :, 0]),
    ("AdaptiveMaxPool1d", (1,), {}, TIES[:, :, :, 0]),
    ("AdaptiveMaxPool2d", ((3, 4),), {}, TIES),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "args", "kwargs", "x"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_layer(name, args, kwargs, x):
    compare(*both(name, *args, **kwargs), x)


def test_pools_that_pytorch_spells_otherwise():
    compare(nn.MinPool2d(3, 2, 1).forward, lambda x: -torch.max_pool2d(-x, 3, 2, 1), TIES)
    compare(nn.MinPool1d(3, 2, 1).forward, lambda x: -torch.max_pool1d(-x, 3, 2, 1), TIES[:, :, :, 0])
    compare(nn.GlobalAvgPool().forward, lambda x: x.mean((2, 3)), TIES)
    compare(nn.GlobalMaxPool().forward, lambda x: x.amax((2, 3)), TIES)
    compare(nn.GlobalMinPool().forward, lambda x: x.amin((2, 3)), TIES)


@pytest.mark.parametrize("name", ["max_pool1d", "avg_pool1d"])
def test_ceil_mode_keeps_the_same_windows(name):
    for length, size, stride, padding in np.ndindex(6, 4, 3, 2):
        window = size + 2, stride + 1, padding
        x = aj.zeros((1, 1, length + 1), device="meta")
        try:
            expected = getattr(torch.nn.functional, name)(torch.zeros(x.shape), *window, ceil_mode=True)
        except RuntimeError:
            with pytest.raises(ValueError, match="does not fit"):
                getattr(F, name)(x, *window, ceil_mode=True)
        else:
            assert getattr(F, name)(x, *window, ceil_mode=True).shape == expected.shape


def test_cells():
    compare(*both("GRUCell", 3, 3), normal(2, 3))
    compare(*both("RNNCell", 3, 3, False, "relu"), normal(3), normal(3))
    ours, theirs = both("LSTMCell", 3, 3)
    compare(aj.compile(ours), theirs, normal(2, 3), (normal(2, 3), normal(2, 3)))


SOURCE, TARGET = normal(2, 5, 8), normal(2, 3, 8)
PADDING = np.arange(5) >= np.array([[5], [3]])
LATER = np.triu(np.ones((5, 5), bool), 1)


def test_grouped_queries():
    attend = F.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
    compare(*attend, normal(2, 6, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4), enable_gqa=True)


def test_self_attention_with_its_weights():
    layers = both("MultiheadAttention", 8, 2, dropout=0.5, batch_first=True)
    masks = {"key_padding_mask": PADDING, "attn_mask": LATER, "is_causal": True}
    compare(*[layer.eval() for layer in layers], SOURCE, SOURCE, SOURCE, **masks)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_attention_to_other_widths_with_both_kinds_of_mask():
    layers = both("MultiheadAttention", 8, 2, bias=False, kdim=4, vdim=6)
    masks = {"key_padding_mask": PADDING, "attn_mask": normal(4, 3, 5)}
    compare(*layers, normal(3, 2, 8), normal(5, 2, 4), normal(5, 2, 6), need_weights=False, **masks)


def test_attention_without_a_batch():
    options = {"key_padding_mask": PADDING[1], "average_attn_weights": False}
    compare(*both("MultiheadAttention", 8, 2), TARGET[0], SOURCE[0], SOURCE[1], **options)


def test_a_compiled_transformer():
    ours, theirs = both("Transformer", 8, 2, 1, 1, 8, 0.0, batch_first=True)
    masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING, "tgt_mask": LATER[:3, :3]}
    compare(aj.compile(ours), theirs, SOURCE, TARGET, **masks)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_an_encoder_with_its_norms_first():
    ours, theirs = both("TransformerEncoderLayer", 8, 2, 8, 0.0, "gelu", batch_first=True, norm_first=True)
    ours, theirs = nn.TransformerEncoder(ours, 2), torch.nn.TransformerEncoder(theirs, 2)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    close(mask, torch.nn.Transformer.generate_square_subsequent_mask(5))
    compare(ours, theirs, SOURCE, mask=mask.numpy())
    close(ours(aj.asarray(SOURCE), is_causal=True), theirs(torch.tensor(SOURCE), torch.tensor(LATER)))


LOGITS, LABELS, CLASS_WEIGHTS = normal(5, 4), np.array([0, 3, 2, 3, 1]), shares(4)
PAIR, SHARES = (normal(3, 7), normal(3, 7)), shares(3, 7)

LOSSES = [
    (
        "CrossEntropyLoss",
        {"weight": CLASS_WEIGHTS, "ignore_index": 2, "label_smoothing": 0.2},
        LOGITS,
        LABELS,
    ),
    ("CrossEntropyLoss", {"weight": CLASS_WEIGHTS, "label_smoothing": 0.2}, LOGITS, shares(5, 4)),
    ("CrossEntropyLoss", {"reduction": "none"}, LOGITS, np.eye(4, dtype="f4")[LABELS]),
    ("NLLLoss", {"weight": CLASS_WEIGHTS, "ignore_index": 2}, LOGITS, LABELS),
    ("BCEWithLogitsLoss", {"weight": shares(3, 1), "pos_weight": shares(7)}, KINKS[0, :3], SHARES),
    ("BCELoss", {}, shares(3, 7), SHARES),
    ("MSELoss", {}, *PAIR),
    ("L1Loss", {}, PAIR[0].round(), PAIR[1].round()),
    ("HuberLoss", {"delta": 1.5}, *PAIR),
    ("SmoothL1Loss", {"beta": 1.5}, *PAIR),
    ("SmoothL1Loss", {"beta": 0.0, "reduction": "sum"}, *PAIR),
    ("KLDivLoss", {"reduction": "batchmean"}, PAIR[0], SHARES),
    ("KLDivLoss", {"reduction": "none", "log_target": True}, *PAIR),
]


@pytest.mark.parametrize(("name", "settings", "x", "target"), LOSSES, ids=[loss[0] for loss in LOSSES])
def test_loss(name, settings, x, target):
    compare(*both(name, **settings), x, target)


def test_binary_cross_entropy_of_certain_predictions():
    target = np.array([0, 1, 1, 0], "f4")
    compare(
        lambda p: F.binary_cross_entropy(p, aj.asarray(target)),
        lambda p: torch.nn.functional.binary_cross_entropy(p, torch.tensor(target)),
        np.array([0, 1, 0, 1], "f4"),
    )


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test, at a level of one in a million."""
    ours, theirs = np.sort(ours.numpy().ravel()), np.sort(theirs.detach().numpy().ravel())
    assert ours.shape == theirs.shape
    gaps = np.searchsorted(ours, theirs, "right") - np.searchsorted(theirs, theirs, "right")
    assert abs(gaps).max() < 3.81 * math.sqrt(len(ours))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("xavier_uniform_", {"gain": 2.0}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 2.0}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("trunc_normal_", {"mean": 1.0, "std": 2.0, "a": -0.5, "b": 6.0}),
        ("orthogonal_", {"gain": 2.0}),
    ],
)
def test_random_initial_values(name, settings):
    aj.device(seed=0)
    torch.manual_seed(0)
    shape = 100, 300, 3
    ours = getattr(nn.init, name)(aj.zeros(shape), **settings)
    assert_same_distribution(ours, getattr(torch.nn.init, name)(torch.zeros(shape), **settings))


def test_fixed_initial_values():
    close(nn.init.eye_(aj.ones((3, 5))), torch.nn.init.eye_(torch.ones(3, 5)))
    close(nn.init.dirac_(aj.ones((6, 2, 3, 4)), 2), torch.nn.init.dirac_(torch.ones(6, 2, 3, 4), 2))
    for name in "linear", "conv1d", "sigmoid", "tanh", "relu", "leaky_relu", "selu":
        assert nn.init.calculate_gain(name) == torch.nn.init.calculate_gain(name)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Transformer", (128, 2, 1, 1, 128)),
        ("MultiheadAttention", (128, 2)),
        ("GRUCell", (128, 128)),
        ("PReLU", (128,)),
    ],
)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_layers_start_as_in_pytorch(name, args):
    aj.device(seed=0)
    torch.manual_seed(0)
    ours, theirs = both(name, *args)
    for pair in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same_distribution(*pair)


@pytest.mark.parametrize("size", [(1, 1), (3, 4), (7, 2), (2, 6), (9, 12), (23, 5)])
def test_adaptive_max_pool_gives_each_cells_gradient_to_its_first_maximum(size):
    rng = np.random.default_rng(0)
    data, weights = rng.integers(3, size=(2, 3, 7, 6)).astype("f4"), rng.random((2, 3, *size), "f4")
    x, theirs = aj.asarray(data, requires_grad=True), torch.tensor(data, requires_grad=True)
    gradient = (F.adaptive_max_pool2d(x, size) * aj.asarray(weights)).sum().backward()[x]
    (torch.nn.functional.adaptive_max_pool2d(theirs, size) * torch.tensor(weights)).sum().backward()
    np.testing.assert_allclose(gradient.numpy(), theirs.grad.numpy(), rtol=1e-6)
