"""Layers, with PyTorch's names, defaults and `state_dict` keys."""

from adjoin.nn import functional, init
from adjoin.nn.activations import GELU, Dropout, Flatten, Identity, ReLU, Sigmoid, SiLU, Tanh
from adjoin.nn.containers import ModuleList, Sequential
from adjoin.nn.images import AdaptiveAvgPool2d, AvgPool2d, Conv2d, ConvTranspose2d, MaxPool2d, Upsample
from adjoin.nn.init import zero_init
from adjoin.nn.linear import Embedding, Linear
from adjoin.nn.module import Module
from adjoin.nn.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from adjoin.nn.parameter import Parameter
from adjoin.nn.recurrent import GRU, LSTM, RNN

__all__ = [
    "GELU", "GRU", "LSTM", "RNN", "AdaptiveAvgPool2d", "AvgPool2d", "BatchNorm1d", "BatchNorm2d", "Conv2d",
    "ConvTranspose2d", "Dropout", "Embedding", "Flatten", "GroupNorm", "Identity", "LayerNorm", "Linear",
    "MaxPool2d", "Module", "ModuleList", "Parameter", "RMSNorm", "ReLU", "Sequential", "SiLU", "Sigmoid",
    "Tanh", "Upsample", "functional", "init", "zero_init",
]  # fmt: skip
