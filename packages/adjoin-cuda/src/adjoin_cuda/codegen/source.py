"""Routines made into whole CUDA kernels. Several independent ones may share a launch."""

import functools
import hashlib
import itertools
import struct
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from adjoin_cuda.codegen.code import MOST_BLOCKS, Routine, TensorMap


class Source(NamedTuple):
    """One kernel. Equal code has an equal name."""

    name: str
    headers: tuple[str, ...]
    text: str


class Launch(NamedTuple):
    source: Source
    numbers: bytes
    blocks: int
    threads: int
    shared: int
    maps: tuple[TensorMap, ...]

    def arguments(self, addresses: Sequence[int]) -> bytes:
        """The kernel's one parameter, given the addresses of the buffers of each routine in turn.

        Only specialised routines share a launch, and they take no numbers.
        """
        return struct.pack(f"{len(addresses)}Q", *addresses) + self.numbers

    def check_grid(self) -> None:
        """ctypes would drop the high bits of too many blocks, and most of the work with them."""
        if self.blocks > MOST_BLOCKS:
            raise ValueError(f"a kernel needs {self.blocks:,} blocks; CUDA allows {MOST_BLOCKS:,}")


def assemble(routines: Sequence[Routine]) -> Launch:
    """One launch for `routines`, which have the same number of threads. Equal neighbours share their code."""
    runs = [list(run) for _, run in itertools.groupby(routines, lambda r: (r.fields, r.body, r.blocks))]
    definitions, members, calls = [], [], []
    blocks = 0
    for i, run in enumerate(runs):
        routine, start = run[0], blocks
        blocks += routine.blocks * len(run)
        definitions.append(
            f"struct Args{i} {{ {routine.fields} }};\n"
            f"INLINE void run{i}(const Args{i}& a, u32 block) {{\n{routine.body}\n}}\n"
        )
        members.append(f"Args{i} of{i}[{len(run)}];")
        block = f"(blockIdx.x - {start})"
        call = f"run{i}(all.of{i}[{block} / {routine.blocks}], {block} % {routine.blocks});"
        if len(run) == 1:
            call = f"run{i}(all.of{i}[0], {block});"
        calls.append(call if run is runs[-1] else f"if (blockIdx.x < {blocks}) return {call}")

    first, dispatch = routines[0], "\n    ".join(calls)
    bounds = f"__launch_bounds__({first.threads}{f', {first.resident}' * bool(first.resident)})"
    cluster = f" __cluster_dims__({first.cluster})" * (first.cluster > 1)
    text = (
        f"{''.join(definitions)}struct All {{ {' '.join(members)} }};\n"
        f'extern "C" __global__ {bounds}{cluster}\n'
        f"void KERNEL(const __grid_constant__ All all) {{\n"
        f"    await_inputs();\n    {dispatch}\n}}\n"
    )
    kind = first.kind if len(routines) == 1 else "merged"
    name = f"{kind}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    headers = tuple(dict.fromkeys(header for routine in routines for header in routine.headers))
    source = Source(name, headers, f"namespace {name}_ {{\n{text.replace('KERNEL', name)}}}\n")
    shared = max(routine.shared for routine in routines)
    return Launch(source, first.numbers, blocks, first.threads, shared, first.maps)


@functools.cache
def _header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def program_text(sources: Sequence[Source]) -> str:
    """What NVRTC compiles to get the kernels in `sources`."""
    headers = ["prelude.cuh", *dict.fromkeys(header for source in sources for header in source.headers)]
    return "".join([*map(_header, headers), *(source.text for source in sources)])
