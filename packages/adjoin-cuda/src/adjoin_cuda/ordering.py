"""Sorting, running totals and long scatters as a few launches. Their definitions make many passes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from adjoin.backend import ALIGNMENT, External, Operand, Ref, Scatter, dtypes
from adjoin_cuda.codegen import Target, scan, sort
from adjoin_cuda.codegen.code import ceil_div
from adjoin_cuda.codegen.scan import STRETCH, Scan
from adjoin_cuda.codegen.scatter import SortedScatter
from adjoin_cuda.codegen.sort import Sort
from adjoin_cuda.operands import dense
from adjoin_cuda.tasks import Part, Recipe

OPS = frozenset({"sorted_places", "scatter", "places_and_count", *scan.OPS})
_FEW = 128
"""To find one in so many of a long row, the definition first drops most of the others."""
_SHORT_SCAN, _UNCUT_SCAN, _LONGEST_PART = 16, 4 * STRETCH, 32 * STRETCH
_MANY_INDICES = 2**14
"""Up to here, or half as many where rows repeat, it is quicker for each warp to read all than to sort."""


class _Workspace:
    def __init__(self, slot: int) -> None:
        self.slot, self.size = slot, 0

    def take(self, size: int) -> Ref:
        place = Ref(self.slot, self.size)
        self.size += ceil_div(size, ALIGNMENT) * ALIGNMENT
        return place


def claim(
    target: Target, op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
) -> External | None:
    refs = [Ref(slot, 0) for slot in range(len(inputs) + len(outputs))]
    space = _Workspace(len(refs))
    x = inputs[0]
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    if op == "sorted_places":
        key = x.dtype.wide if x.dtype.wide.itemsize >= 4 else dtypes.int32
        work = Sort(x.dtype, key, rows, length, attrs["descending"], places=attrs["count"])
        if length > sort.LONGEST or _FEW * work.places <= length:
            return None
        parts = _sorting(work, refs[0], refs[1], space)
    elif op == "scatter":
        scatter = Scatter(x.dtype, x.shape[0], x.shape[1], inputs[1].shape[1], length, attrs["accumulate"])
        # The result is a new array, so a few writes into a large one stay in place.
        is_sparse = not scatter.accumulate and scatter.rows > 16 * scatter.count
        is_short = scatter.count <= _MANY_INDICES // (1 + (scatter.rows < scatter.count))
        if is_sparse or is_short or max(scatter.count, scatter.rows) > sort.LONGEST:
            return None
        parts = _scattering(scatter, refs, space)
    elif op == "places_and_count":
        size = rows * length
        parts = _scanning(target, Scan("running_sums", dtypes.int32, 1, size, size, marks=True), refs, space)
    else:
        is_across = any(0 < abs(stride) < abs(x.strides[-1]) for stride in x.strides)
        if length <= _SHORT_SCAN or is_across or x.dtype.itemsize < 4:
            return None
        parts = _scanning(target, Scan(op, x.dtype, rows, length, length), refs, space)
    wanted, results = (tuple(dense(each.shape) for each in side) for side in (inputs, outputs))
    return External(op, Recipe([[part] for part in parts]), wanted, results, space.size)


def _sorting(work: Sort, source: Ref, result: Ref, space: _Workspace) -> list[Part]:
    passes = work.passes()
    spare = [space.take(work.rows * work.length * work.item_bytes) for _ in passes[1:3]]
    places = [source, *(spare[i % 2] for i in range(len(passes) - 1)), result]
    return [(each, (places[i], places[i + 1])) for i, each in enumerate(passes)]


def _scattering(scatter: Scatter, refs: Sequence[Ref], space: _Workspace) -> list[Part]:
    target, index, source, result = refs
    order = Sort(dtypes.int64, dtypes.uint32, scatter.batch, scatter.count)  # -1, for none, goes last
    sums = SortedScatter(scatter, of_chunks=True)
    items, chunks = space.take(order.rows * order.length * order.item_bytes), space.take(sums.chunk_bytes)
    parts = _sorting(order, index, items, space)
    if scatter.accumulate:
        parts.append((sums, (source, items, chunks)))
    return [*parts, (SortedScatter(scatter), (source, items, chunks, target, result))]


def _scanning(target: Target, work: Scan, refs: Sequence[Ref], space: _Workspace) -> list[Part]:
    """Rows are cut into parts to fill the card, and to keep the chains of roundings short."""
    wanted = ceil_div(24 * target.processors, work.rows)
    work = work._replace(part=min(ceil_div(work.length, wanted * STRETCH) * STRETCH, _LONGEST_PART))
    if work.length <= _UNCUT_SCAN or work.parts == 1:
        return [(work._replace(part=work.length), tuple(refs))]
    count = scan.OPS[work.op]
    *totals, carries = (space.take(work.rows * work.parts * work.dtype.itemsize) for _ in range(count + 1))
    return [
        (work._replace(only_totals=True), (*refs[:count], *totals)),
        *_scanning(target, work._replace(length=work.parts, marks=False), [*totals, carries], space),
        (work, (*refs, carries)),
    ]
