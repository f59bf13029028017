"""Composites that ONNX has ops for."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from adjoin.backend import DType, dtypes
from adjoin_onnx.rules.arrays import counting, reshaped
from adjoin_onnx.rules.reductions import count_of, deviations, reduce, reduced, sum_type
from adjoin_onnx.rules.table import rule
from adjoin_onnx.sizes import Dim, Dims, each, is_fixed
from adjoin_onnx.writer import Array, Writer, carrier

Pair = tuple[int, int]


def product_type(w: Writer, dtype: DType) -> DType:
    """The type to multiply in. An exported model keeps float16, for the runtimes that are faster with it."""
    return dtype if dtype is dtypes.float16 and not w.exact else carrier(dtype)


def _product(w: Writer, kind: str, out: Array, *operands: Array, **attrs: Any) -> str:
    inner = product_type(w, out.dtype)
    return w.cast(w.op(kind, *[w.cast(x, x.dtype, inner) for x in operands], **attrs), inner, out.dtype)


@rule("matmul")
def _matmul(w: Writer, out: Array, a: Array, b: Array, *, tf32: bool) -> str:
    return _product(w, "MatMul", out, a, b)


@rule("linear")
def _linear(w: Writer, out: Array, *operands: Array, tf32: bool) -> str:
    return _product(w, "Gemm", out, *operands, transB=1)


@rule("linear_layer")
def _linear_layer(w: Writer, out: Array, *operands: Array, dtype: DType, tf32: bool) -> str:
    x, weight, *bias = rounded = [Array(w.cast(x, x.dtype, dtype), x.shape, dtype) for x in operands]
    if len(x.shape) == 2:
        return _linear(w, out, *rounded, tf32=tf32)
    inner = product_type(w, dtype)
    y = w.op("MatMul", w.cast(x, dtype, inner), w.transposed(w.cast(weight, dtype, inner), [1, 0]))
    y = w.cast(w.fold("Add", [y, *[w.cast(b, dtype, inner) for b in bias]]), inner, dtype)
    w.linear_layers[y] = rounded
    return y


@rule("conv2d")
def _conv2d(
    w: Writer,
    out: Array,
    x: Array,
    weight: Array,
    *,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    tf32: bool,
) -> str | None:
    if x.dtype is dtypes.float64:
        return None
    return _product(
        w, "Conv", out, x, weight, strides=stride, pads=padding * 2, dilations=dilation, group=groups
    )


@rule("conv2d_input_grad")
def _conv_transpose(
    w: Writer,
    out: Array,
    x: Array,
    weight: Array,
    *,
    size: Dims,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    tf32: bool,
) -> str | None:
    if x.dtype is dtypes.float64:
        return None
    axes = zip(size, x.shape[2:], weight.shape[2:], stride, padding, dilation)
    extra = [full - ((n - 1) * s - 2 * p + (k - 1) * d + 1) for full, n, k, s, p, d in axes]
    attrs = {"strides": stride, "pads": padding * 2, "dilations": dilation, "output_padding": extra}
    return _product(w, "ConvTranspose", out, x, weight, group=groups, **attrs)


@rule("conv2d_weight_grad")
def _conv2d_weight_grad(
    w: Writer,
    out: Array,
    g: Array,
    x: Array,
    *,
    size: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    tf32: bool,
) -> str | None:
    """A convolution in which the batch is the channels, and the gradient the filters."""
    if groups > 1 or x.dtype is dtypes.float64:
        return None
    swapped = [each._replace(name=w.transposed(each.name, [1, 0, 2, 3])) for each in (x, g)]
    y = _product(w, "Conv", out, *swapped, strides=dilation, pads=padding * 2, dilations=stride)
    return w.transposed(w.op("Slice", y, *map(w.vector, ([0, 0], size, [2, 3]))), [1, 0, 2, 3])


@rule("max_pool2d")
def _max_pool2d(w: Writer, out: Array, x: Array, *, size: Dims, stride: Dims, padding: Pair) -> str:
    if size == x.shape[2:] and not any(padding):
        return reduce(w, out, x, kind="amax", axes=[2, 3])
    pool = partial(w.op, "MaxPool", kernel_shape=size, strides=stride, pads=padding * 2)
    wide, dtype = w.wide(x), carrier(x.dtype)
    zero, lowest = w.constant(0, dtype), w.constant(-math.inf, dtype)
    # MaxPool may pass over NaN, and start from the lowest finite number. A pool of marks finds those windows.
    marks = w.op("IsNaN", wide), w.op("Equal", wide, lowest)
    found = pool(w.op("Sub", *[w.cast(mark, dtypes.bool, dtype) for mark in marks]))
    y = w.op("Where", w.op("Less", found, zero), lowest, pool(wide))
    return w.narrow(w.op("Where", w.op("Greater", found, zero), w.constant(math.nan, dtype), y), x.dtype)


@rule("adaptive_max_pool2d")
def _adaptive_max_pool2d(w: Writer, out: Array, x: Array, *, size: Pair) -> str | None:
    return reduce(w, out, x, kind="amax", axes=[2, 3]) if size == (1, 1) else None


@rule("avg_pool2d")
def _avg_pool2d(w: Writer, out: Array, x: Array, *, size: Pair, stride: Pair, padding: Pair) -> str | None:
    if x.dtype is dtypes.float64:
        return None
    return _product(
        w, "AveragePool", out, x, kernel_shape=size, strides=stride, pads=padding * 2, count_include_pad=1
    )


@rule("adaptive_avg_pool2d")
def _adaptive_avg_pool2d(w: Writer, out: Array, x: Array, *, size: Pair) -> str | None:
    if size != (1, 1) or x.dtype is dtypes.float64 or w.exact:
        return None
    return _product(w, "GlobalAveragePool", out, x)


@rule("interpolate")
def _interpolate(w: Writer, out: Array, x: Array, *, size: Dims, mode: str, align_corners: bool) -> str:
    # Resize finds positions in float32. They are exact at some factors, and close in small images.
    factors = [each(lambda new, old: new / old, *pair) for pair in zip(size, x.shape[2:])]
    is_whole = is_fixed(*factors) and all(factor.is_integer() for factor in factors)
    if mode == "nearest":
        attrs = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        is_right = is_whole
    else:
        frame = "align_corners" if align_corners else "half_pixel"
        attrs = {"mode": "linear", "coordinate_transformation_mode": frame}
        is_exact = is_whole and not align_corners and all(int(n).bit_count() == 1 for n in factors)
        is_right = is_exact or all(isinstance(n, int) and n <= 128 for n in x.shape[2:])
    y = w.wide(x)
    if is_right and x.dtype is not dtypes.float64:
        target = [w.constant([1, 1, *factors], dtypes.float32)] if is_whole else ["", w.vector(out.shape)]
        return w.narrow(w.op("Resize", y, "", *target, **attrs), x.dtype)
    for axis in 3, 2:
        old, new = x.shape[axis], out.shape[axis]
        if mode == "nearest":
            y = w.op(
                "Gather",
                y,
                w.op("Div", w.op("Mul", counting(w, new), w.constant(old)), w.constant(new)),
                axis=axis,
            )
        else:
            y = _blended(w, Array(y, (), x.dtype.wide), axis, old, new, align_corners)
    return w.narrow(y, x.dtype)


def _blended(w: Writer, x: Array, axis: int, old: Dim, new: Dim, align_corners: bool) -> str:
    """Linear interpolation along an axis of images, at positions that are fractions of integers."""
    one = w.constant(1)
    last = w.op("Sub", w.constant(old), one)
    if align_corners:
        above, below = (
            w.op("Mul", counting(w, new), last),
            w.op("Max", w.op("Sub", w.constant(new), one), one),
        )
    else:
        odd = w.op("Add", counting(w, new), w.op("Add", counting(w, new), one))
        above = w.op("Max", w.op("Sub", w.op("Mul", odd, w.constant(old)), w.constant(new)), w.constant(0))
        below = w.op("Add", w.constant(new), w.constant(new))
    first = w.op("Div", above, below)
    second = w.op("Min", w.op("Add", first, one), last)
    share = w.op("Div", *[w.cast(n, dtypes.int64, x.dtype) for n in (w.op("Mod", above, below), below)])
    share = w.op("Reshape", share, w.constant([-1] + [1] * (3 - axis)))
    parts = (first, w.op("Sub", w.constant(1, x.dtype), share)), (second, share)
    return w.op("Add", *[w.op("Mul", w.op("Gather", x, at, axis=axis), weight) for at, weight in parts])


@rule("normalize")
def _normalize(
    w: Writer, out: Array, x: Array, *affine: Array, axes: Sequence[int], features: Sequence[int], eps: float
) -> str:
    dtype = x.dtype.wide
    if axes == features and dtype is dtypes.float32:
        y = w.op("LayerNormalization", *map(w.wide, (x, *affine)), axis=axes[0], epsilon=float(eps))
        return w.narrow(y, x.dtype)
    if features == (1, 2) and dtype is dtypes.float32:  # channels that were split into groups
        batch, groups, channels, *rest = x.shape
        # Runtimes take the variance from the mean square, which a large mean would drown.
        joined = reshaped(
            w, x._replace(name=deviations(w, w.wide(x), axes)), (batch, groups * channels, *rest)
        )
        y = w.op("GroupNormalization", joined, *map(w.wide, affine), num_groups=groups, epsilon=float(eps))
        return w.narrow(w.op("Reshape", y, w.op("Shape", x)), x.dtype)
    apart = deviations(w, w.wide(x), axes)
    inner = sum_type(w, dtype, count_of(x, axes))
    variance = w.cast(
        reduced(w, "ReduceMean", w.cast(w.op("Mul", apart, apart), dtype, inner), axes), inner, dtype
    )
    y = w.op("Div", apart, w.op("Sqrt", w.op("Add", variance, w.constant(eps, dtype))))
    shape: list[Dim] = [n if axis in features else 1 for axis, n in enumerate(x.shape)]
    weight, bias = (reshaped(w, each._replace(name=w.wide(each)), shape) for each in affine)
    return w.narrow(w.op("Add", w.op("Mul", y, weight), bias), x.dtype)


@rule("batch_norm")
def _batch_norm(w: Writer, out: Array, x: Array, mean: Array, var: Array, *affine: Array, eps: float) -> str:
    return w.narrow(
        w.op("BatchNormalization", *map(w.wide, (x, *affine, mean, var)), epsilon=float(eps)), x.dtype
    )


def _over_line(w: Writer, kind: str, x: str, dtype: DType, axis: int) -> str:
    """A softmax or its logarithm. ONNX's give NaN for a line that is all `-inf`, where adjoin's do not."""
    is_blank = reduced(w, "ReduceMin", w.op("Equal", x, w.constant(-math.inf, dtype)), [axis])
    blank = w.constant(0 if kind == "Softmax" else -math.inf, dtype)
    return w.op("Where", is_blank, blank, w.op(kind, x, axis=axis))


@rule("softmax")
def _softmax(w: Writer, out: Array, x: Array, *, axis: int, dtype: DType) -> str:
    return w.narrow(_over_line(w, "Softmax", w.wide(x), dtype.wide, axis), dtype)


@rule("log_softmax")
def _log_softmax(w: Writer, out: Array, x: Array, *, axis: int, dtype: DType) -> str:
    return w.narrow(_over_line(w, "LogSoftmax", w.wide(x), dtype.wide, axis), dtype)


@rule("attention")
def _attention(
    w: Writer, out: Array, q: Array, k: Array, v: Array, *masks: Array, causal: bool, scale: Any, tf32: bool
) -> str:
    dtype = out.dtype.wide
    hidden = w.constant(-math.inf, dtype)
    scores = w.op("MatMul", w.wide(q), w.transposed(w.wide(k), [0, 1, 3, 2]))
    scores = w.op("Mul", scores, w.constant(scale, dtype))
    for mask in masks:
        is_bool = mask.dtype is dtypes.bool
        scores = w.op("Where", mask, scores, hidden) if is_bool else w.op("Add", scores, w.wide(mask))
    if causal:
        queries = w.op("Unsqueeze", counting(w, q.shape[2]), w.constant([1]))
        scores = w.op("Where", w.op("LessOrEqual", counting(w, k.shape[2]), queries), scores, hidden)
    weights = (
        _over_line(w, "Softmax", scores, dtype, 3) if masks or w.exact else w.op("Softmax", scores, axis=3)
    )
    return _product(w, "MatMul", out, Array(weights, (), dtype), v)
