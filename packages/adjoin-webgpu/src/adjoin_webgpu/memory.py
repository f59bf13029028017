"""Buffers, as places in pooled blocks of device memory."""

from collections.abc import Hashable

import wgpu

from adjoin.backend import ALIGNMENT, Finalized, Pool
from adjoin_webgpu.queue import Queue

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_LEAST_CACHE = 256 << 20


class Buffer:
    """The `size` bytes from `start` of `block`, which are ours as long as `owner` lives."""

    __slots__ = ("block", "owner", "size", "start")

    def __init__(self, block: wgpu.GPUBuffer, start: int, size: int, owner: object) -> None:
        self.block, self.start, self.size, self.owner = block, start, size, owner

    def view(self, start: int) -> "Buffer":
        return Buffer(self.block, self.start + start, self.size - start, self.owner)


class Allocator(Pool[wgpu.GPUBuffer]):
    """A freed block may be reused at once, since the queue runs everything in order."""

    def __init__(self, queue: Queue) -> None:
        self._largest: int = queue.device.limits["max-buffer-size"] // ALIGNMENT * ALIGNMENT
        super().__init__(_LEAST_CACHE)
        self._queue = queue
        self.bind_groups: dict[Hashable, wgpu.GPUBindGroup] = {}
        """Those made lately. They keep their blocks alive, so they go when the cached blocks do."""

    def allocate(self, size: int) -> Buffer:
        owner = Finalized()
        block = self.take(owner, size)
        # WebGPU does not tell how much memory there is, so the cache grows with the need.
        self.cache_limit = max(2 * self.peak, _LEAST_CACHE)
        return Buffer(block, 0, size, owner)

    def create(self, size: int, capacity: int) -> wgpu.GPUBuffer:
        self._queue.check_process()
        if size > self._largest:
            raise MemoryError(
                f"webgpu: {size:,} bytes are more than the adapter's {self._largest:,} a buffer"
            )
        try:
            return self._queue.device.create_buffer(
                size=min(max(capacity, ALIGNMENT), self._largest), usage=_USAGE
            )
        except wgpu.GPUError as error:
            self.empty_cache()
            self._queue.synchronize()  # blocks return to the driver only once their work is done
            raise MemoryError(f"webgpu: no room for {size:,} bytes, with {self.used:,} in use") from error

    def empty_cache(self) -> None:
        super().empty_cache()
        self.bind_groups = {}
