"""`pytest --device NAME` runs the tests on that device. Two names need no plug-in:

- `reference` is the NumPy evaluator of the kernel IR.
- `nvrtc` computes on the CPU, and compiles every kernel for CUDA as well.
"""

import os
import runpy
from pathlib import Path

import pytest

# The references use NumPy's BLAS, whose spinning threads would fight the workers for cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import adjoin as aj

pytest_plugins = ["adjoin.testing.plugin"]


@pytest.fixture
def drawing():
    """`@drawing(count)` has Hypothesis draw that many examples, the same in every run with one seed."""
    hypothesis = pytest.importorskip("hypothesis")
    seeded = hypothesis.seed(int(os.environ.get("ADJOIN_TEST_SEED", "0")))
    options = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
    return lambda count: lambda test: seeded(hypothesis.settings(max_examples=count, **options)(test))


@pytest.fixture(scope="session")
def device_under_test(pytestconfig, request):
    if pytestconfig.getoption("device") != "nvrtc":
        return request.getfixturevalue("device_under_test")
    backend = runpy.run_path(str(Path(__file__).parent / "cuda" / "nvrtc_backend.py"))["NvrtcBackend"]
    device = aj.Device("nvrtc", backend())
    request.addfinalizer(device.backend.finish)
    return device


@pytest.fixture
def device_name(device):
    """The name by which another process opens the device under test."""
    if device.name in ("reference", "nvrtc"):
        pytest.skip(f"{device} is no plug-in")
    return device.name
