"""Layers and losses as functions. They are defined in core, where backends can give them fast paths."""

from adjoin.ops.activations import dropout, gelu, log_softmax, relu, silu, softmax
from adjoin.ops.attention import scaled_dot_product_attention
from adjoin.ops.convolution import conv2d, conv_transpose2d
from adjoin.ops.elementwise import sigmoid, tanh
from adjoin.ops.gather import embedding
from adjoin.ops.losses import cross_entropy, mse_loss
from adjoin.ops.normalization import batch_norm, group_norm, layer_norm, rms_norm
from adjoin.ops.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from adjoin.ops.products import linear
from adjoin.ops.resizing import interpolate

__all__ = [
    "adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "conv2d", "conv_transpose2d", "cross_entropy",
    "dropout", "embedding", "gelu", "group_norm", "interpolate", "layer_norm", "linear", "log_softmax",
    "max_pool2d", "mse_loss", "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid", "silu",
    "softmax", "tanh",
]  # fmt: skip
