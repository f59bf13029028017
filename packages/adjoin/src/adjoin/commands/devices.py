"""List each backend: its state, dtypes and fast paths, or what to do about it."""

import argparse
import contextlib
import textwrap
from collections.abc import Iterator

import adjoin as aj
from adjoin.backend import VERSION, dtypes
from adjoin.core import plugins


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    print(f"adjoin {aj.__version__}, backend contract {VERSION}")
    for name in dict.fromkeys([*plugins.installed(), *plugins.OURS]):
        (_, state), *facts = _facts(name)
        print(f"\n{name}: {state}")
        for topic, text in facts:
            print(textwrap.fill(text, 110, initial_indent=f"  {topic:12}", subsequent_indent=" " * 14))
    return 0


def _facts(name: str) -> Iterator[tuple[str, str]]:
    if name not in plugins.installed():
        yield "state", "not installed"
        yield "fix", plugins.OURS[name]
        return
    package = "package", ", ".join(map(plugins.package, plugins.installed()[name]))
    try:
        device = aj.device(name)
    except aj.DeviceError as error:
        yield from [("state", "unusable"), package, ("reason", str(error).partition("cannot be used: ")[2])]
        return
    roles = [role for role, choice in (("the default", None), ('"auto"', "auto")) if _is(choice, device)]
    yield from [("state", ", ".join(["ready", *roles])), package]
    backend = device.backend
    if backend.hardware:
        yield "hardware", backend.hardware
    yield "dtypes", " ".join(str(dtype) for dtype in dtypes.ALL if dtype in backend.dtypes)
    yield "fast paths", " ".join(sorted(backend.claims)) or "none"


def _is(choice: str | None, device: aj.Device) -> bool:
    with contextlib.suppress(aj.DeviceError):  # the default may be a device that is unusable
        return aj.device(choice) is device
    return False
