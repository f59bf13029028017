"""`export`: from a model to a file."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

from adjoin import Recording, Tensor, asarray
from adjoin.backend import Graph, Node, Value
from adjoin_onnx import files, names
from adjoin_onnx.alignment import Divergence, Step
from adjoin_onnx.sizes import ExportError
from adjoin_onnx.tracing import Prober, Trace, traced
from adjoin_onnx.translation import array, translate
from adjoin_onnx.writer import Writer


def export(
    model: Callable[..., Any],
    example_inputs: Any,
    path: str | os.PathLike[str],
    dynamic_axes: names.DynamicAxes | None = None,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    external_data: bool = False,
) -> None:
    """Writes a module, or a function of tensors, as an ONNX model. Raises `ExportError` if it cannot.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. `dynamic_axes` names
    the axes that may have any size, as in `{"tokens": {0: "batch", 1: "length"}}`. By default that is the
    first axis; `{}` fixes all. Past 2 GB, or with `external_data`, the weights go in `path + ".data"`.
    """
    if not callable(model):
        raise TypeError(f"export: expected a module or a function, not {type(model).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"export: the third argument is the path to write, not a {type(path).__name__}")
    if not (target := Path(path)).resolve().parent.is_dir():
        raise FileNotFoundError(f"export: cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"export: cannot write {path}: it is a folder or a device, not a file")
    trace = partial(traced, model, *_arguments(example_inputs))
    first = trace()
    inputs = names.chosen("input", input_names, first.input_names)
    outputs = names.chosen("output", output_names, first.output_names)
    _refuse_repeats(inputs + outputs)
    if not outputs:
        raise ExportError(
            "export: the model returns no tensor; put results in tuples, lists, dicts or dataclasses"
        )
    axes = names.free_axes(dynamic_axes, {name: x.spec.shape for name, x in zip(inputs, first.inputs)})
    if unknown := [name for name in dynamic_axes or () if name not in inputs + outputs]:
        raise ValueError(f"export: dynamic_axes names {unknown[0]!r}, but the inputs are {inputs}")
    prober = Prober(trace, first, axes)
    grid = prober.grid()
    proto, weights = _convert(model, grid, inputs, outputs)
    # A logarithm would magnify the error of a runtime's Sigmoid, which is not relative to its tiny results.
    exact = {"Sigmoid", "Log"} <= {node.op_type for node in proto.graph.node}
    if prober.pairs or exact:  # only now, since a loop over a free axis is slow to trace at a large size
        proto, weights = _convert(model, grid + prober.checks(), inputs, outputs, exact)
    files.write(proto, weights, target, external_data)


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def converted(value: Any) -> Any:
        return asarray(value) if isinstance(value, np.ndarray) else value

    if isinstance(example, dict):
        return (), {name: converted(value) for name, value in example.items()}
    return tuple(map(converted, example if type(example) in (tuple, list) else [example])), {}


def _refuse_repeats(chosen: Sequence[str]) -> None:
    if len(set(chosen)) < len(chosen) or not all(name and isinstance(name, str) for name in chosen):
        raise ValueError(
            f"export: the names {chosen} must be distinct strings; set input_names or output_names"
        )


def _convert(
    model: Any, traces: Sequence[Trace], inputs: Sequence[str], outputs: Sequence[str], exact: bool = False
) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """The model without its weights, and those by name."""
    recordings = [recording for _, recording in traces]
    layers, writer = names.Layers(model, recordings), Writer([sizes for sizes, _ in traces], exact)
    for recording in recordings:
        _refuse_effects(recording, layers, inputs)
    graphs, held = _graphs(recordings)
    weights: dict[str, Tensor] = {}
    for tensor in held:
        name = layers.of_weight(tensor)
        while name in weights or name in inputs or name in outputs:
            name += "_"
        weights[name] = tensor
    arrays = list(map(array, [*inputs, *weights], zip(*[graph.inputs for graph in graphs])))
    for x in arrays:
        writer.measure(x)
    place = ""

    def announce(step: Step) -> None:
        nonlocal place
        path, place = layers.path(step.outputs[0][0])
        writer.scope = f"/{path}" if path else ""

    try:
        results = translate(writer, graphs, arrays, announce)
    except Divergence as error:
        place = next(filter(None, [layers.path(value)[1] for value in error.values]), place)
        sizes = " and ".join(f"{name} {sorted({at[name] for at, _ in traces})}" for name in traces[0][0])
        raise ExportError(f"export: {error}{place}, as traces at {sizes} show; {_FIX}") from None
    except ExportError as error:
        raise ExportError(f"export: {error}{place}{f'; {_FIX}' if traces[0][0] else ''}") from None
    return writer.model(arrays[: len(inputs)], dict(zip(outputs, results))), weights


_FIX = "leave such an axis out of dynamic_axes, or fix all sizes with dynamic_axes={}"


def _refuse_effects(recording: Recording, layers: names.Layers, inputs: Sequence[str]) -> None:
    for old, new in recording.writes.items():
        tensor = recording.state.get(old)
        if tensor is not None and tensor is tensor.device.fault:
            continue
        reader = next((node.outputs[0] for node in recording.nodes if old in node.inputs), old)
        place = layers.path(reader if new is None or tensor is old.spec.device.generator else new)[1]
        if tensor is None:
            problem = f"writes to its input {inputs[recording.inputs.index(old)]}{place}; write to a .copy()"
        elif tensor is tensor.device.generator:
            problem = f"draws random numbers{place}; call model.eval() first, or pass them in"
        else:
            problem = (
                f"changes {layers.of_weight(tensor)}{place}; call model.eval() first, or return the new value"
            )
        raise ExportError(f"export: an ONNX model has no state, but this one {problem}")


_CHECKED: Any = SimpleNamespace(name="checked_indices")
"""An op with a rule here alone. It takes the place of a check that would leave a fault on the device."""


def _checking(recording: Recording) -> list[Node]:
    """The trace's nodes, with all that reads indices made to depend on their check."""
    nodes, checked = [], dict[Value, Value]()
    for node in recording.nodes:
        operands = [checked.get(value, value) for value in node.inputs]
        if node.op.name == "check_indices":
            checked[node.inputs[1]] = result = copy.copy(node.inputs[1])
            recording.sites[result] = recording.sites[node.outputs[0]]
            bounds = {name: node.attrs[name] for name in ("low", "size", "ignore")}
            nodes.append(Node(_CHECKED, operands[1:], bounds, [result]))
        else:
            nodes.append(node._replace(inputs=operands))
    return nodes


def _graphs(recordings: Sequence[Recording]) -> tuple[list[Graph], list[Tensor]]:
    """Graphs whose inputs are the model's and then the tensors that it holds, which are given too."""
    found = list(map(_held, recordings))
    union = {key: pair for held in found for key, pair in held.items()}
    # For what only other traces hold, a graph gets a value that it does not read, so the traces will differ.
    graphs = [
        Graph([*x.inputs, *(value for _, value in (union | held).values())], _checking(x), x.outputs)
        for x, held in zip(recordings, found)
    ]
    return graphs, [tensor for tensor, _ in union.values()]


def _held(recording: Recording) -> dict[object, tuple[Tensor, Value]]:
    """The state and the host data that the results need, each by a key that is the same in other traces."""
    needed = set(recording.outputs)
    for node in reversed(recording.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    held: dict[object, tuple[Tensor, Value]] = {
        tensor: (tensor, value) for value, tensor in recording.state.items() if value in needed
    }
    for i, value in enumerate(filter(needed.__contains__, recording.constants)):
        data = recording.constants[value]
        held[i, value.spec, data.numpy().tobytes()] = data, value
    return held
