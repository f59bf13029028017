"""`aj.checkpoint`: values that the backward pass computes again, and so need not keep.

The function runs once, on the tape as usual, while its ops are noted. Its entries then give up their saved
values for a graph that makes them. Python is not run again: the graph starts from the values that the forward
pass read, the generator's state among them, and assigns to nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from adjoin.backend import Expr
from adjoin.compiler.builder import Builder
from adjoin.compiler.stages import Position, Read
from adjoin.core import nest, tape
from adjoin.core.graph import Attrs, Graph, Interpreter, Node, extract
from adjoin.core.modes import modes, untraced, using
from adjoin.core.op import Composite, Op, replay
from adjoin.core.tensor import Tensor
from adjoin.core.value import Value

P = ParamSpec("P")
R = TypeVar("R")


class _Recorder(Interpreter):
    """Notes the ops that go by, on their way to being run or traced."""

    def __init__(self) -> None:
        self.outer = modes.tracer
        self.has_data = self.outer is None or self.outer.has_data
        self.nodes: list[Node] = []
        self.names: dict[Value, Value] = {}
        """For each value, the one without data that stands for it in the nodes."""

    def apply(self, op: Op, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        if self.outer is None:
            with untraced():
                results: Sequence[Value] = [y._value for y in op.apply([*map(Tensor, values)], attrs)]
        else:
            results = self.outer.apply(op, values, attrs)
        self.nodes.append(Node(op, self._named(values), attrs, self._named(results)))
        return results

    def _named(self, values: Sequence[Value]) -> list[Value]:
        return [self.names.setdefault(value, Value(value.spec.plain(), None)) for value in values]

    def resolve(self, tensor: Tensor) -> Tensor:
        return tensor if self.outer is None else self.outer.resolve(tensor)

    def note_write(self, tensor: Tensor, op: str) -> None:
        if self.outer is not None:
            self.outer.note_write(tensor, op)

    def constant(self, value: Value) -> Value:
        return value if self.outer is None else self.outer.constant(value)


class _Recompute(Composite):
    """A graph as one op, which a compiled step neither merges with the forward pass nor runs early.

    Its last operand is the gradient that it waits for. `activations` are the positions of those that wait;
    work on weights alone may run at any time.
    """

    def __init__(self, graph: Graph, activations: Sequence[int]) -> None:
        super().__init__(lambda *tensors: replay(graph, tensors[:-1]))
        self.name, self.activations = "recompute", activations

    def lower(self, builder: Builder, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        *inputs, gradient = values
        if gradient.spec.size:
            signal = builder.copy(gradient.view((), ()))
            signal.source.pinned = True
            for i in self.activations:
                inputs[i] = _after(builder, inputs[i], signal)
        with builder.apart():
            return [y._value for y in self.define([*map(Tensor, inputs), Tensor(gradient)], attrs)]


def _after(builder: Builder, x: Value, signal: Value) -> Value:
    """`x`, which cannot be read until `signal` has been computed."""

    def body(read: Read, at: Position) -> Expr:
        read(signal, ())
        return read(x, at)

    return builder.fill(builder.like(x.spec.shape, x.spec.dtype, [x]), body, [x, signal])


class _Segment:
    """What one call's entries gave up, and how to make it again."""

    def __init__(
        self, recorder: _Recorder, entries: Sequence[tape.SavingEntry], arguments: Sequence[Value], since: int
    ) -> None:
        self.since = since
        names, made = recorder.names, {value for node in recorder.nodes for value in node.outputs}
        self.dropped: dict[int, dict[int, Value]] = {}
        """For each entry by its order, the graph's outputs that it had saved."""
        for entry in entries:
            if dropped := {i: names[value] for i, value in entry.saved.items() if names.get(value) in made}:
                self.dropped[entry.order] = dropped
                entry.saved = {i: value for i, value in entry.saved.items() if i not in dropped}
                entry.recompute = self.values_for
        wanted = {name: None for dropped in self.dropped.values() for name in dropped.values()}
        self.graph = extract(recorder.nodes, list(wanted))
        values = {name: value for value, name in names.items()}
        self.inputs = [values[name] for name in self.graph.inputs]
        self.op = _Recompute(self.graph, [i for i, value in enumerate(self.inputs) if value in arguments])

    def values_for(self, order: int, gradient: Tensor) -> dict[int, Value]:
        """What one entry had saved. The first of a backward pass to ask has those of all computed."""
        waiting = modes.recomputed
        if self not in waiting:
            # The pass has left later calls behind, and with them any entries that it had no need of.
            for other in [other for other in waiting if other.since > order]:
                del waiting[other]
            found = dict(zip(self.graph.outputs, self._run(gradient)))
            waiting[self] = {
                entry: {i: found[name]._value for i, name in dropped.items()}
                for entry, dropped in self.dropped.items()
            }
        values: dict[int, Value] = waiting[self].pop(order)
        return values

    def _run(self, gradient: Tensor) -> list[Tensor]:
        tensors = [*map(Tensor, self.inputs)]
        with using(grad=False):
            if modes.tracer is None or modes.tracer.has_data:
                return replay(self.graph, tensors)
            return self.op.apply([*tensors, gradient], {})


def checkpoint(function: Callable[P, R]) -> Callable[P, R]:
    """A function that calls `function` and keeps only its inputs: the backward pass recomputes the rest.

    That trades one more forward pass for memory, eagerly and under `aj.compile`. Gradients are unchanged, to
    any order: dropout draws the same mask, and running statistics are updated once.
    """
    if not callable(function):
        raise TypeError(f"checkpoint: expected a function or a module, not {type(function).__name__}")

    @functools.wraps(function, updated=())
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        if not modes.grad:
            return function(*args, **kwargs)
        since, recorder = tape.now(), _Recorder()
        arguments = [x._current()._value for x in nest.flatten((args, kwargs))[1] if not x._is_state]
        with using(tracer=recorder):
            result = function(*args, **kwargs)
        entries = tape.history([tape.edge(y._current()) for y in nest.flatten(result)[1]], since)
        # Those of an inner checkpoint have given up their values already.
        saving = [entry for entry in entries if isinstance(entry, tape.SavingEntry) and not entry.recompute]
        _Segment(recorder, saving, arguments, since)
        return result

    return checkpointed
