"""Dropping unused work, and choosing the arrays that readers compute for themselves."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from adjoin.compiler.stages import Array, Call, Stage

FREE = 4
"""This many operations are worth repeating any number of times, to save a kernel."""
CHEAP = 160
"""The most operations for each element that are worth repeating, to save its trip through memory."""
MAX_COST = 600
MAX_DEPTH = 24


def live(work: Sequence[Stage | Call], results: Iterable[Array]) -> list[Stage | Call]:
    """The work that `results` depend on."""
    needed: set[Array] = set()

    def need(arrays: Iterable[Array]) -> None:
        stack = list(arrays)
        while stack:
            array = stack.pop()
            if array not in needed:
                needed.add(array)
                stack += array.parts + ([array.base] if array.base else [])

    need(results)
    kept = []
    for item in reversed(work):
        if any(value.source in needed for value in item.outputs):
            kept.append(item)
            need(value.source for value in item.inputs)
    for array in needed:
        if array.parent and array.parent[0] not in needed:
            array.parent = None
    return kept[::-1]


class _Inlined(NamedTuple):
    """What a stage amounts to, with its inlined inputs."""

    cost: int
    depth: int
    leaves: dict[Array, int]
    """The bytes that it reads from each array in memory."""

    @property
    def nbytes(self) -> int:
        return sum(self.leaves.values())

    def is_worth(self, array: Array, repeats: float) -> bool:
        """Whether to compute each element of `array` `repeats` more times, rather than store it."""
        cheap = self.cost <= FREE or (self.cost <= CHEAP / 4 and self.cost * repeats <= CHEAP)
        return repeats <= 0 or (cheap and self.nbytes <= 1.25 * array.spec.nbytes)


def inline(work: Sequence[Stage | Call], max_buffers: int) -> list[Stage | Call]:
    """Marks the arrays to inline, and gives the work that is left.

    An array is inlined if that computes no element twice, or if computing it again is cheap and reads no
    more memory than loading it would.
    """
    reads: dict[Array, int] = {}
    for item in work:
        if isinstance(item, Call):
            for value in item.inputs:
                value.source.pinned = True
        else:
            distinct = {(x.source, x.offset, x.spec): count for x, count in zip(item.inputs, item.reads)}
            for (array, _, _), count in distinct.items():
                reads[array] = reads.get(array, 0) + count

    inlined: dict[Array, _Inlined] = {}
    for stage in work:
        if isinstance(stage, Call):
            continue
        array = stage.target.source
        repeats = reads.get(array, 0) / array.spec.size - 1
        whole, alone = _with_inputs(stage, inlined), _with_inputs(stage, {})
        may_inline = not array.pinned and stage.length == 1 and not _rounds_a_product(stage)
        # Rather than store a widened value, store the narrow ones that it is cheaply made from.
        widens = (
            alone.cost <= FREE and alone.nbytes < array.spec.nbytes and not whole.is_worth(array, repeats)
        )
        if len(whole.leaves) >= max_buffers or (may_inline and widens):
            for value in stage.inputs:
                value.source.inlined = False
            whole = alone
        stage.cost = whole.cost
        fits = whole.cost <= MAX_COST and whole.depth <= MAX_DEPTH and len(whole.leaves) <= max_buffers // 2
        if may_inline and fits and whole.is_worth(array, repeats):
            array.inlined, inlined[array] = True, whole
    return [item for item in work if not item.outputs[0].source.inlined]


def _rounds_a_product(stage: Stage) -> bool:
    """Such a stage belongs in the product's epilogue, so that only the narrow result goes to memory."""
    if len(stage.inputs) != 1 or stage.inputs[0].spec.nbytes <= stage.target.spec.nbytes:
        return False
    return any(isinstance(writer, Stage) and writer.product for writer in stage.inputs[0].source.writers)


def _with_inputs(stage: Stage, inlined: dict[Array, _Inlined]) -> _Inlined:
    cost, depth = stage.cost, 0
    leaves: dict[Array, int] = {}
    points = stage.target.spec.size * stage.length
    for value, count in zip(stage.inputs, stage.reads):
        array: Array = value.source
        if array.inlined and array in inlined:
            inner = inlined[array]
            cost += inner.cost * max(1, count // points)
            depth = max(depth, inner.depth)
            leaves.update(inner.leaves)
        else:
            touched = min(array.spec.nbytes, value.spec.nbytes + leaves.get(array, 0))
            leaves[array] = touched
    return _Inlined(cost, depth + 1, leaves)
