"""Letting a fast path write straight into a concatenation, such as the gradients of query, key and value."""

from collections import Counter
from collections.abc import Sequence

from adjoin.backend import External
from adjoin.compiler.stages import Array, Call, Stage, covers
from adjoin.core.value import Value, strides_as


def redirect(work: Sequence[Stage | Call]) -> list[Stage | Call]:
    """`work` without the copies of results that the backend agrees to write in place of them."""
    uses = Counter(value.source for item in work for value in item.inputs)
    copies: dict[Call, dict[Array, Stage]] = {}
    for stage in work:
        if isinstance(stage, Stage) and stage.is_piece and covers(x := stage.inputs[0]):
            array: Array = x.source
            is_only_use = uses[array] == 1 and not array.pinned and len(array.writers) == 1
            if is_only_use and isinstance(call := array.writers[0], Call):
                copies.setdefault(call, {})[array] = stage
    dropped = {
        stage for call, stages in copies.items() if _redirected(call, stages) for stage in stages.values()
    }
    return [item for item in work if item not in dropped]


def _redirected(call: Call, copies: dict[Array, Stage]) -> bool:
    old = call.work
    if not isinstance(old, External) or call.offer is None:
        return False
    count = len(old.outputs)
    results = [_destination(x, copies[x.source]) if x.source in copies else x for x in call.outputs[:count]]
    outputs = [x for x in results if x is not None]
    new = call.offer([x.spec for x in outputs]) if len(outputs) == count else None
    if new is None or new.inputs != old.inputs or new.workspace != old.workspace:
        return False
    if any(x.view(x.spec.shape, strides).spec is not x.spec for x, strides in zip(outputs, new.outputs)):
        return False
    call.work, call.outputs = new, [*outputs, *call.outputs[count:]]
    call.operands = [*call.inputs, *call.outputs]
    for stage in copies.values():
        writers = stage.target.source.writers
        writers[writers.index(stage)] = call
    return True


def _destination(result: Value, copy: Stage) -> Value | None:
    """Where `copy` puts `result`, in the shape of `result`, if strides can say that."""
    source, target, spec = copy.inputs[0].spec, copy.target, result.spec
    # Both as the result lies in memory.
    moved = target.view(
        [source.shape[a] for a in source.order], [target.spec.strides[a] for a in source.order]
    )
    strides = strides_as(moved.spec, tuple(spec.shape[axis] for axis in spec.order))
    if strides is None:
        return None
    return target.view(spec.shape, [strides[spec.order.index(axis)] for axis in range(len(strides))])
