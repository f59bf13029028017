"""`nn.summary`: a table of a model's layers, from a run without data."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from adjoin.core import nest
from adjoin.core.modes import using
from adjoin.core.outside import StateTracer
from adjoin.core.value import Shape
from adjoin.jit.watch import Watch
from adjoin.nn.module import Module
from adjoin.nn.parameter import Parameter


@dataclass
class Call:
    """One call of a layer: its path in the model, its class, its results' shapes and all its parameters."""

    name: str
    kind: str
    parameters: int
    shapes: list[Shape] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` found. It prints as a table. A shared parameter counts once in the totals."""

    calls: list[Call]
    parameters: int
    trainable: int
    bytes: int
    """The size of the parameters and the buffers."""

    def __repr__(self) -> str:
        rows = [("layer", "kind", "result", "parameters")]
        for call in self.calls:
            shapes = ", ".join(map(str, call.shapes))
            rows.append((call.name or "(model)", call.kind, shapes, f"{call.parameters:,}"))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows]
        totals = (
            f"{self.parameters:,} parameters, {self.trainable:,} trainable, {self.bytes:,} bytes of state"
        )
        return "\n".join([*lines, totals])


def _count(parameters: Iterable[Parameter]) -> int:
    return sum(parameter.size for parameter in parameters)


def summary(model: Module, /, *args: Any, **kwargs: Any) -> Summary:
    """The shapes and parameter counts of each layer that `model(*args, **kwargs)` calls, in order.

    The model is traced as by `aj.compile`, and not run: nothing is allocated, and nothing in it changes.
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary: expected a module, not {type(model).__name__}")
    names = {id(module): name for name, module in model.named_modules()}
    calls: list[Call] = []
    running: list[Call] = []

    def enter(module: Module, args: Any) -> None:
        calls.append(Call(names[id(module)], type(module).__name__, _count(module.parameters())))
        running.append(calls[-1])

    def leave(module: Module, args: Any, result: Any) -> None:
        running.pop().shapes = [tensor.shape for tensor in nest.flatten(result)[1]]

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        # The watch takes back whatever the model assigns, which would be tensors without data.
        watch = Watch({"model": model, "args": args, "kwargs": kwargs})
        try:
            with using(tracer=StateTracer()):
                watch.run(lambda: model(*args, **kwargs))
            found = list(calls)
        finally:
            watch.undo()
    trainable = _count(parameter for parameter in model.parameters() if parameter.requires_grad)
    size = sum(tensor.size * tensor.dtype.itemsize for tensor in (*model.parameters(), *model.buffers()))
    return Summary(found, _count(model.parameters()), trainable, size)
