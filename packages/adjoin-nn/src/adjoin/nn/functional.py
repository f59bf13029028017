"""Layers and losses as functions. They are defined in core, where backends can give them fast paths."""

from adjoin.ops.activations import dropout, gelu, log_softmax, relu, silu, softmax
from adjoin.ops.attention import scaled_dot_product_attention
from adjoin.ops.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from adjoin.ops.elementwise import sigmoid, tanh
from adjoin.ops.gather import embedding
from adjoin.ops.losses import cross_entropy, nll_loss
from adjoin.ops.normalization import batch_norm, group_norm, layer_norm, normalize, rms_norm
from adjoin.ops.pointwise_losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from adjoin.ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
    min_pool1d,
    min_pool2d,
)
from adjoin.ops.products import linear
from adjoin.ops.rectifiers import (
    elu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu6,
    selu,
    softplus,
)
from adjoin.ops.resizing import interpolate

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "avg_pool1d", "avg_pool2d", "batch_norm", "binary_cross_entropy", "binary_cross_entropy_with_logits",
    "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "cross_entropy", "dropout", "elu",
    "embedding", "gelu", "glu", "group_norm", "hardsigmoid", "hardswish", "hardtanh", "huber_loss",
    "interpolate", "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid",
    "max_pool1d", "max_pool2d", "min_pool1d", "min_pool2d", "mish", "mse_loss", "nll_loss", "normalize",
    "prelu", "relu", "relu6", "rms_norm", "scaled_dot_product_attention", "selu", "sigmoid", "silu",
    "smooth_l1_loss", "softmax", "softplus", "tanh",
]  # fmt: skip
