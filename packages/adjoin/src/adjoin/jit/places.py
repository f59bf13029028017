"""Places: the mutable parts of Python objects, each seen as a mapping from keys to values."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MemberDescriptorType
from typing import Any
from weakref import ProxyTypes

from adjoin.jit.weak import target_of

MISSING: Any = object()


class Place:
    """A container, with a copy of what it held when it was first seen."""

    sized = True
    """Whether a change in `len(self.container)` shows that keys were added."""

    def __init__(self, container: Any, path: str) -> None:
        self.container = container
        self.path = path
        self.before = self.read()
        self.watched: dict[Any, None] | None = {}
        """The keys that the code can reach. None stands for all."""

    def read(self) -> Mapping[Any, Any]:
        return dict(self.container)

    def get(self, key: Any) -> Any:
        """What an entry holds now, or `MISSING`."""
        return self.container.get(key, MISSING)

    def write(self, key: Any, value: Any) -> None:
        """Sets an entry, or deletes it if `value` is `MISSING`."""
        if value is MISSING:
            del self.container[key]
        else:
            self.container[key] = value

    def path_to(self, key: Any) -> str:
        return f"{self.path}[{key!r}]" if isinstance(key, str | int) else f"{self.path}[...]"

    def changed(self, can_reach: Callable[[Any], bool]) -> dict[Any, Any]:
        """The new value of each entry that has been set, added or deleted."""
        now = self.read()
        return {
            key: now.get(key, MISSING)
            for key in {**self.before, **now}
            if now.get(key, MISSING) is not self.before.get(key, MISSING) and can_reach(key)
        }

    def restore(self, keys: Mapping[Any, Any]) -> None:
        for key in keys:
            self.write(key, self.before.get(key, MISSING))


class Namespace(Place):
    """The `__dict__` of an object or a module."""

    def path_to(self, key: Any) -> str:
        return f"{self.path}.{key}" if self.path else str(key)


class Tags(Namespace):
    """The attributes that users have put on a tensor, such as `p.lr_scale`."""

    @property
    def is_empty(self) -> bool:
        """Then the guard has a quicker test, and another tensor may take the owner's place."""
        return not self.before


class ClassNamespace(Namespace):
    def __init__(self, owner: type, path: str) -> None:
        self.owner = owner
        super().__init__(vars(owner), path)

    def write(self, key: Any, value: Any) -> None:
        _set_attribute(type, self.owner, key, value)


class Fields(Namespace):
    """Attributes outside any `__dict__`: slots, and the contents of a closure's cell."""

    sized = False

    def __init__(self, container: Any, path: str, names: tuple[str, ...]) -> None:
        self.names = names
        super().__init__(container, path)

    def read(self) -> Mapping[Any, Any]:
        return {name: value for name in self.names if (value := self.get(name)) is not MISSING}

    def get(self, key: Any) -> Any:
        try:
            return getattr(self.container, key)
        except (AttributeError, ValueError, ReferenceError):  # not set yet, or its owner has died
            return MISSING

    def write(self, key: Any, value: Any) -> None:
        is_proxy = type(self.container) in ProxyTypes
        _set_attribute(object, target_of(self.container) if is_proxy else self.container, key, value)

    def path_to(self, key: Any) -> str:
        return self.path if key == "cell_contents" else super().path_to(key)


class Elements(Place):
    """A list or a deque."""

    def read(self) -> Mapping[Any, Any]:
        return dict(enumerate(self.container))

    def get(self, key: Any) -> Any:
        return self.container[key] if key < len(self.container) else MISSING

    def restore(self, keys: Mapping[Any, Any]) -> None:
        self.container.clear()
        self.container.extend(self.before.values())


class ContextCell:
    """A context variable that looks like a closure's cell. While unset, it holds the variable itself."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self.variable = variable

    @property
    def cell_contents(self) -> Any:
        try:
            return self.variable.get()
        except LookupError:
            return self.variable

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        if value is not self.variable:
            self.variable.set(value)


def _set_attribute(base: Any, owner: Any, name: str, value: Any) -> None:
    if value is MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def slots_of(kind: type) -> tuple[str, ...]:
    members = (
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
    )
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))
