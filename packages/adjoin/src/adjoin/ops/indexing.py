"""`x[key]`, with NumPy's meaning."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import adjoin as aj
from adjoin.backend import HOST
from adjoin.compiler.stages import Region
from adjoin.core import dtypes
from adjoin.core.caches import BoundedCache
from adjoin.core.modes import modes
from adjoin.core.op import Composite
from adjoin.core.streamlining import KEYS, streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape
from adjoin.ops.bounds import check_indices
from adjoin.ops.gather import from_front, gather
from adjoin.ops.host import asarray
from adjoin.ops.shapes import broadcast
from adjoin.ops.views import broadcast_to, duplicate, flip, getitem, moveaxis


class Selection(NamedTuple):
    """A key without its index tensors. It selects a region, reshapes and flips it, and then gathers."""

    sizes: Shape
    region: Region
    shape: Shape
    flipped: tuple[int, ...]
    indexed: tuple[int, ...]
    """The axes of `shape` that the index tensors pick from."""
    position: int
    """Where the index tensors' axes go in the result."""

    def sliced(self, x: Tensor) -> Tensor:
        part = getitem(x, sizes=self.sizes, region=self.region, shape=self.shape)
        return flip(part, axis=self.flipped) if self.flipped else part

    def result_shape(self, indices: Sequence[Tensor]) -> Shape:
        others = tuple(size for axis, size in enumerate(self.shape) if axis not in self.indexed)
        picked = broadcast("index", *[index.shape for index in indices])
        return others[: self.position] + picked + others[self.position :]

    def check(self, indices: Sequence[Tensor]) -> None:
        """Refuses indices that do not go together, and has the device check their range."""
        broadcast("index", *[index.shape for index in indices])
        for index, axis in zip(indices, self.indexed):
            check_indices("index", index, self.shape[axis], from_end=True)

    def normalized(self, indices: tuple[Tensor, ...]) -> list[Tensor]:
        shape = broadcast("index", *[index.shape for index in indices])
        return [
            broadcast_to(from_front(i, self.shape[axis]), shape) for i, axis in zip(indices, self.indexed)
        ]


KEYS.add(Selection)
_BOUNDS = frozenset({int, type(None)})
_selections: BoundedCache[Selection] = BoundedCache(4096)
"""For keys of plain integers, slices and index tensors: parsing takes longer than most selections."""


def is_searched_on_device(x: Tensor) -> bool:
    """Whether `x` is too long to send to the host for a search, yet short enough for the scratch memory."""
    sharing = x.device.backend.sharing
    return bool(sharing and sharing.device != HOST and 2**17 <= x.size < 2**28 and modes.tracer is None)


