"""Normalization layers."""

from collections.abc import Sequence

import adjoin as aj
from adjoin import DType, Tensor
from adjoin.nn import functional as F
from adjoin.nn import init
from adjoin.nn.layer import Where, blank, initialize
from adjoin.nn.module import Module
from adjoin.nn.parameter import Parameter
from adjoin.ops.shapes import as_shape


class _Norm(Module):
    weight: Parameter | None
    bias: Parameter | None

    def reset_parameters(self) -> None:
        for tensor, value in (self.weight, 1), (self.bias, 0):
            if tensor is not None:
                init.constant_(tensor, value)


class LayerNorm(_Norm):
    """Standardises over the last axes, which have `normalized_shape`, with a learned scale and shift."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = as_shape("LayerNorm", normalized_shape)
        self.eps = eps
        self.weight = blank(self.normalized_shape, device, dtype) if elementwise_affine else None
        self.bias = blank(self.normalized_shape, device, dtype) if elementwise_affine and bias else None
        initialize(self)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class _BatchNorm(_Norm):
    ranks: tuple[int, ...]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = blank(num_features, device, dtype) if affine else None
        self.bias = blank(num_features, device, dtype) if affine else None
        statistic = (num_features,), dtype
        buffers: dict[str, tuple[tuple[int, ...], DType | None]]
        buffers = {"running_mean": statistic, "running_var": statistic, "num_batches_tracked": ((), aj.int64)}
        for name, (shape, kind) in buffers.items():
            self.register_buffer(
                name, aj.zeros(shape, dtype=kind, device=device) if track_running_stats else None
            )
        initialize(self)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for tensor, value in (self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0):
            if tensor is not None:
                init.constant_(tensor, value)

    def forward(self, x: Tensor) -> Tensor:
        if len(x.shape) not in self.ranks:
            raise ValueError(
                f"batch_norm: input {x.shape} must have {' or '.join(map(str, self.ranks))} axes"
            )
        from_batch = self.training or self.running_mean is None
        y = F.batch_norm(
            x,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            from_batch,
            self.momentum,
            self.eps,
        )
        if self.training and (count := self.num_batches_tracked) is not None:
            count += 1
        return y

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class BatchNorm1d(_BatchNorm):
    """Standardises each channel of `(N, C)` or `(N, C, L)`. See `functional.batch_norm`."""

    ranks = 2, 3


class BatchNorm2d(_BatchNorm):
    """Standardises each channel of `(N, C, H, W)`. See `functional.batch_norm`."""

    ranks = (4,)


class GroupNorm(_Norm):
    """Standardises each of `num_groups` groups of channels, in each sample of `(N, C, ...)`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = (blank(num_channels, device, dtype) if affine else None for _ in range(2))
        initialize(self)

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


class RMSNorm(_Norm):
    """Divides by the root mean square over the last axes, with a learned scale."""

    bias = None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps = as_shape("RMSNorm", normalized_shape), eps
        self.weight = blank(self.normalized_shape, device, dtype) if elementwise_affine else None
        initialize(self)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"
