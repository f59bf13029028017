"""Getting memory from a device, and what happens when it has none."""

import gc
import weakref
from collections.abc import Mapping
from typing import Protocol

from adjoin.backend import Buffer, NoRoomError, Program, Run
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
        _make_room(device)
    try:
        return device.backend.allocate(size)
    except MemoryError as error:
        raise _out_of_memory(device, f"{size:,} bytes were asked for") from error


def link_with_room(device: Device, program: Program, fixed: Mapping[int, Buffer]) -> Run:
    """As `allocate`, for the memory that the backend takes for a program."""
    try:
        return device.backend.link(program, fixed)
    except NoRoomError:
        _make_room(device)
    try:
        return device.backend.link(program, fixed)
    except NoRoomError as error:
        raise _out_of_memory(device, str(error)) from error


def _make_room(device: Device) -> None:
    for spare in list(spares):
        if spare.device is device:
            spare.release()
    gc.collect()  # a caught error, for one, keeps the tensors of its frames in a cycle


def _out_of_memory(device: Device, cause: str) -> MemoryError:
    used, _, cached = device.memory()
    return MemoryError(
        f"{device} is out of memory: {cause}, with {used:,} in use and {cached:,} cached; "
        "try a smaller batch, aj.autocast or aj.checkpoint"
    )
