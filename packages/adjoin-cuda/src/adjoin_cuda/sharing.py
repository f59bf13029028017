"""Sharing the card's memory with libraries that work on other streams.

A hand-over puts the two streams in order with an event, and the host does not wait. Giving memory back does
wait: its owner will reuse it at once, and DLPack has no way to say what still reads it.
"""

from ctypes import byref, c_void_p

from adjoin.backend import Sharing
from adjoin_cuda import driver
from adjoin_cuda.context import Context
from adjoin_cuda.memory import Buffer

_CUDA = 2  # DLDeviceType
_UNORDERED, _LEGACY_STREAM = -1, 1  # DLPack's numbers for default streams are the driver's handles too
_NO_TIMING = 2  # CUevent_flags


class CudaSharing(Sharing):
    def __init__(self, context: Context, index: int) -> None:
        self.device = _CUDA, index
        self._context = context
        context.enter()
        self._primary = driver.create("cuCtxGetCurrent")
        self._driver = driver.library()
        self._late: list[object] = []

    def stream(self) -> int | None:
        self._context.enter()  # PyTorch exports only from the current card
        return self._context.stream.value

    def lend(self, buffer: Buffer, stream: int | None, loan: object) -> tuple[int, object]:
        if stream is not None and (not isinstance(stream, int) or stream < _UNORDERED):
            raise ValueError(f"__dlpack__: stream must be None, -1 or a stream's address, not {stream!r}")
        self._context.enter()
        if stream != _UNORDERED:
            event = driver.create("cuEventCreate", _NO_TIMING)
            try:
                driver.call("cuEventRecord", event, self._context.stream)
                driver.call("cuStreamWaitEvent", c_void_p(stream or _LEGACY_STREAM), event, 0)
            finally:
                driver.call("cuEventDestroy_v2", event)
        return buffer.address, _InUse(self, loan, lent=True)

    def borrow(self, address: int, size: int, owner: object) -> Buffer:
        return Buffer(address, _InUse(self, owner, lent=False))

    def outlast_work(self, held: object, lent: bool) -> None:
        """Keeps `held` until our stream is done, or if it was `lent`, until every stream is.

        The borrower may have used any stream, and destroyed it since. This runs wherever a reference is
        dropped, so it leaves the thread's card as it was, and any error for the next call to report.
        """
        context = self._context
        # Waiting would break a capture, which may be this very thread's. The next release sees to it.
        if context.forked or not context.capture_lock.acquire(blocking=False):
            self._late.append(held)
            return
        try:
            late = len(self._late)
            self._driver.cuCtxPushCurrent_v2(self._primary)
            if lent or late:
                self._driver.cuCtxSynchronize()
            else:
                self._driver.cuStreamSynchronize(context.stream)
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))
            done = [self._late.pop(0) for _ in range(late)]
        finally:
            context.capture_lock.release()
        done.clear()  # outside the lock, since this may release more


class _InUse:
    """Holds what keeps shared memory valid, and lets go only when the card has finished with it."""

    def __init__(self, sharing: CudaSharing, held: object, lent: bool) -> None:
        self.sharing, self.held, self.lent = sharing, held, lent

    def __del__(self) -> None:
        self.sharing.outlast_work(self.held, self.lent)
