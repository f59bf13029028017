"""The CPU backend, as a runner of hand-built kernels."""

import pytest
from kernel_runner import Runner

adjoin_cpu = pytest.importorskip("adjoin_cpu")
runnable = pytest.importorskip("adjoin_cpu.target").runnable


@pytest.fixture(scope="session", params=runnable())
def backend(request):
    """The backend for each family of processors that this machine can stand in for."""
    return adjoin_cpu.CpuBackend(target=request.param, threads=2)


@pytest.fixture(params=[False, True], ids=["specialised", "generic"])
def cpu(request, backend):
    return Runner(backend, request.param)


@pytest.fixture
def host():
    """A backend of the test's own, for this very processor, with generic kernels."""
    return Runner(adjoin_cpu.CpuBackend(threads=2), generic=True)


@pytest.fixture
def generic(backend):
    return Runner(backend, generic=True)
