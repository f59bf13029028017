"""The pytest plug-in that runs every test on one device, chosen with `--device NAME`."""

import os
import tempfile
from collections.abc import Iterator

import pytest

import adjoin as aj
from adjoin.ops import bounds
from adjoin.testing.reference import ReferenceBackend


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--device", default="cpu", help="the device to test: a name that aj.device takes, or 'reference'"
    )


def pytest_configure(config: pytest.Config) -> None:
    """Keeps the tests' kernels out of the user's cache. Workers and subprocesses inherit the setting."""
    config.addinivalue_line("markers", "large: left out by `python -m adjoin conformance --quick`")
    if os.environ.get("ADJOIN_CACHE"):
        return
    if hasattr(config, "cache"):
        os.environ["ADJOIN_CACHE"] = str(config.cache.mkdir("kernels"))
    else:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["ADJOIN_CACHE"] = folder.name


def open_device(name: str) -> aj.Device:
    return aj.Device(name, ReferenceBackend()) if name == "reference" else aj.device(name)


@pytest.fixture(scope="session")
def device_under_test(pytestconfig: pytest.Config) -> aj.Device:
    """Override this to test a backend that is not installed."""
    return open_device(pytestconfig.getoption("device"))


@pytest.fixture(autouse=True)
def device(device_under_test: aj.Device) -> Iterator[aj.Device]:
    """The device under test, with seed 0, as the default device."""
    with aj.device(device_under_test, seed=0):
        yield device_under_test
    bounds.report(device_under_test)  # a bad index fails the test that made it, and not the next one
