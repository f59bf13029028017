"""`precompile cuda --arch`: kernels made without a card are those that the card asks for."""

import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F
from adjoin_cuda import CudaBackend
from adjoin_cuda.compiler import Compiler


def train(backend):
    with aj.Device("card", backend) as device:
        model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 4))
        loss = F.cross_entropy(model(aj.ones((8, 8, 4, 4))), aj.zeros(8, dtype=aj.int64))
    optim.SGD(model.parameters(), lr=0.1).step(loss.backward())
    device.synchronize()


@pytest.mark.parametrize("second", ["offline", "card"])
def test_a_start_on_its_cache_compiles_nothing(second, request, tmp_path, monkeypatch):
    arch = f"sm_{request.getfixturevalue('cuda').context.target.arch if second == 'card' else 80}"
    monkeypatch.setenv("ADJOIN_CACHE", str(tmp_path))
    train(CudaBackend.for_arch(arch))
    assert len([*tmp_path.glob("cuda/*")]) > 5
    monkeypatch.setattr(Compiler, "compile", lambda self, text: pytest.fail(f"it compiled {text[-2000:]}"))
    train(CudaBackend() if second == "card" else CudaBackend.for_arch(arch))


def test_a_bad_arch():
    for arch in "80", "sm_61":
        with pytest.raises(ValueError, match="such as sm_80"):
            CudaBackend.for_arch(arch)
