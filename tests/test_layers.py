"""What layers do beyond PyTorch's numbers: containers, precision, building, and their errors."""

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn
from adjoin.nn import functional as F


def t(*shape):
    return aj.zeros(shape, device="meta")


def labels(*shape):
    return aj.zeros(shape, dtype=aj.int64, device="meta")


def attend(query, key, **masks):
    return nn.MultiheadAttention(8, 2, device="meta")(query, key, key, **masks)


def test_module_dict():
    heads = nn.ModuleDict({"a": nn.Linear(2, 3), "b": nn.ReLU()})
    heads["c"] = nn.PReLU()
    heads.update([("a", nn.Linear(2, 3, bias=False))])
    del heads["b"]
    assert list(heads) == heads.keys() == ["a", "c"]
    assert (len(heads), "c" in heads, "b" in heads) == (2, True, False)
    assert heads.items() == [("a", heads.a), ("c", heads["c"])]
    assert list(heads.state_dict()) == ["a.weight", "c.weight"]
    with pytest.raises(KeyError, match="b"):
        heads["b"]


def test_residual_with_named_modules():
    block = nn.Residual({"scale": nn.Linear(2, 2), "act": nn.ReLU(inplace=True)})
    assert list(block.state_dict()) == ["scale.weight", "scale.bias"]
    block.load_state_dict({"scale.weight": 2 * aj.eye(2), "scale.bias": aj.zeros(2)})
    assert block(aj.asarray([[1.0, -1.0]])).tolist() == [[3, -1]]


def test_a_query_with_no_key_gives_zeros():
    attention, x = nn.MultiheadAttention(8, 2), aj.random.normal((5, 8))
    for need_weights in True, False:
        y, _ = attention(x, x, x, aj.ones(5, dtype=aj.bool), need_weights)
        assert not y.numpy().any()
        assert not y.sum().backward()[attention.in_proj_weight].numpy().any()


def test_attention_drops_weights_in_training():
    attention, x = nn.MultiheadAttention(8, 2, dropout=0.5), aj.random.normal((5, 8))
    dropped = attention(x, x, x, average_attn_weights=False)[1].numpy()
    whole = attention.eval()(x, x, x, average_attn_weights=False)[1].numpy()
    assert 0 < np.count_nonzero(dropped) < dropped.size
    np.testing.assert_allclose(dropped, np.where(dropped == 0, 0, 2 * whole), rtol=1e-6)


def test_half_precision_keeps_its_dtype_and_losses_are_float32():
    with aj.device("meta"):
        encoder, prelu = nn.TransformerEncoderLayer(8, 2, 8), nn.PReLU()
        x, hidden = aj.zeros((5, 8), dtype=aj.bfloat16), aj.zeros((5, 5), dtype=aj.bool)
    with aj.autocast(aj.bfloat16):
        y = prelu(encoder.self_attn(x, x, x, attn_mask=hidden)[0])
        losses = F.huber_loss(y, x), F.cross_entropy(y, labels(5), t(8), label_smoothing=0.1)
    assert y.dtype is aj.bfloat16
    assert [loss.dtype for loss in losses] == [aj.float32] * 2
    encoder.to(aj.bfloat16)
    results = encoder(x, t(5, 5)), *encoder.self_attn(x, x, x, attn_mask=hidden, is_causal=True)
    assert [y.dtype for y in results] == [aj.bfloat16] * 3


def test_building_is_zeros_and_then_reset_parameters():
    aj.device(seed=1)
    built = nn.Transformer(8, 2, 2, 1, 8)
    aj.device(seed=1)
    with nn.zero_init():
        blank = nn.Transformer(8, 2, 2, 1, 8)
    assert not any(p.numpy().any() for p in blank.parameters())
    blank.reset_parameters()
    assert [p.tolist() for p in blank.parameters()] == [p.tolist() for p in built.parameters()]


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3)])
def test_orthogonal_weights(shape):
    matrix = nn.init.orthogonal_(aj.zeros(shape), gain=2).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), [2] * 3, rtol=1e-5)


