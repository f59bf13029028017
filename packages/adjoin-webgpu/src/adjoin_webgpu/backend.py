"""The device `webgpu`."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import MATH, Backend, DType, Memory, Program, Reduction, Run, dtypes
from adjoin_webgpu import adapters, codegen
from adjoin_webgpu.linking import Linker
from adjoin_webgpu.memory import Allocator, Buffer
from adjoin_webgpu.queue import Queue


class WebGpuBackend(Backend):
    """One adapter. `limits` lowers some of its own, by WebGPU's names, to stand in for a smaller one."""

    contract = 1
    dtypes = frozenset(dtypes.ALL) - {dtypes.float64}

    def __init__(self, index: int = 0, *, limits: Mapping[str, int] | None = None) -> None:
        super().__init__(index)
        adapter = adapters.find(index)
        self.speed = adapters.speed(adapter)
        self.hardware = adapter.summary
        device = adapter.request_device_sync(required_limits=dict(limits or {}))
        self.target = adapters.target(device)
        self.max_buffers = min(self.max_buffers, device.limits["max-storage-buffers-per-shader-stage"])
        self.queue = Queue(device)
        self.allocator = Allocator(self.queue)
        self.linker = Linker(self.queue, self.allocator, self.target)

    def allocate(self, size: int) -> Buffer:
        return self.allocator.allocate(size)

    def offset(self, buffer: Buffer, start: int) -> Buffer:
        return buffer.view(start)

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        self.queue.write(buffer.block, buffer.start, data, keep_rest=len(data) < buffer.size)

    def download(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        data[:] = self.queue.read(buffer.block, buffer.start, len(data))

    def synchronize(self) -> None:
        self.queue.synchronize()

    def memory(self) -> Memory:
        return self.allocator.memory()

    def link(self, program: Program, fixed: Mapping[int, Buffer]) -> Run:
        return self.linker.link(program, fixed)

    def supports(self, op: str, dtype: DType) -> bool:
        return dtype in self.dtypes and (op not in MATH or codegen.has_function(op))

    def can_host(self, reduction: Reduction) -> bool:
        return codegen.can_host(reduction, self.target)

    def split(self, reduction: Reduction) -> int:
        return codegen.split(reduction, self.target)
