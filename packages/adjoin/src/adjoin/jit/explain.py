"""The text of `explain()`."""

import textwrap
from collections.abc import Iterator, Sequence

from adjoin.compiler.plan import Plan
from adjoin.jit.profiling import describe
from adjoin.jit.trace import Trace

MAX_PATHS = 60


def _plan_lines(plan: Plan) -> Iterator[str]:
    steps, sizes = plan.program.steps, plan.program.sizes
    updated = {ref.slot for step in steps for ref, writes in zip(step.buffers, step.written) if writes}
    in_place = [sizes[slot] for slot in updated if slot < plan.inputs]
    yield f"kernels: {len(steps)} on {plan.device}"
    yield from (f"  {i:4} {describe(step.work)}: {step.label}" for i, step in enumerate(steps))
    yield (
        f"memory: {plan.arena:,} bytes of scratch, {sum(plan.fresh):,} of results, "
        f"{sum(in_place):,} updated in place in {len(in_place)} tensors"
    )


def explain(name: str, traces: Sequence[Trace]) -> str:
    if not traces:
        return f"{name} has not been traced: call it first"
    lines = []
    for number, trace in enumerate(traces, 1):
        lines.append(f"{name}, trace {number}: {trace.reason}")
        if trace.executable:
            lines += [f"  {line}" for line in _plan_lines(trace.executable.plan)]
        paths = sorted(set(trace.snapshot.paths), key=lambda path: (path.count(".") + path.count("["), path))
        shown = ", ".join(paths[:MAX_PATHS]) + (", ..." if len(paths) > MAX_PATHS else "")
        lines += textwrap.wrap(
            f"watched: {len(paths)} values: {shown}", 110, initial_indent="  ", subsequent_indent=" " * 4
        )
    return "\n".join(lines)
