"""How an all-reduce runs: by MPI in the host's memory, and by NCCL on CUDA."""

import ctypes
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from adjoin import Device, DeviceError
from adjoin.backend import HOST, Buffer, DType

Kind = Literal["sum", "header"]
"""A header is the maximum of `(fault, tag, -tag)`. Its last two cancel only if all ranks have one tag."""

_CUDA = 2  # DLPack's number


class RankError(RuntimeError):
    """The ranks are not doing the same thing."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(
            message
            or "the ranks are out of step: one has ended, or has come to another collective, or to this one "
            "with other tensors. Every rank must make the same calls, with gradients for the same parameters"
        )


class Transport(Hashable, Protocol):
    def all_reduce(self, kind: Kind, count: int, dtype: DType) -> Callable[..., object]:
        """The `call` of an External whose buffers are the token, and an array to combine in place."""


def open_transport(comm: Any, device: Device) -> Transport:
    """All ranks call this together."""
    sharing = device.backend.sharing
    if sharing and sharing.device == HOST:
        return Mpi(comm, lambda buffer: sharing.lend(buffer, None, None)[0])
    if sharing and sharing.device[0] == _CUDA:
        return Nccl(comm, sharing.device[1])
    raise DeviceError(f"init: neither MPI nor NCCL can reach the memory of the device {device}")


class Mpi:
    def __init__(self, comm: Any, address: Callable[[Buffer], int]) -> None:
        self._comm, self._address = comm, address

    def all_reduce(self, kind: Kind, count: int, dtype: DType) -> Callable[..., object]:
        from mpi4py import MPI

        op, element = MPI.SUM if kind == "sum" else MPI.MAX, MPI.Datatype.fromcode(dtype.numpy.char)

        def call(token: Buffer, array: Buffer) -> None:
            result = MPI.buffer.fromaddress(self._address(array), count * dtype.itemsize)
            self._comm.Allreduce(MPI.IN_PLACE, [result, element], op)
            if kind == "header" and np.frombuffer(result, np.int64)[1:].sum():
                raise RankError

        return call


class Nccl:
    def __init__(self, comm: Any, index: int) -> None:
        # Registering a graph's buffers takes all ranks at once, but one may trace a short batch alone.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        try:
            import cupy
            from cupy.cuda import nccl

            address = nccl.get_unique_id() if comm.rank == 0 else None
        except (ImportError, AttributeError) as error:
            raise DeviceError(
                f"init: NCCL cannot be loaded ({error}); install adjoin-distributed[cu12] or [cu13]"
            ) from error
        self._nccl = nccl
        with cupy.cuda.Device(index):
            self._comm = nccl.NcclCommunicator(comm.size, comm.bcast(address), comm.rank)
        # Destroying it would wait for every graph that holds its work, so it lasts as long as the process.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._comm))

    def all_reduce(self, kind: Kind, count: int, dtype: DType) -> Callable[..., object]:
        op = self._nccl.NCCL_SUM if kind == "sum" else self._nccl.NCCL_MAX
        element = getattr(self._nccl, f"NCCL_{dtype.name.upper()}")

        def call(stream: ctypes.c_void_p, addresses: Sequence[int]) -> None:
            self._comm.allReduce(addresses[1], addresses[1], count, element, op, stream.value)

        return call
