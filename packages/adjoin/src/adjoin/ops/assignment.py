"""Writes. They change the tensor that is written to and no other, and refuse where another was meant."""

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

import adjoin as aj
from adjoin.backend import ALIGNMENT
from adjoin.compiler.builder import Builder, within
from adjoin.compiler.stages import Region
from adjoin.core import dtypes
from adjoin.core.caches import BoundedCache
from adjoin.core.dtypes import number_key
from adjoin.core.modes import modes, no_grad
from adjoin.core.numbers import as_data, is_passing
from adjoin.core.op import Composite, Primitive
from adjoin.core.tensor import LEAF, Tensor, require_tensors
from adjoin.core.value import Shape, Value
from adjoin.ops.creation import full, zeros_like
from adjoin.ops.elementwise import to_dtype, where
from adjoin.ops.gather import scatter
from adjoin.ops.host import asarray
from adjoin.ops.indexing import Selection, parse
from adjoin.ops.views import broadcast_to, duplicate, flip, getitem, identity, moveaxis

_NUMBER = int, float, np.generic
_KINDS = {"bool": 0, "int": 1, "uint": 1, "float": 2}


@Primitive
def _detach(build: Builder, x: Value) -> Value:
    return x


def detach(x: Tensor) -> Tensor:
    # A trace must show the cut, since graphs are differentiated again.
    alias = Tensor(x._value) if modes.tracer is None else _detach(x)
    alias._mark_detached_from(x)
    return alias


def copy(x: Tensor) -> Tensor:
    return duplicate(x) if x._value.is_shared else identity(x)


def refuse_misdirected_write(x: Tensor, op: str) -> None:
    """Raises if the write `op` to `x` would be meant for another tensor."""
    if x._is_read_only():
        raise RuntimeError(
            f"{op}: this tensor was detached from a parameter or buffer, which a write to it would not "
            "change; write `p[...] = value` under aj.no_grad(), or take a .copy() of your own"
        )
    if op == "assignment" and x._base and x._base() is not None:
        raise RuntimeError(
            "assignment: this tensor is a view, and a write to it would not change its source; "
            "write `x[i, j] = v` and not `x[i][j] = v`, or take a .copy() of your own"
        )


def _check_writable(x: Tensor, op: str) -> None:
    refuse_misdirected_write(x, op)
    if modes.tracer is not None:
        modes.tracer.note_write(x, op)
    if modes.grad and x._origin is LEAF:
        raise RuntimeError(f"{op}: this tensor takes gradients; write to it under `with aj.no_grad():`")


@functools.cache
def _augmented(name: str) -> Composite:
    """The op for `x += other` and its kin. A number as `other` comes with a key that tells 1 from 1.0."""

    def definition(x: Tensor, *other: Tensor, number: tuple[Any, Hashable] | None = None) -> Tensor:
        result: Tensor = getattr(aj, name)(x, number[0] if number else other[0])
        if result.shape != x.shape:
            raise ValueError(f"{name}: the result has shape {result.shape} and cannot be stored in {x.shape}")
        if _KINDS[result.dtype.kind] > _KINDS[x.dtype.kind]:
            raise TypeError(f"{name}: the result is {result.dtype} and cannot be stored in {x.dtype}")
        return to_dtype(result, x.dtype)

    definition.__name__ = name
    return Composite(definition)


_numbers: BoundedCache[None] = BoundedCache(1024)
"""Those that augmented assignments have programs for."""


def _passing(name: str, x: Tensor, number: Any) -> Tensor | None:
    key = name, number_key(number)
    if key not in _numbers:
        if getattr(aj, name).only_converts_numbers and is_passing(key, len(_numbers)):
            return as_data(number.item() if isinstance(number, np.generic) else number, x.dtype, x.device)
        _numbers.store(key, None)
    return None


def in_place(name: str, x: Tensor, other: Any) -> Tensor:
    """`x += other` and its kin."""
    _check_writable(x, name)
    if isinstance(other, _NUMBER) and (data := _passing(name, x, other)) is not None:
        other = data
    if isinstance(other, _NUMBER):
        _augmented(name).update([x], number=(other, number_key(other)))
    else:
        require_tensors(name, other)
        _augmented(name).update([x], other)
    x._base = None
    return x


@Primitive
def _put(build: Builder, x: Value, piece: Value, *, region: Region) -> Value:
    """`x` with `piece` in `region`."""
    if piece.spec.size in (0, x.spec.size):
        return build.laid_out(piece, x.spec.strides if x.spec.dense else None) if piece.spec.size else x
    result = build.revision(x)
    build.copy_into(within(result, piece.spec.shape, region), piece)
    return result


