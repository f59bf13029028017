"""`pytest -p exact_memory`: each CUDA buffer is an allocation of its own, so memcheck knows where it ends."""

import collections

import cupy

MOST_KEPT = 1 << 20


class Chunk:
    def __init__(self, memory, spare):
        self.memory, self.spare, self.ptr = memory, spare, memory.ptr

    def __del__(self):
        self.spare.append(self.memory)


class ExactPool:
    """Reuses a small buffer only for one of the same size. Freeing each would take most of the time."""

    def __init__(self, reserve):
        self.reserve, self.spare = reserve, collections.defaultdict(list)

    def malloc(self, size):
        spare = self.spare[size] if size <= MOST_KEPT else []
        try:
            return Chunk(spare.pop(), spare)
        except IndexError:
            return Chunk(self.reserve(size), spare)

    def free_all_blocks(self):
        self.spare.clear()

    def free_bytes(self):
        return sum(size * len(spare) for size, spare in self.spare.items())


cupy.cuda.memory.SingleDeviceMemoryPool = ExactPool
