"""Copies between the host and the card."""

import ctypes
import itertools
import threading
from collections.abc import Iterator
from ctypes import POINTER, byref, c_size_t, c_uint, c_uint8, c_void_p

import numpy as np
from numpy.typing import NDArray

from adjoin_cuda import driver
from adjoin_cuda.context import Context
from adjoin_cuda.memory import Buffer

_MEMORY_TYPE = 2  # CUpointer_attribute
_NO_TIMING = 2  # CUevent_flags
_SMALL = 1 << 16
"""Up to this many bytes, the driver takes ordinary memory without waiting for the card."""
_TRAYS, _TRAY_BYTES = 4, 4 << 20


class _Tray:
    """Pinned memory, and the event that says when the card has read it."""

    def __init__(self) -> None:
        self.address = driver.create("cuMemHostAlloc", c_size_t(_TRAY_BYTES), 0)
        self.bytes = np.ctypeslib.as_array(ctypes.cast(self.address, POINTER(c_uint8)), (_TRAY_BYTES,))
        self.emptied = driver.create("cuEventCreate", _NO_TIMING)


class Copies:
    """Large uploads go through a few pinned trays in turn, so the host does not wait for earlier work."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._trays: Iterator[_Tray] | None = None
        self._lock = threading.Lock()

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        self._context.enter()
        if data.size > _SMALL:
            self._upload_by_trays(buffer, data)
        elif data.size:
            source = c_void_p(data.ctypes.data)
            self._start_upload(buffer.address, source, data.size)
            # The driver has taken its own copy of ordinary memory by now, but reads pinned memory later.
            if driver.library().cuPointerGetAttribute(byref(c_uint()), _MEMORY_TYPE, source) == 0:
                self._context.synchronize()

    def _upload_by_trays(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        with self._lock:
            self._trays = self._trays or itertools.cycle([_Tray() for _ in range(_TRAYS)])
            for start, tray in zip(range(0, data.size, _TRAY_BYTES), self._trays):
                part = data[start : start + _TRAY_BYTES]
                driver.call("cuEventSynchronize", tray.emptied)
                tray.bytes[: part.size] = part
                self._start_upload(buffer.address + start, tray.address, part.size)
                driver.call("cuEventRecord", tray.emptied, self._context.stream)

    def _start_upload(self, target: int, source: c_void_p, size: int) -> None:
        driver.call("cuMemcpyHtoDAsync_v2", c_void_p(target), source, c_size_t(size), self._context.stream)

    def download(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        self._context.enter()
        if data.size:
            target, source = c_void_p(data.ctypes.data), c_void_p(buffer.address)
            driver.call("cuMemcpyDtoHAsync_v2", target, source, c_size_t(data.size), self._context.stream)
        self._context.synchronize()
