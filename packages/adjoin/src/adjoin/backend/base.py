"""What a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adjoin.backend.graph import Graph
from adjoin.backend.kernel import Kernel
from adjoin.backend.program import Buffer, External, Operand, Program
from adjoin.backend.sharing import Sharing
from adjoin.core.dtypes import ALL, DType

VERSION = 1
"""The contract's version. It rises with any change that could break a backend, and not with additions."""

Run = Callable[[Sequence[Buffer]], None]


class Memory(NamedTuple):
    """Bytes in use now, the most ever in use, and bytes kept for reuse."""

    used: int
    peak: int
    cached: int


class NoRoomError(MemoryError):
    """From a `link` that needs memory of its own. Core frees what it can, and tries once more."""


class Reduction(NamedTuple):
    """The outline of a reduction, for a backend to say how it wants it run."""

    results: int
    length: int
    """The number of terms in each result."""
    contiguous: bool
    """Whether the terms of one result are neighbours in memory."""
    product: bool
    """Whether it is a `dot`."""
    passed_by: bool = False
    """Whether it sums down columns, and other work goes along their rows. Short parts could be tallies."""


class Backend(ABC):
    """One device. A plug-in names its subclass in the entry-point group `adjoin.backends`.

    The constructor raises if the device cannot be used, with the reason and the fix. Any thread may call
    any method, and work takes effect in the order of the calls.
    """

    contract: int = 1
    """The `VERSION` that the backend was written for, as a literal. Core refuses any but its own."""
    hardware: str = ""
    """What it runs on, for people."""
    dtypes: frozenset[DType] = frozenset(ALL)
    """What its tensors may hold. Core itself needs bool, int32, int64 and float32."""
    claims: frozenset[str] = frozenset()
    """The ops that `claim` has fast paths for, for `python -m adjoin devices` to list."""
    speed: int = 0
    """`aj.device("auto")` takes the highest. The CPU has 10."""
    max_buffers: int = 32
    """The most buffers that any one kernel gets. It must be at least 3."""
    arena_slack: int = 0
    """Bytes that a compiled program may take before it reuses memory. Reuse puts steps in order, so a
    backend that overlaps independent steps wants some."""
    sharing: Sharing | None = None
    """Set if other libraries can use the device's memory, and it theirs."""
    welcomes: Callable[[Kernel], bool] | None = None
    """Set to be offered kernels that store a `tally`, or have a `dot` for each of a few slices of an operand.
    It gets those for which this is true."""

    def __init__(self, index: int = 0) -> None:
        self.index = index

    @classmethod
    def for_arch(cls, arch: str) -> "Backend":
        """For `precompile --arch`: a backend that puts code for the hardware `arch` in its `DiskCache`.

        It need not compute anything, nor finish compiling before `synchronize`.
        """
        raise ValueError("it takes no --arch")

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """`size` bytes, which may be 0, aligned to at least 16. Raises MemoryError if there is no room."""

    @abstractmethod
    def offset(self, buffer: Buffer, start: int) -> Buffer:
        """The memory of `buffer` from byte `start` on. It keeps `buffer` alive."""

    @abstractmethod
    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        """Copies `data` to the start of `buffer`. The caller may change `data` as soon as this returns."""

    @abstractmethod
    def download(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        """Fills `data` from the start of `buffer`, after all earlier work."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all earlier work."""

    @abstractmethod
    def memory(self) -> Memory:
        """What `allocate` has handed out."""

    @abstractmethod
    def link(self, program: Program, fixed: Mapping[int, Buffer]) -> Run:
        """Compiles `program`, and returns the function that runs it.

        `fixed` holds the slots that are the same in every run. The function gets the buffers of the other
        slots, in order. Nothing may run before it is called. A generic program may be run by several
        threads at once; any other by one at a time.
        """

    def supports(self, op: str, dtype: DType) -> bool:
        """Whether `link` can run an op of `Expr`, or "scatter", on `dtype`. The answer never changes.

        Core writes what is missing in terms of the rest, and where it cannot, raises or uses the host. It
        also asks about dtypes that are not in `dtypes`, since kernels use some inside, such as uint64.
        """
        return dtype in self.dtypes

    def claim(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
    ) -> External | None:
        """A fast path for one use of a composite op, or None to have it run by its definition.

        No operand is empty. The strides of `outputs` are a suggestion: contiguous at first, and if the
        results turn out to be parts of a larger array, those of that array in a second call. Ops with
        float32 products have the attribute `tf32`, which says whether the user allows that precision.
        """
        return None

    def claim_graph(self, graph: Graph, inputs: Sequence[Operand], generic: bool) -> External | None:
        """For engines with a compiler of their own: all of a program's ops as one call, or None.

        The graph's outputs are distinct, computed and not empty; inputs may be empty. The ops' names
        and attributes may change in any release, so a backend that reads them must pin core's version.
        """
        return None

    def can_host(self, reduction: Reduction) -> bool:
        """Whether a kernel that is arranged for this reduction is also a good place for full-size stores."""
        return True

    def split(self, reduction: Reduction) -> int:
        """Into about how many parts to cut a reduction, so that there are enough parallel points.

        Above 1, core makes one kernel for the parts and another that combines them. The answer must not
        depend on the number of threads.
        """
        return 1
