"""One test of many rows of objects, written out in full: a loop would take twice as long."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

Row = tuple[Any, ...]


@functools.lru_cache(maxsize=256)
def _code(fails: str, rows: int, width: int) -> CodeType:
    tests = (fails.format(*_names(row, width)) for row in range(rows))
    scope: dict[str, Any] = {}
    exec(
        "".join(["def holds():\n", *(f" if {test}: return False\n" for test in tests), " return True"]), scope
    )
    code: CodeType = scope["holds"].__code__
    return code


def _names(row: int, width: int) -> list[str]:
    return [f"x{row}_{column}" for column in range(width)]


class Checks:
    """`holds()` is true if the expression `fails`, with a row's objects in its blanks, is true of no row."""

    def __init__(self, fails: str, rows: Sequence[Row]) -> None:
        self._rows = list(rows)
        self._scope: dict[str, Any] = {}
        for number, row in enumerate(rows):
            self[number] = row
        # A copy of the code, since the interpreter adapts it to one scope.
        code = _code(fails, len(rows), len(rows[0]) if rows else 0).replace()
        self.holds: Callable[[], bool] = FunctionType(code, self._scope)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Row:
        return self._rows[number]

    def __setitem__(self, number: int, row: Row) -> None:
        self._rows[number] = row
        self._scope.update(zip(_names(number, len(row)), row))
