"""Snapshots: all the Python data that the traced code can reach.

A snapshot walks from the function, its arguments and the globals that it names. Containers are followed
whole, and objects through the attributes that the code that ran may have used on them. Each value gives a
token; two snapshots with equal tokens lead to the same trace, on their own tensors.
"""

import array
import ctypes
import functools
import gc
import io
import operator
import os
import pickle
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from adjoin.core import nest
from adjoin.core.modes import modes
from adjoin.core.tensor import Tensor
from adjoin.jit.code import fields_in, is_library, is_library_container, is_own, may_be_reloaded, names_in
from adjoin.jit.places import ClassNamespace, ContextCell, Elements, Fields, Namespace, Place, Tags, slots_of
from adjoin.jit.probes import Cache, Probe, digest, elements, progress
from adjoin.jit.reach import Reach
from adjoin.jit.tokens import is_plain, plain_token, tensor_token
from adjoin.jit.weak import REFERENCES, WeakEntry, class_of_target, read_target, target_of
from adjoin.ops.kernel import Elementwise

_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    functools.partialmethod: ("func", "args", "keywords"),
}
_C_METHODS = BuiltinMethodType, MethodWrapperType
_GETTERS = operator.attrgetter, operator.methodcaller
_REFLECTORS = set(map(id, (getattr, vars, *_GETTERS, pickle.dump, pickle.dumps, pickle.Pickler)))
_REFLECTORS |= {id(str.format), id(str.format_map)}
"""Under whatever name the code calls them, these read attributes that it does not spell out."""
_BUFFERS = bytearray, array.array, memoryview, ctypes._SimpleCData, ctypes.Array, ctypes.Structure
_CELL = ("cell_contents",)
_CACHED = type(functools.cache(len))
_SEALED = "adjoin.jit.", "logging"
"""The modules whose objects keep their own books, which no `getattr` in the user's code is after."""
_GENERATORS = np.random.Generator, np.random.RandomState, np.random.BitGenerator


