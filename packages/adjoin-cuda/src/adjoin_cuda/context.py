"""One card as this process sees it: its stream and its loaded kernels."""

import functools
import os
import threading
import weakref
from collections.abc import Collection
from ctypes import c_void_p
from typing import Any

from adjoin_cuda import driver
from adjoin_cuda.codegen import Launch, Target
from adjoin_cuda.wheels import needed

_PROCESSORS, _MAJOR, _MINOR, _MOST_SHARED = 16, 75, 76, 97  # CUdevice_attribute
_SHARED_LIMIT = 8  # CUfunction_attribute
_USUAL_SHARED = 48 * 1024
_OLDEST_ARCH = 75


class Context:
    def __init__(self, index: int) -> None:
        self.driver_version = driver.version()
        count = driver.query("cuDeviceGetCount")
        if not 0 <= index < count:
            raise RuntimeError(f"there is no card cuda:{index}; the driver sees {count}, numbered from 0")
        device = driver.query("cuDeviceGet", index)
        major, minor, processors, self.most_shared = (
            driver.query("cuDeviceGetAttribute", attribute, device)
            for attribute in (_MAJOR, _MINOR, _PROCESSORS, _MOST_SHARED)
        )
        self.target = Target(10 * major + minor, processors)
        if self.target.arch < _OLDEST_ARCH:
            raise RuntimeError(f"cuda:{index} is an sm_{self.target.arch} card; adjoin needs sm_75 or later")
        with needed("CuPy"):
            import cupy
        with needed("NVRTC"):
            from adjoin_cuda.compiler import Compiler

            self.compiler = Compiler(self.target.arch)
        if self.compiler.version[0] > self.driver_version // 1000:
            raise RuntimeError(
                f"the wheels are for CUDA {self.compiler.version[0]}, which this driver cannot run; "
                "update the driver, or install adjoin-cuda[cu12] in their place"
            )

        self.forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=functools.partial(_mark_forked, weakref.ref(self)))
        primary = driver.create("cuDevicePrimaryCtxRetain", device)
        self._make_current = functools.partial(driver.library().cuCtxSetCurrent, primary)
        self.enter()
        self._streams: list[Any] = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        # All work runs on the first, so memory may be reused as soon as the host lets go of it.
        self.stream, self.capture_stream, self.copy_stream = (c_void_p(each.ptr) for each in self._streams)
        self.capture_lock = threading.Lock()
        self._functions: dict[str, c_void_p] = {}

    def enter(self) -> None:
        """Makes this the calling thread's card. It comes before any other call to the driver."""
        if self.forked:
            raise driver.forked_error()
        self._make_current()

    def synchronize(self) -> None:
        self.enter()
        driver.call("cuStreamSynchronize", self.stream)

    def functions(self, launches: Collection[Launch]) -> list[c_void_p]:
        """The kernel of each launch. Once loaded, it stays for as long as the process lives."""
        missing = list({each.source: None for each in launches if each.source.name not in self._functions})
        for source, binary in zip(missing, self.compiler.binaries(missing)):
            module = driver.create("cuModuleLoadData", binary)
            self._functions[source.name] = driver.create("cuModuleGetFunction", module, source.name.encode())
        functions = [self._functions[launch.source.name] for launch in launches]
        for launch, function in zip(launches, functions):
            if launch.shared > _USUAL_SHARED:
                driver.call("cuFuncSetAttribute", function, _SHARED_LIMIT, self.most_shared)
        return functions


def _mark_forked(reference: "weakref.ref[Context]") -> None:
    if context := reference():
        context.forked = True
