"""Running a compiled program on state that stays at fixed addresses.

A program is linked to the buffers of its parameters and other state, and updates them in place. Tensors
are values all the same: before a run, whoever else holds the old contents is moved to a copy.
Memory that is shared with another library is never a home: it is copied in for each run.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from adjoin.backend import Buffer, DType, Run
from adjoin.compiler.launch import Launch, allocating, link_plan
from adjoin.compiler.plan import Plan, compile_graph
from adjoin.core.device import Device
from adjoin.core.graph import Graph
from adjoin.core.memory import allocate, spares
from adjoin.core.modes import modes, untraced
from adjoin.core.tensor import Tensor
from adjoin.core.value import Spec, Storage, Value
from adjoin.ops.views import contiguous, duplicate
from adjoin.partial.linking import link


def copy_bytes(device: Device, target: Buffer, source: Buffer, size: int, dtype: DType) -> None:
    if size:
        _copier(device, size, dtype)([target, source])


@lru_cache(1024)
def _copier(device: Device, size: int, dtype: DType) -> Run:
    spec = Spec((size // dtype.itemsize,), dtype, device)
    target, source = Value(spec, None), Value(spec, None)
    plan = compile_graph(Graph([target, source], [], [source]), [spec, spec], device, [0], generic=True)
    return link(device, plan.program, {})


def laid_out(value: Value, spec: Spec) -> Value:
    """`value` with the dense layout of `spec`."""
    if value.spec is spec:
        return value
    with untraced():
        return contiguous(Tensor(value), strides=spec.strides)._value


def _unshared(value: Value) -> Value:
    """A result belongs to the caller, so it must not change when the outside owner of an input writes."""
    if not value.is_shared:
        return value
    with untraced():
        return duplicate(Tensor(value))._value


class Home:
    """A buffer that programs are linked to, and the storage that lives in it now."""

    def __init__(self, storage: Storage, tensor: Tensor) -> None:
        self.buffer, self.dtype = storage.buffer, tensor.dtype
        self.tenant = weakref.ref(tensor)
        """The tensor that it is for. Copies that share the storage for now need homes of their own."""
        self.occupant: Callable[[], Storage | None] = weakref.ref(storage)
        storage.home = self

    @staticmethod
    def of(tensor: Tensor, spec: Spec, taken: set["Home"]) -> "Home":
        """Where the tensor is now, if that can be a home that no other slot has taken. Else a new one."""
        storage: Storage = tensor._value.source
        tenant = storage.home and storage.home.tenant()
        is_taken = storage.shared or storage.home in taken or (tenant is not None and tenant is not tensor)
        if tensor._value.spec is not spec or storage.size != spec.nbytes or is_taken:
            storage = Storage(allocate(spec.device, spec.nbytes), spec.nbytes)
        home: Home = storage.home or Home(storage, tensor)
        taken.add(home)
        return home

    def vacate(self, device: Device) -> None:
        """Moves the storage that lives here, if one does, to a copy."""
        if occupant := self.occupant():
            elsewhere = allocate(device, occupant.size)
            copy_bytes(device, elsewhere, self.buffer, occupant.size, self.dtype)
            occupant.buffer, occupant.home, self.occupant = elsewhere, None, lambda: None

    def admit(self, tensor: Tensor, spec: Spec, written: bool) -> Value:
        """Makes `tensor` live here, and alone if it is about to be `written`. Gives its value here.

        One that shares its memory and is only read stays where it is, to go on seeing outside writes.
        """
        is_here = tensor._value.source.buffer is self.buffer and tensor._value.spec is spec
        if is_here and (not written or tensor._owns_memory()):
            return tensor._value
        self.vacate(spec.device)
        if not is_here:
            copy_bytes(
                spec.device, self.buffer, laid_out(tensor._value, spec).buffer, spec.nbytes, spec.dtype
            )
        value, self.tenant = self._occupy(spec), weakref.ref(tensor)
        if written or not tensor._value.is_shared:
            tensor._value = value
        return value

    def constant(self, tensor: Tensor) -> Value:
        """The value of a tenant that is never written, whose storage leaves when a view of it is lent."""
        if tensor._value.source.buffer is not self.buffer:
            tensor._value = self._occupy(tensor._value.spec)
        return tensor._value

    def _occupy(self, spec: Spec) -> Value:
        value = Value(spec, Storage(self.buffer, spec.nbytes, self))
        self.occupant = weakref.ref(value.source)
        return value


class SharedArena:
    """The scratch memory of one compiled function on one device. Its traces never run at the same time."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.size = 0
        self.buffer: Buffer = None
        self.users: weakref.WeakSet[Executable] = weakref.WeakSet()
        spares.add(self)

    def reserve(self, size: int) -> Buffer:
        buffer = self.buffer if size <= self.size else None
        if buffer is None:
            self.release()
            buffer = allocate(self.device, size)
            self.size, self.buffer = size, buffer
        return buffer

    def release(self) -> None:
        """Lets the memory go, once any run in progress has ended. Programs link again when next used."""
        self.size, self.buffer = 0, None
        for user in list(self.users):
            user.linked = None


