"""Sharing the card's memory with libraries that work on other streams.

A hand-over puts the two streams in order with an event, and the host does not wait. Giving memory back does
wait: its owner will reuse it at once, and DLPack has no way to say what still reads it.
"""

from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_void_p
from functools import partial
from itertools import chain, compress, filterfalse
from operator import attrgetter, call

from adjoin.backend import Finalized, Sharing
from adjoin_cuda import driver
from adjoin_cuda.context import Context
from adjoin_cuda.memory import Buffer

_CUDA = 2  # DLDeviceType
_UNORDERED, _LEGACY_STREAM = -1, 1  # DLPack's numbers for default streams are the driver's handles too
_NO_TIMING = 2  # CUevent_flags

Step = Callable[[], object]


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
        return buffer.address, self._outlast_work(loan, lent=True)

    def borrow(self, address: int, size: int, owner: object) -> Buffer:
        return Buffer(address, self._outlast_work(owner, lent=False))

    def _outlast_work(self, held: object, lent: bool) -> Finalized:
        """Keeps `held`. When dropped, it waits for our stream, or if `held` was `lent`, for every stream.

        The borrower may have used any stream, and destroyed it since. This runs wherever a reference is
        dropped, so it leaves the thread's card as it was, and any error for the next call to report.
        Its steps are C functions and lazy iterators, as `Finalized` needs.
        """
        context, cuda, lock = self._context, self._driver, self._context.capture_lock
        own, late = [held], list[object]()
        # Waiting would break a capture, which may be this very thread's. The next release sees to it.
        unforked = filterfalse(attrgetter("forked"), [context])
        locked = map(call, compress([partial(lock.acquire, blocking=False)], unforked))
        waiting: Iterator[Step] = chain(
            [partial(late.extend, self._late), self._late.clear],
            [partial(cuda.cuCtxPushCurrent_v2, self._primary)],
            [partial(cuda.cuStreamSynchronize, context.stream)],
            _only_if([lent or late], [cuda.cuCtxSynchronize]),
            [partial(cuda.cuCtxPopCurrent_v2, byref(c_void_p())), lock.release],
            [late.clear, own.clear],  # outside the lock, since these may release more
        )
        steps: Iterator[Step] = chain(_only_if(locked, waiting), [partial(self._late.extend, own)])
        holder = Finalized()
        holder.finalizer = partial(list, map(call, steps))
        return holder


def _only_if(condition: Iterable[object], steps: Iterable[Step]) -> Iterator[Step]:
    """`steps`, if `condition` gives a value that is true by the time that they are reached."""
    return chain.from_iterable(compress([steps], condition))
