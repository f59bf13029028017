"""Kernels without a product: elementwise ones, and reductions."""

import functools
import math
from collections.abc import Sequence

from adjoin.backend import REDUCTIONS, Expr, Kernel, Store, Sweep, identity
from adjoin_webgpu.codegen import scalars
from adjoin_webgpu.codegen.code import THREADS, Shader, Target, ceil_div
from adjoin_webgpu.codegen.layout import choose_lanes
from adjoin_webgpu.codegen.point import KernelCode, Point

_LIGHT = 40
"""The most expressions in a kernel whose loop is worth unrolling, so that several loads are in flight."""
_SUM_BLOCK = 16
"""After how many trips a lane's float sum joins its total, which keeps long sums accurate."""
_INNER_TRIPS = {"quot": 7, "rem": 7, "fmod": 33}
"""How often the library's functions may loop."""


def generate(kernel: Kernel, target: Target, generic: bool) -> Shader:
    code = KernelCode(kernel, generic)
    return code.shader(_Reducer(code, target).emit() if kernel.sweeps else _elementwise(code))


def _fills_words(kernel: Kernel, store: Store) -> bool:
    """Whether four neighbours along the last axis always make whole words of a small type."""
    *others, last = *store.access.strides, *([] if kernel.shape else [0])
    alone = sum(other.access.buffer == store.access.buffer for other in kernel.stores) == 1
    is_small = store.value.dtype.itemsize < 4 and last == 1 and alone
    return is_small and all(n % 4 == 0 for n in (*others, store.access.offset, kernel.shape[-1]))


