"""Starting up, memory, threads and forks."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import adjoin as aj
from adjoin_cuda import CudaBackend


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_importing_loads_no_library_and_starts_no_thread():
    code = """
        import sys, threading, adjoin_cuda
        print(sorted({"cupy", "cudnn", "cuda.bindings"} & set(sys.modules)), threading.active_count())
        print(adjoin_cuda.driver.library.cache_info().currsize)
    """
    assert python(code).split("\n") == ["[] 1", "0"]


def test_without_a_card_the_error_says_what_to_do():
    code = """
        import adjoin_cuda
        try:
            adjoin_cuda.CudaBackend()
        except RuntimeError as error:
            print(error)
    """
    message = python(code, CUDA_VISIBLE_DEVICES="")
    assert "install version 530" in message or "CUDA_VISIBLE_DEVICES" in message


def test_a_missing_wheel_names_the_extra(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"needs CuPy.*adjoin-cuda\[cu12\]"):
        CudaBackend()


def test_a_missing_card_is_named(cuda):
    with pytest.raises(RuntimeError, match="no card cuda:99"):
        CudaBackend(99)


def test_a_forked_child_gets_an_error(cuda):
    code = """
        import os, adjoin as aj
        x = aj.ones(4, device="cuda") + 1
        if os.fork() == 0:
            for use in (lambda: x + 1, x.tolist):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(x.sum().item())
    """
    assert python(code).split() == ["True", "True", "8.0"]


def test_cudnn_does_not_import_pytorch_and_its_plans_come_back_from_disk(cuda, tmp_path):
    code = """
        import sys, adjoin as aj
        from adjoin.nn import functional as F
        q = aj.asarray(aj.ones((4, 8, 1024, 64), dtype=aj.float16, device="cuda"), requires_grad=True)
        out = F.scaled_dot_product_attention(q, q, q)
        print(out.mean().item(), out.sum().backward()[q].mean().item(), "torch" in sys.modules)
    """
    assert [python(code, ADJOIN_CACHE=str(tmp_path)) for _ in range(2)] == ["1.0 1.0 False"] * 2


def test_memory_is_counted_and_running_out_is_survived(cuda):
    backend = CudaBackend()
    part = backend.offset(backend.allocate(1 << 20), 256)
    assert backend.memory()[:2] == (1 << 20, 1 << 20)
    with pytest.raises(MemoryError, match="bytes were asked for"):
        backend.allocate(1 << 46)
    del part
    assert backend.memory() == (0, 1 << 20, 1 << 20)
    assert backend.allocate(1 << 20).address


def test_threads_share_the_card(card):
    def work(number):
        x = aj.full((1024, 1024), float(number), device=card)
        step = aj.compile(lambda x: ((x + 1) @ aj.ones((1024, 1024), device=card)).mean())
        return [(step(x).item(), (x @ x).mean().item()) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for number, found in enumerate(pool.map(work, range(4))):
            assert found == [(1024 * (number + 1), 1024 * number**2)] * 10


@pytest.mark.parametrize("compiled", [False, True])
def test_more_than_four_billion_elements(card, compiled):
    def summary(ramp):
        table = (ramp[:, None] + ramp[None, :]).astype(aj.uint8)
        return table, table.max(axis=0), table.min(axis=1)

    ramp = np.arange(70_000) * 100 // 70_000
    try:
        table, highest, lowest = (aj.compile(summary) if compiled else summary)(
            aj.asarray(ramp, dtype=aj.uint8, device=card)
        )
    except MemoryError:
        pytest.skip("the card is too small")
    np.testing.assert_array_equal(table[-1].numpy(), ramp + 99)
    np.testing.assert_array_equal(highest.numpy(), ramp + 99)
    np.testing.assert_array_equal(lowest.numpy(), ramp)
