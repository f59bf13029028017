"""Buffers, and a pool of freed ones: a fresh large block would page-fault on every first touch."""

import contextlib
import os

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import Finalized, Pool
from adjoin_cpu.cores import memory_limit
from adjoin_cpu.target import CACHE_LINE

Block = tuple[int, NDArray[np.uint8], int]
"""An address, its bytes, and how many those are."""


def aligned_bytes(size: int, alignment: int = CACHE_LINE) -> Block:
    """NumPy allocates, since it asks for huge pages where they help."""
    raw = np.empty(size + alignment, np.uint8)
    address = raw.ctypes.data
    skip = -address % alignment
    return address + skip, raw[skip : skip + size], size


def _physical_memory() -> int | None:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return None


class Buffer:
    """`data` is the memory at `address`. It is valid only while the buffer lives."""

    __slots__ = ()
    address: int
    data: NDArray[np.uint8]


class View(Buffer):
    __slots__ = ("address", "base", "data")

    def __init__(self, base: Buffer, start: int) -> None:
        self.base, self.address, self.data = base, base.address + start, base.data[start:]


class Allocation(Buffer, Finalized):
    __slots__ = ("address", "data")


class Allocator(Pool[Block]):
    def __init__(self) -> None:
        physical = _physical_memory()
        # Systems promise more than they have, and kill the process later. The factor is for growing swap.
        self.limit = memory_limit() or (4 * physical if physical else 1 << 47)
        super().__init__(min(physical or 8 << 30, self.limit) // 8)

    def create(self, size: int, capacity: int) -> Block:
        if self.used + self.kept + size <= self.limit:
            with contextlib.suppress(MemoryError):
                return aligned_bytes(capacity)
        raise MemoryError(f"cpu: cannot allocate {size:,} bytes, with {self.used:,} in use")
