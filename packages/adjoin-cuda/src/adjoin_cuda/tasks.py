"""A program's steps as the card runs them: launches of generated code, and calls to libraries."""

import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from typing import NamedTuple

from adjoin.backend import External, Program, Ref
from adjoin_cuda.codegen import Routine, Target, Work, generate

LibraryCall = Callable[[c_void_p, Sequence[int]], object]
"""An External's `call`: it gets the stream, and the address of each buffer."""


Part = tuple[Work, tuple[Ref, ...]]


@dataclass(frozen=True)
class Recipe:
    """The other kind of `call`: generated kernels, whose slots are the External's buffers."""

    stages: Sequence[Sequence[Part]]
    """Each stage follows the one before. Its parts are independent."""

    def __call__(self, buffers: Sequence[Ref]) -> list[list[Part]]:
        def placed(refs: Sequence[Ref]) -> tuple[Ref, ...]:
            return tuple(Ref(buffers[slot].slot, buffers[slot].offset + offset) for slot, offset in refs)

        return [[(work, placed(refs)) for work, refs in stage] for stage in self.stages]


class Task(NamedTuple):
    work: tuple[Routine, ...] | LibraryCall
    """Routines that share one launch, or a library's call."""
    buffers: tuple[Ref, ...]
    """Those of each routine in turn."""
    after: tuple[int, ...]


def expand(program: Program) -> Iterator[tuple[Work | External, tuple[Ref, ...], tuple[int, ...]]]:
    """The work, buffers and predecessors of each step, with recipes written out."""
    ends: list[tuple[int, ...]] = []
    count = 0
    for step in program.steps:
        after = tuple(end for earlier in step.after for end in ends[earlier])
        recipe = step.work.call if isinstance(step.work, External) else None
        for stage in recipe(step.buffers) if isinstance(recipe, Recipe) else [[(step.work, step.buffers)]]:
            yield from ((work, buffers, after) for work, buffers in stage)
            after, count = tuple(range(count, count + len(stage))), count + len(stage)
        ends.append(after)


def lower(program: Program, target: Target) -> list[Task]:
    @functools.cache  # an unrolled loop repeats its kernels
    def routines(work: Work) -> tuple[Routine]:
        return (generate(work, target, program.generic),)

    return [
        Task(work.call if isinstance(work, External) else routines(work), buffers, after)
        for work, buffers, after in expand(program)
    ]
