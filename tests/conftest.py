"""`pytest --device NAME` runs the tests on that device. Two names need no plug-in:

- `reference` is the NumPy evaluator of the kernel IR.
- `nvrtc` computes on the CPU, and compiles every kernel for CUDA as well.
"""

import os
import runpy
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The references use NumPy's BLAS, whose spinning threads would fight the workers for cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import adjoin as aj

pytest_plugins = ["adjoin.testing.plugin"]

# The same examples in every run, unless `--hypothesis-profile=fresh` asks for others.
settings.register_profile("fresh", deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("seeded", settings.get_profile("fresh"), derandomize=True)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device_under_test(pytestconfig, request):
    if pytestconfig.getoption("device") != "nvrtc":
        return request.getfixturevalue("device_under_test")
    backend = runpy.run_path(str(Path(__file__).parent / "cuda" / "nvrtc_backend.py"))["NvrtcBackend"]
    device = aj.Device("nvrtc", backend())
    request.addfinalizer(device.backend.finish)
    return device