class Input(NamedTuple):
    """An input of a program that is not fixed state: a tensor's number, and how the program wants it."""

    number: int
    spec: Spec


class Executable:
    """A graph compiled for one device. Its inputs are state and constants, with homes, then the moving."""

    def __init__(
        self,
        graph: Graph,
        state: Mapping[int, Tensor],
        written: int,
        constants: Sequence[Tensor],
        moving: Sequence[Input],
        arena: SharedArena,
    ) -> None:
        """The graph's first `written` outputs are the new values of the first tensors of `state`."""
        fixed = [*state.values(), *constants]
        specs = [_dense(tensor._value.spec) for tensor in fixed]
        self._moving = [Input(number, _dense(spec)) for number, spec in moving]
        all_specs = specs + [spec for _, spec in self._moving]
        self.plan: Plan = compile_graph(graph, all_specs, arena.device, range(written), generic=False)
        taken: set[Home] = set()
        self.homes = [Home.of(tensor, spec, taken) for tensor, spec in zip(fixed, specs)]
        self._slots = [(n, self.homes[i].buffer, specs[i], i < written) for i, n in enumerate(state)]
        self._constants = constants  # their homes hold them from the start, and nothing writes there
        self._views_inputs = self.plan.views_inputs
        device = arena.device
        shares_state = any(tensor is device.generator or tensor is device.fault for tensor in fixed)
        self._lock = device.lock if shares_state else None
        """Other threads write to the device's own tensors too."""
        self.arena = arena
        self.linked: tuple[Launch, dict[int, Buffer]] | None = None
        """The program, and the slots that it is tied to."""

    def link(self) -> tuple[Launch, dict[int, Buffer]]:
        plan, fixed = self.plan, {slot: home.buffer for slot, home in enumerate(self.homes)}
        for size in plan.fresh:  # results that cannot exist are refused before anything is compiled
            allocate(plan.device, size)
        if plan.arena:
            fixed[len(plan.program.sizes) - 1] = self.arena.reserve(plan.arena)
            self.arena.users.add(self)
        linked = self.linked = allocating(plan, link_plan(plan, fixed), plan.fresh, len(self.homes)), fixed
        return linked

    def run(self, tensors: Sequence[Tensor], locked: bool = False) -> Sequence[Value]:
        """The results for these tensors, by number."""
        if self._lock and not locked:
            with self._lock:
                return self.run(tensors, True)
        launch, fixed = self.linked or self.link()
        if profile := modes.profile:
            run = partial(profile.run, self.plan.device, self.plan.program, fixed)
            launch = allocating(self.plan, run, self.plan.fresh, len(self.homes))
        admitted, references = None, sys.getrefcount
        for number, buffer, spec, written in self._slots:  # the test of `Home.admit`, without its calls
            # No variable may hold the value: Python versions differ in whether passing one adds a reference.
            tensor = tensors[number]
            is_away = tensor._value.source.buffer is not buffer or tensor._value.spec is not spec
            if is_away or (written and references(tensor._value) + references(tensor._value.source) != 4):
                admitted = self._admit(tensors)
                break
        moving = []
        for number, spec in self._moving:
            value = tensors[number]._value
            moving.append(value if value.spec is spec else _brought(value, spec))
        if not self._views_inputs:
            return launch(moving)
        state = admitted or [tensors[number]._value for number, *_ in self._slots]
        constants = map(Home.constant, self.homes[len(state) :], self._constants)
        return list(map(_unshared, launch([*state, *constants, *moving])))

    def _admit(self, tensors: Sequence[Tensor]) -> list[Value]:
        slots = zip(self.homes, self._slots)
        return [home.admit(tensors[number], spec, written) for home, (number, _, spec, written) in slots]


def _dense(spec: Spec) -> Spec:
    return spec if spec.dense else spec.plain()


def _brought(value: Value, spec: Spec) -> Value:
    """`value` on the device of `spec`, and with its layout."""
    if value.spec.device is not spec.device:
        with untraced():
            value = Tensor(value).to(spec.device)._value
    return laid_out(value, spec)
