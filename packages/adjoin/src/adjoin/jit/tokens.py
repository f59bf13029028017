"""Tokens: keys that are equal for values that lead to the same trace."""

from typing import Any

import numpy as np

from adjoin.core import nest
from adjoin.core.device import Device
from adjoin.core.dtypes import DType
from adjoin.core.tensor import Tensor
from adjoin.core.value import Spec

_PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, type(...), DType, Device}
)
_NUMPY = np.number, np.bool_, np.str_, np.dtype


def is_plain(value: Any) -> bool:
    """Whether `value` is immutable, and told from others by its `plain_token`."""
    return type(value) in _PLAIN or issubclass(type(value), _NUMPY)  # a dead proxy has no `__class__`


def plain_token(value: Any) -> object:
    return type(value), value if isinstance(value, str | bytes | int) else repr(value)


def tensor_token(tensor: Tensor) -> tuple[Spec, type, type]:
    return tensor._value.spec.plain(), type(tensor._origin), type(tensor)


def outline(structure: nest.Structure, objects: list[Any]) -> object:
    """A key for a nest's structure. Values that are not plain data are appended to `objects`."""
    if isinstance(structure, nest.Branch):
        return structure.join, structure.extra, *[outline(child, objects) for child in structure.children]
    if structure is None or is_plain(structure.value):
        return structure and plain_token(structure.value)
    objects.append(structure.value)
    return type(structure.value)


def content(value: Any) -> object:
    """A key that is the same for like values."""
    objects: list[Any] = []
    return outline(nest.flatten(value)[0], objects), *map(id, objects)
