"""Convolution and its two gradients. Each is one contraction over channels-last windows."""

from collections.abc import Sequence
from typing import Any

from adjoin.compiler.builder import UNROLLED
from adjoin.core.op import Product, Shortcut
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor
from adjoin.ops.elementwise import to_dtype, widened
from adjoin.ops.joining import pad
from adjoin.ops.products import contract, layer_operands, product_operands
from adjoin.ops.reductions import total
from adjoin.ops.views import contiguous, flip, relaid
from adjoin.ops.windows import (
    Pair,
    Setting,
    as_images,
    as_setting,
    channels_first,
    channels_last,
    check_rank,
    check_window,
    like_input,
    margins,
    patches,
    unpatch,
)

_WINDOW = {1: "k", 2: "kh, kw"}


def _grouped_patches(x: Tensor, size: Sequence[int], stride: Pair, dilation: Pair, groups: int) -> Tensor:
    """Padded images `(N, H, W, C)` as `(N, OH, OW, groups, 1, kh, kw, C / groups)`."""
    windows = patches(contiguous(x), size, stride, dilation)
    return windows.reshape(*windows.shape[:5], groups, 1, x.shape[3] // groups).permute(
        0, 1, 3, 5, 6, 2, 4, 7
    )


def _correlate(x: Tensor, widths: Sequence[Pair], filters: Tensor, stride: Pair, dilation: Pair) -> Tensor:
    """Images `(N, H, W, C)`, padded by `widths`, with `filters (groups, out, kh, kw, C / groups)`."""
    groups, out, *size, depth = filters.shape
    # With all output channels innermost, as in the result, the filters can be read as they lie.
    filters = relaid(filters.permute(2, 3, 4, 0, 1))
    if out == depth == 1 and size[0] * size[1] <= UNROLLED:
        # Depthwise filters gain nothing from a product's tiles, and a plain sum needs no padded copy.
        windows = patches(pad(relaid(x), widths), size, stride, dilation)
        y = total(widened(windows) * widened(filters).reshape(size[0], 1, size[1], groups), (2, 4))[:, :, 0]
    else:
        windows = _grouped_patches(pad(x, widths), size, stride, dilation, groups)
        y = contract(windows, filters.permute(3, 4, 0, 1, 2)[None, None, None], axes=(5, 6, 7))
    return channels_first(to_dtype(y, x.dtype).reshape(*y.shape[:3], groups * out))


def _by_group(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])


@Product
def _conv2d(x: Tensor, weight: Tensor, *, stride: Pair, padding: Pair, dilation: Pair, groups: int) -> Tensor:
    filters = _by_group(weight, groups).permute(0, 1, 3, 4, 2)
    return _correlate(channels_last(x), margins(padding), filters, stride, dilation)


