"""The device `cpu`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import (
    Backend,
    External,
    Kernel,
    Memory,
    Operand,
    Program,
    Reduction,
    Ref,
    Run,
    Scatter,
    Step,
    dtypes,
)
from adjoin_cpu import fast_paths, schedule
from adjoin_cpu.codegen import generate
from adjoin_cpu.cores import thread_count
from adjoin_cpu.fast_paths import Routine
from adjoin_cpu.jit import Jit, jit_for
from adjoin_cpu.memory import Allocation, Allocator, Buffer, View
from adjoin_cpu.pool import NativeStep, Pool
from adjoin_cpu.sharing import HostSharing
from adjoin_cpu.target import choose

_NATIVE = Kernel, Scatter, Routine


@lru_cache(maxsize=4096)
def _compile(work: Kernel | Scatter | Routine, jit: Jit, generic: bool, threads: int) -> NativeStep:
    source, arguments, tasks = generate(work, jit.target, generic, threads)
    return jit.address(source), tasks, [jit.address(a) if isinstance(a, str) else a for a in arguments]


class CpuBackend(Backend):
    """`target` and `threads` take the place of `$ADJOIN_CPU_TARGET` and `$ADJOIN_THREADS`."""

    contract = 1
    speed = 10
    sharing = HostSharing()

    def __init__(self, index: int = 0, *, target: str | None = None, threads: int | None = None) -> None:
        if index != 0:
            raise ValueError(f"there is no cpu:{index}; the one device cpu uses all cores")
        super().__init__(index)
        self.jit = jit_for(choose(target))
        self.pool = Pool(self.jit, threads or thread_count())
        self.allocator = Allocator()
        self.hardware = f"{self.jit.target.cpu}, threads: {self.pool.threads}"
        if not self.jit.target.float16:
            self.dtypes -= {dtypes.float16}

    @classmethod
    def for_arch(cls, arch: str) -> Backend:
        return cls(target=arch)

    def allocate(self, size: int) -> Buffer:
        buffer = Allocation()
        buffer.address, buffer.data, _ = self.allocator.take(buffer, size)
        return buffer

    def offset(self, buffer: Buffer, start: int) -> Buffer:
        return View(buffer, start)

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        buffer.data[: len(data)] = data

    def download(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        data[:] = buffer.data[: len(data)]

    def synchronize(self) -> None:
        """Work is done by the time that its call returns."""

    def memory(self) -> Memory:
        return self.allocator.memory()

    def split(self, reduction: Reduction) -> int:
        return schedule.split(reduction)

    def claim(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
    ) -> External | None:
        return fast_paths.claim(op, inputs, outputs, attrs)

    def link(self, program: Program, fixed: Mapping[int, Buffer]) -> Run:
        fixed = dict(fixed)
        free = [slot for slot in range(len(program.sizes)) if slot not in fixed]
        given = {slot: index for index, slot in enumerate(free)}
        parts: list[Run] = []
        for external, steps in groupby(program.steps, lambda step: not isinstance(step.work, _NATIVE)):
            if external:
                parts += [_external(step, given, fixed) for step in steps]
            else:
                native = [self._native(step, given, fixed, program.generic) for step in steps]
                parts.append(self.pool.prepare(native, len(given), list(fixed.values())))
        if len(parts) == 1:
            return parts[0]

        def run(buffers: Sequence[Buffer]) -> None:
            for part in parts:
                part(buffers)

        return run

    def _native(
        self, step: Step, given: Mapping[int, int], fixed: Mapping[int, Buffer], generic: bool
    ) -> NativeStep:
        assert isinstance(step.work, _NATIVE)
        kernel, tasks, arguments = _compile(step.work, self.jit, generic, self.pool.threads)
        places: list[int] = []
        for slot, offset in step.buffers:
            places += (0, fixed[slot].address + offset) if slot in fixed else (1 + given[slot], offset)
        return kernel, tasks, [*places, *arguments]


def _external(step: Step, given: Mapping[int, int], fixed: Mapping[int, Buffer]) -> Run:
    assert isinstance(step.work, External)
    call = step.work.call

    def find(ref: Ref, buffers: Sequence[Buffer]) -> Buffer:
        return View(fixed[ref.slot] if ref.slot in fixed else buffers[given[ref.slot]], ref.offset)

    def run(buffers: Sequence[Buffer]) -> None:
        call(*(find(ref, buffers) for ref in step.buffers))

    return run
