"""The device `onnx`. Its ops are tested by the conformance suite."""

import re
import subprocess
import sys

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.core.op import Composite, Op
from adjoin.nn import functional as F
from adjoin_onnx import OnnxBackend
from adjoin_onnx.rules import RULES


def train(name, build, shape, compiled):
    with aj.device(name, seed=0):
        model = build()
        x, y = aj.random.normal(shape), aj.random.randint(0, 4, shape[:1])
    opt = optim.AdamW(model.parameters(), lr=0.02)

    def step():
        loss = F.cross_entropy(model(x), y)
        opt.step(loss.backward())
        return loss

    step = aj.compile(step) if compiled else step
    return [step().item() for _ in range(25)], step


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))


def cnn():
    layers = nn.Conv2d(2, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 4))


@pytest.mark.parametrize(
    ("build", "shape", "compiled"),
    [(mlp, (16, 8), False), (mlp, (16, 8), True), (cnn, (16, 2, 10, 10), True)],
)
def test_it_trains_as_the_cpu_does(build, shape, compiled):
    losses, step = train("onnx", build, shape, compiled)
    np.testing.assert_allclose(losses, train("cpu", build, shape, compiled)[0], rtol=1e-3)
    assert losses[-1] < losses[0] / 4
    if compiled:  # one session, and copies of the new state
        labels = re.findall(r"^ +\d+ .*: (.*)", step.explain(), re.MULTILINE)
        assert labels[0] == "onnxruntime" and set(labels[1:]) == {"write back"}


def test_views_share_memory():
    dev = aj.device("onnx")
    x = aj.ones((100, 100), device=dev)
    used = dev.memory().used
    views = x.T, x[3:], x.reshape(-1), x.detach()
    assert dev.memory().used == used
    assert [view.sum().item() for view in views] == [10000, 9700, 10000, 10000]


def test_a_provider_that_is_missing_is_refused(monkeypatch):
    monkeypatch.setenv("ADJOIN_ONNX_PROVIDER", "AbacusExecutionProvider")
    with pytest.raises(ValueError, match=r"has no AbacusExecutionProvider; it has .*CPUExecutionProvider"):
        OnnxBackend()
    dev = aj.Device("chosen", OnnxBackend(provider="CPUExecutionProvider"))
    assert (aj.ones(2, device=dev) * 3).tolist() == [3, 3]


def test_a_tensor_past_the_limit_is_refused():
    with pytest.raises(MemoryError, match=r"2\*\*31"):
        aj.zeros(2**31, dtype=aj.uint8, device="onnx")


def test_a_raw_kernel_is_refused():
    with pytest.raises(aj.UnsupportedError, match="nothing for the op fill"):
        aj.raw_kernel("", "fill")(aj.ones(2, device="onnx"), aj.Output(2, aj.float32), grid=1, block=1)


def test_auto_neither_takes_it_nor_loads_its_libraries():
    script = "import sys, adjoin as aj; print(aj.device('auto') is aj.device('onnx'), 'onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "False"]


def test_every_primitive_has_a_rule():
    modules = [module for name, module in sys.modules.items() if name.startswith("adjoin.ops.")]
    ops = [op for module in modules for op in vars(module).values() if isinstance(op, Op)]
    assert {op.name for op in ops if not isinstance(op, Composite)} - set(RULES) == {"raw_kernel"}
    assert set(RULES) - {op.name for op in ops} == {"checked_indices"}
