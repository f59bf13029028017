"""The order of tasks, and which of them write in place.

An array may take over the memory of the one that it replaces, once every other reader of that one is done.
Where two tasks would wait for each other, one of them writes to new memory and pays for a copy.
"""

import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence

from adjoin.backend import External
from adjoin.compiler.emit import can_overwrite
from adjoin.compiler.fusion import CallTask, Group, Task, copy_task
from adjoin.compiler.stages import Array


def _wishes(
    tasks: Sequence[Task], updates: Mapping[Array, Array], results: Collection[Array]
) -> dict[Task, dict[Array, Array]]:
    """For each task, the arrays that it would like to store over others."""
    protected = {*results, *updates.values()}
    heirs: dict[Array, Array] = {}
    destinations: dict[Array, Array] = {}
    for old, new in updates.items():
        chain = [new]
        while chain[-1].base and chain[-1].base not in protected:
            chain.append(chain[-1].base)
        if chain[-1] is old:  # only these revisions may use the input's memory
            heirs.update(zip(chain[1:], chain))
        else:
            destinations[new] = old
    wishes: dict[Task, dict[Array, Array]] = {}
    taken: set[Array] = set()
    for task in reversed(tasks):  # so that the last of several revisions of one base gets it
        for array in task.writes:
            if array.parent or array.parts or len(array.writers) > 1:
                continue
            if base := array.base:
                spent = heirs[base] is array if base in heirs else base.slot is None and base not in protected
                if spent and not (base in taken or base.parent or base.parts or base in task.reads):
                    taken.add(base)
                    wishes.setdefault(task, {})[array] = base
            elif array in destinations:
                old = destinations[array]
                if can_overwrite(task, array, old) if isinstance(task, Group) else old not in task.reads:
                    wishes.setdefault(task, {})[array] = old
    return wishes


def _reusable(
    task: Task, kept: Collection[Array], replaces: Mapping[Array, Array], smallest: int
) -> Iterator[tuple[Array, Array]]:
    """The kernel's results, each with the temporaries that it could take the place of."""
    if not isinstance(task, Group):
        return
    for old in task.reads:
        is_whole = not old.parts and (old.parent is None or old in replaces)
        if is_whole and old not in kept and old.root[0].slot is None and old.spec.nbytes >= smallest:
            for new in task.writes:
                is_alike = (new.spec.dtype, new.spec.size) == (old.spec.dtype, old.spec.size)
                is_free = not (new.parent or new.parts or new.base) and len(new.writers) == 1
                if is_alike and is_free and can_overwrite(task, new, old):
                    yield new, old


def _is_urgent(task: Task) -> bool:
    return isinstance(task, CallTask) and isinstance(task.call.work, External) and task.call.work.urgent


def schedule(
    tasks: Sequence[Task], updates: Mapping[Array, Array], results: Collection[Array], smallest: int
) -> tuple[list[Task], dict[Array, Array]]:
    """The tasks in order, with any copies that they need, and what each in-place array replaces.

    `updates` maps inputs to their new contents. `results` must outlive the program. A temporary is written
    over by its last reader only if it has at least `smallest` bytes.
    """
    wishes = _wishes(tasks, updates, results)
    kept = {*results, *updates.values()}
    readers: dict[Array, list[Task]] = {}
    for task in tasks:
        for array in [*task.reads, *[array.base for array in task.writes if array.base]]:
            readers.setdefault(array, []).append(task)
    waits = {
        task: {
            reader: None for old in wished.values() for reader in readers.get(old, ()) if reader is not task
        }
        for task, wished in wishes.items()
    }
    number = {task: i for i, task in enumerate(tasks)}
    missing = {task: {*task.after, *waits.get(task, ())} for task in tasks}
    followers: dict[Task, list[Task]] = {task: [] for task in tasks}
    for task in tasks:
        for earlier in missing[task]:
            followers[earlier].append(task)

    urgent = {each for task in tasks if _is_urgent(task) for each in (task, *task.after)}

    def urgency(task: Task) -> tuple[bool, int]:
        # A task that needs no new memory can only free some, so it goes as soon as it can.
        return task not in urgent and len(wishes.get(task, ())) < len(task.writes), number[task]

    ready = sorted(urgency(task) for task in tasks if not missing[task])
    order: list[Task] = []
    replaces: dict[Array, Array] = {}
    unfinished = iter(tasks)
    while missing:
        # With nothing ready, the first unfinished task has all that it needs but the right to overwrite.
        task = tasks[heapq.heappop(ready)[1]] if ready else next(t for t in unfinished if t in missing)
        del missing[task]
        taken = set()
        for new, old in [*wishes.get(task, {}).items(), *_reusable(task, kept, replaces, smallest)]:
            others = [reader for reader in readers.get(old, ()) if reader is not task]
            if new not in replaces and old not in taken and not any(reader in missing for reader in others):
                new.parent, replaces[new] = (old, 0), old
                task.after.update(dict.fromkeys(others))
                taken.add(old)
        for array in task.writes:
            if array.base and array not in replaces:
                order.append(copy_task(array, array.base, "copy before assignment"))
                order[-1].after, task.after = task.after, {order[-1]: None}
        order.append(task)
        for follower in followers[task]:
            if follower in missing:
                missing[follower].discard(task)
                if not missing[follower]:
                    heapq.heappush(ready, urgency(follower))
    return order + _write_backs(order, updates), replaces


def _write_backs(order: Sequence[Task], updates: Mapping[Array, Array]) -> list[Task]:
    """Copies for the updates that could not be made in place."""
    pending = {old: new for old, new in updates.items() if new.root[0] is not old and new.spec.size}
    users: dict[Array, dict[Task, None]] = {}
    for task in order if pending else ():
        for array in [*task.reads, *task.writes]:
            users.setdefault(array.root[0], {})[task] = None
    copies: list[Task] = []
    for old, new in pending.items():
        copies.append(copy_task(old, new, "write back"))
        copies[-1].after = users.get(old, {}) | users.get(new.root[0], {})
    return copies
