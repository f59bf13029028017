"""The least that a backend can have. It fails on anything else that core hands to it."""

from adjoin.backend import Kernel, dtypes
from adjoin.testing.reference import ReferenceBackend

OPS = {"const", "axis", "load", "cast", "bitcast", "where", "add", "mul", "div", "lt", "eq", "and", "or"}
OPS |= {"shl", "shr", "quot", "sqrt"}


class PartialBackend(ReferenceBackend):
    dtypes = frozenset({dtypes.bool, dtypes.int32, dtypes.int64, dtypes.float32})
    max_buffers = 3

    def supports(self, op, dtype):
        return op in OPS and dtype in self.dtypes

    def link(self, program, fixed):
        for number, step in enumerate(program.steps):
            assert isinstance(step.work, Kernel) and not step.work.reduced
            assert all(self.supports(node.op, node.dtype) for node in step.work.nodes)
            assert len(step.buffers) <= self.max_buffers
            assert self.dtypes >= set(step.work.buffers)
            assert all(0 <= earlier < number for earlier in step.after)
        return super().link(program, fixed)
