"""A cache for hot paths."""

import contextlib
from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")


class BoundedCache(dict[Hashable, T]):
    """A dict that forgets its oldest entries. A hit costs no more than in any dict."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def store(self, key: Hashable, value: T) -> T:
        if len(self) >= self.limit:
            for old in list(self)[: self.limit // 4]:
                with contextlib.suppress(KeyError):  # another thread may be at it too
                    del self[old]
        self[key] = value
        return value
