"""Giving a steady address to arguments and results whose users a graph cannot cheaply update."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from adjoin.backend import Access, Expr, External, Kernel, Program, Ref, Step, Store, dtypes
from adjoin_cuda.tasks import Recipe

_MOST_PATCHES = 4
"""Updating a node costs the host about as much as launching the graph."""


def stage(program: Program, fixed: Collection[int]) -> Program:
    """`program` with a new slot, and copies in and out, for each moving slot that many steps use.

    Libraries' nodes are opaque, so a slot that they use is always staged.
    """
    users: dict[int, list[int]] = defaultdict(list)
    for i, step in enumerate(program.steps):
        for slot in {ref.slot for ref in step.buffers if ref.slot not in fixed}:
            users[slot].append(i)
    staged = [
        slot
        for slot, steps in users.items()
        if len(steps) > _MOST_PATCHES or any(_is_opaque(program.steps[i]) for i in steps)
    ]
    stand_in = {slot: len(program.sizes) + i for i, slot in enumerate(staged)}
    read = [slot for slot in staged if not _overwrites(program.steps[users[slot][0]], slot)]
    filled_by = {slot: i for i, slot in enumerate(read)}

    steps = [_copy(slot, stand_in[slot], program.sizes[slot], ()) for slot in read]
    writers: dict[int, list[int]] = defaultdict(list)
    for step in program.steps:
        for ref, written in zip(step.buffers, step.written):
            if written and ref.slot in stand_in:
                writers[ref.slot].append(len(steps))
        after = {i + len(read) for i in step.after} | {
            filled_by[s] for s, _ in step.buffers if s in filled_by
        }
        buffers = tuple(Ref(stand_in.get(slot, slot), offset) for slot, offset in step.buffers)
        steps.append(replace(step, buffers=buffers, after=tuple(sorted(after))))
    steps += [_copy(stand_in[slot], slot, program.sizes[slot], tuple(by)) for slot, by in writers.items()]
    return Program(
        tuple(steps), program.sizes + tuple(program.sizes[slot] for slot in staged), program.generic
    )


def _is_opaque(step: Step) -> bool:
    return isinstance(step.work, External) and not isinstance(step.work.call, Recipe)


def _overwrites(step: Step, slot: int) -> bool:
    """Whether what `slot` held before its first step cannot matter: libraries write only new results."""
    uses = [written for ref, written in zip(step.buffers, step.written) if ref.slot == slot]
    return isinstance(step.work, External) and all(uses)


def _copy(source: int, target: int, size: int, after: tuple[int, ...]) -> Step:
    dtype = next(each for each in (dtypes.uint32, dtypes.uint16, dtypes.uint8) if size % each.itemsize == 0)
    store = Store(Access(1, (1,)), Expr("load", dtype, attr=Access(0, (1,))))
    kernel = Kernel((size // dtype.itemsize,), (), (dtype, dtype), (store,))
    return Step(kernel, (Ref(source, 0), Ref(target, 0)), (False, True), after, "copy")
