"""The backend of `precompile cuda --arch`: it compiles what a card would run, without one."""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import Buffer, Memory, Program, Run
from adjoin_cuda import codegen, tasks
from adjoin_cuda.backend import CudaBackend
from adjoin_cuda.fast_paths import FastPaths
from adjoin_cuda.wheels import needed

_PROCESSORS = {75: 40, 80: 108, 86: 80, 89: 128, 90: 132, 100: 148, 120: 170}
"""Those of a usual card. They decide only at which sizes one eager kernel gives way to another."""


class _NoLibraries(FastPaths):
    """cuDNN takes whatever it is offered, so that the copies into its layouts are compiled."""

    cublas = None
    cudnn: Any = SimpleNamespace(plan=lambda *args, **options: SimpleNamespace(workspace=0))


class OfflineBackend(CudaBackend):
    """It has no memory, and every tensor reads as zeros. `synchronize` compiles all kernels met so far."""

    def __init__(self, arch: str) -> None:
        number = re.fullmatch(r"sm_(\d{2,3})", arch)
        if not number or int(number[1]) < min(_PROCESSORS):
            raise ValueError(
                f"--arch must be a compute capability from sm_75 on, such as sm_80, not {arch!r}"
            )
        self.hardware = arch
        self.target = codegen.Target(int(number[1]), _PROCESSORS.get(int(number[1]), 100))
        with needed("NVRTC"):
            from adjoin_cuda.compiler import Compiler

            self.compiler = Compiler(self.target.arch)
        self.context: Any = SimpleNamespace(target=self.target, enter=lambda: None)
        self.fast_paths = _NoLibraries(self.target)
        self.pending: dict[codegen.Source, None] = {}

    def allocate(self, size: int) -> Buffer:
        return None

    def offset(self, buffer: Buffer, start: int) -> Buffer:
        return None

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None: ...

    def download(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        data[:] = 0

    def memory(self) -> Memory:
        return Memory(0, 0, 0)

    def synchronize(self) -> None:
        self.compiler.binaries(list(self.pending))
        self.pending.clear()

    def link(self, program: Program, fixed: Mapping[int, Buffer]) -> Run:
        for task in tasks.lower(program, self.target):
            if isinstance(task.work, tuple):
                self.pending[codegen.assemble(task.work).source] = None
        return lambda buffers: None
