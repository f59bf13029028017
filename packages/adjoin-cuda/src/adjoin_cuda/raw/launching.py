"""Loading and launching users' kernels. To the rest of the backend each is a library's call."""

import ctypes
import functools
import math
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from typing import NamedTuple

from adjoin.backend import External, Operand, RawLaunch
from adjoin_cuda import driver
from adjoin_cuda.context import Context
from adjoin_cuda.operands import dense
from adjoin_cuda.raw.modules import build
from adjoin_cuda.raw.parameters import Parameter, packed

_MOST_THREADS, _STATIC_SHARED, _SHARED_LIMIT = 0, 1, 8  # CUfunction_attribute
_ERROR_LOG, _ERROR_LOG_SIZE = 5, 6  # CUjit_option
_LARGEST_GRID = 2**31 - 1, 65535, 65535


class _Function(NamedTuple):
    handle: c_void_p
    parameters: list[Parameter]
    threads: int
    """The most in a block."""
    shared: int
    """The most bytes that a launch may add."""


@functools.cache  # a loaded kernel stays for as long as the process lives
def _load(context: Context, source: str, name: str) -> _Function:
    image, symbol, parameters = build(context.compiler, source, name)
    module, log = c_void_p(), ctypes.create_string_buffer(8192)
    options, values = (
        (c_int * 2)(_ERROR_LOG, _ERROR_LOG_SIZE),
        (c_void_p * 2)(ctypes.addressof(log), len(log)),
    )
    status = driver.library().cuModuleLoadDataEx(byref(module), image, 2, options, values)
    driver.check(status, f"{log.value.decode(errors='replace')}\n{name}: loading it".lstrip())
    handle = driver.create("cuModuleGetFunction", module, symbol.encode())
    threads, static = (
        driver.query("cuFuncGetAttribute", each, handle) for each in (_MOST_THREADS, _STATIC_SHARED)
    )
    driver.call("cuFuncSetAttribute", handle, _SHARED_LIMIT, context.most_shared - static)
    return _Function(handle, parameters, threads, context.most_shared - static)


def claim(
    context: Context, launch: RawLaunch, inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> External | None:
    if not all(output.aligned for output in outputs):  # core suggests a place inside a larger array
        return None
    function = _load(context, launch.source, launch.name)
    arguments = packed(launch, function.parameters, [*inputs, *outputs])
    _check_sizes(launch, function)
    cleared = [
        (len(inputs) + i, c_size_t(math.prod(output.shape) * output.dtype.itemsize))
        for i, output in enumerate(outputs)
        if launch.zeroed[i]
    ]

    def call(stream: c_void_p, addresses: Sequence[int]) -> None:
        for buffer, size in cleared:
            driver.call("cuMemsetD8Async", c_uint64(addresses[buffer]), c_ubyte(0), size, stream)
        values = [
            each if isinstance(each, bytes) else addresses[each].to_bytes(8, "little") for each in arguments
        ]
        config = driver.LaunchConfig(launch.grid, launch.block, launch.shared, stream)
        status = driver.library().cuLaunchKernelEx(
            byref(config), function.handle, (c_char_p * len(values))(*values), None
        )
        driver.check(status, f"launching {launch.name}")

    strides = tuple(dense(output.shape) for output in outputs)
    return External(f"raw {launch.name}", call, (None,) * len(inputs), strides)


def _check_sizes(launch: RawLaunch, function: _Function) -> None:
    if any(size > most for size, most in zip(launch.grid, _LARGEST_GRID)):
        raise ValueError(f"{launch.name}: grid {launch.grid} exceeds CUDA's limit, {_LARGEST_GRID}")
    if math.prod(launch.block) > function.threads:
        raise ValueError(
            f"{launch.name}: block {launch.block} exceeds this kernel's {function.threads} threads"
        )
    if launch.shared > function.shared:
        raise ValueError(
            f"{launch.name}: shared is {launch.shared}, but the card has {function.shared} bytes"
        )
