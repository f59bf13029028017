"""The kernel IR evaluated by NumPy: slow, plain, and the reference for what a kernel means."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import (
    REDUCTIONS,
    Access,
    Backend,
    DType,
    Expr,
    Kernel,
    Memory,
    Program,
    Run,
    Scatter,
    dtypes,
)

Array = NDArray[Any]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "max": np.maximum, "min": np.minimum,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift,
    "quot": lambda a, b: (a - np.fmod(a, b)) // b, "rem": np.fmod,
    "erf": np.vectorize(math.erf, otypes=[float]),
}  # fmt: skip


def _function(op: str) -> Any:
    return _FUNCTIONS.get(op) or getattr(np, op)


def _typed(buffer: Array, dtype: DType) -> Array:
    return buffer[: len(buffer) - len(buffer) % dtype.itemsize].view(dtype.numpy)


def run_kernel(kernel: Kernel, buffers: Sequence[Array]) -> None:
    """Evaluates each expression over the whole grid at once, on buffers of bytes."""
    memory = [_typed(buffer, dtype) for buffer, dtype in zip(buffers, kernel.buffers)]
    positions = np.indices(kernel.shape, sparse=True)
    reduced = tuple(range(len(kernel.parallel), len(kernel.shape)))

    def address(access: Access) -> Any:
        return access.offset + sum(p * stride for p, stride in zip(positions, access.strides) if stride)

    def evaluate(node: Expr, args: list[Array]) -> Any:
        if node.op == "const":
            return node.attr
        if node.op == "axis":
            return positions[node.attr]
        if node.op == "load":
            return memory[node.attr.buffer][address(node.attr) + sum(args)]
        if node.op == "cast":
            return dtypes.converted(args[0], node.dtype)
        if node.op == "bitcast":
            return args[0].view(node.dtype.numpy)
        if node.op in REDUCTIONS:
            terms = math.prod(arg.astype(np.float64) if node.dtype.is_float else arg for arg in args)
            combine = _function(REDUCTIONS[node.op])
            return combine.reduce(np.broadcast_to(terms, kernel.shape), reduced, keepdims=True)
        return _function(node.op)(*args)

    values: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for node in kernel.nodes:
            result = evaluate(node, [values[arg] for arg in node.args])
            values[node] = np.asarray(result).astype(node.dtype.numpy)
    for access, value in kernel.stores:
        where, what = np.broadcast_arrays(address(access), values[value])
        memory[access.buffer][where] = what


def run_scatter(scatter: Scatter, buffers: Sequence[Array]) -> None:
    """Applies the rows one by one."""
    batch, rows, count, width = scatter.batch, scatter.rows, scatter.count, scatter.width
    target = _typed(buffers[0], scatter.dtype)[: batch * rows * width].reshape(batch, rows, width)
    index = buffers[1][: batch * count * 8].view(np.int64).reshape(batch, count)
    source = _typed(buffers[2], scatter.dtype)[: batch * count * width].reshape(batch, count, width)
    for b, i in np.argwhere(index >= 0):
        row = target[b, index[b, i]]
        row[:] = row + source[b, i] if scatter.accumulate else source[b, i]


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
