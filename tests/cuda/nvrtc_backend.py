"""`pytest --device nvrtc`: without a card, compile every CUDA kernel that the suite would generate.

The CPU backend does the computing, on programs that are fused and split as for the card.
"""

import threading

from adjoin.backend import DiskCache, Program, Ref, Step
from adjoin_cpu import CpuBackend
from adjoin_cuda import CudaBackend, codegen, schedule, tasks
from adjoin_cuda.compiler import Compiler
from adjoin_cuda.fast_paths import FastPaths

OLDEST = codegen.Target(arch=75, processors=40)
WITH_TENSOR_CORES = codegen.Target(arch=80, processors=108)
BATCH = 64
"""Kernels compile three times as fast together as alone."""


class WithoutLibraries(FastPaths):
    cublas = cudnn = None


class Checker:
    """Compiles kernels for one target in batches, and notes on disk those that compiled."""

    def __init__(self, target):
        self.target = target
        self.compiler = Compiler(target.arch)
        self.passed = DiskCache("nvrtc-passed", f"{self.compiler.version} {target}")
        self.seen, self.pending = set(), []
        self.lock = threading.RLock()

    def add(self, program):
        lowered = tasks.lower(program, self.target)
        arranged = lowered if program.generic else schedule.arrange(lowered)
        with self.lock:
            for source in {codegen.assemble(task.work).source for task in arranged} - self.seen:
                self.seen.add(source)
                if self.passed.get(codegen.program_text([source])) is None:
                    self.pending.append(source)
            if len(self.pending) >= BATCH:
                self.flush()

    def flush(self):
        with self.lock:
            batch, self.pending = self.pending, []
        if batch:
            self.compiler.compile(codegen.program_text(batch))
        for source in batch:
            self.passed.put(codegen.program_text([source]), b"")


class NvrtcBackend(CpuBackend):
    """A kernel that does not compile fails a later test, or `finish`."""

    max_buffers = CudaBackend.max_buffers
    arena_slack = CudaBackend.arena_slack

    def __init__(self, index=0):
        super().__init__(index)
        self.kernels, self.fast_paths = Checker(OLDEST), Checker(WITH_TENSOR_CORES)

    def can_host(self, reduction):
        return codegen.can_host(reduction, OLDEST)

    def split(self, reduction):
        return codegen.split(reduction, OLDEST)

    def claim(self, op, inputs, outputs, attrs):
        if external := WithoutLibraries(WITH_TENSOR_CORES).claim(op, inputs, outputs, attrs):
            refs = tuple(Ref(slot, 0) for slot in range(len(inputs) + len(outputs) + 1))
            for generic in (False, True):
                self.fast_paths.add(Program((Step(external, refs, (), (), op),), (), generic))
        return None

    def link(self, program, fixed):
        self.kernels.add(program)
        return super().link(program, fixed)

    def finish(self):
        self.kernels.flush()
        self.fast_paths.flush()
