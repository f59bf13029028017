"""Each way in which the generator lays a kernel out, against the IR's NumPy evaluator."""

import math

import numpy as np
import pytest

import adjoin as aj
from adjoin.backend import (
    MATH,
    Access,
    Expr,
    Kernel,
    Program,
    Ref,
    Scatter,
    Step,
    Store,
    call,
    cast,
    const,
    dtypes,
)
from adjoin.backend.evaluator import run_kernel, run_scatter
from adjoin_cuda import codegen

f16, bf16, f32, f64 = dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64
i64 = dtypes.int64
H100 = codegen.Target(90, 132)


class Builder:
    """Collects the buffers of one kernel, with random contents."""

    def __init__(self, parallel, reduced=()):
        self.parallel, self.reduced = parallel, reduced
        self.shape = parallel + reduced
        self.rng = np.random.default_rng(0)
        self.dtypes, self.arrays, self.stores = [], [], []

    def access(self, dtype, order, offset=0, extra=0):
        """A new buffer. `order` is its strides, or a string of its axes from the outermost."""
        strides = order
        if isinstance(order, str):
            strides, size = [0] * len(self.shape), 1
            for axis in map(int, reversed(order)):
                strides[axis], size = size, size * self.shape[axis]
        size = 1 + offset + extra + sum(max(s, 0) * (n - 1) for s, n in zip(strides, self.shape))
        values = self.rng.standard_normal(size) if dtype.is_float else self.rng.integers(-200, 200, size)
        self.dtypes.append(dtype)
        self.arrays.append((values > 0 if dtype is dtypes.bool else values).astype(dtype.numpy))
        return Access(len(self.arrays) - 1, tuple(strides), offset)

    def load(self, dtype, order, offset=0):
        return Expr("load", dtype, attr=self.access(dtype, order, offset))

    def wide(self, dtype, order, offset=0):
        return cast(self.load(dtype, order, offset), dtype.wide)

    def store(self, value, order, offset=0):
        self.stores.append(Store(self.access(value.dtype, order, offset, extra=8), value))

    def done(self):
        return Kernel(self.parallel, self.reduced, tuple(self.dtypes), tuple(self.stores)), self.arrays


def axis(number):
    return Expr("axis", i64, attr=number)


def affine(rows, columns, dtype, order="01", offset=0):
    b = Builder((rows, columns))
    scaled = call("mul", b.wide(dtype, order, offset), b.wide(dtype, "1"))
    b.store(cast(call("add", scaled, b.wide(dtype, "0")), dtype), "01")
    return b.done()


def in_place(size):
    b = Builder((size,))
    old = b.load(f32, "0")
    b.stores.append(Store(old.attr, call("sub", old, call("mul", b.load(f32, ""), b.load(f32, "0")))))
    return b.done()


def reversed_with_positions():
    b = Builder((5, 12))
    b.store(b.load(f32, (12, -1), 11), "01")
    b.store(call("mul", call("sub", axis(1), axis(0)), const(2**40, i64)), "01")
    b.store(call("rem", call("sub", axis(1), const(7, i64)), const(3, i64)), "10")
    return b.done()


def gather(rows, width):
    b = Builder((rows, width))
    index = b.load(i64, "0")
    b.arrays[0] %= 50
    table = b.access(f32, "1", extra=50 * width)
    b.store(Expr("load", f32, (call("mul", index, const(width, i64)),), table), "01")
    return b.done()


def every_op(dtype):
    b = Builder((67,))
    x, y = b.load(dtype, "0"), b.load(dtype, "0")
    unary, binary = ["neg", "abs"], ["add", "sub", "mul", "max", "min", "lt", "le", "eq", "ne"]
    if dtype.is_float:
        b.arrays[0][:4] = np.nan, np.inf, -np.inf, -0.0
        pairs = {"pow", "atan2", "fmod", "copysign", "hypot"}
        unary, binary = unary + sorted(MATH - pairs), [*binary, "div", *sorted(pairs)]
    elif dtype.is_integer:
        unary, binary = [*unary, "not"], [*binary, "and", "or", "xor"]
        small = call("or", call("and", y, const(6, dtype)), const(1, dtype))
        for op in ("shl", "shr", "quot", "rem"):
            b.store(call(op, x, small), "0")
    else:
        unary, binary = ["not"], [*binary[3:], "and", "or", "xor"]
    for value in [call(op, x) for op in unary] + [call(op, x, y) for op in binary]:
        b.store(value, "0")
    b.store(call("where", call("lt", x, y), x, const(dtype.limits[0], dtype)), "0")
    return b.done()


