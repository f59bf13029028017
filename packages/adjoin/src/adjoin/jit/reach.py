"""Which attributes, on which objects, all the code that ran during a trace may have used."""

import dis
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType, SimpleNamespace
from typing import Any

from adjoin.jit.code import FORMATTERS, Use, fields_in, names_in
from adjoin.jit.probes import Setting


def _class_of(value: Any) -> type | None:
    """The class of `value`, unless it may take its attributes from another object."""
    kind: Any = type(value)
    return (
        kind
        if kind.__getattribute__ is object.__getattribute__ and not hasattr(kind, "__getattr__")
        else None
    )


class Reach:
    """The names in all the code that ran. The snapshot follows these and no others."""

    def __init__(self) -> None:
        self.codes: dict[tuple[CodeType, int], dict[str, Any]] = {}
        """Each piece of code, with its globals."""
        self.attributes: set[str] = set()
        self.called: set[str] = set()
        """The attributes that are called on objects of unknown classes."""
        self.all_attributes = False
        self.lists = False
        """Whether it may have asked which attributes an object has, as `dir` does."""
        self._read: set[tuple[str, type | None]] = set()
        """Each attribute with the class of its object, or None where that is unknown."""
        self._read_by_standard: set[str] = set()
        """The attributes that the standard library may have used on its own objects."""
        self.whole: set[type] = set()
        """The classes whose instances it has taken apart, as `dataclasses.replace` does."""
        self.surveys = False
        """Whether it may have compared objects or made text of them."""
        self.bare: set[str] = set()
        """The names whose values may have been handed on."""
        self.settings: list[Setting] = []
        self.calls: dict[object, None] = {}
        """All that the rest follows from, in order."""

    def add(self, frame: FrameType) -> list[str]:
        """Takes in a call that is about to begin. Gives the attributes that it may be the first to reach."""
        code, namespace = frame.f_code, frame.f_globals
        names, variables = names_in(code), frame.f_locals
        kinds = {name: _class_of(variables.get(name)) for name in names.parameters}
        uses = names.uses
        if code.co_name == "__setattr__" and code.co_argcount == 3:  # `register_buffer` calls it, for one
            owner, attribute = code.co_varnames[:2]
            if isinstance(variables.get(attribute), str):
                kinds[owner] = _class_of(variables.get(owner))
                uses += (Use(variables[attribute], parameter=owner),)
        call = code, id(namespace), *kinds.values(), uses[len(names.uses) :]
        if call in self.calls:
            return []
        self.calls[call] = None
        # What `eval` runs has its caller's globals, or else a dict of values that the caller has reached.
        if code.co_name != "<module>" or any(namespace is known for known in self.codes.values()):
            self.codes[code, id(namespace)] = namespace
        self.all_attributes |= names.reflects
        if not str(namespace.get("__name__")).startswith("adjoin."):
            self.surveys |= names.surveys
            self.lists |= names.lists
        self.bare |= names.bare
        for use in uses:
            if kind := use.parameter and kinds[use.parameter]:
                self._read.add((use.name, kind))
            elif use.variable and isinstance(namespace.get(use.variable), ModuleType):
                continue
            elif use.called:
                self.called.add(use.name)
            else:
                self._read.add((use.name, None))
                # In `map(template.format, items)` C code makes the calls, so no hook sees the template.
                owner = namespace.get(use.variable or "", str)
                self.all_attributes |= use.name in FORMATTERS and owner is str
        found = [code.co_name, *[use.name for use in uses]]  # Python calls special methods unnamed
        self.attributes.update(found)
        return found

    def add_standard(self, frame: FrameType, kinds: set[type]) -> list[str]:
        """As `add`, for a function of the standard library that is given outside objects of `kinds`."""
        call = frame.f_code, frozenset(kinds)
        if call in self.calls:
            return []
        self.calls[call] = None
        names = names_in(frame.f_code)
        found = [use.name for use in names.uses]
        self._read_by_standard.update(found)
        self._read.update((name, kind) for name in found for kind in kinds)
        self.surveys |= SimpleNamespace in kinds
        # A `cached_property` only looks up the name that its caller has spelled out.
        if names.reflects and frame.f_globals.get("__name__") != "functools":
            self.whole |= kinds
        return found

    def add_names(self, found: list[str]) -> list[str]:
        """As `add`, for attributes that are named in data, as in a template or an `attrgetter`."""
        self._read.update((name, None) for name in found)
        self.attributes.update(found)
        self.bare.update(found)
        return found

    def add_template(self, template: str) -> list[str]:
        """As `add`, for a format string that is about to be filled in."""
        if found := fields_in(template):
            self.calls[tuple(found)] = None
        return self.add_names(found)

    def add_listing(self) -> None:
        """As `add`, for a call of `dir`."""
        self.calls[dir], self.lists = None, True

    def add_setting(self, setting: Setting) -> None:
        if setting not in self.calls:
            self.calls[setting] = None
            self.settings.append(setting)

    def may_survey(self, path: str) -> bool:
        """Whether the object at `path` may have been compared or made text, which reads all of it."""
        names = path.removeprefix("self.").split(".")
        return self.surveys and not (all(map(str.isidentifier, names)) and self.bare.isdisjoint(names))

    def reads(self, kind: type | None, name: str, value: Any) -> bool:
        """Whether the code may use `value`, held by an instance of `kind`, or else by a class or module."""
        if kind is None:
            return name in self.attributes
        if name in self._read_by_standard and kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            return True
        is_read = (name, None) in self._read or (name, kind) in self._read
        return is_read or (name in self.called and callable(value))

    def line_of(self, name: str) -> str:
        """Where the code uses `name`, with writes first, for an error message."""
        uses = sorted(self._uses(name), key=lambda use: not use[0])
        return uses[0][1] if uses else "in the compiled function"

    def _uses(self, name: str) -> Iterator[tuple[bool, str]]:
        for code, _ in self.codes:
            for instruction in dis.get_instructions(code):
                if (
                    isinstance(instruction.argval, str)
                    and instruction.argval == name
                    and instruction.positions
                ):
                    line = instruction.positions.lineno
                    if line is not None:
                        yield instruction.opname.startswith("STORE"), f"at {code.co_filename}:{line}"
