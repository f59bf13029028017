"""Composites that ONNX has ops for."""

import math
from collections.abc import Sequence
from typing import Any

from adjoin.backend import DType, dtypes
from adjoin_onnx.rules.arrays import counting, reshaped
from adjoin_onnx.rules.reductions import deviations, reduced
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
def _max_pool2d(w: Writer, out: Array, x: Array, *, size: Dims, stride: Dims, padding: Pair) -> str | None:
    if w.exact:  # MaxPool may pass over NaN
        return None
    if size == x.shape[2:] and not any(padding):
        return w.narrow(reduced(w, "ReduceMax", w.wide(x), [2, 3]), x.dtype)
    return _product(w, "MaxPool", out, x, kernel_shape=size, strides=stride, pads=padding * 2)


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
def _interpolate(
    w: Writer, out: Array, x: Array, *, size: Dims, mode: str, align_corners: bool
) -> str | None:
    # Resize finds the nearest pixel in floating point, which is sure to be right only at whole factors.
    factors = [each(lambda new, old: new / old, *pair) for pair in zip(size, x.shape[2:])]
    is_whole = is_fixed(*factors) and all(factor.is_integer() for factor in factors)
    if x.dtype is dtypes.float64 or (mode == "nearest" and not is_whole):
        return None
    attrs = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    if mode != "nearest":
        attrs = {
            "mode": "linear",
            "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
        }
    target = [w.constant([1, 1, *factors], dtypes.float32)] if is_whole else ["", w.vector(out.shape)]
    return w.narrow(w.op("Resize", w.wide(x), "", *target, **attrs), x.dtype)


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
        joined = reshaped(w, x._replace(name=w.wide(x)), (batch, groups * channels, *rest))
        y = w.op("GroupNormalization", joined, *map(w.wide, affine), num_groups=groups, epsilon=float(eps))
        return w.narrow(w.op("Reshape", y, w.op("Shape", x)), x.dtype)
    apart = deviations(w, w.wide(x), axes)
    variance = reduced(w, "ReduceMean", w.op("Mul", apart, apart), axes)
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
    is_blank = w.op("Equal", reduced(w, "ReduceMax", x, [axis]), w.constant(-math.inf, dtype))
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
