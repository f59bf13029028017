"""Finding devices, the default device, `meta`, and moves. The reference backend is the second device."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import adjoin as aj
from adjoin.ops.activations import dropout
from adjoin.ops.losses import cross_entropy
from adjoin.testing.reference import ReferenceBackend


@pytest.fixture
def other():
    return aj.Device("other", ReferenceBackend())


def test_a_name_gives_one_object():
    cpu = aj.device("cpu")
    assert cpu is aj.device("cpu:0") is aj.device(cpu)
    assert cpu in aj.devices()
    assert aj.device("auto") is max(aj.devices(), key=lambda found: found.backend.speed)


def test_a_missing_device_says_what_to_install():
    with pytest.raises(aj.DeviceError, match=r"installed: .*cpu.*check the name, or install"):
        aj.device("abacus")
    with pytest.raises(aj.DeviceError, match="cuda:1"):
        aj.device("cuda:first")


def test_the_innermost_block_sets_the_default(device, other):
    with other:
        with aj.device("meta"):
            assert aj.zeros(1).device is aj.device("meta")
        assert [x.device for x in (aj.zeros(1), aj.asarray(1), aj.random.normal())] == [other] * 3
        x = aj.ones(1, device=device)
        assert [y.device for y in (x + 1, aj.zeros_like(x), aj.asarray(x), x[[0]])] == [device] * 4
    assert aj.device() is device


@pytest.mark.parametrize(("variable", "expected"), [("", "cpu"), ("meta", "meta")])
def test_a_new_thread_takes_its_default_from_the_environment(other, monkeypatch, variable, expected):
    monkeypatch.setenv("ADJOIN_DEVICE", variable)
    found = []
    with other:
        thread = threading.Thread(target=lambda: found.append(aj.device()))
        thread.start()
        thread.join()
    assert found == [aj.device(expected)]


def test_importing_loads_no_backend_and_starts_no_thread():
    code = "import sys, threading, adjoin, adjoin.testing; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert threads == "1"
    assert not {"adjoin_cpu", "adjoin_cuda", "llvmlite", "cupy", "pytest", "ml_dtypes"} & set(modules)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[:0]])
def test_a_move_keeps_the_values(device, other, view):
    data = np.arange(12, dtype=np.int16).reshape(3, 4)
    moved = view(aj.asarray(data)).to(other)
    assert (moved.device, moved.dtype, moved.tolist()) == (other, aj.int16, view(data).tolist())
    assert aj.asarray(moved, device=device).tolist() == view(data).tolist()


def test_gradients_flow_back_through_moves(device, other):
    def function(x):
        return (x.to(other) ** 2).to(device) * x

    x = aj.asarray(2.0, requires_grad=True)
    gradient = function(x).backward()[x]
    assert (gradient.device, gradient.item()) == (device, 12)
    assert aj.grad(aj.grad(function))(x).item() == 12


def test_a_move_between_real_devices(device):
    others = [found for found in aj.devices() if found is not device]
    if not others:
        pytest.skip("needs a second device")
    x = aj.asarray([1.0, 2.0], requires_grad=True)
    assert aj.square(x.to(others[0])).sum().backward()[x].tolist() == [2, 4]


def test_memory_is_counted(device):
    before = device.memory().used
    x = aj.zeros(2**20)
    device.synchronize()
    assert device.memory().peak >= device.memory().used >= before + 4 * x.size
    del x
    assert device.memory().used <= before


def test_a_backend_declares_its_dtypes(other):
    other.backend.dtypes = other.backend.dtypes - {aj.float64}
    for make in (lambda: aj.asarray(np.ones(2)), lambda: aj.ones(2).astype(aj.float64)):
        with other, pytest.raises(TypeError, match="other has no float64"):
            make()
    assert aj.linspace(0, 1, 3, device=other).tolist() == [0, 0.5, 1]


def test_meta_runs_a_model_of_any_size():
    with aj.device("meta") as meta:
        weight = aj.random.normal((10**6, 10**6))
        weight.requires_grad = True
        tokens = aj.zeros(10**7, dtype=aj.int64)
        gradient = cross_entropy(dropout(weight[tokens]) @ weight.T, tokens).backward()[weight]
    assert (gradient.shape, gradient.device, meta.memory().used) == (weight.shape, meta, 0)


def test_meta_has_no_data_to_read(device):
    x = aj.ones(2).to("meta")
    for read in x.numpy, x[:0].numpy, x.sum().item, lambda: x.to(device):
        with pytest.raises(aj.DeviceError, match="no data"):
            read()


def test_large_uploads_keep_the_values_of_their_moment():
    data = np.arange(5_000_003, dtype=np.int32)
    tensors = []
    for _ in range(3):
        tensors.append(aj.asarray(data))
        data += 1
    for age, tensor in enumerate(reversed(tensors), 1):
        np.testing.assert_array_equal(tensor.numpy(), data - age)
