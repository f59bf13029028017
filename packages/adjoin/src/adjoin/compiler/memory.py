"""The memory plan: arrays that do not outlive the program share one arena."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from adjoin.compiler.fusion import Task
from adjoin.compiler.stages import Array

BLOCK = 256
"""Arrays start on this boundary, which vendor libraries like."""


@dataclass(order=True)
class _Span:
    start: int
    end: int
    users: list[Task] = field(compare=False)
    """The tasks that used this memory last."""


class Arena:
    def __init__(self, slack: int) -> None:
        self.size = 0
        self.slack = slack
        self.offsets: dict[Array, int] = {}
        self._free: list[_Span] = []

    def take(self, array: Array) -> list[Task]:
        """Finds room for `array`, and gives the tasks that must finish before it is written."""
        size = _rounded(array)
        first, last = self._best_run(size) if self.size + size > self.slack else (len(self._free),) * 2
        run = self._free[first:last]
        start = self.offsets[array] = run[0].start if run else self.size
        self.size = max(self.size, start + size)
        rest = [_Span(start + size, run[-1].end, run[-1].users)] if run and run[-1].end > start + size else []
        self._free[first:last] = rest
        return [task for span in run for task in span.users]

    def _best_run(self, size: int) -> tuple[int, int]:
        """The start of the smallest hole that holds `size` bytes, else the hole at the arena's end."""
        free = self._free
        best: tuple[int, int] | None = None
        first = 0
        for i, span in enumerate(free):
            if i and free[i - 1].end != span.start:
                first = i
            length = span.end - free[first].start
            ends_hole = i + 1 == len(free) or free[i + 1].start != span.end
            if ends_hole and length >= size and (best is None or length < best[0]):
                best = length, first
        if best is None:
            return (first if free and free[-1].end == self.size else len(free)), len(free)
        first = best[1]
        return first, next(i for i in range(first, len(free)) if free[i].end - free[first].start >= size) + 1

    def release(self, array: Array, users: list[Task]) -> None:
        start = self.offsets[array]
        bisect.insort(self._free, _Span(start, start + _rounded(array), users))


def _rounded(array: Array) -> int:
    return -(-array.spec.nbytes // BLOCK) * BLOCK


def plan_memory(order: Sequence[Task], slack: int) -> Arena:
    """Places every array that has no slot. A task that reuses memory comes to wait for its last users."""
    users: dict[Array, dict[Task, None]] = {}
    for task in order:
        for array in [*task.reads, *task.writes]:
            if (root := array.root[0]).slot is None:
                users.setdefault(root, {})[task] = None
    last_used: dict[Task, list[Array]] = {}
    for root, tasks in users.items():
        last_used.setdefault(next(reversed(tasks)), []).append(root)

    arena = Arena(slack)
    waits: dict[Array, list[Task]] = {}
    for task in order:
        for array in task.writes:
            if (root := array.root[0]).slot is None:
                if root not in waits:
                    waits[root] = arena.take(root)
                task.after.update(dict.fromkeys(waits[root]))
        for root in last_used.get(task, ()):
            arena.release(root, list(users[root]))
    return arena
