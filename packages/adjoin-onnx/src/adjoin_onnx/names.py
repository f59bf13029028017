"""The names in an exported model: of inputs, results, free axes, weights and layers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from adjoin import Recording, Tensor
from adjoin.backend import Value

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


def chosen(kind: str, given: Sequence[str] | None, usual: list[str]) -> list[str]:
    if given is not None and (isinstance(given, str) or len(given) != len(usual)):
        raise ValueError(f"export: {kind}_names must be a list of {len(usual)}, in the place of {usual}")
    return usual if given is None else list(given)


def free_axes(given: DynamicAxes | None, shapes: Mapping[str, tuple[int, ...]]) -> list[dict[int, str]]:
    """For each input, the names of its free axes."""
    if given is None:
        batch = next((shape[:1] for shape in shapes.values() if shape), None)
        return [{0: "batch"} if shape[:1] == batch else {} for shape in shapes.values()]
    if not isinstance(given, Mapping) or not all(
        isinstance(axes, Mapping | Sequence) for axes in given.values()
    ):
        raise TypeError(f"export: dynamic_axes must be a dict such as {{'x': {{0: 'batch'}}}}, not {given!r}")
    found: dict[str, dict[int, str]] = {name: {} for name in shapes}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        axes = given.get(name, ())
        for axis in axes:
            if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
                raise ValueError(
                    f"export: dynamic_axes: input {name!r} of shape {shape} has no axis {axis!r}"
                )
            usual = f"{name}_{axis % len(shape)}" if axis % len(shape) else "batch"
            label = found[name][axis % len(shape)] = axes[axis] if isinstance(axes, Mapping) else usual
            if sizes.setdefault(label, shape[axis]) != shape[axis]:
                raise ValueError(
                    f"export: dynamic_axes: {label!r} has the size {sizes[label]}, "
                    f"but {shape[axis]} in input {name!r}; give the axes different names"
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
        path, phrases = "", [f"at {site.line}"] if site.line else []
        for layer in reversed(site.callers):
            if (key := id(getattr(layer, "__dict__", None))) in self._paths:
                path, kind = self._paths[key], type(layer).__name__
                phrases.insert(0, f"in {path}, a {kind}" if path else f"in {kind}")
                break
        return path, f" ({', '.join(phrases)})" if phrases else ""
