"""Layers, with PyTorch's names, defaults and `state_dict` keys."""

from adjoin.nn import functional, init
from adjoin.nn.activations import (
    GELU,
    Dropout,
    Flatten,
    Identity,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from adjoin.nn.attention import MultiheadAttention
from adjoin.nn.cells import GRUCell, LSTMCell, RNNCell
from adjoin.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Residual, Sequential
from adjoin.nn.images import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Upsample
from adjoin.nn.init import zero_init
from adjoin.nn.linear import Embedding, Linear
from adjoin.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from adjoin.nn.module import Module
from adjoin.nn.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from adjoin.nn.parameter import Parameter
from adjoin.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    GlobalAvgPool,
    GlobalMaxPool,
    GlobalMinPool,
    MaxPool1d,
    MaxPool2d,
    MinPool1d,
    MinPool2d,
)
from adjoin.nn.rectifiers import (
    ELU,
    GLU,
    SELU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    Mish,
    PReLU,
    ReLU6,
    Softplus,
)
from adjoin.nn.recurrent import GRU, LSTM, RNN
from adjoin.nn.summaries import summary
from adjoin.nn.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

__all__ = [
    "ELU", "GELU", "GLU", "GRU", "LSTM", "RNN", "SELU", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AvgPool1d", "AvgPool2d", "BCELoss", "BCEWithLogitsLoss",
    "BatchNorm1d", "BatchNorm2d", "Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d",
    "CrossEntropyLoss", "Dropout", "Embedding", "Flatten", "GRUCell", "GlobalAvgPool", "GlobalMaxPool",
    "GlobalMinPool", "GroupNorm", "Hardsigmoid", "Hardswish", "Hardtanh", "HuberLoss", "Identity",
    "KLDivLoss", "L1Loss", "LSTMCell", "LayerNorm", "LeakyReLU", "Linear", "LogSigmoid", "LogSoftmax",
    "MSELoss", "MaxPool1d", "MaxPool2d", "MinPool1d", "MinPool2d", "Mish", "Module", "ModuleDict",
    "ModuleList", "MultiheadAttention", "NLLLoss", "PReLU", "Parameter", "ParameterDict", "ParameterList",
    "RMSNorm", "RNNCell", "ReLU", "ReLU6", "Residual", "Sequential", "SiLU", "Sigmoid", "SmoothL1Loss",
    "Softmax", "Softplus", "Tanh", "Transformer", "TransformerDecoder", "TransformerDecoderLayer",
    "TransformerEncoder", "TransformerEncoderLayer", "Upsample", "functional", "init", "summary",
    "zero_init",
]  # fmt: skip
