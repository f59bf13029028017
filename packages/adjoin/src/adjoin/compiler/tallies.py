"""Moving short sums down columns, such as a part of a bias's gradient, into kernels that go along the rows.

Such a sum moves as many bytes as the kernel that made its terms. As a `tally` of that kernel, it moves none.
"""

import copy
import math
from collections.abc import Callable, Sequence

from adjoin.backend import Expr, Kernel
from adjoin.compiler.emit import emit, settle
from adjoin.compiler.fusion import Group, Task, align, counts_to, cuts_of, nested
from adjoin.compiler.index import Index, unused
from adjoin.compiler.stages import Evaluation, Stage


def tally(tasks: Sequence[Task], max_buffers: int, accepts: Callable[[Kernel], bool]) -> list[Task]:
    """`tasks`, which are in order and settled, less those that have moved into earlier ones."""
    hosts: dict[Task, Group] = {}
    for i, task in enumerate(tasks):
        task.after = {hosts.get(earlier, earlier): None for earlier in task.after}
        if isinstance(task, Group) and all(stage.passes_by for stage in task.stages):
            for host in reversed(tasks[max(i - 32, 0) : i]):
                if isinstance(host, Group) and host not in hosts and (merged := _merged(host, task)):
                    arrays = {*merged.reads, *merged.writes}
                    if len(arrays) <= max_buffers and accepts(emit(merged, {})[0]):
                        vars(host).update(vars(merged))
                        hosts[task] = host
                        break
    return [task for task in tasks if task not in hosts]


def _merged(host: Group, sums: Group) -> Group | None:
    """A copy of `host` that does `sums` as well, if it can."""
    others = [task for task in sums.after if task is not host]
    if host.kept is None or any(task.position >= host.position for task in others):
        return None
    merged = copy.copy(host)
    merged.after, merged.labels = host.after | dict.fromkeys(others), host.labels | sums.labels
    merged.stores, merged.cuts = dict(host.stores), set(host.cuts)
    merged.reads = host.reads | {array: None for array in sums.reads if array not in host.writes}
    merged.writes = host.writes | sums.writes
    if not all(_add(merged, host, stage) for stage in sums.stages):
        return None
    settle(merged, merged.writes)
    return merged


def _add(merged: Group, host: Group, stage: Stage) -> bool:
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
    made = [place for place in evaluation.loads if place.array in host.writes]
    if not nested(merged.cuts) or evaluation.target.at.computed or not host.stores.keys() >= {*made}:
        return False
    total = evaluation.value
    merged.stores[evaluation.target] = Expr("tally", total.dtype, total.args, terms.digits[0])
    return True
