"""From a user's source to what the driver loads."""

import re
from typing import TYPE_CHECKING, NamedTuple

from adjoin_cuda.raw.parameters import PROBE, Parameter, from_probe, from_ptx, probe

if TYPE_CHECKING:
    from adjoin_cuda.compiler import Compiler


class Module(NamedTuple):
    image: bytes
    symbol: str
    parameters: list[Parameter]


def build(compiler: "Compiler", source: str, name: str) -> Module:
    """PTX is left for the driver to finish. C++ may name a template's instance, such as `scale<float>`."""
    if re.search(r"^\s*\.version\s+\d", source, re.MULTILINE):
        return Module(source.encode(), name, from_ptx(source, name))
    image, (symbol, described) = compiler.foreign(f"{source}\n{PROBE}", [name, probe(name)])
    return Module(image, symbol, from_probe(described))
