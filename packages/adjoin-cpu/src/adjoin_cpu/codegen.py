"""Chooses the generator for each kind of work."""

from adjoin.backend import Kernel, Scatter
from adjoin_cpu.contraction import best_contraction
from adjoin_cpu.fast_paths import Routine
from adjoin_cpu.launch import Launch
from adjoin_cpu.layout import merged
from adjoin_cpu.loops import as_loops, loops_launch
from adjoin_cpu.product import product_launch
from adjoin_cpu.scatter import scatter_launch
from adjoin_cpu.schedule import TASK_CYCLES, schedule
from adjoin_cpu.target import Target
from adjoin_cpu.unrolling import FEW, unrolled


def generate(work: Kernel | Scatter | Routine, target: Target, generic: bool, threads: int = 1) -> Launch:
    if isinstance(work, Routine):
        return work.call(target)
    if isinstance(work, Scatter):
        return scatter_launch(work, target, generic)
    loops = as_loops(work)
    plan = schedule(loops, target, generic)
    dot = best_contraction(work, target, generic)
    # Tiles gain nothing where neither operand is used twice, as in a depthwise convolution.
    if dot and dot.cycles < plan.cycles and min(dot.height, dot.width) > FEW:
        return product_launch(dot, generic, threads)
    if dot and plan.vector is not None and plan.cycles > TASK_CYCLES:
        loops = merged(unrolled(loops, plan.vector, target, generic))
        plan = schedule(loops, target, generic)
    if dot and dot.cycles < plan.cycles:
        return product_launch(dot, generic, threads)
    return loops_launch(loops, plan, target, generic)
