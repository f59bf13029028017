"""Traces of one function at several sizes, laid over each other."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from adjoin.backend import Expr, Graph, Node, Value
from adjoin_onnx.sizes import ExportError, joined

Values = tuple[Value, ...]
"""What stands at one place in each trace."""

_SKIPPED_AT_ONE = "reshape", "broadcast_to", "flip"
"""Ops that are left out where they would change nothing, as happens at a size of 1."""


class Step(NamedTuple):
    """One op of all the traces."""

    nodes: Sequence[Node]
    inputs: Sequence[Values]
    outputs: Sequence[Values]


class Divergence(ExportError):
    """The traces differ in more than their sizes."""

    def __init__(
        self, values: Values = (), message: str = "other work is done at other sizes of the free axes"
    ) -> None:
        super().__init__(message)
        self.values = values


def align(graphs: Sequence[Graph]) -> list[Step]:
    """The steps that the outputs need, in a valid order. The graphs' inputs must correspond."""
    makers = [{value: node for node in graph.nodes for value in node.outputs} for graph in graphs]
    done = set(zip(*[graph.inputs for graph in graphs]))
    steps = []
    stack: list[Values | Step] = list(zip(*[graph.outputs for graph in graphs]))[::-1]
    while stack:
        top = stack.pop()
        if isinstance(top, Step):
            steps.append(top)
            done.update(top.outputs)
        elif top not in done:
            step = _step(top, [made.get(value) for made, value in zip(makers, top)])
            stack += [step, *reversed(step.inputs)]
    return steps


def _kind(node: Node | None) -> object:
    return (node.op, [len(x.spec.shape) for x in node.inputs], len(node.outputs)) if node else None


def _step(values: Values, nodes: Sequence[Node | None]) -> Step:
    present = [node for node in nodes if node]
    if not present:
        raise Divergence(values)
    lead = next((node for node in present if node.op.name in _SKIPPED_AT_ONE), present[0])
    filled = [n if n and _kind(n) == _kind(lead) else _idle(lead, value) for n, value in zip(nodes, values)]
    found = [node for node in filled if node]
    outputs = list(zip(*[node.outputs for node in found]))
    if values not in outputs:
        raise Divergence(values)
    return Step(found, list(zip(*[node.inputs for node in found])), outputs)


def _idle(like: Node, value: Value) -> Node | None:
    """A node of the same op that leaves `value` as it is, if there can be one."""
    shape = value.spec.shape
    if like.op.name not in _SKIPPED_AT_ONE or len(shape) != len(like.outputs[0].spec.shape):
        return None
    if like.op.name == "flip":
        is_idle = all(shape[axis] == 1 for axis in like.attrs["axes"])
        return Node(like.op, [value], like.attrs, [value]) if is_idle else None
    is_idle = len(shape) == len(like.inputs[0].spec.shape)
    return Node(like.op, [value], {"shape": shape}, [value]) if is_idle else None


def merged_attrs(nodes: Sequence[Node]) -> dict[str, Any]:
    """The nodes' attributes as one set, with a `Size` for each number that differs."""
    expressions: dict[tuple[Expr, ...], Expr] = {}
    attrs = [{"results": x.expressions()} if x.op.name == "pointwise" else x.attrs for x in nodes]
    return {name: _merged([each[name] for each in attrs], expressions) for name in attrs[0]}


def _merged(items: Sequence[Any], expressions: dict[tuple[Expr, ...], Expr]) -> Any:
    first = items[0]

    def columns(rows: Sequence[Sequence[Any]]) -> Iterator[Any]:
        if len(set(map(len, rows))) > 1:
            raise Divergence
        return (_merged(column, expressions) for column in zip(*rows))

    if all(item is first for item in items):
        return first
    if all(isinstance(item, int | float) for item in items):
        return joined(items)
    if len(set(map(type, items))) > 1:
        raise Divergence
    if isinstance(first, tuple):
        return first._make(columns(items)) if hasattr(first, "_make") else tuple(columns(items))
    if isinstance(first, Expr) and all((x.op, x.dtype) == (first.op, first.dtype) for x in items):
        if (key := tuple(items)) not in expressions:
            attrs = [x.attr for x in items]
            if first.op != "const" and len(set(attrs)) > 1:
                raise Divergence
            expressions[key] = Expr(
                first.op, first.dtype, tuple(columns([x.args for x in items])), joined(attrs)
            )
        return expressions[key]
    if any(item != first for item in items):
        raise Divergence
    return first
