"""The tests here drive the backend directly. Those that need a card skip without one."""

import pytest

import adjoin as aj

adjoin_cuda = pytest.importorskip("adjoin_cuda")


@pytest.fixture(scope="session")
def cuda():
    try:
        return adjoin_cuda.CudaBackend()
    except RuntimeError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def card(cuda):
    return aj.Device("card", cuda)
