"""A group of parameters that share settings, with their optimizer state."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import adjoin as aj
from adjoin import Tensor
from adjoin.core.modes import untraced

if TYPE_CHECKING:
    from adjoin.optim.optimizer import Optimizer


class Recipe(NamedTuple):
    """All of a group's settings that the code of its update depends on."""

    fixed: tuple[tuple[str, Any], ...]
    numbers: tuple[str, ...]
    """The names of the entries of `Group.numbers`."""
    moments: tuple[str, ...]


class Part(NamedTuple):
    """What the op of a step must know of one group."""

    recipe: Recipe
    indices: tuple[int, ...]
    """The parameters that have gradients."""
    targets: int


Share = tuple[Part, list[Tensor], list[Tensor]]
"""A group's part in a step, with the tensors that the step writes and those that it only reads."""


class Group(MutableMapping[str, Any]):
    """An entry of `param_groups`: a mapping with "params", "lr" and the optimizer's other settings.

    The rate, the step counts and the optimizer's `numbers` live on the device, so new values reach a compiled
    step with no new trace. That is also why the code of a step never mentions `_settings`.
    """

    def __init__(self, optimizer: "Optimizer", params: Sequence[Tensor], settings: Mapping[str, Any]) -> None:
        self.params = tuple(params)
        self.moments: list[dict[str, Tensor]] = [{} for _ in params]
        self._kind, self._keys = type(optimizer), tuple(key for key in optimizer.defaults if key != "lr")
        self._settings = {key: _frozen(value) for key, value in settings.items() if key != "lr"}
        self._host_rate: float | None = 0.0
        self.steps = aj.zeros(len(params), dtype=aj.int64, device=params[0].device)
        self.rate = self.numbers = aj.zeros((), device=params[0].device)
        self.recipe = Recipe((), (), ())
        self._place()
        self.set_rate(settings["lr"])

    def _place(self) -> None:
        """Makes its tensors suit the parameters' device and precision."""
        device = self.params[0].device
        dtype = aj.float64 if any(p.dtype is aj.float64 for p in self.params) else aj.float32
        self.steps = self.steps.to(device)
        self.rate = aj.asarray(self.get_rate(), dtype=dtype, device=device)
        self.numbers = aj.zeros(0, dtype=dtype, device=device)
        self._adopt(self._settings)
        self._placed = device, self.params[0].dtype

    def follow(self) -> None:
        """Catches up with parameters that have moved to another device or dtype."""
        if self._placed != (self.params[0].device, self.params[0].dtype):
            with untraced():
                self._place()

    def _adopt(self, settings: dict[str, Any]) -> None:
        numbers = self._kind.numbers(settings)
        fixed = [(key, settings[key]) for key in self._keys if key not in self._kind.scheduled]
        recipe = Recipe(tuple(fixed), tuple(numbers), tuple(self._kind.moments(settings)))
        values = aj.asarray([*map(float, numbers.values())], dtype=self.rate.dtype, device=self.rate.device)
        if values.shape == self.numbers.shape:
            self.numbers[...] = values
        else:
            self.numbers = values
        if recipe != self.recipe:
            self.recipe = recipe
        self._settings.update(settings)

    def set_rate(self, lr: float | Tensor) -> None:
        if isinstance(lr, Tensor):
            self._host_rate = None
        elif lr >= 0:
            self._host_rate = float(lr)
        else:
            raise ValueError(f"the learning rate must be at least 0, not {lr}")
        with aj.no_grad():
            self.rate[...] = aj.asarray(lr, dtype=self.rate.dtype, device=self.rate.device)

    def get_rate(self) -> float | Tensor:
        return self.rate.copy() if self._host_rate is None else self._host_rate

    def __getitem__(self, key: str) -> Any:
        return self.get_rate() if key == "lr" else self.params if key == "params" else self._get(key)

    def _get(self, key: str) -> Any:
        return self._settings[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise KeyError("a group's parameters are fixed; use add_param_group for more")
        if key == "lr":
            self.set_rate(value)
        else:
            self._set(key, value)

    def _set(self, key: str, value: Any) -> None:
        self._adopt(self._settings | {key: _frozen(value)})

    def __delitem__(self, key: str) -> None:
        del self._settings[key]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self._settings])

    def __len__(self) -> int:
        return len(self._settings) + 2

    def state_of(self, index: int) -> list[Tensor]:
        """A parameter's moments by name, then its float32 master copy if it is in half precision.

        They start as zeros, and follow the parameter to another device or dtype.
        """
        parameter, held = self.params[index], self.moments[index]
        dtype, device = parameter.dtype.wide, parameter.device
        names, state = self.recipe.moments, []
        for name in names if dtype is parameter.dtype else (*names, "master"):
            tensor = held.get(name)
            if tensor is None or tensor.device is not device or tensor.dtype is not dtype:
                with untraced():
                    start = aj.zeros(parameter.shape, device=device) if tensor is None else tensor
                    tensor = held[name] = aj.asarray(start, dtype=dtype, device=device)
            state.append(tensor)
        return state

    def share_of(self, grads: Mapping[Tensor, Tensor]) -> Share | None:
        """Its share of the step that these gradients call for, if it has one."""
        indices = tuple([i for i, p in enumerate(self.params) if p in grads])
        if not indices:
            return None
        self.follow()
        targets, operands = [self.steps], []
        for index in indices:
            targets += [self.params[index], *self.state_of(index)]
            operands.append(grads[self.params[index]])
        return Part(self.recipe, indices, len(targets)), targets, [*operands, self.rate, self.numbers]

    def become(self, other: "Group") -> None:
        """Takes the state of `other`, into its own tensors: a compiled step would keep old ones alive."""
        for held, loaded in zip(self.moments, other.moments):
            for name, value in loaded.items():
                if name in held and (held[name].dtype, held[name].device) == (value.dtype, value.device):
                    held[name][...] = value.detach()
                    loaded[name] = held[name]
        vars(self).update(vars(other))


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
