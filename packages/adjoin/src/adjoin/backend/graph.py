"""Graphs of ops, as `Backend.claim_graph` gets them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import adjoin as aj
from adjoin.backend.expr import Expr
from adjoin.core import dtypes

if TYPE_CHECKING:
    import adjoin.core.graph
    import adjoin.core.op
    from adjoin.core.op import Op
    from adjoin.core.value import Value as Value
else:
    Value = Any  # core's class is built on this package


class Node(NamedTuple):
    """One use of an op. A value is a key with a `spec`, which has `shape`, `size`, `dtype` and `strides`."""

    op: "Op"
    """It has a `name`, and a `label(attrs)` for people."""
    inputs: Sequence[Value]
    attrs: Mapping[str, Any]
    outputs: Sequence[Value]

    @property
    def is_composite(self) -> bool:
        return isinstance(self.op, aj.core.op.Composite)

    def definition(self) -> "Graph":
        """A composite in smaller ops, with inputs and outputs like the node's."""
        return aj.core.graph.definition(self)

    def expressions(self) -> tuple[Expr, ...]:
        """The results of the op `pointwise`. In them, the op `arg` is an element of the input `attr`."""
        return tuple(expr for expr, _, _ in self.attrs["formula"].lowered)


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in a valid order. Its values have shapes and dtypes, but no layout yet."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]

    def evaluate(self, inputs: Sequence[Any], apply: Callable[[Node, list[Any]], Sequence[Any]]) -> list[Any]:
        """Runs the graph on anything that `apply` can run a node on."""
        found = dict(zip(self.inputs, inputs))
        for node in self.nodes:
            found.update(zip(node.outputs, apply(node, [found[value] for value in node.inputs])))
        return [found[value] for value in self.outputs]


def activations() -> dict[str, Expr]:
    """The common activations of a float32 `arg`, as `Node.expressions` has them, for matching against."""
    from adjoin.ops import rectifiers
    from adjoin.ops.activations import gelu, relu
    from adjoin.ops.formula import without_rules
    from adjoin.ops.scalar import Scalar

    x: Any = Scalar(Expr("arg", dtypes.float32, attr=0))
    found = {"relu": relu(x), "sigmoid": aj.sigmoid(x), "gelu": gelu(x), "gelu_tanh": gelu(x, "tanh")}
    found |= {name: getattr(rectifiers, name)(x) for name in ("elu", "selu", "hardsigmoid", "hardswish")}
    return dict(zip(found, without_rules([y.expr for y in found.values()])))
