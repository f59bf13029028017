"""Kernels without a product: elementwise ones, and reductions along rows or columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from adjoin.backend import REDUCTIONS, DType, Expr, Kernel, Store, dtypes, identity
from adjoin_cuda.codegen import layout as layouts
from adjoin_cuda.codegen import scalars
from adjoin_cuda.codegen.code import Code, Routine, Target, ceil_div, index_dtype
from adjoin_cuda.codegen.integers import Integers
from adjoin_cuda.codegen.layout import Layout
from adjoin_cuda.codegen.point import Point

_REGISTER_ELEMENTS = 32
"""The most elements of a row that a thread keeps from one pass to the next."""
_EARLY_ELEMENTS = 8
_SHORT_WINDOW = 16
"""The longest reduction that a single thread does without a loop."""


class _Visit(NamedTuple):
    """A point that a thread evaluates, and the condition that it lies inside the kernel."""

    point: Point
    inside: str | None = None


class _Pass(NamedTuple):
    """One sweep over the reduced axes: all that needs only the results of earlier sweeps."""

    reductions: list[Expr]
    stores: list[Store]

    @property
    def roots(self) -> list[Expr]:
        return [node.args[0] for node in self.reductions] + [store.value for store in self.stores]


def generate(kernel: Kernel, target: Target, generic: bool) -> Routine:
    code = Code(kernel.buffers, generic, index_dtype(kernel))

    def emit(width: int) -> _Emitter:
        emitter = _Emitter(code, kernel, layouts.choose(kernel, target, width, generic))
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


def _passes(kernel: Kernel) -> list[_Pass]:
    depth = kernel.levels
    passes = [_Pass([], []) for _ in range(max(depth.values()) + 1)]
    for node in kernel.reductions:
        passes[depth[node] - 1].reductions.append(node)
    for store in filter(kernel.at_every_point, kernel.stores):
        passes[depth[store.value]].stores.append(store)
    return [each for each in passes if each.reductions or each.stores]


class _Emitter:
    """Writes a kernel's body for one layout."""

    def __init__(self, code: Code, kernel: Kernel, layout: Layout) -> None:
        self.code, self.kernel, self.layout = code, kernel, layout
        self.shared = 0
        self.first_reduced = len(kernel.parallel)
        # Along the layout's axis, positions are counted in vectors until a Point gets them.
        self.extents = [ceil_div(n, self._step(axis)) for axis, n in enumerate(kernel.shape)]
        grid = self.extents[: self.first_reduced]
        self.repeats = layout.unroll if grid and not kernel.reduced else 1
        if self.repeats > 1:
            grid[0] = ceil_div(grid[0], self.repeats)
        self.grid = grid

        points, side_by_side = math.prod(grid), layout.threads // layout.lanes
        self.blocks = ceil_div(points, side_by_side)
        self.lane, slot, per_block = self._place_thread(side_by_side)
        flat = f"{scalars.ctype(code.unsigned)}(block) * {per_block} + {slot}"
        flat, self.inside = code.clamp(flat, points - 1, points % side_by_side == 0)
        self.start = self._unravel(flat)
        positions = self._positions(self.start, 0)
        self.point = Point(code, kernel, Integers(kernel), positions, layout.axis, layout.width, code.generic)

    def emit(self) -> None:
        if self.kernel.reduced:
            self._emit_reductions()
        else:
            self._store(self._repeated(), self.kernel.stores)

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

    def _place_thread(self, side_by_side: int) -> tuple[str, str, str]:
        """The thread's lane, its point within the block, and the number of those."""
        code = self.code
        if not self.kernel.reduced:
            return "0u", "threadIdx.x", str(side_by_side)
        minor = code.number(self.layout.lanes if self.layout.rows else side_by_side, dtypes.uint32)
        low, high = code.let("u32", f"threadIdx.x % {minor}"), code.let("u32", f"threadIdx.x / {minor}")
        lane, slot = (low, high) if self.layout.rows else (high, low)
        return "0u" if self.layout.lanes == 1 and not code.generic else lane, slot, code.count(side_by_side)

    def _repeated(self) -> list[_Visit]:
        """Points spread along the first axis. They share all that does not vary along it."""
        if self.repeats == 1:
            return [_Visit(self.point)]
        visits = []
        for shift in range(0, self.repeats * self.grid[0], self.grid[0]):
            exact = shift + self.grid[0] <= self.extents[0]
            at, inside = self.code.clamp(
                f"{self.start[0]} + {self.code.count(shift)}", self.extents[0] - 1, exact
            )
            visits.append(_Visit(self.point.moved(self._positions([at], 0)), inside))
        return visits

    def _store(self, visits: Sequence[_Visit], stores: Sequence[Store]) -> None:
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

    def _emit_reductions(self) -> None:
        kernel, layout = self.kernel, self.layout
        chunks = math.prod(self.extents[self.first_reduced :])
        trips = ceil_div(chunks, layout.lanes)
        short = trips * layout.width <= _REGISTER_ELEMENTS and trips <= 8
        short |= layout.lanes == 1 and not layout.rows and trips <= _SHORT_WINDOW
        kept = None
        if short and not self.code.generic:
            starts = range(0, chunks, layout.lanes)
            ends = [
                self.code.clamp(f"{self.lane} + {n}", chunks - 1, n + layout.lanes <= chunks) for n in starts
            ]
            kept = [_Visit(self._enter(chunk), inside) for chunk, inside in ends]

        passes = _passes(kernel)
        once = [store for store in kernel.stores if not kernel.at_every_point(store)]
        # Where registers are plenty, what later passes load need not be waited for again.
        if kept and trips * layout.width <= _EARLY_ELEMENTS:
            for visit in kept:
                visit.point.start_loads(root for sweep in passes for root in sweep.roots)
        if layout.rows or layout.width <= 2:
            self.point.start_loads(store.value for store in once)
        for sweep in passes:
            totals = self._sweep(kept, sweep) if kept else self._loop(chunks, sweep)
            for node, total in zip(sweep.reductions, totals):
                self._share(node, total, everyone=sweep is not passes[-1])

        with self.code.when(f"{self.lane} == 0"):
            self._store([_Visit(self.point)], once)

    def _enter(self, chunk: str) -> Point:
        counted = self.code.unravel(chunk, self.extents[self.first_reduced :])
        return self.point.moved(self._positions(counted, self.first_reduced))

    def _sweep(self, visits: Sequence[_Visit], sweep: _Pass) -> list[list[str]]:
        """Does a pass's work at `visits`, and returns the partial results of each of its reductions."""
        for visit in visits:
            visit.point.start_loads(sweep.roots)
        totals = []
        for node in sweep.reductions:
            terms = [self._terms(node, visit) for visit in visits]
            totals.append([self._tree(node, column) for column in zip(*terms)])
        self._store(visits, sweep.stores)
        return totals

    def _terms(self, node: Expr, visit: _Visit) -> list[str]:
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

    def _loop(self, chunks: int, sweep: _Pass) -> list[list[str]]:
        code, layout = self.code, self.layout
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
                visits = [_Visit(self._enter(f"{chunk} + {i} * {lanes}")) for i in range(unroll)]
                for node, kind, total, part in zip(
                    sweep.reductions, kinds, totals, self._sweep(visits, sweep)
                ):
                    for name, term in zip(total, part):
                        code.add(f"{name} = {scalars.apply(REDUCTIONS[node.op], kind, [name, term])};")
        return totals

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
