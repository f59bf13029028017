"""The launch of `attention.cuh`, forward or backward."""

from typing import Literal, NamedTuple

from adjoin.backend import DType, Strides, dtypes
from adjoin_cuda.codegen import hopper
from adjoin_cuda.codegen.code import Code, Routine, Target, ceil_div, largest_divisor, power_of_two

LARGEST_HEAD = 128
_CACHED_BYTES = 16 << 20
OWN = 64
"""The queries, or keys, of one block."""
_THREADS = 128
_RESIDENT = {"forward": 4, "queries": 4, "keys": 3, "gradients": 3}
"""The blocks on each processor of sm_90, for heads of 64. One multiplies while the others exponentiate."""


class Attention(NamedTuple):
    """Attention in half precision or float32. Rows are whole, aligned 16-byte vectors, and a mask is bool."""

    part: Literal["forward", "gradients", "queries", "keys"]
    """The gradients are one launch, or for less work in all, those of the queries and then of the keys.
    float32 has only the second way."""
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


def generate(work: Attention, target: Target, generic: bool) -> Routine:
    names = [name for name, _ in work.arrays]
    kinds = dict.fromkeys(("lse", "mean", "share"), dtypes.float32) | {"mask": dtypes.bool}
    code = Code([kinds.get(name, work.dtype) for name in names], generic, dtypes.int32)
    floats, in_turn = work.dtype is dtypes.float32, work.part in ("queries", "keys")
    groups = target.arch == hopper.ARCH and min(work.sizes) > 32 and not floats
    d, dv = (power_of_two(size) if groups else ceil_div(size, 16) * 16 for size in work.sizes)
    tile = (64 if groups or max(d, dv) <= 64 else 32) // (1 + floats)
    heads = work.batch * work.heads

    flags = map(int, (work.causal, "mask" in names, in_turn))
    cores = f"{'ByGroups' if groups else 'ByWarps'}<{int(work.dtype is dtypes.bfloat16)}>"
    options = d, dv, tile, *flags, "InFloats" if floats else cores
    cached = _CACHED_BYTES // (work.dtype.itemsize * sum(work.sizes) * max(work.queries, work.keys))
    together = largest_divisor(heads, cached)
    sizes = map(code.number, (work.heads, together, work.queries, work.keys, *work.sizes))
    scale = code.number(work.scale, dtypes.float32)
    code.add(f"Attention<{', '.join(map(str, options))}> work{{{', '.join(sizes)}, {scale}}};")
    for i, (name, strides) in enumerate(work.arrays):
        numbers = ", ".join(code.number(stride, dtypes.int64) for stride in strides)
        code.add(f"work.{name} = {{a.p{i}, {numbers}}};")

    # The bytes of shared memory for one row of a query or key, and of a value.
    query, value = (4 * (size + 4) if floats else 2 * power_of_two(size) for size in (d, dv))
    query_blocks, key_blocks = (heads * ceil_div(n, OWN) for n in (work.queries, work.keys))
    streamed_keys = 2 * _aligned(tile * (query + value))
    for_queries = _aligned(OWN * (query + 2 * value + 12)) + streamed_keys
    streamed_queries = 2 * _aligned(tile * (query + value + 12) + (1 if in_turn else tile) * value)
    for_keys = _aligned(OWN * (query + value)) + streamed_queries
    if work.part == "gradients":
        first = code.count(key_blocks)
        call = f"if (block < {first}) work.key_gradients(block); else work.query_gradient(block - {first});"
        blocks, shared = key_blocks + query_blocks, max(for_queries, for_keys)
    else:
        call, blocks, shared = {
            "forward": ("work.forward(block);", query_blocks, OWN * query + streamed_keys),
            "queries": ("work.query_gradient(block);", query_blocks, for_queries),
            "keys": ("work.key_gradients(block);", key_blocks, for_keys),
        }[work.part]
    code.add(call)
    headers = "mma.cuh", "staged.cuh", "wgmma.cuh", "attention_tiles.cuh", "attention.cuh"
    routine = code.finish("attention", blocks, _THREADS, shared, *headers)
    return routine._replace(resident=_RESIDENT[work.part] if groups and d + dv <= 128 else 0)


def _aligned(size: int) -> int:
    return ceil_div(size, 1024) * 1024
