"""Watching user code while it is traced: what it can reach, what it changes, and what no replay could do."""

import gc
import io
import os
import pickle
import random
import string
import sys
import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from adjoin.core.device import device
from adjoin.core.graph import TraceError
from adjoin.core.modes import modes
from adjoin.files.reading import read_file
from adjoin.jit.code import FORMATTERS, is_library, is_standard
from adjoin.jit.places import Namespace, Place
from adjoin.jit.probes import DEFAULT_DEVICE, contents_of, level_of
from adjoin.jit.reach import Reach
from adjoin.jit.snapshot import Snapshot, tensors_in

_FIXES = {
    "generator": "draws from {}, and a replay would repeat the same numbers; use aj.random, or pass them in",
    "iterator": "advances the iterator {}, which a replay would not; take the item outside and pass it in",
}
_NO_CHECKS = "a compiled program cannot look for NaN; put `with aj.detect_nan():` around the call"
_ASIDES = "logging", "warnings", "importlib._bootstrap", "_frozen_importlib"


class Change(NamedTuple):
    """The entries of one container that the traced code set."""

    place: Place
    values: dict[Any, Any]


def _user_line(frame: FrameType | None) -> str:
    while frame and frame.f_back and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return f"at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _is_generated(frame: FrameType) -> bool:
    """Whether the code was written by `namedtuple`, or by `dataclass` for a library's class."""
    namespace = frame.f_globals
    return "_tuple_new" in namespace or is_library(namespace.get("__file__") or "")


def _is_aside(frame: FrameType) -> bool:
    """Whether the call logs, warns or imports. Like `print`, these run only while tracing."""
    module = frame.f_globals.get("__name__")
    return module in _ASIDES or (module, frame.f_code.co_name) == ("tqdm.std", "write")


def _serves_user(frame: FrameType | None) -> bool:
    """Whether the standard library's `frame` was called by the user's code, and not by core or NumPy."""
    while frame and is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and not is_library(frame.f_code.co_filename)


def last_name(path: str) -> str:
    """The variable or attribute that a path ends with."""
    return path.split("[")[0].rpartition(".")[2]


