"""Programs, threads, memory and the cache of object code."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from adjoin.backend import Access, Expr, External, Kernel, Program, Ref, Step, Store, call, const, dtypes
from adjoin_cpu import CpuBackend, dispatch
from adjoin_cpu.cores import memory_limit, quotas, thread_count
from adjoin_cpu.entry import entry_routine
from adjoin_cpu.jit import Jit, object_code
from adjoin_cpu.target import choose, named

SIZE = 200_000
"""Enough elements for many tasks."""


def reverse_and_add(amount, size=SIZE):
    """Each task reads what another wrote in the step before."""
    x = Expr("load", dtypes.int32, attr=Access(0, (-1,), size - 1))
    store = Store(Access(1, (1,)), call("add", x, const(amount, dtypes.int32)))
    return Kernel((size,), (), (dtypes.int32,) * 2, (store,))


def step(work, source, target):
    return Step(work, (source, target), (False, True), (), "test")


def counter(backend, rounds):
    """A function that adds `2 * rounds` to an array, in as many steps."""
    a, b = Ref(0, 0), Ref(1, 0)
    steps = (step(reverse_and_add(1), a, b), step(reverse_and_add(1), b, a)) * rounds
    run = backend.link(Program(steps, (4 * SIZE,) * 2, generic=True), {})

    def count(start):
        data = np.arange(start, start + SIZE, dtype=np.int32)
        buffers = [backend.allocate(data.nbytes) for _ in range(2)]
        backend.upload(buffers[0], data.view(np.uint8))
        run(buffers)
        backend.download(buffers[0], data.view(np.uint8))
        return (data == np.arange(SIZE) + start + 2 * rounds).all()

    return count


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_fixed_slots_offsets_and_external_steps():
    backend = CpuBackend()

    def double(source, target):
        data = np.empty(4, np.int32)
        backend.download(source, data.view(np.uint8))
        backend.upload(target, (2 * data).view(np.uint8))

    steps = (
        step(reverse_and_add(1, 4), Ref(0, 0), Ref(1, 16)),
        step(External("double", double, (None,), ((1,),)), Ref(1, 16), Ref(1, 32)),
        step(reverse_and_add(5, 4), Ref(1, 32), Ref(2, 0)),
    )
    run = backend.link(Program(steps, (16, 48, 16), generic=False), {1: backend.allocate(48)})
    assert backend.memory().used == 48
    source, result, data = backend.allocate(16), backend.allocate(32), np.arange(4, dtype=np.int32)
    backend.upload(source, data.view(np.uint8))
    run([source, backend.offset(result, 16)])
    backend.download(backend.offset(result, 16), data.view(np.uint8))
    assert data.tolist() == [7, 9, 11, 13]


def test_a_program_refuses_wrong_buffers_and_keeps_none():
    backend = CpuBackend()
    run = backend.link(Program((step(reverse_and_add(1, 4), Ref(0, 0), Ref(1, 0)),), (16, 16), True), {})
    buffers = backend.allocate(16), backend.allocate(16)
    references = [sys.getrefcount(each) for each in (buffers[0], buffers[0].address)]
    run(buffers)
    with pytest.raises(IndexError):
        run(buffers[:1])
    with pytest.raises(AttributeError, match="address"):
        run([buffers[0], None])
    assert [sys.getrefcount(each) for each in (buffers[0], buffers[0].address)] == references


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_steps_finish_before_the_next_starts(threads):
    count = counter(CpuBackend(threads=threads), 100)
    assert all(count(start) for start in range(5))


def test_several_python_threads_run_one_program():
    count = counter(CpuBackend(threads=3), 10)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(count, range(40)))


def test_workers_start_late_and_end_with_their_backend():
    before = set(threading.enumerate())
    backend = CpuBackend(threads=3)
    count = counter(backend, 1)
    assert set(threading.enumerate()) <= before
    assert count(0)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 2
    del backend, count
    gc.collect()
    for worker in workers:
        worker.join(60)
        assert not worker.is_alive()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_its_own_workers():
    script = f"""
import os, runpy, threading
module = runpy.run_path({__file__!r})
count = module["counter"](module["CpuBackend"](threads=3), 5)
assert count(0)
if (child := os.fork()) == 0:
    os._exit(0 if count(1) and threading.active_count() == 3 else 1)
