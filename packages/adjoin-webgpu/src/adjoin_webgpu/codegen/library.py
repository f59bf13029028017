"""The functions that shaders call: those written in WGSL, and core's approximations of the C library's."""

import re
from functools import cache
from importlib import resources

from adjoin.backend import MATH, Expr, approximate, dtypes, walk
from adjoin_webgpu.codegen import scalars
from adjoin_webgpu.codegen.code import Lines

_BINARY = frozenset({"pow", "atan2", "hypot"})


@cache
def _written() -> dict[str, str]:
    files = (resources.files(__package__).joinpath(name) for name in ("floats.wgsl", "integers.wgsl"))
    text = re.sub(r"//.*", "", "".join(file.read_text(encoding="utf-8") for file in files))
    return {body.partition("(")[0]: f"fn {body.strip()}" for body in re.split(r"^fn ", text, flags=re.M)[1:]}


def _approximated(op: str) -> str | None:
    """WGSL's own functions promise far less accuracy, and nothing for large or special arguments."""
    names = "ab" if op in _BINARY else "a"
    known = {Expr("argument", dtypes.float32, attr=name): name for name in names}
    result, body = approximate(Expr(op, dtypes.float32, tuple(known)), float64=False), Lines()
    if result is None:
        return None
    for node in walk([result]):
        if node.op == "const":
            known[node] = scalars.literal(node.attr, node.dtype)
        elif node.args:
            args = [known[arg] for arg in node.args]
            known[node] = body.let(scalars.formula(node.op, node.dtype, node.args[-1].dtype, args))
    body.add(f"return {known[result]};")
    parameters = ", ".join(f"{name}: f32" for name in names)
    return "\n".join([f"fn {op}_float32({parameters}) -> f32 {{", *body.lines, "}"])


@cache
def _function(name: str) -> str | None:
    op = name.removesuffix("_float32")
    return _written().get(name) or (_approximated(op) if op != name and op in MATH else None)


def has_function(op: str) -> bool:
    """Whether shaders may use this one of `MATH`. Core spells out the others."""
    return op in scalars.BUILT_IN or _function(f"{op}_float32") is not None


def module_text(shader: str) -> str:
    """`shader`, with all the functions that it needs."""
    parts, seen = [shader], set()
    for part in parts:
        for name in re.findall(r"(\w+)\(", part):
            if name not in seen and (definition := _function(name)):
                seen.add(name)
                parts.append(definition)
    return "\n".join(parts)
