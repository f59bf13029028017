"""DLPack with CuPy and PyTorch on a card. One side is kept busy, so that a missing wait gives wrong data."""

import gc

import numpy as np
import pytest

import adjoin as aj

SIZE = 2**20

SPIN = """
extern "C" __global__ void spin() {
    for (long long start = clock64(); clock64() - start < 200000000;) {}
}
"""


@pytest.fixture(autouse=True)
def on_card(device, card):
    with card:
        yield


@pytest.fixture
def cupy(card):
    return pytest.importorskip("cupy")


@pytest.fixture
def torch(card):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def stall(cupy, cuda):
    """Holds up a stream, by default adjoin's, for about a tenth of a second."""
    kernel = cupy.RawKernel(SPIN, "spin")

    def stall(stream=None):
        with cupy.cuda.ExternalStream(stream or cuda.context.stream.value):
            kernel((1,), (1,), ())

    return stall


# Each test goes round twice, since in the first round compiling may outlast the stall.
ROUNDS = 1.0, 2.0


@pytest.mark.parametrize("own_stream", [False, True])
def test_cupy_waits_for_our_work(cupy, stall, own_stream):
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
        for n in ROUNDS:
            x = aj.full(SIZE, n)
            stall()
            theirs = cupy.from_dlpack(x + x)
            assert (theirs.get() == 2 * n).all()
            del theirs


def test_we_wait_for_cupy(cupy, stall):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs = cupy.zeros(SIZE, np.float32)
        for n in ROUNDS:
            stall(stream.ptr)
            theirs.fill(n)
            assert (aj.from_dlpack(theirs).numpy() == n).all()


def test_borrowed_memory_is_given_back_only_when_we_are_done(cupy, stall):
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.zeros(SIZE, np.float32)
        for n in ROUNDS:
            theirs.fill(n)
            x = aj.from_dlpack(theirs)
            stall()
            doubled = x + x
            del x
            theirs.fill(-1)
            assert (doubled.numpy() == 2 * n).all()


def test_lent_memory_is_written_only_when_the_borrower_is_done(cupy, stall):
    x = aj.ones(SIZE)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for n in ROUNDS:
            theirs = cupy.from_dlpack(x)
            stall(stream.ptr)
            seen = theirs + 0
            del theirs
            x += 1
            assert (seen.get() == n).all()


def test_views_share_their_address(cupy, card):
    theirs = cupy.arange(15, dtype=np.float32).reshape(3, 5)
    for view in theirs, theirs.T, theirs[1:, 1::2]:
        x = aj.asarray(view, copy=False)
        assert x.device is card and (x + 1).tolist() == (view + 1).tolist()
        back = cupy.from_dlpack(x)
        assert (back.data.ptr, back.strides) == (view.data.ptr, view.strides)
    assert cupy.from_dlpack(aj.ones((0, 3))).shape == (0, 3)
    assert np.from_dlpack(aj.arange(3), device="cpu").tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="moving host data"):
        aj.asarray(np.ones(2), copy=False)


def test_a_graph_reads_shared_state_and_never_writes_it(cupy, card):
    theirs = cupy.ones(SIZE, np.float32)
    step, total = aj.from_dlpack(theirs), aj.zeros(SIZE)

    @aj.compile
    def add():
        total[...] = total + step

    add()
    lent = cupy.from_dlpack(total)
    card.synchronize()
    theirs.fill(10)
    cupy.cuda.get_current_stream().synchronize()
    add()
    assert (total.numpy() == 11).all() and (lent.get() == 1).all()


def test_a_release_during_a_capture_is_put_off(cupy, cuda, card):
    first, second = cupy.from_dlpack(aj.ones(SIZE)), cupy.from_dlpack(aj.ones(SIZE))
    gc.collect()
    before = card.memory().used
    with cuda.context.capture_lock:
        del first
        assert card.memory().used == before
    del second
    assert card.memory().used == before - 2 * 4 * SIZE


def test_pytorch_and_we_wait_for_each_other(torch, stall):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        theirs = torch.zeros(SIZE, dtype=torch.bfloat16, device="cuda")
        for n in ROUNDS:
            stall(stream.cuda_stream)
            theirs.fill_(n)
            x = aj.from_dlpack(theirs)
            assert (x.numpy() == n).all()
            assert torch.from_dlpack(x).data_ptr() == theirs.data_ptr()
            stall()
            assert (torch.from_dlpack(x + x).cpu() == 2 * n).all()
