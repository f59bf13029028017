"""`aj.compile`: finding the trace that holds for a call, or making one."""

import functools
import gc
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from adjoin.core import nest
from adjoin.core.device import Device
from adjoin.core.graph import TraceError
from adjoin.core.locks import new_lock
from adjoin.core.modes import modes, using
from adjoin.core.outside import StateTracer
from adjoin.core.tensor import Tensor
from adjoin.jit.explain import explain
from adjoin.jit.snapshot import Snapshot
from adjoin.jit.state import SharedArena
from adjoin.jit.tokens import outline
from adjoin.jit.trace import Trace
from adjoin.jit.watch import Watch, last_name

P = ParamSpec("P")
R = TypeVar("R")

_TENSOR = {Tensor}
_KEY_PARTS = (
    "the arguments' Python values",
    "the grad mode",
    "autocast",
    "allow_tf32",
    "the default device",
    "the arguments' shapes, dtypes or devices",
    "the arguments' requires_grad",
    "which arguments are parameters, are detached from them or have attributes",
)

_pausers: set[object] = set()
"""The functions that have turned the garbage collector off. In a forked child, their threads are gone."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: gc.enable() if _pausers else None)


class _Methods:
    """The compiled methods of one object. It holds them itself, so that their traces do not outlive it."""

    def __init__(self) -> None:
        self.bound: dict[tuple[object, int], Compiled[..., Any]] = {}
        """By the object's id too, since a shallow copy shares this table."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


