"""Hard keys to sort, and the order that they must come out in."""

import numpy as np

from adjoin.backend import dtypes


def keys(dtype, shape):
    """Any bits at all, with many repeats, and for floats both zeros and both infinities."""
    rng = np.random.default_rng(0)
    if dtype is dtypes.bool:
        return rng.random(shape) < 0.5
    values = rng.integers(0, 256, (shape[-1] + 6) * dtype.itemsize, np.uint8).view(dtype.numpy)
    values[:6] = (
        [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan] if dtype.is_float else [0, 1, 2, 3, *dtype.limits]
    )
    return rng.choice(values, shape)


def order_of(x, descending):
    with np.errstate(invalid="ignore"):
        ranks = np.unique(x.astype(dtypes.from_numpy(x.dtype).wide.numpy), return_inverse=True)[1]
    return np.argsort((-ranks if descending else ranks).reshape(x.shape), kind="stable")
