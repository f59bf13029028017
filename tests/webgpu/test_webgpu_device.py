"""The device as users meet it: its rank, int64, submissions, memory, and the limits of small adapters."""

import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import wgpu

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F
from adjoin.testing.test_contract import *  # noqa: F403
from adjoin_cpu import CpuBackend
from adjoin_webgpu import WebGpuBackend, adapters

SMALLEST = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "min-storage-buffer-offset-alignment": 256,
}
"""The least that WebGPU asks of an adapter."""
TINY = {
    "max-compute-workgroups-per-dimension": 64,
    "max-storage-buffer-binding-size": 1 << 20,
    "max-buffer-size": 4 << 20,
}
"""Far less than that, so that small tensors meet the limits."""


@pytest.fixture(scope="module")
def device_under_test():
    return aj.Device("small", WebGpuBackend(limits=SMALLEST | TINY))


def machine_with(monkeypatch, *kinds):
    found = [
        SimpleNamespace(info={"adapter_type": kind, "backend_type": api}, summary=f"{kind} via {api}")
        for kind, api in kinds
    ]
    monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: found)


def test_adapters_are_ranked_and_each_counts_once(monkeypatch):
    kinds = [
        (kind, api)
        for api in ("OpenGL", "D3D12", "Vulkan")
        for kind in ("CPU", "IntegratedGPU", "DiscreteGPU")
    ]
    machine_with(monkeypatch, *kinds)
    ranked = [adapters.find(index) for index in range(3)]
    assert [each.summary for each in ranked] == [f"{kind} via Vulkan" for kind, _ in kinds[2::-1]]
    assert [adapters.speed(each) > CpuBackend.speed for each in ranked] == [True, True, False]
    with pytest.raises(ValueError, match=r"no adapter 3: webgpu:0 is DiscreteGPU.*webgpu:2 is CPU"):
        adapters.find(3)


def test_without_an_adapter_the_error_says_what_to_install(monkeypatch):
    machine_with(monkeypatch, ("CPU", "OpenGL"))
    with pytest.raises(RuntimeError, match=r"no Vulkan.*install.*libvulkan1"):
        WebGpuBackend()


def test_auto_never_takes_a_software_adapter():
    device = aj.device("webgpu")
    if device.backend.queue.device.adapter.info["adapter_type"] != "CPU":
        pytest.skip("the adapter is a GPU")
    assert device in aj.devices() and aj.device("auto") is not device


