"""A function as a graph of ops, for tools that translate it and do not run it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from adjoin.core import nest
from adjoin.core.graph import Attrs, Node
from adjoin.core.modes import using
from adjoin.core.op import Op
from adjoin.core.outside import StateTracer
from adjoin.core.tensor import Tensor
from adjoin.core.value import Spec, Value
from adjoin.jit.code import is_library
from adjoin.jit.snapshot import tensors_in
from adjoin.jit.watch import Watch


class Site(NamedTuple):
    """Where an op was called."""

    callers: tuple[Any, ...]
    """The objects, such as modules, whose `__call__` was running, outermost first."""
    line: str
    """The innermost `file:line` outside core."""


class Recording(NamedTuple):
    """All that one call did with tensors. Its values have no data."""

    nodes: Sequence[Node]
    sites: dict[Value, Site]
    """Where each node's results and each constant were made."""
    inputs: Sequence[Value]
    state: Mapping[Value, Tensor]
    """The outside tensors that it read."""
    constants: Mapping[Value, Value]
    """The host data that it brought in."""
    structure: nest.Structure
    outputs: Sequence[Value]
    """The tensors of the result, which has that `structure`."""
    writes: Mapping[Value, Value | None]
    """For each input or state that the call changed, its new value, or None if another took its place."""
    path_of: Callable[[Any], str | None]
    """How the code reaches an outside object."""


class _Locator(StateTracer):
    def __init__(self, outermost: FrameType) -> None:
        super().__init__()
        self.outermost = outermost
        self.sites: dict[Value, Site] = {}

    def apply(self, op: Op, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        return self._located(super().apply(op, values, attrs))

    def constant(self, value: Value) -> Value:
        return self._located([super().constant(value)])[0]

    def _located(self, outputs: Sequence[Value]) -> Sequence[Value]:
        callers, line, frame = [], "", sys._getframe()
        while frame.f_back and frame is not self.outermost:
            code = frame.f_code
            if not is_library(code.co_filename):
                line = line or f"{code.co_filename}:{frame.f_lineno}"
                if code.co_name == "__call__":
                    callers.append(frame.f_locals.get("self"))
            frame = frame.f_back
        self.sites.update(dict.fromkeys(outputs, Site(tuple(callers[::-1]), line)))
        return outputs


def record(function: Callable[..., Any], structure: nest.Structure, specs: Sequence[Spec]) -> Recording:
    """Traces `function` without gradients, on the `(args, kwargs)` of that structure around such tensors.

    Nothing runs and nothing changes. What `aj.compile` could not replay raises `TraceError`.
    """
    tracer = _Locator(sys._getframe())
    inputs = [tracer.placeholder(spec) for spec in specs]
    arguments = list(map(Tensor, inputs))
    args, kwargs = nest.unflatten(structure, arguments)
    watch = Watch({"": function})
    try:
        with using(tracer=tracer, grad=False):
            form, results = nest.flatten(watch.run(lambda: function(*args, **kwargs)))
        outputs = [tracer.resolve(tensor)._value for tensor in results]
        replaced = tensors_in(place.before.get(key) for place, values in watch.changes() for key in values)
    finally:
        watch.undo()
    writes: dict[Value, Value | None] = {
        tracer.outside[tensor].initial: None for tensor in replaced if tensor in tracer.outside
    }
    handles = [*zip(arguments, inputs), *tracer.outside.values()]
    writes |= {initial: tensor._value for tensor, initial in handles if tensor._value is not initial}
    state = {initial: tensor for tensor, (_, initial) in tracer.outside.items()}
    return Recording(
        tracer.nodes,
        tracer.sites,
        inputs,
        state,
        tracer.constants,
        form,
        outputs,
        writes,
        watch.snapshot.path_of,
    )
