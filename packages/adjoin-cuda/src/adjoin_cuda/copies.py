"""Copies between the host and the card."""

import ctypes
import itertools
import threading
from collections.abc import Iterator
from ctypes import POINTER, c_size_t, c_uint8, c_void_p

import numpy as np
from numpy.typing import NDArray

from adjoin_cuda import driver
from adjoin_cuda.context import Context
from adjoin_cuda.memory import Buffer

_NO_TIMING = 2  # CUevent_flags
_SMALL = 1 << 16
"""Up to this many bytes, the driver takes ordinary memory without waiting for the card."""
_TRAYS, _TRAY_BYTES = 4, 4 << 20


class _Tray:
    """Pinned memory, its twin on the card, and the events that say how far the data has come."""

    def __init__(self) -> None:
        self.address = driver.create("cuMemHostAlloc", c_size_t(_TRAY_BYTES), 0)
        self.bytes = np.ctypeslib.as_array(ctypes.cast(self.address, POINTER(c_uint8)), (_TRAY_BYTES,))
        self.twin = driver.create("cuMemAlloc_v2", c_size_t(_TRAY_BYTES))
        self.arrived, self.emptied = (driver.create("cuEventCreate", _NO_TIMING) for _ in range(2))
        self.lock = threading.Lock()


class Copies:
    """Large uploads go through a few trays in turn, so that they travel while earlier work still runs."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._trays: Iterator[_Tray] | None = None
        self._lock = threading.Lock()

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        self._context.enter()
        if data.size > _SMALL:
            self._upload_by_trays(buffer, data)
        elif data.size:
            # The driver takes its own copy of ordinary memory at once, but would read pinned `data` later.
            _start_upload(c_void_p(buffer.address), data.tobytes(), data.size, self._context.stream)

    def _upload_by_trays(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        stream = self._context.stream
        for start in range(0, data.size, _TRAY_BYTES):
            part = data[start : start + _TRAY_BYTES]
            with self._lock:
                self._trays = self._trays or itertools.cycle([_Tray() for _ in range(_TRAYS)])
                tray = next(self._trays)
            with tray.lock:
                driver.call("cuEventSynchronize", tray.emptied)
                tray.bytes[: part.size] = part
                # Earlier work may still use the buffer's memory, so only the last, quick hop waits its turn.
                _start_upload(tray.twin, tray.address, part.size, self._context.copy_stream)
                driver.call("cuEventRecord", tray.arrived, self._context.copy_stream)
                driver.call("cuStreamWaitEvent", stream, tray.arrived, 0)
                target = c_void_p(buffer.address + start)
                driver.call("cuMemcpyDtoDAsync_v2", target, tray.twin, c_size_t(part.size), stream)
                driver.call("cuEventRecord", tray.emptied, stream)

    def download(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        self._context.enter()
        if data.size:
            target, source = c_void_p(data.ctypes.data), c_void_p(buffer.address)
            driver.call("cuMemcpyDtoHAsync_v2", target, source, c_size_t(data.size), self._context.stream)
        self._context.synchronize()


def _start_upload(target: c_void_p, source: c_void_p | bytes, size: int, stream: c_void_p) -> None:
    driver.call("cuMemcpyHtoDAsync_v2", target, source, c_size_t(size), stream)
