"""Convolution, pooling and resizing, on images `(batch, channels, height, width)`."""

import math
from collections.abc import Sequence
from typing import Any

from adjoin import DType, Tensor
from adjoin.nn import functional as F
from adjoin.nn import init
from adjoin.nn.layer import Where, blank, initialize
from adjoin.nn.module import Module
from adjoin.ops.shapes import as_pair

Setting = int | Sequence[int]


class _Conv2d(Module):
    in_channels: int
    out_channels: int
    stride: Setting
    padding: Any

    def _build(
        self,
        channels: tuple[int, int],
        size: Setting,
        groups: int,
        bias: bool,
        device: Where,
        dtype: DType | None,
    ) -> None:
        """`channels` are those of the weight's first two axes, before the second is divided into groups."""
        name = type(self).__name__
        if groups < 1 or channels[0] % groups or channels[1] % groups:
            raise ValueError(f"{name}: {channels[0]} and {channels[1]} channels do not form {groups} groups")
        self.kernel_size, self.groups = as_pair(name, "kernel_size", size, 1), groups
        self.weight = blank((channels[0], channels[1] // groups, *self.kernel_size), device, dtype)
        self.bias = blank(self.out_channels, device, dtype) if bias else None
        initialize(self)

    def reset_parameters(self) -> None:
        init.by_fan_in(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, {self.kernel_size}"
        return f"{sizes}, stride={self.stride}, padding={self.padding}"


class Conv2d(_Conv2d):
    """A convolution. See `functional.conv2d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Setting,
        stride: Setting = 1,
        padding: Setting | str = 0,
        dilation: Setting = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self._build((out_channels, in_channels), kernel_size, groups, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class ConvTranspose2d(_Conv2d):
    """A transposed convolution. See `functional.conv_transpose2d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Setting,
        stride: Setting = 1,
        padding: Setting = 0,
        output_padding: Setting = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Setting = 1,
        *,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.padding, self.output_padding, self.dilation = (
            stride,
            padding,
            output_padding,
            dilation,
        )
        self._build((in_channels, out_channels), kernel_size, groups, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose2d(x, self.weight, self.bias, *settings)


class _Pool2d(Module):
    def __init__(self, kernel_size: Setting, stride: Setting | None = None, padding: Setting = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class MaxPool2d(_Pool2d):
    """The largest element of each window. The stride defaults to the window's size."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, self.kernel_size, self.stride, self.padding)


class AvgPool2d(_Pool2d):
    """The mean of each window. The stride defaults to the window's size."""

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, self.kernel_size, self.stride, self.padding)


class AdaptiveAvgPool2d(Module):
    """The means over a grid of `output_size` cells, whatever the size of the images."""

    def __init__(self, output_size: Setting) -> None:
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, self.output_size)


class Upsample(Module):
    """Resizes images. See `functional.interpolate`."""

    def __init__(
        self,
        size: Setting | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)
