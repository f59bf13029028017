"""Counting the memory of buffers, and keeping it for reuse on devices where new memory is slow to get."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

from adjoin.backend.base import Memory

Block = TypeVar("Block")

_SMALLEST = 64


class Finalized:
    """An object that calls its `finalizer` when it dies, if it has been given one.

    Python drops a Ctrl-C that it notices in a finalizer, and it notices one only while it runs bytecode.
    So the function must be written in C, as `list.append` is.
    """

    __slots__ = ("finalizer",)
    finalizer: Callable[[], object]
    __del__ = property(attrgetter("finalizer"))


class _Lease:
    """What a buffer hands in when it dies. It is then put on its `shelf`, since a new one is slow to make."""

    __slots__ = ("shelf", "size", "terms")
    size: int

    def __init__(self, shelf: list["_Lease"], ended: list["_Lease"], block: object = None) -> None:
        self.shelf: list[_Lease] | None = shelf
        self.terms: list[Any] = [partial(ended.append, self), block]

    def cancel(self) -> None:
        """Lets go of the block. A buffer that has the lease now is its last."""
        self.shelf, self.terms = None, []


class Ledger:
    """The bytes of live buffers. A buffer may die anywhere, so the next `count` takes its bytes off.

    Ctrl-C and other threads break in only at calls and loops, and none lies between a lease and its count.
    """

    def __init__(self) -> None:
        self._used = self.peak = 0
        self._spare: list[_Lease] = []
        self._ended: list[_Lease] = []
        self._popped = iter(self._ended.pop, None)

    def count(self, owner: Finalized, size: int, shelf: list[_Lease] | None = None) -> Any:
        """Counts `size` bytes while `owner` lives. Gives a block from `shelf`, or raises IndexError."""
        if self._ended:
            try:
                for lease in self._popped:
                    self._used -= lease.size
                    if (home := lease.shelf) is not None:
                        home.append(lease)
                    if not self._ended:
                        break
            except IndexError:  # another thread took the last
                pass
        try:
            lease = (self._spare if shelf is None else shelf).pop()
        except IndexError:
            if shelf is not None:
                raise
            lease = _Lease(self._spare, self._ended)
        terms, lease.size = lease.terms, size
        owner.finalizer = terms[0]
        used = self._used = self._used + size
        if used > self.peak:
            self.peak = used
        return terms[1]

    @property
    def used(self) -> int:
        self.count(Finalized(), 0)
        return self._used


class Pool(Ledger, ABC, Generic[Block]):
    """It keeps up to `cache_limit` bytes of blocks, in use or free. Any other block goes with its buffer."""

    def __init__(self, cache_limit: int) -> None:
        super().__init__()
        self.cache_limit = cache_limit
        self.kept = 0
        self._leases: list[_Lease] = []
        self._free: defaultdict[int, list[_Lease]] = defaultdict(list)

    @abstractmethod
    def create(self, size: int, capacity: int) -> Block:
        """New memory for `size` bytes, with room for any request up to `capacity`. May raise MemoryError."""

    def take(self, owner: Finalized, size: int) -> Block:
        """A block for `size` bytes. The caller holds it, and may use it for as long as `owner` lives."""
        # Eight sizes to each doubling, so that similar requests share blocks.
        capacity = -(-size & -(_SMALLEST if size < 1024 else 1 << (size.bit_length() - 4)))
        try:
            return self.count(owner, size, self._free[capacity])  # type: ignore[no-any-return]
        except IndexError:
            pass
        if capacity <= self.cache_limit < self.kept + capacity:
            self.empty_cache()  # sizes that are no longer asked for must not crowd out new ones
        try:
            block = self.create(size, capacity)
        except MemoryError:
            self.empty_cache()
            block = self.create(size, capacity)
        if capacity > self.cache_limit:
            self.count(owner, size)
            return block
        lease = _Lease(self._free[capacity], self._ended, block)
        self.count(owner, size, [lease])
        self.kept += capacity
        self._leases.append(lease)
        return block

    def empty_cache(self) -> None:
        self._free = defaultdict(list)
        leases, self._leases, self.kept = self._leases, [], 0
        for lease in leases:
            lease.cancel()

    def memory(self) -> Memory:
        used = self.used
        return Memory(used, self.peak, sum(size * len(shelf) for size, shelf in self._free.copy().items()))
