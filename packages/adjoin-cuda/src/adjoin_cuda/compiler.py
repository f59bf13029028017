"""Compiling generated kernels with NVRTC, which needs neither a card nor a driver."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from adjoin.backend import DiskCache
from adjoin_cuda.codegen import Source, hopper, program_text


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed: {status.name}")
    return values[0] if len(values) == 1 else values


class Compiler:
    """Makes machine code for one compute capability, and keeps it on disk."""

    def __init__(self, arch: int) -> None:
        self.version: tuple[int, ...] = tuple(_checked(nvrtc.nvrtcVersion()))
        known = _checked(nvrtc.nvrtcGetSupportedArchs())
        # A card newer than the compiler gets PTX, which its driver finishes.
        self._native = arch in known
        target = f"sm_{arch}" if self._native else f"compute_{max(each for each in known if each < arch)}"
        if arch == hopper.ARCH:
            target += "a"  # with the instructions that no later card has
        self._options = [f"--gpu-architecture={target}", "--std=c++17", "--disable-warnings"]
        if self.version >= (12, 4):
            self._options.append("--minimal")  # parses fewer built-in declarations
        self._cache = DiskCache("cuda", f"NVRTC {self.version} {self._options}")

    def binaries(self, sources: Sequence[Source]) -> list[bytes]:
        """The code of each kernel. Those that are not on disk compile in parallel."""
        texts = [program_text([source]) for source in sources]
        found = {text: self._cache.get(text) for text in texts}
        # The longest start first, so that none is left to run alone at the end.
        missing = sorted((text for text, code in found.items() if code is None), key=len, reverse=True)
        if len(missing) > 1:
            with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
                found.update(zip(missing, pool.map(self._compile_and_keep, missing)))
        return [found[text] or self._compile_and_keep(text) for text in texts]

    def _compile_and_keep(self, text: str) -> bytes:
        code = self.compile(text)
        self._cache.put(text, code)
        return code

    def compile(self, text: str) -> bytes:
        """Compiles a whole program, without looking on disk."""
        return self._compile(text, self._options, [])[0]

    def foreign(self, text: str, names: Sequence[str]) -> tuple[bytes, list[str]]:
        """The code of a user's program, which may include CUDA's headers, and the symbols of `names`."""
        options = [option for option in self._options if option != "--minimal"]
        options += [
            f"-I{path}" for each in ("cudart", "cccl") if (path := find_nvidia_header_directory(each))
        ]
        key = repr((options, names, text))
        if (entry := self._cache.get(key)) is None:
            code, symbols = self._compile(text, options, names)
            entry = b" ".join(symbols) + b"\n" + code
            self._cache.put(key, entry)
        heading, _, code = entry.partition(b"\n")
        return code, heading.decode().split()

    def _compile(self, text: str, options: Sequence[str], names: Sequence[str]) -> tuple[bytes, list[bytes]]:
        program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"adjoin.cu", 0, [], []))
        try:
            for name in names:
                _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
            flags = [option.encode() for option in options]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
                raise RuntimeError(f"NVRTC could not compile a kernel ({status.name}):\n{log.decode()}")
            symbols = [_checked(nvrtc.nvrtcGetLoweredName(program, name.encode())) for name in names]
            if self._native:
                return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbols
            return _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), symbols
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(_checked(get_size(program)))
    _checked(get(program, data))
    return bytes(data)
