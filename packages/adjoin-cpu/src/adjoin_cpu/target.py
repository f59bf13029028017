"""The processors that code is made for."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

CACHE_LINE = 64


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    masks: bool = False
    """Whether loading or storing some lanes costs no more than all of them."""
    float16: bool = True
    """Whether instructions convert float16."""

    @property
    def lanes(self) -> int:
        """The float32 numbers in a register."""
        return self.vector_bytes // 4

    @property
    def pairs_bfloat16(self) -> bool:
        """Whether one instruction adds two bfloat16 products. Intel's have it too, but gain nothing by it."""
        return self.cpu.startswith("znver") and "+avx512bf16" in self.features

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")


# For each family: LLVM's name for the oldest such processor, the bytes of a register, and how many.
_FAMILIES = {
    "avx512": ("x86-64-v4", 64, 32),
    "avx2": ("x86-64-v3", 32, 16),
    "sse2": ("x86-64", 16, 16),
    "neon": ("generic", 16, 32),
}
_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


def named(family: str) -> Target:
    """The oldest processor of a family. Code for it compiles on any host."""
    architecture = "aarch64" if family == "neon" else "x86_64"
    triple = architecture + "-" + llvm.get_process_triple().partition("-")[2]
    cpu, vector_bytes, registers = _FAMILIES[family]
    return Target(triple, cpu, "", vector_bytes, registers, family == "avx512", family != "sse2")


@cache
def runnable() -> tuple[str, ...]:
    """The families whose code runs on this machine, best first."""
    architecture = llvm.get_process_triple().partition("-")[0]
    if architecture in ("aarch64", "arm64"):
        return ("neon",)
    if architecture != "x86_64":
        raise RuntimeError(f"adjoin-cpu runs on x86-64 and 64-bit ARM processors, not on {architecture}")
    features = llvm.get_host_cpu_features()
    needs = {"avx512": _AVX2 + _AVX512, "avx2": _AVX2, "sse2": ()}
    return tuple(family for family, names in needs.items() if all(features.get(name) for name in names))


def choose(family: str | None = None) -> Target:
    """`family`, else the one in `$ADJOIN_CPU_TARGET`, else exactly this machine's processor."""
    family = family or os.environ.get("ADJOIN_CPU_TARGET")
    if family:
        if family not in runnable():
            raise ValueError(
                f"ADJOIN_CPU_TARGET: this processor runs {', '.join(runnable())}, not {family!r}"
            )
        return named(family)
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not tell; the processor's name implies them
        features = ""
    host = named(runnable()[0])
    return host._replace(triple=llvm.get_process_triple(), cpu=llvm.get_host_cpu_name(), features=features)
