"""Multi-head attention, with PyTorch's parameters, masks and results."""

import functools
import math
import operator
from collections.abc import Sequence

import adjoin as aj
from adjoin import DType, Tensor
from adjoin.core.tensor import require_tensors
from adjoin.nn import functional as F
from adjoin.nn import init
from adjoin.nn.layer import Where, blank, initialize
from adjoin.nn.linear import Linear
from adjoin.nn.module import Module

_NAME = "MultiheadAttention"


def causal_mask(queries: int, keys: int, device: Where, dtype: DType | None) -> Tensor:
    """What to add to the scores so that query `i` sees keys up to `i`."""
    return aj.triu(aj.full((queries, keys), -math.inf, dtype=dtype, device=device), k=1)


def _additive(mask: Tensor) -> Tensor:
    return aj.where(mask, -math.inf, 0.0) if mask.dtype is aj.bool else mask


def _one_mask(masks: Sequence[Tensor]) -> Tensor | None:
    """Masks that are true where a key is hidden, as one for `scaled_dot_product_attention`."""
    if not masks:
        return None
    if all(mask.dtype is aj.bool for mask in masks):
        return ~functools.reduce(operator.or_, masks)
    return functools.reduce(operator.add, map(_additive, masks))


class MultiheadAttention(Module):
    """Attention with `num_heads` heads, between a projection of its inputs and one of its result.

    Sequences are `(length, batch, features)`, `(batch, length, features)` with `batch_first`, or
    `(length, features)`. Keys and values have `kdim` and `vdim` features, by default `embed_dim`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"{_NAME}: embed_dim {embed_dim} does not divide into {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.batch_first = dropout, batch_first
        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = blank((3 * embed_dim, embed_dim), device, dtype) if packed else None
        if not packed:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                blank((embed_dim, width), device, dtype) for width in (embed_dim, self.kdim, self.vdim)
            )
        self.in_proj_bias = blank(3 * embed_dim, device, dtype) if bias else None
        with init.zero_init():
            self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        initialize(self)

    def _weights(self) -> Sequence[Tensor]:
        if self.in_proj_weight is None:
            return self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        return [self.in_proj_weight]

    def reset_parameters(self) -> None:
        self.out_proj.reset_parameters()
        for weight in self._weights():
            init.xavier_uniform_(weight)
        for bias in self.in_proj_bias, self.out_proj.bias:
            if bias is not None:
                init.zeros_(bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result in the shape of `query`, and the weights `(batch, queries, keys)` or None.

        A boolean mask is true where a key is *hidden*, and a float one is added to the scores.
        `key_padding_mask` is `(batch, keys)`, and `attn_mask` is `(queries, keys)` or
        `(batch * num_heads, queries, keys)`. With `is_causal`, query `i` sees keys up to `i`.
        Without `need_weights` the scores need not be stored, which is faster.
        """
        self._check(query, key, value)
        q, k, v = map(self._as_heads, self._projected(query, key, value))
        masks = self._masks((*q.shape[:3], k.shape[2]), query.ndim == 3, key_padding_mask, attn_mask)
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            masks += [causal_mask(q.shape[2], k.shape[2], q.device, q.dtype)] if is_causal else []
            scores = sum(map(_additive, masks), start=q * self.head_dim**-0.5 @ k.mT)
            weights = F.dropout(F.softmax(scores), dropout)
            heads = weights.astype(v.dtype) @ v
            weights = (weights.mean(1) if average_attn_weights else weights).astype(query.dtype)
        else:
            heads = F.scaled_dot_product_attention(q, k, v, _one_mask(masks), dropout, is_causal)
        rows = heads.swapaxes(1, 2) if self.batch_first or query.ndim == 2 else heads.permute(2, 0, 1, 3)
        out = self.out_proj(rows.reshape(query.shape))
        return out, weights if weights is None or query.ndim == 3 else weights[0]

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        require_tensors(_NAME, query, key, value)
        widths = self.embed_dim, self.kdim, self.vdim
        batch = 0 if self.batch_first else 1
        if (
            query.ndim not in (2, 3)
            or any(x.ndim != query.ndim or x.shape[-1] != n for x, n in zip((query, key, value), widths))
            or key.shape[:-1] != value.shape[:-1]
            or (query.ndim == 3 and query.shape[batch] != key.shape[batch])
        ):
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(
                f"{_NAME}: query {query.shape}, key {key.shape} and value {value.shape} must be "
                f"({axes}, features) with {widths} features, one batch size, and as many values as keys"
            )

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:  # one large product
            return aj.split(F.linear(query, packed, bias), 3, axis=-1)
        weights = self._weights() if packed is None else aj.split(packed, 3)
        biases = [None] * 3 if bias is None else aj.split(bias, 3)
        return list(map(F.linear, (query, key, value), weights, biases))

    def _as_heads(self, x: Tensor) -> Tensor:
        """A sequence as `(batch, heads, length, head_dim)`."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1)
        return x.reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2)

    def _masks(
        self, scores: tuple[int, ...], batched: bool, padding: Tensor | None, pairs: Tensor | None
    ) -> list[Tensor]:
        """The masks that are given, checked and ready to broadcast to the shape `scores`."""
        batch, heads, queries, keys = scores
        masks = []
        if padding is not None:
            _check_mask("key_padding_mask", padding, (batch, keys) if batched else (keys,))
            masks.append(padding.reshape(batch, 1, 1, keys))
        if pairs is not None:
            _check_mask("attn_mask", pairs, (queries, keys), (batch * heads, queries, keys))
            masks.append(pairs if pairs.ndim == 2 else pairs.reshape(scores))
        return masks

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}"


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    require_tensors(_NAME, mask)
    if mask.dtype.is_integer or mask.shape not in shapes:
        raise ValueError(
            f"{_NAME}: {name} must be bool or float, of shape {' or '.join(map(str, shapes))}, "
            f"not {mask.dtype} {mask.shape}"
        )
