"""Convolution and resizing, on images `(batch, channels, height, width)` and signals of one axis less."""

import math
from collections.abc import Sequence
from typing import Any

from adjoin import DType, Tensor
from adjoin.nn import functional as F
from adjoin.nn import init
from adjoin.nn.layer import Where, blank, initialize
from adjoin.nn.module import Module
from adjoin.ops.windows import Setting, as_setting


class _Convolution(Module):
    rank: int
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
        self.kernel_size, self.groups = (
            as_setting(name, "kernel_size", size, 1, self.rank)[-self.rank :],
            groups,
        )
        self.weight = blank((channels[0], channels[1] // groups, *self.kernel_size), device, dtype)
        self.bias = blank(self.out_channels, device, dtype) if bias else None
        initialize(self)

    def reset_parameters(self) -> None:
        init.by_fan_in(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, {self.kernel_size}"
        return f"{sizes}, stride={self.stride}, padding={self.padding}"


class _Conv(_Convolution):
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
        convolve = F.conv2d if self.rank == 2 else F.conv1d
        return convolve(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """A convolution of signals. See `functional.conv1d`."""

    rank = 1


class Conv2d(_Conv):
    """A convolution of images. See `functional.conv2d`."""

    rank = 2


class _ConvTranspose(_Convolution):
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
        convolve = F.conv_transpose2d if self.rank == 2 else F.conv_transpose1d
        return convolve(x, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution of signals. See `functional.conv_transpose1d`."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution of images. See `functional.conv_transpose2d`."""

    rank = 2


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
