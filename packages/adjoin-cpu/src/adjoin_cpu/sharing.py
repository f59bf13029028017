"""Sharing host memory. Work is done by the time that its call returns, so there is nothing to wait for."""

from types import SimpleNamespace

import numpy as np

from adjoin.backend import HOST, Sharing
from adjoin_cpu.memory import Buffer


class _Borrowed(Buffer):
    __slots__ = ("address", "data", "owner")

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.address, self.owner = address, owner
        interface = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}
        self.data = np.asarray(SimpleNamespace(__array_interface__=interface))


class HostSharing(Sharing):
    device = HOST

    def lend(self, buffer: Buffer, stream: int | None, loan: object) -> tuple[int, object]:
        if stream not in (None, -1):
            raise ValueError(f"__dlpack__: the CPU has no streams, so stream cannot be {stream}")
        return buffer.address, loan

    def borrow(self, address: int, size: int, owner: object) -> Buffer:
        return _Borrowed(address, size, owner)
