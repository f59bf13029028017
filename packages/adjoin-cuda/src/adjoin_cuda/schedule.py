"""The shape of a graph: which tasks share a launch, which edges are needed, and the order of the nodes."""

from collections.abc import Hashable, Sequence

from adjoin_cuda.codegen import Routine
from adjoin_cuda.tasks import Task

_WINDOW = 4096
"""How far back, in tasks, implied edges are looked for."""
_QUEUES = 4
_SMALL = 512
"""The most blocks in a kernel that may share a launch."""
_MOST_POINTERS = 500
"""In a shared launch, whose arguments are copied whole whenever one of them moves."""
_MOST_CODE = 60_000
"""The characters of source in a shared launch, which is compiled by one thread."""


def arrange(tasks: Sequence[Task]) -> list[Task]:
    merged = without_implied_edges(merge_siblings(without_implied_edges(tasks)))
    return without_implied_edges(on_few_queues(urgent_first(merged)))


def without_implied_edges(tasks: Sequence[Task]) -> list[Task]:
    """`tasks`, less the edges that follow from others. Each edge costs time in every launch."""
    ancestors: list[int] = []  # bit d stands for the task d places earlier
    reduced = []
    for i, task in enumerate(tasks):
        reached, direct = 0, []
        for earlier in sorted(set(task.after), reverse=True):
            if not reached >> (i - earlier) & 1:
                direct.append(earlier)
                if i - earlier < _WINDOW:
                    reached |= (ancestors[earlier] | 1) << (i - earlier)
        ancestors.append(reached & ((1 << _WINDOW) - 1))
        reduced.append(task._replace(after=tuple(direct)))
    return reduced


def _followers(tasks: Sequence[Task]) -> list[list[int]]:
    followers: list[list[int]] = [[] for _ in tasks]
    for i, task in enumerate(tasks):
        for earlier in task.after:
            followers[earlier].append(i)
    return followers


class _Merger:
    """Tasks that become one."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.members: list[Task] = []
        self._bodies: dict[str, int] = {}
        self._code = self._pointers = 0

    def admits(self, routine: Routine, task: Task) -> bool:
        """Makes room for `task`, if there is any."""
        code = self._code + len(routine.body) * (routine.body not in self._bodies)
        if self._bodies and (code > _MOST_CODE or self._pointers + len(task.buffers) > _MOST_POINTERS):
            return False
        self._bodies.setdefault(routine.body, len(self._bodies))
        self._code, self._pointers = code, self._pointers + len(task.buffers)
        return True

    def task(self) -> Task:
        if len(self.members) == 1:
            return self.members[0]
        # Equal routines share their code only as neighbours.
        pairs = [(task.work[0], task.buffers) for task in self.members if isinstance(task.work, tuple)]
        pairs.sort(key=lambda pair: self._bodies[pair[0].body])
        buffers = tuple(ref for _, own in pairs for ref in own)
        return Task(tuple(routine for routine, _ in pairs), buffers, self.members[0].after)


def merge_siblings(tasks: Sequence[Task]) -> list[Task]:
    """Gives one launch to small kernels that follow the same tasks and precede the same.

    So none is held up. Those that follow nothing, such as casts of weights, share one whatever they precede.
    """
    mergers: list[_Merger] = []
    filling: dict[Hashable, _Merger] = {}
    numbers: list[int] = []
    for task, followers in zip(tasks, _followers(tasks)):
        merger = _Merger(len(mergers))
        if isinstance(task.work, tuple) and (routine := task.work[0]).blocks <= _SMALL and not routine.maps:
            key = (task.after, tuple(followers) if task.after else (), routine.threads)
            if key in filling and filling[key].admits(routine, task):
                merger = filling[key]
            elif merger.admits(routine, task):
                filling[key] = merger
        if not merger.members:
            mergers.append(merger)
        merger.members.append(task._replace(after=tuple(numbers[earlier] for earlier in task.after)))
        numbers.append(merger.number)
    return [merger.task() for merger in mergers]


def urgent_first(tasks: Sequence[Task]) -> list[Task]:
    """`tasks` level by level, the longest paths first. The driver runs a node's first follower soonest."""
    depths: list[int] = []
    for task in tasks:
        depths.append(max((depths[earlier] + 1 for earlier in task.after), default=0))
    heights = [0] * len(tasks)
    for i in reversed(range(len(tasks))):
        for earlier in tasks[i].after:
            heights[earlier] = max(heights[earlier], heights[i] + 1)
    order = sorted(range(len(tasks)), key=lambda i: (depths[i], -heights[i]))
    places = {old: new for new, old in enumerate(order)}
    return [
        tasks[i]._replace(after=tuple(sorted((places[e] for e in tasks[i].after), reverse=True)))
        for i in order
    ]


def on_few_queues(tasks: Sequence[Task]) -> list[Task]:
    """`tasks` with edges added so that they form a few chains.

    The driver gives each chain a queue, and launching a graph costs the host time for every queue.
    """
    lasts: list[int] = []  # the last task of each chain
    chained = []
    for i, task in enumerate(tasks):
        chain = next((chain for chain, last in enumerate(lasts) if last in task.after), len(lasts))
        if chain == _QUEUES:  # the first chain is the longest path, so nothing else joins it
            chain = min(range(1, _QUEUES), key=lasts.__getitem__, default=0)
        chained.append(task._replace(after=(*task.after, *lasts[chain : chain + 1])))
        lasts[chain : chain + 1] = [i]
    return chained
