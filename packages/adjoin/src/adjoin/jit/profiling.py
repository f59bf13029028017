"""`aj.profile`: the time that each kernel of a compiled function takes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from adjoin.backend import Buffer, External, Kernel, Program, Work
from adjoin.core.device import Device
from adjoin.core.modes import using
from adjoin.partial.linking import link


def describe(work: Work) -> str:
    if isinstance(work, External):
        return work.name
    if not isinstance(work, Kernel):
        return f"scatter {work.count} rows of {work.width}"
    grid = "x".join(map(str, work.parallel)) or "1"
    if not work.reduced:
        return f"elementwise {grid}"
    kind = "product" if any(node.op == "dot" for node in work.reductions) else "reduction"
    return f"{kind} {grid} over {'x'.join(map(str, work.reduced))}"


class Timing(NamedTuple):
    calls: int
    seconds: float


class Profile:
    """`kernels` has a `Timing` for each kernel, named as in `explain()`. Printed, the slowest come first."""

    def __init__(self) -> None:
        self.kernels: dict[str, Timing] = {}

    def run(
        self, device: Device, program: Program, fixed: Mapping[int, Buffer], given: Sequence[Buffer]
    ) -> None:
        """Runs `program` one step at a time."""
        rest = iter(given)
        slots = {slot: fixed[slot] if slot in fixed else next(rest) for slot in range(len(program.sizes))}
        # All are linked first, so that a failure leaves the state as it was.
        runs = [link(device, replace(program, steps=(replace(s, after=()),)), slots) for s in program.steps]
        device.synchronize()
        for step, run in zip(program.steps, runs):
            start = time.perf_counter()
            run(())
            device.synchronize()
            seconds = time.perf_counter() - start
            name = f"{describe(step.work)}: {step.label}"
            calls, before = self.kernels.get(name, (0, 0.0))
            self.kernels[name] = Timing(calls + 1, before + seconds)

    def __str__(self) -> str:
        rows = sorted(self.kernels.items(), key=lambda row: -row[1].seconds)
        lines = [f"{1e3 * seconds:10.3f} {calls:6}  {name}" for name, (calls, seconds) in rows]
        return "\n".join([f"{'ms':>10} {'calls':>6}  kernel", *lines])


@contextmanager
def profile() -> Iterator[Profile]:
    """Times the kernels of the compiled calls in a block: `with aj.profile() as times:`, then `print(times)`.

    They run one by one, so each time includes a launch and a wait, and none overlaps another.
    """
    found = Profile()
    with using(profile=found):
        yield found