def every_cast(dtype):
    b = Builder((64,))
    x = b.load(dtype, "0")
    if dtype.is_float:
        b.arrays[0][:8] = np.nan, np.inf, -np.inf, 300.5, -300.5, 60000, -0.9, 127.5
    for other in dtypes.ALL:
        b.store(cast(x, other), "0")
        if other.itemsize == dtype.itemsize and other.is_integer and dtype is not dtypes.bool:
            b.store(Expr("bitcast", other, (x,)), "0")
    return b.done()


def softmax(rows, length, dtype, order="01"):
    b = Builder((rows,), (length,))
    x = b.wide(dtype, order)
    top = call("amax", x)
    weight = call("exp", call("sub", x, top))
    total = call("sum", weight)
    b.store(cast(call("div", weight, total), dtype), order)
    b.store(call("mul", x, b.wide(dtype, "1")), order)
    b.store(call("add", top, call("log", total)), "0")
    return b.done()


def moments(parallel, reduced, dtype, order):
    b = Builder(parallel, reduced)
    x, kept = b.wide(dtype, order), "".join(map(str, range(len(parallel))))
    b.store(call("sum", call("abs", x)), kept)
    old = b.load(dtype.wide, kept)
    b.stores.append(Store(old.attr, call("add", old, call("sum", call("mul", x, x)))))
    return b.done()


def argmax(rows, length, dtype, order):
    b = Builder((rows,), (length,))
    x = b.wide(dtype, order)
    b.store(call("amin", call("where", call("eq", x, call("amax", x)), axis(1), const(length, i64))), "0")
    b.store(call("sum", cast(call("lt", x, const(1, x.dtype)), i64)), "0")
    b.store(call("prod", cast(x, dtypes.uint8)), "0")
    return b.done()


def pooling(channels):
    b = Builder((7, channels), (3,))
    at = call(
        "max",
        call("add", call("mul", axis(0), const(2, i64)), call("sub", axis(2), const(1, i64))),
        const(0, i64),
    )
    x = Expr("load", bf16, (call("mul", at, const(channels, i64)),), b.access(bf16, "1", extra=14 * channels))
    b.store(cast(call("amax", cast(x, f32)), bf16), "01")
    return b.done()


def product(parallel, reduced, dtype, left, right, special=False):
    b = Builder(parallel, reduced)
    total = Expr("dot", dtype.wide, (b.load(dtype, left), b.load(dtype, right)))
    if special:
        b.arrays[0][:3], b.arrays[1][0] = (np.inf, 1, 1), 0
        b.arrays[0][-1], b.arrays[1][-1] = -np.inf, np.nan
    kept = "".join(map(str, range(len(parallel))))
    total = call("mul", total, const(math.prod(reduced) ** -0.5, total.dtype))
    b.store(cast(call("add", total, b.wide(dtype, kept[-1])), dtype), kept)
    b.store(total, kept[::-1])
    return b.done()


def gated(rows, units, inner, dtype, gates, right="12", special=False):
    b = Builder((rows, units), (inner,))
    x = b.load(dtype, "02")
    strides, step = ((0, inner, 1), units * inner) if right == "12" else ((0, 1, gates * units), units)
    weight = b.access(dtype, strides, extra=(gates - 1) * step)
    b.arrays[0][1] = np.inf if special else 1
    total = b.load(f32, "01")
    for gate in reversed(range(gates)):
        dot = Expr("dot", f32, (x, Expr("load", dtype, attr=weight._replace(offset=gate * step))))
        scaled = call("mul", dot, const(inner**-0.5, f32))
        total = call("sub", call("tanh", scaled), total)
        b.store(scaled, "01")
    b.store(total, "01")
    return b.done()


def tallied(parts, rows, length, dtype):
    b = Builder((parts, rows), (length,))
    x = b.wide(dtype, "012")
    b.arrays[0][:] = np.round(8 * b.arrays[0])
    centred = call("sub", x, call("amax", x))
    b.store(cast(centred, dtype), "012")
    for term in x, call("mul", centred, x):
        b.store(Expr("tally", f32, (term,), (1,)), "02")
    return b.done()


def large_product(parallel, reduced, dtype, left, right, residual=False):
    """Of whole numbers, so that the sums are exact and round as the reference's do."""
    b = Builder(parallel, reduced)
    total = Expr("dot", f32, (b.load(dtype, left), b.load(dtype, right)))
    b.arrays[:] = [np.round(2 * array) for array in b.arrays]
    kept = "".join(map(str, range(len(parallel))))
    rounded = cast(total, dtype)
    total = call("add", cast(rounded, f32), b.wide(dtype, kept[-1]))
    b.store(cast(total, dtype), kept)
    if len(parallel) == 3 and parallel[1] <= 16:
        b.store(Expr("tally", f32, (cast(rounded, f32),), (1,)), "02")
    if residual:
        old = b.load(f32, kept)
        b.stores.append(Store(old.attr, call("add", call("add", old, b.load(f32, "0")), total)))
    return b.done()


