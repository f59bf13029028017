"""One trace of a function: its program, and how to redo all that the call did around it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from adjoin.core import nest, tape
from adjoin.core.device import Device
from adjoin.core.graph import Graph, TraceError, extract
from adjoin.core.interrupts import uninterrupted
from adjoin.core.outside import StateTracer
from adjoin.core.tensor import LEAF, Tensor
from adjoin.core.value import Value
from adjoin.jit.assembly import Assembly, Part, Step
from adjoin.jit.backward import Backward, CompiledEntry
from adjoin.jit.guard import Guard
from adjoin.jit.marks import Marks
from adjoin.jit.places import MISSING, Elements
from adjoin.jit.snapshot import Snapshot, tensors_in
from adjoin.jit.state import Executable, Input, SharedArena
from adjoin.jit.tokens import content, is_plain, outline, tensor_token
from adjoin.jit.watch import Watch
from adjoin.ops.assignment import refuse_misdirected_write
from adjoin.ops.host import transfer

_EMPTY = ()
"""There is only one, so it may be an argument and yet have come from elsewhere."""


def _outside(place: tuple[dict[int, Any], int], _: list[Any]) -> Any:
    return place[0][place[1]]


def _argument(number: int, given: list[Any]) -> Any:
    return given[0][number]


def _copied(original: tuple[Any, dict[int, Any], dict[int, int]], given: list[Any]) -> Any:
    value, shared, numbers = original
    return copy.deepcopy(value, shared | {key: given[0][number] for key, number in numbers.items()})


class _Write(NamedTuple):
    """An entry of an outside container that each call sets."""

    place: int
    key: Any
    value: Part


class Trace:
    """Tensors go by number: the arguments', the snapshot's, those found elsewhere, then those of a run."""

    def __init__(
        self,
        name: str,
        tracer: StateTracer,
        watch: Watch,
        arguments: Sequence[Tensor],
        copies: Sequence[Any],
        result: Any,
        arena_of: Callable[[Device], SharedArena],
    ) -> None:
        """`copies` are the parts of the arguments that are no tensors, as the traced call got them."""
        self.reason = ""
        self._copies = {id(part): (i, part) for i, part in enumerate(copies) if nest.container(part)}
        self._given_back: set[int] = set()
        """The ids of what the call returns or stores that is, or holds, a container among its arguments."""
        self.has_run = False
        self.snapshot = watch.before()
        self.data_changes: dict[str, tuple[object, object] | None] = dict.fromkeys(watch.changed_data())
        """The paths of Python data that the call changed: from what to what, if a replay can do the same."""
        self._objects: dict[int, Any] = {}
        """The outside objects that the call returns or stores, by their numbers in the snapshot."""
        assembly = Assembly()
        writes, replaced, escaped = self._find_writes(watch, assembly)
        for cache in watch.snapshot.caches:
            if made := list(filter(tracer.owns, tensors_in(cache.added()))):
                self.data_changes[cache.path] = None
                escaped += made
        reached = {*arguments, *self.snapshot.tensors}
        self.sets_up = any(not tracer.owns(tensor) and tensor not in reached for tensor in assembly.tensors)
        """Whether it stores tensors made beside the trace, as an optimizer does after its model has moved.

        A replay would put those back, with the values that they have had since.
        """
        self.repeatable = None not in self.data_changes.values() and not self.sets_up
        returned, tensors = assembly.add(result, self._rebuild_result), assembly.tensors
        self._copies = {}  # they hold this call's tensors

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
        self._has_effects = bool(written or assigned or writes)
        outputs = self._made + [tracer.resolve(tensor) for tensor in assigned]
        numbers = known | {tensor: len(found) + len(self.hidden) + i for i, tensor in enumerate(self._made)}
        self._steps, self._result = assembly.steps(numbers), assembly.position(returned, numbers)
        self._first_steps = assembly.first_steps(numbers, self._given_back) if self._given_back else []
        self.writes = [(place, key, assembly.position(value, numbers)) for place, key, value in writes]
        self._marks = Marks(self._made if self.repeatable else [], numbers) or None
        self._first_writes = [(known[t], op) for t, op in tracer.first_writes.items() if t in known]

        self._find_origins(name, tracer, outputs, known)
        values = [tracer.resolve(tensor)._value for tensor in written] + [tensor._value for tensor in outputs]
        graph = extract(tracer.nodes, values + (self.backward.saved if self.backward else []))
        comes_and_goes = {t for t in arguments if not t._is_state and t not in self.guard.numbers} | set(
            replaced
        )
        self._compile(tracer, graph, written, comes_and_goes, known, arena_of)

    def _find_writes(
        self, watch: Watch, assembly: Assembly
    ) -> tuple[list[_Write], list[Tensor], list[Tensor]]:
        """What each call writes, the tensors that this replaces, and those left in other places."""
        numbers = {key: i for i, key in enumerate(self.snapshot.places)}
        keys = {place: key for key, place in watch.snapshot.places.items()}
        writes, replaced, escaped = [], [], []
        for place, values in watch.changes():
            resized = isinstance(place, Elements) and len(place.container) != len(place.before)
            for key, value in values.items():
                fresh: list[Any] = []
                is_key_plain = is_plain(key) or key in place.before
                outline(nest.flatten(value, self._refer)[0], fresh)
                if resized or not is_key_plain or any(item is not MISSING for item in fresh):
                    self.data_changes[place.path if resized or not is_key_plain else place.path_to(key)] = (
                        None
                    )
                    escaped += tensors_in([key, value])
                    continue
                if key not in place.before:
                    self.data_changes.setdefault(place.path, (len(place.before), len(place.read())))
                elif (was := content(place.before[key])) != (now := content(value)):
                    self.data_changes[place.path_to(key)] = was, now
                writes.append(_Write(numbers[keys[place]], key, assembly.add(value, self._refer)))
                replaced += nest.flatten(place.before.get(key, MISSING))[1]
        return writes, replaced, escaped

    def _refer(self, value: Any) -> nest.Branch | None:
        """For an object from outside, what gives that object again, or the one that has taken its place."""
        if isinstance(value, Enum):
            return nest.Branch(_outside, ({0: value}, 0), ())
        if id(value) in self._copies and value is not _EMPTY:
            self._given_back.add(id(value))
            return nest.Branch(_argument, self._copies[id(value)][0], ())
        if id(value) in self.snapshot.seen and not isinstance(value, tuple):
            number = self.snapshot.seen[id(value)][0]
            self._objects[number] = value
            return nest.Branch(_outside, (self._objects, number), ())
        return None

    def _rebuild_result(self, value: Any) -> nest.Branch | None:
        """Each call's result has its own copies of the objects that the call made."""
        if (outside := self._refer(value)) or is_plain(value) or nest.container(value):
            return outside
        if isinstance(value, Iterator):
            raise TraceError("a compiled function cannot return an iterator or a generator; return a list")
        if tensors_in([value]):
            raise TraceError(
                f"a compiled function cannot return tensors inside a {type(value).__name__}; "
                "return them in tuples, lists, dicts or dataclasses"
            )
        shared = {key: item for key, (_, item) in self.snapshot.seen.items()}
        try:
            original = copy.deepcopy(value, met := dict(shared))
            if held := {key: entry for key, entry in self._copies.items() if key in met}:
                original = copy.deepcopy(value, shared | {key: part for key, (_, part) in held.items()})
                self._given_back.add(id(value))
        except TypeError as error:
            raise TraceError(f"a compiled function cannot return what it cannot copy: {error}") from None
        return nest.Branch(_copied, (original, shared, {key: i for key, (i, _) in held.items()}), ())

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
        self._only_makes_values = not self.assigned and all(origin is None for origin in self.origins)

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
            node.outputs[0]: Input(known[sources[node.inputs[0]]], node.outputs[0].spec) for node in moves
        }
        state = {tracer.outside[tensor].initial: tensor for tensor in written}
        for value in graph.inputs:
            if value in sources and value not in state:
                if sources[value] in comes_and_goes:
                    moving[value] = Input(known[sources[value]], sources[value]._value.spec)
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
        self.executable = None
        if devices:
            self.executable = Executable(
                Graph(inputs, graph.nodes, graph.outputs),
                {known[tensor]: tensor for tensor in state.values()},
                len(written),
                list(constants.values()),
                list(moving.values()),
                arena_of(devices.pop()),
            )
            self.executable.link()

    @uninterrupted
    def start(
        self, roots: Mapping[str, Any], arguments: Sequence[Tensor], given: Sequence[Any], result: Any
    ) -> Any:
        """The first run, which gives the tensors of the traced call their data. Gives the call's result."""
        tensors = [*arguments, *self.guard.tensors]
        self._hand_out(self.executable.run(tensors) if self.executable else (), tensors, self._made)
        steps, self._first_steps, self._made, self.has_run = self._first_steps, [], [], True
        if self.repeatable and self.writes:
            self._find_substitutions(roots, tensors)
        return self._assemble(steps, tensors, given) if steps else result

    def _find_substitutions(self, roots: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
        # If the writes lead to a like state (`self.h = h`), each replay can bring the guard up to date.
        after = Snapshot(roots, self.snapshot.reach)
        is_settled = after.containers() == self.snapshot.containers() and all(
            after.seen.get(id(item), [None])[0] == number for number, item in self._objects.items()
        )
        if is_settled and not self.snapshot.difference(after):
            numbers = {tensor: i for i, tensor in enumerate(tensors)}
            moved = [i for i, tensor in enumerate(after.tensors) if tensor is not self.guard.tensors[i]]
            self._substitutions = [(i, numbers[after.tensors[i]]) for i in moved]

    def surely_holds(self, roots: Sequence[Any], arguments: Sequence[Tensor]) -> bool:
        """The quick test: nothing that the code can reach has been replaced."""
        if self.snapshot.caches and self._cleared_cache():
            return False
        return self.guard.holds(roots) and self.guard.aliases(arguments) == self.aliases

    def _cleared_cache(self) -> str | None:
        return next((cache.path for cache in self.snapshot.caches if not cache.is_intact()), None)

    def difference(self, snapshot: Snapshot, roots: Sequence[Any], arguments: Sequence[Tensor]) -> str | None:
        """The thorough test: what has changed, or None if the trace holds for a new `snapshot`."""
        if path := self.snapshot.difference(snapshot) or self._cleared_cache():
            return path
        if list(map(tensor_token, self.hidden)) != self.hidden_tokens:
            return "a tensor inside a library's object"
        self.guard = Guard(snapshot, roots, self.hidden)
        self._objects.update(entry for entry in snapshot.seen.values() if entry[0] in self._objects)
        return None if self.guard.aliases(arguments) == self.aliases else "which tensors are the same object"

    def _hand_out(
        self, values: Sequence[Value], tensors: list[Tensor], made: Sequence[Tensor] | None = None
    ) -> None:
        """Gives a run's `values` to tensors, with their history. The new ones, or `made`, join `tensors`."""
        count = len(self.origins)
        entry = None
        if self.backward:
            entry = CompiledEntry(self.backward, [tensors[i] for i in self.gradient_leaves], values[count:])
        new = list(map(Tensor, values[: count - len(self.assigned)])) if made is None else made
        outputs = [*new, *[tensors[i] for i in self.assigned]] if self.assigned else new
        for tensor, value, origin in zip(outputs, values, self.origins):
            if type(origin) is str:
                origin = tape.dead_end(origin)
            tensor._value, tensor._origin = value, (entry, origin) if type(origin) is int else origin
        tensors += new

    def _check_writes(self, tensors: Sequence[Tensor]) -> None:
        """A tensor that is written may be a view now, though it was none in the traced call."""
        for number, op in self._first_writes:
            refuse_misdirected_write(tensors[number], op)
            tensors[number]._base = None

    def replay(self, arguments: Sequence[Tensor], given: Sequence[Any]) -> Any:
        """Does what the traced call did, and gives its result. `given` are the arguments' other parts."""
        return _replay_whole(self, arguments, given) if self._has_effects else self._replay(arguments, given)

    def _replay(self, arguments: Sequence[Tensor], given: Sequence[Any]) -> Any:
        objects: list[Any] = [*arguments, *self.guard.tensors]
        if self._first_writes:
            self._check_writes(objects)
        values = self.executable.run(objects) if self.executable else ()
        if self._only_makes_values:
            for value in values:
                objects.append(Tensor(value))
        else:
            self._hand_out(values, objects)
        if self._marks is not None:
            self._marks.apply(objects)
        return (
            self._assemble(self._steps, objects, given)
            if self._steps or self.writes
            else objects[self._result]
        )

    def _assemble(self, steps: Sequence[Step], objects: list[Any], given: Sequence[Any]) -> Any:
        """Builds, around a run's tensors, what the call stores and returns."""
        guard = self.guard
        objects.append(given)
        for join, extra, parts in steps:
            objects.append(join(extra, list(map(objects.__getitem__, parts))))
        for number, key, position in self.writes:
            place = guard.places[number]
            place.write(key, objects[position])
            if self._substitutions is not None:
                guard.expect(place, key, objects[position])
        for old, new in self._substitutions or ():
            guard.substitute(old, objects[new])
        return objects[self._result]


_replay_whole = uninterrupted(Trace._replay)
