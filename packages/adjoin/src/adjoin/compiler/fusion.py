"""Fusion: stages that visit the same elements share a kernel.

Stages are taken in order. Each tries to join a group that writes or reads one of its inputs, by numbering its
own points with the group's counter so that the two accesses coincide. It joins only if every value that it
needs from the group is then made at the very same point, so a wrong guess costs a kernel, never a result.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from fractions import Fraction

from adjoin.backend import Expr
from adjoin.compiler.index import Digit, Index, combine, unused
from adjoin.compiler.stages import Address, Array, Call, Evaluation, Stage, load

MAX_COST = 1500
MAX_MOVED = 32
"""The most tasks to bring forward so that a stage can join an earlier group."""
MAX_TRIES = 6
WORTH_WAITING = 2**19
"""The bytes of memory traffic that fusion must save for it to hold work back."""


class Task:
    """One step of the program to be."""

    def __init__(self, position: int) -> None:
        self.position: int | Fraction = position
        """Greater than that of any task in `after`."""
        self.after: dict[Task, None] = {}
        self.depth = 0
        """About how many tasks must run one after another before it."""
        self.reads: dict[Array, None] = {}
        self.writes: dict[Array, None] = {}
        self.labels: dict[str, None] = {}


class CallTask(Task):
    def __init__(self, position: int, call: Call) -> None:
        super().__init__(position)
        self.call = call
        self.reads = dict.fromkeys(value.source for value in call.inputs)
        self.writes = dict.fromkeys(value.source for value in call.outputs)
        self.labels = {call.label: None}


class Group(Task):
    """Stages that run as one kernel over `size` points."""

    def __init__(self, position: int, size: int, product: bool = False) -> None:
        super().__init__(position)
        self.size = size
        self.product = product
        self.kept: tuple[Digit, ...] | None = None
        """The digits that its reductions keep, once it has one."""
        self.cuts = {1, size}
        """Where the counter must be cut into axes. Each divides the next."""
        self.stages: list[tuple[Stage, Index]] = []
        """Each with the numbering of its points."""
        self.stores: dict[Address, Expr] = {}
        self.loads: dict[Array, Index] = {}
        self.cost = 0
        self.hosts = True
        """Whether it may store at every point."""
        self.is_host = False
        """Whether it may have to."""

    def add(self, stage: Stage, counter: Index, evaluation: Evaluation) -> None:
        if stage.length > 1:
            self.kept = _kept(stage, counter, self.size)
        self.stages.append((stage, counter))
        self.hosts &= stage.hosts
        self.is_host |= stage.length == 1 and math.prod(stage.shape) == self.size
        self.cuts |= cuts_of(stage, counter, evaluation)
        self.stores[evaluation.target] = evaluation.value
        self.writes[evaluation.target.array] = None
        for array, at in evaluation.loads:
            self.loads.setdefault(array, at)
            if array not in self.writes:
                self.reads[array] = None
        self.labels.update(evaluation.labels)
        self.cost += stage.cost + 1

    def accepts(self, stage: Stage, counter: Index) -> bool:
        """Whether a stage numbered by `counter` runs at all points, or once for each reduced result."""
        left = unused(counter.digits, self.size)
        if left is None or not counts_to(counter, math.prod(stage.shape)):
            return False
        if left:
            return stage.length == 1 and unused(left, self.size) == self.kept
        if stage.length == 1:
            return self.hosts
        kept = _kept(stage, counter, self.size)
        fits = kept is not None and self.kept in (None, kept)
        return fits and not self.product and (stage.hosts or not self.is_host)


def _kept(stage: Stage, counter: Index, size: int) -> tuple[Digit, ...] | None:
    reduced = divmod(counter, stage.length)[1]
    return None if reduced.computed else unused(reduced.digits, size)


def cuts_of(stage: Stage, counter: Index, evaluation: Evaluation) -> set[int]:
    """Where a stage needs the counter to be cut into axes."""
    linear = [evaluation.target.at, divmod(counter, stage.length)[1]]
    linear += [at for _, at in evaluation.loads] if stage.product else []
    return {cut for index in linear for unit, size, _ in index.digits for cut in (unit, unit * size)}


def nested(cuts: Iterable[int]) -> bool:
    return all(high % low == 0 for low, high in itertools.pairwise(sorted(cuts)))


def counts_to(index: Index, size: int) -> bool:
    """Whether `index` takes each value of `range(size)` once as its digits run."""
    reached = 1
    for digit in sorted(index.digits, key=lambda digit: digit.weight):
        if digit.weight != reached:
            return False
        reached *= digit.size
    return reached == size and not index.computed and not index.constant


def align(own: Index, size: int, theirs: Index, group: Group) -> Index | None:
    """The numbering of a stage's `size` points under which its access `own` follows the group's `theirs`."""
    own_left, their_left = unused(own.digits, size), unused(theirs.digits, group.size)
    if own.computed or theirs.computed or own_left is None or their_left is None:
        return None
    parts, units = [], []
    # Digits that neither access uses are paired off as well: the stage then broadcasts as the group does.
    for digits, rest in ((own.digits, Index(theirs.digits)), (own_left, Index(their_left))):
        for digit in sorted(digits, key=lambda digit: -digit.weight):
            if digit.weight < 0:
                return None
            part, rest = divmod(rest, digit.weight)
            parts.append(part)
            units.append(digit.unit)
    return combine(parts, units)


class _Fuser:
    def __init__(self, max_buffers: int) -> None:
        self.max_buffers = max_buffers
        self.tasks: list[Task] = []
        self.task_of: dict[Stage | Call, Task] = {}
        self.readers: dict[Array, list[Group]] = {}
        self.finishers: dict[tuple[Task, int, int], Group] = {}
        """For a group of partial reductions, the latest group that combines some of them."""

    def producers(self, arrays: Iterable[Array]) -> dict[Task, None]:
        found: dict[Task, None] = {}
        stack = list(arrays)
        while stack:
            array = stack.pop()
            found.update((self.task_of[writer], None) for writer in array.writers)
            stack += array.parts
        return found

    def add_call(self, call: Call) -> None:
        task = self.task_of[call] = CallTask(len(self.tasks), call)
        task.after = self.producers([*task.reads, *[array.base for array in task.writes if array.base]])
        task.depth = _depth(task.after)
        self.tasks.append(task)

    def add_stage(self, stage: Stage) -> None:
        size, base = math.prod(stage.shape), stage.target.source.base
        counter = Index.counter(size)
        evaluation = Evaluation(stage, counter)
        after = self.producers([place.holder() for place in evaluation.loads] + ([base] if base else []))
        if stage.after:
            after[self.task_of[stage.after]] = None
        alone = stage.product or base is not None
        joined = None if alone else self.join(stage, evaluation, after)
        if joined:
            group, counter, evaluation = joined
        else:
            group = Group(len(self.tasks), size, stage.product)
            self.tasks.append(group)
        group.add(stage, counter, evaluation)
        if base:
            group.cost = MAX_COST  # it may have to wait for the base's readers, and would hold others up
        group.after.update((task, None) for task in after if task is not group)
        group.depth = _depth(group.after)
        self.task_of[stage] = group
        for array, _ in evaluation.loads:
            readers = self.readers.setdefault(array, [])
            if group not in readers[-2:]:
                readers.append(group)
        for task in after:
            if isinstance(task, Group) and task.kept is not None and not task.product and task is not group:
                self.finishers[task, size, stage.length] = group

    def candidates(
        self, stage: Stage, own: Evaluation, after: Collection[Task]
    ) -> Iterator[tuple[Group, Index | None]]:
        """Groups to try, the most profitable first, each with a numbering of the stage's points."""
        size = math.prod(stage.shape)
        loads = sorted(own.loads, key=lambda place: -_bytes(place))
        groups = sorted((task for task in after if isinstance(task, Group)), key=lambda task: -task.position)

        def pays(group: Group, shared: Address) -> bool:
            """To save little, neither the stage nor the group should come to wait for the other's inputs."""
            depth = _depth(task for task in after if task is not group)
            on_time = (group.product or depth <= group.depth) if group in after else depth == group.depth
            return on_time or _bytes(shared) >= WORTH_WAITING

        for group in groups[:MAX_TRIES]:
            shared = next((place for place in loads if place.array in group.writes), None)
            if shared and pays(group, shared):
                stored = next(place.at for place in group.stores if place.array is shared.array)
                yield group, align(shared.at, size, stored, group)
        for shared in loads[:MAX_TRIES]:
            if unused(shared.at.digits, size) == ():
                for group in reversed(self.readers.get(shared.array, [])[-2:]):
                    if pays(group, shared):
                        yield group, align(shared.at, size, group.loads[shared.array], group)
        for producer in groups[:MAX_TRIES]:
            if sibling := self.finishers.get((producer, size, stage.length)):
                yield sibling, Index.counter(size)

    def join(
        self, stage: Stage, own: Evaluation, after: dict[Task, None]
    ) -> tuple[Group, Index, Evaluation] | None:
        for group, counter in self.candidates(stage, own, after):
            if counter is None or group.cost + stage.cost > MAX_COST or not group.accepts(stage, counter):
                continue
            arrays = {*group.reads, *group.writes, own.target.array, *(array for array, _ in own.loads)}
            if len(arrays) > self.max_buffers or (stage.after and self.task_of[stage.after] is group):
                continue
            evaluation = (
                own if counter == Index.counter(math.prod(stage.shape)) else Evaluation(stage, counter)
            )
            if evaluation.target.at.computed or not nested(group.cuts | cuts_of(stage, counter, evaluation)):
                continue
            if all(self.available(place, group) for place in evaluation.loads) and _bring_before(
                group, after
            ):
                return group, counter, evaluation
        return None

    def available(self, place: Address, group: Group) -> bool:
        """Whether an element is made before the group runs, or by the group at the point that reads it."""
        return place in group.stores or group not in self.producers([place.holder()])


