"""Reading and editing the nodes of a graph that is being built."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from adjoin.backend import Access, Kernel, Store, const, dtypes
from adjoin_cuda import driver

_KERNEL, _MEMSET = 0, 2  # CUgraphNodeType
_FULL_EDGE = bytes(8)  # CUgraphEdgeData
_EARLY_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # programmatic: see `await_inputs` in the prelude
_SMALL = 1 << 20
_DTYPES = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32}


class _Memset(ctypes.Structure):
    """CUDA_MEMSET_NODE_PARAMS."""

    _fields_ = (
        ("target", c_size_t),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("itemsize", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


def connect(graph: c_void_p, before: list[int], node: int, early: bool) -> None:
    """Makes `node` follow others. With `early`, it starts while those that are kernels still run."""
    edges = b"".join(_EARLY_EDGE if early and _kind(each) == _KERNEL else _FULL_EDGE for each in before)
    (sources, count), (targets, _) = driver.array(before), driver.array([node] * len(before))
    driver.call("cuGraphAddDependencies_v2", graph, sources, targets, edges, count)


def remove(node: int) -> tuple[list[int], list[int]]:
    """Takes a node out of its graph, and gives those that it followed and those that followed it."""
    before = _listed("cuGraphNodeGetDependencies_v2", c_void_p(node), with_edges=True)
    after = _listed("cuGraphNodeGetDependentNodes_v2", c_void_p(node), with_edges=True)
    driver.call("cuGraphDestroyNode", c_void_p(node))
    return before, after


def small_memsets(graph: c_void_p) -> Iterator[tuple[int, Kernel, int]]:
    """Each such node, a kernel that does the same, and the address of that kernel's buffer."""
    for node in [node for node in _listed("cuGraphGetNodes", graph) if _kind(node) == _MEMSET]:
        memset = _Memset()
        driver.call("cuGraphMemsetNodeGetParams", c_void_p(node), byref(memset))
        if memset.height == 1 and 0 < memset.width <= _SMALL and memset.target % 16 == 0:
            dtype = _DTYPES[memset.itemsize]
            store = Store(Access(0, (1,)), const(memset.value % (1 << 8 * dtype.itemsize), dtype))
            yield node, Kernel((memset.width,), (), (dtype,), (store,)), memset.target


def _listed(function: str, of: c_void_p, with_edges: bool = False) -> list[int]:
    """The nodes that a function of the driver lists."""
    count = c_size_t()
    driver.call(function, of, None, *[None] * with_edges, byref(count))
    nodes, edges = (c_void_p * count.value)(), (c_uint64 * count.value)()
    if count.value:
        driver.call(function, of, nodes, *[edges] * with_edges, byref(count))
    return list(nodes)


def _kind(node: int) -> int:
    kind = ctypes.c_int()
    driver.call("cuGraphNodeGetType", c_void_p(node), byref(kind))
    return kind.value
