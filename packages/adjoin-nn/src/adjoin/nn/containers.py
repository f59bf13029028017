"""Modules that hold other modules, or parameters."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from adjoin import Tensor
from adjoin.nn.module import Module
from adjoin.nn.parameter import Parameter


def _free_number(module: "ModuleList | ParameterList") -> str:
    return next(name for name in map(str, itertools.count(len(module))) if name not in module._members)


def _as_parameter(tensor: Tensor) -> Parameter:
    return tensor if isinstance(tensor, Parameter) else Parameter(tensor)


class _Container(Module):
    def __len__(self) -> int:
        return sum(1 for _ in self.children())


class ModuleList(_Container):
    """A list whose modules are members, named "0", "1" and so on."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def append(self, module: Module) -> Self:
        self.add_module(_free_number(self), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def insert(self, index: int, module: Module) -> None:
        """Puts `module` before position `index`, and numbers all the modules anew."""
        modules = list(self)
        modules.insert(index, module)
        self._renumber(modules)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def _renumber(self, modules: list[Module]) -> None:
        checked = ModuleList(modules)  # first, so that a failure changes nothing
        for name, _ in list(self.named_children()):
            self.__delattr__(name)
        self.extend(checked)

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(self.named_children())[index][0], module)


class Sequential(ModuleList):
    """Applies its modules one after another. Given one dict of modules, it keeps their names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for module in modules:
            if isinstance(module, Mapping):
                for name, named in module.items():
                    self.add_module(name, named)
            else:
                self.append(module)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):  # with their names, so that `state_dict` keys stay as they are
            return Sequential(dict(list(self.named_children())[index]))
        return super().__getitem__(index)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class Residual(Sequential):
    """Adds its input to what its modules, one after another, make of it."""

    def forward(self, x: Any) -> Any:
        y = super().forward(x)
        if y.shape != x.shape:
            raise ValueError(f"Residual: its modules must keep the shape {x.shape}, but give {y.shape}")
        return x + y


class ModuleDict(_Container):
    """A dict whose modules are members, named by their keys."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        self.update(modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str) -> Any:
        module = self[name]
        self.__delattr__(name)
        return module

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> list[str]:
        return [name for name, _ in self.named_children()]

    def values(self) -> list[Module]:
        return list(self.children())

    def items(self) -> list[tuple[str, Module]]:
        return list(self.named_children())


class ParameterDict(Module):
    """A dict whose parameters are members, named by their keys. A plain tensor becomes a `Parameter`."""

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = ()) -> None:
        for name, parameter in dict(parameters).items():
            self[name] = parameter

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.register_parameter(name, _as_parameter(tensor))

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def keys(self) -> list[str]:
        return list(self._members)

    def values(self) -> list[Any]:
        return list(self._members.values())

    def items(self) -> list[tuple[str, Any]]:
        return list(self._members.items())


class ParameterList(Module):
    """A list whose parameters are members, named "0", "1" and so on. A plain tensor becomes a `Parameter`."""

    def __init__(self, parameters: Iterable[Tensor] = ()) -> None:
        for parameter in parameters:
            self.append(parameter)

    def append(self, tensor: Tensor) -> Self:
        self.register_parameter(_free_number(self), _as_parameter(tensor))
        return self

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members.values())
