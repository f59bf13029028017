"""Freed memory kept for reuse, for devices on which new memory is slow to get."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Generic, TypeVar

from adjoin.backend.base import Memory

Block = TypeVar("Block")

_SMALLEST = 64


class Pool(ABC, Generic[Block]):
    """It takes no lock, since a buffer may die anywhere: a block changes hands in one step of a list."""

    def __init__(self, cache_limit: int) -> None:
        self.cache_limit = cache_limit
        self.used = self.peak = self.cached = 0
        self._free: defaultdict[int, list[tuple[Block, int]]] = defaultdict(list)

    @abstractmethod
    def create(self, size: int, capacity: int) -> Block:
        """New memory for `size` bytes, with room for any request up to `capacity`. May raise MemoryError."""

    def take(self, size: int) -> tuple[Block, int]:
        """A block for `size` bytes and its capacity, to be handed to `release` together."""
        # Eight sizes to each doubling, so that similar requests share blocks.
        capacity = -(-size & -(_SMALLEST if size < 1024 else 1 << (size.bit_length() - 4)))
        try:
            lease = self._free[capacity].pop()
            self.cached -= capacity
        except IndexError:
            try:
                lease = self.create(size, capacity), capacity
            except MemoryError:
                self.empty_cache()
                lease = self.create(size, capacity), capacity
        self.used += size
        if self.used > self.peak:
            self.peak = self.used
        return lease

    def release(self, lease: tuple[Block, int], size: int) -> None:
        capacity = lease[1]
        self.used -= size
        if self.cached + capacity > self.cache_limit:
            if capacity > self.cache_limit:
                return
            self.empty_cache()  # sizes that are no longer asked for must not crowd out new ones
        self.cached += capacity
        self._free[capacity].append(lease)

    def empty_cache(self) -> None:
        self._free, self.cached = defaultdict(list), 0

    def memory(self) -> Memory:
        return Memory(self.used, self.peak, self.cached)
