"""Remembering what users' code gave, for as long as the Python data that it read stays the same."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from adjoin.core.caches import BoundedCache
from adjoin.core.modes import modes, unwatched
from adjoin.jit.guard import Guard
from adjoin.jit.snapshot import Snapshot
from adjoin.jit.watch import Watch

T = TypeVar("T")


@dataclass
class _Entry(Generic[T]):
    result: T
    guard: Guard
    shown_to: Callable[[], object] = lambda: None
    """The last tracer in whose sight the code ran."""


class Memo(Generic[T]):
    def __init__(self) -> None:
        self._entries: BoundedCache[_Entry[T]] = BoundedCache(1024)

    def get(self, key: Hashable, root: Any, compute: Callable[[], T]) -> T:
        """What `compute` gives for this key. The user's code that it runs is reached from `root`."""
        if modes.tracer is None:
            return self._entry(key, root, compute).result
        with unwatched():
            entry = self._entry(key, root, compute)
        if entry.shown_to() is not modes.tracer:  # a compiled function must see what the code reads
            entry.shown_to = weakref.ref(modes.tracer)
            compute()
        return entry.result

    def _entry(self, key: Hashable, root: Any, compute: Callable[[], T]) -> _Entry[T]:
        entry = self._entries.get(key)
        if entry is None or not entry.guard.holds(()):
            watch = Watch({root.__name__: root})
            result = watch.run(compute)
            guard = Guard(Snapshot(watch.roots, watch.snapshot.reach), (), ())
            entry = self._entries.store(key, _Entry(result, guard))
        return entry
