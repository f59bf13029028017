"""The kernel IR evaluated by NumPy: slow, plain, and the reference for what a kernel means."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.backend.expr import REDUCTIONS, Expr
from adjoin.backend.kernel import Access, Kernel, Scatter
from adjoin.core import dtypes
from adjoin.core.dtypes import DType

Array = NDArray[Any]

_MOST_POINTS = 2**22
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
    """Runs a kernel on buffers of bytes."""
    memory = [_typed(buffer, dtype) for buffer, dtype in zip(buffers, kernel.buffers)]
    independent = min([len(kernel.parallel), *(min(store.value.attr) for store in kernel.tallies)])
    for block in _blocks([*map(range, kernel.shape)], independent):
        _run_block(kernel, memory, block)


def _blocks(box: list[range], parallel: int) -> Iterator[list[range]]:
    """`box`, halved along its parallel axes until the parts take little memory."""
    axis = next((axis for axis in range(parallel) if len(box[axis]) > 1), None)
    if axis is None or math.prod(map(len, box)) <= _MOST_POINTS:
        yield box
        return
    middle = len(box[axis]) // 2
    for half in box[axis][:middle], box[axis][middle:]:
        yield from _blocks([*box[:axis], half, *box[axis + 1 :]], parallel)


def _run_block(kernel: Kernel, memory: Sequence[Array], block: Sequence[range]) -> None:
    """Evaluates each expression at all points of `block` at once."""
    positions = np.ix_(*[np.arange(span.start, span.stop) for span in block])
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
            return combine.reduce(np.broadcast_to(terms, [*map(len, block)]), reduced, keepdims=True)
        if node.op == "tally":
            shape = [len(span) if i < len(kernel.parallel) else 1 for i, span in enumerate(block)]
            return (args[0] + np.zeros(shape)).sum(node.attr, keepdims=True)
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
