"""Convolution and its two gradients. Each is one contraction over channels-last windows."""

from collections.abc import Sequence
from typing import Any

from adjoin.core.op import Product
from adjoin.core.tensor import Tensor
from adjoin.ops.elementwise import to_dtype
from adjoin.ops.joining import pad
from adjoin.ops.products import contract, layer_operands, product_operands
from adjoin.ops.shapes import as_pair
from adjoin.ops.views import contiguous, flip
from adjoin.ops.windows import Pair, channels_first, channels_last, check_images, margins, patches, unpatch


def _grouped_patches(x: Tensor, size: Sequence[int], stride: Pair, dilation: Pair, groups: int) -> Tensor:
    """Padded images `(N, H, W, C)` as `(N, OH, OW, groups, 1, kh, kw, C / groups)`."""
    windows = patches(contiguous(x), size, stride, dilation)
    return windows.reshape(*windows.shape[:5], groups, 1, x.shape[3] // groups).permute(
        0, 1, 3, 5, 6, 2, 4, 7
    )


def _correlate(x: Tensor, filters: Tensor, stride: Pair, dilation: Pair) -> Tensor:
    """Padded images `(N, H, W, C)` with `filters (groups, out, kh, kw, C / groups)`, channels first."""
    groups, out, *size, _ = filters.shape
    # With all output channels innermost, as in the result, the filters can be read as they lie.
    filters = contiguous(filters.permute(2, 3, 4, 0, 1)).permute(3, 4, 0, 1, 2)
    y = contract(
        _grouped_patches(x, size, stride, dilation, groups), filters[None, None, None], axes=(5, 6, 7)
    )
    return channels_first(to_dtype(y, x.dtype).reshape(*y.shape[:3], groups * out))


def _by_group(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])


@Product
def _conv2d(x: Tensor, weight: Tensor, *, stride: Pair, padding: Pair, dilation: Pair, groups: int) -> Tensor:
    filters = _by_group(weight, groups).permute(0, 1, 3, 4, 2)
    return _correlate(pad(channels_last(x), margins(padding)), filters, stride, dilation)


