"""Sliding windows, which convolution and pooling are made of."""

import functools
from collections.abc import Sequence

from adjoin.backend import Expr, call, cast, const
from adjoin.compiler.builder import Builder, masked
from adjoin.compiler.stages import Position, Read
from adjoin.core.op import Primitive
from adjoin.core.tensor import Tensor
from adjoin.core.value import Value
from adjoin.ops.shapes import as_pair, integers, replaced

Pair = tuple[int, int]
Setting = int | Sequence[int]

_AXES = {1: "length", 2: "height, width"}


@Primitive
def _windows(build: Builder, x: Value, *, axis: int, size: int, stride: int, dilation: int) -> Value:
    """A view in which `axis` becomes two: the window, and the place within it."""
    count, step = (x.spec.shape[axis] - (size - 1) * dilation - 1) // stride + 1, x.spec.strides[axis]
    strides = replaced(x.spec.strides, axis, stride * step, dilation * step)
    return x.view(replaced(x.spec.shape, axis, count, size), strides)


@Primitive
def _fold(build: Builder, x: Value, *, axis: int, length: int, stride: int, dilation: int) -> Value:
    """The reverse of `_windows`: each place gets the sum of the windows' elements that lie on it."""
    count, size = x.spec.shape[axis : axis + 2]
    overlap = (size - 1) * dilation // stride + 1
    dtype = x.spec.dtype

    def body(read: Read, at: Position) -> Expr:
        last, phase = divmod(at[axis], stride)
        terms = []
        for back in range(overlap):
            window, is_window = (last + -back).clamped(count)
            place, is_place = (phase + back * stride).undone(dilation, size)
            element = cast(read(x, [*at[:axis], window, place, *at[axis + 1 :]]), dtype.wide)
            terms.append(masked(element, is_window + is_place, const(0, dtype.wide)))
        return cast(functools.reduce(functools.partial(call, "add"), terms), dtype)

    target = build.empty((*x.spec.shape[:axis], length, *x.spec.shape[axis + 2 :]), dtype)
    return build.fill(target, body, [x], 2 * overlap, [overlap * target.spec.size])


@_windows.gradient
def _(g: Tensor, out: Tensor, x: Tensor, axis: int, size: int, stride: int, dilation: int) -> Tensor:
    return _fold(g, axis=axis, length=x.shape[axis], stride=stride, dilation=dilation)


@_fold.gradient
def _(g: Tensor, out: Tensor, x: Tensor, axis: int, length: int, stride: int, dilation: int) -> Tensor:
    return _windows(g, axis=axis, size=x.shape[axis + 1], stride=stride, dilation=dilation)


def patches(x: Tensor, size: Sequence[int], stride: Pair, dilation: Pair = (1, 1)) -> Tensor:
    """Images `(N, H, W, C)` as windows `(N, OH, kh, OW, kw, C)`."""
    rows = _windows(x, axis=1, size=size[0], stride=stride[0], dilation=dilation[0])
    return _windows(rows, axis=3, size=size[1], stride=stride[1], dilation=dilation[1])


def unpatch(x: Tensor, image: Sequence[int], stride: Pair, dilation: Pair = (1, 1)) -> Tensor:
    """The gradient of `patches`, for images of the height and width `image`."""
    rows = _fold(x, axis=3, length=image[1], stride=stride[1], dilation=dilation[1])
    return _fold(rows, axis=1, length=image[0], stride=stride[0], dilation=dilation[0])


def as_setting(op: str, name: str, value: Setting, least: int, rank: int) -> Pair:
    """A setting for `rank` spatial axes. A signal is an image of one row, whose height gets `least`."""
    if rank == 2:
        return as_pair(op, name, value, least)
    given = integers(op, value)
    if len(given) != 1 or given[0] < least:
        raise ValueError(f"{op}: {name} must be one integer of at least {least}, not {value}")
    return least, given[0]


def check_rank(op: str, x: Tensor, rank: int) -> None:
    """Refuses anything but signals or images with channels, and with or without a batch axis."""
    if x.ndim - rank not in (1, 2):
        raise ValueError(f"{op}: the input must be (batch, channels, {_AXES[rank]}), not {x.shape}")


def check_window(op: str, x: Tensor, size: Sequence[int], padding: Pair, dilation: Pair = (1, 1)) -> None:
    """Refuses a window that does not fit into the last axes of `x`, of which it has one or two."""
    first = -len(size)
    axes = zip(x.shape[first:], size, padding[first:], dilation[first:])
    if any(n + 2 * p <= (k - 1) * d or not k for n, k, p, d in axes):
        raise ValueError(
            f"{op}: a window of {tuple(size)} with dilation {dilation[first:]} "
            f"does not fit input {x.shape} with padding {padding[first:]}"
        )


def as_images(x: Tensor, rank: int) -> Tensor:
    """What `check_rank` accepts, or a convolution's weight, with four axes."""
    x = x if x.ndim == rank + 2 else x[None]
    return x if rank == 2 else x[:, :, None]


def like_input(y: Tensor, x: Tensor, rank: int) -> Tensor:
    """A result without the axes that `as_images` added to `x`."""
    y = y if rank == 2 else y[:, :, 0]
    return y if y.ndim == x.ndim else y[0]


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def margins(padding: Pair) -> list[Pair]:
    """The widths that pad channels-last images."""
    return [(0, 0), (padding[0],) * 2, (padding[1],) * 2, (0, 0)]
