"""Graphs of ops, and the tracer that records them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import adjoin as aj
from adjoin.backend import Graph as Graph
from adjoin.backend import Node as Node
from adjoin.core.modes import using
from adjoin.core.value import Spec, Value

if TYPE_CHECKING:
    from adjoin.core.op import Op
    from adjoin.core.tensor import Tensor

Attrs = Mapping[str, Any]
"""An op's arguments other than tensors. The values are hashable."""


class TraceError(RuntimeError):
    """Code under `aj.compile` did something that a replay could not repeat."""

    def __init__(
        self, message: str
    ) -> None:  # `aj.compile` watches for this call, in case the error is caught
        super().__init__(message)


def extract(nodes: Sequence[Node], outputs: Sequence[Value]) -> Graph:
    """The nodes that `outputs` depend on. The graph's inputs are the values that none of them makes."""
    needed = dict.fromkeys(outputs)
    kept = []
    for node in reversed(nodes):
        if any(value in needed for value in node.outputs):
            kept.append(node)
            for value in node.outputs:
                needed.pop(value, None)
            needed.update(dict.fromkeys(node.inputs))
    return Graph(list(needed)[::-1], kept[::-1], outputs)


class Interpreter:
    """Takes the place of running ops, while it is the thread's tracer."""

    has_data = False
    """Whether the ops do run, so that their results can be read."""

    def apply(self, op: "Op", values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        raise NotImplementedError

    def resolve(self, tensor: "Tensor") -> "Tensor":
        """The tensor that stands for `tensor` here. Reads and writes both go to it."""
        return tensor

    def note_write(self, tensor: "Tensor", op: str) -> None:
        """Hears of a user's write to `tensor`, which is about to happen."""

    def constant(self, value: Value) -> Value:
        """Brings in host data."""
        raise TraceError("an op's definition cannot hold host data; build it with full or arange")

    def active(self, tf32: bool = False) -> AbstractContextManager[None]:
        """Takes over this thread's ops, with none of the caller's modes."""
        return using(tracer=self, grad=False, autocast=None, tf32=tf32)


class Symbolic:
    """The source of a tracer's values."""

    shared = 0

    @property
    def buffer(self) -> None:
        raise TraceError("this tensor was made while tracing a compiled function and has no data; return it")


class Tracer(Interpreter):
    """Records ops, checking shapes, dtypes and devices as eager code would."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.source = Symbolic()

    def placeholder(self, spec: Spec) -> Value:
        return Value(spec.plain(), self.source)

    def apply(self, op: "Op", values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        specs = op.signature([value.spec for value in values], attrs).outputs
        outputs = [Value(spec, self.source) for spec in specs]
        self.nodes.append(Node(op, values, attrs, outputs))
        return outputs


def definition(node: Node) -> Graph:
    """The trace of a composite's definition."""
    op: Any = node.op
    tracer = Tracer()
    inputs = [tracer.placeholder(value.spec) for value in node.inputs]
    with tracer.active():
        results = op.define(list(map(aj.Tensor, inputs)), node.attrs)
    return Graph(inputs, tracer.nodes, [result._value for result in results])