def scatter(dtype, batch, rows, count, width, accumulate):
    rng = np.random.default_rng(0)
    target, source = (rng.normal(0, 9, batch * n * width).astype(dtype.numpy) for n in (rows, count))
    return Scatter(dtype, batch, rows, count, width, accumulate), [
        target,
        rng.integers(-1, rows, batch * count),
        source,
    ]


CASES = [
    (affine, 3, 5, f32),
    (affine, 300, 1024, f32),
    (affine, 600, 1024, bf16),
    (affine, 600, 512, f16, "01", 1),
    (affine, 400, 400, f64, "10"),
    (affine, 1000, 1028, f32, "10"),
    (affine, 4099, 4096, bf16),
    (in_place, 1),
    (in_place, 4099),
    (in_place, 9_000_004),
    (reversed_with_positions,),
    (gather, 9, 7),
    (gather, 900, 256),
    *((every_op, dtype) for dtype in dtypes.ALL if dtype.wide is dtype),
    *((every_cast, dtype) for dtype in dtypes.ALL),
    *((softmax, 13, length, f32) for length in (1, 2, 10, 128, 768, 4099, 20000)),
    (softmax, 3, 50304, bf16),
    (softmax, 40, 300, f16, "10"),
    (softmax, 6, 9, f64, "10"),
    (moments, (), (100_001,), f32, "0"),
    (moments, (128,), (2048,), bf16, "10"),
    (moments, (3,), (1000,), f32, "10"),
    (moments, (9, 64), (333,), bf16, "021"),
    (moments, (6,), (5, 64), f32, "102"),
    (moments, (4096,), (20,), f32, "10"),
    *((argmax, 24, 700, dtype, order) for dtype in (bf16, dtypes.int8, i64) for order in ("01", "10")),
    (pooling, 16),
    (pooling, 3),
    *(
        (product, (m, n), (k,), dtype, left, right)
        for m, n, k in [(33, 10, 77), (64, 256, 320)]
        for dtype in (f32, bf16)
        for left in ("02", "20")
        for right in ("12", "21")
    ),
    (product, (128, 512), (784,), f32, "02", "12"),
    (product, (512, 784), (40,), f32, "20", "21"),
    (product, (1024, 384), (32,), f16, "02", "12"),
    (product, (2048, 128), (520,), bf16, "02", "21"),
    (product, (2056, 520), (72,), bf16, "20", "12"),
    (product, (40, 24), (2, 28), bf16, (64, 0, 32, 1), "213"),
    (product, (40, 24), (2, 28), f16, (64, 0, 32, 1), "231"),
    (product, (70, 50), (30,), f64, "02", "21"),
    (product, (40, 24), (64,), f32, "02", "12", True),
    (product, (5, 20, 12), (16,), f32, "013", "032"),
    (product, (700, 2, 2), (3,), f32, "013", "032"),
    (product, (50,), (300,), bf16, "01", "1"),
    (product, (2, 6, 6, 8), (3, 3, 4), f32, (256, 32, 4, 0, 32, 4, 1), "3456"),
    (product, (2, 8, 6, 6), (4, 3, 3), f16, (256, 0, 8, 1, 64, 8, 1), "1456"),
    *(
        (large_product, (m, n), (k,), bf16, left, right, residual)
        for m, n, k, residual in [(4096, 1536, 72, True), (2440, 1000, 328, False), (392, 520, 1400, True)]
        for left in ("02", "20")
        for right in ("12", "21")
    ),
    (large_product, (256, 16, 3080), (24,), bf16, "013", "23"),
    (large_product, (301, 8, 136), (832,), bf16, "013", "32", True),
    (gated, 64, 256, 256, f32, 4, "21"),
    (gated, 5, 37, 70, f32, 4, "12", True),
    (gated, 48, 192, 192, f32, 2),
    (gated, 100, 70, 64, bf16, 4),
    (gated, 700, 250, 24, f16, 2, "21"),
    (tallied, 300, 16, 768, bf16),
    (tallied, 270, 7, 130, f32),
    (tallied, 264, 20, 3000, f16),
    (large_product, (2100, 500, 2), (136,), bf16, "03", "123"),
    (large_product, (2048, 1001), (136,), bf16, "02", "12", True),
    (large_product, (60, 40, 900), (128,), bf16, "103", "23"),
    (large_product, (2048, 1024), (192,), f16, "02", "12"),
    (large_product, (9, 1001, 776), (40,), f16, "013", "32", True),
    (scatter, f32, 1, 256, 2048, 128, True),
    (scatter, f32, 1, 1000, 300, 200, True),
    (scatter, f64, 3, 2, 1500, 1, True),
    (scatter, dtypes.int8, 70, 9, 4, 3, True),
    (scatter, bf16, 2, 40, 100, 24, False),
    (scatter, dtypes.bool, 1, 40, 100, 1, False),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}{case[1:]}")
