"""A user's own kernel, as a backend gets it: `claim("raw_kernel", inputs, outputs, {"launch": launch})`."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class RawLaunch:
    """The kernel expects contiguous, aligned arrays. The inputs are offered so."""

    class Pointer(NamedTuple):
        buffer: int
        """A position in `inputs + outputs`."""

    source: str
    name: str
    arguments: tuple[Pointer | int | float | bytes | None, ...]
    """One for each of the kernel's parameters. None is a null pointer."""
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int
    """The bytes of memory for each block to share, beyond what the source declares."""
    zeroed: tuple[bool, ...]
    """For each output, whether to fill it with zeros first."""
