"""Attention and its gradient: generated kernels, or cuDNN where that is quicker."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from adjoin.backend import External, Operand, Ref, Strides, dtypes
from adjoin_cuda.codegen import Attention, Target, hopper
from adjoin_cuda.codegen.attention import LARGEST_HEAD, OWN
from adjoin_cuda.codegen.code import ceil_div
from adjoin_cuda.cudnn import Array, Cudnn, Plan, can_address
from adjoin_cuda.operands import MOST_BATCHES, dense, padded, span
from adjoin_cuda.tasks import Recipe

OPS = {
    "attention": (("q", "k", "v", "mask"), ("out", "lse")),
    "attention_grad": (("g", "q", "k", "v", "out", "lse", "mask"), ("to_q", "to_k", "to_v")),
}
"""The names of each op's inputs and outputs."""

_HEADS_INSIDE = (0, 2, 1, 3)
"""(B, T, H, D) in memory, which is how the layers around attention hold their data."""
_LARGE = 2**29
"""From this many multiplications in the scores on, throughput matters more than latency."""
_CUDNN_TILE = 128
_NARROW_HEAD = 32
_MOST_WORKSPACE = 1 << 30
"""cuDNN's repeatable gradient may store all the scores, and generated kernels store none."""


def claim(
    target: Target,
    cudnn: Callable[[], Cudnn | None],
    op: str,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    attrs: Mapping[str, Any],
) -> External | None:
    named = dict(zip(OPS[op][0], inputs))
    q, v, mask = named["q"], named["v"], named.get("mask")
    sizes, queries, keys = (q.shape[3], v.shape[3]), q.shape[2], v.shape[2]
    is_half = q.dtype.itemsize == 2
    if not (is_half or (q.dtype is dtypes.float32 and _pays_in_float32(target, q, keys))):
        return None
    # An additive mask can dwarf the logarithm in `lse`, from which the gradient gets the weights back.
    if any(size % 8 for size in sizes) or (mask and mask.dtype is not dtypes.bool):
        return None
    wanted = tuple(None if operand is mask else _wanted(operand) for operand in inputs)
    results = tuple(map(_result, outputs))
    arrays = list(map(_array, (*inputs, *outputs), wanted + results))
    causal, scale = bool(attrs["causal"]), float(attrs["scale"])

    # cuDNN gives NaN for a query that sees no key, and in the gradient of a single query with low scores.
    plain = is_half and not mask and min(queries, keys) >= _CUDNN_TILE and scale > 0
    is_large, backward = math.prod(q.shape) * keys >= _LARGE, op == "attention_grad"
    ours = target.arch == hopper.ARCH and (backward or max(sizes) <= _NARROW_HEAD)
    fits = max(q.shape[:2]) <= MOST_BATCHES and can_address(arrays)
    if plain and fits and ((is_large and not ours) or max(sizes) > LARGEST_HEAD):
        library = cudnn()
        plan = library and _plan(library, op, arrays[: len(inputs)], arrays[len(inputs) :], causal, scale)
        if plan and (plan.workspace <= _MOST_WORKSPACE or max(sizes) > LARGEST_HEAD):
            return External(f"cudnn {op}", plan, wanted, results, padded(plan.workspace))
    if max(sizes) > LARGEST_HEAD or max(queries, keys) >= 2**30:
        return None
    members = tuple(zip((*named, *OPS[op][1]), (array.strides for array in arrays)))
    batch, heads = q.shape[:2]
    part: Literal["gradients", "forward"] = "gradients" if backward else "forward"
    work = Attention(part, q.dtype, batch, heads, queries, keys, sizes, causal, scale, members)
    refs = tuple(Ref(i, 0) for i in range(len(arrays)))
    if not backward or (is_half and not is_large):
        return External(op, Recipe([[(work, refs)]]), wanted, results)
    size, between = 4 * batch * heads * queries, ["mean"] if is_half else ["mean", "share"]
    work = work._replace(arrays=(*members, *((name, dense((batch, heads, queries, 1))) for name in between)))
    refs += tuple(Ref(len(arrays), i * size) for i in range(len(between)))
    recipe = Recipe([[(work._replace(part="queries"), refs)], [(work._replace(part="keys"), refs)]])
    return External(op, recipe, wanted, results, size * len(between))


def _pays_in_float32(target: Target, q: Operand, keys: int) -> bool:
    """A block takes its queries past all the keys by itself, so few blocks leave most of the card idle."""
    batch, heads, queries, _ = q.shape
    fills = batch * heads * ceil_div(queries, OWN) >= target.processors
    return target.splits_floats and queries >= OWN // 4 and (fills or keys <= OWN)


def _wanted(operand: Operand) -> Strides | None:
    """None if `operand` can be read where it lies, as rows of whole 16-byte vectors."""
    if len(operand.shape) == 3:
        return dense(operand.shape)
    *outer, inner = operand.strides
    whole = all(size == 1 or (stride > 0 and stride % 8 == 0) for size, stride in zip(operand.shape, outer))
    return None if operand.aligned and inner == 1 and whole else dense(operand.shape, _HEADS_INSIDE)


def _result(operand: Operand) -> Strides:
    """The suggested strides if they are those of a larger array, and the heads inside otherwise."""
    if span(operand.shape, operand.strides) > math.prod(operand.shape) and _wanted(operand) is None:
        return operand.strides
    return dense(operand.shape, _HEADS_INSIDE if len(operand.shape) == 4 else None)


def _array(operand: Operand, strides: Strides | None) -> Array:
    """`operand` with four axes. Those of size 1 get strides that cuDNN accepts."""
    extra = (1,) * (4 - len(operand.shape))
    shape, strides = operand.shape + extra, (strides or operand.strides) + extra
    return Array(
        shape,
        tuple(s if n > 1 else usual for n, s, usual in zip(shape, strides, dense(shape))),
        operand.dtype,
    )


def _plan(
    cudnn: Cudnn, op: str, inputs: Sequence[Array], outputs: Sequence[Array], causal: bool, scale: float
) -> Plan | None:
    options = {"attn_scale": scale, "use_causal_mask": causal}

    def forward(graph: Any, q: Any, k: Any, v: Any) -> Any:
        return graph.sdpa(q, k, v, generate_stats=True, **options)

    def backward(graph: Any, g: Any, q: Any, k: Any, v: Any, out: Any, lse: Any) -> Any:
        return graph.sdpa_backward(q, k, v, out, g, lse, use_deterministic_algorithm=True, **options)

    return cudnn.plan(
        (op, causal, scale), inputs, outputs, forward if op == "attention" else backward, keep=True
    )
