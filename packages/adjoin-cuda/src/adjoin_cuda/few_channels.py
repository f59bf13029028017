"""Half-precision convolutions of images with a few channels, on which cuDNN is several times too slow.

The images are copied with channels last, and padded so that each row of a window starts on a 16-byte
boundary. The convolution is then a generated product over the rows of the windows.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from adjoin.backend import (
    Access,
    DType,
    Expr,
    External,
    Kernel,
    Operand,
    Ref,
    Store,
    call,
    cast,
    const,
    dtypes,
)
from adjoin_cuda.codegen import Target
from adjoin_cuda.codegen.code import ceil_div, largest_divisor
from adjoin_cuda.operands import CHANNELS_LAST, aligned, dense
from adjoin_cuda.tasks import Recipe

_PIECE = 8
_WORKSPACE = 3
"""The number of the External's buffer, after two inputs and one output."""


class _Windows(NamedTuple):
    """The padded images, and where the windows lie in them."""

    shape: tuple[int, int, int, int]
    """(N, H, W, C)."""
    steps: tuple[int, int, int]
    """The strides of the windows along N, OH and OW."""
    row_step: int
    row: int
    """The elements in one row of a window, rounded up to whole pieces."""

    @property
    def nbytes(self) -> int:
        return aligned(2 * math.prod(self.shape))


def applies(op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]) -> bool:
    weight = inputs[1] if op == "conv2d" else outputs[0]
    filters, channels = weight.shape[:2]
    simple = op != "conv2d_input_grad" and attrs["groups"] == 1 and attrs["dilation"][1] == 1
    return simple and weight.dtype.itemsize == 2 and channels < _PIECE and filters % _PIECE == 0


def claim(
    target: Target, op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
) -> External:
    if op == "conv2d":
        return _forward(inputs[0], inputs[1], outputs[0], attrs)
    return _weight_gradient(target, inputs[1], outputs[0], inputs[0], attrs)


def _windows(x: Operand, weight: Operand, y: Operand, attrs: Mapping[str, Any]) -> _Windows:
    (down, across), (batch, _, rows, columns) = attrs["stride"], y.shape
    channels = 4 if x.shape[1] <= 4 and across % 2 == 0 else 8
    row = ceil_div(weight.shape[3] * channels, _PIECE) * _PIECE
    height = (rows - 1) * down + (weight.shape[2] - 1) * attrs["dilation"][0] + 1
    width = (columns - 1) * across + row // channels
    line = width * channels
    steps = height * line, down * line, across * channels
    return _Windows((batch, height, width, channels), steps, attrs["dilation"][0] * line, row)


def _load(dtype: DType, buffer: int, *strides: int) -> Expr:
    return Expr("load", dtype, attr=Access(buffer, strides))


def _padded_copy(x: Operand, shape: tuple[int, ...], margins: Sequence[int]) -> Kernel:
    """Copies `x (N, C, H, W)` into `shape (N, H, W, C)`, below and right of `margins`, among zeros."""
    number = functools.partial(const, dtype=dtypes.int64)
    shift, inside = [], []
    for axis, (source, margin) in enumerate(zip(CHANNELS_LAST[1:], (*margins, 0)), 1):
        at = call("sub", Expr("axis", dtypes.int64, attr=axis), number(margin))
        clamped = call("min", call("max", at, number(0)), number(x.shape[source] - 1))
        shift.append(call("mul", clamped, number(x.strides[source])))
        inside.append(call("eq", at, clamped))
    address = functools.reduce(functools.partial(call, "add"), shift)
    value = Expr("load", x.dtype, (address,), Access(0, (x.strides[0], 0, 0, 0)))
    value = call("where", functools.reduce(functools.partial(call, "and"), inside), value, const(0, x.dtype))
    return Kernel(shape, (), (x.dtype,) * 2, (Store(Access(1, dense(shape)), value),))


def _forward(x: Operand, weight: Operand, y: Operand, attrs: Mapping[str, Any]) -> External:
    windows, dtype = _windows(x, weight, y, attrs), x.dtype
    (batch, filters, rows, columns), (height, width), channels = y.shape, weight.shape[2:], windows.shape[3]
    filter_shape = filters, height, windows.row // channels, channels
    images, kernels = Ref(_WORKSPACE, 0), Ref(_WORKSPACE, windows.nbytes)

    # The sum stops at the window's edge, so that a NaN beyond it stays there.
    operands = (
        _load(dtype, 0, *windows.steps, 0, windows.row_step, 1),
        _load(dtype, 1, 0, 0, 0, height * windows.row, windows.row, 1),
    )
    shape = batch, rows, columns, filters
    store = Store(Access(2, (*dense(shape), 0, 0)), cast(Expr("dot", dtypes.float32, operands), dtype))
    copies = [
        (_padded_copy(weight, filter_shape, (0, 0)), (Ref(1, 0), kernels)),
        (_padded_copy(x, windows.shape, attrs["padding"]), (Ref(0, 0), images)),
    ]
    product = Kernel(shape, (height, width * channels), (dtype,) * 3, (store,))
    recipe = Recipe([copies, [(product, (images, kernels, Ref(2, 0)))]])
    workspace = windows.nbytes + 2 * math.prod(filter_shape)
    return External("conv2d", recipe, (None, None), (dense(y.shape, CHANNELS_LAST),), workspace)


def _weight_gradient(
    target: Target, x: Operand, weight: Operand, g: Operand, attrs: Mapping[str, Any]
) -> External:
    windows, dtype, wide = _windows(x, weight, g, attrs), x.dtype, dtypes.float32
    (batch, filters, rows, columns), (_, channels, height, width) = g.shape, weight.shape
    images, sums = Ref(_WORKSPACE, 0), Ref(_WORKSPACE, windows.nbytes)

    # The sum over all positions is cut into parts, along the images and their rows, to fill the card.
    wanted = ceil_div(4 * target.processors, ceil_div(filters * height * windows.row, 8192))
    groups = largest_divisor(batch, 2 * wanted)
    bands = largest_divisor(rows, min(wanted // groups, rows * columns // 512))
    reduced = batch // groups, rows // bands, columns

    def cut(steps: Sequence[int], *own: int) -> tuple[int, ...]:
        return steps[0] * reduced[0], steps[1] * reduced[1], *own, *steps

    g_steps = dense((batch, rows, columns, filters))[:3]
    operands = (
        _load(dtype, 0, *cut(g_steps, 1, 0, 0)),
        _load(dtype, 1, *cut(windows.steps, 0, windows.row_step, 1)),
    )
    shape = groups, bands, filters, height, windows.row
    strides = dense(shape)
    parts = Kernel(
        shape,
        reduced,
        (dtype, dtype, wide),
        (Store(Access(2, (*strides, 0, 0, 0)), Expr("dot", wide, operands)),),
    )

    result = filters, height, width, channels
    total = cast(call("sum", _load(wide, 0, *strides[2:4], windows.shape[3], 1, strides[1])), dtype)
    combine = Kernel(
        result, (groups * bands,), (wide, dtype), (Store(Access(1, (*dense(result), 0)), total),)
    )
    copy = _padded_copy(x, windows.shape, attrs["padding"]), (Ref(1, 0), images)
    recipe = Recipe([[copy], [(parts, (Ref(0, 0), images, sums))], [(combine, (sums, Ref(2, 0)))]])
    wanted_layouts = dense(g.shape, CHANNELS_LAST), None
    workspace = windows.nbytes + 4 * math.prod(shape)
    return External(
        "conv2d_weight_grad", recipe, wanted_layouts, (dense(weight.shape, CHANNELS_LAST),), workspace
    )
