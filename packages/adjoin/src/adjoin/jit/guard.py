"""The test that runs at every call: is everything in a snapshot still the very same object?"""

from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

from adjoin.core.tensor import Tensor
from adjoin.jit.checks import Checks, Row
from adjoin.jit.places import MISSING, Fields, Namespace, Place, Tags
from adjoin.jit.snapshot import Snapshot
from adjoin.jit.tokens import is_plain, plain_token, tensor_token


class _Peek:
    """Looks into a `defaultdict` without adding to it."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def __getitem__(self, key: Any) -> Any:
        return self.place.get(key)


def _readable(place: Place) -> Any:
    return (
        _Peek(place)
        if type(place) is Place and hasattr(type(place.container), "__missing__")
        else place.container
    )


def _may_change(place: Place) -> bool:
    """False for the globals of adjoin's own code, which are its imports and definitions."""
    return bool(place.path) or not str(place.before.get("__name__")).startswith("adjoin.")


class Guard:
    """Flat lists of what to compare, at some 15 nanoseconds a value. If it fails, a new snapshot decides.

    `hidden` are tensors that the code used but no name leads to, such as a device's generator.
    """

    def __init__(self, snapshot: Snapshot, roots: Sequence[Any], hidden: Sequence[Tensor]) -> None:
        self.roots = list(roots)
        self.places = list(snapshot.places.values())
        self.tensors = snapshot.tensors + list(hidden)
        self.numbers = {tensor: i for i, tensor in enumerate(self.tensors)}
        self._tags = snapshot.tags
        bare = [place.is_empty for place in snapshot.tags] + [False] * len(hidden)
        kinds = [(t, t._value.spec, type(t._origin), is_bare) for t, is_bare in zip(self.tensors, bare)]
        self._kinds = Checks(
            "{0}._value.spec is not {1} or type({0}._origin) is not {2} or {3} and {0}.__dict__", kinds
        )
        # A thread-local has another `__dict__` on each thread, and anyone may assign one.
        owners = [(owner, type(owner), owner.__dict__) for owner in snapshot.owners]
        self._owners = Checks("type({0}) is not {1} or {0}.__dict__ is not {2}", owners)
        sized = [p for p in self.places if p.sized and not (isinstance(p, Tags) and p.is_empty)]
        self._sizes = Checks("len({0}) != {1}", [(place.container, len(place.before)) for place in sized])
        # Loops see the order of a dict's keys. Among an object's attributes, a new one shows as the last.
        filled = [place for place in sized if place.before]
        ordered = [place for place in filled if type(place) is Place] + snapshot.listed
        self._ordered = [place.container for place in ordered if place.before]
        self._keys = [key for place in ordered for key in place.before]
        lasts = [(p.container, [*p.before][-1]) for p in filled if type(p) in (Namespace, Tags)]
        self._lasts = Checks("next({0}.__reversed__()) is not {1}", lasts)
        self._probes = [probe for probe in snapshot.probes.values() if probe.kind == "data"]
        self._uncallable = snapshot.uncallable()
        fields = [place for place in self.places if isinstance(place, Fields)]
        self._unset = [(place, name) for place in fields for name in place.names if name not in place.before]
        self._replaceable = {
            i for i, t in enumerate(snapshot.tensors) if bare[i] and t not in snapshot.shared
        }
        self._absent: list[tuple[Any, Any]] = []
        self._entries: dict[tuple[Place, Any], int] = {}
        items: list[Row] = []
        attributes: list[Row] = []
        for place in filter(_may_change, self.places):
            entries = attributes if isinstance(place, Fields) else items
            for key in place.before if place.watched is None else place.watched:
                if key in place.before:
                    self._entries[place, key] = len(entries)
                    entries.append((_readable(place), key, place.before[key]))
                elif not place.sized and entries is items:  # a builtin, until a global hides it
                    self._absent.append((place.container, key))
        self._items = Checks("{0}[{1}] is not {2}", items)
        self._fields = Checks("getattr({0}, {1}) is not {2}", attributes)
        in_order = self._items, self._fields, self._owners, self._sizes, self._lasts, self._kinds
        self._tests = [checks.holds for checks in in_order if len(checks)]

    def _entries_for(self, place: Place) -> Checks:
        return self._fields if isinstance(place, Fields) else self._items

    def holds(self, roots: Sequence[Any]) -> bool:
        for root, expected in zip(roots, self.roots):
            if root is not expected:
                return False
        try:
            for test in self._tests:
                if not test():
                    return False
        except (LookupError, AttributeError, ValueError, ReferenceError):  # it has been deleted
            return False
        if self._keys and not all(map(is_, chain.from_iterable(self._ordered), self._keys)):
            return False
        for container, key in self._absent:
            if key in container:
                return False
        for place, key in self._uncallable:
            if callable(place.get(key)):
                return False
        for place, key in self._unset:
            if place.get(key) is not MISSING:
                return False
        return not self._probes or all(probe.read() == probe.before for probe in self._probes)

    def mend(self) -> bool:
        """Accepts like values in the place of others, as after `self.h = self.h.detach()`, if that is all."""
        changed, successors = [], dict[Tensor, int]()
        for (place, key), number in self._entries.items():
            old, new = self._entries_for(place)[number][2], place.get(key)
            if new is not old:
                if not self._is_like(old, new, successors):
                    return False
                changed.append((place, key, new))
        for entry in changed:
            self.expect(*entry)
        for tensor, number in successors.items():
            self.substitute(number, tensor)
        return bool(changed)

    def _is_like(self, old: Any, new: Any, successors: dict[Tensor, int]) -> bool:
        if isinstance(old, Tensor):
            number = self.numbers[old]
            if not isinstance(new, Tensor) or new in self.numbers or new in successors:
                return False
            successors[new] = number
            _, spec, origin, _ = self._kinds[number]
            return number in self._replaceable and tensor_token(new) == (spec.plain(), origin, type(old))
        if type(old) is type(new) is tuple and len(old) == len(new):
            return all(self._is_like(*pair, successors) for pair in zip(old, new))
        return is_plain(old) and is_plain(new) and plain_token(old) == plain_token(new)

    def aliases(self, arguments: Sequence[Tensor]) -> list[int] | None:
        """Which arguments, if any, are the same tensor as an earlier one or as one that the guard holds."""
        firsts: dict[Tensor, int] = {}
        numbers = self.numbers
        for tensor in arguments:
            if tensor in numbers or tensor in firsts:
                break
            firsts[tensor] = ~len(firsts)
        else:
            return None
        return [numbers.get(tensor, firsts.setdefault(tensor, ~i)) for i, tensor in enumerate(arguments)]

    def expect(self, place: Place, key: Any, value: Any) -> None:
        """Notes that `value` has been put in the place of an equivalent one."""
        self._entries_for(place)[self._entries[place, key]] = _readable(place), key, value

    def substitute(self, number: int, tensor: Tensor) -> None:
        """Notes that `tensor` has been put wherever tensor `number` was."""
        if self.numbers.get(self.tensors[number]) == number:
            del self.numbers[self.tensors[number]]
        self.tensors[number], self.numbers[tensor] = tensor, number
        self._kinds[number] = tensor, tensor._value.spec, type(tensor._origin), True
        self._tags[number].container = tensor.__dict__
