"""How the points of a kernel without a product are dealt out to threads."""

import math
from typing import NamedTuple

from adjoin.backend import ALIGNMENT, REDUCTIONS, Access, DType, Expr, Kernel, Reduction, dtypes, walk
from adjoin_cuda.codegen.code import THREADS, Target, ceil_div, power_of_two

_MAX_THREADS = 1024
_LIGHT = 8
"""The most expressions in a kernel that does little but move data."""
_BYTES_IN_FLIGHT, _OPS_IN_FLIGHT = 128, 400
_MUCH_INDEXING = 32
_HELD_BYTES = {80: 72 << 10, 90: 104 << 10, 100: 104 << 10}
"""By compute capability, the longest row of which a processor holds two in shared memory."""
_TALLIED, _WORTH_TALLYING = 16, 2**22
"""The rows in a tally, and the fewest elements for which to try one."""
_SECTOR = 32
"""The bytes that memory delivers at a time."""


class Layout(NamedTuple):
    """A thread takes `width` neighbours along `axis` at once, and `lanes` threads share a reduction."""

    rows: bool
    """Whether `axis` is reduced. Then the lanes are neighbouring threads; otherwise the points are."""
    axis: int
    width: int
    lanes: int
    threads: int
    unroll: int
    """How many loads from each buffer a thread has in flight."""
    held: Expr | None = None
    """A load whose row stays in shared memory from the first sweep on."""


def _streams(kernel: Kernel) -> list[tuple[Access, DType]]:
    """The accesses that make the traffic: those that vary along the most axes."""
    found = [(len(kernel.axes[node]), node.attr, node.dtype) for node in kernel.nodes if node.op == "load"]
    found += [(sum(map(bool, access.strides)), access, value.dtype) for access, value in kernel.stores]
    most = max(axes for axes, _, _ in found)
    return [(access, dtype) for axes, access, dtype in found if axes == most]


def _runs_along_rows(kernel: Kernel) -> bool:
    if not (kernel.parallel and kernel.reduced):
        return bool(kernel.reduced)
    strides = [access.strides for access, _ in _streams(kernel)]
    along_rows = sum(abs(each[-1]) == 1 for each in strides)
    return along_rows >= sum(abs(each[len(kernel.parallel) - 1]) == 1 for each in strides)


