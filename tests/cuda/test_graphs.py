"""Compiled programs: their order, their shared launches, and slots that move between runs."""

import numpy as np
import pytest

import adjoin as aj
from adjoin.backend import Access, Expr, Kernel, Program, Ref, Step, Store, call, const, dtypes
from adjoin.testing.reference import ReferenceBackend
from adjoin_cuda import codegen, schedule, staging, tasks

SIZE = 1000


def adding(count, number):
    """A kernel that stores the sum of `count` inputs and `number`."""
    total = const(number, dtypes.uint32)
    for buffer in range(count):
        total = call("add", total, Expr("load", dtypes.uint32, attr=Access(buffer, (1,))))
    return Kernel((SIZE,), (), (dtypes.uint32,) * (count + 1), (Store(Access(count, (1,)), total),))


def program_of(inputs):
    """Step i writes slot i + 1, from slot 0 and from the results of the steps `inputs[i]`."""
    steps = []
    for i, after in enumerate(inputs):
        refs = tuple(Ref(slot, 0) for slot in (0, *(earlier + 1 for earlier in after), i + 1))
        steps.append(
            Step(adding(len(refs) - 1, i % 3), refs, tuple(r.slot == i + 1 for r in refs), tuple(after), "")
        )
    return Program(tuple(steps), (4 * SIZE,) * (len(steps) + 1), generic=False)


def random_program(seed):
    rng = np.random.default_rng(seed)
    return program_of(
        [sorted(set(rng.integers(0, i, rng.integers(0, 3)).tolist())) if i else [] for i in range(80)]
    )


def arranged(program):
    return schedule.arrange(tasks.lower(program, codegen.Target(90, 132)))


def test_siblings_share_a_launch_and_implied_edges_go():
    found = arranged(program_of([[], [], [0, 1], [0, 2], [2], [2], [3, 4, 0]]))
    assert [(len(task.work), task.after) for task in found] == [
        (2, ()),
        (1, (0,)),
        (2, (1,)),
        (1, (1,)),
        (1, (2,)),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_arranging_keeps_every_dependency(seed):
    program = random_program(seed)
    finished_before = []  # for each task, the slots that its ancestors write
    written = []
    for task in arranged(program):
        ready = {0}.union(*(finished_before[earlier] | written[earlier] for earlier in task.after))
        refs, own = iter(task.buffers), set()
        for routine in task.work:
            *inputs, output = (next(refs).slot for _ in range(routine.fields.count("*")))
            assert ready.issuperset(inputs)
            own.add(output)
        finished_before.append(ready)
        written.append(own)
    assert sum(map(len, written)) == len(program.steps)


def test_only_slots_with_many_users_are_staged():
    program = program_of([[], [], [], [], [0, 1, 2, 3]])
    staged = staging.stage(program, fixed={1, 2, 3, 4})
    users = [[step.label for step in staged.steps if Ref(slot, 0) in step.buffers] for slot in (0, 5)]
    assert users == [["copy"], [""]]


def results(backend, program, moving, rounds):
    fixed = {slot: backend.allocate(size) for slot, size in enumerate(program.sizes) if slot not in moving}
    run = backend.link(program, fixed)
    given = [[backend.allocate(4 * SIZE) for _ in moving] for _ in range(rounds)]
    for i, buffers in enumerate(given):
        backend.upload(buffers[0], (np.arange(SIZE, dtype=np.uint32) * (i + 1)).view(np.uint8))
        run(buffers)
    found = np.empty((rounds, len(moving), 4 * SIZE), np.uint8)
    for rows, buffers in zip(found, given):
        for row, buffer in zip(rows, buffers):
            backend.download(buffer, row)
    return found


@pytest.mark.parametrize("seed", range(3))
def test_slots_may_move_while_earlier_runs_are_in_flight(cuda, seed):
    program, moving = random_program(seed), [0, *range(1, 81, 3)]
    np.testing.assert_array_equal(
        results(cuda, program, moving, 20), results(ReferenceBackend(), program, moving, 20)
    )


def test_a_library_sees_each_new_argument_and_result(card):
    weight = aj.ones((1024, 1024), device=card)
    product = aj.compile(lambda x: x @ weight)
    inputs = [aj.full((1024, 1024), float(i), device=card) for i in range(4)]
    for i, result in enumerate([product(x) for x in inputs]):
        np.testing.assert_array_equal(result.numpy(), 1024 * i)
