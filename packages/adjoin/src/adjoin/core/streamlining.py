"""Eager calls that skip the Python of a public function, when no gradient is recorded.

Checking arguments and calling two or three ops takes several times as long as small tensors' arithmetic. So
the function is traced once for each form of its arguments, and from then on is one program. That also drops
the work that only a backward pass would need.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from adjoin.compiler.launch import Launch, launcher
from adjoin.compiler.plan import compile_graph
from adjoin.core import nest
from adjoin.core.caches import BoundedCache
from adjoin.core.device import Device
from adjoin.core.dtypes import DType, number_key
from adjoin.core.graph import Graph, extract
from adjoin.core.modes import modes, using
from adjoin.core.numbers import is_passing
from adjoin.core.outside import StateTracer
from adjoin.core.tensor import Tensor
from adjoin.core.value import Value

P = ParamSpec("P")
R = TypeVar("R")

KEYS: set[type] = {int, str, type(None), DType, Device}
"""The types of argument that are their own keys, since equal ones mean the same."""
_INTEGERS = {int}


class _Program(NamedTuple):
    launch: Launch | None
    """None if the function has to run each time."""
    state: Sequence[Tensor] = ()
    """The device's own tensors that it updates: the generator, or the record of a bad index."""
    views: Sequence[tuple[int, int]] = ()
    """Each result that is a view, with the argument that it is one of."""
    structure: nest.Structure = None


_programs: BoundedCache[_Program] = BoundedCache(8192)
_variants: BoundedCache[int] = BoundedCache(8192)
"""How many programs a function has got for like tensors, and so for other numbers."""


def streamlined(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that depends on nothing but its arguments, the modes and its device's state."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None or modes.detect_nan:
            return function(*args, **kwargs)
        tensors, values = [], []
        form: list[Any] = [function, modes.autocast, modes.tf32, len(args), *kwargs]
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(arg)) in KEYS:
                form.append(arg)
            elif isinstance(arg, Tensor) and (arg._origin is None or not modes.grad):
                tensors.append(arg)
                values.append(value := arg._value)
                form.append(value.spec)
            elif kind is float or kind is bool:
                form.append((kind, number_key(arg)))
            elif (kind is tuple or kind is list) and _INTEGERS.issuperset(map(type, arg)):
                form.append(tuple(arg))
            else:
                return function(*args, **kwargs)
        key = tuple(form)
        launch, state, views, structure = _programs.get(key) or _find(key, values, function, args, kwargs)
        results = launch and (_updating(state, launch, values) if state else launch(values))
        if not results:
            return function(*args, **kwargs)
        made = [Tensor(results[0])] if structure is None else list(map(Tensor, results))
        for result, source in views:
            made[result]._mark_view_of(tensors[source])
        return made[0] if structure is None else nest.unflatten(structure, made)

    return call


def _updating(state: Sequence[Tensor], launch: Launch, values: list[Value]) -> Sequence[Value] | None:
    """The results, unless someone else holds the state, so that it cannot be overwritten."""
    with values[0].spec.device.lock:
        for tensor in state:
            if not tensor._owns_memory():
                return None
            values.append(tensor._value)
        return launch(values)


def _find(key: Hashable, values: Sequence[Value], function: Callable[..., Any], *call: Any) -> _Program:
    kin = function, *[value.spec for value in values]
    if is_passing(key, count := _variants.get(kin, 0)):
        return _Program(None)
    _variants.store(kin, count + 1)
    return _programs.store(key, _prepare(function, *call))


def _prepare(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> _Program:
    structure, given = nest.flatten((args, kwargs))
    tracer = StateTracer()
    stand_ins = [Tensor(tracer.placeholder(tensor._value.spec)) for tensor in given]
    inputs = [tensor._value for tensor in stand_ins]
    args, kwargs = nest.unflatten(structure, stand_ins)
    try:
        with using(tracer=tracer, grad=False):
            structure, results = nest.flatten(function(*args, **kwargs))
    except Exception:  # it reads data, or else the plain call raises the same
        return _Program(None)

    inputs += [initial for _, initial in tracer.outside.values()]
    outputs = [proxy._value for proxy, _ in tracer.outside.values()] + [tensor._value for tensor in results]
    nodes = extract(tracer.nodes, outputs).nodes
    specs = [tensor._value.spec for tensor in (*given, *tracer.outside)]
    every = [*specs, *(value.spec for node in nodes for value in node.outputs)]
    if not given or tracer.constants or not (device := specs[0].device).has_data:
        return _Program(None)
    if any(spec.device is not device or spec.dtype not in device.backend.dtypes for spec in every):
        return _Program(None)

    plan = compile_graph(Graph(inputs, nodes, outputs), specs, device, range(len(given), len(specs)), True)
    numbers: dict[Tensor | None, int] = {tensor: i for i, tensor in enumerate(stand_ins)}
    views = {i: numbers[base] for i, t in enumerate(results) if t._base and (base := t._base()) in numbers}
    # Whether `copy` may return the same memory depends on who else has it, which no trace shows.
    if any(result.slot < plan.inputs and i not in views for i, result in enumerate(plan.results)):
        return _Program(None)
    return _Program(launcher(plan), list(tracer.outside), list(views.items()), structure)
