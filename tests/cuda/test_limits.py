"""Work beyond a library's or the driver's limits goes to generated kernels. None of this needs a card."""

from types import SimpleNamespace

import pytest

import adjoin as aj
from adjoin.backend import Access, Expr, External, Kernel, NoRoomError, Operand, Store
from adjoin.nn import functional as F
from adjoin_cuda import CudaBackend, codegen, eager, graph
from adjoin_cuda.cublas import Cublas
from adjoin_cuda.cudnn import Array, Cudnn
from adjoin_cuda.operands import dense


class AnyProduct(Cublas):
    def __init__(self):
        self._plan = lambda problem: SimpleNamespace(workspace=0)


@pytest.fixture
def backend():
    """An A100 without memory, whose libraries accept all that they are offered."""
    backend = CudaBackend.for_arch("sm_80")
    backend.fast_paths.cublas = AnyProduct()
    return backend


def calls(backend, function, shapes, dtype):
    """The steps of the compiled function that fast paths have taken."""
    programs, link = [], backend.link
    backend.link = lambda program, fixed: programs.append(program) or link(program, fixed)
    with aj.Device("card", backend):
        tensors = [aj.zeros(shape, dtype=dtype) for shape in shapes]
    programs.clear()
    aj.compile(function)(*tensors)
    return [step for program in programs for step in program.steps if isinstance(step.work, External)]


def attention(x):
    return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "expected"),
    [
        (attention, [(65535, 1, 128, 64)], aj.float16, ["cudnn attention"]),
        (attention, [(65536, 1, 128, 64)], aj.float16, ["attention"]),
        (attention, [(1, 65536, 128, 64)], aj.float16, ["attention"]),
        (attention, [(256, 128, 1024, 64)], aj.float16, ["attention"]),
        (F.conv2d, [(511, 16, 512, 512), (8, 16, 1, 1)], aj.float16, ["cudnn conv_fprop"]),
        (F.conv2d, [(512, 16, 512, 512), (8, 16, 1, 1)], aj.float16, []),
        (F.conv2d, [(256, 16, 512, 512), (32, 16, 1, 1)], aj.float16, []),
        (aj.matmul, [(65535, 32, 32), (65535, 32, 32)], aj.float32, ["cublasLtMatmul"]),
        (aj.matmul, [(65536, 32, 32), (65536, 32, 32)], aj.float32, []),
        (aj.matmul, [(2**27 - 1, 16), (16, 2)], aj.float32, ["cublasLtMatmul"]),
        (aj.matmul, [(2**27, 16), (16, 2)], aj.float32, []),
        (F.linear, [(2, 16), (2**27, 16)], aj.float32, []),
        (aj.matmul, [(2**27, 16), (16, 2)], aj.float16, ["cublasLtMatmul"]),
    ],
)
def test_sizes_on_either_side_of_a_limit(backend, function, shapes, dtype, expected):
    assert [step.work.name for step in calls(backend, function, shapes, dtype)] == expected


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (aj.matmul, [(1024, 1024), (1024, 1024)]),
        (lambda x, weight: F.conv2d(x, weight).permute(0, 2, 3, 1), [(2, 16, 8, 8), (16, 16, 1, 1)]),
        (lambda x, weight: F.conv2d(x, weight).permute(0, 2, 3, 1), [(2, 3, 8, 8), (16, 3, 1, 1)]),
        (attention, [(1, 1, 64, 64)]),
    ],
)
@pytest.mark.parametrize("lead", [1, 8])
def test_a_result_inside_a_concatenation_is_aligned(backend, function, shapes, lead):
    def joined(first, *operands):
        return aj.concat([first, function(*operands).reshape(-1)])

    (step,) = calls(backend, joined, [(lead,), *shapes], aj.float16)
    assert all(ref.offset % 16 == 0 for ref in step.buffers)


