"""Fusion beyond the plain IR, for backends that welcome it: whole kernels move into earlier ones.

A short sum down columns, such as a part of a bias's gradient, becomes a `tally` of a kernel that goes along
the rows. A kernel that combines a few slices of a product, such as a cell's gates, becomes the epilogue of
one `dot` for each slice.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from adjoin.backend import Expr, Kernel
from adjoin.compiler.emit import emit, settle
from adjoin.compiler.fusion import Group, Task, align, counts_to, cuts_of, nested
from adjoin.compiler.index import Digit, Index, combine, unused
from adjoin.compiler.stages import Evaluation, Stage

_LOOK_BACK = 32
_MOST_SLICES = 4


def absorb(tasks: Sequence[Task], max_buffers: int, welcomes: Callable[[Kernel], bool]) -> list[Task]:
    """`tasks`, which are in order and settled, less those that have moved into earlier ones."""
    hosts: dict[Task, Group] = {}
    readers = Counter(array for task in tasks for array in task.reads)
    for i, task in enumerate(tasks):
        task.after = {hosts.get(earlier, earlier): None for earlier in task.after}
        recent = (tasks[j] for j in reversed(range(i)[-_LOOK_BACK:]) if tasks[j] not in hosts)
        for host, merged in _mergers(task, recent):
            # The backend must see the kernel as it will get it, without the stores that only `task` read.
            needed = {
                array for array in host.writes if array.pinned or readers[array] > (array in task.reads)
            }
            settle(merged, needed | task.writes.keys())
            if len(merged.reads | merged.writes) <= max_buffers and welcomes(emit(merged, {})[0]):
                readers.subtract(task.reads.keys() & (host.reads | host.writes))
                vars(host).update(vars(merged))
                hosts[task] = host
                break
    return [task for task in tasks if task not in hosts]


def _mergers(guest: Task, recent: Iterable[Task]) -> Iterator[tuple[Group, Group]]:
    """Groups that could do `guest` as well, each with what it would become."""
    if not isinstance(guest, Group) or any(
        stage.after or stage.target.source.base for stage, _ in guest.stages
    ):
        return
    is_tally = all(stage.passes_by for stage, _ in guest.stages)
    for host in recent if is_tally else guest.after if guest.kept is None else ():
        others = [task for task in guest.after if task is not host]
        if (
            not isinstance(host, Group)
            or host.kept is None
            or any(t.position >= host.position for t in others)
        ):
            continue
        if merged := (_with_tallies if is_tally else _in_slices)(host, guest):
            merged.after, merged.labels = host.after | dict.fromkeys(others), host.labels | guest.labels
            merged.reads = host.reads | {array: None for array in guest.reads if array not in host.writes}
            merged.stages = []  # it takes no more slices
            yield host, merged


def _with_tallies(host: Group, sums: Group) -> Group | None:
    merged = copy.copy(host)
    merged.stores, merged.cuts, merged.writes = dict(host.stores), set(host.cuts), host.writes | sums.writes
    return merged if all(_add_tally(merged, host, stage) for stage, _ in sums.stages) else None


def _add_tally(merged: Group, host: Group, stage: Stage) -> bool:
    size = math.prod(stage.shape)
    theirs = host.loads | {place.array: place.at for place in host.stores}
    loads = Evaluation(stage, Index.counter(size)).loads
    shared = next((x for x in loads if x.array in theirs and unused(x.at.digits, size) == ()), None)
    counter = shared and align(shared.at, size, theirs[shared.array], host)
    if counter is None or not counts_to(counter, size):
        return False
    # It must run at every point of a reduction, or at every result of a product.
    left, terms = unused(counter.digits, host.size), divmod(counter, stage.length)[1]
    if left != (unused(host.kept or (), host.size) if host.product else ()) or len(terms.digits) != 1:
        return False
    evaluation = Evaluation(stage, counter)
    merged.cuts |= cuts_of(stage, counter, evaluation)
    if not nested(merged.cuts) or evaluation.target.at.computed or not _is_at_hand(evaluation, host):
        return False
    total = evaluation.value
    merged.stores[evaluation.target] = Expr("tally", total.dtype, total.args, terms.digits[0])
    return True


def _is_at_hand(evaluation: Evaluation, group: Group) -> bool:
    """Whether all that it needs from `group` is made at the same point."""
    arrays = [place.holder() for place in evaluation.loads if place not in group.stores]
    for array in arrays:
        arrays += array.parts
    return not any(array in group.writes for array in arrays)


def _in_slices(host: Group, guest: Group) -> Group | None:
    if not host.product or not host.stages:
        return None
    product = host.stages[0][0]
    inner, results = product.length, host.size // product.length
    slices, columns = results // guest.size, [1, *(n for n in product.target.spec.shape if n > 1)][-1]
    shared = next((array for array in guest.loads if array in host.writes), None)
    if shared is None or not 1 < slices <= _MOST_SLICES or results % guest.size or columns % slices:
        return None

    merged, length = Group(0, host.size // slices, product=True), columns // slices * inner
    merged.position, merged.depth = host.position, host.depth
    row, within = divmod(Index.counter(merged.size), length)
    for number in range(slices):
        if not _add_all(merged, host, combine([row, within], [slices * length, 1], number * length)):
            return None
    stored = next(place.at for place in merged.stores if place.array is shared)
    counter = align(guest.loads[shared], guest.size, stored, merged)
    is_epilogue = counter and unused(counter.digits, merged.size) == (Digit(1, inner),)
    if counter and is_epilogue and counts_to(counter, guest.size) and _add_all(merged, guest, counter):
        return merged
    return None


def _add_all(merged: Group, group: Group, counter: Index) -> bool:
    """Adds the stages of `group`, whose points `counter` numbers."""
    for stage, old in group.stages:
        digits = [divmod(divmod(counter, digit.unit)[0], digit.size)[1] for digit in old.digits]
        new = combine(digits, [digit.weight for digit in old.digits])
        evaluation = Evaluation(stage, new)
        if new.computed or evaluation.target.at.computed or not _is_at_hand(evaluation, merged):
            return False
        merged.add(stage, new, evaluation)
    return nested(merged.cuts)
