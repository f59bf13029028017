"""Gradients as users ask for them: `backward()`, `aj.grad` and `aj.Gradients`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import adjoin as aj
from adjoin.core import nest, tape
from adjoin.core.graph import TraceError
from adjoin.core.modes import modes, no_grad, using
from adjoin.core.op import Composite
from adjoin.core.tensor import Tensor, require_tensors


class Gradients(Mapping[Tensor, Tensor]):
    """The gradient of each tensor that has one. Sums, products and quotients give new `Gradients`."""

    def __init__(self, gradients: Mapping[Tensor, Tensor] | Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self._gradients = dict(gradients)

    def __getitem__(self, tensor: Tensor) -> Tensor:
        try:
            return self._gradients[tensor]
        except KeyError:
            raise KeyError("no gradient reached this tensor: it is unused, or takes no gradients") from None

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._gradients

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._gradients)

    def __len__(self) -> int:
        return len(self._gradients)

    def __repr__(self) -> str:
        return f"Gradients({len(self)} tensors)"

    def __add__(self, other: "Gradients") -> "Gradients":
        if not isinstance(other, Gradients):
            return NotImplemented
        sums = {tensor: g + other[tensor] for tensor, g in self.items() if tensor in other}
        return Gradients(self._gradients | other._gradients | sums)

    def __mul__(self, factor: Tensor | float) -> "Gradients":
        return Gradients((tensor, (g * factor).astype(g.dtype)) for tensor, g in self.items())

    __rmul__ = __mul__

    def __truediv__(self, divisor: Tensor | float) -> "Gradients":
        return Gradients((tensor, (g / divisor).astype(g.dtype)) for tensor, g in self.items())

    def norm(self) -> Tensor:
        """The Euclidean norm of all the gradients together."""
        return _norm(*self.values()) if self else aj.zeros(())


nest.register(Gradients, lambda g: (None, list(g.items())), lambda _, items: Gradients(items))


@Composite
def _norm(*tensors: Tensor) -> Tensor:
    return aj.sqrt(aj.stack([aj.square(t.astype(t.dtype.wide)).sum() for t in tensors]).sum())


def backward(
    result: Tensor, upstream: Tensor | None, wrt: Tensor | Iterable[Tensor] | None, retain_graph: bool
) -> Gradients:
    """See `Tensor.backward`."""
    root = tape.edge(result._current())
    if root is None:
        raise RuntimeError(
            "backward: this tensor takes no gradient: it was computed under no_grad, "
            "or from no Parameter and no tensor with requires_grad"
        )
    keys: dict[Any, Tensor] | None = None
    if wrt is not None:
        keys = {
            tape.edge(tensor._current()): tensor for tensor in ([wrt] if isinstance(wrt, Tensor) else wrt)
        }
    with no_grad():
        found = tape.backward([(root, _seed("backward", result, upstream))], keys, retain_graph)
    origin = tape.dead_end(tape.FROM_BACKWARD)
    gradients: dict[Any, Tensor] = {}
    for edge, gradient in found.items():
        if keys is None and isinstance(edge, Tensor) and isinstance(edge._origin, tuple | Tensor):
            raise TraceError(
                "backward: the gradient reaches a tensor that was computed outside this compiled function; "
                "compute it inside, detach() it, or call backward outside"
            )
        # One cotangent can reach several leaves, and each needs a handle of its own.
        gradients[edge if keys is None else keys[edge]] = own = Tensor(gradient._current()._value)
        own._origin = origin
    return Gradients(gradients)


def _seed(name: str, result: Tensor, upstream: Tensor | None) -> Tensor:
    if upstream is None:
        if result.size != 1:
            raise ValueError(
                f"{name}: the result has shape {result.shape} but must be a scalar; "
                "reduce it with sum() or mean(), or call its backward(upstream)"
            )
        return aj.ones_like(result)
    require_tensors(name, upstream)
    if upstream.shape != result.shape or upstream.device is not result.device:
        raise ValueError(
            f"{name}: upstream is {upstream.shape} on {upstream.device}, "
            f"but the result is {result.shape} on {result.device}"
        )
    return upstream.astype(result.dtype)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the new function gives `(function's result, gradients)`."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        since = tape.now()
        structure, given = nest.flatten([args[i] for i in positions])
        _refuse_other_numbers(structure)
        watched = [_watch(tensor) for tensor in given]
        edges: list[Any] = [tape.edge(tensor) for tensor in watched]
        replaced = list(args)
        for i, arg in zip(positions, nest.unflatten(structure, watched)):
            replaced[i] = arg
        with using(grad=True, inside_grad=modes.grad or modes.inside_grad):
            result = function(*replaced, **kwargs)
        if has_aux and not isinstance(result, tuple | list):
            raise TypeError("grad: with has_aux, the function must return a pair: (scalar, aux)")
        value = result[0] if has_aux else result
        if not isinstance(value, Tensor):
            raise TypeError(f"grad: the function must return a tensor, not {type(value).__name__}")
        seed, root = _seed("grad", value, None), tape.edge(value._current())
        # If nothing that was read takes gradients, a history would only grow with each step of a loop.
        outputs = [tape.edge(tensor._current()) for tensor in nest.flatten(result)[1]]
        keep = modes.grad and tape.reaches_back(outputs, since)
        with using(grad=keep):
            found = {} if root is None else tape.backward([(root, seed)], set(edges), keep, since)
        # One cotangent can reach several arguments, and each needs a handle of its own.
        gradients = [found[e].copy() if e in found else aj.zeros_like(t) for e, t in zip(edges, watched)]
        nests = nest.unflatten(structure, gradients)
        if not keep:
            result = nest.map_tensors(Tensor.detach, result)
        return result, nests[0] if isinstance(argnums, int) else tuple(nests)

    return differentiated


def _refuse_other_numbers(structure: nest.Structure) -> None:
    """What is not a tensor would come back unchanged, and pass for its own gradient."""
    if isinstance(structure, nest.Branch):
        for child in structure.children:
            _refuse_other_numbers(child)
    elif structure is not None and not isinstance(structure.value, str | bool | None):
        require_tensors("grad", structure.value)


def _watch(tensor: Tensor) -> Tensor:
    """A stand-in whose gradient counts only the uses through it."""
    if not tensor.dtype.is_float:
        raise TypeError(f"grad: only floating-point tensors have gradients, not {tensor.dtype}")
    stand_in = tensor.copy()
    if stand_in._origin is None or stand_in._origin[0].failure:
        stand_in._origin = tape.Entry((), 1), 0  # not a leaf, which a later backward() would report
    return stand_in


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of a scalar `function` for its arguments at `argnums`.

    Those arguments are tensors, or nests of them. The gradients can be differentiated in turn, with respect
    to anything that `function` read. With `has_aux`, `function` returns `(scalar, aux)` and the new
    function `(gradients, aux)`.
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return differentiated
