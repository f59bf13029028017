"""The launches of `sort.cuh`."""

from typing import NamedTuple

from adjoin.backend import DType, dtypes
from adjoin_cuda.codegen.code import Code, Routine, ceil_div, power_of_two
from adjoin_cuda.codegen.scalars import convert, ctype

LONGEST = 2**29
_EACH, _FEWEST_THREADS, _TILE_BYTES = 9, 128, 36 << 10


class Sort(NamedTuple):
    """One pass over contiguous rows. Its buffers are what it reads, and what it writes."""

    dtype: DType
    key: DType
    """What the elements are compared as: a type of 4 or 8 bytes."""
    rows: int
    length: int
    descending: bool = False
    run: int = 0
    """The length of the sorted runs of items that it merges, or 0 if it starts from the elements."""
    places: int = 0
    """How many places it writes for each row, or 0 if it writes all the items."""

    @property
    def item_bytes(self) -> int:
        return 2 * self.key.itemsize

    @property
    def lanes(self) -> int:
        return min(power_of_two(ceil_div(self.length, _EACH)), _TILE_BYTES // (_EACH * self.item_bytes))

    def passes(self) -> list["Sort"]:
        """All those that sort whole rows. Only the last writes `places`."""
        tile = self.lanes * _EACH
        runs = [0, *(tile << power for power in range(((self.length - 1) // tile).bit_length()))]
        return [self._replace(run=run, places=self.places * (run == runs[-1])) for run in runs]


def generate(work: Sort, generic: bool) -> Routine:
    code = Code([dtypes.uint8 if work.run else work.dtype, dtypes.int64], generic, dtypes.int32)
    key, threads = f"u{8 * work.key.itemsize}", max(work.lanes, _FEWEST_THREADS)
    kept, results = work.places or work.length, "a.p1" if work.places else f"(Item<{key}>*)a.p1"
    sizes = f"{code.number(work.length)}, {code.number(kept)}"
    if work.run:
        arguments = f"{results}, (Item<{key}>*)a.p0, block, {sizes}, {code.number(work.run)}"
        code.add(f"merge_runs<{key}, {threads}>({arguments});")
    else:
        bits = f"ordered<{key}, {ctype(work.key)}>({convert('a.p0[i]', work.dtype, work.key)})"
        flip = f"{key}({code.number(-work.descending)})"
        code.add(f"auto key_at = [&](i64 i) {{ return {bits} ^ {flip}; }};")
        arguments = f"{results}, block, {code.number(work.rows, dtypes.int64)}, {sizes}"
        code.add(f"sort_tiles<{key}, {threads}>({arguments}, {code.count(work.lanes)}, key_at);")
    blocks = ceil_div(work.rows, threads // work.lanes) * ceil_div(kept, work.lanes * _EACH)
    return code.finish("sort", blocks, threads, threads * _EACH * work.item_bytes + 8, "sort.cuh")
