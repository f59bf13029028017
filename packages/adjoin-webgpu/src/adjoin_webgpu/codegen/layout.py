"""How work is dealt out: to the lanes of a reduction, to the tiles of a product, and to several kernels."""

import math
from typing import NamedTuple

from adjoin.backend import Kernel, Matrices, Reduction
from adjoin_webgpu.codegen.code import THREADS, Target, ceil_div

_SECTOR = 8
"""How many words memory delivers at a time."""
_USUAL_TRIPS = 256


class Lanes(NamedTuple):
    """How many threads share each reduction. They are neighbours if its terms are."""

    threads: int
    adjacent: bool


def choose_lanes(kernel: Kernel, target: Target) -> Lanes:
    points, length = math.prod(kernel.parallel), math.prod(kernel.reduced)
    first = len(kernel.parallel)
    streams = [node.attr.strides for node in kernel.nodes if node.op == "load"]
    streams = [strides for strides in streams if any(strides[first:])]
    along, across = (sum(abs(strides[axis]) == 1 for strides in streams) for axis in (-1, first - 1))
    adjacent = along >= across
    most = THREADS if adjacent or points < _SECTOR else THREADS // _SECTOR
    count = min(1 << (length.bit_length() - 1), _SECTOR) if adjacent else 1
    while count < most and 2 * count <= length and points * count < 4 * THREADS * target.processors:
        count *= 2
    while count < THREADS and length > count * _USUAL_TRIPS:
        count *= 2
    return Lanes(count, adjacent)


class Tiling(NamedTuple):
    """A workgroup's tile of a product, and how many terms of the inner axis it stages at a time.

    A thread keeps `vectors` times four rows and columns. If the tile then needs fewer threads than there
    are, `layers` of them share the terms.
    """

    tile: tuple[int, int]
    vectors: tuple[int, int]
    depth: int

    @property
    def threads(self) -> tuple[int, int]:
        return self.tile[0] // (4 * self.vectors[0]), self.tile[1] // (4 * self.vectors[1])

    @property
    def layers(self) -> int:
        return THREADS // math.prod(self.threads)

    @property
    def pitches(self) -> tuple[int, int]:
        """The vectors from one term of each side to the next. An odd count spreads them over banks."""
        return self.tile[0] // 4 + 1, self.tile[1] // 4 + 1

    @property
    def shared(self) -> int:
        """The vectors of a workgroup's memory, which serves the operands and then the results."""
        return max(self.depth * sum(self.pitches), THREADS * self.vectors[1])


TILINGS = [
    Tiling((128, 128), (2, 2), 16),
    Tiling((128, 128), (2, 2), 8),
    Tiling((128, 64), (2, 1), 16),
    Tiling((64, 128), (1, 2), 16),
    Tiling((64, 64), (1, 1), 16),
    Tiling((128, 32), (1, 1), 32),
    Tiling((32, 128), (1, 1), 32),
    Tiling((64, 32), (1, 1), 32),
    Tiling((32, 64), (1, 1), 32),
    Tiling((32, 32), (1, 1), 32),
    Tiling((16, 16), (1, 1), 64),
]
"""The larger a tile, the more it reuses what it loads."""


def choose_tiling(shape: Matrices, target: Target) -> Tiling | None:
    """The largest tile that still keeps the adapter busy, or None if a plain reduction does better."""
    left, right = shape.sides
    if min(left.rows, right.rows) < 2 or left.rows * right.rows < 32:
        return None
    possible = [
        each
        for each in TILINGS
        if 16 * each.shared <= target.shared
        and shape.fills(each.tile)
        and shape.inner <= each.depth * target.trips // 2
    ]
    for each in possible:
        # The smallest tiles load so much that half of the adapter does better with larger ones.
        if shape.tiles(each.tile) >= target.processors * (1 if math.prod(each.tile) > 1024 else 0.4):
            return each
    return possible[-1] if possible else None


def split(reduction: Reduction, target: Target) -> int:
    """Into how many parts to cut a reduction, so that it fills the adapter and no thread runs for long."""
    if reduction.product:
        results_per_group, longest, shortest = 4096, 2048, 256
    elif reduction.contiguous:
        results_per_group, longest, shortest = 1, 16384, 4096
    else:
        results_per_group, longest, shortest = 32, 1024, 128
    groups = ceil_div(reduction.results, results_per_group)
    if reduction.length <= longest:
        return 1
    filling = min(ceil_div(4 * target.processors, groups), reduction.length // shortest)
    return max(
        filling if groups < target.processors else 1, ceil_div(reduction.length, THREADS * _USUAL_TRIPS)
    )


def can_host(reduction: Reduction, target: Target) -> bool:
    """Sums down few columns get few workgroups, which is too slow a way to move a large tensor."""
    is_small = reduction.results * reduction.length <= 2**17
    return reduction.contiguous or is_small or reduction.results >= 2 * _SECTOR * target.processors
