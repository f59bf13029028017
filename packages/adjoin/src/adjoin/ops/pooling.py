"""Pooling over images."""

from collections.abc import Sequence

from adjoin.core import dtypes
from adjoin.core.op import Composite
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.creation import iota
from adjoin.ops.elementwise import maximum, to_dtype, where, widened
from adjoin.ops.joining import pad, stack
from adjoin.ops.reductions import first_place, reduce
from adjoin.ops.shapes import as_pair
from adjoin.ops.views import contiguous
from adjoin.ops.windows import Pair, channels_first, channels_last, check_images, margins, patches, unpatch

Setting = int | Sequence[int]
_WINDOW = 2, 4
"""The axes of `patches` that run within a window."""


def _settings(op: str, x: Tensor, size: Setting, stride: Setting | None, padding: Setting) -> dict[str, Pair]:
    require_tensors(op, x)
    if not x.dtype.is_float:
        raise TypeError(f"{op}: the input must be floating-point, not {x._value.spec}")
    sizes, paddings = as_pair(op, "kernel_size", size, 1), as_pair(op, "padding", padding, 0)
    if any(2 * p > k for p, k in zip(paddings, sizes)):
        raise ValueError(f"{op}: padding {paddings} may be at most half of the window {sizes}")
    check_images(op, x if x.ndim != 3 else x[None], sizes, paddings)
    return {
        "size": sizes,
        "stride": as_pair(op, "stride", size if stride is None else stride, 1),
        "padding": paddings,
    }


def _pool(op: Composite, x: Tensor, **attrs: object) -> Tensor:
    return op(x, **attrs) if x.ndim == 4 else op(x[None], **attrs)[0]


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
    y = contiguous(to_dtype(best, x.dtype).squeeze(_WINDOW))
    return channels_first(y), contiguous(
        to_dtype(chosen, dtypes.uint8) if size[0] * size[1] < 256 else chosen
    )


@_max_pool2d.gradient
def _(g: Tensor, out: list[Tensor], x: Tensor, size: Pair, stride: Pair, padding: Pair) -> Tensor:
    chosen, (top, left), (height, width) = out[1], padding, x.shape[2:]
    windows = where(chosen == _places(size, chosen), channels_last(g)[:, :, None, :, None], 0)
    padded = unpatch(windows, (height + 2 * top, width + 2 * left), stride)
    return channels_first(contiguous(padded[:, top : top + height, left : left + width]))


def max_pool2d(
    x: Tensor, kernel_size: Setting, stride: Setting | None = None, padding: Setting = 0
) -> Tensor:
    """The largest element of each window of `x (N, C, H, W)`. The first such element gets the gradient."""
    return _pool(_max_pool2d, x, **_settings("max_pool2d", x, kernel_size, stride, padding))


@Composite
def _avg_pool2d(x: Tensor, *, size: Pair, stride: Pair, padding: Pair) -> Tensor:
    return channels_first(patches(pad(channels_last(x), margins(padding)), size, stride).mean(_WINDOW))


def avg_pool2d(
    x: Tensor, kernel_size: Setting, stride: Setting | None = None, padding: Setting = 0
) -> Tensor:
    """The mean of each window of `x (N, C, H, W)`. Padding counts as zeros."""
    return _pool(_avg_pool2d, x, **_settings("avg_pool2d", x, kernel_size, stride, padding))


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


def adaptive_avg_pool2d(x: Tensor, output_size: Setting) -> Tensor:
    """The means over a grid of `output_size` cells laid on each image of `x (N, C, H, W)`."""
    _settings("adaptive_avg_pool2d", x, 1, 1, 0)
    return _pool(_adaptive_avg_pool2d, x, size=as_pair("adaptive_avg_pool2d", "output_size", output_size, 1))
