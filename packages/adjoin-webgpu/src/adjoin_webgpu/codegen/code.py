"""WGSL under construction, and the finished shader with all that its dispatch needs."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from adjoin.backend import Access, DType
from adjoin_webgpu.codegen.scalars import bits, from_words, to_words, wgsl_type

THREADS = 256
"""The size of every workgroup. All adapters allow it."""


class Target(NamedTuple):
    """What generated code knows about an adapter."""

    processors: int
    shared: int
    """The bytes of a workgroup's own memory."""
    trips: int
    """How often one thread may go round its loops, all told."""


class Shader(NamedTuple):
    """Its bindings are the buffers, then a uniform: the byte at which each buffer begins, then `numbers`."""

    text: str
    numbers: bytes
    groups: int
    reach: tuple[int, ...]
    """How many bytes of each buffer it may touch, in whole words."""
    counted: int = 0
    """The most points that it numbers in one word."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Lines:
    """Collects the statements of a function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1

    def add(self, statement: str) -> None:
        self.lines.append("    " * self._depth + statement)

    def let(self, value: str, keyword: str = "let") -> str:
        name = f"v{len(self.lines)}"
        self.add(f"{keyword} {name} = {value};")
        return name

    def var(self, value: str) -> str:
        return self.let(value, "var")

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.add(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def when(self, *conditions: str | None) -> contextlib.AbstractContextManager[None]:
        """A block that runs if all the conditions hold. None stands for one that always does."""
        condition = " && ".join(filter(None, conditions))
        return self.block(f"if {condition}") if condition else contextlib.nullcontext()

    @contextlib.contextmanager
    def loop(self, start: str, end: str, step: str) -> Iterator[str]:
        name = f"v{len(self.lines)}"
        with self.block(f"for (var {name} = {start}; {name} < {end}; {name} += {step})"):
            yield name


class Code(Lines):
    """The body of a shader, which knows its `group` and its `thread`. Positions and addresses are u32.

    Memory is 32-bit words. Smaller elements share one, so a buffer in which they are stored singly is atomic.
    """

    def __init__(self, buffers: Sequence[DType], generic: bool) -> None:
        super().__init__()
        self.buffers, self.generic = buffers, generic
        self.declarations: dict[str, None] = {}
        self._words = [0]
        self._atomic: set[int] = set()
        self._strides: dict[Access, list[str]] = {}

    def _word(self, value: int) -> str:
        self._words.append(value % 2**32)
        return _uniform(len(self.buffers) + len(self._words) - 1)

    def count(self, value: int) -> str:
        """A size or a stride. A negative one wraps, and so does the address that it goes into."""
        return self._word(value) if self.generic else f"{value % 2**32}u"

    def constant(self, value: float, dtype: DType) -> str:
        """It is never a literal, which a compiler would feel free to reason about: `x * 0` may be NaN."""
        return from_words([self._word(word) for word in bits(value, dtype)], dtype)

    def strides(self, access: Access) -> list[str]:
        """An access's strides and then its offset. All its uses share them."""
        if access not in self._strides:
            strides = [self.count(stride) if stride else "" for stride in access.strides]
            self._strides[access] = [*strides, self.count(access.offset)]
        return self._strides[access]

    def unravel(self, flat: str, axes: Sequence[int], shape: Sequence[int]) -> dict[int, str]:
        """The position along each of `axes` of their element `flat`, which is in range."""
        positions = {}
        for axis in reversed(axes[1:]):
            extent, rest = self.count(shape[axis]), self.let(flat)
            flat = self.let(f"{rest} / {extent}")
            positions[axis] = self.let(f"{rest} - {flat} * {extent}")
        return {axes[0]: self.let(flat), **positions} if axes else {}

    def clamp(self, position: str, size: int, multiple: int) -> tuple[str, str | None]:
        """`position` held below `size`, and the condition that it was. It is below the next `multiple`.

        Threads past the end repeat the last one's loads, so that only their effects need a branch.
        """
        position = self.let(position)
        if size % multiple == 0 and not self.generic:
            return position, None
        last = self.count(size - 1)
        return self.let(f"min({position}, {last})"), self.let(f"{position} <= {last}")

    def _element(self, buffer: int, address: str) -> str:
        return self.let(f"{_uniform(buffer)} / {self.buffers[buffer].itemsize}u + {address}")

    def load(self, buffer: int, address: str) -> str:
        dtype, at = self.buffers[buffer], self._element(buffer, address)
        if dtype.itemsize >= 4:
            return self.let(f"b{buffer}[{at}]")
        width, together = 8 * dtype.itemsize, 4 // dtype.itemsize
        word = f"word{buffer}({at} / {together}u)"
        return self.let(from_words([f"extractBits({word}, {at} % {together}u * {width}u, {width}u)"], dtype))

    def store(self, buffer: int, address: str, value: str) -> None:
        dtype, at = self.buffers[buffer], self._element(buffer, address)
        if dtype.itemsize >= 4:
            self.add(f"b{buffer}[{at}] = {value};")
            return
        self._atomic.add(buffer)
        width, together = 8 * dtype.itemsize, 4 // dtype.itemsize
        old, field = self.let(f"word{buffer}({at} / {together}u)"), to_words(value, dtype)
        new = f"insertBits({old}, {field}, {at} % {together}u * {width}u, {width}u)"
        self.add(f"atomicXor(&b{buffer}[{at} / {together}u], {old} ^ {new});")  # it flips only its own bits

    def store_word(self, buffer: int, address: str, values: Sequence[str]) -> None:
        """Stores small neighbours that fill a word. The buffer must take no `store`."""
        dtype, at = self.buffers[buffer], self._element(buffer, address)
        width = 8 * dtype.itemsize
        fields = [f"(({to_words(x, dtype)} & {2**width - 1}u) << {i * width}u)" for i, x in enumerate(values)]
        self.add(f"b{buffer}[{at} / {len(values)}u] = {' | '.join(fields)};")

    def finish(self, groups: int, elements: Sequence[int]) -> Shader:
        """`elements` is how far into each buffer the shader may go."""
        count, total = len(self.buffers), self.count(groups)
        self._words += [0] * (-(count + len(self._words)) % 4)
        lines = [line for buffer in range(count) for line in self._declare(buffer)]
        vectors = (count + len(self._words)) // 4
        lines += [
            f"@group(0) @binding({count}) var<uniform> numbers: array<vec4u, {vectors}>;",
            f"fn unknown_zero() -> u32 {{ return {_uniform(count)}; }}",
            *self.declarations,
            f"@compute @workgroup_size({THREADS})",
            "fn main(@builtin(workgroup_id) cell: vec3u, @builtin(num_workgroups) grid: vec3u,",
            "        @builtin(local_invocation_index) index: u32) {",
            "    let group = cell.y * grid.x + cell.x;",
            f"    let thread = index & {THREADS - 1}u;",  # its range lets a compiler drop checks of bounds
            f"    if group >= {total} {{ return; }}",
            *self.lines,
            "}",
        ]
        reach = tuple(ceil_div(n * dtype.itemsize, 4) * 4 for n, dtype in zip(elements, self.buffers))
        return Shader("\n".join(lines), struct.pack(f"{len(self._words)}I", *self._words), groups, reach)

    def _declare(self, buffer: int) -> Iterator[str]:
        dtype, atomic = self.buffers[buffer], buffer in self._atomic
        element = wgsl_type(dtype) if dtype.itemsize >= 4 else "atomic<u32>" if atomic else "u32"
        yield f"@group(0) @binding({buffer}) var<storage, read_write> b{buffer}: array<{element}>;"
        if dtype.itemsize < 4:
            word = f"atomicLoad(&b{buffer}[at])" if atomic else f"b{buffer}[at]"
            yield f"fn word{buffer}(at: u32) -> u32 {{ return {word}; }}"


def _uniform(word: int) -> str:
    return f"numbers[{word // 4}].{'xyzw'[word % 4]}"
