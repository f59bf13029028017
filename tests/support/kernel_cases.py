"""Hand-built kernels with awkward shapes and strides, for the tests of backends that generate code."""

import math

import numpy as np
import pytest

from adjoin.backend import Access, Expr, Kernel, Scatter, Store, call, cast, const, dtypes
from adjoin.core.dtypes import bfloat16, float16, float32, float64, int64


class Builder:
    """Makes a kernel, with arrays that are just large enough for its accesses."""

    def __init__(self, parallel, reduced=()):
        self.parallel, self.reduced, self.shape = tuple(parallel), tuple(reduced), (*parallel, *reduced)
        self.arrays, self.stores, self.rng = [], [], np.random.default_rng(0)

    def dense(self, *axes):
        """The strides of an array that has these axes, outermost first."""
        strides = [0] * len(self.shape)
        for index, axis in enumerate(axes):
            strides[axis] = math.prod(self.shape[inner] for inner in axes[index + 1 :])
        return tuple(strides)

    def buffer(self, strides, dtype, extra=0):
        reach = [stride * (extent - 1) for stride, extent in zip(strides, self.shape)]
        size = sum(map(abs, reach)) + 1 + extra
        data = self.rng.standard_normal(size) if dtype.is_float else self.rng.integers(-9, 9, size)
        self.arrays.append(data.astype(dtype.numpy))
        return Access(len(self.arrays) - 1, tuple(strides), -sum(min(each, 0) for each in reach))

    def load(self, strides, dtype=float32):
        return Expr("load", dtype, attr=self.buffer(strides, dtype))

    def gather(self, strides, index, limit):
        return Expr("load", float32, (index,), self.buffer(strides, float32, limit))

    def indices(self, strides, limit):
        node = self.load(strides, int64)
        self.arrays[-1] = self.rng.integers(0, limit, len(self.arrays[-1]))
        return node

    def store(self, strides, value):
        self.stores.append(Store(self.buffer(strides, value.dtype), value))
        return self

    def done(self):
        buffers = tuple(dtypes.from_numpy(array.dtype) for array in self.arrays)
        return Kernel(self.parallel, self.reduced, buffers, tuple(self.stores)), self.arrays


def axis(number):
    return Expr("axis", int64, attr=number)


def strided(seed):
    """Elementwise work on operands that are permuted, broadcast, stepped and reversed at random."""
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(0, 4))
    b = Builder(rng.choice([1, 2, 3, 7, 16, 33, 70], rank).tolist())

    def operand():
        axes = [int(each) for each in rng.permutation(rank) if rng.random() < 0.85]
        step = int(rng.choice([1, 1, 1, 2, 3, -1]))
        dtype = rng.choice([float32, float32, bfloat16, float64, dtypes.int8, dtypes.bool])
        return cast(b.load([step * stride for stride in b.dense(*axes)], dtype), float32)

    value = call("sub", call("max", operand(), operand()), operand())
    b.store(b.dense(*range(rank)), value)
    if seed % 3 == 0:
        b.store(b.dense(*reversed(range(rank))), cast(value, bfloat16))
    return b.done()


def transposed(dtype, shape=(3, 301, 270)):
    b = Builder(shape)
    return b.store(b.dense(0, 1, 2), b.load(b.dense(0, 2, 1), dtype)).done()


def reduction(op, dtype, parallel, reduced, layout):
    b = Builder(parallel, reduced)
    return b.store(b.dense(*range(len(parallel))), call(op, b.load(b.dense(*layout), dtype))).done()


def softmax(rows, length, layout):
    """Two levels of reductions, with stores before, between and after them."""
    b = Builder([rows], [length])
    full, x = b.dense(*layout), b.load(b.dense(*layout))
    shifted = call("sub", x, call("amax", x))
    total = call("sum", call("exp", shifted))
    b.store(full, call("neg", x)).store(full, shifted).store(full, call("div", call("exp", shifted), total))
    return b.store(b.dense(0), call("log", total)).store(b.dense(0), call("sum", call("mul", x, x))).done()


def embedding(width):
    b = Builder([50, width])
    row = call("mul", b.indices(b.dense(0), 9), const(width, int64))
    return b.store(b.dense(0, 1), b.gather(b.dense(1), row, 9 * width)).done()


def padding():
    """Along the vector axis the clamped index is equal, then mixed, then consecutive."""
    b = Builder([5, 150])
    index = call(
        "min", call("max", call("sub", axis(1), const(37, int64)), const(0, int64)), const(69, int64)
    )
    inside = call("lt", axis(0), const(4, int64))
    return b.store(
        b.dense(0, 1), call("where", inside, b.gather((70, 0), index, 70), const(0, float32))
    ).done()


def picking():
    b = Builder([77])
    return b.store((1,), b.gather((10,), b.indices((1,), 10), 10)).done()


def product(b, left, right, result, types=(float32, float32)):
    dot = Expr("dot", types[0].wide, (b.load(left, types[0]), b.load(right, types[1])))
    bias = b.load(b.dense(len(b.parallel) - 1), dot.dtype)
    return b.store(result, call("max", call("add", dot, bias), const(-1, dot.dtype))).done()


def matmul(m, n, k, left=(0, 2), right=(2, 1), result=(0, 1), types=(float32, float32)):
    b = Builder([m, n], [k])
    return product(b, b.dense(*left), b.dense(*right), b.dense(*result), types)


