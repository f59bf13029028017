"""Snapshots: all the Python data that the traced code can reach.

A snapshot walks from the function, its arguments and the globals that it names. Containers are followed
whole, and objects through the attributes whose names occur in code that ran. Each value gives a token; two
snapshots with equal tokens lead to the same trace, on their own tensors.
"""

import functools
import gc
import hashlib
import io
import operator
import pickle
import sys
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from adjoin.core import nest
from adjoin.core.device import Device
from adjoin.core.dtypes import DType
from adjoin.core.gradients import Gradients
from adjoin.core.tensor import Tensor
from adjoin.core.value import Spec
from adjoin.jit.code import Reach, is_library, names_in
from adjoin.jit.places import ClassNamespace, Elements, Fields, Namespace, Place, slots_of
from adjoin.ops.kernel import Elementwise

_PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, type(...), DType, Device}
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
}
_GENERATORS = np.random.Generator, np.random.RandomState, np.random.BitGenerator


def is_plain(value: Any) -> bool:
    """Whether `value` is immutable, and told from others by its `plain_token`."""
    return type(value) in _PLAIN or isinstance(value, np.number | np.bool_ | np.str_ | np.dtype)


def plain_token(value: Any) -> object:
    return type(value), value if isinstance(value, str | bytes | int) else repr(value)


def tensor_token(tensor: Tensor) -> tuple[Spec, type]:
    return tensor._value.spec.plain(), type(tensor._origin)


class Probe(NamedTuple):
    """State that lies inside a C object, and can only be compared as a whole."""

    path: str
    read: Callable[[], object]
    before: object
    kind: str


def _digest(array: Any) -> object:
    return array.shape, array.dtype, hashlib.blake2b(array.tobytes(), digest_size=16).digest()


def _progress(iterator: Any) -> object:
    return operator.length_hint(iterator, -1), repr(iterator)


