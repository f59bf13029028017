"""What the user's code that ran during a trace can name."""

import dis
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

_CORE = Path(__file__).parents[1]
_TRUSTED = tuple(str(_CORE / part) for part in ("backend", "compiler", "core", "jit", "ops", "random.py"))
_TRUSTED += str(Path(np.__file__).parent), "<frozen "
_STANDARD = sysconfig.get_path("stdlib")
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")

_REFLECTION = frozenset({"getattr", "setattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict"})


@cache
def is_library(filename: str) -> bool:
    """Whether a file belongs to Python, NumPy or adjoin's core, whose own data does not shape a trace."""
    standard = filename.startswith(_STANDARD) and not filename.startswith(_INSTALLED)
    return filename.startswith(_TRUSTED) or (standard and "site-packages" not in filename)


class Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[str, ...]
    reflects: bool
    """Whether the code may use attributes that it does not spell out."""


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    globals_: dict[str, None] = {}
    imports: dict[str, None] = {}
    attributes = {code.co_name: None}
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            if instruction.opname == "IMPORT_NAME":
                imports[instruction.argval] = None
            elif instruction.opname.endswith(("_GLOBAL", "_NAME")):
                globals_[instruction.argval] = None
            else:
                attributes[instruction.argval] = None
    reflects = not _REFLECTION.isdisjoint(code.co_names)
    if reflects:
        attributes.update((value, None) for value in code.co_consts if isinstance(value, str))
    return Names(tuple(globals_), tuple(attributes), tuple(imports), reflects)


class Reach:
    """The names in all the code that ran. The snapshot follows these and no others."""

    def __init__(self) -> None:
        self.codes: dict[CodeType, dict[str, Any]] = {}
        """Each piece of code, with its globals."""
        self.attributes: set[str] = set()
        self.all_attributes = False

    def add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.codes[code] = namespace
        self.attributes.update(names_in(code).attributes)
        self.all_attributes |= names_in(code).reflects

    def line_of(self, name: str) -> str:
        """Where the code uses `name`, with writes first, for an error message."""
        uses = sorted(self._uses(name), key=lambda use: not use[0])
        return uses[0][1] if uses else "in the compiled function"

    def _uses(self, name: str) -> Iterator[tuple[bool, str]]:
        for code in self.codes:
            for instruction in dis.get_instructions(code):
                if (
                    isinstance(instruction.argval, str)
                    and instruction.argval == name
                    and instruction.positions
                ):
                    line = instruction.positions.lineno
                    if line is not None:
                        yield instruction.opname.startswith("STORE"), f"at {code.co_filename}:{line}"
