"""Running out of memory, Ctrl-C and a kill lose nothing, and long runs do not grow."""

import contextlib
import gc
import inspect
import itertools
import os
import signal
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.backend import NoRoomError
from adjoin.core.modes import modes

STEPS = int(os.environ.get("ADJOIN_TEST_STEPS", "400"))


class Trainer:
    """A step with two groups, statistics, random numbers and rebound state."""

    def __init__(self, compiled, width=4):
        aj.device().seed(0)
        self.model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.2))
        self.opt = optim.Adam([{"params": layer.parameters()} for layer in self.model[:2]], lr=0.1)
        self.average = aj.zeros(())
        self.step = aj.compile(self._step) if compiled else self._step

    def _step(self, x):
        loss = aj.tanh(self.model(x)).var()
        self.opt.step(loss.backward(), max_norm=1.0)
        self.average = 0.5 * self.average + loss.detach()
        return loss

    def learned(self):
        moments = [x for state in self.opt.state_dict()["state"].values() for x in state.values()]
        return [x.numpy().tobytes() for x in (*self.model.parameters(), *moments)]

    def state(self):
        rest = *self.model.buffers(), self.average, aj.device().rng_state()
        return self.learned() + [x.numpy().tobytes() for x in rest]


def batch(size, width=4):
    return aj.asarray(np.random.default_rng(size).standard_normal((size, width), "f4"))


# Running out of memory


@pytest.fixture
def limit(device, monkeypatch):
    """`limit(size)` leaves the device that many more bytes."""
    allocate = device.backend.allocate

    def set_limit(size):
        gc.collect()
        with contextlib.suppress(MemoryError):
            aj.zeros(2**50)  # frees what earlier tests have left
        total = device.memory().used + size

        def limited(size):
            if device.memory().used + size > total:
                raise MemoryError
            return allocate(size)

        monkeypatch.setattr(device.backend, "allocate", limited)

    return set_limit


@pytest.mark.parametrize("compiled", [False, True])
def test_a_smaller_batch_works_after_running_out(compiled, limit):
    expected = Trainer(compiled, 64)
    expected.step(batch(8, 64))
    expected, trainer, large = expected.state(), Trainer(compiled, 64), batch(2**14, 64)
    limit(2**21)
    message = r"out of memory: [\d,]+ bytes were asked for, with [\d,]+ in use and [\d,]+ cached"
    with pytest.raises(MemoryError, match=message):
        trainer.step(large)
    trainer.step(batch(8, 64))
    assert trainer.state() == expected


def test_an_update_that_runs_out_changes_no_group(limit):
    small, large = nn.Parameter(aj.zeros(4)), nn.Parameter(aj.zeros(2**18))
    opt = optim.SGD([{"params": [small]}, {"params": [large]}], lr=1)
    grads, held = (small.sum() + large.sum()).backward(), large.detach()
    limit(2**19)
    with pytest.raises(MemoryError):
        opt.step(grads)
    assert not small.any()
    del held  # the update can now be made in place
    opt.step(grads)
    assert (small[0].item(), large[0].item()) == (-1, -1)


def test_scratch_memory_and_cycles_are_freed_before_giving_up(limit, device):
    x = aj.ones((512, 512))
    f = aj.compile(lambda x: (x @ x @ x)[0].sum() + (x @ x @ x).max())
    limit(2**26)
    before = device.memory().used
    expected = f(x).item()
    assert device.memory().used - before >= 2**20
    cycle = [aj.zeros(2**22)]
    cycle.append(cycle)
    del cycle
    assert not aj.zeros(2**26 - 2**19, dtype=aj.bool)[-1]
    assert (f(x).item(), f.traces) == (expected, 1)


@pytest.mark.parametrize("needed", [2**19, 2**23])
def test_memory_that_a_backend_takes_for_a_program(needed, limit, device, monkeypatch):
    x, link, held = aj.ones((512, 512)), device.backend.link, []

    def taking(program, fixed):
        try:
            held.append(device.backend.allocate(needed))
        except MemoryError:
            raise NoRoomError(f"{needed:,} bytes were asked for") from None
        return link(program, fixed)

    limit(2**22)
    cycle = [aj.zeros(2**22 - 2**18, dtype=aj.bool)]
    cycle.append(cycle)
    del cycle
    monkeypatch.setattr(device.backend, "link", taking)
    f = aj.compile(lambda x: x[0, :2] + 1)
    if needed < 2**22:
        result = f(x)
        monkeypatch.undo()
        assert result.tolist() == [2, 2]
    else:
        with pytest.raises(
            MemoryError, match=r"out of memory: 8,388,608 bytes were asked for, with .* in use"
        ):
            f(x)


