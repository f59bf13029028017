"""What backends share whose buffers are NumPy's arrays of bytes, and whose steps run one by one."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np

from adjoin.backend.base import Memory, Run
from adjoin.backend.evaluator import Array, run_kernel, run_scatter
from adjoin.backend.kernel import Kernel, Scatter
from adjoin.backend.pool import Finalized, Ledger
from adjoin.backend.program import Program, Work


class OnHost:
    """All the required methods of a `Backend`. It comes before that among the bases."""

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger()

    def allocate(self, size: int) -> Array:
        data, owner = np.empty(size, np.uint8), Finalized()
        self._ledger.count(owner, size)
        # The namespace becomes the array's base, so every view holds it.
        return np.asarray(SimpleNamespace(__array_interface__=data.__array_interface__, held=(data, owner)))

    def offset(self, buffer: Array, start: int) -> Array:
        return buffer[start:]

    def upload(self, buffer: Array, data: Array) -> None:
        buffer[: len(data)] = data

    def download(self, buffer: Array, data: Array) -> None:
        data[:] = buffer[: len(data)]

    def synchronize(self) -> None:
        """Work is done by the time that its call returns."""

    def memory(self) -> Memory:
        return Memory(self._ledger.used, self._ledger.peak, 0)

    def runner(self, work: Work) -> Run:
        """The function that does one step. Kernels go to the IR's evaluator."""
        if isinstance(work, Kernel):
            return partial(run_kernel, work)
        if isinstance(work, Scatter):
            return partial(run_scatter, work)
        return lambda buffers: work.call(*buffers)  # type: ignore[return-value]

    def link(self, program: Program, fixed: Mapping[int, Array]) -> Run:
        steps = [(self.runner(step.work), step.buffers) for step in program.steps]

        def run(given: Sequence[Array]) -> None:
            rest = iter(given)
            slots = [fixed[slot] if slot in fixed else next(rest) for slot in range(len(program.sizes))]
            for work, refs in steps:
                work([slots[slot][start:] for slot, start in refs])

        return run
