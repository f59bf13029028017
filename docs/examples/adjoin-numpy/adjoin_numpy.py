"""The device `numpy`: a whole backend in one file. docs/backends.md explains it.

Each kernel becomes a Python function with one NumPy statement for each of its expressions.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import (
    MATH,
    Access,
    Backend,
    DType,
    Expr,
    External,
    Kernel,
    Memory,
    Operand,
    Program,
    Run,
    Scatter,
    Work,
    dtypes,
)

Array = NDArray[Any]
Box = tuple[range, ...]
"""A part of a kernel's grid: some positions along each axis."""

# What the generated code calls

MOST_POINTS = 2**20
"""Each expression is an array over a box, so small boxes bound the memory."""


def boxes(box: Box, parallel: int) -> Iterator[Box]:
    """`box` in parts. It is cut along the first `parallel` axes only, whose points are independent."""
    axis = next((axis for axis in range(parallel) if len(box[axis]) > 1), None)
    if axis is None or math.prod(map(len, box)) <= MOST_POINTS:
        yield box
        return
    step = max(1, MOST_POINTS * len(box[axis]) // math.prod(map(len, box)))
    for start in range(0, len(box[axis]), step):
        yield from boxes((*box[:axis], box[axis][start : start + step], *box[axis + 1 :]), parallel)


def strided(
    buffer: Array, kind: type, shape: Sequence[int], strides: Sequence[int], offset: int = 0
) -> Array:
    size = np.dtype(kind).itemsize
    return np.ndarray(shape, kind, buffer, offset * size, [stride * size for stride in strides])


def view(box: Box, buffer: Array, kind: type, strides: Sequence[int], offset: int) -> Array:
    """The elements of an `Access`, with size 1 along the axes on which it does not move."""
    shape = [len(span) if stride else 1 for span, stride in zip(box, strides)]
    return strided(buffer, kind, shape, strides, offset + sum(s.start * n for s, n in zip(box, strides)))


def position(box: Box, axis: int) -> Array:
    return np.arange(box[axis].start, box[axis].stop).reshape(-1, *[1] * (len(box) - axis - 1))


def gather(box: Box, buffer: Array, kind: type, strides: Sequence[int], offset: int, extra: Array) -> Array:
    """A load with an argument, which adds to the address."""
    memory = strided(buffer, kind, [len(buffer) // np.dtype(kind).itemsize], [1])
    return memory[offset + extra + sum(position(box, axis) * n for axis, n in enumerate(strides) if n)]


def saturated(x: Array, kind: type[np.integer]) -> Array:
    """Floats as integers."""
    limits, x = np.iinfo(kind), np.nan_to_num(x.astype(np.float64))
    low, high = kind(limits.min), kind(limits.max)
    return np.where(x <= limits.min, low, np.where(x >= limits.max, high, x.astype(kind)))


def reduce(box: Box, parallel: int, combine: np.ufunc, x: Array) -> Array:
    """Floats are combined in float64, which keeps long sums accurate."""
    terms, axes = np.broadcast_to(x, [*map(len, box)]), tuple(range(parallel, len(box)))
    precise = np.float64 if x.dtype.kind == "f" else x.dtype
    return np.asarray(combine.reduce(terms, axes, precise, keepdims=True)).astype(x.dtype)


def dot(box: Box, parallel: int, a: Array, b: Array) -> Array:
    """Every product and convolution. einsum hands it to BLAS, and never spells out the whole grid."""
    axes, reduced = list(range(len(box))), [*map(len, box[parallel:])]
    a, b = (np.broadcast_to(x.astype(np.float64), [*x.shape[:parallel], *reduced]) for x in (a, b))
    total: Array = np.einsum(a, axes, b, axes, axes[:parallel], optimize=True)
    return total.reshape(*total.shape, *[1] * len(reduced))


HELPERS = {function.__name__: function for function in (view, position, gather, saturated, reduce, dot)}
NAMES = {"np": np, "nan": math.nan, "inf": math.inf, "erf": np.vectorize(math.erf, otypes=[float])} | HELPERS
NAMES |= {dtype.name: dtype.numpy.type for dtype in dtypes.ALL}

# From a kernel to code

TEMPLATES = {op: f"np.{op}({{args}})" for op in MATH | {"abs", "where"}} | {
    "const": "{dtype}({attr})",
    "axis": "position(box, {attr})",
    "cast": "{0}.astype({dtype})",
    "bitcast": "{0}.view({dtype})",
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}",
    "max": "np.maximum({args})", "min": "np.minimum({args})",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}",
    "shl": "{0} << {1}", "shr": "{0} >> {1}",
    "quot": "({0} - np.fmod({args})) // {1}", "rem": "np.fmod({args})",  # towards zero, as in C
    "erf": "erf({0})",
    "sum": "reduce(box, parallel, np.add, {0})",
    "prod": "reduce(box, parallel, np.multiply, {0})",
    "amax": "reduce(box, parallel, np.maximum, {0})",
    "amin": "reduce(box, parallel, np.minimum, {0})",
    "dot": "dot(box, parallel, {args}).astype({dtype})",
}  # fmt: skip


def generate(kernel: Kernel) -> str:
    """The source of a function that runs `kernel` on one box."""
    names = {node: f"v{number}" for number, node in enumerate(kernel.nodes)}
    stored = {store.access.buffer for store in kernel.stores}

    def place(access: Access) -> str:
        buffer, strides, offset = access
        return f"box, buffers[{buffer}], {kernel.buffers[buffer]}, {strides}, {offset}"

    def expression(node: Expr) -> str:
        args = [names[arg] for arg in node.args]
        if node.op == "load" and args:
            return f"gather({place(node.attr)}, {args[0]})"
        if node.op == "load":  # an update in place must see the old values, and a view would not
            return f"view({place(node.attr)})" + (".copy()" if node.attr.buffer in stored else "")
        if node.op == "cast" and node.args[0].dtype.is_float and node.dtype.is_integer:
            return f"saturated({args[0]}, {node.dtype})"
        return TEMPLATES[node.op].format(*args, args=", ".join(args), dtype=node.dtype, attr=node.attr)

    lines = [f"{names[node]} = {expression(node)}" for node in kernel.nodes]
    lines += [f"view({place(access)})[...] = {names[value]}" for access, value in kernel.stores]
    return "\n    ".join(["def kernel(box, parallel, buffers):", *lines])


def run_scatter(work: Scatter, target: Array, index: Array, source: Array) -> None:
    def rows(buffer: Array, dtype: DType, count: int, width: int) -> Array:
        return strided(buffer, dtype.numpy.type, (work.batch, count, width), (count * width, width, 1))

    target = rows(target, work.dtype, work.rows, work.width)
    index = rows(index, dtypes.int64, work.count, 1)[..., 0]
    source = rows(source, work.dtype, work.count, work.width)
    b, i = np.nonzero(index >= 0)
    if work.accumulate:
        np.add.at(target, (b, index[b, i]), source[b, i])
    else:  # of several writes to one row, NumPy keeps the last
        target[b, index[b, i]] = source[b, i]


@functools.lru_cache(4096)  # equal work is equal in Python too, so it compiles once
def prepare(work: Work) -> Callable[..., object]:
    """The function that does `work` on its buffers."""
    if isinstance(work, External):
        return work.call
    if isinstance(work, Scatter):
        return functools.partial(run_scatter, work)
    scope: dict[str, Any] = dict(NAMES)
    exec(generate(work), scope)
    whole, parallel = tuple(map(range, work.shape)), len(work.parallel)
    is_product = any(node.op == "dot" for node in work.reductions)

    def run(*buffers: Array) -> None:
        for box in [whole] if is_product else boxes(whole, parallel):
            scope["kernel"](box, parallel, buffers)

    return run


# The backend


class NumpyBackend(Backend):
    """A buffer is an array of bytes."""

    contract = 1
    hardware = f"NumPy {np.__version__}"
    claims = frozenset({"matmul"})

    def __init__(self, index: int = 0) -> None:
        if index != 0:
            raise ValueError("there is only one, called numpy")
        super().__init__(index)
        self.used = self.peak = 0

    def allocate(self, size: int) -> Array:
        buffer = np.empty(size, np.uint8)
        self.count(size)
        weakref.finalize(buffer, self.count, -size)
        return buffer

    def count(self, size: int) -> None:
        self.used += size
        self.peak = max(self.peak, self.used)

    def memory(self) -> Memory:
        return Memory(self.used, self.peak, cached=0)

    def offset(self, buffer: Array, start: int) -> Array:
        return buffer[start:]

    def upload(self, buffer: Array, data: Array) -> None:
        buffer[: len(data)] = data

    def download(self, buffer: Array, data: Array) -> None:
        data[:] = buffer[: len(data)]

    def synchronize(self) -> None:
        """All work is done by the time that its call returns."""

    def link(self, program: Program, fixed: Mapping[int, Array]) -> Run:
        steps = [(prepare(step.work), step.buffers) for step in program.steps]

        def run(given: Sequence[Array]) -> None:
            rest = iter(given)
            slots = [fixed[slot] if slot in fixed else next(rest) for slot in range(len(program.sizes))]
            with np.errstate(all="ignore"):
                for function, refs in steps:
                    function(*[slots[slot][start:] for slot, start in refs])

        return run

    # The rest is optional.

    def supports(self, op: str, dtype: DType) -> bool:
        """NumPy has no `erf`, and Python's is slow. For float32, core can write it in other ops."""
        return (op, dtype) != ("erf", dtypes.float32)

    def claim(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
    ) -> External | None:
        """`dot` works in float64, so BLAS on float32 itself is faster."""
        if op != "matmul" or inputs[0].dtype is not dtypes.float32:
            return None

        def call(*buffers: Array) -> None:
            operands = zip(buffers, [*inputs, *outputs])
            a, b, out = (strided(buffer, np.float32, x.shape, x.strides) for buffer, x in operands)
            np.matmul(a, b, out=out)

        return External("numpy.matmul", call, inputs=(None, None), outputs=(outputs[0].strides,))
