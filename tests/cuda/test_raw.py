"""Users' kernels in CUDA C++ and PTX. Compiling them and checking their arguments needs no card."""

import re
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

import adjoin as aj
from adjoin.backend import Operand, RawLaunch
from adjoin_cuda.compiler import Compiler
from adjoin_cuda.raw.modules import build
from adjoin_cuda.raw.parameters import packed

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SOURCE = """
struct Pair { int a; float b; };
extern "C" __global__ void mixed(
    const float* __restrict__ x, double* out, int i, long long big, float f, double d, bool flag, Pair pair,
    const void* absent
) {
    double all[] = {x[0], 1. * i, 1. * big, f, d, 1. * flag, 1. * pair.a, pair.b, 1. * !absent};
    out[threadIdx.x] = all[threadIdx.x];
}
template <class T> __global__ void reversed(const T* x, T* out) {
    extern __shared__ char room[];
    T* kept = (T*)room;
    int row = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x;
    kept[threadIdx.x] = x[row + threadIdx.x];
    __syncthreads();
    out[row + threadIdx.x] = kept[blockDim.x - 1 - threadIdx.x];
}
__global__ void histogram(const long long* x, unsigned* counts) { atomicAdd(counts + x[threadIdx.x], 1); }
"""
PTX = """// .entry old(.param .u32 a)
.version 7.0
.target sm_75
.address_size 64
.visible .entry fill(.param .u64 out, .param .f32 value, .param .u32 n)
{
    .reg .pred %p;  .reg .u32 %i, %n;  .reg .u64 %at, %step;  .reg .f32 %v;
    ld.param.u64 %at, [out];  ld.param.f32 %v, [value];  ld.param.u32 %n, [n];
    mov.u32 %i, %tid.x;
    setp.lt.u32 %p, %i, %n;
    mul.wide.u32 %step, %i, 4;  add.u64 %at, %at, %step;
    @%p st.f32 [%at], %v;
    ret;
}
"""
X, OUT = RawLaunch.Pointer(0), RawLaunch.Pointer(1)
NUMBERS = -3, 2**40, 2, 0.1, True, struct.pack("if", 7, 0.5), None


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return aj.compile if request.param == "compiled" else lambda function: function


def arguments(source, name, args, dtypes=(aj.float32, aj.float64)):
    launch = RawLaunch(source, name, args, (1, 1, 1), (1, 1, 1), 0, (False,))
    return packed(
        launch, build(Compiler(80), source, name).parameters, [Operand((1,), each, (0,)) for each in dtypes]
    )


def test_numbers_take_the_types_of_the_parameters():
    expected = [struct.pack(form, n) for form, n in zip("iqfd?", NUMBERS)]
    assert arguments(SOURCE, "mixed", (X, OUT, *NUMBERS)) == [0, 1, *expected, NUMBERS[5], bytes(8)]
    assert arguments(PTX.replace("\n", "\r\n"), "fill", (X, 2, 2)) == [
        0,
        struct.pack("f", 2),
        struct.pack("i", 2),
    ]


@pytest.mark.parametrize(
    ("source", "name", "args", "message"),
    [
        (SOURCE, "mixed", (X, OUT), "takes 9 arguments, but got 2"),
        (
            SOURCE,
            "mixed",
            (OUT, OUT, *NUMBERS),
            "argument 0 is float64, but the kernel takes a pointer to float32",
        ),
        (SOURCE, "mixed", (5, OUT, *NUMBERS), "argument 0 is 5, but the kernel takes a tensor"),
        (
            SOURCE,
            "mixed",
            (X, OUT, 1.5, *NUMBERS[1:]),
            "argument 2 is 1.5, but the kernel takes a 32-bit int",
        ),
        (SOURCE, "mixed", (X, OUT, 2**31, *NUMBERS[1:]), "argument 2 is 2147483648, which does not fit"),
        (
            SOURCE,
            "mixed",
            (X, OUT, 1, X, *NUMBERS[2:]),
            "argument 3 is a tensor, but the kernel takes a 64-bit int",
        ),
        (SOURCE, "reversed<short>", (X, OUT), "takes a pointer to int16"),
        (SOURCE, "missing", (), '"missing" is undefined'),
        ("\n__global__ void f() { oops }", "f", (), r'\(2\): error: identifier "oops"'),
        (PTX, "fill", (0.5, 1, 1), "argument 0 is 0.5, but the kernel takes a 64-bit int"),
        (PTX, "old", (), "no such kernel; it has fill"),
        (PTX, "fill", (X, X, 1), "argument 1 is a tensor, but the kernel takes a 32-bit float"),
    ],
    ids=lambda value: "" if value in (SOURCE, PTX) else None,
)
def test_a_call_that_does_not_fit_is_refused(source, name, args, message):
    with pytest.raises((TypeError, ValueError, OverflowError, RuntimeError), match=message):
        arguments(source, name, args)


