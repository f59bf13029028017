"""Normalization. Statistics are float32 for half-precision input, and the result has the input's dtype."""

from collections.abc import Sequence

from adjoin.core.modes import no_grad
from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape
from adjoin.ops.activations import statistic_type
from adjoin.ops.creation import ones, zeros
from adjoin.ops.elementwise import clip, rsqrt, square, to_dtype, widened
from adjoin.ops.reductions import AxisTuple, count, moments, total, vector_norm
from adjoin.ops.shapes import as_axis, as_shape


def _spread(tensor: Tensor, x: Tensor, axes: AxisTuple) -> Tensor:
    """A tensor with an entry for each position along `axes` of `x`, ready for arithmetic with it."""
    return to_dtype(tensor, x.dtype.wide).reshape(
        [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    )


def _others(x: Tensor, axes: AxisTuple) -> AxisTuple:
    return tuple(axis for axis in range(x.ndim) if axis not in axes)


@Composite
def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor, *, axes: AxisTuple, features: AxisTuple, eps: float
) -> tuple[Tensor, ...]:
    """Standardises over `axes`. The weight and the bias run along `features`."""
    center, deviation = moments(widened(x), axes)
    variance = deviation / count(x, axes)
    scale = rsqrt(variance + eps)
    y = (widened(x) - center) * scale * _spread(weight, x, features) + _spread(bias, x, features)
    return to_dtype(y, x.dtype), center, scale, variance


@_normalize.gradient
def _(
    g: Tensor,
    out: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    axes: AxisTuple,
    features: AxisTuple,
    eps: float,
) -> list[Tensor]:
    _, center, scale, _ = out
    g, gain, share = widened(g), _spread(weight, x, features), 1 / max(1, count(x, axes))
    unit = (widened(x) - center) * scale
    if axes == _others(x, features):  # the gain is constant over each group, so the same two sums serve
        to_weight, to_bias = total(g * unit, axes), total(g, axes)
        to_x = (g - to_bias * share - unit * (to_weight * share)) * (gain * scale)
    else:
        scaled = g * gain
        to_x = (scaled - total(scaled, axes) * share - unit * (total(scaled * unit, axes) * share)) * scale
        to_weight, to_bias = total(g * unit, _others(x, features)), total(g, _others(x, features))
    pairs = (to_x, x), (to_weight, weight), (to_bias, bias)
    return [to_dtype(gradient, of.dtype).reshape(of.shape) for gradient, of in pairs]


def _checked(op: str, x: Tensor, shape: Shape, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            require_tensors(op, x, tensor)
            if tensor.shape != shape:
                raise ValueError(f"{op}: input {x.shape} needs a {name} of shape {shape}, not {tensor.shape}")
            if tensor.dtype.wide is not x.dtype.wide:
                raise TypeError(
                    f"{op}: input {x._value.spec} and {name} {tensor._value.spec} differ in dtype"
                )


def _affine(
    op: str, x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    _checked(op, x, shape, weight=weight, bias=bias)
    return (
        ones(shape, dtype=x.dtype, device=x.device) if weight is None else weight,
        zeros(shape, dtype=x.dtype, device=x.device) if bias is None else bias,
    )


def _last_axes(op: str, x: Tensor, normalized_shape: int | Sequence[int]) -> tuple[Shape, AxisTuple]:
    statistic_type(op, x)
    shape = as_shape(op, normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{op}: input {x.shape} must end in the normalized shape {shape}")
    return shape, tuple(range(x.ndim - len(shape), x.ndim))


@streamlined
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardises `x` over its last axes, which have `normalized_shape`, then scales and shifts it."""
    shape, axes = _last_axes("layer_norm", x, normalized_shape)
    return _normalize(x, *_affine("layer_norm", x, shape, weight, bias), axes=axes, features=axes, eps=eps)


@Composite
def _rms_norm(x: Tensor, *weight: Tensor, axes: AxisTuple, eps: float) -> Tensor:
    y = widened(x) * rsqrt(square(widened(x)).mean(axes, keepdims=True) + eps)
    return to_dtype(y * weight[0] if weight else y, x.dtype)


@streamlined
def rms_norm(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides `x` by its root mean square over the last axes. `eps` defaults to the arithmetic's epsilon."""
    shape, axes = _last_axes("rms_norm", x, normalized_shape)
    _checked("rms_norm", x, shape, weight=weight)
    eps = (2.0**-52 if x.dtype.itemsize == 8 else 2.0**-23) if eps is None else eps
    return _rms_norm(x, *([] if weight is None else [weight]), axes=axes, eps=eps)


@Composite
def _batch_norm(x: Tensor, *statistics: Tensor, eps: float) -> Tensor:
    center, variance, weight, bias = (_spread(tensor, x, (1,)) for tensor in statistics)
    return to_dtype((widened(x) - center) * (weight * rsqrt(variance + eps)) + bias, x.dtype)


@Composite
def _running_statistics(
    mean: Tensor, var: Tensor, center: Tensor, variance: Tensor, *, momentum: float, size: int
) -> list[Tensor]:
    pairs = (mean, center), (var, variance * (size / (size - 1)))
    return [
        to_dtype((1 - momentum) * widened(old) + momentum * new.reshape(-1), old.dtype) for old, new in pairs
    ]


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardises each channel of `x (N, C, ...)`, then scales and shifts it.

    Training uses the batch's statistics and moves the running ones toward them. Otherwise those are used.
    """
    statistic_type("batch_norm", x)
    if x.ndim < 2:
        raise ValueError(f"batch_norm: the input must be (batch, channels, ...), not {x.shape}")
    _checked("batch_norm", x, x.shape[1:2], running_mean=running_mean, running_var=running_var)
    running = [tensor for tensor in (running_mean, running_var) if tensor is not None]
    if len(running) == 1 or not (training or running):
        raise ValueError("batch_norm: needs both running_mean and running_var, or in training neither")
    axes = _others(x, (1,))
    if training and count(x, axes) == 1:
        raise ValueError(
            f"batch_norm: training needs more than one value for each channel, not input {x.shape}"
        )
    affine = _affine("batch_norm", x, x.shape[1:2], weight, bias)
    if not training:
        return _batch_norm(x, *running, *affine, eps=eps)
    y, center, _, variance = _normalize.apply([x, *affine], {"axes": axes, "features": (1,), "eps": eps})
    if running and x.size:
        with no_grad():
            _running_statistics.update(running, center, variance, momentum=momentum, size=count(x, axes))
    return y


@streamlined
def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardises each group of channels of each sample of `x (N, C, ...)`, then scales and shifts."""
    statistic_type("group_norm", x)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"group_norm: input {x.shape} must be (batch, channels, ...) in {num_groups} groups")
    affine = _affine("group_norm", x, x.shape[1:2], weight, bias)
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    return _normalize(groups, *affine, axes=tuple(range(2, groups.ndim)), features=(1, 2), eps=eps).reshape(
        x.shape
    )


@Composite
def _unit_length(x: Tensor, *, p: float, axis: int, eps: float) -> Tensor:
    wide = widened(x)
    return to_dtype(wide / clip(vector_norm(wide, axis=axis, keepdims=True, ord=p), eps), x.dtype)


def normalize(x: Tensor, p: float = 2.0, axis: int = 1, eps: float = 1e-12) -> Tensor:
    """`x` over its `p`-norm along `axis`, or over `eps` where the norm is less."""
    statistic_type("normalize", x)
    return _unit_length(x, p=p, axis=as_axis("normalize", axis, x.ndim), eps=eps)
