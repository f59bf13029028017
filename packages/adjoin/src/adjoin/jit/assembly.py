"""Putting together again the nests that a traced call returned or stored."""

from collections.abc import Collection, Mapping
from typing import Any

from adjoin.core import nest
from adjoin.core.tensor import Tensor

Part = Tensor | int
"""A tensor, or what the step of that number makes."""

Step = tuple[nest.Join, Any, list[int]]

_GIVEN = -1
"""Stands for the parts of a call's arguments, whose list comes just before the objects of the steps."""


def _same(value: Any, _: list[Any]) -> Any:
    return value


class Assembly:
    """Steps that each make one object. What the call left in two places is made once."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._steps: list[tuple[nest.Join, Any, list[Part]]] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        """By id. Each entry keeps its object alive, so that no other gets that id."""

    def add(self, value: Any, special: nest.Special) -> Part:
        """`special` is as for `nest.flatten`. Its branches get one child: the parts of the arguments."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return value
        if id(value) not in self._seen:
            if branch := special(value):
                self._steps.append((branch.join, branch.extra, [_GIVEN]))
            elif kind := nest.container(value):
                extra, children = kind[0](value)
                self._steps.append((kind[1], extra, [self.add(child, special) for child in children]))
            else:
                self._steps.append((_same, value, []))
            self._seen[id(value)] = len(self._steps) - 1, value
        return self._seen[id(value)][0]

    def steps(self, numbers: Mapping[Tensor, int]) -> list[Step]:
        """Each step's function, its first argument, and the `position`s of what goes into it."""
        return [
            (join, extra, [self.position(part, numbers, i) for part in parts])
            for i, (join, extra, parts) in enumerate(self._steps)
        ]

    def first_steps(self, numbers: Mapping[Tensor, int], replaced: Collection[int]) -> list[Step]:
        """For the traced call itself. Its objects stay, unless they have or hold an id that is `replaced`."""
        steps, remade = self.steps(numbers), set[Part]()
        for key, (i, value) in self._seen.items():
            if key in replaced or not remade.isdisjoint(self._steps[i][2]):
                remade.add(i)
            else:
                steps[i] = _same, value, []
        return steps

    def position(self, part: Part, numbers: Mapping[Tensor, int], done: int | None = None) -> int:
        """In a list that begins with tensors by `numbers`, and ends with what all steps made, or `done`."""
        if isinstance(part, Tensor):
            return numbers[part]
        return part - (len(self._steps) if done is None else done)
