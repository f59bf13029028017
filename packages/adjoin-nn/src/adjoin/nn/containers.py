"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from adjoin.nn.module import Module


class _Container(Module):
    def _set(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds modules, not {type(module).__name__}")
        self.__setattr__(name, module)

    def _set_named(self, name: str, module: Module) -> None:
        """`_set`, for a name that the user chose."""
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"{type(self).__name__}: a name must be a string without dots, not {name!r}")
        if name not in self._members and name in dir(self):
            raise ValueError(f"{type(self).__name__}: the name {name!r} is taken by an attribute")
        self._set(name, module)

    def __len__(self) -> int:
        return sum(1 for _ in self.children())


class ModuleList(_Container):
    """A list whose modules are members, named "0", "1" and so on."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def append(self, module: Module) -> Self:
        self._set(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self._set(list(self.named_children())[index][0], module)


class Sequential(ModuleList):
    """Applies its modules one after another. Given one dict of modules, it keeps their names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for module in modules:
            if isinstance(module, Mapping):
                for name, named in module.items():
                    self._set_named(name, named)
            else:
                self.append(module)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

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
        self._set_named(name, module)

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
