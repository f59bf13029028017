"""Finding and loading backends. A bad one fails only those who ask for it."""

from collections.abc import Collection, Iterator, Set
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from adjoin.backend import VERSION, Backend, dtypes
from adjoin.core.errors import DeviceError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

OURS = {
    kind: f'in a clone of adjoin, run: pip install "./packages/adjoin-{kind}{extra}"'
    for kind, extra in {"cpu": "", "cuda": "[cu12]", "onnx": "", "webgpu": ""}.items()
}
"""How to install each of the project's own backends."""

_RESERVED = "auto", "meta"
_NEEDED = {dtypes.bool, dtypes.int32, dtypes.int64, dtypes.float32}


@cache
def installed() -> dict[str, list["EntryPoint"]]:
    """For each device name, the entry points that offer it. None is imported."""
    from importlib.metadata import distributions  # slow to import

    found: dict[str, dict[str, EntryPoint]] = {}
    for distribution in distributions():
        with suppress(Exception):  # `entry_points()` would give up on all over one that it cannot read
            for plugin in distribution.entry_points.select(group="adjoin.backends"):
                # A package may be on the path twice.
                found.setdefault(plugin.name, {}).setdefault(distribution.name, plugin)
    return {name: [*found[name].values()] for name in sorted(found) if name not in _RESERVED}


def package(plugin: "EntryPoint") -> str:
    return f"{plugin.dist.name} {plugin.dist.version}" if plugin.dist else plugin.module


def start(kind: str, index: int = 0, arch: str | None = None) -> Backend:
    """The backend of a device, or else one that compiles for `arch`. Raises only DeviceError."""
    name = f"{kind}:{index}" if index else kind
    with _reported(DeviceError, f"device {name!r} cannot be used: "):
        found = _load(kind)
        backend = found(index) if arch is None else found.for_arch(arch)
        _check(backend)
        return backend


def _load(kind: str) -> type[Backend]:
    if kind not in installed():
        raise RuntimeError(
            f"no backend for it is installed (installed: {', '.join(installed()) or 'none'}); "
            + OURS.get(kind, "check the name, or install the package that offers it")
        )
    plugin, *rivals = installed()[kind]
    if rivals:
        raise RuntimeError(f"{' and '.join(map(package, [plugin, *rivals]))} each offer it; keep only one")
    with _reported(RuntimeError, f"{package(plugin)} did not load (", "); repair or update it"):
        found = plugin.load()
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise RuntimeError(f"{package(plugin)} names {plugin.value}, which is no subclass of Backend")
    if found.contract != VERSION:
        is_newer = isinstance(found.contract, int) and found.contract > VERSION
        raise RuntimeError(
            f"{package(plugin)} is written for version {found.contract!r} of the backend contract, and this "
            f"adjoin has version {VERSION}; update {'adjoin' if is_newer else 'the backend'}"
        )
    return found


def _check(backend: Backend) -> None:
    """These are read on behalf of users who never asked for this device, or decide what "auto" gives them."""
    held, most = backend.dtypes, backend.max_buffers
    for name, wanted, is_valid in [
        ("dtypes", "a set with bool, int32, int64 and float32", isinstance(held, Set) and held >= _NEEDED),
        ("max_buffers", "an int of at least 3", isinstance(most, int) and most >= 3),
        ("speed", "a number", isinstance(backend.speed, int | float)),
        ("hardware", "a string", isinstance(backend.hardware, str)),
        ("claims", "a set", isinstance(backend.claims, Collection)),
    ]:
        if not is_valid:
            raise RuntimeError(f"its backend's `{name}` must be {wanted}, not {getattr(backend, name)!r}")


@contextmanager
def _reported(kind: type[Exception], before: str, after: str = "") -> Iterator[None]:
    """Raises `kind` for any error inside, even an exit or a Rust library's panic."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        # Backends explain themselves with these two types. Of any other error, the type is half the news.
        label = "" if type(error) in (RuntimeError, ValueError) else f"{type(error).__name__}: "
        raise kind(f"{before}{label}{error}{after}") from error
