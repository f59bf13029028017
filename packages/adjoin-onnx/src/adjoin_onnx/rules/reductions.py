"""Reductions, products, running sums and sorting."""

import math
import string
from collections.abc import Sequence
from typing import Any

from adjoin.backend import DType, const, dtypes, identity
from adjoin_onnx.rules.arrays import filled
from adjoin_onnx.rules.table import rule
from adjoin_onnx.sizes import Dim, each, product
from adjoin_onnx.writer import Array, Source, Writer, carrier

_REDUCTIONS = {"sum": "ReduceSum", "prod": "ReduceProd", "amax": "ReduceMax", "amin": "ReduceMin"}


def reduced(w: Writer, kind: str, x: Source, axes: Sequence[int], keepdims: bool = True) -> str:
    return w.op(kind, x, w.constant(axes), keepdims=int(keepdims), noop_with_empty_axes=1)


def count_of(x: Array, axes: Sequence[int]) -> Any:
    return product([x.shape[axis] for axis in axes])


def sum_type(w: Writer, dtype: DType, count: Dim) -> DType:
    """The type to add up `count` terms in. Runtimes add them one by one, so a long sum needs float64."""
    is_long = not isinstance(count, int) or count > (2**8 if w.exact else 2**12)
    return dtypes.float64 if dtype.is_float and is_long else carrier(dtype)


@rule("reduce")
def reduce(w: Writer, out: Array, x: Array, *, kind: str, axes: Sequence[int], split: bool = True) -> str:
    if 0 in x.shape:
        return filled(w, out.shape, identity(kind, x.dtype))
    if not axes:
        return x.name
    if kind in ("sum", "prod"):
        dtype = sum_type(w, x.dtype, count_of(x, axes))
        return w.cast(reduced(w, _REDUCTIONS[kind], w.cast(x, x.dtype, dtype), axes), dtype, x.dtype)
    wide = w.wide(x)
    if x.dtype is dtypes.uint64:  # with the top bit flipped, int64 has the same order
        top = w.constant(-(2**63))
        result = w.op("BitwiseXor", reduced(w, _REDUCTIONS[kind], w.op("BitwiseXor", wide, top), axes), top)
    else:
        result = reduced(w, _REDUCTIONS[kind], wide, axes)
    if x.dtype.is_float:  # runtimes may pass over NaN
        has_nan = reduced(w, "ReduceMax", w.op("IsNaN", wide), axes)
        result = w.op("Where", has_nan, w.constant(math.nan, carrier(x.dtype)), result)
    return w.narrow(result, x.dtype)


@rule("mean")
def _mean(w: Writer, out: Array, x: Array, *, axes: Sequence[int], keepdims: bool) -> str:
    dtype = sum_type(w, out.dtype, count_of(x, axes))
    return w.cast(reduced(w, "ReduceMean", w.cast(x, x.dtype, dtype), axes, keepdims), dtype, out.dtype)


def deviations(w: Writer, x: Source, axes: Sequence[int]) -> str:
    """`x` less its mean. A second pass removes the rounding error of a large mean."""
    rough = w.op("Sub", x, reduced(w, "ReduceMean", x, axes))
    return w.op("Sub", rough, reduced(w, "ReduceMean", rough, axes))


@rule("var")
def _var(
    w: Writer, out: Array, x: Array, *, axes: Sequence[int], keepdims: bool, correction: float, root: bool
) -> str:
    dtype = sum_type(w, out.dtype, count_of(x, axes))
    apart = deviations(w, w.cast(x, x.dtype, dtype), axes)
    freedom = w.constant(each(lambda count: max(count - correction, 0), count_of(x, axes)), dtype)
    variance = w.op("Div", reduced(w, "ReduceSum", w.op("Mul", apart, apart), axes, keepdims), freedom)
    return w.cast(w.op("Sqrt", variance) if root else variance, dtype, out.dtype)


@rule("argmax")
def _argmax(w: Writer, out: Array, x: Array, *, op: str, axes: Sequence[int], keepdims: bool) -> str | None:
    if len(axes) != 1:
        return None
    along = {"axis": axes[0], "keepdims": int(keepdims)}
    keys = w.wide(x)
    if x.dtype is dtypes.uint64:  # runtimes lack it, and flipping the top bit keeps the order
        keys = w.op("BitwiseXor", w.cast(x, x.dtype, dtypes.int64), w.constant(-(2**63)))
    best = w.op("ArgMax" if op == "argmax" else "ArgMin", keys, **along)
    if not x.dtype.is_float:
        return best
    is_nan = w.op("IsNaN", w.wide(x))
    first_nan = w.op("ArgMax", w.cast(is_nan, dtypes.bool, dtypes.int32), **along)
    return w.op("Where", reduced(w, "ReduceMax", is_nan, axes, keepdims), first_nan, best)


@rule("contract")
def _contract(w: Writer, out: Array, a: Array, b: Array, *, axes: Sequence[int]) -> str:
    if 0 in a.shape or 0 in b.shape:
        return filled(w, out.shape, const(0, out.dtype))

    left, right, result = (
        "".join(letter for letter, size in zip(string.ascii_lowercase, x.shape) if size != 1)
        for x in (a, b, out)
    )
    if not (left and right):
        return reduced(w, "ReduceSum", w.op("Mul", w.wide(a), w.wide(b)), axes)

    def ones(x: Array) -> str:
        return w.constant([axis for axis, size in enumerate(x.shape) if size == 1])

    operands = [w.op("Squeeze", w.wide(x), ones(x)) if 1 in x.shape else w.wide(x) for x in (a, b)]
    total = w.op("Einsum", *operands, equation=f"{left},{right}->{result}")
    return w.op("Unsqueeze", total, ones(out)) if 1 in out.shape else total


@rule("running_sums")
def _running_sums(w: Writer, out: Array, x: Array) -> str:
    inner = sum_type(w, x.dtype, x.shape[-1])
    return w.cast(w.op("CumSum", w.cast(x, x.dtype, inner), w.constant(-1)), inner, x.dtype)


@rule("sorted_places")
def _sorted_places(w: Writer, out: Array, x: Array, *, descending: bool, count: Dim) -> str | None:
    if x.dtype is dtypes.uint64:
        return None
    return w.ops("TopK", 2, w.wide(x), w.vector([count]), largest=int(descending))[1]
