"""Programs: kernels and vendor calls, in order, with their memory planned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from adjoin.backend.kernel import Kernel, Scatter
from adjoin.core.dtypes import DType

Buffer = Any
"""Device memory, opaque to core. It is released when the last reference to it goes."""

Strides = tuple[int, ...]


class Operand(NamedTuple):
    """An array as a fast path sees it. Strides count elements, and are 0 along broadcast axes."""

    shape: tuple[int, ...]
    dtype: DType
    strides: Strides
    aligned: bool = True
    """Whether the first element lies on a 16-byte boundary."""


@dataclass(frozen=True, eq=False)
class External:
    """Work that core cannot see into, such as a call to a vendor's library.

    Its buffers are the inputs, the outputs, and then the workspace if it has one.
    """

    name: str
    call: Callable[..., object]
    """Runs the work. The backend that made it is its only caller; by default it gets the buffers."""
    inputs: tuple[Strides | None, ...]
    """For each input, None to take it as offered, or the dense strides of the aligned copy wanted."""
    outputs: tuple[Strides, ...]
    """The strides of each output: dense ones, or those suggested."""
    workspace: int = 0
    eager_only: bool = False
    """Whether a compiled function should use the op's definition, which fuses with what follows it."""
    urgent: bool = False
    """Whether to start it as soon as its operands can be made, so that later work overlaps it."""


Work = Kernel | Scatter | External


class Ref(NamedTuple):
    """A place in memory: `offset` bytes into one of the program's slots."""

    slot: int
    offset: int


@dataclass(frozen=True)
class Step:
    work: Work
    buffers: tuple[Ref, ...]
    written: tuple[bool, ...]
    """For each buffer, whether the step writes to it."""
    after: tuple[int, ...]
    """The earlier steps that must finish first. Reuse of memory counts, so any such order is right."""
    label: str
    """The ops inside, for people. It holds users' text: never put it into generated code."""


@dataclass(frozen=True)
class Program:
    """Steps in a valid order, over numbered slots of memory (inputs, results and one arena)."""

    steps: tuple[Step, ...]
    sizes: tuple[int, ...]
    """The bytes of each slot that steps may touch."""
    generic: bool
    """True for an eager op. Its kernels should take sizes, strides and constants as launch arguments,
    so that other shapes reuse their code. False for a compiled function, which is worth specialising."""