def batched(batch, m, n, k):
    b = Builder([*batch, m, n], [k])
    return product(b, b.dense(0, 2, 1, 4), b.dense(0, 3, 4), b.dense(0, 1, 2, 3))


def convolution(n, side, outputs, inputs, stride=1, flipped=False, channels_last=True):
    b = Builder([n, side, side, outputs], [3, 3, inputs])
    padded = (side - 1) * stride + 3
    row, pixel, channel = (padded * inputs, inputs, 1) if channels_last else (padded, 1, padded**2)
    image = padded**2 * inputs, row * stride, pixel * stride, 0, row, pixel, channel
    weights = (0, 0, 0, 9, -3, -1, 9 * outputs) if flipped else b.dense(3, 6, 4, 5)
    return product(b, image, weights, b.dense(0, 1, 2, 3) if channels_last else b.dense(0, 3, 1, 2))


def weight_gradient(n, side, outputs, inputs):
    b = Builder([outputs, inputs, 3, 3], [n, side, side])
    row = (side + 2) * inputs
    return product(
        b, b.dense(4, 5, 6, 0), (0, 1, row, inputs, row * (side + 2), row, inputs), b.dense(0, 1, 2, 3)
    )


def depthwise(side=6, window=3, channels=20):
    b, row = Builder([side, side, channels], [window] * 2), (side + window - 1) * channels
    return product(b, (row, channels, 1, row, channels), b.dense(3, 4, 2), b.dense(0, 1, 2))


def update_in_place():
    b = Builder([70, 90], [40])
    gradient = Expr("dot", float32, (b.load(b.dense(2, 0)), b.load(b.dense(2, 1))))
    weight, moment = b.load(b.dense(0, 1)), b.load(b.dense(0, 1))
    b.stores += (
        Store(moment.attr, call("add", moment, gradient)),
        Store(weight.attr, call("sub", weight, moment)),
    )
    return b.store(b.dense(0, 1), cast(call("lt", axis(1), axis(0)), dtypes.uint8)).done()


def scatter(dtype, batch, rows, count, width, accumulate):
    rng = np.random.default_rng(0)
    target, source = (rng.normal(0, 9, (batch, n, width)).astype(dtype.numpy) for n in (rows, count))
    index = rng.integers(-1, rows, (batch, count))
    return Scatter(dtype, batch, rows, count, width, accumulate), [target, index, source]


CASES = [
    *((strided, seed) for seed in range(24)),
    *((transposed, dtype) for dtype in (dtypes.uint8, bfloat16, float32, float64)),
    *(
        (reduction, op, dtype, [5], [37], (0, 1))
        for op in ("sum", "prod", "amax", "amin")
        for dtype in (float32, int64)
    ),
    (reduction, "sum", float32, [], [], ()),
    (reduction, "sum", float32, [4], [1], (0, 1)),
    (reduction, "sum", float32, [], [4099], (0,)),
    (reduction, "sum", float64, [130], [300], (1, 0)),
    (reduction, "amin", dtypes.uint8, [3], [300], (1, 0)),
    (reduction, "sum", float32, [7], [50, 3, 20], (1, 0, 3, 2)),
    (reduction, "sum", float32, [7, 33], [9, 5], (2, 0, 3, 1)),
    (reduction, "amax", float32, [900, 64], [4], (0, 2, 1)),
    *(
        (softmax, rows, length, layout)
        for rows, length in ((300, 10), (9, 128), (70, 1500))
        for layout in ((0, 1), (1, 0))
    ),
    (embedding, 3),
    (embedding, 128),
    (padding,),
    (picking,),
    *(
        (matmul, 67, 100, 131, left, right, result)
        for left in ((0, 2), (2, 0))
        for right in ((2, 1), (1, 2))
        for result in ((0, 1), (1, 0))
    ),
    *(
        (matmul, *sizes)
        for sizes in ((1, 1, 1), (1, 200, 70), (200, 1, 70), (9, 64, 50), (301, 10, 20), (13, 700, 1))
    ),
    (matmul, 330, 600, 40),
    (matmul, 3, 256, 7000),
    (matmul, 40, 130, 2100),
    (matmul, 20, 20, 9000, (0, 2), (1, 2)),
    *(
        (matmul, 47, 50, 300, (0, 2), (1, 2), (0, 1), types)
        for types in ((float64,) * 2, (bfloat16,) * 2, (float16,) * 2)
    ),
    (matmul, 48, 64, 30, (2, 0), (2, 1), (0, 1), (bfloat16, float32)),
    (batched, (2, 3), 40, 33, 32),
    (batched, (700, 1), 2, 3, 3),
    (convolution, 2, 12, 32, 3),
    (convolution, 3, 7, 70, 33, 2),
    (convolution, 2, 8, 24, 40, 1, True),
    (convolution, 2, 16, 12, 5, 1, False, False),
    (convolution, 2, 21, 12, 5, 2, False, False),
    (weight_gradient, 3, 10, 32, 3),
    (weight_gradient, 2, 8, 70, 20),
    (matmul, 3, 132, 300, (0, 2), (1, 2)),
    (depthwise,),
    (depthwise, 12, 5, 37),
    (update_in_place,),
    (scatter, float32, 1, 40, 900, 130, True),
    (scatter, int64, 50, 5, 200, 1, True),
    (scatter, bfloat16, 3, 5, 20, 19, False),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}{case[1:]}")
