"""Which code is the user's, and what a piece of it can name."""

import dis
import inspect
import itertools
import queue
import re
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

import numpy as np

_CORE = Path(__file__).parents[1]
_TRUSTED = tuple(
    str(_CORE / part) for part in ("backend", "compiler", "core", "files", "jit", "ops", "random.py")
)
_TRUSTED += (str(Path(np.__file__).parent),)
_STANDARD = sysconfig.get_path("stdlib")
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")

FORMATTERS = "format", "format_map"
"""The methods of a string that read the attributes which it names."""
_BY_STRING = frozenset({"getattr", "setattr", "hasattr", "delattr"})
_REFLECTION = frozenset({"vars", "attrgetter", "methodcaller", "asdict", "astuple"})
_REFLECTION |= {"__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
_SURVEYS = frozenset({"str", "repr", "ascii", "format", "format_map", "__str__", "__repr__", "__format__"})
_SURVEYS |= {"eq", "ne", "contains", "count", "index", "remove", "__eq__", "__ne__", "__contains__"}
_VARIABLE_LOADS = "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"
_CONSTANT_LOADS = "LOAD_CONST", "LOAD_SMALL_INT"
_SIMPLE_LOADS = (*_VARIABLE_LOADS, *_CONSTANT_LOADS, "LOAD_GLOBAL")
_ATTRIBUTE_STEPS = "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"


@cache
def is_standard(filename: str) -> bool:
    """Whether a file belongs to Python's standard library."""
    is_installed = filename.startswith(_INSTALLED) or "site-packages" in filename
    return filename.startswith((_STANDARD, "<frozen ")) and not is_installed


@cache
def is_library(filename: str) -> bool:
    """Whether a file belongs to Python, NumPy or adjoin's core, whose own data does not shape a trace."""
    return filename.startswith(_TRUSTED) or is_standard(filename)


def is_own(module: str) -> bool:
    """Whether the module of that name is no library's."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return not is_library(file) if file else module not in sys.builtin_module_names


def may_be_reloaded(function: FunctionType) -> bool:
    """Whether it is the user's own, whose code a notebook's `%autoreload` replaces in place."""
    is_installed = function.__code__.co_filename.startswith(_INSTALLED)
    return not is_installed and not (function.__module__ or "").startswith("adjoin.")


def is_library_container(kind: type) -> bool:
    """Whether unwatched code reads the attributes of such an object for the user, as in a `ChainMap`."""
    is_polynomial = kind.__module__.startswith("numpy.polynomial.")
    lengths = (vars(base).get("__len__") for base in kind.__mro__ if not inspect.isabstract(base))
    return (
        issubclass(kind, queue.Queue | threading.Event)
        or is_polynomial
        or any(
            isinstance(length, FunctionType) and is_library(length.__code__.co_filename) for length in lengths
        )
    )


class Use(NamedTuple):
    """One mention of an attribute."""

    name: str
    called: bool = False
    """Whether it is called on the spot, as in `opt.step(grads)`."""
    parameter: str | None = None
    """The parameter that it is taken from, if that holds the same object throughout the call."""
    variable: str | None = None
    """The global that it is taken from."""


class Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    uses: tuple[Use, ...]
    parameters: tuple[str, ...]
    """Those that `uses` name."""
    reflects: bool
    """Whether the code may use attributes that it does not spell out."""
    lists: bool
    """Whether it may ask which attributes an object has."""
    surveys: bool
    """Whether it may compare an object with another, or make text of it."""
    bare: frozenset[str]
    """The variables and attributes whose values it uses other than to take a plain attribute from."""


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    globals_: dict[str, None] = {}
    imports: dict[str, None] = {}
    uses: list[Use] = []
    reflects = not _REFLECTION.isdisjoint(code.co_names)
    fixed = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - set(_assigned_in(code))
    steps = list(dis.get_instructions(code))
    for i, step in enumerate(steps):
        reflects |= step.opname == "MATCH_CLASS"
        if step.opcode not in dis.hasname:
            continue
        if step.argval in _BY_STRING:
            name = _spelled_out(steps[i + 1 :]) if step.opname == "LOAD_GLOBAL" and _has_flag(step) else None
            uses += [Use(name)] if name else []
            reflects |= not name
        if step.opname == "IMPORT_NAME":
            imports[step.argval] = None
        elif step.opname.endswith(("_GLOBAL", "_NAME")):
            globals_[step.argval] = None
        elif step.argval not in FORMATTERS or steps[i - 1].opname != "LOAD_CONST" or step.is_jump_target:
            uses.append(_use(step, steps[i - 1], fixed))
    if reflects or "__setattr__" in code.co_names:
        uses += [Use(value) for value in code.co_consts if isinstance(value, str)]
    uses += [Use(name) for text in code.co_consts if isinstance(text, str) for name in fields_in(text)]
    parameters = tuple({use.parameter for use in uses if use.parameter})
    pairs = list(itertools.pairwise(step for step in steps if step.opname != "EXTENDED_ARG"))
    surveys = not _SURVEYS.isdisjoint(code.co_names) or any(_surveys(*pair) for pair in pairs)
    bare = frozenset(name for pair in pairs for name in _bare(*pair))
    lists = "dir" in globals_ or "__dir__" in code.co_names
    return Names(
        tuple(globals_),
        tuple(imports),
        tuple(dict.fromkeys(uses)),
        parameters,
        reflects,
        lists,
        surveys,
        bare,
    )


def _surveys(previous: dis.Instruction, step: dis.Instruction) -> bool:
    if step.opname in ("COMPARE_OP", "BINARY_OP", "CONTAINS_OP"):
        is_survey = step.opname == "CONTAINS_OP" or step.argval in ("==", "!=") or "%" in step.argrepr
        return is_survey and (previous.opname not in _CONSTANT_LOADS or step.is_jump_target)
    return step.opname.startswith("FORMAT_")


def _bare(step: dis.Instruction, following: dis.Instruction) -> list[str]:
    if "LOAD_" not in step.opname:
        return []
    # Strings count too, since `getattr` takes them. From Python 3.13 on, a step may load two variables.
    names = list(step.argval) if isinstance(step.argval, tuple) else [step.argval]
    if following.opname in _ATTRIBUTE_STEPS and not following.argval.startswith("__"):
        names = names[:-1]
    return [name for name in names if isinstance(name, str)]


def fields_in(template: str) -> list[str]:
    """The attributes that `template.format` would read, such as `gain` in "{0.gain}"."""
    return [
        name
        for path in re.findall(r"\{\w*((?:\.\w+|\[[^\]]*\])+)", template)
        for name in re.findall(r"\.(\w+)", path)
    ]


def _has_flag(step: dis.Instruction) -> bool:
    """Whether a `LOAD_GLOBAL`, or from Python 3.12 on a `LOAD_ATTR`, begins a call."""
    return bool((step.arg or 0) & 1)


def _use(step: dis.Instruction, previous: dis.Instruction, fixed: set[str]) -> Use:
    called = step.opname == "LOAD_METHOD" or (
        sys.version_info >= (3, 12) and step.opname == "LOAD_ATTR" and _has_flag(step)
    )
    if not step.is_jump_target and step.opname != "LOAD_SUPER_ATTR":
        # From Python 3.13 on, one instruction may load two variables, as LOAD_FAST_LOAD_FAST does.
        variable = previous.argval[-1] if "_LOAD_FAST" in previous.opname else previous.argval
        if previous.opname.endswith(_VARIABLE_LOADS) and variable in fixed:
            return Use(step.argval, called, parameter=variable)
        if previous.opname == "LOAD_GLOBAL":
            return Use(step.argval, called, variable=previous.argval)
    return Use(step.argval, called)


def _assigned_in(code: CodeType) -> Iterator[str]:
    """The variables that `code`, or a function inside it, may set."""
    for step in dis.get_instructions(code):
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            yield from names[: step.opname.count("STORE")]
        elif isinstance(step.argval, CodeType):
            yield from (name for name in _assigned_in(step.argval) if name in step.argval.co_freevars)


def _spelled_out(steps: Sequence[dis.Instruction]) -> str | None:
    """The name, if `steps` are arguments as simple as `(a.b, "name")` or `(a, "name", None)`."""
    loads: list[dis.Instruction] = []
    for step in steps:
        if step.opname in ("PRECALL", "CALL"):
            is_whole = step.arg == len(loads) > 1 and loads[1].opname == "LOAD_CONST"
            return loads[1].argval if is_whole and isinstance(loads[1].argval, str) else None
        if step.opname in _SIMPLE_LOADS and not (step.opname == "LOAD_GLOBAL" and _has_flag(step)):
            loads.append(step)
        elif step.opname != "LOAD_ATTR" or len(loads) == 2 or _use(step, step, set()).called:
            break
    return None
