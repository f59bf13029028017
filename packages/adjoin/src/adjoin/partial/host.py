"""Running one step on the host. To a backend memory is only bytes, so this works for any dtype."""

from collections.abc import Sequence

import numpy as np

from adjoin.backend import Backend, Buffer, Integers, Kernel, Scatter, Step
from adjoin.backend.evaluator import run_kernel, run_scatter


def run_on_host(backend: Backend, step: Step, slots: Sequence[Buffer], sizes: Sequence[int]) -> None:
    work = step.work
    assert isinstance(work, Kernel | Scatter)
    buffers = [backend.offset(slots[slot], start) if start else slots[slot] for slot, start in step.buffers]
    rooms = [sizes[slot] - start for slot, start in step.buffers]
    copies = [np.empty(size, np.uint8) for size in _extents(work, rooms)]
    for buffer, copy in zip(buffers, copies):
        backend.download(buffer, copy)
    if isinstance(work, Kernel):
        run_kernel(work, copies)
    else:
        run_scatter(work, copies)
    for buffer, copy, written in zip(buffers, copies, step.written):
        if written:
            backend.upload(buffer, copy)


def _extents(work: Kernel | Scatter, rooms: Sequence[int]) -> list[int]:
    """How many bytes of each buffer the work may touch. `rooms` are those up to the end of its slot."""
    if isinstance(work, Scatter):
        row = work.batch * work.width * work.dtype.itemsize
        return [work.rows * row, work.batch * work.count * 8, work.count * row]
    extents = zip(Integers(work).extents(), work.buffers, rooms)
    return [min(extent * dtype.itemsize, room) for extent, dtype, room in extents]
