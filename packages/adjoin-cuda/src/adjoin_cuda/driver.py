"""The CUDA driver through ctypes: its calls cost the least that way, and are the same in CUDA 12 and 13."""

import ctypes
import functools
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from adjoin.backend import NoRoomError

OUT_OF_MEMORY = 2
_NOT_INITIALIZED = 3
_NO_DEVICE = 100
_OLDEST = 12010  # from here on, a kernel may take more than 4 KiB of arguments
_BRIEF = "cuCtxSetCurrent", "cuGraphExecKernelNodeSetParams_v2", "cuEventRecord", "cuStreamWaitEvent"
"""These keep the interpreter's lock. Winning it back from a loader's threads takes longer than they do."""


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class KernelNodeParams(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("parameters", POINTER(c_char_p)),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """The started driver. Its functions return a status, and take every 64-bit value as a ctypes object."""
    path = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        cuda, holding = ctypes.CDLL(path), ctypes.PyDLL(path)
    except OSError as error:
        raise RuntimeError(f"no NVIDIA driver was found ({error}); install version 530 or later") from None
    status = cuda.cuInit(0)
    if status == _NO_DEVICE:
        raise RuntimeError("the NVIDIA driver sees no card; check `nvidia-smi` and $CUDA_VISIBLE_DEVICES")
    if status == _NOT_INITIALIZED:
        raise forked_error()
    if status:
        raise RuntimeError(f"the NVIDIA driver did not start ({_describe(cuda, status)}); check `nvidia-smi`")
    for name in filter(
        functools.partial(hasattr, holding), _BRIEF
    ):  # `version` refuses a driver that lacks one
        setattr(cuda, name, getattr(holding, name))
    return cuda


def forked_error() -> RuntimeError:
    return RuntimeError(
        "CUDA cannot be used in a child forked after it started; "
        'start the process with multiprocessing.get_context("spawn"), or use the CPU in it'
    )


def _describe(cuda: ctypes.CDLL, status: int) -> str:
    text = c_char_p()
    cuda.cuGetErrorString(status, byref(text))
    return f"error {status}: {(text.value or b'unknown').decode()}"


def check(status: int, what: str) -> None:
    if status:
        kind = NoRoomError if status == OUT_OF_MEMORY else RuntimeError
        raise kind(f"{what} failed with CUDA {_describe(library(), status)}")


def call(name: str, *args: Any) -> None:
    check(getattr(library(), name)(*args), name)


def create(name: str, *args: Any) -> c_void_p:
    """The handle that a function writes to its first argument."""
    handle = c_void_p()
    call(name, byref(handle), *args)
    return handle


def query(name: str, *args: Any) -> int:
    """The integer that a function writes to its first argument."""
    value = c_int()
    call(name, byref(value), *args)
    return value.value


def version() -> int:
    """The newest CUDA that the driver runs, as in 12030."""
    found = query("cuDriverGetVersion")
    if found < _OLDEST:
        raise RuntimeError("the NVIDIA driver is too old; install version 530 or later")
    return found


def array(handles: list[int]) -> tuple[Any, c_size_t]:
    """`handles` as the pointer and the count that the driver takes."""
    return (c_void_p * len(handles))(*handles), c_size_t(len(handles))
