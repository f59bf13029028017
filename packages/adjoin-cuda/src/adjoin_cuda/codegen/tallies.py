"""Reductions along rows that also sum down a few rows. A block takes the rows of one such sum in turn."""

import math
from collections.abc import Sequence

from adjoin.backend import Kernel, Store, dtypes
from adjoin_cuda.codegen import layout as layouts
from adjoin_cuda.codegen.code import Code, Routine, Target, ceil_div, index_dtype
from adjoin_cuda.codegen.layout import Layout
from adjoin_cuda.codegen.loops import Emitter, Visit

_MOST_SUMS = 48
"""For a thread to keep in its registers."""


def _layout(kernel: Kernel, target: Target) -> Layout:
    return layouts.choose(kernel, target, layouts.fitting_width(kernel, target), generic=False)


def applies(kernel: Kernel, target: Target) -> bool:
    layout, last = _layout(kernel, target), len(kernel.parallel) - 1
    trips = ceil_div(math.prod(kernel.reduced), layout.width * layout.lanes)
    return (
        layout.rows
        and all(
            store.value.attr == (last,) and store.value.dtype is dtypes.float32 for store in kernel.tallies
        )
        and trips <= 8
        and trips * layout.width * max(len(kernel.tallies), 2) <= _MOST_SUMS
        and math.prod(kernel.parallel[:-1]) >= 2 * target.processors
    )


def generate(kernel: Kernel, target: Target) -> Routine:
    assert applies(kernel, target)
    code, layout = Code(kernel.buffers, False, index_dtype(kernel)), _layout(kernel, target)
    emitter = _Tallying(code, kernel, layout)
    emitter.emit()
    return code.finish("rows", math.prod(kernel.parallel[:-1]), layout.threads, emitter.shared)


class _Tallying(Emitter):
    early_elements = _MOST_SUMS  # few blocks fit a processor, so each must have all its loads in flight

    def emit(self) -> None:
        code, layout, (*outer, rows) = self.code, self.layout, self.kernel.parallel
        abreast, trips = layout.threads // layout.lanes, ceil_div(self.chunks, layout.lanes)
        self.lane, slot, _ = self.place_thread(abreast)
        part = code.unravel("block", outer)
        for i in range(len(self.kernel.tallies)):
            code.add(f"float tally{i}[{trips * layout.width}] = {{}};")
        code.add("#pragma unroll 1")
        with code.block(f"for (u32 first = 0; first < {rows}; first += {abreast})"):
            row, self.inside = code.clamp(f"first + {slot}", rows - 1, rows % abreast == 0)
            self.start_at([*part, row])
            self.emit_reductions()

        self.start_at([*part, "0"])
        visits, add = self.whole_row(), "[](float x, float y) { return x + y; }"
        for i, store in enumerate(self.kernel.tallies):
            code.add(f"across_lanes(tally{i}, {layout.lanes}, {layout.threads}, {layout.threads}, 0, {add});")
            for trip, (point, inside) in enumerate(visits):
                point.known[store.value] = self._sums(i, trip)
                with code.when(f"{slot} == 0", inside):
                    point.store(store)
        self.shared = max(self.shared, 4 * trips * layout.width * layout.threads)

    def _sums(self, number: int, trip: int) -> list[str]:
        return [f"tally{number}[{trip * self.layout.width + i}]" for i in range(self.layout.width)]

    def store(self, visits: Sequence[Visit], stores: Sequence[Store]) -> None:
        tallies = self.kernel.tallies
        for store in filter(tallies.__contains__, stores):
            for trip, visit in enumerate(visits):
                terms = visit.point.each(store.value.args[0])
                with self.code.when(self.inside):
                    for total, term in zip(self._sums(tallies.index(store), trip), terms):
                        self.code.add(f"{total} += {term};")
        super().store(visits, [store for store in stores if store not in tallies])
