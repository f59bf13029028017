"""The native half of the thread pool: it runs a whole program, and shares each step's tasks out.

A step's tasks are dealt to the threads in consecutive ranges, so that a core tends to meet the data that it
wrote in the step before. A thread that finishes takes from the ranges of the others. The caller never waits
for a worker to arrive, only for those that joined to leave.
"""

from enum import IntEnum
from functools import cache

from adjoin_cpu.ir import BOOL, I32, I64, POINTER, VOID, Function, Int, Value, module
from adjoin_cpu.target import Target

SEAT_WORDS = 32
"""The pool is an array of words: one block of this size for itself, then one for each thread."""


class PoolWord(IntEnum):
    """Words that change at different times lie on different cache lines."""

    JOB = 0
    """A serial number in the high bits, and in the low ones how many threads may join, or 0."""
    INSIDE = 1
    STEP = 2
    SLOTS = 3
    BUSY = 8
    THREADS = 16
    """0 until the workers have been started."""
    STOP = 17
    ACQUIRE = 18
    RELEASE = 19
    YIELD = 20


class SeatWord(IntEnum):
    NEXT = 0
    END = 1
    SCRATCH = 16
    LOCK = 17
    ASLEEP = 18


class Status(IntEnum):
    DONE = 0
    BUSY = 1
    NOT_STARTED = 2


# A program is the pool's address, whether any step has several tasks, and its steps, ended by a 0.
# A step is its length in words, its kernel, its number of tasks, and its arguments.
PROGRAM_HEAD, STEP_HEAD = 2, 3

_TEAM_MASK = 0xFFFF
_SPINS, _YIELDS = 200, 3000


def _word(base: Value, index: int) -> Value:
    return base + 8 * index


def _seat(pool: Value, index: Int) -> Value:
    return pool + (index + 1) * (8 * SEAT_WORDS)


def _get(base: Value, index: int) -> Value:
    return base.code.emit(I64, f"load atomic i64, {_word(base, index)} seq_cst, align 8")


def _update(op: str, base: Value, index: int, value: Int) -> Value:
    """An atomic change. Returns the old value."""
    return base.code.emit(I64, f"atomicrmw {op} {_word(base, index)}, {base.code.value(value)} seq_cst")


def _pointer(base: Value, index: int) -> Value:
    return base.code.load(POINTER, _word(base, index))


def _wait(target: Target, pool: Value, rounds: Value) -> None:
    """One round of waiting. Yielding keeps a busy machine from running the waiter in place of the work."""
    code = pool.code
    for spinning in code.cases(rounds < _SPINS):
        if not spinning:
            code.call(_pointer(pool, PoolWord.YIELD), result=I32)
        elif target.is_x86:
            code.do(code.declare(VOID, "llvm.x86.sse2.pause"))
        else:
            hint = code.value(1, I32)
            code.do(code.declare(VOID, "llvm.aarch64.hint", hint).format(hint))


def _wake(pool: Value, team: Value) -> None:
    code = pool.code
    with code.loop(1, team) as index:
        seat = _seat(pool, index)
        with (
            code.when(_get(seat, SeatWord.ASLEEP) > 0),
            code.when(_update("xchg", seat, SeatWord.ASLEEP, 0) > 0),
        ):
            code.call(_pointer(pool, PoolWord.RELEASE), _pointer(seat, SeatWord.LOCK))


def _take_tasks() -> Function:
    """`take_tasks(pool, own seat, team)` returns when every task of the job has been taken."""
    code = Function(POINTER, I64, I64, name="take_tasks")
    pool, own, team = code.parameters
    step, slots = _pointer(pool, PoolWord.STEP), _pointer(pool, PoolWord.SLOTS)
    scratch = _pointer(_seat(pool, own), SeatWord.SCRATCH)
    code.store(0, scratch)
    with code.loop(own, own + team) as index:
        seat = _seat(pool, code.value(index) % team)
        with code.forever() as empty:
            end = code.load(I64, _word(seat, SeatWord.END))
            code.leave(empty, _get(seat, SeatWord.NEXT) > end - 1)
            task = _update("add", seat, SeatWord.NEXT, 1)
            code.leave(empty, task > end - 1)
            code.call(_pointer(step, 1), _word(step, STEP_HEAD), slots, task, scratch)
    return code