ERRORS = [
    (lambda: F.conv1d(t(2, 3, 9), t(4, 2, 3)), r"conv1d: input \(2, 3, 9\) has 3 channels"),
    (lambda: F.conv1d(t(2, 3, 2), t(4, 3, 3)), r"conv1d: a window of \(3,\) .* input \(2, 3, 2\)"),
    (lambda: F.conv1d(t(2, 3, 9), t(4, 3, 3), stride=(1, 2)), "conv1d: stride must be one integer"),
    (
        lambda: F.conv_transpose1d(t(2, 3, 9), t(4, 3, 3)),
        r"conv_transpose1d: .* needs a weight \(3, out, k\)",
    ),
    (
        lambda: F.max_pool1d(t(1, 2, 3, 4), 2),
        r"max_pool1d: .* \(batch, channels, length\), not \(1, 2, 3, 4\)",
    ),
    (lambda: F.adaptive_max_pool2d(t(1, 2, 3, 4), 0), "adaptive_max_pool2d: output_size"),
    (lambda: nn.GlobalAvgPool()(t(2, 3)), r"\(2, 3\) \(in GlobalAvgPool\)"),
    (lambda: F.prelu(t(2, 3), t(2)), r"prelu: weight \(2,\) .* input \(2, 3\)"),
    (lambda: F.glu(t(2, 3)), "glu: axis -1 .* even size"),
    (lambda: F.hardtanh(t(2), 1, 0), "hardtanh: min_val 1 is above"),
    (lambda: F.cross_entropy(t(2, 3), labels(2), t(2)), r"cross_entropy: weight \(2,\) .* 3 classes"),
    (lambda: F.cross_entropy(t(2, 3), labels(2, 3)), "cross_entropy: .* floating-point probabilities"),
    (lambda: F.cross_entropy(t(2, 3), t(2, 3), ignore_index=0), "ignore_index needs integer labels"),
    (lambda: F.cross_entropy(t(2, 3), labels(2), label_smoothing=2), "label_smoothing must lie between"),
    (lambda: F.nll_loss(t(2, 3, 4), labels(2, 4)), "nll_loss: say which axis"),
    (lambda: F.l1_loss(t(2, 1), t(2)), r"l1_loss: input \(2, 1\) and target \(2,\)"),
    (lambda: F.l1_loss(t(2), t(2), reduction="batchmean"), "l1_loss: reduction must be one of"),
    (lambda: F.huber_loss(t(2), t(2), delta=0), "huber_loss: delta must be positive"),
    (lambda: F.binary_cross_entropy_with_logits(t(2), t(2), t(3, 1)), r"logits: a weight \(3, 1\)"),
    (lambda: F.scaled_dot_product_attention(t(3, 1, 4), *[t(2, 1, 4)] * 2, enable_gqa=True), "a multiple of"),
    (lambda: nn.MultiheadAttention(8, 3), "embed_dim 8 does not divide into 3 heads"),
    (lambda: attend(t(5, 2, 8), t(5, 3, 8)), r"key \(5, 3, 8\) .* one batch size"),
    (lambda: attend(t(5, 2, 8), t(4, 2, 8), key_padding_mask=t(4, 2)), r"key_padding_mask .* shape \(2, 4\)"),
    (lambda: attend(t(5, 8), t(4, 8), attn_mask=labels(5, 4)), "attn_mask must be bool or float"),
    (lambda: nn.TransformerEncoderLayer(8, 2, activation="swish"), "activation must be"),
    (
        lambda: nn.LSTMCell(3, 4, device="meta")(t(2, 3), t(2, 4)),
        r"LSTMCell: the state must be 2 of \(2, 4\)",
    ),
    (lambda: nn.GRUCell(3, 4, device="meta")(t(2, 4)), r"GRUCell: input \(2, 4\) must be \(batch, 3\)"),
    (lambda: nn.Residual(nn.Linear(3, 1, device="meta"))(t(2, 3)), r"keep the shape \(2, 3\)"),
    (lambda: nn.ModuleDict({"train": nn.ReLU()}), "'train' is taken"),
    (lambda: nn.ModuleDict({"a.b": nn.ReLU()}), "without dots"),
    (lambda: nn.init.kaiming_normal_(t(3)), r"kaiming_normal_: .* not \(3,\)"),
    (lambda: nn.init.trunc_normal_(t(3), a=5, b=6), "trunc_normal_: .* at most 3 std"),
]


@pytest.mark.parametrize(("call", "message"), ERRORS, ids=[message for _, message in ERRORS])
def test_errors_name_the_op_and_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_bad_label_is_reported_with_class_weights_too():
    with pytest.raises(IndexError, match="nll_loss: index 4"):
        F.nll_loss(aj.zeros((5, 4)), aj.arange(5), aj.ones(4), ignore_index=2).item()