def widest(kernel: Kernel) -> tuple[int, int]:
    """The axis along which to use vectors, and the most elements in one, whatever the sizes are."""
    rows = _runs_along_rows(kernel)
    axis = len(kernel.shape if rows else kernel.parallel) - 1
    sizes = [dtype.itemsize for access, dtype in _streams(kernel) if axis >= 0 and access.strides[axis] == 1]
    if not sizes:
        return axis, 1
    # Neighbours share the arithmetic on their positions, so much of that calls for the longest vectors.
    indexing = sum(node.dtype is dtypes.int64 for node in kernel.nodes) > _MUCH_INDEXING
    width = min(ALIGNMENT // (min(sizes) if indexing else max(sizes)), 8)
    if not rows:  # each neighbour has its own partial results, which pass through shared memory
        width = min([width] + [2 * ALIGNMENT // node.dtype.itemsize for node in kernel.reductions])
    return axis, width


def fitting_width(kernel: Kernel, target: Target) -> int:
    """The width for code that is specialised to the kernel's sizes."""
    axis, width = widest(kernel)
    if width == 1:
        return 1
    # A small kernel with much to compute is quickest when it is spread over the whole card.
    if axis < len(kernel.parallel) and (kernel.reduced or len(kernel.nodes) > _LIGHT):
        width = min(width, power_of_two(math.prod(kernel.shape) // (2 * THREADS * target.processors)))
    return math.gcd(width, kernel.shape[axis])


def _unroll(kernel: Kernel, width: int, most: int) -> int:
    """How many points a thread can load at once without taking so many registers that few threads fit."""
    repeated = set(range(len(kernel.parallel), len(kernel.shape))) or {0}
    nodes = [node for node in kernel.nodes if kernel.axes[node] & repeated]
    loaded = sum(node.dtype.itemsize * width for node in nodes if node.op == "load")
    fitting = min(_BYTES_IN_FLIGHT // max(loaded, 1), _OPS_IN_FLIGHT // max(len(nodes) * width, 1))
    return min(most, power_of_two(fitting + 1) // 2 or 1)


def transposed_axis(kernel: Kernel, layout: Layout) -> tuple[int, int] | None:
    """Another axis along which an elementwise kernel has to read or write, and the elements in a sector."""
    if kernel.reduced or layout.width == 1 or kernel.shape[layout.axis] < _SECTOR:
        return None
    for access, dtype in _streams(kernel):
        if abs(access.strides[layout.axis]) > 1 and 1 in access.strides:
            return access.strides.index(1), _SECTOR // dtype.itemsize
    return None


def _to_hold(kernel: Kernel, target: Target, axis: int, width: int) -> Expr | None:
    """The load that all sweeps use, if two blocks have room for a row of it."""
    used = [{*walk(sweep.roots, lambda node: node.op in REDUCTIONS)} for sweep in kernel.sweeps]
    room = _HELD_BYTES.get(target.arch, 0) // math.prod(kernel.reduced)
    for node in kernel.nodes if len(used) > 1 and width > 1 else ():
        is_row = node.op == "load" and node.attr.strides[axis] == 1 and node.dtype.itemsize <= room
        if is_row and all(node in each for each in used):
            return node
    return None


def choose(kernel: Kernel, target: Target, width: int, generic: bool) -> Layout:
    axis = widest(kernel)[0]
    rows = axis >= len(kernel.parallel)
    points, length = math.prod(kernel.parallel), math.prod(kernel.reduced)
    enough = _MAX_THREADS * target.processors
    streams = _streams(kernel)
    unroll = _unroll(kernel, width, 4 if generic or rows or not kernel.reduced else 8)

    if not kernel.reduced:
        large = points >= 4 * enough * width * unroll
        return Layout(rows, axis, width, 1, THREADS, unroll if large else 1)

    if rows:
        chunks = ceil_div(length, width)
        lanes = min(power_of_two(chunks), 32)
        most = _MAX_THREADS if points < target.processors and not generic else THREADS
        while lanes < most and chunks > lanes * (2 if points * lanes < enough else 4):
            lanes *= 2
        if length > 32 * THREADS:  # few rows at a time, so that a later pass finds its row in the cache
            lanes = max(lanes, 2 * THREADS)
            if not generic and (held := _to_hold(kernel, target, axis, width)):
                return Layout(rows, axis, width, lanes, lanes, 4, held)
        return Layout(rows, axis, width, lanes, max(lanes, THREADS), unroll)

    # Lanes pay for meeting in shared memory, and with too many a warp no longer reads whole sectors.
    vectors = ceil_div(points, width)
    side_by_side = ceil_div(_SECTOR, width * min(dtype.itemsize for _, dtype in streams))
    most = THREADS // min(side_by_side, power_of_two(vectors))
    lanes = 1
    while lanes < most and lanes * 16 < length and vectors * lanes < enough:
        lanes *= 2
    while lanes < most and lanes * 2 <= length and vectors * lanes < enough // 8:
        lanes *= 2
    while lanes < THREADS and lanes * 8 < length and vectors * lanes < enough // 16:
        lanes *= 2
    return Layout(rows, axis, width, lanes, THREADS, unroll)


def split(reduction: Reduction, target: Target) -> int:
    """Into how many parts to cut a reduction so that it fills the card. A part costs a second launch."""
    if reduction.passed_by and reduction.results * reduction.length >= _WORTH_TALLYING:
        return reduction.length // _TALLIED
    if reduction.product:
        results_per_block, longest, shortest = 512, 4096, 1024
    elif reduction.contiguous:
        results_per_block, longest, shortest = 1, 65536, 8192
    else:
        results_per_block, longest, shortest = 64, 2048, 256
    blocks = ceil_div(reduction.results, results_per_block)
    if reduction.length <= longest or blocks >= 2 * target.processors:
        return 1
    if reduction.contiguous and not reduction.product:  # so that a second sweep finds its part in the cache
        return reduction.length // shortest
    return min(ceil_div(4 * target.processors, blocks), reduction.length // shortest)


def can_host(reduction: Reduction, target: Target) -> bool:
    """Sums down few columns get few blocks, which is too slow a way to move a large tensor."""
    is_small = reduction.results * reduction.length <= 2**17
    return reduction.contiguous or is_small or reduction.results >= 96 * target.processors
