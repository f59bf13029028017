"""From the kernel IR to CUDA C. Nothing here needs a card, a driver or CuPy."""

from adjoin.backend import Kernel, Scatter
from adjoin_cuda.codegen import attention, hopper, loops, product, scan, scatter, slices, sort, tallies
from adjoin_cuda.codegen.attention import Attention
from adjoin_cuda.codegen.code import Routine, Target, TensorMap
from adjoin_cuda.codegen.layout import can_host, split
from adjoin_cuda.codegen.source import Launch, Source, assemble, program_text

__all__ = [
    "Attention",
    "Launch",
    "Routine",
    "Source",
    "Target",
    "TensorMap",
    "Work",
    "assemble",
    "can_host",
    "generate",
    "program_text",
    "split",
    "welcomes",
]

Work = Kernel | Scatter | Attention | sort.Sort | scan.Scan | scatter.SortedScatter


def generate(work: Work, target: Target, generic: bool) -> Routine:
    """The code for `work`. A generic routine takes its sizes, strides and constants as arguments."""
    if isinstance(work, Scatter):
        return scatter.generate(work, target, generic)
    if isinstance(work, Attention):
        return attention.generate(work, target, generic)
    if isinstance(work, sort.Sort):
        return sort.generate(work, generic)
    if isinstance(work, scan.Scan):
        return scan.generate(work, generic)
    if isinstance(work, scatter.SortedScatter):
        return scatter.generate_sorted(work, generic)
    if _is_product(work):
        return product.generate(work, target, generic)
    return tallies.generate(work, target) if work.tallies else loops.generate(work, target, generic)


def welcomes(kernel: Kernel, target: Target) -> bool:
    """Whether a kernel with tallies, or with several dots, is quicker than its parts."""
    if not _is_product(kernel):
        return tallies.applies(kernel, target)
    if len(kernel.reductions) > 1:
        return not kernel.tallies and slices.applies(kernel)
    return hopper.applies(kernel, target)


def _is_product(kernel: Kernel) -> bool:
    return any(node.op == "dot" for node in kernel.reductions)