class Snapshot:
    """With `earlier`, it shows the containers as they were when that snapshot first saw them."""

    def __init__(self, roots: Mapping[str, Any], reach: Reach, earlier: "Snapshot | None" = None) -> None:
        self.reach = reach
        self.tokens: list[object] = []
        self.paths: list[str] = []
        self.tensors: list[Tensor] = []
        self.places: dict[int, Place] = {}
        """By the id of the object whose contents they are, negated for slots."""
        self.probes: dict[int, Probe] = {}
        self.iterators: dict[str, Any] = {}
        self._earlier = earlier
        self.seen: dict[int, tuple[int, Any]] = {}
        self._queue: deque[tuple[Any, str]] = deque((value, path) for path, value in roots.items())
        self._waiting: dict[str, list[Place]] = {}
        """For each attribute name that no code has used yet, the objects that have it."""
        self._objects: list[Place] = []
        self._drain()
        for code, namespace in reach.codes.items():
            self._follow_globals(code, namespace)
        self._earlier = None

    def extend(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Takes in what `code` can reach, just before it first runs."""
        reflected = self.reach.all_attributes
        self.reach.add(code, namespace)
        for name in names_in(code).attributes:
            for place in self._waiting.pop(name, ()):
                self._follow(place, name)
        if self.reach.all_attributes and not reflected:
            for place in list(self._objects):
                self._follow_all(place)
        self._follow_globals(code, namespace)

    def _follow_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        names = names_in(code)
        place = self._place(id(namespace), lambda: Namespace(namespace, ""))
        place.sized = False  # scripts add globals all the time
        for name in names.globals:
            self._follow(place, name)
        self._queue += [(sys.modules.get(name), name) for name in names.imports]
        self._drain()

    def _place(self, key: int, make: Callable[[], Place]) -> Place:
        if key not in self.places:
            place = self.places[key] = make()
            if self._earlier and key in self._earlier.places:
                place.before = self._earlier.places[key].before
        return self.places[key]

    def _follow(self, place: Place, key: Any) -> None:
        if place.watched is not None and key not in place.watched:
            place.watched[key] = None
            if key in place.before:
                self._queue.append((place.before[key], place.path_to(key)))

    def _follow_all(self, place: Place) -> None:
        for key, value in place.before.items():
            if not isinstance(place, Elements | Namespace):
                self._queue.append((key, f"a key of {place.path}"))
            self._queue.append((value, place.path_to(key)))
        place.watched = None

    def _follow_named(self, place: Place, is_object: bool = False) -> None:
        if is_object and self.reach.all_attributes:
            return self._follow_all(place)
        self._objects += [place] if is_object else []
        for name in place.before:
            if name in self.reach.attributes:
                self._follow(place, name)
            else:
                self._waiting.setdefault(name, []).append(place)

    def _drain(self) -> None:
        while self._queue:
            value, path = self._queue.popleft()
            if is_plain(value):
                token = plain_token(value)
            elif id(value) in self.seen:
                token = "the same as", self.seen[id(value)][0]
            else:
                self.seen[id(value)] = len(self.tokens), value
                token = self._visit(value, path)
            self.tokens.append(token)
            self.paths.append(path)

    def _visit(self, value: Any, path: str) -> object:
        """Queues what `value` holds, and gives its token."""
        kind = type(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return tensor_token(value)
        if kind in _WRAPPERS:
            self._queue += [(getattr(value, name), path) for name in _WRAPPERS[kind]]
            return kind
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return self._probe(value, path, _digest, "data")
        if isinstance(value, set | frozenset):
            self._queue += [(member, f"a member of {path}") for member in value if not is_plain(member)]
            return self._probe(value, path, frozenset, "data")
        if isinstance(value, bytearray):
            return self._probe(value, path, bytes, "data")
        if isinstance(value, Elementwise):
            is_fixed = value.outside() is None
            return id(value), None if is_fixed else self._probe(value, path, type(value).outside, "data")
        if isinstance(value, FunctionType):
            self._visit_function(value, path)
        elif isinstance(value, ModuleType):
            if value.__name__ not in ("adjoin", "builtins") and not value.__name__.startswith("numpy"):
                self._follow_named(self._place(id(vars(value)), lambda: Namespace(vars(value), path)))
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            return self._visit_object(value, path)
        return id(value)

    def _probe(self, value: Any, path: str, read: Callable[[Any], object], kind: str) -> object:
        earlier = self._earlier and self._earlier.probes.get(id(value))
        probe = self.probes[id(value)] = earlier or Probe(
            path, functools.partial(read, value), read(value), kind
        )
        return probe.before if kind == "data" else None

    def _visit_function(self, function: FunctionType, path: str) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if id(cell) not in self.places:
                self._follow_all(
                    self._place(id(cell), functools.partial(Fields, cell, name, ("cell_contents",)))
                )
        if not is_library(function.__code__.co_filename):
            names = "__defaults__", "__kwdefaults__"
            if function.__defaults__ or function.__kwdefaults__:
                self._follow_all(self._place(-id(function), lambda: Fields(function, path, names)))
            if vars(function):
                self._follow_named(self._place(id(vars(function)), lambda: Namespace(vars(function), path)))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            own = not is_library(file) if file else base.__module__ not in sys.builtin_module_names
            if own and id(base) not in self.places:
                self._follow_named(
                    self._place(id(base), functools.partial(ClassNamespace, base, base.__name__))
                )

    def _visit_object(self, value: Any, path: str) -> object:
        kind = type(value)
        size = None
        if isinstance(value, tuple | np.ndarray):
            items = list(value.flat) if isinstance(value, np.ndarray) else value
            self._queue += [(item, f"{path}[{i}]") for i, item in enumerate(items)]
            size = len(items)
        elif isinstance(value, dict | MappingProxyType | list | deque):
            place = self._place(
                id(value), lambda: (Elements if isinstance(value, Sequence) else Place)(value, path)
            )
            self._follow_all(place)
            size = len(place.before)
        elif isinstance(value, _GENERATORS):
            self._probe(value, path, pickle.dumps, "generator")
        elif isinstance(value, weakref.ref):
            self._queue.append((value(), path))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators[path] = value
            if not isinstance(value, GeneratorType) and not hasattr(value, "__dict__"):
                self._probe(value, path, _progress, "iterator")
                self._queue += [
                    (inner, path) for inner in gc.get_referents(value) if isinstance(inner, Iterator)
                ]
        self._visit_class(kind)
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            place = self._place(id(attributes), lambda: Namespace(attributes, path))
            if isinstance(value, Gradients | UserDict | UserList):  # library code reads these for the user
                self._follow_all(place)
            else:
                self._follow_named(place, is_object=True)
                self._follow(place, "__wrapped__")
        if slots := slots_of(kind):
            self._follow_named(self._place(-id(value), lambda: Fields(value, path, slots)), is_object=True)
        by_content = size is not None or isinstance(value, SimpleNamespace) or nest.container(value)
        return (kind, size) if by_content else id(value)

    def difference(self, other: "Snapshot") -> str | None:
        """The path to the first value that differs, if one does."""
        for ours, theirs, path, their_path in zip(self.tokens, other.tokens, self.paths, other.paths):
            if ours != theirs or path != their_path:
                return path
        longer = max(self.paths, other.paths, key=len)
        return longer[-1] if len(self.paths) != len(other.paths) else None
