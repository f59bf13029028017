"""Nests: tensors and other values inside tuples, lists, dicts and dataclasses."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from adjoin.core.tensor import Tensor

Split = Callable[[Any], tuple[Any, Iterable[Any]]]
Join = Callable[[Any, list[Any]], Any]

_containers: dict[type, tuple[Split, Join]] = {}


def register(kind: type, split: Split, join: Join) -> None:
    """Makes `kind` a container: `split` gives `(extra, children)`, and `join(extra, children)` undoes it."""
    _containers[kind] = split, join


register(tuple, lambda items: (None, items), lambda _, items: tuple(items))
register(list, lambda items: (None, items), lambda _, items: items)
register(dict, lambda mapping: (None, mapping.items()), lambda _, items: dict(items))
register(OrderedDict, lambda mapping: (None, mapping.items()), lambda _, items: OrderedDict(items))


def _split_record(record: Any) -> tuple[Any, list[Any]]:
    kind = type(record)
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    for name, value in getattr(record, "__dict__", {}).items():  # `__post_init__` may have added some
        if name not in values and not isinstance(getattr(kind, name, None), cached_property):
            values[name] = value
    return (kind, tuple(values)), list(values.values())


def _join_record(extra: Any, values: list[Any]) -> Any:
    record = object.__new__(extra[0])
    for name, value in zip(extra[1], values):
        object.__setattr__(record, name, value)
    return record


_NAMED_TUPLE: tuple[Split, Join] = (lambda items: (type(items), items), lambda kind, items: kind(*items))


def container(value: Any) -> tuple[Split, Join] | None:
    """How to take `value` apart and put it together, if it is a container."""
    kind = type(value)
    if kind in _containers:
        return _containers[kind]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _NAMED_TUPLE
    # A dataclass that can be called is a model, whose identity matters.
    return (_split_record, _join_record) if dataclasses.is_dataclass(kind) and not callable(value) else None


class Branch(NamedTuple):
    """A container in a structure."""

    join: Join
    extra: Any
    children: tuple["Structure", ...]


class Other(NamedTuple):
    """A value in a structure that is neither a tensor nor a container."""

    value: Any


Structure = Branch | Other | None
"""A nest with None in place of each tensor."""


Special = Callable[[Any], Branch | None]


def flatten(value: Any, special: Special | None = None) -> tuple[Structure, list[Tensor]]:
    """A nest's structure, and its tensors in order. `special` may give a childless branch for any part."""
    tensors: list[Tensor] = []
    return _flatten(value, tensors, special), tensors


def _flatten(value: Any, tensors: list[Tensor], special: Special | None) -> Structure:
    if isinstance(value, Tensor):
        tensors.append(value)
        return None
    if special and (branch := special(value)):
        return branch
    kind = container(value)
    if kind is None:
        return Other(value)
    extra, children = kind[0](value)
    return Branch(kind[1], extra, tuple([_flatten(child, tensors, special) for child in children]))


def unflatten(structure: Structure, tensors: Iterable[Tensor]) -> Any:
    """The nest of `structure` around `tensors`."""
    return _unflatten(structure, iter(tensors))


def _unflatten(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    if structure is None:
        return next(tensors)
    if isinstance(structure, Other):
        return structure.value
    return structure.join(structure.extra, [_unflatten(child, tensors) for child in structure.children])


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A nest like `value`, with `function` applied to each tensor."""
    structure, tensors = flatten(value)
    return unflatten(structure, map(function, tensors))