def _bytes(place: Address) -> int:
    return math.prod(digit.size for digit in place.at.digits) * place.array.spec.dtype.itemsize


def _depth(after: Iterable[Task]) -> int:
    return max([task.depth + 1 for task in after], default=0)


def _bring_before(group: Group, tasks: Iterable[Task]) -> bool:
    """Moves `tasks` before `group` in the order, unless one of them depends on it."""
    late: dict[Task, None] = {}
    stack = [task for task in tasks if task is not group and task.position >= group.position]
    while stack:
        task = stack.pop()
        if task is group or len(late) > MAX_MOVED:
            return False
        if task not in late:
            late[task] = None
            stack += [earlier for earlier in task.after if earlier.position >= group.position]
    for task in sorted(late, key=lambda task: task.position):
        low = max([group.position - 1, *[earlier.position for earlier in task.after]])
        task.position = Fraction(low + group.position, 2)
    return True


def fuse(work: Sequence[Stage | Call], max_buffers: int) -> list[Task]:
    """The tasks that do `work`, in a valid order."""
    fuser = _Fuser(max_buffers)
    for item in work:
        if isinstance(item, Call):
            fuser.add_call(item)
        else:
            fuser.add_stage(item)
    return sorted(fuser.tasks, key=lambda task: task.position)


def copy_task(target: Array, source: Array, label: str) -> Group:
    """A kernel that copies one array to another, byte for byte."""
    group = Group(0, source.spec.size)
    at = Index.counter(group.size)
    group.stores[Address(target, at)] = load(Address(source, at))
    group.reads, group.writes, group.labels = {source: None}, {target: None}, {label: None}
    return group
