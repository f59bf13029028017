"""Keeping Ctrl-C out of the middle of a change of state."""

import _signal  # type: ignore[import-not-found]  # `signal` adds 10 microseconds of conversions to enums
import functools
import threading
from collections.abc import Callable
from signal import SIGINT
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a Ctrl-C that comes during a call take effect when the call has ended."""

    @functools.wraps(function)
    def whole(*args: P.args, **kwargs: P.kwargs) -> R:
        handler = _signal.getsignal(SIGINT)
        if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
            return function(*args, **kwargs)
        caught: dict[int, Any] = {}
        _signal.signal(SIGINT, caught.__setitem__)
        try:
            return function(*args, **kwargs)
        finally:
            _signal.signal(SIGINT, handler)
            if caught:
                handler(*caught.popitem())

    return whole
