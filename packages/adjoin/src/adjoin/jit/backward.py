"""Gradients through a compiled function that eager code calls."""

from collections.abc import Sequence
from typing import NamedTuple

from adjoin.core import tape
from adjoin.core.graph import Graph, TraceError, extract
from adjoin.core.op import Composite, replay
from adjoin.core.outside import StateTracer
from adjoin.core.tensor import Tensor
from adjoin.core.value import Value


class _Pullback(NamedTuple):
    op: Composite
    reads: list[int]
    """Positions in `saved + cotangents`."""
    gives: list[int]


class Backward:
    """The backward pass of a trace whose results take gradients, traced from its tape when needed."""

    def __init__(self, tracer: StateTracer, results: Sequence[Tensor], name: str) -> None:
        self.tracer, self.name = tracer, name
        self.roots: list[tuple[tape.Edge, Value]] = []
        for result in results:
            root = tape.edge(result)
            assert root is not None
            self.roots.append((root, tracer.placeholder(result._value.spec)))
        graph, found = self._trace([True] * len(results), None)
        self.leaves = [leaf for leaf in found if isinstance(leaf, Tensor)]
        if any(map(tracer.owns, self.leaves)):
            raise TraceError(
                "a result of this compiled function has a gradient for a tensor made inside it; "
                "make that tensor outside, or detach() the result"
            )
        cotangents = {cotangent for _, cotangent in self.roots}
        self.saved = [value for value in graph.inputs if value not in cotangents]
        """The values of the forward pass that the backward pass reads."""
        self._pullbacks: dict[tuple[tuple[bool, ...], tuple[bool, ...]], _Pullback] = {}

    def _trace(self, given: Sequence[bool], targets: set[tape.Edge] | None) -> tuple[Graph, list[tape.Edge]]:
        nodes, start = self.tracer.nodes, len(self.tracer.nodes)
        with self.tracer.active():
            seeds = [(root, Tensor(g)) for (root, g), is_given in zip(self.roots, given) if is_given]
            found = tape.backward(seeds, targets, retain=True)
        graph = extract(nodes[start:], [gradient._value for gradient in found.values()])
        del nodes[start:]
        return graph, list(found)

    def pullback(self, given: tuple[bool, ...], wanted: tuple[bool, ...]) -> _Pullback:
        if (given, wanted) not in self._pullbacks:
            graph, found = self._trace(
                given, {leaf for leaf, is_wanted in zip(self.leaves, wanted) if is_wanted}
            )
            op = Composite(lambda *tensors: replay(graph, tensors))
            op.name = f"{self.name}_backward"
            position: dict[object, int] = {
                value: i for i, value in enumerate(self.saved + [g for _, g in self.roots])
            }
            number: dict[object, int] = {leaf: i for i, leaf in enumerate(self.leaves)}
            reads, gives = [position[value] for value in graph.inputs], [number[leaf] for leaf in found]
            self._pullbacks[given, wanted] = _Pullback(op, reads, gives)
        return self._pullbacks[given, wanted]


class CompiledEntry(tape.Entry):
    """A whole call of a compiled function, on the eager tape."""

    __slots__ = ("backward", "saved")

    def __init__(self, backward: Backward, leaves: Sequence[Tensor], saved: Sequence[Value]) -> None:
        super().__init__([tape.edge(leaf) for leaf in leaves], len(backward.roots))
        self.backward, self.saved = backward, saved

    def pull(self, cotangents: Sequence[Tensor | None], wanted: tuple[bool, ...]) -> dict[int, Tensor]:
        op, reads, gives = self.backward.pullback(tuple(g is not None for g in cotangents), wanted)
        tensors = [*map(Tensor, self.saved), *cotangents]
        return (
            dict(zip(gives, op.apply([t for i in reads if (t := tensors[i]) is not None], {})))
            if gives
            else {}
        )

    def free(self) -> None:
        super().free()
        self.saved = ()
