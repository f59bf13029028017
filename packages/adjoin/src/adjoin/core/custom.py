"""`aj.custom_gradient`: a function of tensors with a derivative that its author wrote."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import adjoin as aj
from adjoin.core import nest, tape
from adjoin.core.graph import Interpreter, TraceError, Tracer
from adjoin.core.modes import modes
from adjoin.core.tensor import Tensor
from adjoin.core.value import Spec, Value

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


class _CustomEntry(tape.SavingEntry):
    """One call. It saves all its operands and results, since any of them may be read."""

    __slots__ = ("name", "rule", "specs", "structure")
    name: str
    rule: Callable[..., Any]
    specs: Sequence[Spec]
    """Those of `inputs + outputs`."""
    structure: nest.Structure
    """That of `(args, kwargs, result)`."""

    def pull(self, cotangents: Sequence[Tensor | None], wanted: tuple[bool, ...]) -> dict[int, Tensor]:
        gradients = self.derive(self.operands(range(len(self.specs)), cotangents), cotangents)
        return {i: g for i, g in enumerate(gradients) if wanted[i] and g is not None}

    def derive(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        count = len(self.edges)
        args, kwargs, out = nest.unflatten(self.structure, tensors)
        # The rule gets handles of its own: a cotangent may be on its way to other entries too.
        given = [aj.zeros_like(y) if g is None else g.copy() for g, y in zip(cotangents, tensors[count:])]
        answer = self.rule(nest.unflatten(nest.flatten(out)[0], given), out, *args, **kwargs)
        gradients = list(answer) if isinstance(answer, list | tuple) else [answer]
        if len(gradients) != count:
            raise ValueError(
                f"{self.name}: its gradient rule must give a gradient or None for each of the {count} tensor "
                f"arguments, but gave {len(gradients)}"
            )
        return [g if g is None else self._checked(i, g) for i, g in enumerate(gradients)]

    def _checked(self, i: int, g: object) -> Tensor:
        spec = self.specs[i]
        if not isinstance(g, Tensor):
            raise TypeError(f"{self.name}: its gradient rule must give tensors, not {type(g).__name__}")
        if g.shape != spec.shape or g.device is not spec.device:
            raise ValueError(
                f"{self.name}: tensor argument {i} is {spec.shape} on {spec.device}, "
                f"but its gradient rule gave {g.shape} on {g.device}"
            )
        return g.astype(spec.dtype)


class _Rehearsal(Tracer):
    """Runs a rule to no effect, so that `aj.compile` sees what it reads even if `backward` comes later."""

    def __init__(self, outer: Interpreter) -> None:
        super().__init__()
        self.outer = outer
        self.stand_ins: dict[Tensor, tuple[Tensor, Value]] = {}

    def resolve(self, tensor: Tensor) -> Tensor:
        if tensor._value.source is self.source:
            return tensor
        if tensor not in self.stand_ins:
            value = self.placeholder(self.outer.resolve(tensor)._value.spec)
            self.stand_ins[tensor] = Tensor(value), value
        return self.stand_ins[tensor][0]

    def constant(self, value: Value) -> Value:
        return self.placeholder(value.spec)

    def rehearse(self, entry: _CustomEntry) -> None:
        with self.active():
            entry.derive([Tensor(self.placeholder(spec)) for spec in entry.specs], [None] * entry.results)
        for tensor, (stand_in, initial) in self.stand_ins.items():
            if stand_in._value is not initial and tensor is not tensor.device.fault:
                raise TraceError(
                    f"{entry.name}: in a compiled function, its gradient rule cannot write to outside "
                    "tensors or draw random numbers; pass in what it needs as an argument"
                )


class CustomGradient(Protocol[P, R]):
    """A function with a derivative of its own. See `aj.custom_gradient`."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def gradient(self, rule: F) -> F: ...


def _call(name: str, function: Callable[..., Any], rule: Callable[..., Any] | None, *call: Any) -> Any:
    structure, given = nest.flatten(call)
    inputs = [x._current() for x in given]
    args, kwargs = nest.unflatten(structure, [Tensor(x._value) for x in inputs])
    form, results = nest.flatten(function(*args, **kwargs))
    if modes.grad and any(y.requires_grad for y in results):
        raise RuntimeError(
            f"{name}: it reads a tensor that takes gradients and is not among its arguments, so its "
            "gradient rule cannot give it one; pass it as an argument, or detach() it"
        )
    outputs = [Tensor(y._current()._value) for y in results]
    result = nest.unflatten(form, outputs)
    if not modes.grad or all(x._origin is None for x in inputs):
        return result
    if rule is None:
        raise RuntimeError(f"{name}: it has no gradient rule; set one with @{name}.gradient")
    entry = _CustomEntry([tape.edge(x) for x in inputs], len(outputs))
    entry.name, entry.rule, entry.structure = name, rule, nest.flatten((*call, result))[0]
    entry.saved, entry.recompute = {i: x._value for i, x in enumerate(inputs + outputs)}, None
    entry.specs = [value.spec for value in entry.saved.values()]
    if modes.tracer is not None and not modes.tracer.has_data:
        _Rehearsal(modes.tracer).rehearse(entry)
    for i, y in enumerate(outputs):
        if y.dtype.is_float:
            y._origin = entry, i
    return result


def custom_gradient(function: Callable[P, R]) -> CustomGradient[P, R]:
    """Gives a function of tensors the derivative that is then set with `@function.gradient`.

    The rule is called as `rule(g, out, *args, **kwargs)`, where `out` is what the function returned and `g`
    is its gradient, nested alike. It gives a gradient or None for each tensor among the arguments, in order.
    It is written in ordinary ops, so it compiles and can be differentiated in turn.
    """
    if not callable(function):
        raise TypeError(f"custom_gradient: expected a function, not {type(function).__name__}")
    name = getattr(function, "__name__", type(function).__name__)
    current: Callable[..., Any] | None = None

    # A closure and not an object, since the guards of `aj.compile` look into core's closures only.
    @functools.wraps(function, updated=())
    def custom(*args: Any, **kwargs: Any) -> Any:
        return _call(name, function, current, args, kwargs)

    def gradient(rule: F) -> F:
        nonlocal current
        current = rule
        return rule

    vars(custom)["gradient"] = gradient
    return cast(CustomGradient[P, R], custom)
