"""The launches of `scatter.cuh` and `sorted_scatter.cuh`."""

import math
from typing import NamedTuple

from adjoin.backend import ALIGNMENT, Scatter, dtypes
from adjoin_cuda.codegen.code import THREADS, Code, Routine, Target, ceil_div
from adjoin_cuda.codegen.scalars import ctype

_QUEUE_BYTES = 512 * 8
_NARROW = 4
"""Up to this many columns, a warp's lanes take a row each."""
_CHUNK = 64


class SortedScatter(NamedTuple):
    """Its buffers are the source, the sorted indices and the sums of chunks, then target and result."""

    scatter: Scatter
    of_chunks: bool = False
    """Whether it is the launch that only makes the sums of chunks."""

    @property
    def chunk_bytes(self) -> int:
        return 8 * self.scatter.batch * (self.scatter.count // _CHUNK) * self.scatter.width


def _pack(scatter: Scatter) -> int:
    return math.gcd(scatter.width, ALIGNMENT // scatter.dtype.itemsize)


def generate(scatter: Scatter, target: Target, generic: bool) -> Routine:
    dtype, warps = scatter.dtype, THREADS // 32
    code = Code([dtype, dtypes.int64, dtype], generic, dtypes.int64)
    is_narrow = scatter.width <= _NARROW
    pack = 1 if is_narrow else _pack(scatter)
    width = scatter.width // pack
    stretches = scatter.batch * ceil_div(width, 32)
    # Every owner reads all the indices, so there are only as many as the card runs at once.
    owners = ceil_div(2 * warps * target.processors, stretches)
    if is_narrow:  # with fewer targets in use at a time, those stay in the cache
        owners = max(owners, min(warps, scatter.count // THREADS))
    owners = min(scatter.rows, scatter.count, owners)
    sizes = ", ".join(map(code.number, (scatter.batch, scatter.rows, scatter.count, width, owners)))
    function = f"scatter<{ctype(dtype)}, {pack}, {int(scatter.accumulate)}, {int(is_narrow)}>"
    code.add(f"{function}(a.p0, a.p1, a.p2, i64(block) * {warps} + threadIdx.x / 32, {sizes});")
    return code.finish(
        "scatter", ceil_div(stretches * owners, warps), THREADS, warps * _QUEUE_BYTES, "scatter.cuh"
    )


def generate_sorted(work: SortedScatter, generic: bool) -> Routine:
    scatter, dtype, pack = work.scatter, work.scatter.dtype, _pack(work.scatter)
    buffers = [dtype, dtypes.uint8, dtypes.uint8, dtype, dtype]
    code = Code(buffers[: 3 if work.of_chunks else 5], generic, dtypes.int32)
    width, lines = scatter.width // pack, scatter.count // _CHUNK if work.of_chunks else scatter.rows
    threads, kind, total = scatter.batch * lines * width, ctype(dtype), "double" if dtype.is_float else "u64"
    pointers = f"(Pack<{kind}, {pack}>*)a.p0, (Item<u32>*)a.p1, (Pack<{total}, {pack}>*)a.p2"
    sizes = f"{code.number(scatter.count)}, {code.number(width, dtypes.int64)}"
    code.add(f"SortedScatter<{kind}, {total}, {pack}> work{{{pointers}, {sizes}}};")
    code.add(f"i64 i = i64(block) * {THREADS} + threadIdx.x;")
    with code.when(f"i < {code.number(threads, dtypes.int64)}"):
        if work.of_chunks:
            code.add("work.add_chunk(i);")
        else:
            code.add(f"work.finish<{int(scatter.accumulate)}>(i, {code.number(lines)}, a.p3, a.p4);")
    return code.finish("scatter", ceil_div(threads, THREADS), THREADS, 0, "sort.cuh", "sorted_scatter.cuh")
