"""Reductions: sums, extremes and statistics. Half precision accumulates in float32."""

import builtins
import math

from adjoin.compiler.builder import Builder
from adjoin.compiler.cuts import choose_cut
from adjoin.core import dtypes, tape
from adjoin.core.dtypes import DType
from adjoin.core.op import Composite, Primitive
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Axes, Tensor, require_tensors
from adjoin.core.value import Shape, Value
from adjoin.ops.creation import as_number, iota
from adjoin.ops.elementwise import exp, isfinite, isnan, log, sign, sqrt, square, to_dtype, where
from adjoin.ops.joining import pad
from adjoin.ops.shapes import as_axes, replaced
from adjoin.ops.views import broadcast_to, narrow

AxisTuple = tuple[int, ...]


@Primitive
def reduce(build: Builder, x: Value, *, kind: str, axes: AxisTuple, split: bool = True) -> Value:
    """One of the IR's reductions. The axes stay, with size 1."""
    terms = build.widened_for(x, math.prod(x.spec.shape[axis] for axis in axes)) if kind == "prod" else x
    return build.converted(build.reduce(kind, [terms], axes, split), x.spec.dtype)


@reduce.gradient
def _(g: Tensor, out: Tensor, x: Tensor, kind: str, axes: AxisTuple, split: bool = True) -> Tensor | None:
    if kind == "sum":
        return broadcast_to(g, x.shape)
    if kind == "prod":
        return tape.pull_back(lambda x: [_pairwise_product(x, axes)], [x], [g])[0]
    attains = (x == out) | isnan(x)
    return where(attains, g / total(to_dtype(attains, x.dtype), axes), 0)


