"""Matrix products."""

import math
from collections.abc import Sequence

from adjoin.compiler.builder import Builder
from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.modes import modes
from adjoin.core.op import Primitive, Product, Shortcut
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Value
from adjoin.ops.elementwise import common_type, to_dtype, widened
from adjoin.ops.formula import stretched
from adjoin.ops.reductions import total
from adjoin.ops.shapes import broadcast
from adjoin.ops.views import broadcast_to


@Primitive
def contract(build: Builder, a: Value, b: Value, *, axes: tuple[int, ...]) -> Value:
    """The sum of `a * b` over `axes`, which stay with size 1: every product and convolution comes to this.

    The operands are floats of one dtype and rank. The result is contiguous, and never half precision.
    """
    shape = broadcast("contract", a.spec.shape, b.spec.shape)
    return build.reduce("dot", [stretched(a, shape), stretched(b, shape)], axes)


@contract.gradient
def _(g: Tensor, out: Tensor, a: Tensor, b: Tensor, axes: tuple[int, ...]) -> list[Tensor]:
    def gradient(x: Tensor, other: Tensor) -> Tensor:
        repeated = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        return broadcast_to(to_dtype(contract(g, widened(other), axes=repeated), x.dtype), x.shape)

    return [gradient(a, b), gradient(b, a)]


def product_type(dtype: DType) -> DType:
    """The dtype in which to multiply operands of `dtype`."""
    return modes.autocast if modes.autocast and dtype.wide is dtypes.float32 else dtype


def product_operands(op: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The operands of a product in one dtype: autocast's if it is on, else the one that they promote to."""
    if modes.autocast is None and len({x._value.spec.dtype for x in tensors}) == 1:
        return list(tensors)
    dtype = product_type(common_type(op, tensors))
    return [to_dtype(x, dtype) for x in tensors]


def layer_operands(op: str, x: Tensor, *weights: Tensor | None) -> list[Tensor]:
    """An input and those of its weights that are there, checked for `product_operands`.

    A dtype that differs is refused: float64 data from NumPy must not quietly make a whole model slow.
    """
    tensors = [x, *[weight for weight in weights if weight is not None]]
    require_tensors(op, *tensors)
    found = {tensor.dtype.wide if modes.autocast else tensor.dtype for tensor in tensors}
    if len(found) > 1 or not x.dtype.is_float:
        operands = ", ".join(repr(tensor._value.spec) for tensor in tensors)
        raise TypeError(
            f"{op}: the operands {operands} must share a floating-point dtype; convert with astype"
        )
    return tensors


def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """For definitions: the product of two stacks of matrices, before it is rounded to half precision."""
    return contract(a[..., None, :], b.mT[..., None, :, :], axes=(a.ndim,))[..., 0]


@Product
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_float:
        return to_dtype(wide_matmul(a, b), a.dtype)
    return total(a[..., None] * b[..., None, :, :], (a.ndim - 1,))[..., 0, :]


_matmul.gradient(lambda g, out, a, b: (_matmul(g, b.mT), _matmul(a.mT, g)))


@Shortcut
def _any_matmul(a: Tensor, b: Tensor) -> Tensor:
    inner = a.shape[-1]
    if b.ndim <= 2:  # one large product, not many small ones
        flat = _matmul(a.reshape(math.prod(a.shape[:-1]), inner), b if b.ndim == 2 else b[:, None])
        return flat.reshape(a.shape[:-1] + b.shape[1:])
    batch = broadcast("matmul", a.shape[:-2], b.shape[:-2])
    left = broadcast_to(a, batch + (a.shape[-2:] if a.ndim > 1 else (1, inner)))
    result = _matmul(left, broadcast_to(b, batch + b.shape[-2:]))
    return result if a.ndim > 1 else result[..., 0, :]


@streamlined
def matmul(a: Tensor, b: Tensor, /) -> Tensor:
    """The matrix product. A vector counts as one row or column, and leading axes broadcast."""
    require_tensors("matmul", a, b)
    left, right = a.shape, b.shape
    if not left or not right:
        raise ValueError(f"matmul: {left} @ {right}: each operand needs an axis; multiply by a scalar with *")
    if a.dtype is dtypes.bool and b.dtype is dtypes.bool:
        raise TypeError(f"matmul: {left} @ {right}: both operands are bool; convert with astype")
    inner, rows = left[-1], right[-2:][0]
    if inner != rows:
        raise ValueError(
            f"matmul: {left} @ {right}: inner sizes {inner} and {rows} differ; "
            f"the second operand needs {inner} rows"
        )
    is_plain = len(left) == len(right) > 1 and left[:-2] == right[:-2]
    if not is_plain and len(right) > 2:
        broadcast(f"matmul: {left} @ {right}", left[:-2], right[:-2])
    return (_matmul if is_plain else _any_matmul).apply(product_operands("matmul", [a, b]), {})[0]


@Product
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What backends claim: a product with its bias."""
    product = _matmul(x, weight.mT)
    return product if bias is None else product + bias


@Product
def _linear_layer(x: Tensor, *weights: Tensor, dtype: DType) -> tuple[Tensor, Tensor, Tensor]:
    """`_linear` with the casts and reshapes around it, so that a layer is one op. Saves the cast operands."""
    weight, *bias = [to_dtype(tensor, dtype) for tensor in weights]
    rows = to_dtype(x, dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return _linear(rows, weight, *bias).reshape(*x.shape[:-1], len(weight)), rows, weight


@_linear_layer.gradient
def _(g: Tensor, out: list[Tensor], *inputs: Tensor, dtype: DType) -> list[Tensor]:
    _, rows, weight = out
    g = g.reshape(len(rows), len(weight))
    gradients = _matmul(g, weight), _matmul(g.mT, rows), total(widened(g), (0,))
    return [to_dtype(gradient, x.dtype).reshape(x.shape) for x, gradient in zip(inputs, gradients)]


@streamlined
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x (..., in)`, `weight (out, in)` and `bias (out,)`."""
    operands = layer_operands("linear", x, weight, bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"linear: input {x.shape} does not fit weight {weight.shape}: "
            f"the input's last axis must have the weight's last size, and the weight two axes"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"linear: bias {bias.shape} must have one entry for each row of weight {weight.shape}"
        )
    return _linear_layer(*operands, dtype=product_type(x.dtype))