# Ctrl-C


def interrupted(function, moment):
    """Sends Ctrl-C at the `moment`th place where Python would notice it. Gives how many places there were."""
    count = 0

    def tick(frame, event, _):
        nonlocal count
        # In the callback of a weak table, Python only prints the interruption.
        names = {each.f_code.co_name for each in (frame, frame.f_back, frame.f_back.f_back)}
        # So it does in closing an unfinished generator, which looks like any other call of it.
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return
        if names.isdisjoint(["remove", "_remove"]) and frame.f_back is not here:
            count += 1
            if count == moment:
                signal.raise_signal(signal.SIGINT)

    def after_c_call(frame, event, called):
        # Python 3.14 enters a lock by a plain call, and no `with` can guard against a Ctrl-C just after it.
        if event == "c_return" and frame is not here and called.__name__ != "__enter__":
            tick(frame, event, called)

    here, handler = sys._getframe(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.settrace(tick)
        sys.setprofile(after_c_call)
        function()
        assert not 0 < moment <= count, "the interruption was lost"
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        sys.settrace(None)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    return count


def moments(function, count):
    return np.linspace(1, interrupted(function, 0), count).astype(int).tolist()


def test_ctrl_c_leaves_a_compiled_step_whole(device):
    trainer, twin, x = Trainer(True), Trainer(True), batch(8)
    history = [twin.state()]
    for _ in range(63):
        twin.step(x)
        history.append(twin.state())
    device.seed(0)
    trainer, done = Trainer(True), [2]
    trainer.step(x)
    for moment in moments(lambda: trainer.step(x), 60):
        interrupted(lambda: trainer.step(x), moment)
        done.append(history.index(trainer.state()))
    assert set(np.diff(done)) == {0, 1}


def test_ctrl_c_while_tracing_leaves_all_or_nothing():
    x, trainer, before = batch(8), Trainer(True), dict(vars(modes))
    first = trainer.state()
    trainer.step(x)
    second, trainer = trainer.state(), Trainer(True)
    for moment in moments(partial(trainer.step, x), 8):
        trainer = Trainer(True)
        interrupted(partial(trainer.step, x), moment)
        assert (vars(modes), gc.isenabled()) == (before, True)
        if trainer.state() == first:
            trainer.step(x)
        assert trainer.state() == second


def test_ctrl_c_leaves_an_eager_update_whole():
    trainer, x, before = Trainer(False), batch(8), dict(vars(modes))
    trainer.step(x)
    stepped = set()
    for moment in moments(lambda: trainer.step(x), 150):
        old = trainer.learned()
        interrupted(lambda: trainer.step(x), moment)
        counts = [state["step"].item() for state in trainer.opt.state_dict()["state"].values()]
        assert vars(modes) == before and len(set(counts)) == 1
        stepped.add(trainer.learned() != old)
    assert stepped == {False, True}


def test_ctrl_c_never_leaves_a_mode_set():
    def blocks():
        with aj.no_grad(), aj.autocast(aj.bfloat16):
            pass

    for moment in range(1, interrupted(blocks, 0) + 1):
        interrupted(blocks, moment)
        assert (modes.grad, modes.autocast) == (True, None)


def interrupt_everywhere(function, check):
    """Runs `function` with a Ctrl-C at each place in turn, and `check` after each."""
    function()
    for moment in range(1, interrupted(function, 0) + 1):
        function()  # so that each run starts alike
        interrupted(function, moment)
        check()


def test_ctrl_c_is_never_lost_as_buffers_die_and_the_count_stays_right(device):
    def work():
        buffers = [device.backend.allocate(size) for size in (12, 12, 4000)]
        view = device.backend.offset(buffers.pop(), 16)
        del buffers, view
        device.backend.allocate(12)

    def check():
        assert device.memory().used == before

    gc.collect()
    before = device.memory().used
    interrupt_everywhere(work, check)


def test_ctrl_c_never_leaves_memory_marked_as_lent(device):
    def check():
        assert not x._value.is_shared

    if device.backend.sharing is None:
        pytest.skip(f"{device} cannot share its memory")
    x = aj.ones(3)
    interrupt_everywhere(lambda: bool(x.__dlpack__()), check)


def test_ctrl_c_leaves_the_count_of_a_card_right(monkeypatch):
    def check():
        assert pool.memory()[:2] == (8, 124)

    chunks = SimpleNamespace(malloc=lambda size: SimpleNamespace(ptr=0), free_bytes=int)
    cupy = SimpleNamespace(memory=SimpleNamespace(SingleDeviceMemoryPool=lambda reserve: chunks))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cupy))
    pool = pytest.importorskip("adjoin_cuda.memory").Pool(SimpleNamespace(forked=False))
    _held = pool.allocate(8)
    interrupt_everywhere(lambda: len([pool.allocate(100), pool.allocate(16)]), check)