class Snapshot:
    """With `earlier`, it shows the containers as they were when that snapshot first saw them."""

    def __init__(self, roots: Mapping[str, Any], reach: Reach, earlier: "Snapshot | None" = None) -> None:
        self.reach = reach
        self.tokens: list[object] = []
        self.paths: list[str] = []
        self.tensors: list[Tensor] = []
        self.tags: list[Tags] = []
        """The attributes of each tensor."""
        self.owners: list[Any] = []
        """The other objects whose `__dict__` is a place."""
        self.places: dict[object, Place] = {}
        """By the id of the object whose contents they are, negated for slots."""
        self.listed: list[Place] = []
        """The namespaces whose names matter, even where their values do not."""
        self.probes: dict[int, Probe] = {}
        self.caches: list[Cache] = []
        self.iterators: dict[str, Any] = {}
        self.shared: set[Tensor] = set()
        """The tensors that more than one path leads to."""
        self._earlier = earlier
        self.seen: dict[int, Any] = {}
        """By each object's id, the number of its token and the object."""
        self._weak: set[int] = set()
        """The ids of the targets of weak references."""
        self._queue: deque[tuple[Any, str]] = deque((value, path) for path, value in roots.items())
        self._waiting: dict[str, list[tuple[Place, type | None]]] = {}
        """For each name, the places and their owners' classes where no code has used it yet."""
        self._open: list[tuple[Place, type | None]] = []
        self._drain()
        for (code, _), namespace in reach.codes.items():
            self._follow_globals(code, namespace)
        for path, source, read in reach.settings:
            self.paths.append(path)
            self.tokens.append(self._probe(source, path, read, "data"))
        self._earlier = None

    def extend(self, frame: FrameType) -> None:
        """Takes in what a call can reach, just before it begins."""
        if names := self.reach.add(frame):
            if (frame.f_code, id(frame.f_globals)) in self.reach.codes:
                self._follow_globals(frame.f_code, frame.f_globals)
            self._reconsider(names)

    def hand_over(self, frame: FrameType) -> None:
        """Takes in a call of the standard library, which can reach only the objects that it is given."""
        packs = [value if type(value) is tuple else [value] for value in frame.f_locals.values()]
        given = [value for pack in packs for value in pack if id(value) in self.seen]
        if kinds := {
            type(value) for value in given if not isinstance(value, type | ModuleType | FunctionType)
        }:
            self._reconsider(self.reach.add_standard(frame, kinds))

    def fill_in(self, template: str) -> None:
        """Takes in a format string just before it is used, wherever it has come from."""
        if names := self.reach.add_template(template):
            self._reconsider(names)

    def _reconsider(self, names: Iterable[str]) -> None:
        """Follows what the reach has come to include: these `names`, and perhaps computed ones."""
        self._offer_again(names)
        self._drain()
        if self.reach.all_attributes or self.reach.whole:
            places, self._open = self._open, []
            for place, kind in places:
                self._follow_unnamed(place, kind)
            self._drain()

    def _offer_again(self, names: Iterable[str]) -> None:
        for name in names:
            for place, kind in self._waiting.pop(name, ()):
                self._offer(place, kind, name)

    def containers(self) -> list[object]:
        """The keys of the places, but for those of tensors that have no attributes."""
        return [key for key, place in self.places.items() if not (isinstance(place, Tags) and place.is_empty)]

    def path_of(self, value: Any) -> str | None:
        """The first path that leads to `value`, if one does."""
        return self.paths[self.seen[id(value)][0]] if id(value) in self.seen else None

    def uncallable(self) -> list[tuple[Place, str]]:
        """The attributes that are passed over only because they cannot be what the code calls."""
        return [(place, name) for name in self.reach.called for place, _ in self._waiting.get(name, ())]

    def _follow_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        names = names_in(code)
        is_new = id(namespace) not in self.places
        place = self._place(id(namespace), lambda: Namespace(namespace, ""))
        computes_names = "globals" in names.globals
        place.sized = computes_names or (place.sized and not is_new)  # scripts add globals all the time
        unnamed = [name for name in place.before if not name.startswith("__")] if computes_names else []
        for name in (*names.globals, *unnamed):
            self._follow(place, name)
        self._queue += [(sys.modules.get(name), name) for name in names.imports]
        self._drain()

    def _place(self, key: object, make: Callable[[], Place]) -> Place:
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

    def _follow_named(self, place: Place, kind: type | None = None, is_open: bool = False) -> None:
        """Follows the attributes of an instance of `kind`, or else those of a class, module or function.

        A name that the code computes may lead into it if it `is_open`.
        """
        if self.reach.lists and (is_open or not kind) and not isinstance(place, Fields):
            self.listed.append(place)
            self._queue.append((tuple(place.before), f"the attributes of {place.path}"))
        if is_open:
            self._follow_unnamed(place, kind)
        for name in place.before if place.watched is not None else ():
            self._offer(place, kind, name)

    def _follow_unnamed(self, place: Place, kind: type | None) -> None:
        if not (self.reach.all_attributes or kind in self.reach.whole):
            return self._open.append((place, kind))
        if kind:
            return self._follow_all(place)
        for name, value in place.before.items():  # only settings: its imports lead to all of Python
            if not (name.startswith("_") or callable(value) or isinstance(value, ModuleType)):
                self._follow(place, name)

    def _offer(self, place: Place, kind: type | None, name: str) -> None:
        if self.reach.reads(kind, name, place.before[name]):
            self._follow(place, name)
        else:
            self._waiting.setdefault(name, []).append((place, kind))

    def _drain(self) -> None:
        while self._queue:
            value, path = self._queue.popleft()
            if issubclass(type(value), REFERENCES):  # first, since any other question would reach the target
                token = self._visit_reference(value, path)
            elif is_plain(value):
                token = plain_token(value)
                if type(value) is str and "{" in value:
                    self._offer_again(self.reach.add_names(fields_in(value)))
            elif type(value) is tuple and all(map(is_plain, value)):  # equal ones need not be one object
                token = tuple(map(plain_token, value))
            elif id(value) in self.seen:
                token = "the same as", self.seen[id(value)][0]
                self._share(value)
            else:
                entry = len(self.tokens), value
                self.seen[id(value)] = WeakEntry(*entry) if id(value) in self._weak else entry
                token = self._visit(value, path)
            if issubclass(type(value), SimpleNamespace) and self.reach.may_survey(path):
                self._follow_whole(value)
            self.tokens.append(token)
            self.paths.append(path)

    def _follow_whole(self, namespace: SimpleNamespace) -> None:
        """Its `==` and its `repr` are C, so no code names the attributes that they read."""
        if (place := self.places[id(vars(namespace))]).watched is not None:
            self._follow_all(place)

    def _visit_reference(self, reference: Any, path: str) -> object:
        if (target := target_of(reference)) is not None:
            self._weak.add(id(target))
            self._queue.append((target, path))
        if type(reference) not in weakref.ProxyTypes and id(reference) not in self.seen:
            self.seen[id(reference)] = len(self.tokens), reference
            self._visit_object(reference, path)  # a subclass has attributes
        return type(reference), self._probe(reference, path, class_of_target, "data")

    def _held(self, value: Any) -> Any:
        """`value`, in a form that keeps it alive no longer than the user's data does."""
        return weakref.proxy(value) if id(value) in self._weak else value

    def _share(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.shared.add(value)
        elif isinstance(value, tuple):
            for item in value:
                self._share(item)

    def _visit(self, value: Any, path: str) -> object:
        """Queues what `value` holds, and gives its token."""
        kind = type(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            tags: Any = self._place(id(vars(value)), lambda: Tags(vars(value), path))
            self.tags.append(tags)
            self._follow_named(tags, kind, is_open=True)
            self._visit_class(kind)
            return tensor_token(value)
        if value is modes:  # a call's key has those that matter
            return kind
        if kind in _GETTERS:
            self._offer_again(self.reach.add_names(re.findall(r"\w+", repr(value))))
        if id(value) in _REFLECTORS:
            self.reach.all_attributes = True
        self.reach.lists |= value is dir
        if kind in _C_METHODS and not isinstance(value.__self__, ModuleType | None):
            self._queue.append((value.__self__, path))
            return kind, value.__qualname__
        if kind in _WRAPPERS:
            self._queue += [(getattr(value, name), path) for name in _WRAPPERS[kind]]
            return kind
        if isinstance(value, np.ndarray | np.void) and not value.dtype.hasobject:
            return self._probe(value, path, digest, "data")
        if isinstance(value, set | frozenset):
            self._queue += [(member, f"a member of {path}") for member in value if not is_plain(member)]
            return self._probe(value, path, frozenset, "data")
        if isinstance(value, _BUFFERS):
            return self._probe(value, path, bytes, "data")
        if isinstance(value, Elementwise):
            if type(value) is not Elementwise:  # a user's, which may read from outside
                self._follow_all(self._place(id(value), lambda: Fields(value, path, ("function", "_rule"))))
            return id(value)
        if isinstance(value, FunctionType):
            self._visit_function(value, path)
        elif isinstance(value, ModuleType):
            if value.__name__ != "builtins" and not value.__name__.startswith("numpy"):
                place = self._place(id(vars(value)), lambda: Namespace(vars(value), path))
                place.sized = True
                self._follow_named(place, is_open=is_own(value.__name__))
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            return self._visit_object(value, path)
        return id(value)

    def _probe(self, value: Any, path: str, read: Callable[[Any], object], kind: str) -> object:
        earlier = self._earlier and self._earlier.probes.get(id(value))
        again = functools.partial(read, value)
        if id(value) in self._weak:
            again = functools.partial(read_target, read, weakref.ref(value))
        probe = self.probes[id(value)] = earlier or Probe(path, again, read(value), kind)
        return probe.before if kind == "data" else None

    def _visit_function(self, function: FunctionType, path: str) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            # Through this set, the `repr` of a dataclass notices that it is inside itself.
            if id(cell) not in self.places and name != "repr_running":
                self._follow_all(self._place(id(cell), functools.partial(Fields, cell, name, _CELL)))
        if function is os.getenv:
            self._queue.append((os.environ, "os.environ"))
        elif not is_library(function.__code__.co_filename):
            names = tuple(name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name))
            names += ("__code__",) if may_be_reloaded(function) else ()
            if names:
                self._follow_all(
                    self._place(-id(function), lambda: Fields(self._held(function), path, names))
                )
            if vars(function) or may_be_reloaded(function):
                self._follow_named(self._place(id(vars(function)), lambda: Namespace(vars(function), path)))

    def _visit_class(self, kind: type) -> None:
        for base in (*kind.__mro__, *type.mro(type(kind))):
            if is_own(base.__module__) and id(base) not in self.places:
                place = self._place(id(base), functools.partial(ClassNamespace, base, base.__name__))
                self._follow_named(place, is_open=True)

    def _visit_object(self, value: Any, path: str) -> object:
        kind = type(value)
        size = None
        if isinstance(value, tuple | np.ndarray):
            items = list(value.flat) if isinstance(value, np.ndarray) else value
            self._queue += [(item, f"{path}[{i}]") for i, item in enumerate(items)]
            size = len(items)
            if isinstance(value, np.ndarray):
                self._probe(value, path, elements, "data")
        elif isinstance(value, dict | MappingProxyType | list | deque):
            place = self._place(
                id(value), lambda: (Elements if isinstance(value, Sequence) else Place)(value, path)
            )
            self._follow_all(place)
            size = len(place.before)
        elif isinstance(value, _GENERATORS):
            self._probe(value, path, pickle.dumps, "generator")
        elif isinstance(value, ContextVar):
            self._follow_all(
                self._place(id(value), lambda: Fields(ContextCell(value), f"{path}.get()", _CELL))
            )
        elif kind is _CACHED:
            self.caches.append(Cache(value, path))
        elif isinstance(value, MappingView):
            self._queue += [(inner, path) for inner in gc.get_referents(value)]
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators[path] = value
            if not isinstance(value, GeneratorType) and not hasattr(value, "__dict__"):
                self._probe(value, path, progress, "iterator")
                self._queue += [
                    (inner, path) for inner in gc.get_referents(value) if isinstance(inner, Iterator)
                ]
        self._visit_class(kind)
        is_open = not kind.__module__.startswith(_SEALED)
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            self.owners.append(self._held(value))
            place = self._place(id(attributes), lambda: Namespace(attributes, path))
            if is_library_container(kind):
                self._follow_all(place)
            else:
                self._follow_named(place, kind, is_open)
                self._follow(place, "__wrapped__")
        if slots := slots_of(kind):
            self._follow_named(
                self._place(-id(value), lambda: Fields(self._held(value), path, slots)), kind, is_open
            )
        by_content = size is not None or isinstance(value, SimpleNamespace) or nest.container(value)
        return (kind, size) if by_content else (kind, id(value))

    def difference(self, other: "Snapshot") -> str | None:
        """The path to the first value that differs, if one does."""
        for ours, theirs, path, their_path in zip(self.tokens, other.tokens, self.paths, other.paths):
            if ours != theirs or path != their_path:
                return path if their_path in self.paths else their_path
        longer = max(self.paths, other.paths, key=len)
        return longer[-1] if len(self.paths) != len(other.paths) else None


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Every tensor that `values` hold, in objects of any kind."""
    reach = Reach()
    reach.all_attributes = True
    return Snapshot({str(i): value for i, value in enumerate(values)}, reach).tensors
