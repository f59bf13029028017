"""Objects that the traced code reaches through weak references. A trace must not keep them alive."""

import weakref
from collections.abc import Callable
from typing import Any

REFERENCES: tuple[type, ...] = weakref.ref, *weakref.ProxyTypes


def target_of(reference: Any) -> Any:
    """What a weak reference or a proxy leads to, or None once that has died."""
    if issubclass(type(reference), weakref.ref):
        return weakref.ref.__call__(reference)  # a `WeakMethod` would make a method, which holds its object
    try:
        return reference.__mro__[0] if isinstance(reference, type) else reference.__getattribute__.__self__
    except ReferenceError:
        return None


def class_of_target(reference: Any) -> type:
    return type(target_of(reference))


def read_target(read: Callable[[Any], object], reference: Callable[[], Any]) -> object:
    target = reference()
    return None if target is None else read(target)


class WeakEntry:
    """Reads as the pair `(number, target)`."""

    def __init__(self, number: int, target: Any) -> None:
        self._number, self._reference = number, weakref.ref(target)

    def __getitem__(self, index: int) -> Any:
        return (self._number, self._reference())[index]
