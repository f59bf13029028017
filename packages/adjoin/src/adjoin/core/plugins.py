"""Finding and loading backends. A bad one fails only those who ask for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from adjoin.backend import VERSION, Backend
from adjoin.core.errors import DeviceError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_RESERVED = "auto", "meta"


@cache
def installed() -> dict[str, list["EntryPoint"]]:
    """For each device name, the entry points that offer it. None is imported."""
    from importlib.metadata import entry_points  # slow to import

    found: dict[str, list[EntryPoint]] = {}
    for plugin in sorted(entry_points(group="adjoin.backends"), key=lambda plugin: plugin.name):
        if plugin.name not in _RESERVED:
            found.setdefault(plugin.name, []).append(plugin)
    return found


def package(plugin: "EntryPoint") -> str:
    return f"{plugin.dist.name} {plugin.dist.version}" if plugin.dist else plugin.module


def load(kind: str) -> type[Backend]:
    """The class behind the devices of one kind, such as "cuda". Call it inside `opening`."""
    if kind not in installed():
        raise RuntimeError(
            f"no backend for it is installed (installed: {', '.join(installed()) or 'none'}); "
            f"check the name, or install its package, such as adjoin-{kind}"
        )
    plugin, *rivals = installed()[kind]
    if rivals:
        raise RuntimeError(f"{' and '.join(map(package, [plugin, *rivals]))} each offer it; keep only one")
    try:
        found = plugin.load()
    except (Exception, SystemExit) as error:
        raise RuntimeError(
            f"{package(plugin)} did not load ({_reason(error)}); repair or update it"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise RuntimeError(f"{package(plugin)} names {plugin.value}, which is no subclass of Backend")
    if found.contract != VERSION:
        raise RuntimeError(
            f"{package(plugin)} is written for version {found.contract} of the backend contract, and this "
            f"adjoin has version {VERSION}; update {'adjoin' if found.contract > VERSION else 'the backend'}"
        )
    return found


@contextmanager
def opening(name: str) -> Iterator[None]:
    """Turns whatever a backend does wrong as it starts into a DeviceError."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise DeviceError(f"device {name!r} cannot be used: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    """Backends explain themselves with these two types. Of any other error, the type is half the news."""
    return str(error) if type(error) in (RuntimeError, ValueError) else f"{type(error).__name__}: {error}"
