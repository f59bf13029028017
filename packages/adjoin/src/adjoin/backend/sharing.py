"""The optional part of a backend that shares its memory with other libraries, through DLPack."""

from abc import ABC, abstractmethod

from adjoin.backend.program import Buffer

HOST = 1, 0
"""DLPack's type and number for the host's memory."""


class Sharing(ABC):
    """Turns buffers into addresses and back. Core sees to it that shared memory is never written or moved."""

    device: tuple[int, int]
    """DLPack's type and number for the device."""

    def stream(self) -> int | None:
        """What to pass to another library's `__dlpack__`, so that our later work waits for its earlier."""
        return None

    @abstractmethod
    def lend(self, buffer: Buffer, stream: int | None, loan: object) -> tuple[int, object]:
        """The address of `buffer`, and what the other library must hold while it uses the memory.

        Later work on its `stream` must wait for our earlier work. What it holds must keep `loan` alive until
        its work is done.
        """

    @abstractmethod
    def borrow(self, address: int, size: int, owner: object) -> Buffer:
        """A buffer of another library's memory. It keeps `owner` alive until our work on it is done.

        `address` is aligned to 16 bytes by rounding down, so the first few bytes may be no one's.
        """