@pytest.mark.parametrize(("workspace", "expected"), [(2**30, "cudnn attention"), (2**30 + 1, "attention")])
def test_attention_takes_no_huge_workspace(backend, workspace, expected):
    backend.fast_paths.cudnn = SimpleNamespace(plan=lambda *_, **__: SimpleNamespace(workspace=workspace))
    x, lse = (Operand(shape, aj.float16, dense(shape), True) for shape in [(8, 8, 4096, 64), (8, 8, 4096)])
    assert backend.claim("attention", [x] * 3, [x, lse], {"causal": False, "scale": 1}).name == expected


class NotSupportedError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "declines"),
    [
        (NotSupportedError(), True),
        (RuntimeError("finalize failed, and code: CUDNN_STATUS_NOT_SUPPORTED_SHAPE"), True),
        (RuntimeError("finalize failed, and code: CUDNN_STATUS_BAD_PARAM"), True),
        (RuntimeError("finalize failed, and code: CUDNN_STATUS_INTERNAL_ERROR"), False),
    ],
)
def test_cudnn_may_decline_in_several_ways(error, declines, monkeypatch):
    def refuse(*args, **options):
        raise error

    frontend = SimpleNamespace(
        __version__="1",
        backend_version=int,
        create_handle=int,
        cudnnGraphNotSupportedError=NotSupportedError,
        data_type=SimpleNamespace(FLOAT=0),
        pygraph=refuse,
    )
    monkeypatch.setattr("adjoin_cuda.wheels.load", lambda name: SimpleNamespace(_name=name))
    monkeypatch.setattr("adjoin_cuda.cudnn._load_frontend", lambda: frontend)
    library, arrays = Cudnn(codegen.Target(80, 108)), [Array((1,), (1,), aj.float32)]
    if declines:
        assert library.plan("key", arrays, arrays, list) is None
    else:
        with pytest.raises(RuntimeError, match="INTERNAL_ERROR"):
            library.plan("key", arrays, arrays, list)


def test_no_launch_has_more_blocks_than_a_grid_holds():
    def launch(parallel, length, value):
        store = Store(Access(2, (*dense(parallel), 0)), value)
        kernel = Kernel(parallel, (length,), (aj.float32,) * 3, (store,))
        return codegen.assemble([codegen.generate(kernel, codegen.Target(80, 108), generic=True)])

    a, b = (Expr("load", aj.float32, attr=Access(i, s)) for i, s in enumerate([(4, 2, 0, 1), (4, 0, 1, 2)]))
    assert 0 < launch((2**32, 2, 2), 2, Expr("dot", aj.float32, (a, b))).blocks < 2**31
    row = Expr("load", aj.float32, attr=Access(0, (1, 1)))
    sums = launch((2**32,), 4096, Expr("sum", aj.float32, (row,)))
    start = eager._kernel(None, sums, None, 3)
    for use in lambda: start([0, 0, 0]), lambda: graph._KernelNode(sums, None, []):
        with pytest.raises(ValueError, match="CUDA allows 2,147,483,647"):
            use()


@pytest.mark.parametrize("part", ["forward", "gradients", "queries", "keys"])
def test_attention_fits_the_least_shared_memory_of_a_card_with_tensor_cores(part):
    for sizes in (64, 64), (72, 128), (128, 128):
        work = codegen.Attention(part, aj.float16, 1, 1, 4096, 4096, sizes, True, 1.0, ())
        assert codegen.generate(work, codegen.Target(86, 80), generic=False).shared <= 99 * 1024
        floats = work._replace(dtype=aj.float32)  # only for cards with more
        assert codegen.generate(floats, codegen.Target(80, 108), generic=False).shared <= 163 * 1024


def test_the_pool_gives_way_when_the_driver_has_no_memory(backend):
    events = []

    def link(program, fixed):
        events.append("link")
        if "freed" not in events:
            raise NoRoomError
        return "linked"

    backend._link, backend._pool = link, SimpleNamespace(empty_cache=lambda: events.append("freed"))
    assert (CudaBackend.link(backend, None, {}), events) == ("linked", ["link", "freed", "link"])
