"""Device memory from CuPy's pool."""

from typing import Any

from adjoin.backend import Finalized, Ledger, Memory, NoRoomError
from adjoin_cuda import driver
from adjoin_cuda.context import Context


class Buffer:
    """Memory at `address`, which lasts as long as `owner`."""

    __slots__ = ("address", "owner")

    def __init__(self, address: int, owner: Any) -> None:
        self.address = address
        self.owner = owner


class _Allocation(Finalized):
    """A `Buffer` that is counted."""

    __slots__ = ("address", "owner")


class Pool:
    def __init__(self, context: Context) -> None:
        import cupy

        def reserve(size: int) -> Any:
            context.enter()
            return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

        self._context = context
        self._chunks = cupy.cuda.memory.SingleDeviceMemoryPool(reserve)
        self._ledger = Ledger()

    def allocate(self, size: int) -> Buffer:
        if self._context.forked:
            raise driver.forked_error()
        try:
            chunk = self._chunks.malloc(size)
        except (MemoryError, OverflowError):
            raise NoRoomError(f"{size:,} bytes were asked for") from None
        buffer: Any = _Allocation()
        buffer.address, buffer.owner = chunk.ptr, chunk
        self._ledger.count(buffer, size)
        return buffer  # type: ignore[no-any-return]

    def empty_cache(self) -> None:
        """Gives unused blocks back to the driver, which cannot take them by itself."""
        self._context.enter()
        self._chunks.free_all_blocks()

    def memory(self) -> Memory:
        return Memory(self._ledger.used, self._ledger.peak, self._chunks.free_bytes())