@Product
def _conv2d_input_grad(
    g: Tensor, weight: Tensor, *, size: Pair, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    (height, width), (top, left), by_group = size, padding, _by_group(weight, groups)
    if stride == (1, 1):  # correlate the gradient with the mirrored filters
        reach = [(k - 1) * d for k, d in zip(weight.shape[2:], dilation)]
        spread = pad(channels_last(g), margins((reach[0], reach[1])))
        spread = spread[:, top : top + height + reach[0], left : left + width + reach[1]]
        return _correlate(spread, flip(by_group, axis=(3, 4)).permute(0, 2, 3, 4, 1), stride, dilation)
    # With a stride that would mostly multiply zeros. Find each window's gradient, and add the windows up.
    batch, out, rows, columns = g.shape
    g = channels_last(g).reshape(batch, rows, columns, 1, 1, groups, 1, out // groups)
    windows = contract(g, by_group.permute(3, 4, 0, 2, 1)[None, None, None], axes=(7,))
    windows = windows.reshape(*windows.shape[:5], groups * weight.shape[1]).permute(0, 1, 3, 2, 4, 5)
    padded = unpatch(windows, (height + 2 * top, width + 2 * left), stride, dilation)
    inside = padded[:, top : top + height, left : left + width]
    return channels_first(contiguous(to_dtype(inside, weight.dtype)))


@Product
def _conv2d_weight_grad(
    g: Tensor, x: Tensor, *, size: Pair, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    windows = _grouped_patches(pad(channels_last(x), margins(padding)), size, stride, dilation, groups)
    out = g.shape[1]
    g = contiguous(channels_last(g)).reshape(*windows.shape[:3], groups, out // groups, 1, 1, 1)
    filters = to_dtype(contract(g, windows, axes=(0, 1, 2)), x.dtype)
    return channels_first(filters.reshape(out, *size, x.shape[1] // groups))


def _input_grad(g: Tensor, x: Tensor, weight: Tensor, attrs: dict[str, Any]) -> Tensor:
    return _conv2d_input_grad(g, weight, size=x.shape[2:], **attrs)


def _weight_grad(g: Tensor, x: Tensor, weight: Tensor, attrs: dict[str, Any]) -> Tensor:
    return _conv2d_weight_grad(g, x, size=weight.shape[2:], **attrs)


# The three ops are one trilinear form, so each one's derivatives are the other two.
_conv2d.gradient(lambda g, out, x, w, **attrs: (_input_grad(g, x, w, attrs), _weight_grad(g, x, w, attrs)))
_conv2d_input_grad.gradient(
    lambda x, out, g, w, size, **attrs: (_conv2d(x, w, **attrs), _weight_grad(g, x, w, attrs))
)
_conv2d_weight_grad.gradient(
    lambda w, out, g, x, size, **attrs: (_conv2d(x, w, **attrs), _input_grad(g, x, w, attrs))
)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates `x (N, C, H, W)` with `weight (out, C / groups, kh, kw)`, and adds `bias (out,)`.

    `padding` may also be "valid", or "same" with a stride of 1. The batch axis may be left out.
    """
    _, *weights = layer_operands("conv2d", x, weight, bias)
    if x.ndim == 3:
        return conv2d(x[None], weight, bias, stride, padding, dilation, groups)[0]
    if weight.ndim != 4 or groups < 1 or weight.shape[0] % groups:
        raise ValueError(
            f"conv2d: weight {weight.shape} must be (out, in, kh, kw), with `out` in {groups} groups"
        )
    strides, dilations = as_pair("conv2d", "stride", stride, 1), as_pair("conv2d", "dilation", dilation, 1)
    if x.ndim == 4 and x.shape[1] != weight.shape[1] * groups:
        raise ValueError(
            f"conv2d: input {x.shape} has {x.shape[1]} channels, "
            f"but weight {weight.shape} with groups={groups} needs {weight.shape[1] * groups}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"conv2d: bias {bias.shape} must have one entry for each filter of {weight.shape}")
    if padding == "same" and strides == (1, 1):
        reach = [(k - 1) * d for k, d in zip(weight.shape[2:], dilations)]
        padding = [r // 2 for r in reach]
        if x.ndim == 4 and any(r % 2 for r in reach):
            x = pad(x, [(0, 0), (0, 0), *[(0, r % 2) for r in reach]])
    elif isinstance(padding, str):
        if padding != "valid":
            raise ValueError(f"conv2d: padding {padding!r} must be 'valid', or 'same' with a stride of 1")
        padding = 0
    paddings = as_pair("conv2d", "padding", padding, 0)
    check_images("conv2d", x, weight.shape[2:], paddings, dilations)
    x, weight, *rest = product_operands("conv2d", [x, *weights])
    y = _conv2d(x, weight, stride=strides, padding=paddings, dilation=dilations, groups=groups)
    return y + rest[0].reshape(-1, 1, 1) if rest else y


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """The transpose of `conv2d`, for `x (N, C, H, W)` and `weight (C, out / groups, kh, kw)`.

    Several sizes convolve to the same one: `output_padding`, below the stride, says which is meant.
    """
    name = "conv_transpose2d"
    operands = layer_operands(name, x, weight, bias)
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[0] or groups < 1 or x.shape[1] % groups:
        raise ValueError(
            f"{name}: input {x.shape} and weight {weight.shape} must be (batch, channels, height, width) "
            f"and (channels, out, kh, kw), with the channels in {groups} groups"
        )
    if bias is not None and bias.shape != (weight.shape[1] * groups,):
        raise ValueError(f"{name}: bias {bias.shape} must have {weight.shape[1] * groups} entries")
    strides, dilations = as_pair(name, "stride", stride, 1), as_pair(name, "dilation", dilation, 1)
    paddings, extras = (
        as_pair(name, "padding", padding, 0),
        as_pair(name, "output_padding", output_padding, 0),
    )
    axes = zip(x.shape[2:], weight.shape[2:], strides, paddings, dilations, extras)
    size = tuple((n - 1) * s - 2 * p + (k - 1) * d + extra + 1 for n, k, s, p, d, extra in axes)
    if min(*size, *x.shape[2:], *weight.shape[2:]) < 1 or any(e >= s for e, s in zip(extras, strides)):
        raise ValueError(
            f"{name}: input {x.shape} and weight {weight.shape} leave no image after padding {paddings}, "
            f"or output_padding {extras} is not below the stride {strides}"
        )
    x, weight, *rest = product_operands(name, operands)
    y = _conv2d_input_grad(
        x, weight, size=size, stride=strides, padding=paddings, dilation=dilations, groups=groups
    )
    return y + rest[0].reshape(-1, 1, 1) if rest else y
