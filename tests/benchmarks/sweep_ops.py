"""What the sweep calls for each row of the conformance table, and what PyTorch does in its place."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

import adjoin as aj
from adjoin.testing.samples import Data, flags, indices, numbers, positive, sample


class Size(NamedTuple):
    """Of matrices, and of images."""

    rows: int
    columns: int
    batch: int
    channels: int
    side: int


_TINY, _MILLIONS = Size(4, 8, 1, 4, 8), Size(1024, 2050, 16, 64, 56)
SIZES = {
    "cpu": {"tiny": _TINY, "medium": Size(127, 258, 3, 24, 19), "large": _MILLIONS},
    # A GPU is done with two million elements in the time that it takes to launch a kernel.
    "cuda": {"tiny": _TINY, "medium": _MILLIONS, "large": Size(4096, 4098, 64, 64, 56)},
}


def laid_out(data, *order):
    """`data` with its axes in `order` in memory."""

    def make(rng, dtype):
        return np.ascontiguousarray(data.make(rng, dtype).transpose(order)).transpose(np.argsort(order))

    return Data(make, data.dtype)


def enlarged(first, size):
    """The sample `first` with matrices for operands, drawn from its own values so that they suit the op."""

    def matrix(data):
        def make(rng, dtype):
            return rng.choice(np.ravel(data.make(rng, dtype)), size[:2])

        return Data(make, data.dtype) if isinstance(data, Data) else data

    return dataclasses.replace(first, args=tuple(map(matrix, first.args)))


def variants(size):
    """Samples by name, for each row that needs other or more than its first sample `enlarged`."""
    m, n, b, c, s = size
    x, across, block = numbers(m, n), laid_out(numbers(m, n), 1, 0), numbers(b, c * s, s)
    flat, image, signal = numbers(m * n), numbers(b, c, s, s), numbers(b, c, s * s)
    pixels, labels, picks = laid_out(image, 0, 2, 3, 1), indices(m, high=n), indices(m, n, high=n)
    few_values = Data(lambda rng, _: rng.integers(0, n, m * n // 8))

    def one(*args, **kwargs):
        return {"": sample(*args, **kwargs)}

    def lines(data=numbers):
        return {
            "rows": sample(data(m, n), axis=1),
            "columns": sample(data(m, n), axis=0),
            "middle axis": sample(data(b, c * s, s), axis=1),
            "short rows": sample(data(m * n // 5, 5), axis=1),
            "vector": sample(data(m * n), axis=0),
        }

    def images(*args, **kwargs):
        return {"": sample(image, *args, **kwargs), "channels last": sample(pixels, *args, **kwargs)}

    def heads(queries, keys, **kwargs):
        return sample(*(numbers(-(-b // 4), c // 4, length, c) for length in (queries, keys, keys)), **kwargs)

    def conv(data, window, groups=1, **kwargs):
        return sample(data, numbers(c, c // groups, window, window), numbers(c), groups=groups, **kwargs)

    def near_one(*shape):
        return numbers(*shape, low=0.999, high=1.001)

    def signs(*shape):
        return Data(lambda rng, _: rng.choice([-1.0, 1.0], shape))

    binary = {
        "": sample(x, x),
        "transposed": sample(x, across),
        "broadcast row": sample(x, numbers(n)),
        "broadcast column": sample(x, numbers(m, 1)),
        "short rows": sample(numbers(m * n // 3, 3), numbers(3)),
        "number": sample(x, 2.5),
        "bfloat16": sample(x, x).on(aj.bfloat16),
        "float64": sample(x, x).on(aj.float64),
    }
    shared = {
        "add multiply": binary,
        "exp sin": {"": sample(x), "float64": sample(x).on(aj.float64)},
        "zeros ones empty uniform normal": one((m, n)),
        "sum mean var std logsumexp max min argmax argmin vector_norm softmax log_softmax": lines(),
        "cumulative_sum normalize": lines(),
        "sort argsort": lines() | {"vector": sample(numbers(m * n // 8), axis=0)},
        "prod": lines(signs),  # PyTorch's product of millions of factors near 1 is off by 1%
        "cumulative_prod": lines(near_one),
        "any all count_nonzero": lines(flags),
        "unique_all unique_counts unique_inverse unique_values": one(few_values),
        "max_pool2d avg_pool2d": images(3, 2, 1) | {"2 by 2": sample(pixels, 2)},
        "max_pool1d min_pool1d avg_pool1d": one(signal, 3, 2, 1),
        "adaptive_avg_pool2d adaptive_max_pool2d": images(1) | {"uneven": sample(pixels, 5)},
        "adaptive_avg_pool1d adaptive_max_pool1d": one(signal, 1),
        "concat stack": {"": sample([x, x], axis=0), "last axis": sample([x, x], axis=-1)},
        "cross_entropy nll_loss": one(x, labels),
        "flatten matrix_transpose tril triu diff glu categorical": one(x),
    }
    return {name: samples for names, samples in shared.items() for name in names.split()} | {
        "pow": {"": sample(positive(m, n), x), "square": sample(x, 2), "root": sample(positive(m, n), 0.5)},
        "clip": one(x, -1, 1),
        "binary_cross_entropy_with_logits": one(x, numbers(m, n, low=0, high=1)),
        "astype": {"": sample(x, aj.bfloat16), "integer": sample(x, aj.int32)},
        "asarray": one(np.ones((m, n), np.float32), copy=True),
        "full": one((m, n), 2.5),
        "arange": one(m * n),
        "linspace": one(0, 1, m * n),
        "eye": one(m, n),
        "reshape": {"": sample(x, (n, m)), "transposed": sample(across, (-1,))},
        "expand_dims": one(x, 1),
        "squeeze": one(numbers(m, 1, n), 1),
        "permute_dims": one(block, (2, 0, 1)),
        "swapaxes": one(block, 0, 2),
        "moveaxis": one(block, 0, 2),
        "broadcast_to": one(numbers(n), (m, n)),
        "broadcast_arrays": one(x, numbers(n)),
        "flip": {"rows": sample(x, axis=(1,)), "columns": sample(x, axis=(0,))},
        "split": one(x, 2, axis=1),
        "unstack": one(block),
        "pad": one(x, 2),
        "repeat": one(x, 2, axis=1),
        "tile": one(x, (1, 2)),
        "roll": one(x, 3, axis=1),
        "meshgrid": one(numbers(m), numbers(n), indexing="ij"),
        "getitem": {
            "slice": sample(x, np.s_[1:, ::2]),
            "rows": sample(x, indices(m, high=m)),
            "elements": sample(x, (indices(m, n, high=m), picks)),
            "mask": sample(x, flags(m, n)).but(compiles=False),
            "mask of rows": sample(x, flags(m)).but(compiles=False),
        },
        "setitem": {
            "slice": sample(x, np.s_[:, 1:], numbers(n - 1)),
            "rows": sample(x, Data(lambda rng, _: rng.permutation(m), aj.int64), x),
            "mask": sample(x, flags(m, n), 0.0),
        },
        "take": {"rows": sample(x, indices(m, high=m), axis=0), "columns": sample(x, labels, axis=1)},
        "take_along_axis": one(x, picks, axis=1),
        "scatter_add": one(x, picks, x, axis=1),
        "dynamic_slice": one(x, indices(high=m // 2), m // 2),
        "embedding": one(indices(b, 4 * s, high=n), numbers(n, 4 * c)),
        "one_hot": one(labels, n),
        "nonzero": {"": sample(flags(m, n)).but(compiles=False)},
        "searchsorted": one(Data(lambda rng, _: np.linspace(-2, 2, n)), x),
        "isin": one(few_values, Data(lambda rng, _: rng.integers(0, n, n // 2))),
        "topk": {"": sample(x, 3), "half": sample(x, n // 2), "vector": sample(flat, c)},
        "matmul": {
            "": sample(numbers(m, m), numbers(m, n // 2)),
            "transposed": sample(laid_out(numbers(m, m), 1, 0), laid_out(numbers(m, n // 2), 1, 0)),
            "matrix and vector": sample(x, numbers(n)),
            "vector and matrix": sample(numbers(m), x),
            "vectors": sample(flat, flat),
            "batched": sample(numbers(b * c, s, s), numbers(b * c, s, s)),
            "many 3 by 3": sample(numbers(m * s, 3, 3), numbers(m * s, 3, 3)),
            "bfloat16": sample(numbers(m, m), numbers(m, n // 2)).on(aj.bfloat16),
            "float64": sample(numbers(m, m), numbers(m, n // 2)).on(aj.float64),
        },
        "linear": {
            "": sample(numbers(4 * c, n), x, numbers(m)),
            "batch 1": sample(numbers(1, n), x, numbers(m)),
        },
        "einsum": one("bij,bkj->bik", numbers(b, 4 * s, c), numbers(b, 4 * s, c)),
        "tensordot": one(numbers(m // 2, c, b), numbers(c, b, m // 2)),
        "vecdot": one(x, x),
        "conv2d": {
            "": conv(pixels, 3, padding=1),
            "channels first": conv(image, 3, padding=1),
            "1 by 1": conv(pixels, 1),
            "strided": conv(pixels, 3, stride=2, padding=1),
            "dilated": conv(pixels, 3, dilation=2),
            "grouped": conv(pixels, 3, 4, padding=1),
            "depthwise": conv(pixels, 3, c, padding=1),
            "depthwise 7 by 7": conv(pixels, 7, c, padding=3),
            "depthwise strided": conv(pixels, 3, c, stride=2, padding=1),
            "batch 1": conv(laid_out(numbers(1, c, s, s), 0, 2, 3, 1), 3, padding=1),
            "stem": sample(numbers(b, 3, 2 * s, 2 * s), numbers(c, 3, 7, 7), stride=2, padding=3),
        },
        "conv1d": one(signal, numbers(c, c, 3), numbers(c)),
        "conv_transpose1d": one(signal, numbers(c, c, 4), numbers(c), 2),
        "conv_transpose2d": one(
            laid_out(numbers(b, c, s // 2, s // 2), 0, 2, 3, 1), numbers(c, c, 4, 4), stride=2
        ),
        "scaled_dot_product_attention": {
            "": heads(4 * s, 4 * s),
            "causal": heads(*[min(m // 2, 1024)] * 2, is_causal=True),
            "one query": heads(1, m),
        },
        "layer_norm": one(x, (n,), numbers(n), numbers(n)),
        "rms_norm": one(x, (n,), numbers(n)),
        "batch_norm": images(None, None, numbers(c), numbers(c), training=True),
        "group_norm": images(4, numbers(c), numbers(c)),
        "interpolate": images(scale_factor=2) | {"bilinear": sample(pixels, scale_factor=2, mode="bilinear")},
        "min_pool2d": one(pixels, 2),
        "prelu": images(numbers(c)),
        "randint": one(0, 100, (m, n)),
        "bernoulli": one(numbers(m, n, low=0, high=1)),
        "permutation": one(m * n // 8),
    }


AS_LAYERS = {"lstm", "gru", "rnn"}
"""PyTorch has these only as layers, so they are timed as layers."""
RANDOM = {"uniform", "normal", "randint", "bernoulli", "permutation", "categorical", "dropout"}
UNDEFINED = {"empty", "empty_like"}
CREATING = {"asarray", "zeros", "ones", "full", "empty", "arange", "linspace", "eye"}
CREATING |= {"uniform", "normal", "randint", "permutation"}
"""These have no operand to tell them the device."""


def _setitem(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def _unique_all(x):
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True)
    places = torch.arange(len(x), device=x.device)
    first = torch.full_like(counts, len(x)).scatter_reduce(0, inverse, places, "amin")
    return values, first, inverse, counts


_PEERS = {
    "equal": torch.eq,
    "floor_divide": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "kl_div": lambda x, target, **options: F.kl_div(x, target, **options | {"reduction": "sum"}) / x.numel(),
    "bitwise_invert": torch.bitwise_not,
    "imag": torch.zeros_like,
    "astype": lambda x, dtype: x.to(dtype),
    "expand_dims": torch.unsqueeze,
    "permute_dims": torch.permute,
    "matrix_transpose": lambda x: x.mT,
    "broadcast_arrays": torch.broadcast_tensors,
    "flip": lambda x, dim: x.flip(dim),
    "split": torch.chunk,
    "unstack": torch.unbind,
    "pad": lambda x, width: F.pad(x, [width] * 4),
    "repeat": torch.repeat_interleave,
    "roll": lambda x, shift, dim: x.roll(shift, dim),
    "getitem": lambda x, key: x[key],
    "setitem": _setitem,
    "take": lambda x, index, dim: x.index_select(dim, index),
    "take_along_axis": lambda x, index, dim: x.gather(dim, index),
    "scatter_add": lambda x, index, values, dim: x.scatter_add(dim, index, values),
    "dynamic_slice": lambda x, start, size: x.index_select(0, start + torch.arange(size, device=x.device)),
    "max": torch.amax,
    "min": torch.amin,
    "var": lambda x, dim: x.var(dim, correction=0),
    "std": lambda x, dim: x.std(dim, correction=0),
    "vector_norm": torch.linalg.vector_norm,
    "vecdot": torch.linalg.vecdot,
    "cumulative_sum": torch.cumsum,
    "cumulative_prod": torch.cumprod,
    "sort": lambda x, dim: x.sort(dim=dim, stable=True).values,
    "argsort": lambda x, dim: x.argsort(dim=dim, stable=True),
    "nonzero": lambda x: x.nonzero(as_tuple=True),
    "unique_all": _unique_all,
    "unique_counts": lambda x: torch.unique(x, return_counts=True),
    "unique_inverse": lambda x: torch.unique(x, return_inverse=True),
    "unique_values": torch.unique,
    "min_pool1d": lambda x, *window: -F.max_pool1d(-x, *window),
    "min_pool2d": lambda x, *window: -F.max_pool2d(-x, *window),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "uniform": torch.rand,
    "normal": torch.randn,
    "bernoulli": lambda p: torch.rand_like(p) < p,
    "permutation": torch.randperm,
    "categorical": lambda logits: torch.multinomial(logits.softmax(-1), 1)[:, 0],
}


def peer(name):
    """PyTorch's function for a row. It takes `dim` for `axis`."""
    return _PEERS.get(name) or getattr(F, name, None) or getattr(torch, name)
