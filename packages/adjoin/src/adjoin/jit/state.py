"""Running a compiled program on state that stays at fixed addresses.

A program is linked to the buffers of its parameters and other state, and updates them in place. Tensors
are values all the same: before a run, whoever else holds the old contents is moved to a copy.
Memory that is shared with another library is never a home: it is copied in for each run.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from adjoin.backend import Buffer, DType, Run
from adjoin.compiler.plan import Plan, compile_graph, run_with_new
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
        value = Value(spec, Storage(self.buffer, spec.nbytes, self))
        self.occupant, self.tenant = weakref.ref(value.source), weakref.ref(tensor)
        if written or not tensor._value.is_shared:
            tensor._value = value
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


class Executable:
    """A graph compiled for one device. Its inputs are state with homes, then inputs that move."""

    def __init__(
        self, graph: Graph, state: Sequence[Tensor], written: int, moving: Sequence[Spec], arena: SharedArena
    ) -> None:
        """The graph's first `written` outputs are the new values of the first tensors of `state`."""
        specs = [spec if spec.dense else spec.plain() for spec in (*[t._value.spec for t in state], *moving)]
        self.moving_specs = specs[len(state) :]
        self.plan: Plan = compile_graph(graph, specs, arena.device, range(written), generic=False)
        taken: set[Home] = set()
        self.homes = [Home.of(tensor, spec, taken) for tensor, spec in zip(state, specs)]
        self._slots = [(home.buffer, specs[i], i < written) for i, home in enumerate(self.homes)]
        self.views_inputs = any(result.slot < self.plan.inputs for result in self.plan.results)
        self.arena = arena
        self.linked: tuple[Run, dict[int, Buffer]] | None = None
        """The program, and the slots that it is tied to."""

    def link(self) -> tuple[Run, dict[int, Buffer]]:
        program, fixed = self.plan.program, {slot: home.buffer for slot, home in enumerate(self.homes)}
        for size in self.plan.fresh:  # results that cannot exist are refused before anything is compiled
            allocate(self.plan.device, size)
        if self.plan.arena:
            fixed[len(program.sizes) - 1] = self.arena.reserve(self.plan.arena)
            self.arena.users.add(self)
        run = link(self.plan.device, program, fixed) if program.steps else lambda _: None
        linked = self.linked = run, fixed
        return linked

    def _at_home(self, state: Sequence[Tensor]) -> bool:
        """Whether `Home.admit` has nothing to do: its test, in one loop."""
        references = sys.getrefcount
        for tensor, (buffer, spec, written) in zip(state, self._slots):
            if tensor._value.source.buffer is not buffer or tensor._value.spec is not spec:
                return False
            if written and references(tensor._value) + references(tensor._value.source) != 4:
                return False
        return True

    def __call__(self, state: Sequence[Tensor], moving: Sequence[Value]) -> list[Value]:
        run, fixed = self.linked or self.link()
        if profile := modes.profile:
            run = partial(profile.run, self.plan.device, self.plan.program, fixed)
        admitted = None
        if not self._at_home(state):
            slots = zip(self.homes, state, self._slots)
            admitted = [home.admit(tensor, spec, written) for home, tensor, (_, spec, written) in slots]
        moving = list(map(laid_out, moving, self.moving_specs))
        new = run_with_new(run, self.plan.device, moving, self.plan.fresh)
        if not self.views_inputs:
            return self.plan.values((), new)
        return list(map(_unshared, self.plan.values((admitted or [t._value for t in state]) + moving, new)))
