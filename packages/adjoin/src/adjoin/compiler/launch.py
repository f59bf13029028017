"""Running a plan on values. This is the hot path of every call, so it spares itself calls of its own."""

from collections.abc import Callable, Mapping, Sequence

from adjoin.backend import Buffer, Run
from adjoin.compiler.plan import Plan, Result
from adjoin.core.device import Device
from adjoin.core.memory import allocate
from adjoin.core.value import Spec, Storage, Value
from adjoin.partial.linking import link

Launch = Callable[[Sequence[Value]], Sequence[Value]]


def launcher(plan: Plan) -> Launch:
    """For a generic plan, none of whose slots is fixed."""
    if not plan.program.steps and not plan.fresh and len(plan.results) == 1:
        return _viewer(*plan.results[0])
    return allocating(plan, link_plan(plan, {}), plan.program.sizes[plan.inputs :])


def link_plan(plan: Plan, fixed: Mapping[int, Buffer]) -> Run:
    return link(plan.device, plan.program, fixed) if plan.program.steps else lambda buffers: None


def allocating(plan: Plan, run: Run, sizes: Sequence[int], fixed: int = 0) -> Launch:
    """The function that gives `run` the values' buffers and new ones of `sizes`.

    The plan's first `fixed` inputs are linked in. It takes their values too only if a result views an input.
    """
    device, results, views_inputs = plan.device, plan.results, plan.views_inputs
    if len(results) == len(sizes) == 1 and not views_inputs:
        return _maker(run, device, sizes[0], results[0])
    skipped = fixed if views_inputs else 0
    places = [(spec, slot - plan.inputs, slot, offset) for spec, slot, offset in results]

    def launch(values: Sequence[Value]) -> Sequence[Value]:
        buffers, new, found = [], [], []
        for x in values[skipped:]:
            buffers.append(x.buffer if x.offset else x.source.buffer)
        for size in sizes:
            buffers.append(buffer := allocate(device, size))
            new.append(Storage(buffer, size))
        run(buffers)
        for spec, fresh, slot, offset in places:
            if fresh >= 0:
                found.append(Value(spec, new[fresh], offset))
            else:
                found.append(Value(spec, values[slot].source, values[slot].offset + offset))
        return found

    return launch


def _viewer(spec: Spec, slot: int, offset: int) -> Launch:
    return lambda values: (Value(spec, values[slot].source, values[slot].offset + offset),)


def _maker(run: Run, device: Device, size: int, result: Result) -> Launch:
    """Most ops have one new result and no arena."""
    spec, _, offset = result

    def launch(values: Sequence[Value]) -> Sequence[Value]:
        buffers = []
        for x in values:
            buffers.append(x.buffer if x.offset else x.source.buffer)
        buffers.append(buffer := allocate(device, size))
        run(buffers)
        return (Value(spec, Storage(buffer, size), offset),)

    return launch
