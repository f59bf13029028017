"""Ops, and what happens when one is called: it runs or is traced, and goes on the tape."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import adjoin as aj
from adjoin.compiler.builder import Builder
from adjoin.compiler.launch import Launch, launcher
from adjoin.compiler.plan import compile_graph
from adjoin.compiler.resizing import elementwise_plan
from adjoin.core import tape
from adjoin.core.caches import BoundedCache
from adjoin.core.device import Device, mixed_devices
from adjoin.core.graph import Attrs, Graph, Node, Tracer, extract
from adjoin.core.modes import modes, unwatched, using
from adjoin.core.tensor import Tensor
from adjoin.core.value import Spec, Storage, Value

if TYPE_CHECKING:
    import adjoin.ops.anomalies

Cotangents = Sequence[Tensor | None]
F = TypeVar("F", bound=Callable[..., Any])

_value_of, _spec_of = attrgetter("_value"), attrgetter("spec")
_signatures: BoundedCache["Signature"] = BoundedCache(8192)
_launches: BoundedCache[tuple[Launch, "Signature"]] = BoundedCache(32768)
"""A transformer's eager step takes some 80 for each length of text, and each some 18 KB."""


class Op:
    """A function from tensors and hashable attributes to tensors."""

    spans_devices = False
    """Whether its result is on another device, so that no program can hold it."""
    is_elementwise = False
    """Whether each result depends only on the operands at its place, so that shapes can share plans."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._gradient: Callable[..., Any] | None = None
        self.differentiable = False

    def __repr__(self) -> str:
        return self.name

    def label(self, attrs: Attrs) -> str:
        """What errors and `explain()` call one use of the op."""
        return self.name

    def infer(self, specs: Sequence[Spec], attrs: Attrs, device: Device) -> Sequence[Spec]:
        """Checks the operands, and gives the results' shapes and dtypes."""
        builder = Builder(device)
        return [value.spec for value in self.lower(builder, [builder.input(spec) for spec in specs], attrs)]

    def lower(self, builder: Builder, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        """Adds the op's work to a program."""
        raise NotImplementedError

    def gradient(self, rule: F) -> F:
        """Sets the derivative: `rule(g, out, *inputs, **attrs)` gives each input's gradient, or None.

        It is written in ordinary ops. What is not asked for is never computed, and what it does not read is
        not saved.
        """
        self._gradient, self.differentiable = rule, True
        return rule

    def derive(
        self, cotangents: Cotangents, outputs: Sequence[Tensor], inputs: Sequence[Tensor], attrs: Attrs
    ) -> Cotangents:
        """The gradients of the inputs, given those of the outputs."""
        assert self._gradient
        return _listed(self._gradient(cotangents[0], outputs[0], *inputs, **attrs))

    def __call__(self, *tensors: Tensor, **attrs: Any) -> Tensor:
        return self.apply(tensors, attrs)[0]

    def apply(self, tensors: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        """Runs the op, and gives all its results."""
        tracer = modes.tracer
        signature = None
        if tracer is None:
            values, parts = [], [self, *attrs.items()]
            for tensor in tensors:  # before Python 3.12, each comprehension costs a call
                values.append(value := tensor._value)
                parts.append(value.spec)
            key = tuple(parts)
            launch, signature = _launches.get(key) or _launches.store(key, self._prepare(values, attrs))
            results = launch(values)
        else:
            tensors = [tracer.resolve(tensor) for tensor in tensors]
            values = [tensor._value for tensor in tensors]
            results = tracer.apply(self, values, attrs)
        outputs = [Tensor(results[0])] if len(results) == 1 else list(map(Tensor, results))
        if modes.detect_nan and tracer is None:
            aj.ops.anomalies.check(self, attrs, tensors, outputs)
        for tensor in tensors:
            if tensor._origin is not None:
                if modes.grad and self.differentiable:
                    signature = signature or self.signature([value.spec for value in values], attrs)
                    tape.record(signature, tensors, outputs)
                break
        return outputs

    def update(self, targets: Sequence[Tensor], *others: Tensor, **attrs: Any) -> list[Tensor]:
        """Runs the op on `targets + others`, assigns its first results to `targets` and gives the rest.

        The targets are overwritten where they are if nothing else can see their memory.
        """
        tensors = [*targets, *others]
        if self.can_overwrite(targets, others):
            return list(map(Tensor, self.overwrite(list(map(_value_of, tensors)), len(targets), attrs)))
        results = self.apply(tensors, attrs)
        for target, result in zip(targets, results):
            target._become(result)
        return results[len(targets) :]

    def can_overwrite(self, targets: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
        """Whether the op would run now, unrecorded, and nothing else can see the targets' memory."""
        if modes.tracer is not None or modes.detect_nan or not all(map(Tensor._owns_memory, targets)):
            return False
        tensors = {*targets, *others}
        if modes.grad and self.differentiable:
            for tensor in tensors:
                if tensor._origin is not None:
                    return False
        # A target that is also read as another operand, as in `x[::-1] = x`, sees its own memory.
        return len(tensors) == len(targets) + len({*others})

    def overwrite(self, values: Sequence[Value], count: int, attrs: Attrs) -> Sequence[Value]:
        """Writes the op's first `count` results over the first `values`, and gives the rest."""
        key = (self, count, *attrs.items(), *map(_spec_of, values))
        launch, _ = _launches.get(key) or _launches.store(key, self._prepare(values, attrs, count))
        return launch(values)

    def signature(self, specs: Sequence[Spec], attrs: Attrs) -> "Signature":
        """The op on operands of these shapes and dtypes. Raises if it cannot take them."""
        key = (self, *attrs.items(), *specs)
        if found := _signatures.get(key):
            return found
        with unwatched():
            return _signatures.store(key, Signature(self, specs, attrs))

    def _prepare(self, values: Sequence[Value], attrs: Attrs, updated: int = 0) -> tuple[Launch, "Signature"]:
        specs = [value.spec for value in values]
        signature = self.signature([spec.plain() for spec in specs], attrs)
        for spec in signature.outputs:
            spec.device.require(self.label(attrs), spec.dtype)
        return self.launcher(signature, specs, updated), signature

    def launcher(self, signature: "Signature", specs: Sequence[Spec], updated: int) -> Launch:
        """The op alone as a program, for operands laid out as `specs`."""
        if not signature.device.has_data:
            return lambda values: [Value(spec, Storage(None, 0)) for spec in signature.outputs[updated:]]
        inputs = [Value(spec, None) for spec in signature.inputs]
        outputs = [Value(spec, None) for spec in signature.outputs]
        graph = Graph(inputs, [Node(self, inputs, signature.attrs, outputs)], outputs)
        plan = partial(compile_graph, graph, specs, signature.device, range(updated), generic=True)
        if self.is_elementwise and len(outputs) == 1 and not updated:
            return launcher(elementwise_plan((self, *signature.attrs.items()), specs, outputs[0].spec, plan))
        return launcher(plan())


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


class Primitive(Op):
    """An op that the compiler lowers directly: `function(builder, *values, **attrs)` gives its value."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function.__name__.lstrip("_"))
        self.function = function

    def lower(self, builder: Builder, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        return _listed(self.function(builder, *values, **attrs))


class Composite(Op):
    """An op defined by smaller ones. A backend may claim it; eagerly, it is one fused program.

    Without a gradient rule it is differentiated through its definition. With one, any results past the
    first `results` are statistics saved for the rule, which gets all results as `out`. Where `results` is
    above 1, `g` is a list as well, with None for results that nothing used.
    """

    def __init__(self, definition: Callable[..., Any], results: int = 1) -> None:
        super().__init__(definition.__name__.lstrip("_"))
        self.definition = definition
        self.results = results
        self.differentiable = True

    def define(self, tensors: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        return _listed(self.definition(*tensors, **attrs))

    def infer(self, specs: Sequence[Spec], attrs: Attrs, device: Device) -> Sequence[Spec]:
        tracer = Tracer()
        with tracer.active():
            return [
                out._value.spec for out in self.define([Tensor(tracer.placeholder(s)) for s in specs], attrs)
            ]

    def lower(self, builder: Builder, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        specs = self.signature([value.spec.plain() for value in values], attrs).outputs
        claimed = builder.claim(self.name, values, specs, attrs)
        return claimed or [out._value for out in self.define([Tensor(value) for value in values], attrs)]

    def derive(
        self, cotangents: Cotangents, outputs: Sequence[Tensor], inputs: Sequence[Tensor], attrs: Attrs
    ) -> Cotangents:
        # The statistics get gradients only in higher derivatives, which the rule does not cover.
        if not self._gradient or any(g is not None for g in cotangents[self.results :]):
            return tape.pull_back(lambda *tensors: self.define(tensors, attrs), inputs, cotangents)
        g = cotangents[0] if self.results == 1 else cotangents[: self.results]
        return _listed(self._gradient(g, outputs if len(outputs) > 1 else outputs[0], *inputs, **attrs))


class Product(Composite):
    """A composite made of products. It carries `aj.allow_tf32` with it as the attribute `tf32`."""

    def apply(self, tensors: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        return super().apply(tensors, {"tf32": modes.tf32, **attrs})

    def define(self, tensors: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        rest = dict(attrs)
        with using(tf32=rest.pop("tf32", modes.tf32)):
            return super().define(tensors, rest)

    def derive(
        self, cotangents: Cotangents, outputs: Sequence[Tensor], inputs: Sequence[Tensor], attrs: Attrs
    ) -> Cotangents:
        rest = dict(attrs)
        with using(tf32=rest.pop("tf32")):
            return super().derive(cotangents, outputs, inputs, rest)


class Shortcut(Product):
    """Ops that eager code runs as one program, to save calls and passes. A trace sees each of them."""

    def apply(self, tensors: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        if modes.tracer is None:
            return Op.apply(self, tensors, {"tf32": modes.tf32, **attrs})
        return self.define(tensors, attrs)


def replay(graph: Graph, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Calls a graph's ops one by one."""
    return graph.evaluate(tensors, lambda node, inputs: node.op.apply(inputs, node.attrs))


class Pullback(NamedTuple):
    """The derivative of one signature, traced once, with only the gradients that are wanted."""

    graph: Graph
    fused: Composite
    """The whole graph as one op."""
    reads: tuple[int, ...]
    """The graph's inputs, as positions in `inputs + outputs + cotangents`."""
    gives: tuple[int, ...]
    """The inputs that the graph's outputs are the gradients of."""

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if modes.tracer is not None or not self.graph.nodes or self.graph.nodes[0].op.spans_devices:
            return replay(self.graph, tensors)
        return self.fused.apply(tensors, {})


class Signature:
    """An op with its attributes, checked against the shapes, dtypes and devices of its operands."""

    def __init__(self, op: Op, inputs: Sequence[Spec], attrs: Attrs) -> None:
        self.op, self.inputs, self.attrs = op, inputs, attrs
        self.device: Device = inputs[0].device if inputs else attrs["device"]
        if any(spec.device is not self.device for spec in inputs):
            raise mixed_devices(op.label(attrs), inputs)
        for name, value in attrs.items():
            if isinstance(value, Tensor):
                raise TypeError(f"{op.label(attrs)}: {name} must be a Python number, not a tensor")
        self.outputs = [spec.plain() for spec in op.infer(inputs, attrs, self.device)]
        for spec in self.outputs:
            if spec.size > 2**60:  # so that every position in bytes fits 64 bits
                raise ValueError(f"{op.label(attrs)}: {spec} would have more than 2**60 elements")
        self.floats = [i for i, spec in enumerate(self.outputs) if spec.dtype.is_float]
        """The outputs that can have gradients."""
        self._saves: dict[tuple[bool, ...], Sequence[int]] = {}
        self._pullbacks: dict[tuple[tuple[bool, ...], tuple[bool, ...]], Pullback] = {}

    def saves(self, wanted: tuple[bool, ...]) -> Sequence[int]:
        """What to keep for the gradients of the `wanted` inputs, by position in `inputs + outputs`."""
        if wanted not in self._saves:
            results = self.op.results if isinstance(self.op, Composite) else len(self.outputs)
            given = tuple(i < results and i in self.floats for i in range(len(self.outputs)))
            reads = self.pullback(wanted, given).reads if any(given) else ()
            # A gradient for any further result goes through the definition, which starts from the inputs.
            inputs = range(len(self.inputs) if results < len(self.outputs) else 0)
            self._saves[wanted] = sorted({*inputs, *(i for i in reads if i < len(wanted) + len(given))})
        return self._saves[wanted]

    def pullback(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Pullback:
        """The way from the cotangents of the `given` outputs to the gradients of the `wanted` inputs."""
        found = self._pullbacks.get((wanted, given))
        if found is None:
            with unwatched():
                found = self._pullbacks[wanted, given] = self._trace_pullback(wanted, given)
        return found

    def _trace_pullback(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Pullback:
        tracer = Tracer()
        inputs, outputs, cotangents = (
            [Tensor(tracer.placeholder(spec)) for spec in specs]
            for specs in (self.inputs, self.outputs, self.outputs)
        )
        with tracer.active():
            present = [g if is_given else None for g, is_given in zip(cotangents, given)]
            derived = self.op.derive(present, outputs, inputs, self.attrs)
        gradients = {i: g._value for i, g in enumerate(derived[: len(wanted)]) if wanted[i] and g is not None}
        graph = extract(tracer.nodes, list(gradients.values()))
        position = {tensor._value: i for i, tensor in enumerate(inputs + outputs + cotangents)}
        fused = Composite(lambda *tensors: replay(graph, tensors))
        fused.name = f"{self.op.label(self.attrs)}_backward"
        return Pullback(graph, fused, tuple(position[value] for value in graph.inputs), tuple(gradients))
