"""`pytest --device nvrtc`: without a card, compile every CUDA kernel that the suite would generate.

The CPU backend does the computing, on programs that are fused and split as for the card.
"""

from adjoin.backend import External, Program, Ref, Step
from adjoin_cpu import CpuBackend
from adjoin_cuda import CudaBackend, codegen, schedule, tasks
from adjoin_cuda.compiler import Compiler
from adjoin_cuda.fast_paths import FastPaths

OLDEST = codegen.Target(arch=75, processors=40)
WITH_TENSOR_CORES = codegen.Target(arch=80, processors=108)


class WithoutLibraries(FastPaths):
    cublas = cudnn = None


class NvrtcBackend(CpuBackend):
    max_buffers = CudaBackend.max_buffers
    arena_slack = CudaBackend.arena_slack

    def __init__(self, index=0):
        super().__init__(index)
        self.compilers = {target: Compiler(target.arch) for target in (OLDEST, WITH_TENSOR_CORES)}
        self.compiled = set()

    def split(self, reduction):
        return codegen.split(reduction, OLDEST)

    def claim(self, op, inputs, outputs, attrs):
        if external := WithoutLibraries(WITH_TENSOR_CORES).claim(op, inputs, outputs, attrs):
            refs = tuple(Ref(slot, 0) for slot in range(len(inputs) + len(outputs) + 1))
            self.compile(Program((Step(external, refs, (), (), op),), (), generic=False), WITH_TENSOR_CORES)
        return None

    def link(self, program, fixed):
        assert not any(isinstance(step.work, External) for step in program.steps)
        self.compile(program, OLDEST)
        return super().link(program, fixed)

    def compile(self, program, target):
        lowered = tasks.lower(program, target)
        arranged = lowered if program.generic else schedule.arrange(lowered)
        sources = {codegen.assemble(task.work).source for task in arranged} - self.compiled
        self.compilers[target].binaries(list(sources))
        self.compiled |= sources
