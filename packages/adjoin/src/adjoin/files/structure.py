"""A nest as named arrays, and the metadata that says how to put them together again."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.core import dtypes
from adjoin.core.tensor import Tensor

Array = Tensor | NDArray[Any]
Key = str | int

CODES = {dtype: f"{dtype.kind[0].upper()}{dtype.itemsize * 8}" for dtype in dtypes.ALL}
"""What safetensors calls each dtype."""
CODES |= {dtypes.bool: "BOOL", dtypes.bfloat16: "BF16"}
METADATA = "__metadata__"
"""The one name that safetensors keeps for itself."""
VERSION = "1"
_VERSION_KEY, _NEST_KEY = "adjoin.version", "adjoin.nest"
CHECKSUM_KEY = "adjoin.checksum"
MAX_HEADER = 100_000_000  # safetensors reads no longer one
_MAX_DEPTH = 64
_ROW, _TAP = 2 * 91639, 2 * 41678
"""CRC-32's polynomial divides `x**91639 + x**41678 + 1`, and so its 16th power: the same in these bytes."""


def _crc32(data: NDArray[np.uint8], start: int) -> int:
    """`zlib.crc32`, quicker: long data is first reduced modulo that trinomial, by XORs within the cache."""
    if len(data) < 2 * _ROW:
        return zlib.crc32(data.data, start)
    head, ones = len(data) % _ROW, 2**32 - 1
    rows = data[head:].reshape(-1, _ROW)
    rest = rows[0].copy()
    rest[:4].view("<u4")[0] ^= zlib.crc32(data[:head].data, start) ^ ones
    for row in rows[1:]:
        rest[-_TAP:] ^= rest[:_TAP]
        rest[:-_TAP] ^= rest[_TAP:]
        rest ^= row
    return zlib.crc32(rest.data, ones)


class Checksum:
    """Of a nest and its tensors. Their order does not count, so another program may rearrange the file."""

    def __init__(self, metadata: Mapping[str, str]) -> None:
        self._sum = zlib.crc32(metadata.get(_NEST_KEY, "").encode())

    def add(self, name: str, data: NDArray[Any]) -> None:
        """Takes in a tensor, which is in C order."""
        title = " ".join([name, CODES[dtypes.from_numpy(data.dtype)], *map(str, data.shape)])
        self._sum ^= _crc32(data.reshape(-1).view(np.uint8), zlib.crc32(title.encode()))

    def __str__(self) -> str:
        return f"{self._sum:08x}"


def take_apart(nest: Any) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays in `nest` by name, and the metadata, with room for the checksum."""
    arrays: dict[str, Array] = {}
    encoded = _encode(nest, (), arrays)
    if encoded == {"dict": [[name, {"tensor": name}] for name in arrays]}:
        # Hugging Face's loaders refuse a file that has metadata but no format.
        return arrays, {"format": "pt", CHECKSUM_KEY: "0" * 8}
    text = json.dumps(encoded, separators=(",", ":"))
    return arrays, {_VERSION_KEY: VERSION, CHECKSUM_KEY: "0" * 8, _NEST_KEY: text}


def _encode(value: Any, path: tuple[Key, ...], arrays: dict[str, Array]) -> Any:
    if len(path) > _MAX_DEPTH:
        raise ValueError(
            f"save: {_spelled(path[:4])}... is over {_MAX_DEPTH} levels deep, or contains itself"
        )
    value = _plain(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"save: {_spelled(path)} has a mask, which would be lost; save its .data and .mask")
    if isinstance(value, Tensor | np.ndarray):
        name = ".".join(map(str, path)) if path else "tensor"
        while name in arrays or name == METADATA:
            name += "~"
        arrays[name] = value
        return {"tensor": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [_encode(item, (*path, index), arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [(_plain(key), item) for key, item in value.items()]
        for key, _ in pairs:
            if not isinstance(key, Key):
                raise TypeError(
                    f"save: {_spelled(path)} has a key of type {type(key).__name__}; use strings or integers"
                )
        return {"dict": [[key, _encode(item, (*path, key), arrays)] for key, item in pairs]}
    advice = (
        "save its state_dict()"
        if hasattr(value, "state_dict")
        else "files hold dicts, lists, tuples, tensors, numbers, strings and None"
    )
    raise TypeError(f"save: {_spelled(path)} is of type {type(value).__name__}; {advice}")


def _plain(value: Any) -> Any:
    """A NumPy scalar as Python's. A time would become a bare number, without its unit."""
    is_scalar = isinstance(value, np.generic) and not isinstance(value, np.datetime64 | np.timedelta64)
    return value.item() if is_scalar else value


def _spelled(path: tuple[Key, ...]) -> str:
    return "nest" + "".join(f"[{key!r}]" for key in path)


def check_version(metadata: Mapping[str, str]) -> None:
    """Refuses a file from a later release, which might otherwise be misread."""
    if (version := metadata.get(_VERSION_KEY, VERSION)) != VERSION:
        raise ValueError(f"it has format version {version}, but this adjoin reads {VERSION}; upgrade adjoin")


def put_together(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> Any:
    """Undoes `take_apart`."""
    if {_VERSION_KEY, _NEST_KEY}.isdisjoint(metadata):
        return tensors
    unused = dict(tensors)
    try:
        nest = _decode(json.loads(metadata.get(_NEST_KEY, "")), unused)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"its metadata {_NEST_KEY!r} is damaged: {error}") from None
    if unused:
        raise ValueError(f"its metadata {_NEST_KEY!r} has no place for the tensor {next(iter(unused))!r}")
    return nest


def _decode(encoded: Any, unused: dict[str, Tensor]) -> Any:
    match encoded:
        case list(items):
            return [_decode(item, unused) for item in items]
        case {"tuple": list(items)}:
            return tuple(_decode(items, unused))
        case {"dict": list(pairs)}:
            return dict(_decode(pairs, unused))
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"tensor": str(name)} if name in unused:
            return unused.pop(name)
        case dict():
            raise ValueError(f"the file has nothing that matches {json.dumps(encoded):.200}")
    return encoded
