"""The device's one queue. Dispatches gather in an open command buffer, so that they share a submission."""

import os
import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray

_WORD = 4
_BATCH = 64
"""How many eager dispatches may wait for their submission."""
_MOST_SUBMISSIONS, _MOST_STAGED = 256, 256 << 20
"""How far the host may run ahead. Each submission and each byte written holds memory until it is done."""
_PIECE = 64 << 20


class Dispatch(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    bindings: wgpu.GPUBindGroup
    grid: tuple[int, int]


class Queue:
    def __init__(self, device: wgpu.GPUDevice) -> None:
        self.device = device
        self.submissions = 0
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._waiting: list[Dispatch] = []
        self._awaited = self._staged = 0

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "webgpu does not work in a process forked from one that had opened it; "
                "start processes with the method 'spawn' or 'forkserver'"
            )

    def dispatch(self, dispatches: Iterable[Dispatch], at_once: bool) -> None:
        """All of `dispatches` go into the same command buffer."""
        with self._lock:
            self._waiting += dispatches
            if at_once or len(self._waiting) >= _BATCH:
                self._submit()

    def write(self, block: wgpu.GPUBuffer, start: int, data: NDArray[np.uint8], keep_rest: bool) -> None:
        """WebGPU copies whole words. `keep_rest` says that what follows `data` in its last word matters."""
        self.check_process()
        whole, rest = len(data) // _WORD * _WORD, -len(data) % _WORD
        with self._lock:
            self._submit()  # a write overtakes what has not been submitted
            for at in range(0, whole, _PIECE):
                self._write_words(block, start + at, data[at : min(at + _PIECE, whole)])
            if rest:
                after = self.read(block, start + len(data), rest) if keep_rest else np.zeros(rest, np.uint8)
                self._write_words(block, start + whole, np.concatenate([data[whole:], after]))

    def _write_words(self, block: wgpu.GPUBuffer, start: int, data: NDArray[np.uint8]) -> None:
        self.device.queue.write_buffer(block, start, data)
        self._staged += max(len(data), _MOST_STAGED // 4096)
        if self._staged >= _MOST_STAGED:
            self.synchronize()

    def read(self, block: wgpu.GPUBuffer, start: int, size: int) -> NDArray[np.uint8]:
        self.check_process()
        skip = start % _WORD
        with self._lock:
            self._submit()
            words = self.device.queue.read_buffer(block, start - skip, -(-(skip + size) // _WORD) * _WORD)
            self._awaited, self._staged = self.submissions, 0
        return np.frombuffer(words, np.uint8, size, skip)

    def synchronize(self) -> None:
        self.check_process()
        with self._lock:
            self._submit()
            if self._staged:
                self.device.queue.submit([])  # writes start with the next submission
            self.device.queue.on_submitted_work_done_sync()
            self._awaited, self._staged = self.submissions, 0

    def _submit(self) -> None:
        if not self._waiting:
            return
        encoder = self.device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, bindings, grid in self._waiting:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(*grid)
        compute.end()
        commands = encoder.finish()
        self._waiting = []  # only now, so that an interrupt while encoding loses no work
        self.device.queue.submit([commands])
        self.submissions += 1
        if self.submissions - self._awaited >= _MOST_SUBMISSIONS:
            self.synchronize()
