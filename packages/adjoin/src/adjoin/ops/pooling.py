"""Pooling over images, and over signals as images of one row."""

import math
from collections.abc import Sequence

from adjoin.core import dtypes
from adjoin.core.device import Device
from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor
from adjoin.ops.activations import statistic_type
from adjoin.ops.creation import iota, ones
from adjoin.ops.elementwise import maximum, minimum, to_dtype, where, widened
from adjoin.ops.gather import gather
from adjoin.ops.joining import pad, stack
from adjoin.ops.reductions import first_place, reduce
from adjoin.ops.views import broadcast_to, contiguous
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

_WINDOW = 2, 4
"""The axes of `patches` that run within a window."""


def _settings(
    op: str, rank: int, x: Tensor, size: Setting, stride: Setting | None, padding: Setting, ceil_mode: bool
) -> dict[str, Pair]:
    statistic_type(op, x)
    check_rank(op, x, rank)
    sizes, paddings = (
        as_setting(op, "kernel_size", size, 1, rank),
        as_setting(op, "padding", padding, 0, rank),
    )
    if any(2 * p > k for p, k in zip(paddings, sizes)):
        raise ValueError(f"{op}: padding {padding} may be at most half of the window {size}")
    strides = sizes if stride is None else as_setting(op, "stride", stride, 1, rank)
    # With `ceil_mode`, a window may reach over the edge by less than a stride.
    inside = [max(k - s + 1, 1) for k, s in zip(sizes, strides)] if ceil_mode else sizes
    check_window(op, x, inside[-rank:], paddings)
    return {"size": sizes, "stride": strides, "padding": paddings}


