"""The compiler from end to end: lower, inline, fuse, schedule, plan memory, emit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adjoin.backend import Program, Ref, Step, Work
from adjoin.compiler.absorption import absorb
from adjoin.compiler.builder import Builder
from adjoin.compiler.emit import emit, settle
from adjoin.compiler.fusion import CallTask, Group, Task, fuse
from adjoin.compiler.inlining import inline, live
from adjoin.compiler.memory import Arena, plan_memory
from adjoin.compiler.redirection import redirect
from adjoin.compiler.schedule import schedule
from adjoin.compiler.stages import Array, covers
from adjoin.core.device import Device
from adjoin.core.graph import Graph, Node
from adjoin.core.value import Spec, Value


class Result(NamedTuple):
    """Where a result is: at byte `offset` of a new slot, or of an input that it is a view of."""

    spec: Spec
    slot: int
    offset: int


@dataclass(frozen=True)
class Plan:
    """A program and its slots: the inputs, then new memory for the results, then any arena."""

    device: Device
    program: Program
    inputs: int
    fresh: tuple[int, ...]
    """The bytes of each new slot."""
    arena: int
    results: tuple[Result, ...]

    @property
    def views_inputs(self) -> bool:
        return any(result.slot < self.inputs for result in self.results)


def compile_graph(
    graph: Graph, specs: Sequence[Spec], device: Device, updated: Sequence[int], generic: bool
) -> Plan:
    """The plan that runs `graph` on inputs laid out as `specs`.

    The first outputs overwrite the inputs at the positions `updated`, which must be dense and share memory
    with no other input. The other outputs are the plan's results.
    """
    backend = device.backend
    # Kernels may use integer types inside that the device lacks, but no tensor may come out with one.
    if lacking := {x for x in graph.outputs if x.spec.dtype not in backend.dtypes}:
        for node in graph.nodes:
            for x in lacking.intersection(node.outputs):
                device.require(node.op.label(node.attrs), x.spec.dtype)
    builder = Builder(device, generic)
    outputs = _lower(builder, graph, specs)
    if not builder.work and not updated and all(x.source.slot is not None for x in outputs):  # only views
        program = Program((), tuple(array.spec.nbytes for array in builder.inputs), generic)
        return Plan(device, program, len(specs), (), 0, _places(outputs))
    overwritten = {builder.inputs[i]: specs[i] for i in updated}
    results = [builder.copy(x) if x.source in overwritten else x for x in outputs[len(updated) :]]
    result_arrays = dict.fromkeys(x.source for x in results)
    updates = _updates(builder, overwritten, outputs, result_arrays)
    kept = [*result_arrays, *updates.values()]
    for array in kept:
        array.pinned = True

    work = redirect(live(builder.work, kept))
    tasks = fuse(inline(work, backend.max_buffers), backend.max_buffers)
    _settle(tasks, kept)
    if backend.welcomes:
        tasks = absorb(tasks, backend.max_buffers, backend.welcomes)
    slack = 0 if generic else backend.arena_slack
    order, replaces = schedule(tasks, updates, result_arrays, slack // 8)

    fresh = list(dict.fromkeys(root for array in result_arrays if (root := array.root[0]).slot is None))
    for slot, root in enumerate(fresh, len(specs)):
        root.slot = slot
    arena = plan_memory(order, slack)
    sizes = [array.spec.nbytes for array in builder.inputs + fresh] + ([arena.size] if arena.size else [])
    program = Program(_steps(order, replaces, arena, len(sizes) - 1), tuple(sizes), generic)
    return Plan(
        device, program, len(specs), tuple(root.spec.nbytes for root in fresh), arena.size, _places(results)
    )


def _places(results: Sequence[Value]) -> tuple[Result, ...]:
    return tuple(Result(x.spec, x.source.root[0].slot, x.source.root[1] + x.offset) for x in results)


def _lower(builder: Builder, graph: Graph, specs: Sequence[Spec]) -> list[Value]:
    def lower(node: Node, values: list[Value]) -> Sequence[Value]:
        builder.label = node.op.label(node.attrs)
        return builder.apply(node.op, values, node.attrs)

    with builder.active():
        inputs = [builder.input(spec) for spec in specs]
        outputs = builder.claim_graph(graph, inputs) or graph.evaluate(inputs, lower)
    builder.label = "copy"
    return outputs


def _updates(
    builder: Builder,
    overwritten: Mapping[Array, Spec],
    values: Sequence[Value],
    results: Mapping[Array, None],
) -> dict[Array, Array]:
    """Gives each overwritten input an array of new contents that has its layout and no other duty."""
    updates: dict[Array, Array] = {}
    taken = set(results)
    for (old, spec), x in zip(overwritten.items(), values):
        if x.source is old and x.spec is spec and not x.offset:
            continue
        if x.spec is not spec or not covers(x) or x.source.slot is not None or x.source in taken:
            x = builder.copy(x, spec.strides)
        taken.add(x.source)
        updates[old] = x.source
    return updates


def _settle(tasks: Sequence[Task], kept: Sequence[Array]) -> None:
    needed = {*kept, *(array for task in tasks for array in task.reads)}
    needed |= {array for task in tasks for array in task.writes if array.pinned}
    for task in tasks:
        if isinstance(task, Group):
            settle(task, needed)


def _steps(
    order: Sequence[Task], replaces: Mapping[Array, Array], arena: Arena, arena_slot: int
) -> tuple[Step, ...]:
    def ref(array: Array, offset: int) -> Ref:
        root, start = array.root
        if root.slot is None:
            return Ref(arena_slot, arena.offsets[root] + start + offset)
        return Ref(root.slot, start + offset)

    number = {task: i for i, task in enumerate(order)}
    steps = []
    for task in order:
        work: Work
        if isinstance(task, CallTask):
            work = task.call.work
            places = [(x.source, x.start * x.spec.dtype.itemsize) for x in task.call.operands]
            written = [array in task.writes for array, _ in places]
        else:
            assert isinstance(task, Group)
            work, places = emit(task, {array: replaces[array] for array in task.writes if array in replaces})
            stored = {store.access.buffer for store in work.stores}
            written = [i in stored for i in range(len(places))]
        after = tuple(sorted(number[earlier] for earlier in task.after))
        steps.append(
            Step(work, tuple(ref(*place) for place in places), tuple(written), after, ", ".join(task.labels))
        )
    return tuple(steps)
