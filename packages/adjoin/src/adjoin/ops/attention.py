"""Scaled dot-product attention."""

import math

from adjoin.core import dtypes
from adjoin.core.op import Product
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.activations import dropout, probabilities
from adjoin.ops.creation import as_number, diagonals
from adjoin.ops.elementwise import to_dtype, where, widened
from adjoin.ops.products import layer_operands, product_operands, wide_matmul
from adjoin.ops.reductions import total
from adjoin.ops.shapes import broadcast
from adjoin.ops.views import broadcast_to


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """How much each query attends to each key, and the `logsumexp` of its scores."""
    scores = wide_matmul(q, k.mT) * scale
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype is dtypes.bool else scores + mask
    if causal:
        scores = where(diagonals(q.shape[2], k.shape[2], q.device) <= 0, scores, -math.inf)
    return probabilities(scores, (3,))


def _score_grad(g: Tensor, v: Tensor, out: Tensor, weights: Tensor) -> Tensor:
    return weights * (wide_matmul(g, v.mT) - total(widened(g) * widened(out), (3,)))


@Product
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    weights, log_mass = _weights(q, k, mask, causal, scale)
    return to_dtype(wide_matmul(to_dtype(weights, v.dtype), v), v.dtype), log_mass[..., 0]


@Product
def _attention_grad(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_mass: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    # `log_mass` is for fast paths. Here the weights come as in the forward pass, so a trace reuses them.
    weights, _ = _weights(q, k, mask, causal, scale)
    to_scores = to_dtype(_score_grad(g, v, out, weights) * scale, q.dtype)
    products = (to_scores, k), (to_scores.mT, q), (to_dtype(weights, q.dtype).mT, g)
    return [to_dtype(wide_matmul(a, b), q.dtype) for a, b in products]


@_attention.gradient
def _(
    g: Tensor, out: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, causal: bool, scale: float
) -> list[Tensor]:
    gradients = _attention_grad.apply([g, q, k, v, *out, *mask], {"causal": causal, "scale": scale})
    if mask and mask[0].dtype.is_float:
        weights, _ = _weights(q, k, mask[0], causal, scale)
        gradients.append(to_dtype(_score_grad(g, v, out[0], weights), mask[0].dtype))
    return gradients


def _for_each_query_head(op: str, q: Tensor, x: Tensor) -> Tensor:
    """Keys or values with each head repeated for its group of queries."""
    if min(q.ndim, x.ndim) < 3 or not x.shape[-3] or q.shape[-3] % x.shape[-3]:
        raise ValueError(
            f"{op}: with enable_gqa, the heads (axis -3) of query {q.shape} "
            f"must be a multiple of those of the keys and values {x.shape}"
        )
    *batch, heads, length, size = x.shape
    repeated = broadcast_to(x[..., None, :, :], (*batch, heads, q.shape[-3] // heads, length, size))
    return repeated.reshape(*batch, q.shape[-3], length, size)


@streamlined
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`, where `scale` defaults to `D ** -0.5`.

    The shapes are `(..., queries, D)`, `(..., keys, D)` and `(..., keys, Dv)`. A boolean `attn_mask` is true
    where a query may see a key; a float one is added to the scores. With `is_causal`, query `i` sees keys up
    to `i`. A query with no key gives zeros.

    With `enable_gqa`, keys and values may have fewer heads (axis -3), each shared by a group of queries.
    """
    name = "scaled_dot_product_attention"
    q, k, v = layer_operands(name, query, key, value)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"{name}: query {q.shape}, key {k.shape} and value {v.shape} "
            "must be (..., queries, D), (..., keys, D) and (..., keys, Dv)"
        )
    if enable_gqa:
        k, v = _for_each_query_head(name, q, k), _for_each_query_head(name, q, v)
    batch = broadcast(name, q.shape[:-2], k.shape[:-2], v.shape[:-2])
    heads = math.prod(batch[:-1]), math.prod(batch[-1:])

    def as_heads(x: Tensor, matrix: tuple[int, ...]) -> Tensor:
        return x if x.shape == heads + matrix else broadcast_to(x, batch + matrix).reshape(heads + matrix)

    scores = (*batch, q.shape[-2], k.shape[-2])
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else as_number(f"{name}: scale", scale)
    masks = [] if attn_mask is None else [attn_mask]
    for mask in masks:
        require_tensors(name, q, mask)
        if mask.dtype.is_integer or broadcast(name, mask.shape, scores) != scores:
            raise ValueError(
                f"{name}: mask {mask._value.spec} must be bool or float, and broadcast to {scores}"
            )
    q, k, v = (as_heads(x, x.shape[-2:]) for x in product_operands(name, [q, k, v]))
    masks = [
        as_heads(to_dtype(mask, q.dtype) if mask.dtype.is_float else mask, scores[-2:]) for mask in masks
    ]
    if dropout_p:
        weights, _ = _weights(q, k, masks[0] if masks else None, is_causal, scale)
        out = to_dtype(dropout(weights, dropout_p), v.dtype) @ v
    else:
        out = _attention(q, k, v, *masks, causal=is_causal, scale=scale)
    return out if batch == heads else out.reshape(batch + out.shape[2:])
