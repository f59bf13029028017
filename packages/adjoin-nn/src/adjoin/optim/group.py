"""A group of parameters that share settings, with their optimizer state."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import adjoin as aj
from adjoin import Device, Tensor
from adjoin.core.modes import untraced


class Group(MutableMapping[str, Any]):
    """An entry of `param_groups`: a mapping with "params", "lr" and the optimizer's other settings.

    The rate and the step counts live on the device, so a new rate reaches a compiled step with no new trace.
    """

    def __init__(self, params: Sequence[Tensor], settings: dict[str, Any]) -> None:
        self.params = tuple(params)
        self.settings = settings
        self.moments: list[dict[str, Tensor]] = [{} for _ in params]
        precise = any(parameter.dtype is aj.float64 for parameter in params)
        self.steps = aj.zeros(len(params), dtype=aj.int64, device=params[0].device)
        self.rate = aj.zeros((), dtype=aj.float64 if precise else aj.float32, device=params[0].device)
        self.set_rate(settings.pop("lr"))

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
        return self.get_rate() if key == "lr" else self.params if key == "params" else self.settings[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise KeyError("a group's parameters are fixed; use add_param_group for more")
        if key == "lr":
            self.set_rate(value)
        else:
            self.settings[key] = value

    def __delitem__(self, key: str) -> None:
        del self.settings[key]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self.settings])

    def __len__(self) -> int:
        return len(self.settings) + 2

    def state_of(self, index: int, names: Sequence[str]) -> list[Tensor]:
        """A parameter's moments by name, then its float32 master copy if it is in half precision.

        They start as zeros, and follow the parameter to another device or dtype.
        """
        parameter, held = self.params[index], self.moments[index]
        dtype, device = parameter.dtype.wide, parameter.device
        state = []
        for name in names if dtype is parameter.dtype else (*names, "master"):
            tensor = held.get(name)
            if tensor is None or tensor.device is not device or tensor.dtype is not dtype:
                with untraced():
                    start = aj.zeros(parameter.shape, device=device) if tensor is None else tensor
                    tensor = held[name] = aj.asarray(start, dtype=dtype, device=device)
            state.append(tensor)
        return state

    def become(self, other: "Group") -> None:
        """Takes the state of `other`, into its own tensors: a compiled step would keep old ones alive."""
        for held, loaded in zip(self.moments, other.moments):
            for name, value in loaded.items():
                if name in held and (held[name].dtype, held[name].device) == (value.dtype, value.device):
                    held[name][...] = value.detach()
                    loaded[name] = held[name]
        vars(self).update(vars(other))

    def follow(self, device: Device) -> None:
        """Moves the rate and the step counts to where the parameters are now."""
        if self.steps.device is not device:
            with untraced():
                self.steps, self.rate = self.steps.to(device), self.rate.to(device)
