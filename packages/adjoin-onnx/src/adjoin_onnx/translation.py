"""From graphs of adjoin's ops to ONNX nodes: an op's rule if it has one, else its definition."""

from collections.abc import Callable, Sequence

from adjoin.backend import Graph, Node, const
from adjoin_onnx.alignment import Divergence, Step, Values, align, merged_attrs
from adjoin_onnx.rules import RULES
from adjoin_onnx.rules.arrays import filled
from adjoin_onnx.sizes import ExportError, joined
from adjoin_onnx.writer import Array, Writer


def array(name: str, values: Values) -> Array:
    """The ONNX value `name`, which stands for `values` of the traces."""
    if len({(len(value.spec.shape), value.spec.dtype) for value in values}) > 1:
        raise Divergence(values)
    shape = tuple(map(joined, zip(*[value.spec.shape for value in values])))
    return Array(name, shape, values[0].spec.dtype)


def translate(
    writer: Writer,
    graphs: Sequence[Graph],
    inputs: Sequence[Array],
    announce: Callable[[Step], None] = lambda step: None,
) -> list[Array]:
    """Writes the work of `graphs`, which are traces of one function, and gives its results."""
    steps = align(graphs)
    outputs = list(zip(*[graph.outputs for graph in graphs]))
    used = {*outputs, *(values for step in steps for values in step.inputs)}
    found = dict(zip(zip(*[graph.inputs for graph in graphs]), inputs))
    for step in steps:
        announce(step)
        wanted = [i for i, values in enumerate(step.outputs) if values in used]
        for i, name in zip(wanted, _step(writer, step, [found[values] for values in step.inputs], wanted)):
            found[step.outputs[i]] = result = array(name, step.outputs[i])
            writer.measure(result)
    return [found[values] for values in outputs]


def _step(writer: Writer, step: Step, inputs: Sequence[Array], wanted: Sequence[int]) -> Sequence[str]:
    op = step.nodes[0].op
    outputs = [array("", values) for values in step.outputs]
    if all(0 in outputs[i].shape for i in wanted):  # runtimes often fail on empty operands
        return [filled(writer, outputs[i].shape, const(0, outputs[i].dtype)) for i in wanted]
    is_composite = step.nodes[0].is_composite
    if op.name in RULES and not (is_composite and any(0 in x.shape for x in inputs)):
        result = RULES[op.name](writer, outputs[0], *inputs, **merged_attrs(step.nodes))
        names = [result] if isinstance(result, str) else result or []
        if max(wanted) < len(names):  # else it declined, or lacks the statistics for a backward pass
            return [names[i] for i in wanted]
    label = op.label(step.nodes[0].attrs)
    if not is_composite:
        raise ExportError(f"ONNX has nothing for the op {label}")
    try:
        return [x.name for x in translate(writer, [_definition(node, wanted) for node in step.nodes], inputs)]
    except Divergence:
        raise Divergence(message=f"ONNX has nothing for {label} along a free axis") from None


def _definition(node: Node, wanted: Sequence[int]) -> Graph:
    whole = node.definition()
    return Graph(whole.inputs, whole.nodes, [whole.outputs[i] for i in wanted])
