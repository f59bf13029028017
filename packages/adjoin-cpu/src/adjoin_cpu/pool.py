"""The Python half of the thread pool: its memory, its threads, and calls into it."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p

import numpy as np

from adjoin.backend import Run
from adjoin_cpu import dispatch
from adjoin_cpu.dispatch import SEAT_WORDS, STEP_HEAD, PoolWord, SeatWord, Status
from adjoin_cpu.entry import entry
from adjoin_cpu.jit import Jit
from adjoin_cpu.launch import SCRATCH_BYTES
from adjoin_cpu.memory import Block, Buffer, aligned_bytes

NativeStep = tuple[int, int, Sequence[int]]
"""A kernel's address, its number of tasks, and its arguments."""

# Workers sleep on the interpreter's own locks, which exist on every system and do not need the GIL.
_python = ctypes.pythonapi
_new_lock = CFUNCTYPE(c_void_p)(("PyThread_allocate_lock", _python))
_acquire = CFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", _python))
_release = CFUNCTYPE(None, c_void_p)(("PyThread_release_lock", _python))
_yield = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
_SYSTEM_CALLS = {PoolWord.ACQUIRE: _acquire, PoolWord.RELEASE: _release, PoolWord.YIELD: _yield}

_Worker = CFUNCTYPE(None, c_void_p, c_int64)
_Stopper = CFUNCTYPE(None, c_void_p)

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def _reset_pools() -> None:
    for pool in _pools:
        pool.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pools)


def _serve(worker: Callable[[int, int], None], state: Block, seat: int, scratch: Block) -> None:
    """A worker's thread. Its arguments keep the memory that it uses alive."""
    worker(state[0], seat)


class Pool:
    """Its threads start with the first step that has more than one task."""

    def __init__(self, jit: Jit, threads: int) -> None:
        self.jit, self.threads = jit, threads
        self._state = aligned_bytes((1 + threads) * SEAT_WORDS * 8, SEAT_WORDS * 8)
        self._words = self._state[1].view(np.int64).reshape(-1, SEAT_WORDS)
        self._scratch = aligned_bytes(SCRATCH_BYTES)
        self._spare_scratches: list[Block] = []
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        """Forgets all threads, as a forked child must."""
        self._starting = threading.Lock()
        self._words[:] = 0
        for word, function in _SYSTEM_CALLS.items():
            self._words[0, word] = ctypes.cast(function, c_void_p).value or 0
        self._words[1, SeatWord.SCRATCH] = self._scratch[0]

    def _start(self) -> None:
        """Also with no workers to start, so that a cache filled on one core has their code."""
        with self._starting:
            if self._words[0, PoolWord.THREADS]:
                return
            worker = _Worker(self.jit.address(dispatch.worker_routine(self.jit.target)))
            stop = _Stopper(self.jit.address(dispatch.stop_routine()))
            weakref.finalize(self, lambda state: stop(state[0]), self._state).atexit = False
            running = 1
            try:
                for seat in range(1, self.threads):
                    scratch, lock = aligned_bytes(SCRATCH_BYTES), _new_lock()
                    _acquire(lock, 1)
                    self._words[1 + seat, [SeatWord.SCRATCH, SeatWord.LOCK]] = scratch[0], lock
                    arguments, name = (worker, self._state, seat, scratch), f"adjoin-cpu-{seat}"
                    threading.Thread(target=_serve, args=arguments, name=name, daemon=True).start()
                    running += 1
            except RuntimeError:
                pass  # the system allows no more threads: work with those there are
            finally:
                self._words[0, PoolWord.THREADS] = running

    def prepare(self, steps: Sequence[NativeStep], buffers: int, fixed: Sequence[Buffer]) -> Run:
        """The function that runs `steps` in one native call. It keeps the `fixed` buffers alive.

        Slot 0 has the address 0, and the buffers given to the function follow it.
        """
        words = [self._state[0], any(tasks > 1 for _, tasks, _ in steps)]
        for kernel, tasks, arguments in steps:
            words += STEP_HEAD + len(arguments), kernel, tasks, *arguments
        program = np.array([*words, 0], np.int64).tobytes()
        native = entry(self.jit, program, buffers)

        def run(given: Sequence[Buffer], _alive: Sequence[Buffer] = fixed) -> None:
            while status := native(given):
                if status == Status.BUSY:
                    return self._run_alone(program, given)
                self._start()

        return run

    def _run_alone(self, program: bytes, given: Sequence[Buffer]) -> None:
        """While another thread has the pool, all cores are busy anyway: there is nothing to wait for."""
        try:
            scratch = self._spare_scratches.pop()
        except IndexError:
            scratch = aligned_bytes(SCRATCH_BYTES)
        entry(self.jit, program, len(given), scratch[0])(given)
        self._spare_scratches.append(scratch)