class Watch:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.roots = roots
        self.snapshot = Snapshot(roots, Reach())
        self._refusal: str | None = None
        self._detects_nan = modes.detect_nan
        self._aside: tuple[FrameType, tuple[str, ...]] | None = None
        """While nothing is watched: the frame, and the events in it, that end this."""

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls `function`. Raises if it does something that a replay could not."""
        numpy_state = pickle.dumps(np.random.get_state())
        profiler: Any = sys.getprofile()
        collecting, hook = gc.isenabled(), profiler if callable(profiler) else None
        try:
            gc.disable()  # finalizers and the collector's callbacks would pass for the function's own code
            sys.setprofile(self._on_event)
            result = function()
        except TraceError as error:
            lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
            for file, line in [place for place in lines if not is_library(place[0])][-1:]:
                error.args = (f"at {file}:{line}: {error}",)
            raise
        finally:
            try:
                sys.setprofile(hook)
            finally:  # Ctrl-C can follow any call
                if collecting:
                    gc.enable()
            if hasattr(profiler, "enable"):  # cProfile's hook is not a function
                profiler.enable()
        reach = self.snapshot.reach
        # A thread that loads data may have drawn meanwhile, so the code must also name the module.
        path = self.snapshot.path_of(np.random)
        if path is None and "random" in reach.attributes and self.snapshot.path_of(np) is not None:
            path = "np.random"
        if path and pickle.dumps(np.random.get_state()) != numpy_state:
            self._refuse(reach.line_of(last_name(path)), "generator", "np.random")
        for probe in self.snapshot.probes.values():
            if probe.kind != "data" and probe.read() != probe.before:
                self._refuse(reach.line_of(last_name(probe.path)), probe.kind, probe.path)
        if self._refusal:
            raise TraceError(self._refusal)
        return result

    def _refuse(self, where: str, kind: str, what: str) -> None:
        self._refusal = self._refusal or f"the code {where} {_FIXES[kind].format(what)}"

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._aside:
            if frame is self._aside[0] and event in self._aside[1]:
                self._aside = None
        elif event == "c_call" and function is print:  # a notebook's stdout is Python code with much state
            self._aside = frame, ("c_return", "c_exception")
        elif event == "call" and _is_aside(frame):
            self._aside = frame, ("return",)
            if frame.f_code.co_qualname in ("Logger.isEnabledFor", "Logger.getEffectiveLevel"):
                self.snapshot.reach.add_setting(level_of(frame.f_locals["self"]))
        elif event == "call":
            filename = frame.f_code.co_filename
            if frame.f_code is TraceError.__init__.__code__:
                # Code that catches it goes on in another way than it would eagerly.
                self._refusal = self._refusal or f"{_user_line(frame)}: {frame.f_locals['message']}"
            if frame.f_code is device.__code__ and frame.f_locals["name"] is None and not modes.devices:
                self.snapshot.reach.add_setting(DEFAULT_DEVICE)
            if frame.f_code is read_file.__code__:
                self.snapshot.reach.add_setting(contents_of(frame.f_locals["path"]))
            if modes.detect_nan and not self._detects_nan:
                self._refusal = self._refusal or f"{_user_line(frame)}: {_NO_CHECKS}"
            if is_standard(filename) and _serves_user(frame):
                self.snapshot.hand_over(frame)
                if frame.f_code is string.Formatter.vformat.__code__:
                    self.snapshot.fill_in(frame.f_locals["format_string"])
            if is_library(filename) or _is_generated(frame):
                return
            self.snapshot.extend(frame)
            for path, iterator in self.snapshot.iterators.items():
                if getattr(iterator, "gi_frame", None) is frame:
                    self._refuse(_user_line(frame.f_back), "iterator", path)
        elif event == "c_call" and (function is dir or function.__name__ in FORMATTERS):
            if function is dir and _serves_user(frame):
                self.snapshot.reach.add_listing()
            elif isinstance(template := getattr(function, "__self__", None), str) and _serves_user(frame):
                self.snapshot.fill_in(template)
        elif event == "c_call" and modes.tracer is not None:
            owner = getattr(function, "__self__", None)
            if function is os.urandom or isinstance(owner, random.Random):
                self._refuse(_user_line(frame), "generator", "Python's or NumPy's random numbers")
            elif isinstance(owner, io.IOBase) and function.__name__.startswith("read"):
                if file := self.snapshot.path_of(owner):
                    self._refuse(_user_line(frame), "iterator", file)
            elif function is next and not is_library(frame.f_code.co_filename):
                # Some iterators show no progress. One that the code names is taken to be the one advanced.
                names = (*frame.f_code.co_names, *frame.f_code.co_freevars, *frame.f_code.co_varnames)
                for path in self.snapshot.iterators:
                    if last_name(path) in names or path.startswith("argument"):
                        self._refuse(_user_line(frame), "iterator", path)

    def changes(self) -> list[Change]:
        """What has been set in the containers that the code can reach."""
        found = [
            Change(place, place.changed(self._can_reach(place))) for place in self.snapshot.places.values()
        ]
        return [change for change in found if change.values]

    def _can_reach(self, place: Place) -> Callable[[Any], bool]:
        watched, reach = place.watched, self.snapshot.reach
        if watched is None:
            return lambda key: True
        is_globals = isinstance(place, Namespace) and not place.path
        new = () if is_globals else reach.attributes
        return lambda key: key in watched or (key in new and key not in place.before)

    def changed_data(self) -> list[str]:
        """The paths of the arrays and sets that have been written to."""
        probes = self.snapshot.probes.values()
        return [probe.path for probe in probes if probe.kind == "data" and probe.read() != probe.before]

    def undo(self) -> None:
        """Puts the containers back as they were, so that a failed trace leaves no tensors without data."""
        for place, values in self.changes():
            place.restore(values)
        for cache in self.snapshot.caches:
            if tensors_in(cache.added()):
                cache.function.cache_clear()

    def before(self) -> Snapshot:
        """The snapshot that a call just like this one would take, given all the code that ran."""
        return Snapshot(self.roots, self.snapshot.reach, self.snapshot)
