"""CUDA C under construction, and the finished routine with all that its launch needs."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from adjoin.backend import Access, DType, Kernel, dtypes
from adjoin_cuda.codegen.scalars import ctype, literal

THREADS = 256
MOST_BLOCKS = 2**31 - 1


class Target(NamedTuple):
    """What generated code knows about a card."""

    arch: int
    """The compute capability, as in 90."""
    processors: int

    @property
    def splits_floats(self) -> bool:
        """Only on the cards made for data centres are three TF32 products quicker than one in float32."""
        return self.arch in (80, 90, 100)


class TensorMap(NamedTuple):
    """Lines of half-precision elements in a buffer, from which the copy engine takes square boxes."""

    buffer: int
    offset: int
    length: int
    lines: int
    pitch: int
    """In bytes, as `offset` is."""
    box: int


class Routine(NamedTuple):
    """The work of one block, as the body of a device function of `(Args a, u32 block)`."""

    kind: str
    headers: tuple[str, ...]
    """The files of helpers that it needs besides the prelude, each after those that it uses."""
    fields: str
    """The members of `Args`: a pointer for each buffer, then the numbers."""
    body: str
    numbers: bytes
    blocks: int
    threads: int
    shared: int
    maps: tuple[TensorMap, ...] = ()
    """The last members of `Args`. A routine that has any takes whole processors, and shares no launch."""
    cluster: int = 1
    resident: int = 0
    """How many blocks must fit a processor, if that is to limit their registers."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def largest_divisor(n: int, limit: int) -> int:
    """The largest divisor of `n` that is at most `limit`, or 1."""
    return max(d for d in range(1, max(min(limit, n), 1) + 1) if n % d == 0)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (max(n, 1) - 1).bit_length()


def index_dtype(kernel: Kernel) -> DType:
    """int32 if it holds every position and affine address, with room for the overshoot of a last block."""
    accesses = [node.attr for node in kernel.nodes if node.op == "load"]
    accesses += [store.access for store in kernel.stores]
    reach = [math.prod(kernel.parallel), math.prod(kernel.reduced)]
    for access in accesses:
        reach.append(abs(access.offset) + sum(abs(s) * (n - 1) for s, n in zip(access.strides, kernel.shape)))
    return dtypes.int32 if max(reach) < 2**31 - 2**20 else dtypes.int64


class Code:
    """Collects statements. In generic code, numbers become launch arguments instead of literals."""

    def __init__(self, buffers: Sequence[DType], generic: bool, index: DType) -> None:
        self.generic = generic
        self.index = index
        self.unsigned = dtypes.uint32 if index is dtypes.int32 else dtypes.uint64
        self._fields = [f"{ctype(dtype)}* p{i};" for i, dtype in enumerate(buffers)]
        self.arguments: dict[str, tuple[float, DType]] = {}
        self._strides: dict[Access, list[str]] = {}
        self._lines: list[str] = []
        self._depth = 1

    def add(self, statement: str) -> None:
        self._lines.append("    " * self._depth + statement)

    def name(self) -> str:
        """A fresh name for a variable that the next statement declares."""
        return f"v{len(self._lines)}"

    def let(self, kind: DType | str, value: str) -> str:
        name = self.name()
        self.add(f"{kind if isinstance(kind, str) else ctype(kind)} {name} = {value};")
        return name

    @contextlib.contextmanager
    def block(self, opening: str, closing: str = "") -> Iterator[None]:
        self.add(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}" + closing)

    def when(self, *conditions: str | None) -> contextlib.AbstractContextManager[None]:
        """A block that runs if all the conditions hold. None stands for one that always does."""
        condition = " && ".join(filter(None, conditions))
        return self.block(f"if ({condition})") if condition else contextlib.nullcontext()

    def number(self, value: float, dtype: DType | None = None) -> str:
        """A size, stride or constant; of the index type by default."""
        dtype = dtype or self.index
        if not self.generic:
            return literal(value, dtype)
        field = f"n{len(self._fields)}"
        self._fields.append(f"{ctype(dtype)} {field};")
        self.arguments[f"a.{field}"] = value, dtype
        return f"a.{field}"

    def strides(self, access: Access) -> list[str]:
        """An access's strides and then its offset. All its uses share them, and so share their arithmetic."""
        if access not in self._strides:
            strides = [self.number(stride) if stride else "0" for stride in access.strides]
            self._strides[access] = [*strides, self.number(access.offset)]
        return self._strides[access]

    def count(self, value: int) -> str:
        """A number of the unsigned index type, which divides faster."""
        return self.number(value, self.unsigned)

    def unravel(self, flat: str, extents: Sequence[int]) -> list[str]:
        """The position along each axis of the element `flat`, which is in range."""
        positions = []
        for extent in reversed(extents[1:]):
            flat, size = self.let(self.unsigned, flat), self.count(extent)
            positions.append(self.let(self.index, f"{flat} % {size}"))
            flat = f"{flat} / {size}"
        return [self.let(self.index, flat), *reversed(positions)] if extents else []

    def clamp(self, position: str, last: int, exact: bool) -> tuple[str, str | None]:
        """`position` held to at most `last`, and the condition that it was. `exact` says that it always is.

        Threads past the end repeat the last one's loads, so that only their effects need a branch.
        """
        position = self.let(self.unsigned, position)
        if exact and not self.generic:
            return position, None
        limit = self.count(max(last, 0))
        inside = self.let("bool", f"{position} <= {limit}")
        return self.let(self.unsigned, f"{inside} ? {position} : {limit}"), inside

    def finish(self, kind: str, blocks: int, threads: int, shared: int, *headers: str) -> Routine:
        numbers = b""
        for value, dtype in self.arguments.values():
            numbers += bytes(-len(numbers) % dtype.itemsize) + np.array(value, dtype.numpy).tobytes()
        numbers += bytes(-len(numbers) % 8)
        fields, body = " ".join(self._fields), "\n".join(self._lines)
        return Routine(kind, headers, fields, body, numbers, blocks, threads, shared)
