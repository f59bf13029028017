"""The launch of `scatter.cuh` for one Scatter."""

import math

from adjoin.backend import ALIGNMENT, Scatter, dtypes
from adjoin_cuda.codegen.code import THREADS, Code, Routine, Target, ceil_div
from adjoin_cuda.codegen.scalars import ctype

_QUEUE_BYTES = 512 * 8


def generate(scatter: Scatter, target: Target, generic: bool) -> Routine:
    dtype, warps = scatter.dtype, THREADS // 32
    code = Code([dtype, dtypes.int64, dtype], generic, dtypes.int64)
    pack = math.gcd(scatter.width, ALIGNMENT // dtype.itemsize)
    width = scatter.width // pack
    stretches = scatter.batch * ceil_div(width, 32)
    # Every owner reads all the indices, so there are only as many as the card runs at once.
    owners = min(scatter.rows, scatter.count, ceil_div(2 * warps * target.processors, stretches))
    sizes = ", ".join(map(code.number, (scatter.batch, scatter.rows, scatter.count, width, owners)))
    function = f"scatter<{ctype(dtype)}, {pack}, {str(scatter.accumulate).lower()}>"
    code.add(f"{function}(a.p0, a.p1, a.p2, i64(block) * {warps} + threadIdx.x / 32, {sizes});")
    return code.finish(
        "scatter", ceil_div(stretches * owners, warps), THREADS, warps * _QUEUE_BYTES, "scatter.cuh"
    )
