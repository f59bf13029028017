"""The rules, by the name of their op."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Rule = Callable[..., str | Sequence[str] | None]
"""`rule(writer, out, *inputs, **attrs)` gives the op's result, or its first results.

`out` has the shape and dtype of the first. A composite's rule may give None, to have its definition used.
"""

RULES: dict[str, Rule] = {}

F = TypeVar("F", bound=Rule)


def rule(*ops: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register
