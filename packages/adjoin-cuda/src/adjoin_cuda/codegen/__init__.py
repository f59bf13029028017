"""From the kernel IR to CUDA C. Nothing here needs a card, a driver or CuPy."""

from adjoin.backend import Kernel, Matrices, Scatter
from adjoin_cuda.codegen import attention, hopper, loops, product, scatter, tallies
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
    "can_tally",
    "generate",
    "program_text",
    "split",
]

Work = Kernel | Scatter | Attention


def generate(work: Work, target: Target, generic: bool) -> Routine:
    """The code for `work`. A generic routine takes its sizes, strides and constants as arguments."""
    if isinstance(work, Scatter):
        return scatter.generate(work, target, generic)
    if isinstance(work, Attention):
        return attention.generate(work, target, generic)
    if _is_product(work):
        return product.generate(work, target, generic)
    return tallies.generate(work, target) if work.tallies else loops.generate(work, target, generic)


def can_tally(kernel: Kernel, target: Target) -> bool:
    return (
        hopper.applies(Matrices(kernel), target) if _is_product(kernel) else tallies.applies(kernel, target)
    )


def _is_product(kernel: Kernel) -> bool:
    return any(node.op == "dot" for node in kernel.reductions)
