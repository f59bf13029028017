"""Getting memory from a device, and what happens when it has none."""

import gc
import weakref
from typing import Protocol

from adjoin.backend import Buffer
from adjoin.core.device import Device


class Spare(Protocol):
    """Memory that is kept only to save time."""

    device: Device

    def release(self) -> None: ...


spares: weakref.WeakSet[Spare] = weakref.WeakSet()


def allocate(device: Device, size: int) -> Buffer:
    """`size` bytes. Before it gives up, it frees all that it can."""
    try:
        return device.backend.allocate(size)
    except MemoryError:
        for spare in list(spares):
            if spare.device is device:
                spare.release()
        gc.collect()  # a caught error, for one, keeps the tensors of its frames in a cycle
    try:
        return device.backend.allocate(size)
    except MemoryError as error:
        used, _, cached = device.memory()
        raise MemoryError(
            f"{device} is out of memory: {size:,} bytes were asked for, with {used:,} in use and {cached:,} "
            "cached; try a smaller batch, aj.autocast or aj.checkpoint"
        ) from error
