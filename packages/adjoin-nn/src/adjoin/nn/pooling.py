"""Pooling over signals `(batch, channels, length)` and images `(batch, channels, height, width)`."""

from collections.abc import Callable
from typing import ClassVar

import adjoin as aj
from adjoin import Tensor
from adjoin.nn import functional as F
from adjoin.nn.module import Module
from adjoin.ops.windows import Setting


class _Pool(Module):
    pool: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        kernel_size: Setting,
        stride: Setting | None = None,
        padding: Setting = 0,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding
        self.ceil_mode = ceil_mode

    def forward(self, x: Tensor) -> Tensor:
        return type(self).pool(x, self.kernel_size, self.stride, self.padding, ceil_mode=self.ceil_mode)

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Setting,
        stride: Setting | None = None,
        padding: Setting = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return type(self).pool(x, *window, self.ceil_mode, self.count_include_pad)


class _AdaptivePool(Module):
    pool: ClassVar[Callable[..., Tensor]]

    def __init__(self, output_size: Setting) -> None:
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return type(self).pool(x, self.output_size)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}"


class _GlobalPool(Module):
    pool: ClassVar[Callable[..., Tensor]]

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise ValueError(f"global pooling: the input must be (batch, channels, ...), not {x.shape}")
        return type(self).pool(x, axis=tuple(range(2, x.ndim)))


class MaxPool1d(_Pool):
    """The largest element of each window of signals. The stride defaults to the window's size."""

    pool = F.max_pool1d


class MaxPool2d(_Pool):
    """The largest element of each window of images. The stride defaults to the window's size."""

    pool = F.max_pool2d


class MinPool1d(_Pool):
    """The smallest element of each window of signals. The stride defaults to the window's size."""

    pool = F.min_pool1d


class MinPool2d(_Pool):
    """The smallest element of each window of images. The stride defaults to the window's size."""

    pool = F.min_pool2d


class AvgPool1d(_AvgPool):
    """The mean of each window of signals. The stride defaults to the window's size."""

    pool = F.avg_pool1d


class AvgPool2d(_AvgPool):
    """The mean of each window of images. The stride defaults to the window's size."""

    pool = F.avg_pool2d


class AdaptiveMaxPool1d(_AdaptivePool):
    """The largest element of each of `output_size` cells, whatever the size of the signals."""

    pool = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptivePool):
    """The largest element of each of `output_size` cells, whatever the size of the images."""

    pool = F.adaptive_max_pool2d


class AdaptiveAvgPool1d(_AdaptivePool):
    """The mean of each of `output_size` cells, whatever the size of the signals."""

    pool = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptivePool):
    """The mean of each of `output_size` cells, whatever the size of the images."""

    pool = F.adaptive_avg_pool2d


class GlobalMaxPool(_GlobalPool):
    """The largest element of each channel, from `(N, C, ...)` to `(N, C)`. Ties share the gradient."""

    pool = aj.max


class GlobalMinPool(_GlobalPool):
    """The smallest element of each channel, from `(N, C, ...)` to `(N, C)`. Ties share the gradient."""

    pool = aj.min


class GlobalAvgPool(_GlobalPool):
    """The mean of each channel, from `(N, C, ...)` to `(N, C)`."""

    pool = aj.mean
