"""The state that threads share through a device, and forking while they use it."""

import os
import subprocess
import sys
import threading

import pytest

import adjoin as aj


@pytest.mark.parametrize("use", [lambda i: aj.random.uniform(2), lambda i: aj.arange(4)[i]])
def test_a_compiled_function_takes_its_turn_at_the_generator_and_the_fault(use, device, monkeypatch):
    link, index, free = device.backend.link, aj.asarray([1]), []

    def try_lock():
        free.append(device.lock.acquire(blocking=False))
        if free[-1]:
            device.lock.release()

    def spying(program, fixed):
        def run(given):
            thread = threading.Thread(target=try_lock)
            thread.start()
            thread.join()
            inner(given)

        inner = link(program, fixed)
        return inner if program.generic else run

    monkeypatch.setattr(device.backend, "link", spying)
    for function in use, lambda i: i + 1:
        aj.compile(function)(index)
    assert free == [False, True]


FORK = """
import os, signal, threading
import adjoin as aj

device, held, done = aj.device("cpu"), threading.Event(), threading.Event()

def hold():
    with device.lock:
        held.set()
        done.wait()

threading.Thread(target=hold).start()
held.wait()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(aj.arange(4)[aj.random.randint(3, 4, ())].item())
done.set()
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_draws_does_not_hang():
    pytest.importorskip("adjoin_cpu")
    assert subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True).stdout == "3\n"
