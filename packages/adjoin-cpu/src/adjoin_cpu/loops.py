"""Elementwise kernels and reductions, as nests of loops with one vectorised axis."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

from adjoin.backend import REDUCTIONS, Access, Expr, Kernel, as_sum, identity
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import apply, from_memory, memory_type, register_type, to_memory
from adjoin_cpu.ir import DOUBLE, I64, Value, Variable, times
from adjoin_cpu.launch import SCRATCH_BYTES, STAGING_START, Box, KernelCode, Launch, Numbers, task_grid
from adjoin_cpu.layout import accesses, merged
from adjoin_cpu.outline import KEPT_BYTES, Outline, Staging, kept_step, outline
from adjoin_cpu.packing import fill_evenly
from adjoin_cpu.passes import Pass, factors, is_float_sum, passes
from adjoin_cpu.point import Place, Point
from adjoin_cpu.schedule import Schedule, task_blocks
from adjoin_cpu.target import CACHE_LINE, Target
from adjoin_cpu.transpose import transpose_routine
from adjoin_cpu.vectors import splat


def as_loops(kernel: Kernel) -> Kernel:
    """`kernel` with as few axes as possible, and a `dot` written as a sum."""
    return merged(kernel.rewritten(as_sum) if any(node.op == "dot" for node in kernel.reductions) else kernel)


def loops_launch(kernel: Kernel, plan: Schedule, target: Target, generic: bool) -> Launch:
    grid = task_grid(kernel.parallel, task_blocks(kernel, plan), plan.order[: len(kernel.parallel)])
    numbers = Numbers(generic)
    loops = outline(kernel, plan, grid, target, numbers)
    return numbers.launch(_written(loops, target, generic, len(numbers)), grid)


@lru_cache(maxsize=1024)
def _written(loops: Outline, target: Target, generic: bool, hidden: int) -> Launch:
    code = KernelCode(target, len(loops.kernel.buffers), generic, hidden)
    Nest(code, loops).emit()
    return code.launch()


class Nest:
    """The loops of a kernel over one task's `box`."""

    def __init__(self, code: KernelCode, loops: Outline) -> None:
        self.box = [*code.box(loops.grid), *((0, code.number(extent)) for extent in loops.kernel.reduced)]
        self.code, self.outline, self.plan = code, loops, loops.plan
        self.point = Point(code, loops.kernel, loops.plan)
        self.kernel = self.point.kernel
        self.blocks = (*(span.block for span in loops.grid), *loops.kernel.reduced)
        self._kept: dict[Expr, int] = {}

    def emit(self) -> None:
        parallel = self.plan.order[: len(self.kernel.parallel)]
        tile = len(parallel) - 2 if self.plan.staged else len(parallel)
        for _ in self._loops(parallel[:tile], self.box):
            for staging in self.outline.staging:
                self._stage(staging, *parallel[tile:])
            for _ in self._loops(parallel[tile:], self.box):
                self._parallel_point()

    def list_lines(self, table: Value, room: int, but: Access) -> Value:
        """Lists the cache lines that the task will stream through, and returns the end of the list."""
        code, point, along = self.code, self.point, self.plan.vector
        if along is None:
            return table
        indexed = {node.attr for node in self.kernel.nodes if node.op == "load" and node.args}
        end, (left, right) = code.variable(table), self.box[along]
        for access in dict.fromkeys(accesses(self.kernel)):
            if access == but or access in indexed or access.strides[along] != 1 or not all(access.strides):
                continue
            size = self.kernel.buffers[access.buffer].itemsize
            lines = ((right - left) * size + (CACHE_LINE - 1)) // CACHE_LINE
            for _ in self._loops([axis for axis in self.plan.order if axis != along], self.box):
                start = [left if axis == along else at for axis, at in enumerate(point.position)]
                first = code.convert("ptrtoint", point.address(point.place(access), start), I64)
                with code.when(end.get() + lines * 8 < table + room * 8):
                    fill_evenly(end.get(), first, CACHE_LINE, lines)
                    end.set(end.get() + lines * 8)
        return end.get()

    def _stage(self, staging: Staging, across: int, along: int) -> None:
        """Redirects a load to a transposed copy in the scratch."""
        access, start, pitch = staging
        code, point, size = self.code, self.point, self.kernel.buffers[access.buffer].itemsize
        (top, bottom), (left, right) = self.box[across], self.box[along]
        corner = [{across: top, along: left}.get(axis, at) for axis, at in enumerate(point.position)]
        source, copy, step = point.place(access), code.scratch + code.number(start), code.number(pitch)
        routine = code.routine(transpose_routine(code.target, size))
        first, sizes = point.address(source, corner), (bottom - top, right - left)
        code.call(routine, copy, step, first, source.strides[along], *sizes)
        strides = [{across: step, along: size}.get(axis, 0) for axis in range(len(corner))]
        point.places[access] = Place(code.pin(copy + (0 - times(top, step) - times(left, size))), strides)

    def _loops(self, axes: Sequence[int], box: Box) -> Iterator[None]:
        """Yields inside the loops over `axes`, once for each copy of the body."""
        if not axes:
            yield
            return
        code, point, axis, lanes = self.code, self.point, axes[0], self.plan.lanes
        begin, end = box[axis]
        if axis == self.plan.vector:
            for position, mask in vectors.strips(code, begin, end, lanes, self.outline.whole):
                point.position[axis], point.mask = position, mask
                yield from self._loops(axes[1:], box)
            point.mask = None
        elif self.blocks[axis] == 1:
            point.position[axis] = begin
            yield from self._loops(axes[1:], box)
        else:
            with code.loop(begin, end) as position:
                point.position[axis] = position
                yield from self._loops(axes[1:], box)
        point.position[axis] = 0

    def _parallel_point(self) -> None:
        kernel, most_kept = self.kernel, (SCRATCH_BYTES - STAGING_START) // KEPT_BYTES
        for each in passes(kernel, most_kept if self.outline.can_keep else 0):
            self._pass(each)
        stores = [store for store in kernel.stores if not kernel.at_every_point(store)]
        self.point.store(stores, self.point.evaluate([store.value for store in stores]))

    def _kept_address(self, node: Expr) -> Value:
        index = self._kept.setdefault(node, len(self._kept))
        row = self.code.scratch + (STAGING_START + index * KEPT_BYTES)
        return row + times(self.point.position[-1], kept_step(self.kernel, self.plan, node.dtype.itemsize))

    def _pass(self, work: Pass) -> None:
        code, lanes = self.code, self.plan.lanes
        axes = self.plan.order[len(self.kernel.parallel) :]
        across_lanes = self.plan.vector in axes
        starts = {
            node: splat(code.constant(identity(node.op, node.dtype)), lanes) for node in work.reductions
        }
        running = {node: code.variable(start) for node, start in starts.items()}
        long = self.outline.sum_block
        zeros = code.value(0, DOUBLE.times(lanes))
        totals = {node: code.variable(zeros) for node in work.reductions if long and is_float_sum(node)}

        for inner, box in self._sum_blocks(axes, *long) if long and totals else [(axes, self.box)]:
            for _ in self._loops(inner, box):
                self._visit(work, running, self.point.mask if across_lanes else None)
            for node, total in totals.items():
                block = code.convert("fpext", running[node].get(), DOUBLE)
                total.set(code.binary("fadd", total.get(), block))
                running[node].set(starts[node])

        for node in work.reductions:
            result = totals.get(node, running[node]).get()
            if across_lanes:
                result = vectors.fold_lanes(result, partial(_combine, node))
            self.point.given[node] = code.convert("fptrunc", result, register_type(node.dtype))

    def _visit(self, work: Pass, running: Mapping[Expr, Variable], mask: vectors.Mask) -> None:
        """One point of a pass. Only the lanes of `mask` hold terms."""
        code, lanes = self.code, self.plan.lanes
        reused = {}
        for node in work.reuses:
            kept = code.load(memory_type(node.dtype).times(lanes), self._kept_address(node))
            reused[node] = from_memory(kept, node.dtype)
        values = self.point.evaluate(work.roots, reused)
        for node, variable in running.items():
            before, terms = variable.get(), [values[term] for term in factors(node)]
            operands = [*terms, before] if len(terms) == 2 else [before, *terms]
            after = apply("mad" if len(terms) == 2 else REDUCTIONS[node.op], node.dtype, operands)
            variable.set(code.select(mask, after, before) if mask else after)
        for node in work.keeps:
            code.store(splat(to_memory(values[node], node.dtype), lanes), self._kept_address(node))
        self.point.store(work.stores, values)

    def _sum_blocks(self, axes: Sequence[int], cut: int, size: int) -> Iterator[tuple[Sequence[int], Box]]:
        """Yields inside loops that leave each lane one block of terms, and says which loops remain."""
        code, axis, box = self.code, axes[cut], list(self.box)
        end = self.box[axis][1]
        step, even = code.number(size), isinstance(end, int) and end % size == 0
        for _ in self._loops(axes[:cut], self.box):
            with code.loop(0, end, step) as begin:
                box[axis] = begin, begin + step if even else code.minimum(begin + step, end)
                yield axes[cut:], box


def _combine(reduction: Expr, a: Value, b: Value) -> Value:
    return apply(REDUCTIONS[reduction.op], reduction.dtype, [a, b])
