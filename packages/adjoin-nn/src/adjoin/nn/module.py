"""The base class of layers and models."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple, Self

import adjoin as aj
from adjoin import Device, DType, Tensor
from adjoin.core.interrupts import uninterrupted
from adjoin.core.modes import is_tracing
from adjoin.nn.hooks import Hook, HookHandle, call_with_hooks
from adjoin.nn.parameter import Parameter


class LoadReport(NamedTuple):
    """The keys that `load_state_dict(strict=False)` did not find, and did not use."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A part of a model. Parameters and modules become its members when assigned to its attributes."""

    training: bool
    _members: dict[str, "Tensor | Module"]
    _buffers: dict[str, bool]
    """For each buffer, whether `state_dict` holds it."""
    _hooks: tuple[Hook, ...] = ()
    """Only modules with hooks have their own, so the others cost a compiled call no guard."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Set here, so that a subclass that forgets `super().__init__()` works all the same.
        self = super().__new__(cls)
        for name, value in ("training", True), ("_members", {}), ("_buffers", {}):
            object.__setattr__(self, name, value)  # `vars` would make a trace watch every attribute there is
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._hooks:
                return call_with_hooks(self, args, kwargs)
            return self.forward(*args, **kwargs) if kwargs else self.forward(*args)  # `**` builds a dict
        except (ValueError, TypeError, IndexError, RuntimeError, FloatingPointError) as error:
            _add_layer(error, self)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        members = self._members
        if isinstance(value, Parameter | Module):
            members[name] = value
            self._buffers.pop(name, None)
        elif name in self._buffers and isinstance(value, Tensor):
            members[name], value._is_state = value, True
        elif name in members:
            if value is not None:
                raise TypeError(
                    f"{name} is a {type(members[name]).__name__} and cannot become a {type(value).__name__}; "
                    f"to change a tensor's values, write `module.{name}[...] = value` under aj.no_grad()"
                )
            del members[name]
        elif isinstance(value, FunctionType) and isinstance(getattr(value, "__wrapped__", None), Module):
            raise TypeError(
                f"{name} wraps a module in a function, which would hide its parameters from training and "
                f"saving; store the module, and wrap it in forward, as in `aj.checkpoint(self.{name})(x)`"
            )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._members.pop(name, None)
        self._buffers.pop(name, None)

    def add_module(self, name: str, module: "Module") -> None:
        """Makes `module` a member under a `name` that need not be an identifier."""
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds modules, not {type(module).__name__}")
        self._add(name, module)

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        """As `add_module`, for a parameter or None."""
        if not isinstance(parameter, Parameter | None):
            raise TypeError(f"register_parameter: {name} must be a Parameter, not {type(parameter).__name__}")
        self._add(name, parameter)

    def _add(self, name: str, member: "Module | Parameter | None") -> None:
        kind = type(self).__name__
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"{kind}: a name must be a string without dots, not {name!r}")
        if not name.isdigit() and name not in self._members and name in dir(self):
            raise ValueError(f"{kind}: the name {name!r} is taken by an attribute")
        self.__setattr__(name, member)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that takes no gradients. Unless `persistent`, `state_dict` leaves it out."""
        if isinstance(tensor, Parameter) or not isinstance(tensor, Tensor | None):
            raise TypeError(
                f"register_buffer: {name} must be a plain tensor or None, not {type(tensor).__name__}"
            )
        self._buffers[name] = persistent
        self.__setattr__(name, tensor)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Calls `hook(module, args, result)` after each call. What it returns, unless None, is the result.

        With `with_kwargs` it is `hook(module, args, kwargs, result)`. `aj.compile` traces a hook as any other
        code: it may keep a tensor with `features[name] = result`, but not append one at every call.
        """
        return HookHandle(self, Hook(hook, False, with_kwargs), prepend)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Calls `hook(module, args)` before each call. What it returns, unless None, replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and may return `(args, kwargs)`.
        """
        return HookHandle(self, Hook(hook, True, with_kwargs), prepend)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return ((name, member) for name, member in self._members.items() if isinstance(member, Module))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def _tree(self, prefix: str = "", above: tuple["Module", ...] = ()) -> Iterator[tuple[str, "Module"]]:
        """Each module under every name that it has, parents first. The prefixes end with a dot."""
        yield prefix, self
        for name, child in self.named_children():
            if not any(child is module for module in (self, *above)):
                yield from child._tree(f"{prefix}{name}.", (self, *above))

    def _tensors(self, parameters: bool) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._tree():
            yield from module._own_tensors(prefix, parameters)

    def _own_tensors(self, prefix: str, parameters: bool) -> Iterator[tuple[str, Tensor]]:
        for name, member in self._members.items():
            if isinstance(member, Tensor) and isinstance(member, Parameter) == parameters:
                yield prefix + name, member

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module and all inside it, each once."""
        return _once((prefix[:-1], module) for prefix, module in self._tree())

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def get_submodule(self, path: str) -> "Module":
        """The module at a path such as "blocks.0.mlp"."""
        for prefix, module in self._tree():
            if prefix[:-1] == path:
                return module
        raise AttributeError(f"{type(self).__name__} has no module at {path!r}")

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, under its first name. Without `recurse`, only this module's own."""
        return _once(self._tensors(parameters=True) if recurse else self._own_tensors("", parameters=True))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _once(self._tensors(parameters=False))

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def apply(self, function: Callable[["Module"], object]) -> Self:
        """Calls `function` on every module inside this one, children first, and then on this one."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Puts this module and all inside it into training mode, or with False into evaluation mode."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes all parameters with False, and thaws them with True."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def reset_parameters(self) -> None:
        """Draws new initial values, each from its own device's generator, here and in all modules inside."""
        for child in self.children():
            child.reset_parameters()

    @uninterrupted
    def to(self, target: Device | str | DType) -> Self:
        """Moves all state to a device, or converts the floating-point state to a dtype, in place.

        Every parameter stays the same object, so optimizers and tied weights go on working.
        """
        if is_tracing():
            raise aj.TraceError(
                "a compiled function cannot move or convert a module; do that before the call"
            )
        if isinstance(target, DType) and not target.is_float:
            raise TypeError(f"to: a module can only be converted to a floating-point dtype, not {target}")
        tensors = [*self.parameters(), *self.buffers()]
        with aj.no_grad():
            if isinstance(target, DType):
                results = [tensor.astype(target) if tensor.dtype.is_float else tensor for tensor in tensors]
            else:
                results = [tensor.to(target) for tensor in tensors]
            for tensor, result in zip(tensors, results):  # only now, so that a failure changes nothing
                tensor._become(result)
        return self

    def _saved(self) -> dict[str, Tensor]:
        saved: dict[str, Tensor] = {}
        for prefix, module in self._tree():
            saved.update(module._own_tensors(prefix, parameters=True))
            buffers = module._own_tensors("", parameters=False)
            saved.update((prefix + name, buffer) for name, buffer in buffers if module._buffers[name])
        return saved

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and buffers by name. They keep today's values when training goes on."""
        return {name: tensor.detach() for name, tensor in self._saved().items()}

    @uninterrupted
    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> LoadReport:
        """Gives the parameters and buffers the values in `state`, keeping their devices and dtypes.

        One name of a tied parameter is enough. If anything does not fit, nothing is changed.
        """
        if isinstance(state, str | list | tuple | os.PathLike | Module):
            kind = type(state).__name__
            raise TypeError(f"load_state_dict: expected a state_dict() or aj.load(path), not a {kind}")
        own = self._saved()
        given = {own[name]: name for name in own if name in state}
        missing = [name for name, tensor in own.items() if tensor not in given]
        unexpected = [str(name) for name in state if name not in own]
        problems = [
            f"{kind} keys: {_some(keys)}"
            for kind, keys in (("missing", missing), ("unexpected", unexpected))
            if strict and keys
        ]
        problems += [
            f"{name} is {tuple(getattr(state[name], 'shape', ()))} but must be {tensor.shape}"
            for name, tensor in own.items()
            if name in state and tuple(getattr(state[name], "shape", ())) != tensor.shape
        ]
        problems += [f"{name} is None" for name in own if name in state and state[name] is None]
        if problems:
            raise ValueError(
                f"load_state_dict: the state does not fit this {type(self).__name__}: {'; '.join(problems)}"
            )
        with aj.no_grad():
            values = [
                aj.asarray(state[name], dtype=own.dtype, device=own.device) for own, name in given.items()
            ]
            for tensor, value in zip(given, values):
                tensor[...] = value
        return LoadReport(missing, unexpected)

    def _compiled(self, compile: Callable[[Callable[..., Any]], Any]) -> Self:
        """For `aj.compile`: a twin that shares every attribute with this module, with `forward` compiled."""
        kind = type(self)
        forward = compile(self.forward)
        members = {
            "forward": staticmethod(forward),
            "explain": staticmethod(forward.explain),
            "traces": property(lambda _: forward.traces),
            "__module__": kind.__module__,
            # A copy is the twin of a copy, with traces of its own.
            "__copy__": lambda _: copy.copy(self)._compiled(compile),
            "__reduce_ex__": lambda _, protocol: (Module._compiled, (self, compile)),
        }
        twin: Self = object.__new__(type(kind.__name__, (kind,), members))
        object.__setattr__(twin, "__dict__", vars(self))
        return twin

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()]
        inside = "".join(f"\n  {line}" for line in lines) + "\n" if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{inside})"

    def cuda(self) -> None:
        raise AttributeError('adjoin modules have no `cuda`; use `module.to("cuda")`')

    def zero_grad(self) -> None:
        raise AttributeError(
            "adjoin has no `zero_grad`: `grads = loss.backward()` gives new gradients each time"
        )


def _once(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in pairs:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


def _add_layer(error: Exception, module: Module) -> None:
    """Names the failed layer in the message, by its path from `module`, as the error passes up through it."""
    if len(error.args) != 1 or not isinstance(error.args[0], str):
        return
    message, layer = vars(error).setdefault("_failed_layer", (error.args[0], module))
    for path, inner in module.named_modules():
        if inner is layer:
            where = (
                f"{type(module).__name__}.{path}, a {type(layer).__name__}" if path else type(layer).__name__
            )
            error.args = (f"{message} (in {where})",)