both_modes = pytest.mark.parametrize("generic", [True, False], ids=["generic", "specialised"])


def is_tallied(work):
    return isinstance(work, Kernel) and bool(work.tallies)


@every_case
@both_modes
def test_matches_the_reference(cuda, case, generic):
    work, arrays = case[0](*case[1:])
    if is_tallied(work) and (generic or not cuda.welcomes(work)):
        pytest.skip("this kernel would not be given a tally")
    buffers = [cuda.allocate(array.nbytes) for array in arrays]
    for buffer, array in zip(buffers, arrays):
        cuda.upload(buffer, array.view(np.uint8))
    refs = tuple(Ref(slot, 0) for slot in range(len(arrays)))
    step = Step(work, refs, (True,) * len(refs), (), "test")
    cuda.link(Program((step,), tuple(array.nbytes for array in arrays), generic), {})(buffers)

    (run_kernel if isinstance(work, Kernel) else run_scatter)(
        work, [array.view(np.uint8) for array in arrays]
    )
    for buffer, expected in zip(buffers, arrays):
        found = np.empty_like(expected)
        cuda.download(buffer, found.view(np.uint8))
        dtype = dtypes.from_numpy(expected.dtype)
        if dtype.is_float and isinstance(work, Kernel):
            tolerance = {bf16: 2**-7, f16: 2**-10, f32: 2e-6, f64: 1e-14}[dtype]
            np.testing.assert_allclose(found.astype(float), expected.astype(float), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


def test_float32_division_is_all_but_correctly_rounded(card):
    edges = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, -3, 1e-45, 1e-39, 3e38], np.float32)
    bits = np.random.default_rng(0).integers(0, 2**32, (2, 1 << 20), np.uint32)
    a, b = np.concatenate([np.reshape(np.meshgrid(edges, edges), (2, -1)), bits.view(np.float32)], axis=1)
    found = (aj.asarray(a, device=card) / aj.asarray(b, device=card)).numpy()
    with np.errstate(all="ignore"):
        expected = a / b
        ordinary = abs(expected) > 2**-100
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    steps = abs(found.view(np.int32).astype(int) - expected.view(np.int32))
    assert steps[~np.isnan(expected)].max() <= 1
    assert steps[ordinary].mean() < 1e-5


@pytest.mark.parametrize("arch", [75, 90])
@both_modes
def test_compiles(arch, generic):
    from adjoin_cuda.compiler import Compiler

    works = [case[0](*case[1:])[0] for case in CASES]
    assert all(codegen.welcomes(work, H100) for work in filter(is_tallied, works))
    works = [work for work in works if not is_tallied(work) or (arch == 90 and not generic)]
    launches = [
        codegen.assemble([codegen.generate(work, H100._replace(arch=arch), generic)]) for work in works
    ]
    assert all(launch.shared <= (227 if arch == 90 and not generic else 64) * 1024 for launch in launches)
    assert all(Compiler(arch).binaries([launch.source for launch in launches]))


@pytest.mark.parametrize(
    ("part", "size"), [("forward", 40), ("gradients", 64), ("queries", 32), ("keys", 128)]
)
@pytest.mark.parametrize("dtype", [f16, f32], ids=str)
def test_compiles_attention_for_sm_90(part, size, dtype):
    from adjoin_cuda.compiler import Compiler

    names = "q", "k", "v", "out", "lse", "mask", "g", "to_q", "to_k", "to_v", "mean", "share"
    arrays = tuple((name, (8000, 800, 8, 1)) for name in names)
    work = codegen.Attention(part, dtype, 2, 3, 100, 70, (size, size), True, 0.5, arrays)
    assert all(Compiler(90).binaries([codegen.assemble([codegen.generate(work, H100, False)]).source]))


@pytest.mark.parametrize(
    "build",
    [
        lambda n: affine(n, 10, f32),
        lambda n: in_place(n),
        lambda n: softmax(n, 10, bf16),
        lambda n: moments((), (n,), f32, "0"),
        lambda n: moments((64,), (n,), f32, "10"),
        lambda n: product((n, 32), (16,), f32, "02", "12"),
        lambda n: product((32, 16), (n,), f32, "20", "21"),
        lambda n: scatter(f32, 1, 50, n, 8, True),
    ],
)
def test_generic_code_serves_every_batch_size(build):
    sources = {codegen.assemble([codegen.generate(build(n)[0], H100, True)]).source for n in (2, 7, 64, 1001)}
    assert len(sources) == 1
