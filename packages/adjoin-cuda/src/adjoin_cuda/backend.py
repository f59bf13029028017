"""The `cuda` device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import Backend, External, Kernel, Memory, Operand, Program, Reduction, Run
from adjoin_cuda import codegen, eager, memory
from adjoin_cuda.context import Context
from adjoin_cuda.copies import Copies
from adjoin_cuda.fast_paths import OPS, FastPaths
from adjoin_cuda.graph import Graph
from adjoin_cuda.memory import Buffer
from adjoin_cuda.raw import launching
from adjoin_cuda.sharing import CudaSharing


class CudaBackend(Backend):
    """One NVIDIA card, of compute capability 7.5 or later."""

    contract = 1
    speed = 100
    claims = OPS | {"raw_kernel"}
    arena_slack = 256 << 20

    def __init__(self, index: int = 0) -> None:
        super().__init__(index)
        self.context = Context(index)
        self.hardware = f"sm_{self.context.target.arch}, {self.context.target.processors} processors"
        self._pool = memory.Pool(self.context)
        self._copies = Copies(self.context)
        self.sharing = CudaSharing(self.context, index)
        self.fast_paths = FastPaths(self.context.target)

    @classmethod
    def for_arch(cls, arch: str) -> Backend:
        from adjoin_cuda.offline import OfflineBackend  # a subclass

        return OfflineBackend(arch)

    def allocate(self, size: int) -> Buffer:
        return self._pool.allocate(size)

    def offset(self, buffer: Buffer, start: int) -> Buffer:
        return Buffer(buffer.address + start, buffer)

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        try:
            self._copies.upload(buffer, data)
        except MemoryError:  # the first large upload takes memory from the driver
            self._pool.empty_cache()
            self._copies.upload(buffer, data)

    def download(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        self._copies.download(buffer, data)

    def synchronize(self) -> None:
        self.context.synchronize()

    def memory(self) -> Memory:
        return self._pool.memory()

    def link(self, program: Program, fixed: Mapping[int, Buffer]) -> Run:
        try:
            return self._link(program, fixed)
        except MemoryError:  # the driver needs memory for kernels and graphs
            self._pool.empty_cache()
        return self._link(program, fixed)

    def _link(self, program: Program, fixed: Mapping[int, Buffer]) -> Run:
        self.context.enter()
        if program.generic or not program.steps:
            return eager.link(self.context, program, fixed)
        return Graph(self.context, self._pool, program, fixed)

    def claim(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
    ) -> External | None:
        self.context.enter()
        if op == "raw_kernel":
            return launching.claim(self.context, attrs["launch"], inputs, outputs)
        return self.fast_paths.claim(op, inputs, outputs, attrs)

    def can_host(self, reduction: Reduction) -> bool:
        return codegen.can_host(reduction, self.context.target)

    def welcomes(self, kernel: Kernel) -> bool:
        return codegen.welcomes(kernel, self.context.target)

    def split(self, reduction: Reduction) -> int:
        return codegen.split(reduction, self.context.target)
