"""Buffers, and a pool of freed ones: a fresh large block would page-fault on every first touch."""

import os
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import Memory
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

    __slots__ = ("address", "data")
    address: int
    data: NDArray[np.uint8]


class View(Buffer):
    __slots__ = ("base",)

    def __init__(self, base: Buffer, start: int) -> None:
        self.base, self.address, self.data = base, base.address + start, base.data[start:]


class _Allocation(Buffer):
    __slots__ = ("allocator", "block", "size")
    allocator: "Allocator"
    block: Block
    size: int

    def __del__(self) -> None:
        allocator, capacity = self.allocator, self.block[2]
        allocator.used -= self.size
        if allocator.cached + capacity > allocator.cache_limit:
            if capacity > allocator.cache_limit:
                return
            allocator.empty_cache()  # sizes that are no longer asked for must not crowd out new ones
        allocator.cached += capacity
        allocator.free[capacity].append(self.block)


class Allocator:
    """It takes no lock, since a buffer may die anywhere: a block changes hands in one step of a list."""

    def __init__(self) -> None:
        physical = _physical_memory()
        # Systems that promise any amount would kill the process later. The factor leaves room for swap.
        self.size_limit = 4 * physical if physical else 1 << 47
        self.cache_limit = physical // 8 if physical else 1 << 30
        self.used = self.peak = self.cached = 0
        self.free: defaultdict[int, list[Block]] = defaultdict(list)

    def allocate(self, size: int) -> Buffer:
        # Eight sizes to each doubling, so that similar requests share blocks.
        capacity = -(-size & -(CACHE_LINE if size < 1024 else 1 << (size.bit_length() - 4)))
        try:
            block = self.free[capacity].pop()
            self.cached -= capacity
        except IndexError:
            block = self._new_block(size, capacity)
        buffer = _Allocation()
        buffer.allocator, buffer.block, buffer.size = self, block, size
        buffer.address, buffer.data, _ = block
        self.used += size
        if self.used > self.peak:
            self.peak = self.used
        return buffer

    def _new_block(self, size: int, capacity: int) -> Block:
        for _ in range(2 if size <= self.size_limit else 0):
            try:
                return aligned_bytes(capacity)
            except MemoryError:
                self.empty_cache()
        raise MemoryError(f"cpu: cannot allocate {size:,} bytes, with {self.used:,} in use")

    def empty_cache(self) -> None:
        self.free, self.cached = defaultdict(list), 0

    def memory(self) -> Memory:
        return Memory(self.used, self.peak, self.cached)
