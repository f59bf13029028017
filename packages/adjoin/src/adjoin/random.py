"""Random tensors, drawn on the device from its own generator.

A seed gives the same numbers on every backend: integers and uniforms exactly, others to rounding.
"""

import math
from typing import Any

import numpy as np

from adjoin.core import dtypes
from adjoin.core.device import device as find_device
from adjoin.core.dtypes import DType
from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape
from adjoin.ops import elementwise as E
from adjoin.ops.bounds import check_indices
from adjoin.ops.creation import Sizes, Where, full
from adjoin.ops.kernel import builtin
from adjoin.ops.ordering import argsort
from adjoin.ops.philox import advanced, counters, draw, philox
from adjoin.ops.shapes import as_axis, as_shape, broadcast, integers
from adjoin.ops.views import broadcast_to

__all__ = ["bernoulli", "categorical", "normal", "permutation", "randint", "uniform"]

_MANTISSA = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


def _joined(high: Any, low: Any) -> Any:
    return high.astype(dtypes.uint64) << 32 | low.astype(dtypes.uint64)


def _fraction(high: Any, low: Any, bits: int) -> Any:
    """One of `2**bits` evenly spaced numbers in [0, 1)."""
    if bits <= 24:
        return (high >> 32 - bits).astype(dtypes.int32).astype(dtypes.float32) * 2.0**-bits
    return (_joined(high, low) >> 64 - bits).astype(dtypes.int64).astype(dtypes.float64) * 2.0**-bits


@builtin
def _unit(position: Any, count: Any, seed: Any, bits: int) -> Any:
    high, low, _, _ = philox(position, count, seed)
    return _fraction(high, low, bits)


@builtin
def _gaussian(position: Any, count: Any, seed: Any, bits: int) -> Any:
    a, b, c, d = philox(position, count, seed)
    return E.sqrt(-2 * E.log(1 - _fraction(a, b, bits))) * E.cos(2 * math.pi * _fraction(c, d, bits))


@builtin
def _bits(position: Any, count: Any, seed: Any) -> Any:
    return _joined(*philox(position, count, seed)[:2])


def _float_type(op: str, dtype: DType | None) -> DType:
    if not dtypes.checked(op, dtype or dtypes.float32).is_float:
        raise TypeError(f"{op}: dtype must be floating-point, not {dtype}")
    return dtype or dtypes.float32


@Composite
def _uniform(state: Tensor, *, shape: Shape, dtype: DType) -> tuple[Tensor, Tensor]:
    return advanced(state), E.to_dtype(_unit(*counters(state, shape), _MANTISSA[dtype]), dtype)


def uniform(shape: Sizes = (), *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """Numbers spread evenly over [0, 1)."""
    return draw(
        _uniform, find_device(device), shape=as_shape("uniform", shape), dtype=_float_type("uniform", dtype)
    )


@Composite
def _normal(state: Tensor, *, shape: Shape, dtype: DType) -> tuple[Tensor, Tensor]:
    return advanced(state), E.to_dtype(_gaussian(*counters(state, shape), _MANTISSA[dtype.wide]), dtype)


def normal(shape: Sizes = (), *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """Numbers from the normal distribution with mean 0 and variance 1."""
    return draw(
        _normal, find_device(device), shape=as_shape("normal", shape), dtype=_float_type("normal", dtype)
    )


@Composite
def _randint(
    state: Tensor, low: Tensor, high: Tensor, *, shape: Shape, dtype: DType
) -> tuple[Tensor, Tensor]:
    low, high = broadcast_to(low, shape), broadcast_to(high, shape)
    bits, span = _bits(*counters(state, shape)), E.to_dtype(high - low, dtypes.uint64)
    steps = E.where(span == 0, bits, bits % span)  # all 2**64 numbers are a span that wraps to 0
    return advanced(state), E.to_dtype(low + E.to_dtype(steps, dtypes.int64), dtype)


def randint(
    low: int | Tensor,
    high: int | Tensor,
    shape: Sizes = (),
    *,
    dtype: DType | None = None,
    device: Where = None,
) -> Tensor:
    """Integers spread evenly from `low` up to but not including `high`. The bounds may be tensors."""
    shape, dtype = as_shape("randint", shape), dtypes.checked("randint", dtype or dtypes.int64)
    given = [bound for bound in (low, high) if isinstance(bound, Tensor)]
    numbers = integers("randint", [bound for bound in (low, high) if not isinstance(bound, Tensor)])
    require_tensors("randint", *given)
    for kind in dtype, *[bound.dtype for bound in given]:
        if not kind.is_integer:
            raise TypeError(f"randint: the bounds and the dtype must be integers, not {kind}")
    if not given and not dtype.limits[0] <= numbers[0] < numbers[1] <= dtype.limits[1] + 1:
        raise ValueError(f"randint: from {low} up to {high} is empty, or does not fit {dtype}")
    if broadcast("randint", shape, *[bound.shape for bound in given]) != shape:
        raise ValueError(f"randint: bounds of shapes {[bound.shape for bound in given]} exceed shape {shape}")
    where = find_device(device or (given[0].device if given else None))
    # The arithmetic wraps around, so int64 can hold any bound.
    start, stop = (
        E.to_dtype(bound, dtypes.int64)
        if isinstance(bound, Tensor)
        else full((), (int(bound) + 2**63) % 2**64 - 2**63, device=where)
        for bound in (low, high)
    )
    if given:
        check_indices("randint: high - low - 1", stop - start - 1, 2**63 - 1, from_end=False)
    return draw(_randint, where, start, stop, shape=shape, dtype=dtype)


@streamlined
def bernoulli(p: float | Tensor, shape: Sizes | None = None, *, device: Where = None) -> Tensor:
    """Booleans that are true with probability `p`. The shape is that of `p` by default."""
    if isinstance(p, int | float | np.generic):
        if not 0 <= p <= 1:
            raise ValueError(f"bernoulli: the probability must lie between 0 and 1, not {p}")
        return uniform(() if shape is None else shape, device=device) < p
    require_tensors("bernoulli", p)
    shape = p.shape if shape is None else as_shape("bernoulli", shape)
    if broadcast("bernoulli", p.shape, shape) != shape:
        raise ValueError(f"bernoulli: probabilities of shape {p.shape} do not fit into {shape}")
    return uniform(shape, device=device or p.device) < p


@Composite
def _permutation(state: Tensor, *, n: int) -> tuple[Tensor, Tensor]:
    return advanced(state), argsort(_bits(*counters(state, (n,))))


def permutation(n: int, *, device: Where = None) -> Tensor:
    """The integers below `n` in a random order."""
    return draw(_permutation, find_device(device), n=as_shape("permutation", [n])[0])


@Composite
def _categorical(state: Tensor, logits: Tensor, *, axis: int) -> tuple[Tensor, Tensor]:
    # Half a step keeps the uniform number off 0 and 1, where the Gumbel noise would be infinite.
    noise = -E.log(-E.log(_unit(*counters(state, logits.shape), 23) + 2.0**-24))
    leads = E.widened(logits) - logits.max(axis, keepdims=True)  # large logits would swallow the noise
    return advanced(state), (leads + noise).argmax(axis)


def categorical(logits: Tensor, *, axis: int = -1) -> Tensor:
    """For each line of `logits` along `axis`, a position drawn with the probabilities `softmax(logits)`."""
    require_tensors("categorical", logits)
    axis = as_axis("categorical", axis, logits.ndim)
    if not logits.shape[axis]:
        raise ValueError(f"categorical: logits {logits.shape} have no classes along axis {axis}")
    return draw(_categorical, logits.device, logits.detach(), axis=axis)
