"""Generic programs: each step is launched by itself, at the least cost to the host."""

import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_void_p

from adjoin.backend import Program, Ref, Run
from adjoin_cuda import driver
from adjoin_cuda.codegen import Launch, assemble
from adjoin_cuda.codegen.code import MOST_BLOCKS
from adjoin_cuda.context import Context
from adjoin_cuda.memory import Buffer
from adjoin_cuda.tasks import LibraryCall, lower

_Start = Callable[[list[int]], object]


def link(context: Context, program: Program, fixed: Mapping[int, Buffer]) -> Run:
    tasks = lower(program, context.target)
    launches = {i: assemble(task.work) for i, task in enumerate(tasks) if isinstance(task.work, tuple)}
    functions = dict(zip(launches, context.functions(launches.values())))

    # The given buffers come first, then the fixed ones.
    order = sorted(range(len(program.sizes)), key=fixed.__contains__)
    constant = [fixed[slot] for slot in order if slot in fixed]
    steps = []
    for i, task in enumerate(tasks):
        refs = [Ref(order.index(slot), offset) for slot, offset in task.buffers]
        if isinstance(task.work, tuple):
            steps.append((_kernel(context, launches[i], functions[i], len(refs)), refs))
        else:
            steps.append((_library(context, task.work), refs))
    enter = context.enter

    def run(given: Sequence[Buffer]) -> None:
        enter()
        slots = [*given, *constant] if constant else given
        for start, refs in steps:
            start([slots[slot].address + offset for slot, offset in refs])

    return run


def _kernel(context: Context, launch: Launch, function: c_void_p, pointers: int) -> _Start:
    if launch.blocks > MOST_BLOCKS:  # not yet an error: most often its result will not fit the memory
        return lambda addresses: launch.check_grid()
    config = byref(
        driver.LaunchConfig((launch.blocks, 1, 1), (launch.threads, 1, 1), launch.shared, context.stream)
    )
    numbers = launch.numbers
    pack = struct.Struct(f"{pointers}Q").pack
    launch_kernel = driver.library().cuLaunchKernelEx

    def start(addresses: list[int]) -> None:
        # Each call packs its own arguments, so threads need no lock.
        if status := launch_kernel(config, function, byref(c_char_p(pack(*addresses) + numbers)), None):
            driver.check(status, f"launching {launch.source.name}")

    return start


def _library(context: Context, call: LibraryCall) -> _Start:
    stream = context.stream
    return lambda addresses: call(stream, addresses)