def _pairwise_product(x: Tensor, axes: AxisTuple) -> Tensor:
    """The product by repeated halving. Its derivative never divides, so zeros and underflow do no harm."""
    for axis in axes:
        while x.shape[axis] != 1:
            half = builtins.max(1, -(-x.shape[axis] // 2))
            widths = [(0, 2 * half - size if a == axis else 0) for a, size in enumerate(x.shape)]
            x = pad(x, widths, constant_values=1)
            x = narrow(x, axis, 0, half) * narrow(x, axis, half, half)
    return x


def total(x: Tensor, axes: AxisTuple) -> Tensor:
    """For definitions: the sum in the type of `x`, keeping the axes."""
    return reduce(x, kind="sum", axes=axes)


def count(x: Tensor, axes: AxisTuple) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _dropped(x: Tensor, axes: AxisTuple, keepdims: bool) -> Tensor:
    return x if keepdims else x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def _axes(op: str, x: Tensor, axis: Axes) -> AxisTuple:
    require_tensors(op, x)
    return as_axes(op, axis, x.ndim)


def _float_type(x: Tensor) -> DType:
    return x.dtype if x.dtype.is_float else dtypes.float32


def sum_type(op: str, x: Tensor, dtype: DType | None) -> DType:
    """The type asked for, or else the one that sums of `x` have."""
    if dtype is None:
        return x.dtype if x.dtype.is_float else dtypes.uint64 if x.dtype.kind == "uint" else dtypes.int64
    if dtypes.checked(op, dtype) is dtypes.bool:
        raise TypeError(f"{op}: dtype must be a number type; use any or all for bool")
    return dtype


@Composite
def _sum(x: Tensor, *, kind: str, axes: AxisTuple, keepdims: bool, dtype: DType | None) -> Tensor:
    dtype = sum_type(kind, x, dtype)
    return _dropped(to_dtype(reduce(to_dtype(x, dtype.wide), kind=kind, axes=axes), dtype), axes, keepdims)


def sum(x: Tensor, /, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, or of all elements. Integers and booleans are summed in 64 bits."""
    return _sum(x, kind="sum", axes=_axes("sum", x, axis), keepdims=keepdims, dtype=dtype)


def prod(x: Tensor, /, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, or of all elements."""
    return _sum(x, kind="prod", axes=_axes("prod", x, axis), keepdims=keepdims, dtype=dtype)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undoes broadcasting from `shape`, by summing."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return (sum(x, axes, keepdims=True) if axes else x).reshape(shape)


@Composite
def _mean(x: Tensor, *, axes: AxisTuple, keepdims: bool) -> Tensor:
    dtype = _float_type(x)
    return _dropped(to_dtype(total(to_dtype(x, dtype.wide), axes) / count(x, axes), dtype), axes, keepdims)


def mean(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or of all elements. For integers and booleans it is float32."""
    return _mean(x, axes=_axes("mean", x, axis), keepdims=keepdims)


def moments(x: Tensor, axes: AxisTuple) -> tuple[Tensor, Tensor]:
    """For definitions: the mean and the sum of squared deviations from it, keeping the axes.

    Deviations are taken from the mean, so a large mean costs no accuracy. Where the backend wants the
    reduction in parts, each part gets both statistics while it is at hand, and the parts are then combined.
    """
    spec = x._current()._value.spec
    inner = [axis for axis in spec.order if axis in axes]
    cut = choose_cut(spec, inner) if x.size else None
    if cut is None or x.shape[cut.axis] % cut.parts:
        center = total(x, axes) / count(x, axes)
        return center, total(square(x - center), axes)
    axis, parts, _ = cut
    pieces = x.reshape(replaced(x.shape, axis, parts, x.shape[axis] // parts))
    across = tuple(a + (a > axis) for a in inner if a == axis or a not in cut.within)
    within = tuple(a + (a >= axis) for a in cut.within)
    size = count(pieces, within)
    centers = reduce(pieces, kind="sum", axes=within, split=False) / size
    spreads = reduce(square(pieces - centers), kind="sum", axes=within, split=False)
    center = reduce(centers, kind="sum", axes=across, split=False) / count(pieces, across)
    spread = reduce(spreads + size * square(centers - center), kind="sum", axes=across, split=False)
    shape = [1 if a in axes else n for a, n in enumerate(x.shape)]
    return center.reshape(shape), spread.reshape(shape)


@Composite
def _var(x: Tensor, *, axes: AxisTuple, keepdims: bool, correction: float, root: bool) -> Tensor:
    dtype = _float_type(x)
    variance = moments(to_dtype(x, dtype.wide), axes)[1] / builtins.max(count(x, axes) - correction, 0)
    return _dropped(to_dtype(_power(variance, 0.5) if root else variance, dtype), axes, keepdims)


def var(x: Tensor, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The variance: the sum of squared deviations, over the count less `correction`."""
    return _var(x, axes=_axes("var", x, axis), keepdims=keepdims, correction=correction, root=False)


def std(x: Tensor, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation: the square root of `var`."""
    return _var(x, axes=_axes("std", x, axis), keepdims=keepdims, correction=correction, root=True)


def _extreme(op: str, x: Tensor, axes: AxisTuple, split: bool = True) -> Tensor:
    if not count(x, axes):
        raise ValueError(f"{op}: shape {x.shape} has no elements along axes {axes} to choose from")
    x = to_dtype(x, dtypes.int32 if x.dtype is dtypes.bool else x.dtype.wide)
    return reduce(x, kind="amax" if op.endswith("max") else "amin", axes=axes, split=split)


@Composite
def _max(x: Tensor, *, op: str, axes: AxisTuple, keepdims: bool) -> Tensor:
    return _dropped(to_dtype(_extreme(op, x, axes), x.dtype), axes, keepdims)


def max(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return _max(x, op="max", axes=_axes("max", x, axis), keepdims=keepdims)


def min(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return _max(x, op="min", axes=_axes("min", x, axis), keepdims=keepdims)


def first_place(x: Tensor, best: Tensor, axes: AxisTuple, dtype: DType, split: bool = True) -> Tensor:
    """For definitions: where `x` is first `best` or NaN, counting through `axes` in order."""
    places = iota(size=count(x, axes), device=x.device).reshape(
        [n if a in axes else 1 for a, n in enumerate(x.shape)]
    )
    found = where((x == best) | isnan(x), to_dtype(places, dtype), places.size)
    return reduce(found, kind="amin", axes=axes, split=split)


@Composite
def _argmax(x: Tensor, *, op: str, axes: AxisTuple, keepdims: bool) -> Tensor:
    narrow = dtypes.int32 if count(x, axes) < 2**31 else dtypes.int64
    cut = choose_cut(x._current()._value.spec, axes) if x.size and len(axes) == 1 else None
    if cut is None or x.shape[cut.axis] % cut.parts:
        first = first_place(x, _extreme(op, x, axes), axes, narrow)
        return _dropped(to_dtype(first, dtypes.int64), axes, keepdims)
    # As in `moments`, each part is searched while it is at hand.
    within, size = (cut.axis + 1,), x.shape[cut.axis] // cut.parts
    pieces = x.reshape(replaced(x.shape, cut.axis, cut.parts, size))
    bests = _extreme(op, pieces, within, split=False)
    starts = size * iota(size=cut.parts, device=x.device).reshape(-1, *[1] * (x.ndim - cut.axis))
    places = starts + first_place(pieces, bests, within, narrow, split=False)
    found = where((bests == _extreme(op, bests, axes)) | isnan(bests), places, count(x, axes))
    return _dropped(_dropped(reduce(found, kind="amin", axes=axes), within, False), axes, keepdims)


def _one_or_all(op: str, x: Tensor, axis: int | None) -> AxisTuple:
    return _axes(op, x, None) if axis is None else _axes(op, x, [axis])


@streamlined
def argmax(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element or NaN, along `axis` or in the flattened tensor."""
    return _argmax(x, op="argmax", axes=_one_or_all("argmax", x, axis), keepdims=keepdims)


@streamlined
def argmin(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element or NaN, along `axis` or in the flattened tensor."""
    return _argmax(x, op="argmin", axes=_one_or_all("argmin", x, axis), keepdims=keepdims)


@Composite
def _any(x: Tensor, *, kind: str, axes: AxisTuple, keepdims: bool) -> Tensor:
    truth = to_dtype(to_dtype(x, dtypes.bool), dtypes.int32)
    return _dropped(reduce(truth, kind=kind, axes=axes) > 0, axes, keepdims)


def any(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return _any(x, kind="amax", axes=_axes("any", x, axis), keepdims=keepdims)


def all(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return _any(x, kind="amin", axes=_axes("all", x, axis), keepdims=keepdims)


def shifted_exp(x: Tensor, axes: AxisTuple) -> tuple[Tensor, Tensor, Tensor]:
    """For definitions: a `shift` that keeps `exp(x - shift)` from overflowing, that power, and its sum."""
    peak = reduce(x.detach(), kind="amax", axes=axes)
    shift = where(isfinite(peak), peak, 0)
    powers = exp(x - shift)
    return shift, powers, total(powers, axes)


@Composite
def _logsumexp(x: Tensor, *, axes: AxisTuple, keepdims: bool) -> Tensor:
    shift, _, mass = shifted_exp(to_dtype(x, _float_type(x).wide), axes)
    # A line that is all `-inf` gets a gradient of zero, as from softmax.
    result = where(mass == 0, -math.inf, shift + log(where(mass == 0, 1, mass)))
    return _dropped(to_dtype(result, _float_type(x)), axes, keepdims)


def logsumexp(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    return _logsumexp(x, axes=_axes("logsumexp", x, axis), keepdims=keepdims)


@Composite
def _vector_norm(x: Tensor, *, axes: AxisTuple, keepdims: bool, ord: float) -> Tensor:
    sizes = abs(to_dtype(x, _float_type(x).wide))
    if ord == 0:
        norm = total(sign(sizes), axes)
    elif ord == 1 or (ord == math.inf and not x.size):
        norm = total(sizes, axes)
    elif math.isinf(ord):
        norm = reduce(sizes, kind="amax" if ord > 0 else "amin", axes=axes)
    elif ord == 2:  # from `x` itself, whose square has a second derivative at 0
        norm = _power(total(square(to_dtype(x, sizes.dtype)), axes), 0.5)
    else:
        norm = _power(total(_power(sizes, ord), axes), 1 / ord)
    return _dropped(to_dtype(norm, _float_type(x)), axes, keepdims)


def _power(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent`, with a gradient of zero and not NaN where `x` is 0."""
    safe = where(x == 0, 1, x)
    return where(x == 0, 0 if exponent > 0 else math.inf, sqrt(safe) if exponent == 0.5 else safe**exponent)


def vector_norm(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`. A vector of zeros gets a gradient of zeros.

    `ord` may be an infinity, for the largest or smallest magnitude, or 0, to count what is not zero.
    """
    axes = _axes("vector_norm", x, axis)
    return _vector_norm(x, axes=axes, keepdims=keepdims, ord=as_number("vector_norm", ord))
