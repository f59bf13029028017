"""Descriptions of matrices for the copy engine of sm_90, which a kernel takes after its addresses."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p

from adjoin_cuda import driver
from adjoin_cuda.codegen import Launch, TensorMap

_BYTES, _ALIGNMENT = 128, 64
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _ZEROS = 1, 0, 3, 2, 0  # enumerations in cuda.h


def arguments(launch: Launch, addresses: Sequence[int]) -> bytes:
    """The kernel's one parameter."""
    plain = launch.arguments(addresses)
    if not launch.maps:
        return plain
    maps = (_encode(each, addresses[each.buffer] + each.offset) for each in launch.maps)
    return b"".join([plain, bytes(-len(plain) % _ALIGNMENT), *maps])


def _encode(matrix: TensorMap, address: int) -> bytes:
    room = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % _ALIGNMENT
    driver.call(
        "cuTensorMapEncodeTiled", c_void_p(start), _UINT16, 2,
        c_void_p(address or _ALIGNMENT),  # an argument has no address until the first call
        (c_uint64 * 2)(matrix.length, matrix.lines), (c_uint64 * 1)(matrix.pitch),
        (c_uint32 * 2)(matrix.box, matrix.box), (c_uint32 * 2)(1, 1),
        _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _ZEROS,
    )  # fmt: skip
    return ctypes.string_at(start, _BYTES)