def test_cudas_headers():
    source = "#include <cuda_fp16.h>\n__global__ void f(const half* x, float* out) { *out = *x; }"
    assert arguments(source, "f", (X, OUT), (aj.float16, aj.float32)) == [0, 1]
    with pytest.raises(TypeError, match="is bfloat16, but the kernel takes a pointer to float16"):
        arguments(source, "f", (X, OUT), (aj.bfloat16, aj.float32))


def test_the_users_macros_stay_the_users():
    source = "#define T float\n#define number 3\n__global__ void f(const volatile T* x) {}"
    assert arguments(source, "f", (X,)) == [0]
    with pytest.raises(TypeError, match="is int32, but the kernel takes a pointer to float32"):
        arguments(source, "f", (X,), (aj.int32,))


def test_the_example_compiles():
    source = runpy.run_path(str(EXAMPLES / "cuda_kernel.py"))["SOURCE"]
    assert arguments(source, "backward", (*[X] * 5, 9)) == [0] * 5 + [struct.pack("i", 9)]


def test_each_kind_of_argument_arrives(card, mode):
    mixed = aj.raw_kernel(SOURCE, "mixed")
    run = mode(lambda x: mixed(x[1:], aj.Output(9, aj.float64), *NUMBERS, grid=1, block=9))
    for first in 4, 5:
        assert run(aj.asarray([0.0, first], device=card)).tolist() == [first, -3, 2**40, 2, 0.1, 1, 7, 0.5, 1]


@pytest.mark.parametrize("shared", [256, 60_000])
def test_a_template_with_shared_memory_between_other_ops(card, mode, shared):
    kernel = aj.raw_kernel(SOURCE, "reversed<int>")

    @mode
    def run(x):
        flipped = kernel(x.mT + 1, aj.Output((2, 3, 64), x.dtype), grid=(3, 2), block=64, shared=shared)
        return aj.concat([x.reshape(-1)[:1], flipped.reshape(-1)]) * 2

    for seed in range(3):
        data = np.random.default_rng(seed).integers(0, 999, (2, 64, 3), np.int32)
        expected = np.append(data[0, 0, 0], (data.mT + 1)[..., ::-1]) * 2
        assert run(aj.asarray(data, device=card)).tolist() == expected.tolist()


def test_a_zeroed_output_is_zeroed_at_each_call(card, mode):
    histogram = aj.raw_kernel(SOURCE, "histogram")
    run = mode(lambda x: histogram(x, aj.Output(3, aj.int32, zeroed=True), grid=1, block=len(x)))
    assert [run(aj.asarray([2, 0, 2, 2], device=card)).tolist() for _ in range(3)] == [[1, 0, 3]] * 3


def test_ptx(card, mode):
    fill = aj.raw_kernel(PTX, "fill")
    assert (
        mode(lambda: fill(aj.Output(5, aj.float32), 1.5, 5, grid=1, block=32, device=card) + 1)().tolist()
        == [2.5] * 5
    )


def test_the_card_outlives_bad_launches(card, mode):
    def run(ptx=PTX, **sizes):
        fill = aj.raw_kernel(ptx, "fill")
        return mode(
            lambda: fill(aj.Output(1, aj.float32), 1, 1, **{"grid": 1, "block": 1} | sizes, device=card)
        )()

    for name, size in ("block", 2048), ("grid", (1, 2**32 + 1)), ("shared", 2**20):
        with pytest.raises(ValueError, match=f"fill: {name}"):
            run(**{name: size})
    with pytest.raises(RuntimeError, match="fill: loading it failed"):
        run(PTX.replace("mov.u32", "oops.u32"))
    assert run().item() == 1


@pytest.mark.parametrize("example", ["cuda_kernel", "triton_kernel"])
def test_the_examples_learn(cuda, capsys, example):
    if example == "triton_kernel":
        pytest.importorskip("triton")
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    difference, first, last = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert difference < 1e-4 and last < first / 10