@Product
def _conv2d_input_grad(
    g: Tensor, weight: Tensor, *, size: Pair, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    (height, width), (top, left), by_group = size, padding, _by_group(weight, groups)
    if stride == (1, 1):  # correlate the gradient with the mirrored filters
        down, across = ((k - 1) * d - p for k, d, p in zip(weight.shape[2:], dilation, padding))
        cut = [slice(-n, n) if n < 0 else slice(None) for n in (down, across)]  # windows of only padding
        mirrored = flip(by_group, axis=(3, 4)).permute(0, 2, 3, 4, 1)
        widths = margins((max(down, 0), max(across, 0)))
        return _correlate(channels_last(g)[:, cut[0], cut[1]], widths, mirrored, stride, dilation)
    # With a stride that would mostly multiply zeros.
    image, window = (height + 2 * top, width + 2 * left), weight.shape[2:]
    if dilation == (1, 1) and window != stride and all(k % s == 0 for k, s in zip(window, stride)):
        padded = _by_phases(channels_last(g), by_group, image, stride)
    else:
        padded = _by_windows(channels_last(g), by_group, image, stride, dilation)
    inside = padded[:, top : top + height, left : left + width]
    return channels_first(contiguous(to_dtype(inside, weight.dtype)))


def _by_windows(g: Tensor, by_group: Tensor, image: Pair, stride: Pair, dilation: Pair) -> Tensor:
    """Finds each window's gradient, and adds the windows up."""
    groups, out, depth = by_group.shape[:3]
    filters = relaid(by_group.permute(1, 3, 4, 0, 2)).permute(1, 2, 3, 4, 0)
    windows = contract(g.reshape(*g.shape[:3], 1, 1, groups, 1, out), filters[None, None, None], axes=(7,))
    windows = windows.reshape(*windows.shape[:5], groups * depth).permute(0, 1, 3, 2, 4, 5)
    return unpatch(windows, image, stride, dilation)


def _by_phases(g: Tensor, by_group: Tensor, image: Pair, stride: Pair) -> Tensor:
    """Pixels a stride apart meet the same taps, so each such set is a plain correlation with those."""
    groups, out, depth, *size = by_group.shape
    taps, cells = [k // s for k, s in zip(size, stride)], [-(-n // s) for n, s in zip(image, stride)]
    filters = flip(by_group.reshape(groups, out, depth, taps[0], stride[0], taps[1], stride[1]), axis=(3, 5))
    filters = filters.permute(0, 4, 6, 2, 3, 5, 1).reshape(groups, stride[0] * stride[1] * depth, *taps, out)
    widths = [(0, 0), *((k - 1, n - known) for k, n, known in zip(taps, cells, g.shape[1:3])), (0, 0)]
    phases = channels_last(_correlate(g, widths, filters, (1, 1), (1, 1)))
    pixels = phases.reshape(len(g), *cells, groups, *stride, depth).permute(0, 1, 4, 2, 5, 3, 6)
    return pixels.reshape(len(g), cells[0] * stride[0], cells[1] * stride[1], groups * depth)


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


@Shortcut
def _conv_layer(x: Tensor, weight: Tensor, *bias: Tensor, op: Product, rank: int, **settings: Any) -> Tensor:
    y = op(as_images(x, rank), as_images(weight, rank), **settings)
    return like_input(y + bias[0].reshape(-1, 1, 1) if bias else y, x, rank)


def _convolve(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Setting,
    padding: Setting | str,
    dilation: Setting,
    groups: int,
) -> Tensor:
    op = f"conv{rank}d"
    operands = layer_operands(op, x, weight, bias)
    check_rank(op, x, rank)
    if weight.ndim != rank + 2 or groups < 1 or weight.shape[0] % groups:
        raise ValueError(
            f"{op}: weight {weight.shape} must be (out, in, {_WINDOW[rank]}), with `out` in {groups} groups"
        )
    strides, dilations = (
        as_setting(op, "stride", stride, 1, rank),
        as_setting(op, "dilation", dilation, 1, rank),
    )
    if (channels := x.shape[-rank - 1]) != weight.shape[1] * groups:
        raise ValueError(
            f"{op}: input {x.shape} has {channels} channels, "
            f"but weight {weight.shape} with groups={groups} needs {weight.shape[1] * groups}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{op}: bias {bias.shape} must have one entry for each filter of {weight.shape}")
    if padding == "same" and strides == (1, 1):
        reach = [(k - 1) * d for k, d in zip(weight.shape[2:], dilations[-rank:])]
        padding = [r // 2 for r in reach]
        if any(r % 2 for r in reach):
            operands[0] = pad(x, [(0, 0)] * (x.ndim - rank) + [(0, r % 2) for r in reach])
    elif isinstance(padding, str):
        if padding != "valid":
            raise ValueError(f"{op}: padding {padding!r} must be 'valid', or 'same' with a stride of 1")
        padding = 0
    paddings = as_setting(op, "padding", padding, 0, rank)
    check_window(op, operands[0], weight.shape[2:], paddings, dilations)
    settings = {"stride": strides, "padding": paddings, "dilation": dilations, "groups": groups}
    return _conv_layer(*product_operands(op, operands), op=_conv2d, rank=rank, **settings)


@streamlined
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Setting = 1,
    padding: Setting | str = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates `x (N, C, H, W)` with `weight (out, C / groups, kh, kw)`, and adds `bias (out,)`.

    `padding` may also be "valid", or "same" with a stride of 1. The batch axis may be left out.
    """
    return _convolve(2, x, weight, bias, stride, padding, dilation, groups)


@streamlined
def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Setting = 1,
    padding: Setting | str = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, for `x (N, C, L)` and `weight (out, C / groups, k)`."""
    return _convolve(1, x, weight, bias, stride, padding, dilation, groups)


def _convolve_transposed(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Setting,
    padding: Setting,
    output_padding: Setting,
    groups: int,
    dilation: Setting,
) -> Tensor:
    op = f"conv_transpose{rank}d"
    operands = layer_operands(op, x, weight, bias)
    check_rank(op, x, rank)
    channels = x.shape[-rank - 1]
    if weight.ndim != rank + 2 or channels != weight.shape[0] or groups < 1 or channels % groups:
        raise ValueError(
            f"{op}: input {x.shape} needs a weight ({channels}, out, {_WINDOW[rank]}), not {weight.shape}, "
            f"with the channels in {groups} groups"
        )
    if bias is not None and bias.shape != (weight.shape[1] * groups,):
        raise ValueError(f"{op}: bias {bias.shape} must have {weight.shape[1] * groups} entries")
    strides, dilations = (
        as_setting(op, "stride", stride, 1, rank),
        as_setting(op, "dilation", dilation, 1, rank),
    )
    paddings = as_setting(op, "padding", padding, 0, rank)
    extras = as_setting(op, "output_padding", output_padding, 0, rank)
    image, window = ((1, *each.shape[-rank:])[-2:] for each in (x, weight))
    axes = zip(image, window, strides, paddings, dilations, extras)
    size = tuple((n - 1) * s - 2 * p + (k - 1) * d + extra + 1 for n, k, s, p, d, extra in axes)
    if min(*size, *image, *window) < 1 or any(e >= s for e, s in zip(extras, strides)):
        raise ValueError(
            f"{op}: input {x.shape} and weight {weight.shape} leave nothing after padding {padding}, "
            f"or output_padding {output_padding} is not below the stride {stride}"
        )
    settings = {"size": size, "stride": strides, "padding": paddings, "dilation": dilations, "groups": groups}
    return _conv_layer(*product_operands(op, operands), op=_conv2d_input_grad, rank=rank, **settings)


@streamlined
def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Setting = 1,
    padding: Setting = 0,
    output_padding: Setting = 0,
    groups: int = 1,
    dilation: Setting = 1,
) -> Tensor:
    """The transpose of `conv2d`, for `x (N, C, H, W)` and `weight (C, out / groups, kh, kw)`.

    Several sizes convolve to the same one: `output_padding`, below the stride, says which is meant.
    """
    return _convolve_transposed(2, x, weight, bias, stride, padding, output_padding, groups, dilation)


@streamlined
def conv_transpose1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Setting = 1,
    padding: Setting = 0,
    output_padding: Setting = 0,
    groups: int = 1,
    dilation: Setting = 1,
) -> Tensor:
    """As `conv_transpose2d`, for `x (N, C, L)` and `weight (C, out / groups, k)`."""
    return _convolve_transposed(1, x, weight, bias, stride, padding, output_padding, groups, dilation)
