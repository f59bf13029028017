"""What holds for the current thread: gradients, precision, the default device and the tracer."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from adjoin.core import dtypes
from adjoin.core.dtypes import DType

if TYPE_CHECKING:
    from adjoin.core.device import Device
    from adjoin.core.graph import Interpreter
    from adjoin.jit.profiling import Profile


class Modes(threading.local):
    grad = True
    autocast: DType | None = None
    tf32 = False
    devices: tuple["Device", ...] = ()
    tracer: "Interpreter | None" = None
    profile: "Profile | None" = None
    host_runs: Counter[str] | None = None
    """Set inside `aj.allow_host_fallback`."""
    inside_grad = False
    """Whether `aj.grad` is running a function, whose backward pass may be differentiated in turn."""
    recomputed: Any = None
    """During a backward pass, what `aj.checkpoint` has computed again and is yet to be used."""


modes = Modes()


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Sets modes for a block."""
    before = [(name, getattr(modes, name)) for name in changes]
    vars(modes).update(changes)
    try:
        yield
    finally:
        vars(modes).update(before)


def is_tracing() -> bool:
    """Whether this thread's ops are being recorded, and not run."""
    return modes.tracer is not None


@contextmanager
def untraced() -> Iterator[None]:
    """A block that really runs, even while a function is being traced."""
    with unwatched(), using(tracer=None, grad=False, autocast=None):
        yield


@contextmanager
def unwatched() -> Iterator[None]:
    """A block of core's own work, spared the hook through which `aj.compile` watches every call."""
    hook = sys.getprofile() if is_tracing() else None
    if not callable(hook):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(hook)


@contextmanager
def no_grad() -> Iterator[None]:
    """A block, or a decorated function, whose results take no gradients."""
    before, modes.grad = modes.grad, False
    try:
        yield
    finally:
        modes.grad = before


@contextmanager
def autocast(dtype: DType | None) -> Iterator[None]:
    """Runs products, convolutions and attention in `dtype`, and statistics and losses in float32.

    `autocast(None)` turns this off for a block.
    """
    if dtype not in (None, dtypes.float16, dtypes.bfloat16):
        raise TypeError(f"autocast: dtype must be aj.bfloat16, aj.float16 or None, not {dtype!r}")
    with using(autocast=dtype):
        yield


@contextmanager
def allow_tf32() -> Iterator[None]:
    """Lets a device round the operands of float32 products to 10 bits of mantissa, where that is faster."""
    with using(tf32=True):
        yield


@contextmanager
def allow_host_fallback() -> Iterator[Counter[str]]:
    """Lets NumPy run, slowly, the kernels that a device cannot, in place of an `UnsupportedError`.

    `with aj.allow_host_fallback() as runs:` counts them, by the ops in each kernel.
    """
    outer, runs = modes.host_runs, Counter[str]()
    try:
        with using(host_runs=runs):
            yield runs
    finally:
        if outer is not None:
            outer.update(runs)
