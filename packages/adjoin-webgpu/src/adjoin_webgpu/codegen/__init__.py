"""From the kernel IR to WGSL. Nothing here needs an adapter."""

from functools import lru_cache

from adjoin.backend import Kernel, Matrices, Scatter, as_sum
from adjoin_webgpu.codegen import loops, product, scatter
from adjoin_webgpu.codegen.code import Shader, Target, ceil_div
from adjoin_webgpu.codegen.layout import can_host, choose_tiling, split
from adjoin_webgpu.codegen.library import has_function, module_text

__all__ = ["Shader", "Target", "can_host", "ceil_div", "generate", "has_function", "module_text", "split"]


@lru_cache(4096)
def generate(work: Kernel | Scatter, target: Target, generic: bool) -> list[Shader]:
    """The dispatches that do `work`. Generic ones take their sizes and strides as numbers."""
    if isinstance(work, Scatter):
        return scatter.generate(work, target)
    if any(node.op == "dot" for node in work.reductions):
        shape = Matrices(work)
        if tiling := choose_tiling(shape, target):
            return [product.generate(shape, tiling, generic)]
        work = work.rewritten(as_sum)
    return [loops.generate(work, target, generic)]
