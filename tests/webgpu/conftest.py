"""The tests here drive the backend directly, on the machine's best adapter."""

import pytest
from kernel_runner import Runner

adjoin_webgpu = pytest.importorskip("adjoin_webgpu")


@pytest.fixture(scope="session")
def backend():
    return adjoin_webgpu.WebGpuBackend()


@pytest.fixture(params=[False, True], ids=["specialised", "generic"])
def webgpu(request, backend):
    return Runner(backend, request.param)
