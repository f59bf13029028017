"""What a backend promises about memory and threads, which the tests of ops would not show."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import adjoin as aj
from adjoin.backend import Backend, Buffer


def _bytes(backend: Backend, buffer: Buffer, size: int) -> list[int]:
    data = np.empty(size, np.uint8)
    backend.download(buffer, data)
    return [*map(int, data)]


def test_an_upload_changes_only_its_own_bytes(device: aj.Device) -> None:
    backend = device.backend
    buffer = backend.allocate(23)
    backend.upload(buffer, np.full(23, 9, np.uint8))
    backend.upload(backend.offset(buffer, 16), np.arange(5, dtype=np.uint8))
    assert _bytes(backend, buffer, 23) == [9] * 16 + [0, 1, 2, 3, 4, 9, 9]


def test_an_upload_takes_its_data_at_once(device: aj.Device) -> None:
    buffer, data = device.backend.allocate(64), np.full(64, 1, np.uint8)
    device.backend.upload(buffer, data)
    data[:] = 2
    assert _bytes(device.backend, buffer, 64) == [1] * 64


def test_an_offset_keeps_its_buffer_alive(device: aj.Device) -> None:
    backend = device.backend
    tails = []
    for fill in range(8):
        buffer = backend.allocate(64)
        backend.upload(buffer, np.full(64, fill, np.uint8))
        tails.append(backend.offset(buffer, 32))
        del buffer
    assert [_bytes(backend, tail, 32) for tail in tails] == [[fill] * 32 for fill in range(8)]


def test_memory_is_counted_and_freed(device: aj.Device) -> None:
    gc.collect()
    device.synchronize()
    size, before = 1 << 20, device.memory().used
    buffer = device.backend.allocate(size)
    assert device.memory().peak >= device.memory().used >= before + size
    del buffer
    device.synchronize()
    assert device.memory().used <= before


def test_work_outlives_the_buffers_that_core_drops() -> None:
    results = [aj.asarray(np.full(5, i, np.float32)) * 2 for i in range(20)]
    assert [each.tolist() for each in results] == [[2 * i] * 5 for i in range(20)]


def test_threads_may_run_one_program_at_once(device: aj.Device) -> None:
    def count(start: int) -> object:
        x = aj.asarray([start], device=device)
        for _ in range(100):
            x = x + 1
        return x.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(8))) == list(range(100, 108))
