"""Elementwise kernels on the values at which scalar ops go wrong."""

import math

import numpy as np

from adjoin.backend import Access, Expr, Kernel, Store, call, const, dtypes

BINARY_MATH = {"pow", "atan2", "fmod", "copysign", "hypot"}
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 2, 3, -3, 1e-40, 1e-310, 88.7, -103, 709.7, -745, 3e38]
SPECIAL += [math.inf, -math.inf, math.nan]


def load(buffer, dtype):
    return Expr("load", dtype, attr=Access(buffer, (1,)))


def elementwise(inputs, values):
    """A kernel that stores each of `values`, and its arrays."""
    size = len(inputs[0])
    arrays = [*inputs, *(np.zeros(size, value.dtype.numpy) for value in values)]
    stores = tuple(Store(Access(len(inputs) + i, (1,)), value) for i, value in enumerate(values))
    return Kernel((size,), (), tuple(dtypes.from_numpy(a.dtype) for a in arrays), stores), arrays


def samples(dtype):
    if dtype is dtypes.bool:
        return np.array([False, True, True])
    if dtype.is_integer:
        low, high = dtype.limits
        return np.array(
            [0, 1, 2, 7, 100, high, high - 1, low + 1, low // 3, high // 3, max(low, -5)], dtype.numpy
        )
    edges = [
        127.5,
        128,
        256,
        -129,
        65504,
        65520,
        2.0**31,
        -(2.0**31),
        2.0**63,
        2.0**64,
        1 + 2**-8,
        1 + 3 * 2**-8,
    ]
    with np.errstate(over="ignore"):
        return np.array(SPECIAL + edges).astype(dtype.numpy)


def pairs(values):
    return [grid.reshape(-1) for grid in np.meshgrid(values, values)]


def exact_ops(dtype):
    a, b = load(0, dtype), load(1, dtype)
    values = [call(op, a, b) for op in ("max", "min", "lt", "le", "eq", "ne")]
    values.append(call("where", call("lt", a, b), b, const(1, dtype)))
    if dtype is not dtypes.bool:
        values += [call(op, a, b) for op in ("add", "sub", "mul")] + [call(op, a) for op in ("neg", "abs")]
    if dtype.is_float:
        values += [call(op, a, b) for op in ("div", "copysign", "fmod")]
        values += [call(op, a) for op in ("sqrt", "floor", "ceil", "trunc", "rint")]
        values.append(Expr("bitcast", dtypes.from_numpy(np.dtype(f"i{dtype.itemsize}")), (a,)))
    else:
        values += [call(op, a, b) for op in ("and", "or", "xor")] + [call("not", a)]
    if dtype.is_integer:
        values += [call(op, a, call("and", b, const(7, dtype))) for op in ("shl", "shr")]
    return elementwise(pairs(samples(dtype)), values)


def math_inputs(op, dtype):
    """Special values, then numbers of every size, then the range where most functions bend."""
    rng = np.random.default_rng(0)
    with np.errstate(over="ignore"):
        special = np.array(SPECIAL).astype(dtype.numpy)

    def spread():
        any_bits = rng.integers(0, 256, 20000 * dtype.itemsize, np.uint8).view(dtype.numpy)
        moderate = [rng.uniform(-limit, limit, 10000).astype(dtype.numpy) for limit in (1, 5, 110, 750)]
        return np.concatenate([any_bits[~np.isnan(any_bits)][:19000], *moderate])

    return [
        np.concatenate([start, spread()]) for start in (pairs(special) if op in BINARY_MATH else [special])
    ]
