"""The launch of `attention.cuh`, forward or backward."""

from typing import NamedTuple

from adjoin.backend import DType, Strides, dtypes
from adjoin_cuda.codegen.code import Code, Routine, ceil_div, power_of_two

LARGEST_HEAD = 128
_OWN, _THREADS = 64, 128


class Attention(NamedTuple):
    """Half-precision attention. Rows are whole, aligned 16-byte vectors, and a mask is bool."""

    dtype: DType
    batch: int
    heads: int
    queries: int
    keys: int
    sizes: tuple[int, int]
    """The head size of the keys, and of the values."""
    causal: bool
    scale: float
    arrays: tuple[tuple[str, Strides], ...]
    """For each buffer, its member in `attention.cuh` and its four strides."""


def generate(work: Attention, generic: bool) -> Routine:
    names = [name for name, _ in work.arrays]
    buffers = [{"lse": dtypes.float32, "mask": dtypes.bool}.get(name, work.dtype) for name in names]
    code = Code(buffers, generic, dtypes.int32)
    d, dv = (ceil_div(size, 16) * 16 for size in work.sizes)
    tile = 64 if max(d, dv) <= 64 else 32
    options = [
        d,
        dv,
        tile,
        int(work.causal),
        int("mask" in names),
        *(f"{f}_{work.dtype}" for f in ("mma", "to", "from")),
    ]
    sizes = [
        *map(code.number, (work.heads, work.queries, work.keys, *work.sizes)),
        code.number(work.scale, dtypes.float32),
    ]
    code.add(f"Attention<{', '.join(map(str, options))}> work{{{', '.join(sizes)}}};")
    for i, (name, strides) in enumerate(work.arrays):
        code.add(
            f"work.{name} = {{a.p{i}, {', '.join(code.number(stride, dtypes.int64) for stride in strides)}}};"
        )

    query_blocks, key_blocks = (
        work.batch * work.heads * ceil_div(n, _OWN) for n in (work.queries, work.keys)
    )
    # The bytes of shared memory for one row.
    query, value = 2 * power_of_two(d), 2 * power_of_two(dv)
    key_and_value, query_with_gradient = query + value, query + 2 * value + 8
    if "g" in names:
        first = code.count(key_blocks)
        code.add(
            f"if (block < {first}) work.key_gradients(block); else work.query_gradient(block - {first});"
        )
        blocks = key_blocks + query_blocks
        shared = _OWN * key_and_value + 2 * tile * query_with_gradient
    else:
        code.add("work.forward(block);")
        blocks, shared = query_blocks, _OWN * query + 2 * tile * key_and_value
    return code.finish("attention", blocks, _THREADS, shared, "mma.cuh", "staged.cuh", "attention.cuh")