class Compiled(Generic[P, R]):
    """A function that runs as one program. See `aj.compile`."""

    def __init__(self, function: Callable[P, R], max_traces: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._max_traces = max_traces
        self._traces: list[Trace] = []
        self._by_key: dict[object, list[Trace]] = {}
        self._last: tuple[tuple[Any, ...], Trace] | None = None
        self._arenas: dict[Device, SharedArena] = {}
        self._warned = False
        self._lock = new_lock()

    @property
    def traces(self) -> int:
        """How many times the function has been traced."""
        return len(self._traces)

    def explain(self) -> str:
        """For each trace: why it was made, what its kernels fuse, its memory, and what it watches."""
        return explain(self._name, self._traces)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        attributes = getattr(instance, "__dict__", None)
        if modes.tracer is not None or not isinstance(attributes, dict):
            return MethodType(self, instance)
        methods = attributes.get("_compiled_methods") or attributes.setdefault(
            "_compiled_methods", _Methods()
        )
        key = self, id(instance)
        return methods.bound.get(key) or methods.bound.setdefault(
            key, Compiled(MethodType(self._function, instance), self._max_traces)
        )

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy starts without traces. A decorated function goes by its name, as any function does."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Compiled, (self._function, self._max_traces)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # Inside another trace it becomes part of that one. Inside aj.grad its backward pass may be
        # differentiated again, which takes the ops one by one, as does looking for NaN.
        if modes.tracer is not None or modes.inside_grad or modes.detect_nan:
            return self._function(*args, **kwargs)
        roots: list[Any] = [self._function]
        tensors: Sequence[Any] = args
        form: object = None
        given: list[Any] = []
        if kwargs or (args and not _TENSOR.issuperset(map(type, args))):
            structure, tensors = nest.flatten((args, kwargs), given.append)
            form = outline(structure, roots)
        specs, origins, marks = [], [], None
        for tensor in tensors:
            specs.append(tensor._value.spec.plain())
            origins.append(type(tensor._origin))
            if (tensor._is_state or tensor._alias_of or tensor.__dict__) and not marks:
                marks = tuple([(type(t), t._is_state, t._is_read_only(), not t.__dict__) for t in tensors])
                roots += [t for t in tensors if t.__dict__]  # their attributes are watched as any object's
        default = modes.devices[-1:]
        key = form, modes.grad, modes.autocast, modes.tf32, default, tuple(specs), tuple(origins), marks
        with self._lock:
            for trace in self._by_key.get(key, ()):
                if trace.surely_holds(roots, tensors):
                    return trace.replay(tensors, given)  # type: ignore[no-any-return]
            return self._call_slowly(key, roots, tensors, given, args, kwargs)  # type: ignore[no-any-return]

    def _call_slowly(
        self,
        key: tuple[Any, ...],
        objects: list[Any],
        tensors: Sequence[Tensor],
        given: Sequence[Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        for trace in self._by_key.get(key, ()):
            if trace.guard.mend() and trace.surely_holds(objects, tensors):
                return trace.replay(tensors, given)
        roots = {"self" if isinstance(objects[0], MethodType) else self._name: objects[0]} | {
            f"argument {type(x).__name__} {i}": x for i, x in enumerate(objects[1:], 1)
        }
        reason = self._new_key_reason(key)
        snapshot = None
        for trace in self._by_key.get(key, ()):
            if snapshot is None or snapshot.reach is not trace.snapshot.reach:
                snapshot = Snapshot(roots, trace.snapshot.reach)
            difference = trace.difference(snapshot, objects, tensors)
            if difference is None:
                return trace.replay(tensors, given)
            reason = f"a change in {difference}"
        if len(self._traces) < self._max_traces:
            collecting = gc.isenabled()
            try:
                gc.disable()  # it would search the growing graph over and over, for a third of all the time
                _pausers.update([self] * collecting)
                return self._trace(key, reason, roots, tensors, given, args, kwargs)
            finally:
                if collecting:
                    gc.enable()
                    _pausers.discard(self)
        if not self._warned:
            self._warned = True
            ((usual, _),) = Counter([reason, *(trace.reason for trace in self._traces[1:])]).most_common(1)
            message = f"{self._name} has been traced {self._max_traces} times, mostly after {usual}"
            warnings.warn(
                f"{message}; further variants run eagerly. Pass what changes as a tensor.", stacklevel=3
            )
        return self._function(*args, **kwargs)

    def _new_key_reason(self, key: tuple[Any, ...]) -> str:
        if self._last is None:
            return "the first call"
        changed = [part for part, new, old in zip(_KEY_PARTS, key, self._last[0]) if new != old]
        return f"a change in {' and '.join(changed or self._last[1].data_changes)}"

    def _trace(
        self,
        key: tuple[Any, ...],
        reason: str,
        roots: Mapping[str, Any],
        tensors: Sequence[Tensor],
        given: Sequence[Any],
        *call: Any,
    ) -> Any:
        structure = nest.flatten(call)[0]
        args, kwargs = copies = nest.unflatten(structure, tensors)
        parts: list[Any] = []
        if given:
            nest.flatten(copies, parts.append)
        tracer, watch, trace = StateTracer(), Watch(roots), None
        try:
            with using(**vars(modes) | {"tracer": tracer}):  # whatever breaks off inside, all are restored
                result = watch.run(lambda: self._function(*args, **kwargs))
            _refuse_changed_arguments(structure, tensors, copies)
            _refuse_new_attributes([t for t in tensors if watch.snapshot.path_of(t) is None])
            trace = Trace(self._name, tracer, watch, tensors, parts, result, self._arena)
            self._refuse_endless_changes(key, trace)
            result = trace.start(roots, tensors, given, result)
        except BaseException:
            if not (trace and trace.has_run):
                watch.undo()
            raise
        trace.reason = reason
        for other in self._by_key.get(key, [])[-1:]:
            if list(other.snapshot.reach.calls) == list(trace.snapshot.reach.calls):
                trace.snapshot.reach = other.snapshot.reach  # so that one new snapshot serves to test both
        self._traces.append(trace)
        self._last = key, trace
        if trace.repeatable:
            self._by_key.setdefault(key, []).append(trace)
        return result

    def _arena(self, device: Device) -> SharedArena:
        return self._arenas.setdefault(device, SharedArena(device))

    def _refuse_endless_changes(self, key: tuple[Any, ...], trace: Trace) -> None:
        """Raises if this trace, like the last, was made useless by what it did itself."""
        if self._last is None or self._last[0] != key or trace.sets_up:
            return
        earlier = self._last[1].data_changes
        for path in (path for path in trace.data_changes if path in earlier):
            first, second = earlier[path], trace.data_changes[path]
            # A flag that the caller has put back in between, as with `train()`, is no such change.
            if first is None or second is None or first[1] == second[0]:
                raise TraceError(
                    f"the code {trace.snapshot.reach.line_of(last_name(path))} changes {path} on every "
                    "call, so no trace can be used twice; do that outside the compiled function, or keep "
                    "it in a tensor"
                )


def _refuse_changed_arguments(structure: nest.Structure, tensors: Sequence[Tensor], copies: Any) -> None:
    now, held = nest.flatten(copies)
    if outline(now, []) != outline(structure, []) or list(map(id, held)) != list(map(id, tensors)):
        raise TraceError(
            "a compiled function cannot change the entries of a list, dict or dataclass argument; "
            "return the new values, or write into the tensors with `x[...] = value`"
        )


def _refuse_new_attributes(arguments: Sequence[Tensor]) -> None:
    """These had none before the call."""
    if names := [name for tensor in arguments for name in vars(tensor)]:
        for tensor in arguments:
            vars(tensor).clear()
        raise TraceError(
            f"a compiled function cannot add the attribute {names[0]} to an argument; return the value"
        )


class _Compilable(Protocol):
    def _compiled(self, compile: Callable[[Callable[..., Any]], Compiled[..., Any]]) -> Self: ...


M = TypeVar("M", bound=_Compilable)


@overload
def compile(function: M, /, *, max_traces: int = 64) -> M: ...
@overload
def compile(function: Callable[P, R], /, *, max_traces: int = 64) -> Compiled[P, R]: ...
@overload
def compile(*, max_traces: int = 64) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def compile(function: Any = None, /, *, max_traces: int = 64) -> Any:
    """Makes a function or a module run as one fused program. It returns what it would eagerly, or raises.

    The function may be a whole training step. Its state is found, not declared, and it is traced again when a
    shape, a mode or any Python data that it reads has changed. After `max_traces` traces, further variants
    run eagerly. `explain()` on the result shows what was made of it.
    """
    if function is None:
        return functools.partial(compile, max_traces=max_traces)
    if not callable(function):
        raise TypeError(f"compile: expected a function or a module, not {type(function).__name__}")
    if hasattr(type(function), "_compiled"):
        return function._compiled(functools.partial(Compiled, max_traces=max_traces))
    return Compiled(function, max_traces)
