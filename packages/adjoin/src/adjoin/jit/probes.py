"""Probes: looks at state inside C objects, which cannot be watched entry by entry."""

import gc
import hashlib
import operator
import os
from collections.abc import Callable
from logging import Logger
from pathlib import Path
from typing import Any, NamedTuple

from adjoin.jit.tokens import is_plain, plain_token


class Probe(NamedTuple):
    """State that lies inside a C object, and can only be compared as a whole."""

    path: str
    read: Callable[[], object]
    before: object
    kind: str


class Setting(NamedTuple):
    """Something that a library has looked up for the traced code: `read(source)`."""

    path: str
    source: Any
    read: Callable[[Any], object]


def digest(array: Any) -> object:
    return array.shape, array.dtype, hashlib.blake2b(array.tobytes(), digest_size=16).digest()


def progress(iterator: Any) -> object:
    return operator.length_hint(iterator, -1), repr(iterator)


def elements(array: Any) -> object:
    """For an array of objects. The snapshot keeps alive those that go by their ids."""
    return [plain_token(item) if is_plain(item) else id(item) for item in array.flat]


DEFAULT_DEVICE = Setting("$ADJOIN_DEVICE", "ADJOIN_DEVICE", os.getenv)


def contents_of(path: Path) -> Setting:
    return Setting(f"the file {path}", path, _edition)


def _edition(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def level_of(logger: Logger) -> Setting:
    return Setting(f"the level of logger {logger.name}", logger, _levels)


def _levels(logger: Logger) -> object:
    return logger.disabled, logger.manager.disable, logger.getEffectiveLevel()


class Cache:
    """What a `functools.cache` or `lru_cache` holds. It may grow, but a trace relies on what it saw."""

    def __init__(self, function: Any, path: str) -> None:
        self.function, self.path = function, path
        self.before = self.read()

    def read(self) -> dict[int, Any]:
        """The keys and results, among other things that never change, by id."""
        held = gc.get_referents(self.function)
        if self.function.cache_parameters()["maxsize"] is None:
            tables = [item for item in held if type(item) is dict and item is not vars(self.function)]
            held = [item for table in tables for entry in table.items() for item in entry]
        return dict(zip(map(id, held), held))

    def added(self) -> list[Any]:
        return [item for number, item in self.read().items() if number not in self.before]

    def is_intact(self) -> bool:
        return self.before.keys() <= self.read().keys()
