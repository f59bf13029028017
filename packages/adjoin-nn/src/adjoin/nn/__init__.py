"""Layers, with PyTorch's names, defaults and `state_dict` keys."""

from adjoin.nn import functional, init
from adjoin.nn.activations import GELU, Dropout, Flatten, Identity, ReLU, Sigmoid, SiLU, Tanh
from adjoin.nn.containers import ModuleList, Sequential
from adjoin.nn.images import AdaptiveAvgPool2d, AvgPool2d, Conv2d, MaxPool2d
from adjoin.nn.init import zero_init
from adjoin.nn.linear import Embedding, Linear
from adjoin.nn.module import Module
from adjoin.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from adjoin.nn.parameter import Parameter
from adjoin.nn.recurrent import LSTM

__all__ = [
    "GELU", "LSTM", "AdaptiveAvgPool2d", "AvgPool2d", "BatchNorm1d", "BatchNorm2d", "Conv2d", "Dropout",
    "Embedding", "Flatten", "Identity", "LayerNorm", "Linear", "MaxPool2d", "Module", "ModuleList",
    "Parameter", "ReLU", "Sequential", "SiLU", "Sigmoid", "Tanh", "functional", "init", "zero_init",
]  # fmt: skip
