"""What holds for the current thread: gradients, precision, the default device and the tracer."""

import functools
import io
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from adjoin.core import dtypes
from adjoin.core.dtypes import DType

if TYPE_CHECKING:
    from adjoin.core.device import Device
    from adjoin.core.graph import Interpreter
    from adjoin.jit.profiling import Profile


P = ParamSpec("P")
R = TypeVar("R")


class Modes(threading.local):
    def __init__(self) -> None:
        self.grad = True
        self.autocast: DType | None = None
        self.tf32 = False
        self.devices: tuple[Device, ...] = ()
        self.tracer: Interpreter | None = None
        self.profile: Profile | None = None
        self.host_runs: Counter[str] | None = None
        """Set inside `aj.allow_host_fallback`."""
        self.detect_nan = False
        self.inside_grad = False
        """Whether `aj.grad` is running a function, whose backward pass may be differentiated in turn."""
        self.recomputed: Any = None
        """During a backward pass, what `aj.checkpoint` has computed again and is yet to be used."""


modes = Modes()


if TYPE_CHECKING:

    class _Closing:
        def __exit__(self, *error: object) -> None: ...

else:
    # Ctrl-C can strike as any Python function begins, even an `__exit__`. This one is C, and calls `close`.
    _Closing = io.IOBase


class Scope(_Closing):
    """Sets modes for one `with` block, or for each call of a function that it decorates."""

    closed = True  # or else its finalizer would close it again

    def __init__(self, changes: dict[str, Any], watched: bool = True) -> None:
        self._changes, self._watched, self._used = changes, watched, False

    def __enter__(self) -> None:
        if self._used:
            raise RuntimeError("this context manager has been used; call its function again for a new one")
        state, self._used = vars(modes), True
        hook = None if self._watched or not is_tracing() else sys.getprofile()
        restore = functools.partial(state.update, {name: state[name] for name in self._changes})
        self.close = functools.partial(_rehook, restore, hook) if callable(hook) else restore
        try:
            if callable(hook):
                sys.setprofile(None)
            state.update(self._changes)
        except BaseException:
            self.close()
            raise

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        changes, watched = self._changes, self._watched

        @functools.wraps(function)
        def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
            with Scope(changes, watched):
                return function(*args, **kwargs)

        return scoped


def _rehook(restore: Callable[[], None], hook: Any) -> None:
    restore()
    sys.setprofile(hook)


def using(**changes: Any) -> Scope:
    """Sets modes for a block."""
    return Scope(changes)


def is_tracing() -> bool:
    """Whether this thread's ops are being recorded, and not run."""
    return modes.tracer is not None


def untraced() -> Scope:
    """A block that really runs, even while a function is being traced."""
    return Scope({"tracer": None, "grad": False, "autocast": None}, watched=False)


def unwatched() -> AbstractContextManager[None]:
    """A block of core's own work, spared the hook through which `aj.compile` watches every call."""
    return Scope({}, watched=False) if is_tracing() else nullcontext()


def no_grad() -> Scope:
    """A block, or a decorated function, whose results take no gradients."""
    return using(grad=False)


def autocast(dtype: DType | None) -> Scope:
    """Runs products, convolutions and attention in `dtype`, and statistics and losses in float32.

    `autocast(None)` turns this off for a block.
    """
    if dtype not in (None, dtypes.float16, dtypes.bfloat16):
        raise TypeError(f"autocast: dtype must be aj.bfloat16, aj.float16 or None, not {dtype!r}")
    return using(autocast=dtype)


def allow_tf32() -> Scope:
    """Lets a device round the operands of float32 products to 10 bits of mantissa, where that is faster."""
    return using(tf32=True)


def detect_nan() -> Scope:
    """Raises `FloatingPointError` at the first op, forward or backward, that gives NaN or an infinity.

    The error names the op and your line. Infinities that you spell out, as in masks, may be passed on. Each
    result is checked as it is made, and compiled functions run op by op, so this is slow.
    """
    return using(detect_nan=True)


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
