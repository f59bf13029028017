"""adjoin's CPU backend: vector kernels compiled at run time."""

from adjoin_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
