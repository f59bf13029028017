"""A function as a graph of ops, for tools that translate it and do not run it."""

import inspect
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
    """The innermost `file:line` of the user's code, or "" if only adjoin's layers ran."""


class Recording(NamedTuple):
    """All that one call did with tensors, as nodes and values of `adjoin.backend`, which have no data."""

    nodes: Sequence[Node]
    sites: dict[Value, Site]
    """Where each node's results and each constant were made."""
    inputs: Sequence[Value]
    input_names: list[str]
    """After the parameters of the function or of its `forward`, as in `x`, `state.0` or `batch.image`."""
    state: Mapping[Value, Tensor]
    """The outside tensors that it read."""
    constants: Mapping[Value, Tensor]
    """The host data that it brought in."""
    outputs: Sequence[Value]
    output_names: list[str]
    """`output`, or `output.0` and so on, or a dict's keys."""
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
                if not line and not frame.f_globals.get("__name__", "").startswith("adjoin."):
                    line = f"{code.co_filename}:{frame.f_lineno}"
                if code.co_name == "__call__":
                    callers.append(frame.f_locals.get("self"))
            frame = frame.f_back
        self.sites.update(dict.fromkeys(outputs, Site(tuple(callers[::-1]), line)))
        return outputs


def record(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    shapes: Sequence[Sequence[int]] | None = None,
) -> Recording:
    """The ops of a call without gradients, for exporters. `shapes` replace those of the arguments' tensors.

    Nothing runs and nothing changes. What `aj.compile` could not replay raises `TraceError`.
    """
    structure, tensors = nest.flatten((tuple(args), dict(kwargs or {})))
    if shapes is not None and len(shapes) != len(tensors):
        raise ValueError(f"record: there are {len(shapes)} shapes for the {len(tensors)} tensors of the call")
    tracer = _Locator(sys._getframe())
    inputs = [
        tracer.placeholder(Spec(tuple(shapes[i]) if shapes else x.shape, x.dtype, x.device))
        for i, x in enumerate(tensors)
    ]
    arguments = list(map(Tensor, inputs))
    positional, named = nest.unflatten(structure, arguments)
    input_names = _names("", dict(zip(_parameters(function, len(args)), positional)) | named)
    watch = Watch({"": function})
    try:
        with using(tracer=tracer, grad=False):
            result = watch.run(lambda: function(*positional, **named))
        outputs = [tracer.resolve(tensor)._value for tensor in nest.flatten(result)[1]]
        output_names = _names("", result)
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
        input_names,
        state,
        {value: Tensor(data) for value, data in tracer.constants.items()},
        outputs,
        output_names,
        writes,
        watch.snapshot.path_of,
    )


def _parameters(function: Callable[..., Any], count: int) -> list[str]:
    """Names for at least `count` positional arguments."""
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return named + [f"input{i or ''}" for i in range(len(named), count)]


def _names(name: str, value: Any) -> list[str]:
    """A name for each tensor of a nest."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict) and nest.container(value):
        return [leaf for key, x in value.items() for leaf in _names(f"{name}.{key}" if name else str(key), x)]
    name, count = name or "output", len(nest.flatten(value)[1])
    return [name] if count == 1 else [f"{name}.{i}" for i in range(count)]
