"""Kernels in the place of the small memsets that libraries put into a graph.

A memset between two kernels leaves the card idle for several microseconds; a kernel there does not.
"""

import ctypes
from ctypes import byref, c_size_t, c_uint, c_void_p

from adjoin.backend import Access, Kernel, Store, const, dtypes
from adjoin_cuda import driver

MEMSET_NODE = 2
_LARGEST = 1 << 20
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


def as_kernel(node: int) -> tuple[Kernel, int] | None:
    """The kernel that does what a memset node does, and the address of its buffer."""
    memset = _Memset()
    driver.call("cuGraphMemsetNodeGetParams", c_void_p(node), byref(memset))
    if memset.height != 1 or not 0 < memset.width <= _LARGEST or memset.target % 16:
        return None
    dtype = _DTYPES[memset.itemsize]
    store = Store(Access(0, (1,)), const(memset.value % (1 << 8 * dtype.itemsize), dtype))
    return Kernel((memset.width,), (), (dtype,), (store,)), memset.target
