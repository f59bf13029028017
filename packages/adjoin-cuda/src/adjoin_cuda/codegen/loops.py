"""Kernels without a product: elementwise ones, and reductions along rows or columns."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adjoin.backend import REDUCTIONS, DType, Expr, Integers, Kernel, Store, Sweep, dtypes, identity
from adjoin_cuda.codegen import layout as layouts
from adjoin_cuda.codegen import scalars
from adjoin_cuda.codegen.code import Code, Routine, Target, ceil_div, index_dtype
from adjoin_cuda.codegen.layout import Layout
from adjoin_cuda.codegen.point import Point, pack_type

_REGISTER_ELEMENTS = 32
"""The most elements of a row that a thread keeps from one pass to the next."""
_SHORT_WINDOW = 16
"""The longest reduction that a single thread does without a loop."""


class Visit(NamedTuple):
    """A point that a thread evaluates, and the condition that it lies inside the kernel."""

    point: Point
    inside: str | None = None


def generate(kernel: Kernel, target: Target, generic: bool) -> Routine:
    code = Code(kernel.buffers, generic, index_dtype(kernel))

    def emit(width: int) -> Emitter:
        emitter = Emitter(code, kernel, layouts.choose(kernel, target, width, generic))
        emitter.emit()
        return emitter

    axis, width = layouts.widest(kernel)
    if generic and width > 1:
        # Whether vectors fit depends on the sizes, so generic code holds both versions.
        flag = code.number(True, dtypes.bool)
        with code.when(flag):
            vector = emit(width)
        with code.block("else"):
            scalar = emit(1)
        fits = kernel.shape[axis] % width == 0 and not vector.point.misaligned
        code.arguments[flag] = fits, dtypes.bool
        chosen = vector if fits else scalar
    else:
        chosen = emit(layouts.fitting_width(kernel, target))
    kind = "rows" if chosen.layout.rows else "columns" if kernel.reduced else "map"
    return code.finish(kind, chosen.blocks, chosen.layout.threads, chosen.shared)


class Emitter:
    """Writes a kernel's body for one layout."""

    early_elements = 8
    """The most elements of a row for which a thread starts the loads of all sweeps at once."""

    def __init__(self, code: Code, kernel: Kernel, layout: Layout) -> None:
        self.code, self.kernel, self.layout = code, kernel, layout
        self.shared = 0
        self.first_reduced = len(kernel.parallel)
        # Along the layout's axis, positions are counted in vectors until a Point gets them.
        self.extents = [ceil_div(n, self._step(axis)) for axis, n in enumerate(kernel.shape)]
        self.chunks = math.prod(self.extents[self.first_reduced :])
        self.grid = self.extents[: self.first_reduced]
        self.repeats = layout.unroll if self.grid and not kernel.reduced else 1
        if self.repeats > 1:
            self.grid[0] = ceil_div(self.grid[0], self.repeats)
        self.blocks = ceil_div(math.prod(self.grid), layout.threads // layout.lanes)

    def emit(self) -> None:
        code, points, side_by_side = self.code, math.prod(self.grid), self.layout.threads // self.layout.lanes
        self.lane, slot, per_block = self.place_thread(side_by_side)
        flat = f"{scalars.ctype(code.unsigned)}(block) * {per_block} + {slot}"
        flat, self.inside = code.clamp(flat, points - 1, points % side_by_side == 0)
        self.start_at(self._unravel(flat))
        if self.kernel.reduced:
            self.emit_reductions()
        else:
            self.store(self._repeated(), self.kernel.stores)

    def start_at(self, start: list[str]) -> None:
        code, kernel, layout = self.code, self.kernel, self.layout
        self.start, positions = start, self._positions(start, 0)
        self.point = Point(code, kernel, Integers(kernel), positions, layout.axis, layout.width, code.generic)

    def _unravel(self, flat: str) -> list[str]:
        """Where a thread starts. In a transposition, neighbouring threads take the elements of one sector."""
        code, grid = self.code, list(self.grid)
        transposed = layouts.transposed_axis(self.kernel, self.layout)
        if transposed is None:
            return code.unravel(flat, grid)
        axis, run = transposed[0], math.gcd(grid[transposed[0]], transposed[1])
        grid[axis] //= run
        *start, within = code.unravel(flat, [*grid, run])
        start[axis] = code.let(code.index, f"{start[axis]} * {code.number(run)} + {within}")
        return start

    def _step(self, axis: int) -> int:
        return self.layout.width if axis == self.layout.axis else 1

    def _positions(self, counted: Sequence[str], first: int) -> dict[int, str]:
        return {
            axis: self.code.let(self.code.index, f"{at} * {self._step(axis)}")
            for axis, at in enumerate(counted, first)
        }

    def place_thread(self, side_by_side: int) -> tuple[str, str, str]:
        """The thread's lane, its point within the block, and the number of those."""
        code = self.code
        if not self.kernel.reduced:
            return "0u", "threadIdx.x", str(side_by_side)
        minor = code.number(self.layout.lanes if self.layout.rows else side_by_side, dtypes.uint32)
        low, high = code.let("u32", f"threadIdx.x % {minor}"), code.let("u32", f"threadIdx.x / {minor}")
        lane, slot = (low, high) if self.layout.rows else (high, low)
        return "0u" if self.layout.lanes == 1 and not code.generic else lane, slot, code.count(side_by_side)

    def _repeated(self) -> list[Visit]:
        """Points spread along the first axis. They share all that does not vary along it."""
        if self.repeats == 1:
            return [Visit(self.point)]
        visits = []
        for shift in range(0, self.repeats * self.grid[0], self.grid[0]):
            exact = shift + self.grid[0] <= self.extents[0]
            at, inside = self.code.clamp(
                f"{self.start[0]} + {self.code.count(shift)}", self.extents[0] - 1, exact
            )
            visits.append(Visit(self.point.moved(self._positions([at], 0)), inside))
        return visits

    def store(self, visits: Sequence[Visit], stores: Sequence[Store]) -> None:
        # The compiler cannot move a load above a store, so all loads come first.
        for visit in visits:
            visit.point.start_loads(store.value for store in stores)
        for visit in visits:
            for store in stores:
                visit.point.values(store.value)
        for visit in visits if stores else ():
            with self.code.when(self.inside, visit.inside):
                for store in stores:
                    visit.point.store(store)

    def emit_reductions(self) -> None:
        kernel, layout = self.kernel, self.layout
        trips = ceil_div(self.chunks, layout.lanes)
        short = trips * layout.width <= _REGISTER_ELEMENTS and trips <= 8
        short |= layout.lanes == 1 and not layout.rows and trips <= _SHORT_WINDOW
        kept = self.whole_row() if short and not self.code.generic else None

        passes = kernel.sweeps
        once = [store for store in kernel.stores if not kernel.at_every_point(store)]
        # Where registers are plenty, what later passes load need not be waited for again.
        if kept and trips * layout.width <= self.early_elements:
            for visit in kept:
                visit.point.start_loads(root for sweep in passes for root in sweep.roots)
        if layout.rows or layout.width <= 2:
            self.point.start_loads(store.value for store in once)
        for sweep in passes:
            totals = self._sweep(kept, sweep) if kept else self._loop(sweep)
            for node, total in zip(sweep.reductions, totals):
                self._share(node, total, everyone=sweep is not passes[-1])

        with self.code.when(f"{self.lane} == 0"):
            self.store([Visit(self.point)], once)

    def whole_row(self) -> list[Visit]:
        """All of this lane's share of the reduced axes."""
        chunks, lanes = self.chunks, self.layout.lanes
        ends = [
            self.code.clamp(f"{self.lane} + {n}", chunks - 1, n + lanes <= chunks)
            for n in range(0, chunks, lanes)
        ]
        return [Visit(self._enter(chunk), inside) for chunk, inside in ends]

    def _enter(self, chunk: str) -> Point:
        counted = self.code.unravel(chunk, self.extents[self.first_reduced :])
        return self.point.moved(self._positions(counted, self.first_reduced))

    def _sweep(self, visits: Sequence[Visit], sweep: Sweep) -> list[list[str]]:
        """Does a pass's work at `visits`, and returns the partial results of each of its reductions."""
        for visit in visits:
            visit.point.start_loads(sweep.roots)
        totals = []
        for node in sweep.reductions:
            terms = [self._terms(node, visit) for visit in visits]
            totals.append([self._tree(node, column) for column in zip(*terms)])
        self.store(visits, sweep.stores)
        return totals

    def _terms(self, node: Expr, visit: Visit) -> list[str]:
        terms = visit.point.each(node.args[0])
        terms = [self._tree(node, terms)] if self.layout.rows else terms[: self._results(node)]
        if visit.inside is None:
            return terms
        dtype = self.point.dtype(node)
        return [self.code.let(dtype, f"{visit.inside} ? {term} : {_neutral(node, dtype)}") for term in terms]

    def _results(self, node: Expr) -> int:
        return self.layout.width if self.layout.axis in self.kernel.axes[node] else 1

    def _tree(self, node: Expr, terms: Sequence[str]) -> str:
        if len(terms) == 1:
            return terms[0]
        half, dtype = len(terms) // 2, self.point.dtype(node)
        sides = [self._tree(node, terms[:half]), self._tree(node, terms[half:])]
        return self.code.let(dtype, scalars.apply(REDUCTIONS[node.op], dtype, sides))

    def _loop(self, sweep: Sweep) -> list[list[str]]:
        code, layout, chunks = self.code, self.layout, self.chunks
        self.point.prepare(sweep.roots, frozenset(range(self.first_reduced, len(self.extents))))
        # A long float32 sum drifts, so each step's few terms are added to a float64.
        kinds = [
            dtypes.float64 if node.op == "sum" and node.dtype.is_float else self.point.dtype(node)
            for node in sweep.reductions
        ]
        totals = [
            [code.let(kind, _neutral(node, kind)) for _ in range(self._results(node))]
            for node, kind in zip(sweep.reductions, kinds)
        ]
        chunk, lanes, end = code.let(code.unsigned, self.lane), code.count(layout.lanes), code.count(chunks)
        even = chunks % (layout.lanes * layout.unroll) == 0 and not code.generic
        for unroll in [layout.unroll] if even else [layout.unroll, 1]:
            code.add("#pragma unroll 1")
            with code.block(
                f"for (; {chunk} + {unroll - 1} * {lanes} < {end}; {chunk} += {unroll} * {lanes})"
            ):
                places = [f"{chunk} + {i} * {lanes}" for i in range(unroll)]
                visits = [Visit(self._enter(place)) for place in places]
                if layout.held:
                    self._hold(layout.held, dict(zip(places, visits)), sweep is self.kernel.sweeps[0])
                for node, kind, total, part in zip(
                    sweep.reductions, kinds, totals, self._sweep(visits, sweep)
                ):
                    for name, term in zip(total, part):
                        code.add(f"{name} = {scalars.apply(REDUCTIONS[node.op], kind, [name, term])};")
        return totals

    def _hold(self, load: Expr, visits: Mapping[str, Visit], is_first: bool) -> None:
        """The first sweep leaves a row in shared memory for the others, past where the lanes meet."""
        code, width, start = self.code, self.layout.width, 8 * self.layout.threads
        kind = scalars.ctype(load.dtype)
        self.shared = max(self.shared, start + self.chunks * width * load.dtype.itemsize)
        loaded = [visit.point.values(load) if is_first else None for visit in visits.values()]
        for (chunk, visit), values in zip(visits.items(), loaded):
            address = f"({kind}*)(scratch + {start}) + ({chunk}) * {width}"
            if values:
                code.add(f"store_pack({address}, {pack_type(load.dtype, width)}{{{{{', '.join(values)}}}}});")
            else:
                pack = code.let("auto", f"load_pack<{kind}, {width}>({address})")
                visit.point.known[load] = [f"{pack}.at[{i}]" for i in range(width)]

    def _share(self, node: Expr, totals: list[str], everyone: bool) -> None:
        """Combines the lanes' partial results, which makes `node` known."""
        code, layout, dtype = self.code, self.layout, self.point.dtype(node)
        kind, name = scalars.ctype(dtype), code.name()
        code.add(f"{kind} {name}[] = {{{', '.join(f'{kind}({total})' for total in totals)}}};")
        self.point.known[node] = [f"{name}[{i}]" for i in range(len(totals))]
        if layout.lanes == 1 and not code.generic:
            return
        if layout.rows:
            step, span = "1", code.number(layout.lanes, dtypes.uint32)
        else:
            step, span = code.number(layout.threads // layout.lanes, dtypes.uint32), str(layout.threads)
        formula = scalars.apply(REDUCTIONS[node.op], dtype, ["x", "y"])
        combine = f"[]({kind} x, {kind} y) {{ return {kind}({formula}); }}"
        code.add(f"across_lanes({name}, {step}, {span}, {layout.threads}, {int(everyone)}, {combine});")
        self.shared = max(self.shared, len(totals) * layout.threads * dtype.itemsize)


def _neutral(node: Expr, dtype: DType) -> str:
    return scalars.literal(identity(node.op, dtype).attr, dtype)
