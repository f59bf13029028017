"""Linking a program so that the backend sees only what it supports."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from adjoin.backend import (
    Backend,
    Buffer,
    External,
    Kernel,
    Program,
    Run,
    Scatter,
    Step,
    Store,
    Work,
    rewrite,
)
from adjoin.core.device import Device, unsupported
from adjoin.core.memory import allocate, link_with_room
from adjoin.core.modes import modes
from adjoin.partial.bundling import within_buffers
from adjoin.partial.host import run_on_host
from adjoin.partial.integers import without_lacking_integers
from adjoin.partial.scalars import decomposed, missing_dtype


def link(device: Device, program: Program, fixed: Mapping[int, Buffer]) -> Run:
    """As `Backend.link`. If a step needs the host, each run raises at its start unless that is allowed."""
    fitted = within_buffers(program, device.backend.max_buffers)
    if fitted is program:
        return _link(device, program, fixed)
    scratch = fitted.sizes[-1]
    if not program.generic:
        return _link(device, fitted, {**fixed, len(program.sizes): allocate(device, scratch)})
    run = _link(device, fitted, fixed)
    return lambda given: run([*given, allocate(device, scratch)])  # several threads may run it at once


def _link(device: Device, program: Program, fixed: Mapping[int, Buffer]) -> Run:
    backend = device.backend
    adapt = functools.cache(functools.partial(_adapted, backend))  # an unrolled loop repeats its kernels
    steps, lacks = [], {}
    for i, step in enumerate(program.steps):
        work, lack = adapt(step.work)
        steps.append(step if work == step.work else replace(step, work=work))
        if lack:
            lacks[i] = lack
    if not lacks:
        return link_with_room(device, replace(program, steps=tuple(steps)), fixed)

    parts: list[Step | Run] = []
    for on_host, group in itertools.groupby(range(len(steps)), lacks.__contains__):
        numbers = list(group)
        if on_host:
            parts += [steps[i] for i in numbers]
        else:
            own = tuple(_renumbered(steps[i], numbers[0]) for i in numbers)
            parts.append(link_with_room(device, replace(program, steps=own), fixed))
    first = min(lacks)

    def run(given: Sequence[Buffer]) -> None:
        counts = modes.host_runs
        if counts is None:
            raise unsupported(steps[first].label, device, lacks[first])
        rest = iter(given)
        slots = [fixed[slot] if slot in fixed else next(rest) for slot in range(len(program.sizes))]
        for part in parts:
            if isinstance(part, Step):
                run_on_host(backend, part, slots, program.sizes)
                counts[part.label] += 1
            else:
                part(given)

    return run


def _renumbered(step: Step, first: int) -> Step:
    return replace(step, after=tuple(earlier - first for earlier in step.after if earlier >= first))


def _adapted(backend: Backend, work: Work) -> tuple[Work, str | None]:
    """`work` in terms that the backend has. Or else as it was, with what the backend lacks for it."""
    if isinstance(work, External):
        return work, None
    if isinstance(work, Scatter):
        return work, None if backend.supports("scatter", work.dtype) else f"has no {work.dtype}"
    if not _lack(backend, work):
        return work, None
    kernel = without_lacking_integers(backend, work)
    values = rewrite([store.value for store in kernel.stores], functools.partial(decomposed, backend))
    kernel = replace(kernel, stores=tuple(Store(store.access, x) for store, x in zip(kernel.stores, values)))
    for dtype, stand_in in zip(work.buffers, kernel.buffers):
        if stand_in is not dtype and not backend.supports("const", stand_in):
            return work, f"has no {dtype}"
    lack = _lack(backend, kernel)
    return work if lack else kernel, lack


def _lack(backend: Backend, kernel: Kernel) -> str | None:
    for node in kernel.nodes:
        if dtype := missing_dtype(backend, node):
            return f"cannot run {node.op} on {dtype}" if dtype in backend.dtypes else f"has no {dtype}"
    return None
