"""A backend on the IR's evaluator, for tests to compare with."""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from adjoin.backend import Backend, Kernel, Memory, Program, Run, Scatter
from adjoin.backend.evaluator import Array, run_kernel, run_scatter


class ReferenceBackend(Backend):
    """The smallest backend: buffers are arrays of bytes."""

    used = peak = 0

    def allocate(self, size: int) -> Array:
        buffer = np.full(size, 0xFF, np.uint8)  # NaN in every float type, so that stray reads show
        self._count(size)
        weakref.finalize(buffer, self._count, -size)
        return buffer

    def _count(self, size: int) -> None:
        self.used += size
        self.peak = max(self.peak, self.used)

    def offset(self, buffer: Array, start: int) -> Array:
        return buffer[start:]

    def upload(self, buffer: Array, data: Array) -> None:
        buffer[: len(data)] = data

    def download(self, buffer: Array, data: Array) -> None:
        data[:] = buffer[: len(data)]

    def synchronize(self) -> None:
        """Work is done by the time it returns."""

    def memory(self) -> Memory:
        return Memory(self.used, self.peak, 0)

    def link(self, program: Program, fixed: Mapping[int, Array]) -> Run:
        def run(given: Sequence[Array]) -> None:
            rest = iter(given)
            slots = [fixed[slot] if slot in fixed else next(rest) for slot in range(len(program.sizes))]
            for step in program.steps:
                buffers = [slots[slot][start:] for slot, start in step.buffers]
                if isinstance(step.work, Kernel):
                    run_kernel(step.work, buffers)
                elif isinstance(step.work, Scatter):
                    run_scatter(step.work, buffers)
                else:
                    step.work.call(*buffers)

        return run
