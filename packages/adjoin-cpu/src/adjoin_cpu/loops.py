"""Elementwise kernels and reductions, as nests of loops with one vectorised axis."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from adjoin.backend import REDUCTIONS, Access, Expr, Kernel, Store, call, cast, identity
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import apply, register_type
from adjoin_cpu.ir import DOUBLE, Int, Value, round_up, times
from adjoin_cpu.launch import SCRATCH_BYTES, STAGING_START, Box, KernelCode, Launch
from adjoin_cpu.layout import merged, rewritten
from adjoin_cpu.point import Place, Point
from adjoin_cpu.schedule import Schedule, task_blocks
from adjoin_cpu.target import Target
from adjoin_cpu.transpose import TRANSPOSE_PADDING, transpose_routine

_SUM_BLOCK = 32
"""How many terms a lane adds in their own precision, before their sum joins a float64 total."""


def as_loops(kernel: Kernel) -> Kernel:
    """`kernel` with as few axes as possible, and a `dot` written as a sum."""

    def rule(node: Expr) -> Expr | None:
        if node.op != "dot":
            return None
        return Expr("sum", node.dtype, (call("mul", *(cast(arg, node.dtype) for arg in node.args)),))

    return merged(rewritten(kernel, rule))


def loops_launch(kernel: Kernel, plan: Schedule, target: Target, generic: bool) -> Launch:
    blocks = task_blocks(kernel, plan)
    code = KernelCode(target, len(kernel.buffers), generic)
    Nest(code, kernel, plan, blocks, code.task_box(kernel.parallel, blocks, plan.order[: len(blocks)])).emit()
    return code.launch()


def _is_float_sum(node: Expr) -> bool:
    return node.op == "sum" and node.dtype.is_float


def _factors(reduction: Expr) -> Sequence[Expr]:
    """What to evaluate for one term: the two factors if a multiply-add takes them, else the term."""
    term = reduction.args[0]
    return term.args if _is_float_sum(reduction) and term.op == "mul" else [term]


class Nest:
    """The loops of a kernel over one task's `box`, which is at most `blocks` large."""

    def __init__(
        self, code: KernelCode, kernel: Kernel, plan: Schedule, blocks: Sequence[int], box: Box
    ) -> None:
        self.code, self.plan, self.point = code, plan, Point(code, kernel, plan)
        self.kernel = self.point.kernel
        self.blocks = (*blocks, *kernel.reduced)
        self.box = [*box, *((0, code.number(extent)) for extent in kernel.reduced)]

    def emit(self) -> None:
        parallel = self.plan.order[: len(self.kernel.parallel)]
        tile = len(parallel) - 2 if self.plan.staged else len(parallel)
        for _ in self._loops(parallel[:tile], self.box):
            start = STAGING_START
            for access in self.plan.staged:
                start = self._stage(access, start, *parallel[tile:])
            for _ in self._loops(parallel[tile:], self.box):
                self._parallel_point()

    def _stage(self, access: Access, start: int, across: int, along: int) -> int:
        """Redirects `access` to a transposed copy at `start` in the scratch. Returns where that ends."""
        code, point, size = self.code, self.point, self.kernel.buffers[access.buffer].itemsize
        pitch = round_up(self.blocks[along], TRANSPOSE_PADDING) * size
        end = start + round_up(self.blocks[across], TRANSPOSE_PADDING) * pitch
        if end > SCRATCH_BYTES:
            return start
        (top, bottom), (left, right) = self.box[across], self.box[along]
        corner = [{across: top, along: left}.get(axis, at) for axis, at in enumerate(point.position)]
        source, copy, step = point.place(access), code.scratch + code.number(start), code.number(pitch)
        routine = code.routine(transpose_routine(code.target, size))
        code.call(
            routine,
            copy,
            step,
            point.address(source, corner),
            source.strides[along],
            bottom - top,
            right - left,
        )
        strides = [{across: step, along: size}.get(axis, 0) for axis in range(len(corner))]
        point.places[access] = Place(code.pin(copy + (0 - times(top, step) - times(left, size))), strides)
        return end

    def _loops(self, axes: Sequence[int], box: Box) -> Iterator[None]:
        """Yields inside the loops over `axes`, once for each copy of the body."""
        if not axes:
            yield
            return
        code, point, axis, lanes = self.code, self.point, axes[0], self.plan.lanes
        begin, end = box[axis]
        if axis == self.plan.vector:
            whole = not code.generic and self.kernel.shape[axis] % lanes == self.blocks[axis] % lanes == 0
            for point.position[axis], point.mask in vectors.strips(
                code, code.target, begin, end, lanes, whole
            ):
                yield from self._loops(axes[1:], box)
            point.mask = None
        elif self.blocks[axis] == 1 and not code.generic:
            point.position[axis] = begin
            yield from self._loops(axes[1:], box)
        else:
            with code.loop(begin, end) as point.position[axis]:
                yield from self._loops(axes[1:], box)
        point.position[axis] = 0

    def _parallel_point(self) -> None:
        """A pass over the reduced axes for each level of reductions, with the stores that are ready."""
        kernel = self.kernel
        level: dict[Expr, int] = {}
        for node in kernel.nodes:
            level[node] = max((level[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
        for done in range(max(level.values()) + 1):
            reductions = [node for node in kernel.reductions if level[node] == done + 1]
            stores = [s for s in kernel.stores if kernel.at_every_point(s) and level[s.value] == done]
            if reductions or stores:
                self._pass(reductions, stores)
        stores = [store for store in kernel.stores if not kernel.at_every_point(store)]
        self.point.store(stores, self.point.evaluate([store.value for store in stores]))

    def _pass(self, reductions: Sequence[Expr], stores: Sequence[Store]) -> None:
        code, point, lanes = self.code, self.point, self.plan.lanes
        axes = self.plan.order[len(self.kernel.parallel) :]
        across_lanes = self.plan.vector in axes
        starts = {
            node: vectors.splat(code.constant(identity(node.op, node.dtype)), lanes) for node in reductions
        }
        running = {node: code.variable(start) for node, start in starts.items()}
        long = code.generic or math.prod(self.kernel.reduced) > _SUM_BLOCK * (lanes if across_lanes else 1)
        totals = {
            node: code.variable(code.value(0, DOUBLE.times(lanes)))
            for node in reductions
            if long and _is_float_sum(node)
        }
        roots = [store.value for store in stores] + [term for node in reductions for term in _factors(node)]

        for inner, box in self._sum_blocks(axes) if totals and axes else [(axes, self.box)]:
            for _ in self._loops(inner, box):
                values = dict(zip(roots, point.evaluate(roots)))
                for node, variable in running.items():
                    before, terms = variable.get(), [values[term] for term in _factors(node)]
                    if len(terms) == 2:
                        after = apply("mad", node.dtype, [*terms, before])
                    else:
                        after = _combine(node, before, terms[0])
                    variable.set(
                        code.select(point.mask, after, before) if across_lanes and point.mask else after
                    )
                point.store(stores, [values[store.value] for store in stores])
            for node, total in totals.items():
                total.set(
                    code.binary("fadd", total.get(), code.convert("fpext", running[node].get(), DOUBLE))
                )
                running[node].set(starts[node])

        for node in reductions:
            result = totals.get(node, running[node]).get()
            if across_lanes:
                result = vectors.fold_lanes(result, partial(_combine, node))
            point.given[node] = code.convert("fptrunc", result, register_type(node.dtype))

    def _sum_blocks(self, axes: Sequence[int]) -> Iterator[tuple[Sequence[int], Box]]:
        """Yields inside loops that leave each lane one block of terms, and says which loops remain."""
        code, lanes = self.code, self.plan.lanes
        cut, steps = len(axes) - 1, 1
        while cut and not code.generic:
            extent = self.kernel.shape[axes[cut]]
            inside = steps * (round_up(extent, lanes) // lanes if axes[cut] == self.plan.vector else extent)
            if inside > _SUM_BLOCK:
                break
            cut, steps = cut - 1, inside
        axis, box = axes[cut], list(self.box)
        size, end = _SUM_BLOCK // steps * (lanes if axis == self.plan.vector else 1), self.box[axis][1]
        for _ in self._loops(axes[:cut], self.box):
            with code.loop(0, end, size) as begin:
                stop: Int = begin + size
                box[axis] = (
                    begin,
                    stop if isinstance(end, int) and end % size == 0 else code.minimum(stop, end),
                )
                yield axes[cut:], box


def _combine(reduction: Expr, a: Value, b: Value) -> Value:
    return apply(REDUCTIONS[reduction.op], reduction.dtype, [a, b])
