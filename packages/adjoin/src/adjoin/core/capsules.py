"""DLPack's capsules: reading another library's, and making our own.

NumPy makes ours, and we then put in the true dtype and device. So their destructors are C functions, which
are safe to call from any thread, with an exception pending, and at exit.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.value import Shape, dense_strides

VERSION = 1, 0
_READ_ONLY, _COPIED = 1, 2
_KINDS = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_CODES = {x: (4 if x is dtypes.bfloat16 else _KINDS[x.kind], 8 * x.itemsize, 1) for x in dtypes.ALL}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule that has no version begins."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_is_named = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _contents(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), None
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"from_dlpack: __dlpack__ gave {capsule!r}, which is not an unused DLPack capsule")
    header = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if header.major != VERSION[0]:
        raise BufferError(f"from_dlpack: adjoin reads DLPack {VERSION[0]}, not version {header.major}")
    return header.tensor, header


@dataclass(frozen=True)
class Exposed:
    """An array by its address, which is valid for as long as `owner` lives. Strides count elements."""

    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType
    readonly: bool
    owner: object
    device: tuple[int, int] | None = None
    """Where a capsule says that the memory is."""

    @staticmethod
    def of(capsule: object) -> "Exposed":
        """The capsule is not marked as used, so it frees the memory itself when it is dropped."""
        tensor, header = _contents(capsule)
        code = tensor.code, tensor.bits, tensor.lanes
        dtype = next((dtype for dtype, known in _CODES.items() if known == code), None)
        if dtype is None:
            raise TypeError(f"from_dlpack: adjoin has no dtype for DLPack's (code, bits, lanes) {code}")
        shape = tuple(tensor.shape[: tensor.ndim])
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
        readonly = header is not None and bool(header.flags & _READ_ONLY)
        address, device = (tensor.data or 0) + tensor.byte_offset, (tensor.device_type, tensor.device_id)
        return Exposed(address, shape, strides, dtype, readonly, capsule, device)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        size = self.dtype.itemsize
        return {
            "version": 3,
            "data": (self.address, self.readonly),
            "shape": self.shape,
            "strides": tuple(stride * size for stride in self.strides),
            "typestr": np.dtype(f"u{size}").str,
        }

    def bits(self) -> NDArray[Any]:
        """The elements as unsigned integers. Only if the memory is the host's may they be read."""
        return np.empty(self.shape, f"u{self.dtype.itemsize}") if 0 in self.shape else np.asarray(self)

    def capsule(self, device: tuple[int, int], versioned: bool, copied: bool) -> object:
        capsule = self.bits().__dlpack__(max_version=VERSION if versioned else None)
        tensor, header = _contents(capsule)
        tensor.data, tensor.byte_offset = 0 if 0 in self.shape else self.address, 0
        tensor.device_type, tensor.device_id = device
        tensor.code, tensor.bits, tensor.lanes = _CODES[self.dtype]
        if header is not None and copied:
            header.flags |= _COPIED
        return capsule
