"""Tensors made from nothing, on the device."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from adjoin.backend import Expr, const
from adjoin.compiler.builder import Builder
from adjoin.core import dtypes
from adjoin.core.caches import BoundedCache
from adjoin.core.device import Device
from adjoin.core.device import device as find_device
from adjoin.core.dtypes import DType, Number, number_key
from adjoin.core.numbers import as_data, is_passing
from adjoin.core.op import Composite, Primitive, Shortcut
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape, Value
from adjoin.ops.elementwise import common_type, to_dtype, where
from adjoin.ops.shapes import as_shape, integers
from adjoin.ops.views import broadcast_to, duplicate

Sizes = int | Sequence[int]
Where = Device | str | None

_fills: BoundedCache[Expr] = BoundedCache(256)


@Primitive
def _full(build: Builder, *, shape: Shape, fill: Expr, device: Device) -> Value:
    return build.constant_array(shape, fill)


@Composite
def _filled_with(number: Tensor, *, shape: Shape) -> Tensor:
    return duplicate(broadcast_to(number, shape))


@Primitive
def iota(build: Builder, *, size: int, device: Device) -> Value:
    """0, 1, 2, … as int64."""
    return build.fill(build.empty((size,), dtypes.int64), lambda read, at: at[0].expr, [], 1)


def as_number(op: str, value: Any) -> Number:
    number = value.item() if isinstance(value, np.generic) else value
    if not isinstance(number, int | float):
        raise TypeError(f"{op}: expected a Python number, not {type(value).__name__}")
    return number


def full(shape: Sizes, fill_value: Number, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """A tensor of `shape` with every element `fill_value`."""
    fill_value = as_number("full", fill_value)
    dtype = dtypes.checked("full", dtype or dtypes.of_number(fill_value))
    shape, device, key = as_shape("full", shape), find_device(device), (dtype, number_key(fill_value))
    fill = _fills.get(key)
    if not fill and is_passing(key, len(_fills)) and (data := as_data(fill_value, dtype, device)) is not None:
        return _filled_with(data, shape=shape) if shape else data
    return _full(shape=shape, fill=fill or _fills.store(key, const(fill_value, dtype)), device=device)


def zeros(shape: Sizes, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return full(as_shape("zeros", shape), 0.0, dtype=dtype, device=device)


def ones(shape: Sizes, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """A tensor of ones, float32 by default."""
    return full(as_shape("ones", shape), 1.0, dtype=dtype, device=device)


@streamlined
def full_like(
    x: Tensor, /, fill_value: Number, *, dtype: DType | None = None, device: Where = None
) -> Tensor:
    """`full` with the shape, dtype and device of `x`."""
    require_tensors("full_like", x)
    return full(x.shape, fill_value, dtype=dtype or x.dtype, device=device or x.device)


@streamlined
def zeros_like(x: Tensor, /, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    require_tensors("zeros_like", x)
    return full_like(x, 0, dtype=dtype, device=device)


@streamlined
def ones_like(x: Tensor, /, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    require_tensors("ones_like", x)
    return full_like(x, 1, dtype=dtype, device=device)


def empty(shape: Sizes, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """A tensor to be filled in. It holds zeros, so that results never depend on old memory."""
    return zeros(as_shape("empty", shape), dtype=dtype, device=device)


@streamlined
def empty_like(x: Tensor, /, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """`empty` with the shape, dtype and device of `x`."""
    require_tensors("empty_like", x)
    return zeros_like(x, dtype=dtype, device=device)


def as_operands(op: str, *operands: Tensor | Number) -> list[Tensor]:
    """Tensors and Python numbers as tensors of the dtype that they promote to."""
    tensors = [x for x in operands if not isinstance(x, int | float | np.generic)]
    if not tensors:
        raise TypeError(f"{op}: at least one operand must be a tensor; make one with aj.asarray")
    require_tensors(op, *tensors)
    numbers = [as_number(op, x) for x in operands if not isinstance(x, Tensor)]
    dtype = functools.reduce(dtypes.promote_number, numbers, common_type(op, tensors))
    return [
        to_dtype(x, dtype) if isinstance(x, Tensor) else full((), x, dtype=dtype, device=tensors[0].device)
        for x in operands
    ]


@Composite
def _arange(*, size: int, start: float, step: float, dtype: DType, device: Device) -> Tensor:
    steps = iota(size=size, device=device)
    if not (float(start).is_integer() and float(step).is_integer() and abs(start) + abs(step) * size < 2**63):
        precise = dtypes.float64 if dtypes.float64 in device.backend.dtypes else dtypes.float32
        return to_dtype(to_dtype(steps, precise) * step + start, dtype)
    return to_dtype(steps * int(step) + int(start), dtype)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: Where = None,
) -> Tensor:
    """The numbers from `start` up to but not including `stop`, `step` apart. One argument is `stop`."""
    start, stop, step = (
        as_number("arange", n) for n in ((0, start, step) if stop is None else (start, stop, step))
    )
    if step == 0 or not math.isfinite((stop - start) / step):
        raise ValueError(f"arange: steps of {step} do not lead from {start} to {stop}")
    dtype = dtypes.checked("arange", dtype or dtypes.of_number(start + stop + step))
    size = max(
        0,
        int(-((start - stop) // step))
        if isinstance(start + stop + step, int)
        else math.ceil((stop - start) / step),
    )
    return _arange(size=size, start=start, step=step, dtype=dtype, device=find_device(device))


@Shortcut
def _ending(*, last: float, **settings: Any) -> Tensor:
    """`_arange`, with a last number that rounding has not moved."""
    points = _arange(**settings)
    return where(
        iota(size=len(points), device=points.device) == len(points) - 1, full_like(points, last), points
    )


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: Where = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`."""
    (num,) = as_shape("linspace", num)
    dtype, step = dtypes.checked("linspace", dtype or dtypes.float32), (stop - start) / max(1, num - endpoint)
    settings = {"size": num, "start": start, "step": step, "dtype": dtype, "device": find_device(device)}
    return (
        _ending(**settings, last=as_number("linspace", stop)) if endpoint and num > 1 else _arange(**settings)
    )


def diagonals(rows: int, columns: int, device: Device) -> Tensor:
    """For each place in a matrix, how far it is to the right of the main diagonal."""
    return iota(size=columns, device=device) - iota(size=rows, device=device).reshape(rows, 1)


@Shortcut
def _eye(*, shape: Shape, k: int, dtype: DType, device: Device) -> Tensor:
    return to_dtype(diagonals(shape[0], shape[1], device) == k, dtype)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: DType | None = None, device: Where = None
) -> Tensor:
    """A matrix with ones on diagonal `k`, and zeros elsewhere."""
    shape, (k,) = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols)), integers("eye", [k])
    return _eye(
        shape=shape, k=k, dtype=dtypes.checked("eye", dtype or dtypes.float32), device=find_device(device)
    )


@Shortcut
def _triangle(x: Tensor, *, k: int, lower: bool) -> Tensor:
    places = diagonals(x.shape[-2], x.shape[-1], x.device)
    return where(places <= k if lower else places >= k, x, False)


def _checked_triangle(op: str, x: Tensor, k: int) -> Tensor:
    require_tensors(op, x)
    if x.ndim < 2:
        raise ValueError(f"{op}: shape {x.shape} is not a matrix or a stack of them")
    return _triangle(x, k=integers(op, [k])[0], lower=op == "tril")


@streamlined
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """`x` with zeros above diagonal `k`."""
    return _checked_triangle("tril", x, k)


@streamlined
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """`x` with zeros below diagonal `k`."""
    return _checked_triangle("triu", x, k)
