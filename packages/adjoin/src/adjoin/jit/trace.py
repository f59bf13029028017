"""One trace of a function: its program, and how to redo all that the call did around it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from adjoin.core import nest, tape
from adjoin.core.device import Device
from adjoin.core.graph import Graph, TraceError, extract
from adjoin.core.modes import untraced
from adjoin.core.tensor import LEAF, Tensor
from adjoin.core.value import Value
from adjoin.jit.code import Reach
from adjoin.jit.guard import Guard
from adjoin.jit.places import MISSING, Elements
from adjoin.jit.snapshot import Snapshot, is_plain, plain_token, tensor_token
from adjoin.jit.state import Executable, SharedArena
from adjoin.jit.tracer import Backward, CompiledEntry, StateTracer
from adjoin.jit.watch import Watch
from adjoin.ops.host import transfer


def outline(structure: nest.Structure, objects: list[Any]) -> object:
    """A key for a nest's structure. Values that are not plain data are appended to `objects`."""
    if isinstance(structure, nest.Branch):
        return structure.join, structure.extra, *[outline(child, objects) for child in structure.children]
    if structure is None or is_plain(structure.value):
        return structure and plain_token(structure.value)
    objects.append(structure.value)
    return type(structure.value)


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Every tensor that `values` hold, in objects of any kind."""
    reach = Reach()
    reach.all_attributes = True
    return Snapshot({str(i): value for i, value in enumerate(values)}, reach).tensors


class _Write(NamedTuple):
    """An entry of an outside container that each call sets."""

    place: int
    key: Any
    structure: nest.Structure


class _Input(NamedTuple):
    """An input of the program that is not fixed state."""

    tensor: int
    device: Device | None = None
    """Where to move it first."""


class Trace:
    """Tensors go by number: the arguments', the snapshot's, those found elsewhere, then those of a run."""

    def __init__(
        self,
        name: str,
        tracer: StateTracer,
        watch: Watch,
        arguments: Sequence[Tensor],
        result: Any,
        arena_of: Callable[[Device], SharedArena],
    ) -> None:
        self.reason = ""
        self.snapshot = watch.before()
        self.data_changes = watch.changed_data()
        """The paths of Python data that the call changed."""
        self.repeatable = not self.data_changes
        effects, replaced, escaped = self._find_writes(tracer, watch)
        self.structure, tensors = nest.flatten(result)
        tensors += effects
        self._refuse_hidden_tensors(tracer, result)

        found = [*arguments, *self.snapshot.tensors]
        known = {tensor: i for i, tensor in reversed(list(enumerate(found)))}
        touched = [*tracer.outside, *(tensor for tensor in tensors if not tracer.owns(tensor))]
        self.hidden = list(dict.fromkeys(tensor for tensor in touched if tensor not in known))
        self.hidden_tokens = list(map(tensor_token, self.hidden))
        known.update((tensor, len(found) + i) for i, tensor in enumerate(self.hidden))
        self.guard = Guard(self.snapshot, list(watch.roots.values()), self.hidden)
        self.aliases = self.guard.aliases(arguments)
        self._substitutions: list[tuple[int, int]] | None = None

        written, assigned = [], []
        for tensor, (proxy, initial) in tracer.outside.items():
            if proxy._origin is not (None if tensor._origin is None else tensor):
                assigned.append(tensor)
            elif proxy._value is not initial:
                written.append(tensor)
        self._made = list(dict.fromkeys(tensor for tensor in tensors + escaped if tracer.owns(tensor)))
        """The tensors that the traced call made and gave away. The first run fills them in."""
        self.assigned = [known[tensor] for tensor in assigned]
        outputs = self._made + [tracer.resolve(tensor) for tensor in assigned]
        numbers = known | {tensor: len(found) + len(self.hidden) + i for i, tensor in enumerate(self._made)}
        self.leaves = [numbers[tensor] for tensor in tensors]

        self._find_origins(name, tracer, outputs, known)
        values = [tracer.resolve(tensor)._value for tensor in written] + [tensor._value for tensor in outputs]
        graph = extract(tracer.nodes, values + (self.backward.saved if self.backward else []))
        comes_and_goes = {t for t in arguments if not t._is_state and t not in self.guard.numbers} | set(
            replaced
        )
        self._compile(tracer, graph, written, comes_and_goes, known, arena_of)

    def _find_writes(self, tracer: StateTracer, watch: Watch) -> tuple[list[Tensor], ...]:
        """The tensors that each call writes, those that they replace, and those left in other places."""
        numbers = {key: i for i, key in enumerate(self.snapshot.places)}
        keys = {place: key for key, place in watch.snapshot.places.items()}
        self.writes: list[_Write] = []
        effects, replaced, escaped = [], [], []
        for place, values in watch.changes():
            resized = isinstance(place, Elements) and len(place.container) != len(place.before)
            for key, value in values.items():
                objects: list[Any] = []
                new, old = nest.flatten(value), nest.flatten(place.before.get(key, MISSING))
                is_new_data = outline(new[0], objects) != outline(old[0], [])
                is_key_plain = is_plain(key) or key in place.before
                if resized or not is_key_plain or any(item is not MISSING for item in objects):
                    self.repeatable = False
                    self.data_changes.append(
                        place.path if resized or not is_key_plain else place.path_to(key)
                    )
                    escaped += _tensors_in([key, value])
                    continue
                if is_new_data:
                    self.data_changes.append(place.path_to(key) if key in place.before else place.path)
                self.writes.append(_Write(numbers[keys[place]], key, new[0]))
                effects += new[1]
                replaced += old[1]
        return effects, replaced, escaped

    def _refuse_hidden_tensors(self, tracer: StateTracer, result: Any) -> None:
        objects: list[Any] = []
        outline(nest.flatten(result)[0], objects)
        for item in objects:
            if id(item) not in self.snapshot.seen and any(map(tracer.owns, _tensors_in([item]))):
                raise TraceError(
                    f"a compiled function cannot return tensors inside a {type(item).__name__}; "
                    "return them in tuples, lists, dicts or dataclasses"
                )

    def _find_origins(
        self, name: str, tracer: StateTracer, outputs: Sequence[Tensor], known: Mapping[Tensor, int]
    ) -> None:
        """For each output: None, `LEAF`, why no gradient can pass, or its number in the backward pass."""
        self.origins: list[Any] = []
        live: list[Tensor] = []
        for tensor in outputs:
            origin = tensor._origin
            if isinstance(origin, Tensor) and origin._origin is None:  # the trace set its requires_grad
                origin = LEAF
            elif origin is not None and origin is not LEAF:
                origin = next((entry.failure for entry in tape.history([origin]) if entry.failure), len(live))
                live += [] if isinstance(origin, str) else [tensor]
            self.origins.append(origin)
        self.backward = Backward(tracer, live, name) if live else None
        self.gradient_leaves = [known[leaf] for leaf in self.backward.leaves] if self.backward else []

    def _compile(
        self,
        tracer: StateTracer,
        graph: Graph,
        written: Sequence[Tensor],
        comes_and_goes: set[Tensor],
        known: Mapping[Tensor, int],
        arena_of: Callable[[Device], SharedArena],
    ) -> None:
        sources = {initial: tensor for tensor, (_, initial) in tracer.outside.items()}
        # Inputs that the function moves to another device are moved just before the program runs.
        moves = [node for node in graph.nodes if node.op is transfer and node.inputs[0] in sources]
        if moves:
            hoisted = set(map(id, moves))
            graph = extract([node for node in graph.nodes if id(node) not in hoisted], graph.outputs)
        moving = {
            node.outputs[0]: _Input(known[sources[node.inputs[0]]], node.attrs["device"]) for node in moves
        }
        state = {tracer.outside[tensor].initial: tensor for tensor in written}
        for value in graph.inputs:
            if value in sources and value not in state:
                if sources[value] in comes_and_goes:
                    moving[value] = _Input(known[sources[value]])
                else:
                    state[value] = sources[value]
        constants = {
            value: Tensor(tracer.constants[value]) for value in graph.inputs if value in tracer.constants
        }
        inputs = [*state, *constants, *moving]
        devices = {
            value.spec.device for value in (*inputs, *(v for node in graph.nodes for v in node.outputs))
        }
        if len(devices) > 1:
            raise TraceError(
                f"a compiled function runs on one device, but this one uses {sorted(map(str, devices))}; "
                "compile the part on each device separately"
            )
        self.state = [known[tensor] for tensor in state.values()]
        self.constants = list(constants.values())
        self.moving = list(moving.values())
        self.executable = None
        if devices:
            specs = [sources[value]._value.spec if value in sources else value.spec for value in moving]
            self.executable = Executable(
                Graph(inputs, graph.nodes, graph.outputs),
                [*state.values(), *self.constants],
                len(written),
                specs,
                arena_of(devices.pop()),
            )
            self.executable.link()

    def start(self, roots: Mapping[str, Any], arguments: Sequence[Tensor]) -> None:
        """The first run, which gives the tensors of the traced call their data."""
        tensors = self._run(arguments, self._made)
        self._made = []
        if not (self.repeatable and self.writes):
            return
        # If the writes lead to a like state (`self.h = h`), each replay can bring the guard up to date.
        after = Snapshot(roots, self.snapshot.reach)
        if not self.snapshot.difference(after) and list(after.places) == list(self.snapshot.places):
            numbers = {tensor: i for i, tensor in enumerate(tensors)}
            moved = [i for i, tensor in enumerate(after.tensors) if tensor is not self.guard.tensors[i]]
            self._substitutions = [(i, numbers[after.tensors[i]]) for i in moved]

    def surely_holds(self, roots: Sequence[Any], arguments: Sequence[Tensor]) -> bool:
        """The quick test: nothing that the code can reach has been replaced."""
        return self.guard.holds(roots) and self.guard.aliases(arguments) == self.aliases

    def difference(self, roots: Mapping[str, Any], arguments: Sequence[Tensor]) -> str | None:
        """The thorough test: what has changed, or None if the trace holds for the data as it is now."""
        snapshot = Snapshot(roots, self.snapshot.reach)
        if path := self.snapshot.difference(snapshot):
            return path
        if list(map(tensor_token, self.hidden)) != self.hidden_tokens:
            return "a tensor inside a library's object"
        self.guard = Guard(snapshot, list(roots.values()), self.hidden)
        return None if self.guard.aliases(arguments) == self.aliases else "which tensors are the same object"

    def _run(self, arguments: Sequence[Tensor], made: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Runs the program. Gives all tensors by number; the new ones are `made`, if that is given."""
        tensors = [*arguments, *self.guard.tensors]
        values: list[Value] = []
        if self.executable:
            moving = [
                _moved(tensors[i], device) if device else tensors[i]._value for i, device in self.moving
            ]
            values = self.executable([tensors[i] for i in self.state] + self.constants, moving)
        count = len(self.origins)
        entry = None
        if self.backward:
            entry = CompiledEntry(self.backward, [tensors[i] for i in self.gradient_leaves], values[count:])
        new = [Tensor(value) for value in values[: count - len(self.assigned)]] if made is None else made
        for tensor, value, origin in zip([*new, *[tensors[i] for i in self.assigned]], values, self.origins):
            if type(origin) is str:
                origin = tape.dead_end(origin)
            tensor._value, tensor._origin = value, (entry, origin) if type(origin) is int else origin
        tensors += new
        return tensors

    def replay(self, arguments: Sequence[Tensor]) -> Any:
        """Does what the traced call did, and gives its result."""
        tensors, guard = self._run(arguments), self.guard
        leaves = iter([tensors[i] for i in self.leaves])
        result = nest.unflatten(self.structure, leaves)
        for number, key, structure in self.writes:
            place, value = guard.places[number], nest.unflatten(structure, leaves)
            place.write(key, value)
            if self._substitutions is not None:
                guard.expect(place, key, value)
        for old, new in self._substitutions or ():
            guard.substitute(old, tensors[new])
        return result


def _moved(tensor: Tensor, device: Device) -> Value:
    with untraced():
        return tensor.to(device)._value