def _overhang(images: Tensor, size: Pair, stride: Pair, padding: Pair) -> tuple[Pair, ...]:
    """The widths that pad `images` for `ceil_mode`, whose last window must start before they end."""
    widths = [(0, 0), (0, 0)]
    for n, k, s, p in zip(images.shape[2:], size, stride, padding):
        start = min(-(-(n + 2 * p - k) // s), (n + p - 1) // s) * s
        widths.append((0, max(start + k - n - 2 * p, 0)))
    return tuple(widths)


def _places(size: Pair, chosen: Tensor) -> Tensor:
    return to_dtype(iota(size=size[0] * size[1], device=chosen.device), chosen.dtype).reshape(
        size[0], 1, size[1], 1
    )


@Composite
def _max_pool2d(x: Tensor, *, size: Pair, stride: Pair, padding: Pair) -> tuple[Tensor, Tensor]:
    windows = patches(
        pad(widened(channels_last(x)), margins(padding), constant_values=-float("inf")), size, stride
    )
    best = reduce(windows, kind="amax", axes=_WINDOW)
    chosen = first_place(windows, best, _WINDOW, dtypes.int32)
    if any(padding):  # in a window of nothing but `-inf`, the padding ties with the image
        rows, columns = (
            maximum(margin - iota(size=count, device=x.device) * step, 0)
            for margin, step, count in zip(padding, stride, windows.shape[1:4:2])
        )
        first = rows.reshape(-1, 1, 1, 1, 1) * size[1] + columns.reshape(-1, 1, 1)
        chosen = maximum(chosen, to_dtype(first, chosen.dtype))
    y = to_dtype(best, x.dtype).squeeze(_WINDOW)
    fits_a_byte = size[0] * size[1] < 256 and dtypes.uint8 in x.device.backend.dtypes
    return channels_first(y), contiguous(to_dtype(chosen, dtypes.uint8) if fits_a_byte else chosen)


@_max_pool2d.gradient
def _(g: Tensor, out: list[Tensor], x: Tensor, size: Pair, stride: Pair, padding: Pair) -> Tensor:
    chosen, (top, left), (height, width) = out[1], padding, x.shape[2:]
    windows = where(chosen == _places(size, chosen), channels_last(g)[:, :, None, :, None], 0)
    padded = unpatch(windows, (height + 2 * top, width + 2 * left), stride)
    return channels_first(contiguous(padded[:, top : top + height, left : left + width]))


def _extreme(
    kind: str, rank: int, x: Tensor, size: Setting, stride: Setting | None, padding: Setting, ceil_mode: bool
) -> Tensor:
    op = f"{kind}_pool{rank}d"
    settings = _settings(op, rank, x, size, stride, padding, ceil_mode)
    images = as_images(x if kind == "max" else -x, rank)
    if ceil_mode:
        images = pad(images, _overhang(images, **settings), constant_values=-math.inf)
    y = like_input(_max_pool2d(images, **settings), x, rank)
    return y if kind == "max" else -y


@streamlined
def max_pool2d(
    x: Tensor,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window of `x (N, C, H, W)`. The first such element gets the gradient.

    `stride` defaults to the window's size. `ceil_mode` keeps a last window that reaches over the edge.
    """
    return _extreme("max", 2, x, kernel_size, stride, padding, ceil_mode)


@streamlined
def max_pool1d(
    x: Tensor,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """As `max_pool2d`, for `x (N, C, L)`."""
    return _extreme("max", 1, x, kernel_size, stride, padding, ceil_mode)


@streamlined
def min_pool2d(
    x: Tensor,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """As `max_pool2d`, for the smallest element."""
    return _extreme("min", 2, x, kernel_size, stride, padding, ceil_mode)


@streamlined
def min_pool1d(
    x: Tensor,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """As `min_pool2d`, for `x (N, C, L)`."""
    return _extreme("min", 1, x, kernel_size, stride, padding, ceil_mode)


@Composite
def _avg_pool2d(x: Tensor, *, size: Pair, stride: Pair, padding: Pair) -> Tensor:
    return channels_first(patches(pad(channels_last(x), margins(padding)), size, stride).mean(_WINDOW))


@Composite
def _partial_avg_pool2d(
    x: Tensor, *, size: Pair, stride: Pair, padding: Pair, overhang: tuple[Pair, ...], count_padding: bool
) -> Tensor:
    """Each window's mean, over the share of it that counts."""
    counts = ones((1, 1, *x.shape[2:]), dtype=x.dtype.wide, device=x.device)
    widths = [(p, p) for p in (0, 0, *padding)]
    counts = pad(pad(counts, widths, constant_values=int(count_padding)), overhang)
    means = _avg_pool2d(pad(widened(x), overhang), size=size, stride=stride, padding=padding)
    return to_dtype(means / _avg_pool2d(counts, size=size, stride=stride, padding=(0, 0)), x.dtype)


def _average(
    rank: int,
    x: Tensor,
    size: Setting,
    stride: Setting | None,
    padding: Setting,
    ceil_mode: bool,
    count_padding: bool,
) -> Tensor:
    op = f"avg_pool{rank}d"
    settings = _settings(op, rank, x, size, stride, padding, ceil_mode)
    images = as_images(x, rank)
    if count_padding and not ceil_mode:
        return like_input(_avg_pool2d(images, **settings), x, rank)
    overhang = _overhang(images, **settings) if ceil_mode else ((0, 0),) * 4
    y = _partial_avg_pool2d(images, **settings, overhang=overhang, count_padding=count_padding)
    return like_input(y, x, rank)


@streamlined
def avg_pool2d(
    x: Tensor,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of `x (N, C, H, W)`. Padding counts as zeros, if `count_include_pad`.

    Otherwise as `max_pool2d`.
    """
    return _average(2, x, kernel_size, stride, padding, ceil_mode, count_include_pad)


@streamlined
def avg_pool1d(
    x: Tensor,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """As `avg_pool2d`, for `x (N, C, L)`."""
    return _average(1, x, kernel_size, stride, padding, ceil_mode, count_include_pad)


@Composite
def _adaptive_avg_pool2d(x: Tensor, *, size: Pair) -> Tensor:
    batch, channels, height, width = x.shape
    if height % size[0] == 0 and width % size[1] == 0:
        cells = channels_last(x).reshape(
            batch, size[0], height // size[0], size[1], width // size[1], channels
        )
        return channels_first(cells.mean(_WINDOW))
    y = widened(x)
    for count in size:  # each pass pools the third axis and moves it to the end
        length = y.shape[2]
        spans = [slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        y = stack([y[:, :, span].mean(2) for span in spans], axis=-1)
    return to_dtype(y, x.dtype)


def _widest_cell(length: int, count: int) -> int:
    return max(-(-(i + 1) * length // count) - i * length // count for i in range(count))


def _cell_places(length: int, count: int, device: Device) -> tuple[Tensor, Tensor]:
    """A row for each cell: as many places from its first on as the widest has, and its own last place."""
    cells = iota(size=count, device=device)[:, None]
    places = cells * length // count + iota(size=_widest_cell(length, count), device=device)
    return places, ((cells + 1) * length - 1) // count


def _in_cells(y: Tensor, size: Sequence[int]) -> Tensor:
    """Channels-last images with cells side by side. Each is as wide as the widest, and repeats its end."""
    for axis, count in enumerate(size, 1):
        if y.shape[axis] % count:
            index = minimum(*_cell_places(y.shape[axis], count, y.device)).reshape(-1)
            y = gather(y, broadcast_to(index, y.shape[:axis] + index.shape), batch=axis)
    return y


@Composite
def _adaptive_max_pool2d(x: Tensor, *, size: Pair) -> tuple[Tensor, Tensor]:
    window = tuple(map(_widest_cell, x.shape[2:], size))
    cells = channels_first(_in_cells(channels_last(x), size))
    y, chosen = _max_pool2d.apply([cells], {"size": window, "stride": window, "padding": (0, 0)})
    return y, to_dtype(chosen, dtypes.int32)  # one dtype for images of any size, which an export needs


@_adaptive_max_pool2d.gradient
def _(g: Tensor, out: list[Tensor], x: Tensor, size: Pair) -> Tensor:
    # The cells that hold a pixel are those that it would hold, were the result pooled to the image's size.
    image, places, counts = x.shape[2:], [], []
    for length, count in zip(image, size):
        cells, last = _cell_places(count, length, x.device)
        places.append(iota(size=length, device=x.device)[:, None] - cells * length // count)
        counts.append(cells <= last)
    place = places[0][..., None, None] * _widest_cell(image[1], size[1]) + places[1]
    place = to_dtype(where(counts[0][..., None, None] & counts[1], place, -1), dtypes.int32)[..., None]
    chosen, terms = (
        _in_cells(y, image).reshape(len(x), *place.shape[:-1], x.shape[1])
        for y in (out[1].squeeze(_WINDOW), channels_last(g))
    )
    return channels_first(contiguous(where(chosen == place, terms, 0).sum(_WINDOW)))


def _adaptive(kind: str, rank: int, x: Tensor, output_size: Setting) -> Tensor:
    op = f"adaptive_{kind}_pool{rank}d"
    _settings(op, rank, x, 1, 1, 0, False)
    pool = _adaptive_avg_pool2d if kind == "avg" else _adaptive_max_pool2d
    size = as_setting(op, "output_size", output_size, 1, rank)
    return like_input(pool(as_images(x, rank), size=size), x, rank)


@streamlined
def adaptive_avg_pool2d(x: Tensor, output_size: Setting) -> Tensor:
    """The means over a grid of `output_size` cells laid on each image of `x (N, C, H, W)`."""
    return _adaptive("avg", 2, x, output_size)


@streamlined
def adaptive_avg_pool1d(x: Tensor, output_size: Setting) -> Tensor:
    """As `adaptive_avg_pool2d`, for `x (N, C, L)`."""
    return _adaptive("avg", 1, x, output_size)


@streamlined
def adaptive_max_pool2d(x: Tensor, output_size: Setting) -> Tensor:
    """As `adaptive_avg_pool2d`, for the largest element. The first such element gets the gradient."""
    return _adaptive("max", 2, x, output_size)


@streamlined
def adaptive_max_pool1d(x: Tensor, output_size: Setting) -> Tensor:
    """As `adaptive_max_pool2d`, for `x (N, C, L)`."""
    return _adaptive("max", 1, x, output_size)
