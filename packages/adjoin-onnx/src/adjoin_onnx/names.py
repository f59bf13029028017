"""The names in an exported model: of inputs, results, free axes, weights and layers."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from adjoin import Tensor
from adjoin.core import nest
from adjoin.core.value import Value
from adjoin.jit.recording import Recording

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


def _leaves(name: str, value: Any) -> list[str]:
    """A name for each tensor of a nest."""
    if hasattr(value, "_fields"):
        value = value._asdict()
    if isinstance(value, dict):
        return [
            leaf for key, item in value.items() for leaf in _leaves(f"{name}{'.' * bool(name)}{key}", item)
        ]
    name, count = name or "output", len(nest.flatten(value)[1])
    return [name] if count == 1 else [f"{name}.{i}" for i in range(count)]


def of_inputs(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Inputs are named after the parameters of `forward`."""
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named += [f"input{i or ''}" for i in range(len(named), len(args))]
    return _leaves("", dict(zip(named, args)) | dict(kwargs))


def of_outputs(recording: Recording) -> list[str]:
    return _leaves("", nest.unflatten(recording.structure, map(Tensor, recording.outputs)))


def chosen(kind: str, given: Sequence[str] | None, usual: list[str]) -> list[str]:
    if given is not None and (isinstance(given, str) or len(given) != len(usual)):
        raise ValueError(f"export: {kind}_names must be a list of {len(usual)}, in the place of {usual}")
    return usual if given is None else list(given)


def free_axes(given: DynamicAxes | None, inputs: Mapping[str, Tensor]) -> list[dict[int, str]]:
    """For each input, the names of its free axes."""
    if given is None:
        batch = next((x.shape[:1] for x in inputs.values() if x.ndim), None)
        return [{0: "batch"} if x.shape[:1] == batch else {} for x in inputs.values()]
    if not isinstance(given, Mapping) or not all(
        isinstance(axes, Mapping | Sequence) for axes in given.values()
    ):
        raise TypeError(f"export: dynamic_axes must be a dict such as {{'x': {{0: 'batch'}}}}, not {given!r}")
    found: dict[str, dict[int, str]] = {name: {} for name in inputs}
    sizes: dict[str, int] = {}
    for name, x in inputs.items():
        axes = given.get(name, ())
        for axis in axes:
            if not isinstance(axis, int) or not -x.ndim <= axis < x.ndim:
                raise ValueError(
                    f"export: dynamic_axes: input {name!r} of shape {x.shape} has no axis {axis!r}"
                )
            usual = f"{name}_{axis % x.ndim}" if axis % x.ndim else "batch"
            label = found[name][axis % x.ndim] = axes[axis] if isinstance(axes, Mapping) else usual
            if sizes.setdefault(label, x.shape[axis]) != x.shape[axis]:
                raise ValueError(
                    f"export: dynamic_axes: {label!r} has the size {sizes[label]}, "
                    f"but {x.shape[axis]} in input {name!r}; give the axes different names"
                )
    return list(found.values())


class Layers:
    """The modules that a trace called. They need only have the methods of `nn.Module`."""

    def __init__(self, model: Any, recordings: Iterable[Recording]) -> None:
        self.recordings = list(recordings)
        own = getattr(model, "__self__", model)
        called = [caller for site in self.recordings[0].sites.values() for caller in site.callers]
        self._paths: dict[int, str] = {}
        """By the id of a module's attributes, which its compiled twin shares."""
        roots = []
        for module in [own, *called]:
            if hasattr(module, "named_modules") and id(vars(module)) not in self._paths:
                roots.append(module)
                self._paths |= {id(vars(inner)): path for path, inner in module.named_modules()}
        self._weights: dict[Tensor, str] = {}
        for root in roots:
            prefix = (
                "" if root is own or len(roots) == 1 else f"{self._variable(root) or type(root).__name__}."
            )
            for name, tensor in (*root.named_parameters(), *root.named_buffers()):
                self._weights.setdefault(tensor, prefix + name)
            for path, inner in root.named_modules():
                self._paths[id(vars(inner))] = (prefix + path).strip(".")

    def _variable(self, thing: Any) -> str | None:
        path = self.recordings[0].path_of(thing)
        return path and path.lstrip(".")

    def of_weight(self, tensor: Tensor) -> str:
        """The tensor's key in `state_dict`, or else the way in which the code reaches it."""
        return self._weights.get(tensor) or self._variable(tensor) or "tensor"

    def path(self, value: Value) -> tuple[str, str]:
        """The path of the layer that made a value, and that as a phrase for errors."""
        site = next((each.sites[value] for each in self.recordings if value in each.sites), None)
        if site is None:
            return "", ""
        for layer in reversed(site.callers):
            if (path := self._paths.get(id(getattr(layer, "__dict__", None)))) is not None:
                kind = type(layer).__name__
                return path, f" (in {f'{path}, a {kind}' if path else kind}, at {site.line})"
        return "", f" (at {site.line})"
