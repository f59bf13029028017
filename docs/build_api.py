"""Writes docs/api.md from the docstrings: `python docs/build_api.py`. A test checks that it is up to date."""

import importlib
import inspect
import re
from pathlib import Path

import adjoin as aj

MODULES = [
    "",
    ".random",
    ".linalg",
    ".nn",
    ".nn.functional",
    ".nn.init",
    ".optim",
    ".optim.lr_scheduler",
    ".data",
]
PAGE = Path(__file__).with_name("api.md")


def call(name, function, bound=False):
    """`name` with the parameters of `function`, without their annotations."""
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return name + re.sub(r"<\w+ (\w+)[^>]*>", r"\1", str(bare))


def entry(heading, thing, indent=""):
    text = " ".join(inspect.cleandoc(thing.__doc__ or "").split())
    return f"{indent}- `{heading}`" + (f": {text}" if text else "")


def members(kind):
    """The documented methods and properties that a class adds."""
    for name, member in vars(kind).items():
        # A property has `fget`, and a cached one `func`.
        getter = getattr(member, "fget", None) or getattr(member, "func", None)
        member = getter or member
        is_own = inspect.isfunction(member) and member.__name__ == name
        if is_own and member.__doc__ and not name.startswith("_"):
            yield entry(name if getter else call(name, member, True), member, "  ")


def section(module):
    yield f"\n## {module.__name__}\n"
    for name in sorted(module.__all__, key=str.lower):
        thing = getattr(module, name)
        if inspect.isclass(thing):
            is_built = inspect.isfunction(thing.__init__) and thing not in (aj.Tensor, aj.Device, aj.DType)
            yield entry(call(name, thing.__init__, True) if is_built else name, thing)
            yield from members(thing)
        elif callable(thing):
            yield entry(call(name, thing), thing)


def page():
    lines = ["# API reference\n", "Built from the docstrings by [build_api.py](build_api.py)."]
    for name in MODULES:
        lines += section(importlib.import_module(f"adjoin{name}"))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