@Composite
def places_and_count(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The places come first in a tensor of the mask's size, so that one program serves any count.

    The rest of it holds that size.
    """
    passed = aj.cumulative_sum(mask.reshape(-1).astype(dtypes.int32), dtype=dtypes.int32)
    numbers = aj.arange(mask.size, dtype=dtypes.int32, device=mask.device)
    return aj.searchsorted(passed, numbers, side="right"), passed[-1]


def _flat_places(mask: Tensor) -> Tensor:
    if is_searched_on_device(mask):
        places, count = places_and_count.apply([mask], {})
        return duplicate(places[: count.item()])
    # NumPy searches a flat array several times as fast as one with axes.
    return asarray(np.flatnonzero(mask.numpy()), device=mask.device)


def true_places(mask: Tensor) -> list[Tensor]:
    """For each axis, the positions at which `mask` is true."""
    flat = _flat_places(mask)
    return [flat] if mask.ndim == 1 else _unravel.apply([flat], {"shape": mask.shape})


@Composite
def _unravel(flat: Tensor, *, shape: Shape) -> list[Tensor]:
    places = []
    for size in shape[:0:-1]:
        places.append(flat % size)
        flat = flat // size
    return [flat, *places[::-1]]


def _entries(x: Tensor, key: Any) -> list[Any]:
    """The parts of a key, with lists and arrays as tensors, and masks as the positions that they select."""
    entries: list[Any] = []
    masks = []
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, list | tuple | range | np.ndarray):
            data = np.asarray(entry)
            entry = asarray(
                data if data.size or data.dtype == bool else data.astype(np.int64), device=x.device
            )
        elif isinstance(entry, Tensor):
            require_tensors("index", x, entry)
        if isinstance(entry, Tensor) and entry.dtype is dtypes.bool and entry.ndim:
            masks.append((len(entries), entry.shape))
            entries += true_places(entry)
        else:
            entries.append(entry)
    dots = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    spare = x.ndim - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if spare < 0 or len(dots) > 1:
        raise IndexError(f"index: too many indices for shape {x.shape}")
    for at, shape in masks:
        axis = sum(spare if entry is Ellipsis else entry is not None for entry in entries[:at])
        if any(size not in (0, room) for size, room in zip(shape, x.shape[axis:])):
            raise IndexError(f"index: a mask of shape {shape} does not match axis {axis} of shape {x.shape}")
    at = dots[0] if dots else len(entries)
    # The dots stay, since even standing for no axes they part the indices on their two sides.
    return entries[:at] + [slice(None)] * spare + entries[at:]


def parse(x: Tensor, key: Any) -> tuple[Selection, list[Tensor]]:
    """What `key` selects from `x`, and its index tensors, which are yet to be checked."""
    form: list[Any] = [x.shape]
    indices = []
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            entry = entry.start, entry.stop, entry.step
            if not _BOUNDS.issuperset(map(type, entry)):
                return _parse(x, key)
        elif isinstance(entry, Tensor) and entry.dtype.is_integer and entry.device is x.device:
            indices.append(entry)
            entry = Tensor
        elif type(entry) not in _BOUNDS and entry is not Ellipsis:
            return _parse(x, key)
        form.append(entry)
    return _selections.get(known := tuple(form)) or _selections.store(known, _parse(x, key)[0]), indices


def _parse(x: Tensor, key: Any) -> tuple[Selection, list[Tensor]]:
    sizes: list[int] = []
    region, shape, flipped, indexed, indices = [], [], [], [], []
    picks: list[int] = []  # the entries that are integers or tensors
    position = 0
    for i, entry in enumerate(_entries(x, key)):
        if entry is None:
            shape.append(1)
        if entry is None or entry is Ellipsis:
            continue
        size = x.shape[len(sizes)]
        if isinstance(entry, slice):
            span = range(size)[entry]
            if span.step < 0 and len(span) > 1:
                flipped.append(len(shape))
                span = span[::-1]
            shape.append(len(span))
        else:
            position = position if picks else len(shape)
            picks.append(i)
            if isinstance(entry, Tensor):
                indexed.append(len(shape))
                indices.append(entry)
                shape.append(size)
                span = range(size)
            else:
                start = _integer(entry, size)
                span = range(start, start + 1)
        sizes.append(len(span))
        region.append((span.start if span else 0, span.step if len(span) > 1 else 1))
    if picks and picks[-1] - picks[0] >= len(picks):
        position = 0
    return Selection(
        tuple(sizes), tuple(region), tuple(shape), tuple(flipped), tuple(indexed), position
    ), indices


def _integer(entry: Any, size: int) -> int:
    if isinstance(entry, bool | np.bool_) or not hasattr(entry, "__index__"):
        raise TypeError(f"index: expected integers, slices, tensors, lists, None or ..., not {entry!r}")
    index = operator.index(entry)
    if not -size <= index < size:
        raise IndexError(f"index: index {index} is out of range for size {size}")
    return index % size


@Composite
def _index(x: Tensor, *indices: Tensor, selection: Selection) -> Tensor:
    places = selection.normalized(indices)
    picked = gather(moveaxis(selection.sliced(x), selection.indexed, range(len(indices))), *places)
    axes = range(places[0].ndim)
    return moveaxis(picked, axes, [selection.position + axis for axis in axes])


@Composite
def _masked(x: Tensor, places: Tensor, *, rank: int) -> Tensor:
    return gather(x.reshape(math.prod(x.shape[:rank]), *x.shape[rank:]), places)


@streamlined
def _checked_index(x: Tensor, selection: Selection, *indices: Tensor) -> Tensor:
    selection.check(indices)
    return _index(x, *indices, selection=selection)


def get_item(x: Tensor, key: Any) -> Tensor:
    if isinstance(key, Tensor) and key.dtype is dtypes.bool and key.shape == x.shape[: key.ndim]:
        require_tensors("index", x, key)
        return _masked(x, _flat_places(key), rank=key.ndim)
    selection, indices = parse(x, key)
    return _checked_index(x, selection, *indices) if indices else selection.sliced(x)
