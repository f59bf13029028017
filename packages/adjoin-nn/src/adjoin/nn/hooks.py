"""Functions that run before and after a module's `forward`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    from adjoin.nn.module import Module


class Hook(NamedTuple):
    function: Callable[..., Any]
    before: bool
    with_kwargs: bool


class HookHandle:
    """Registers a hook on a module. `remove()` ends that, and so does leaving a `with` block."""

    def __init__(self, module: "Module", hook: Hook, prepend: bool) -> None:
        if not callable(hook.function):
            raise TypeError(f"a hook must be a function, not {type(hook.function).__name__}")
        self._module, self._hook = module, hook
        module._hooks = (hook, *module._hooks) if prepend else (*module._hooks, hook)

    def remove(self) -> None:
        module = self._module
        module._hooks = tuple(hook for hook in module._hooks if hook is not self._hook)
        if not module._hooks:  # exactly as it was, so that earlier traces hold again
            del module._hooks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def call_with_hooks(module: "Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs `forward` between the hooks. A hook may return new arguments, or a new result."""
    for hook in module._hooks:
        if hook.before and hook.with_kwargs:
            args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
        elif hook.before and (changed := hook.function(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = module.forward(*args, **kwargs)
    for hook in module._hooks:
        if not hook.before:
            changed = hook.function(module, args, *[kwargs] * hook.with_kwargs, result)
            result = result if changed is None else changed
    return result
