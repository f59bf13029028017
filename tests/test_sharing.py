"""Memory shared with NumPy and PyTorch on the host, and copies that share none."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn
from adjoin.backend import HOST
from adjoin.core.dtypes import ALL


@pytest.fixture
def host(device):
    if not device.backend.sharing or device.backend.sharing.device != HOST:
        pytest.skip(f"{device} does not share the host's memory")
    return device


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "offset": lambda x: x[1:, 1::2],
    "0-d": lambda x: x[1, 2, ...],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_numpy_shares_both_ways(host, view):
    array = np.arange(15, dtype=np.float32).reshape(3, 5)
    tensors = aj.from_dlpack(view(array)), aj.asarray(view(array), copy=False)
    array += 1
    for x in tensors:
        assert (x + 1).tolist() == (view(array) + 1).tolist()
        assert np.shares_memory(np.from_dlpack(x), array)

    x = aj.asarray(array)
    view(array)[...] = -1
    np.from_dlpack(view(x))[...] = -1
    assert x.tolist() == array.tolist()


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_pytorch_shares_both_ways(host, dtype):
    torch = pytest.importorskip("torch")
    if dtype not in host.backend.dtypes:
        pytest.skip(f"{host} has no {dtype}")
    theirs = torch.tensor([0, 1, 1], dtype=getattr(torch, dtype.name))
    x = aj.from_dlpack(theirs)
    assert (x.dtype, x.tolist()) == (dtype, theirs.tolist())
    back = torch.from_dlpack(x)
    assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs.data_ptr())
    assert aj.asarray(theirs).dtype is dtype


def test_writes_to_a_tensor_never_reach_the_other_owner(host):
    array = np.zeros(8, np.float32)
    borrowed, lent = aj.from_dlpack(array), aj.zeros(8)
    theirs = np.from_dlpack(lent)
    for x in borrowed, lent:
        x += 1
        x[0] = 5
        assert x.tolist() == [5] + [1] * 7
    assert not array.any() and not theirs.any()


def test_copies_do_not_see_outside_writes(host):
    array = np.zeros(4, np.float32)
    x, assigned = aj.from_dlpack(array), aj.ones(4)
    snapshot = assigned.detach()
    assigned[...] = x
    same = aj.compile(lambda x: x.copy())
    same(snapshot)
    copies = [x.copy(), copy.deepcopy(x), aj.asarray(x, copy=True), aj.from_dlpack(array, copy=True)]
    copies += [assigned, same(x), aj.asarray(array), np.from_dlpack(x, copy=True)]
    array += 1
    assert [each.tolist() for each in copies] == [[0] * 4] * len(copies)


def test_compiled_functions_leave_shared_state_alone(host):
    array = np.zeros(4, np.float32)
    total = aj.from_dlpack(array)

    @aj.compile
    def count():
        total[...] = total + 1

    count()
    first = np.from_dlpack(total)
    count()
    second = np.from_dlpack(total)
    count()
    count()
    assert [each[0] for each in (array, first, second, total.numpy())] == [0, 1, 2, 4]


@pytest.mark.parametrize("owner", ["numpy", "adjoin"])
def test_compiled_functions_see_outside_writes_to_state_they_read(host, owner):
    table = aj.from_dlpack(np.ones(8, np.float32)[1::2]) if owner == "numpy" else aj.ones(4)
    read = aj.compile(lambda: (table * 2, table[1:]))
    read()
    theirs = np.from_dlpack(table)
    results = [read()]
    for _ in range(2):
        theirs += 1
        results.append(read())
    assert [(a.tolist(), b.tolist()) for a, b in results] == [([2 * n] * 4, [n] * 3) for n in (1, 2, 3)]


def test_an_outside_write_to_a_result_leaves_the_compiled_functions_constant_alone(host):
    constant = aj.compile(lambda: aj.asarray([1.0, 2.0]))
    for _ in range(3):
        result = constant()
        assert result.tolist() == [1, 2]
        np.from_dlpack(result)[...] = 9


def test_memory_lives_as_long_as_either_owner(host):
    gc.collect()
    before = host.memory().used
    theirs, unused = np.from_dlpack(aj.ones(1000)), aj.ones(1000).__dlpack__()
    assert host.memory().used == before + 8000 and theirs.sum() == 1000
    del theirs, unused
    assert host.memory().used == before

    array = np.ones(4)
    alive, x = weakref.ref(array), aj.from_dlpack(array)[1:]
    del array
    assert alive() is not None
    del x
    assert alive() is None


def test_read_only_memory_stays_so(host):
    x = aj.asarray(b"abc", copy=False)
    assert x.tolist() == [97, 98, 99]
    assert not np.from_dlpack(x).flags.writeable


def test_what_cannot_be_shared_is_copied_or_refused():
    array = np.arange(4, dtype=np.float32)
    unaligned = np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1)
    for data in array[::-1], array.astype(">f4"), unaligned:
        assert aj.from_dlpack(data, device=aj.device()).tolist() == data.tolist()
        with pytest.raises(ValueError, match=r"asarray: .* needs a copy, but copy=False"):
            aj.asarray(data, copy=False)
    for data, options in ([1.0], {}), (array, {"dtype": aj.int32}), (array, {"device": "meta"}):
        with pytest.raises(ValueError, match="needs a copy, but copy=False"):
            aj.asarray(data, copy=False, **options)
    with pytest.raises(BufferError, match="meta cannot share"):
        np.from_dlpack(aj.ones(2, device="meta"))
    with pytest.raises(aj.TraceError, match="cannot share memory"):
        aj.compile(lambda x: np.from_dlpack(x))(aj.ones(2))


def test_empty_tensors_cross_over(host):
    assert aj.from_dlpack(np.from_dlpack(aj.ones((0, 3)))).shape == (0, 3)


def test_sharing_reports_a_bad_index(host):
    with pytest.raises(IndexError, match="index 7"):
        np.from_dlpack(aj.ones(2)[aj.asarray([7])])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_clones_keep_their_kind_their_tags_and_their_ties(clone):
    p = nn.Parameter(aj.arange(6, dtype=aj.bfloat16, device="cpu").reshape(2, 3).T)
    p.decays = False
    first, second, shape_only = clone([p, p, aj.zeros((10**6, 10**6), device="meta")])
    assert first is second and type(first) is nn.Parameter and first.requires_grad
    assert (first.dtype, first.tolist(), first.decays) == (aj.bfloat16, p.tolist(), False)
    assert (shape_only.shape, shape_only.device) == ((10**6, 10**6), aj.device("meta"))


def test_memory_of_an_unknown_device_comes_as_its_owners_copy():
    class Remote:
        def __dlpack_device__(self):
            return 8, 0

        def __dlpack__(self, *, max_version, dl_device=None, copy=None):
            if dl_device != (1, 0) or copy is False:
                raise BufferError("this needs a copy")
            return np.arange(3).__dlpack__(max_version=max_version)

    assert aj.from_dlpack(Remote()).tolist() == aj.asarray(Remote()).tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="no installed device"):
        aj.from_dlpack(Remote(), copy=False)