class SharingCard:
    """CUDA's sharing, over a driver that notes its calls. Like the real ones, they run no bytecode."""

    def __init__(self, monkeypatch):
        module, self.calls = pytest.importorskip("adjoin_cuda.sharing"), []
        names = {"CtxPushCurrent_v2": "push", "StreamSynchronize": "stream", "CtxPopCurrent_v2": "pop"}
        library = SimpleNamespace(cuCtxSynchronize=partial(self.calls.append, "all"))
        for name, call in names.items():
            setattr(library, f"cu{name}", self.noting(call))
        monkeypatch.setattr(module, "driver", SimpleNamespace(create=str, library=lambda: library))
        self.context = SimpleNamespace(enter=int, forked=False, stream=1, capture_lock=threading.Lock())
        self.sharing = module.CudaSharing(self.context, 0)

    def noting(self, call):
        return partial(next, map(self.calls.append, itertools.repeat(call)))

    def share(self, lent):
        owner = set()
        self.reference = weakref.ref(owner, self.noting("free"))
        if lent:
            return self.sharing.lend(SimpleNamespace(address=0), -1, owner)
        return self.sharing.borrow(0, 4, owner)


@pytest.mark.parametrize("lent", [False, True])
def test_ctrl_c_never_cuts_short_the_wait_for_shared_memory(lent, monkeypatch):
    def check():
        assert "push" not in card.calls or card.calls == expected
        assert not card.context.capture_lock.locked()

    def work():
        card.calls.clear()
        card.share(lent)

    card, expected = SharingCard(monkeypatch), ["push", "stream", *["all"] * lent, "pop", "free"]
    work()
    assert card.calls == expected
    interrupt_everywhere(work, check)


def test_shared_memory_outlasts_a_capture_and_is_left_alone_in_a_child(monkeypatch):
    card = SharingCard(monkeypatch)
    with card.context.capture_lock:
        card.share(lent=False)
    _first = card.reference
    assert card.calls == []
    card.share(lent=False)
    assert card.calls == ["push", "stream", "all", "pop", "free", "free"]
    card.context.forked = True
    card.share(lent=True)
    assert len(card.calls) == 6 and not card.context.capture_lock.locked()


# A kill


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_run_that_is_killed_in_an_epoch_resumes_bit_for_bit(device_name, tmp_path):
    def run(name, kill_at):
        script = Path(__file__).with_name("resumable_run.py")
        return subprocess.run([sys.executable, script, device_name, tmp_path / name, str(kill_at)]).returncode

    assert [run("whole", 0), run("broken", 11), run("broken", 0)] == [0, -signal.SIGKILL, 0]
    assert len(aj.load(tmp_path / "whole")["losses"]) == 21
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "broken").read_bytes()


# Long runs


@pytest.mark.parametrize("compiled", [False, True])
def test_memory_stays_flat_with_changing_batch_sizes(compiled, device):
    trainer, batches = Trainer(compiled), [batch(size) for size in (8, 3, 17, 5)]

    def run(steps):
        for i in range(steps):
            trainer.opt.lr = 1 / (1000 + i)
            loss = trainer.step(batches[i % 4][:])
        assert np.isfinite(loss.item())
        used, _, cached = device.memory()
        assert gc.collect() == 0  # it also empties the lists of free objects, which would count
        return used + cached, sys.getallocatedblocks()

    for x in batches * 2:
        trainer.step(x)
    gc.collect()
    gc.disable()
    try:
        before, after = run(100), run(STEPS)
    finally:
        gc.enable()
    assert after[0] <= before[0]
    assert after[1] - before[1] < 200