def _share(target: Target, take_tasks: Function) -> Function:
    """`share(pool, step, slots, team)` runs one step on several threads."""
    code = Function(POINTER, POINTER, POINTER, I64, name="share")
    pool, step, slots, team = code.parameters
    tasks = code.load(I64, _word(step, 2))
    with code.loop(0, team) as index:
        code.store(tasks * index // team, _word(_seat(pool, index), SeatWord.NEXT))
        code.store(tasks * (index + 1) // team, _word(_seat(pool, index), SeatWord.END))
    code.store(step, _word(pool, PoolWord.STEP))
    code.store(slots, _word(pool, PoolWord.SLOTS))
    _update("add", pool, PoolWord.JOB, team + (_TEAM_MASK + 1))
    _wake(pool, team)
    code.call(take_tasks, pool, 0, team)
    _update("sub", pool, PoolWord.JOB, team)
    rounds = code.variable(0)
    with code.forever() as finished:
        code.leave(finished, _get(pool, PoolWord.INSIDE).equals(0))
        _wait(target, pool, rounds.get())
        rounds.set(rounds.get() + 1)
    return code


def _steps(share: Function) -> Function:
    """`steps(program, slots, scratch, threads)`."""
    code = Function(POINTER, POINTER, POINTER, I64, name="steps")
    program, slots, scratch, threads = code.parameters
    current = code.variable(_word(program, PROGRAM_HEAD))
    with code.forever() as end:
        step = current.get()
        length = code.load(I64, step)
        code.leave(end, length.equals(0))
        tasks = code.load(I64, _word(step, 2))
        team = code.value(code.minimum(tasks, threads))
        for shared in code.cases(team > 1):
            if shared:
                code.call(share, _pointer(program, 0), step, slots, team)
                continue
            code.store(0, scratch)
            with code.loop(0, tasks) as task:
                code.call(_pointer(step, 1), _word(step, STEP_HEAD), slots, task, scratch)
        current.set(step + length * 8)
    return code


@cache
def run_routine(target: Target) -> str:
    """`run(program, slots, scratch)` gives a `Status`. Given a scratch it runs alone, else on the pool."""
    code = Function(POINTER, POINTER, POINTER, result=I32)
    program, slots, scratch = code.parameters
    take_tasks = _take_tasks()
    share = _share(target, take_tasks)
    steps = _steps(share)
    with code.when(code.emit(BOOL, f"icmp ne {scratch}, null")):
        code.call(steps, program, slots, scratch, 1)
        code.finish(Status.DONE)
    pool = _pointer(program, 0)
    threads = _get(pool, PoolWord.THREADS)
    with code.when(threads.equals(0) & (code.load(I64, _word(program, 1)) > 0)):
        code.finish(Status.NOT_STARTED)
    with code.when(_update("xchg", pool, PoolWord.BUSY, 1) > 0):
        code.finish(Status.BUSY)
    code.call(steps, program, slots, _pointer(_seat(pool, 0), SeatWord.SCRATCH), threads)
    code.do(f"store atomic i64 0, {_word(pool, PoolWord.BUSY)} release, align 8")
    code.finish(Status.DONE)
    return module(code, steps, share, take_tasks)


@cache
def worker_routine(target: Target) -> str:
    """`worker(pool, own seat)` serves jobs until the pool stops."""
    code = Function(POINTER, I64)
    pool, own = code.parameters
    take_tasks, seat = _take_tasks(), _seat(pool, own)
    served, rounds = code.variable(0), code.variable(0)

    def is_invited(job: Value) -> Value:
        return job.differs(served.get()) & ((job & _TEAM_MASK) > own)

    with code.forever() as stopped:
        code.leave(stopped, _get(pool, PoolWord.STOP) > 0)
        job = _get(pool, PoolWord.JOB)
        with code.when(is_invited(job)):
            # The job may have ended meanwhile. Once counted as inside, it cannot be replaced.
            _update("add", pool, PoolWord.INSIDE, 1)
            with code.when(_get(pool, PoolWord.JOB).equals(job)):
                code.call(take_tasks, pool, own, job & _TEAM_MASK)
            _update("sub", pool, PoolWord.INSIDE, 1)
            served.set(job)
            rounds.set(0)
        _wait(target, pool, rounds.get())
        rounds.set(rounds.get() + 1)
        with code.when(rounds.get() > _SPINS + _YIELDS):
            # Whoever clears the flag releases the lock, so a job that opens just now is not slept through.
            _update("xchg", seat, SeatWord.ASLEEP, 1)
            sleeps = code.variable(code.value(1, BOOL))
            with code.when(is_invited(_get(pool, PoolWord.JOB)) | (_get(pool, PoolWord.STOP) > 0)):
                sleeps.set(_update("xchg", seat, SeatWord.ASLEEP, 0).equals(0))
            with code.when(sleeps.get()):
                lock = _pointer(seat, SeatWord.LOCK)
                code.call(_pointer(pool, PoolWord.ACQUIRE), lock, code.value(1, I32), result=I32)
            rounds.set(0)
    return module(code, take_tasks)


@cache
def stop_routine() -> str:
    """`stop(pool)` makes the workers return."""
    code = Function(POINTER)
    (pool,) = code.parameters
    _update("xchg", pool, PoolWord.STOP, 1)
    _wake(pool, _get(pool, PoolWord.THREADS))
    return module(code)