@pytest.mark.parametrize("wrap", [lambda function: function, aj.compile], ids=["eager", "compiled"])
def test_int64_keeps_all_its_bits(wrap):
    def facts(x):
        spread = aj.arange(len(x)) * 2**31  # small factors whose product is not
        return [x.sum(), x.max(), x.argmin(), x * 3 + spread, x // 10**10, x % 7, aj.sort(x), x == 5]

    data = np.array([2**32 + 5, -(2**40), 5, 2**61 + 1, -1, 2**31, 2**53 + 1, 7, 8, 9, 10, 11])
    expected = [data.sum(), data.max(), 1, data * 3 + np.arange(12) * 2**31, data // 10**10, data % 7]
    for got, wanted in zip(wrap(facts)(aj.asarray(data)), [*expected, np.sort(data), data == 5], strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted)


def test_a_label_is_not_judged_by_its_low_word():
    with pytest.raises(IndexError, match=f"index {2**32 + 1} is out of range"):
        F.cross_entropy(aj.zeros((2, 3)), aj.asarray([0, 2**32 + 1])).item()


def losses(device, steps=4):
    with aj.device(device, seed=1):
        model = nn.Sequential(
            nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)
        )
        x, y = aj.random.normal((16, 2, 8, 8)), aj.random.randint(0, 5, 16)
    opt = optim.AdamW(model.parameters(), lr=0.01)

    @aj.compile
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        opt.step(loss.backward(), max_norm=5.0)
        return loss

    return (step(x, y).item() for _ in range(steps))


def test_a_step_is_one_command_buffer_and_trains_as_on_the_cpu(device, monkeypatch):
    steps, queue = losses(device), device.backend.queue
    found, before = [next(steps), next(steps)], queue.submissions
    found += steps
    assert queue.submissions - before == 2
    assert found == pytest.approx(list(losses("cpu")), rel=1e-4)


def test_eager_ops_share_submissions(device):
    x = aj.zeros(3)
    x.numpy()
    before = device.backend.queue.submissions
    for _ in range(100):
        x = x + 1
    assert x.tolist() == [100] * 3
    assert device.backend.queue.submissions - before == 2


def test_views_need_not_start_on_the_adapters_boundary():
    x = aj.arange(200, dtype=aj.float32)
    assert [(x[start:][:3] + 1).tolist() for start in (0, 4, 65)] == [[1, 2, 3], [5, 6, 7], [66, 67, 68]]


def test_more_workgroups_than_one_dimension_allows():
    data = np.random.default_rng(0).integers(0, 9, (2100, 33)).astype(np.float32)
    x = aj.asarray(data)
    np.testing.assert_array_equal((x + 1).numpy(), data + 1)
    np.testing.assert_array_equal(x.sum(1).numpy(), data.sum(1))


def test_an_arena_may_be_larger_than_a_binding(device):
    @aj.compile
    def spread(x):
        parts = [aj.exp(x * i) for i in range(3)]
        return sum(part.T + part for part in parts).max()

    before = device.memory().used
    assert spread(aj.zeros((400, 400))).item() == 6
    assert device.memory().used - before > TINY["max-storage-buffer-binding-size"]


@pytest.mark.parametrize("wrap", [lambda function: function, aj.compile], ids=["eager", "compiled"])
def test_an_op_may_have_more_operands_than_the_adapter_has_bindings(wrap):
    def mixed(a, b, c, d, e, f, g, h, i, j, k):
        return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i + 10 * j + 11 * k

    rng = np.random.default_rng(0)
    kinds = [((), "f4"), ((5,), "i1"), ((3, 1), "i1"), ((5,), "f4"), ((), "f4"), *[((3, 5), "f4")] * 6]
    arrays = [np.asarray(rng.integers(-9, 9, shape), dtype) for shape, dtype in kinds]
    np.testing.assert_array_equal(wrap(aj.kernel(mixed))(*map(aj.asarray, arrays)).numpy(), mixed(*arrays))


def test_what_is_past_a_limit_is_refused_and_the_device_lives():
    with pytest.raises(MemoryError, match="8,000,000 bytes were asked for") as caught:
        aj.asarray(np.zeros(2_000_000, np.float32))
    assert "more than the adapter's 4,194,304" in str(caught.value.__cause__)
    large = aj.asarray(np.ones(500_000, np.float32))
    with pytest.raises(MemoryError, match=r"add: an operand spans 2,000,000 bytes.*1,048,576"):
        large + 1
    assert (large[-2:] + 1).tolist() == [2, 2]


def test_float64_is_refused_by_name():
    with pytest.raises(aj.UnsupportedError, match="float64"):
        aj.asarray(np.zeros(2))


def test_memory_is_counted_and_reused(device):
    gc.collect()
    before = device.memory()
    for _ in range(50):
        x = aj.ones(1000) + 1
    assert device.memory().used == before.used + 4000
    assert device.memory().cached <= before.cached + 2 * 4096
    del x
    assert device.memory().used == before.used


def test_memory_that_was_freed_with_a_cycle_is_still_good():
    cycle = [aj.asarray(np.zeros(777, np.float32))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert aj.ones(777).sum().item() == 777


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_gets_an_error_and_can_use_the_cpu():
    script = """
import multiprocessing, adjoin as aj
x = aj.ones(3, device="webgpu") + 1

def child():
    for use in x.tolist, lambda: x + 1:
        try:
            use()
        except RuntimeError as error:
            print("spawn" in str(error))
    print(aj.ones(2, device="cpu").sum().item())

process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
print(process.exitcode, x.tolist())
"""
    done = subprocess.run([sys.executable, "-uc", script], capture_output=True, text=True, timeout=60)
    assert done.stdout.splitlines() == ["True", "True", "2.0", "0 [2.0, 2.0, 2.0]"], done.stderr