print(os.waitpid(child, 0)[1], count(2))
"""
    assert python(script) == "0 True"


def test_the_pool_compiles_for_arm():
    target = named("neon")
    pool = dispatch.run_routine(target), dispatch.worker_routine(target), dispatch.stop_routine()
    for source in *pool, entry_routine():
        assert object_code(source, target)


def test_freed_blocks_are_reused_and_counted():
    backend = CpuBackend()
    buffer = backend.allocate(1_000_000)
    address, view = buffer.address, backend.offset(buffer, 64)
    del buffer
    assert backend.memory() == (1_000_000, 1_000_000, 0)
    del view
    assert backend.memory().used == 0
    assert backend.allocate(999_000).address == address
    assert all(backend.allocate(size).address % 64 == 0 for size in (0, 1, 100, 5000))


def test_the_cache_of_blocks_is_bounded():
    backend = CpuBackend()
    backend.allocator.cache_limit = 1 << 20
    for size in range(1, 1 << 21, 1 << 15):
        backend.allocate(size)
        assert backend.memory().cached <= 1 << 20


def test_memory_beyond_the_cache_is_given_back_at_once():
    backend = CpuBackend()
    backend.allocator.cache_limit = 1 << 20
    buffers = [backend.allocate(size) for size in [1 << 18] * 18 + [1 << 21]]
    blocks = [weakref.ref(buffer.data) for buffer in buffers]
    del buffers
    assert 0 < sum(len(block()) for block in blocks if block() is not None) <= 1 << 20


def test_threads_never_get_the_same_block():
    backend, interval = CpuBackend(), sys.getswitchinterval()
    backend.allocator.cache_limit = 1 << 12

    def work(mark):
        for i in range(3000):
            buffers = [backend.allocate(1 + (i + j) % 7 * 64) for j in range(3)]
            for buffer in buffers:
                buffer.data[0] = mark
            assert [buffer.data[0] for buffer in buffers] == [mark] * 3

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert backend.memory().used == 0


@pytest.mark.parametrize("size", [1 << 46, 1 << 70])
def test_an_absurd_size_raises(size):
    with pytest.raises(MemoryError, match="cannot allocate"):
        CpuBackend().allocate(size)


def test_object_code_comes_from_disk_unless_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("ADJOIN_CACHE", str(tmp_path))

    def compilations():
        jit = Jit(choose())
        assert jit.address(dispatch.stop_routine()) == jit.address(dispatch.stop_routine())
        return jit.compilations

    assert [compilations(), compilations()] == [1, 0]
    (entry,) = (tmp_path / "cpu").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [compilations(), compilations()] == [1, 0]


def test_generic_constants_need_no_new_code():
    backend, refs = CpuBackend(), (Ref(0, 0), Ref(1, 0))

    def link(amount, size):
        backend.link(Program((step(reverse_and_add(amount, size), *refs),), (4 * size,) * 2, True), {})
        return backend.jit.compilations

    assert link(3, 100) == link(-77, 123_457)


def test_settings_are_checked(monkeypatch):
    monkeypatch.setenv("ADJOIN_THREADS", "3")
    assert thread_count() == 3
    for name, value in (("ADJOIN_THREADS", "0"), ("ADJOIN_CPU_TARGET", "mmx")):
        monkeypatch.setenv(name, value)
        with pytest.raises(ValueError, match=name):
            CpuBackend()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        (
            "2:cpu,cpuacct:/gone",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            [1],
        ),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quotas(tmp_path, tmp_path / "membership")) == cores


@pytest.mark.parametrize(("group", "expected"), [("max", 5120), ("2048", 3072)])
def test_the_memory_limit_of_a_container(tmp_path, group, expected):
    files = {"proc/meminfo": "MemTotal: 4 kB\nSwapTotal: 1 kB", "proc/self/cgroup": "0::/job"}
    for name, text in {**files, "sys/fs/cgroup/job/memory.max": group}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (memory_limit(tmp_path), memory_limit(tmp_path / "elsewhere")) == (expected, None)


def test_blocks_that_pass_the_limit_together_are_refused():
    backend = CpuBackend()
    backend.allocator.limit = 1 << 20
    first = backend.allocate(600_000)
    with pytest.raises(MemoryError):
        backend.allocate(500_000)
    del first
    assert len(backend.allocate(500_000).data) >= 500_000