@_put.gradient
def _(g: Tensor, out: Tensor, x: Tensor, piece: Tensor, region: Region) -> tuple[Tensor, Tensor]:
    return _put(g, zeros_like(piece), region=region), getitem(
        g, sizes=piece.shape, region=region, shape=piece.shape
    )


def _check_fit(value: Shape, shape: Shape) -> None:
    pairs = itertools.zip_longest(reversed(value), reversed(shape), fillvalue=1)
    if any(size not in (1, room) for size, room in pairs):
        raise ValueError(f"assignment: a value of shape {value} does not fit the selected shape {shape}")


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    _check_fit(value.shape, shape)
    return broadcast_to(value.reshape(value.shape[max(0, value.ndim - len(shape)) :]), shape)


@Composite
def _assignment(x: Tensor, value: Tensor, *indices: Tensor, selection: Selection) -> Tensor:
    value = to_dtype(value, x.dtype)
    piece = _scattered(x, value, indices, selection) if indices else _fitted(value, selection.shape)
    if selection.flipped:
        piece = flip(piece, axis=selection.flipped)
    return _put(x, piece.reshape(selection.sizes), region=selection.region)


@Composite
def _masked_assignment(x: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    value = _fitted(to_dtype(value, x.dtype), x.shape[mask.ndim :])
    chosen = where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), value, x)
    return _put(x, chosen, region=((0, 1),) * x.ndim)


def _scattered(x: Tensor, value: Tensor, indices: tuple[Tensor, ...], selection: Selection) -> Tensor:
    """The selected region with `value` written at `indices`."""
    places = selection.normalized(indices)
    picked, at = places[0].shape, selection.position
    value = _fitted(value, selection.result_shape(indices))
    # With the axes before the first index as a batch, neighbouring indices need no axes moved.
    batch = selection.indexed[0]
    together = range(batch, batch + len(indices))
    value = moveaxis(value, range(at, at + len(picked)), range(batch, batch + len(picked)))
    places = [broadcast_to(index, selection.shape[:batch] + picked) for index in places]
    target = moveaxis(selection.sliced(x), selection.indexed, together)
    return moveaxis(scatter(target, value, places, batch, accumulate=False), together, selection.indexed)


def set_item(x: Tensor, key: Any, value: Any) -> None:
    _check_writable(x, "assignment")
    if isinstance(value, int | float):
        value = full((), value, dtype=x.dtype, device=x.device)
    elif not isinstance(value, Tensor):
        value = asarray(value, dtype=x.dtype, device=x.device)
    require_tensors("assignment", x, value, *[key] * isinstance(key, Tensor))
    if value._value.is_shared:  # `x` might otherwise come to share it too
        value = duplicate(value)
    elif value._value.source is x._value.source and value.size < x.size and modes.tracer is None:
        with no_grad():  # as in `x[i] = x[j]`: with the smaller side moved away, `x` need not be copied
            value._value = duplicate(value)._value
    is_mask = isinstance(key, Tensor) and key.dtype is dtypes.bool and key.shape == x.shape[: key.ndim]
    if is_mask and value.ndim <= x.ndim - key.ndim:
        # The same value for every selected place: no need to read the mask, so this compiles.
        _masked_assignment.update([x], value, key)
        return
    selection, indices = parse(x, key)
    if indices:
        _check_fit(value.shape, selection.result_shape(indices))
        selection.check(indices)
    elif x.ndim and (skipped := _rows_before(x, selection)) and _assignment.can_overwrite([x], [value]):
        return _assign_in_window(x, value, selection, skipped)
    _assignment.update([x], value, *indices, selection=selection)


def _rows_before(x: Tensor, selection: Selection) -> int:
    """How many rows lie before the selected ones, as far as they make a whole, aligned block of memory."""
    spec, start = x._value.spec, selection.region[0][0]
    if not start or 0 in selection.sizes or spec.strides[0] * spec.shape[0] != spec.size:
        return 0
    return start - start % (ALIGNMENT // math.gcd(ALIGNMENT, spec.strides[0] * spec.dtype.itemsize))


def _assign_in_window(x: Tensor, value: Tensor, selection: Selection, skipped: int) -> None:
    """On just the rows concerned, so that `buffer[i] = row` needs no new program for each `i`."""
    (start, step), *others = selection.region
    rows, strides = start - skipped + (selection.sizes[0] - 1) * step + 1, x._value.spec.strides
    window = x._value.view((rows, *x.shape[1:]), strides, skipped * strides[0])
    moved = selection._replace(region=((start - skipped, step), *others))
    _assignment.overwrite([window, value._value], 1, {"selection": moved})