def _elementwise(code: KernelCode) -> int:
    """A thread takes one point, or four where that saves it from storing parts of words."""
    kernel = code.kernel
    packed = [store for store in kernel.stores if _fills_words(kernel, store)]
    axes, last = range(len(kernel.shape)), len(kernel.shape) - 1
    grid = (*kernel.shape[:-1], kernel.shape[-1] // 4) if packed else kernel.shape
    flat, inside = code.clamp(f"group * {THREADS}u + thread", math.prod(grid), THREADS)
    with code.when(inside):
        first = Point(code, code.unravel(flat, axes, grid))
        points = [first]
        if packed:
            first.prepare([store.value for store in kernel.stores], [last])
            points = [first.moved({last: code.let(f"{first.positions[last]} * 4u + {i}u")}) for i in range(4)]
        values = {store: [point.stored(store) for point in points] for store in kernel.stores}
        for point in points:
            point.store(store for store in kernel.stores if store not in packed)
        for store in packed:
            together = 4 // store.value.dtype.itemsize
            for at in range(0, 4, together):
                address = points[at].address(store.access)
                code.store_word(store.access.buffer, address, values[store][at : at + together])
    return ceil_div(math.prod(grid), THREADS)


class _Reducer:
    """A thread is one lane of one parallel point."""

    def __init__(self, code: KernelCode, target: Target) -> None:
        self.code, self.kernel = code, code.kernel
        self.lanes, adjacent = choose_lanes(self.kernel, target)
        self.points, self.length = math.prod(self.kernel.parallel), math.prod(self.kernel.reduced)
        self.reduced = range(len(self.kernel.parallel), len(self.kernel.shape))
        trips = ceil_div(self.length, self.lanes)
        self.unroll = 4 if len(self.kernel.nodes) <= _LIGHT and trips >= 4 and not code.generic else 1
        library = sum(
            _INNER_TRIPS.get(node.op, 0) for node in self.kernel.nodes if not code.integers.is_small(node)
        )
        if trips * len(self.kernel.sweeps) * (1 + library) > target.trips:
            raise OverflowError(f"webgpu: a reduction of {self.length:,} terms is too long for this adapter")

        side_by_side = THREADS // self.lanes
        self.count = code.count(self.lanes)
        minor = self.count if adjacent else code.count(side_by_side)
        low, high = code.let(f"thread % {minor}"), code.let(f"thread / {minor}")
        self.lane, slot, self.spacing = (low, high, "1u") if adjacent else (high, low, minor)
        flat, self.inside = code.clamp(
            f"group * {code.count(side_by_side)} + {slot}", self.points, side_by_side
        )
        self.point = Point(code, code.unravel(flat, range(self.reduced.start), self.kernel.shape))

    def emit(self) -> int:
        code, kernel = self.code, self.kernel
        for sweep in kernel.sweeps:
            for node, total in zip(sweep.reductions, self._sweep(sweep)):
                self.point.known[node] = self._across_lanes(node, total)
        once = [store for store in kernel.stores if not kernel.at_every_point(store)]
        loaded = {node.attr.buffer for node in kernel.nodes if node.op == "load"}
        if any(store.access.buffer in loaded for store in once):
            code.add("storageBarrier();")  # other lanes may still want the old value
        if once:
            with code.when(f"{self.lane} == 0u", self.inside):
                self.point.store(once)
        return ceil_div(self.points, THREADS // self.lanes)

    def _neutral(self, node: Expr) -> str:
        dtype = self.code.held(node)
        return scalars.literal(identity(node.op, dtype).attr, dtype)

    def _combined(self, node: Expr, terms: Sequence[str]) -> str:
        op, dtype = REDUCTIONS[node.op], self.code.held(node)
        return functools.reduce(lambda a, b: scalars.apply(op, dtype, [a, b]), terms)

    def _sweep(self, sweep: Sweep) -> list[str]:
        """Goes over the lane's share of the reduced axes, and gives its part of each reduction."""
        code, stride = self.code, self.lanes * self.unroll
        self.point.prepare(sweep.roots, self.reduced)
        totals = {node: code.var(self._neutral(node)) for node in sweep.reductions}
        is_long = code.generic or self.length > stride * _SUM_BLOCK
        sums = [node for node in sweep.reductions if node.op == "sum" and node.dtype.is_float and is_long]
        blocks = {node: code.var("0.0f") for node in sums}
        with code.loop("0u", code.count(ceil_div(self.length, stride)), "1u") as trip:
            visits = []
            for i in range(self.unroll):
                at = f"({trip} * {self.unroll}u + {i}u) * {self.count} + {self.lane}"
                at, inside = code.clamp(at, self.length, stride)
                visits.append((self.point.moved(code.unravel(at, self.reduced, self.kernel.shape)), inside))
                for root in sweep.roots:
                    visits[-1][0].value(root)
            for node, name in (totals | blocks).items():
                terms = [self._term(node, point, inside) for point, inside in visits]
                code.add(f"{name} = {self._combined(node, [*terms, name])};")
            for point, inside in visits if sweep.stores else ():
                point.store(sweep.stores, self.inside, inside)
            for node, block in blocks.items():
                with code.when(f"{trip} % {_SUM_BLOCK}u == {_SUM_BLOCK - 1}u"):
                    code.add(f"carry(&{totals[node]}, &{block});")
        return [self._combined(node, [totals[node], *filter(None, [blocks.get(node)])]) for node in totals]

    def _term(self, node: Expr, point: Point, inside: str | None) -> str:
        (arg,), held = node.args, self.code.held
        term = scalars.convert(point.value(arg), held(arg), held(node))
        return f"select({self._neutral(node)}, {term}, {inside})" if inside else term

    def _across_lanes(self, node: Expr, total: str) -> str:
        """Combines the lanes' parts pairwise, and tells the result to all of them."""
        code, kind = self.code, scalars.wgsl_type(self.code.held(node))
        result = code.var(total)
        if self.lanes == 1 and not code.generic:
            return result
        parts = f"parts_{kind}"
        code.declarations[f"var<workgroup> {parts}: array<{kind}, {THREADS}>;"] = None
        with code.block(f"for (var half = {self.count} / 2u; half > 0u; half /= 2u)"):
            code.add(f"{parts}[thread] = {result};")
            code.add("workgroupBarrier();")
            # Both of a pair combine in the same order, so that they get the same bits.
            low, high = (f"{parts}[thread {op}(half * {self.spacing})]" for op in ("& ~", "| "))
            code.add(f"{result} = {self._combined(node, [code.let(low), code.let(high)])};")
            code.add("workgroupBarrier();")
        return result
