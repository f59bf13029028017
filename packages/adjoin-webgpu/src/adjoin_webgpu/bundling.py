"""Kernels with more operands than the adapter has bindings. Fusion makes none, but a single op may be one."""

from dataclasses import replace

from adjoin.backend import ALIGNMENT, Access, DType, Expr, Integers, Kernel, Program, Ref, Step, Store
from adjoin_webgpu.codegen import ceil_div, extents


def within_bindings(program: Program, most: int) -> Program:
    """`program`, with the smallest operands of such kernels copied side by side into new slots at its end.

    `Step.after` is not kept up, since steps run in order.
    """
    sizes, steps = list(program.sizes), []
    for step in program.steps:
        steps += _bundled(step, most, sizes) if len(step.buffers) > most else [step]
    return replace(program, steps=tuple(steps), sizes=tuple(sizes))


def _bundled(step: Step, most: int, sizes: list[int]) -> list[Step]:
    kernel = step.work
    assert isinstance(kernel, Kernel)
    lengths = [
        min(extent, (sizes[slot] - start) // dtype.itemsize)
        for extent, (slot, start), dtype in zip(
            extents(kernel, Integers(kernel)), step.buffers, kernel.buffers
        )
    ]
    kept = list(range(len(step.buffers)))
    bundles: dict[DType, list[int]] = {}
    for buffer in sorted((i for i in kept if not step.written[i]), key=lengths.__getitem__):
        if len(kept) + len(bundles) > most:
            kept.remove(buffer)
            bundles.setdefault(kernel.buffers[buffer], []).append(buffer)
    if len(kept) + len(bundles) > most:
        raise RuntimeError(
            f"{step.label}: its operands have too many dtypes for the adapter's {most} bindings"
        )

    places = {old: (new, 0) for new, old in enumerate(kept)}
    refs, copies = [step.buffers[i] for i in kept], []
    for dtype, members in bundles.items():
        bundle, size = Ref(len(sizes), 0), 0
        for buffer in members:
            places[buffer] = len(refs), size // dtype.itemsize
            store = Store(Access(0, (1,)), Expr("load", dtype, attr=Access(1, (1,))))
            copy = Kernel((lengths[buffer],), (), (dtype, dtype), (store,))
            ends = bundle._replace(offset=size), step.buffers[buffer]
            copies.append(Step(copy, ends, (True, False), (), step.label))
            size += ceil_div(lengths[buffer] * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        refs.append(bundle)
        sizes.append(size)

    def moved(access: Access) -> Access:
        buffer, start = places[access.buffer]
        return Access(buffer, access.strides, access.offset + start)

    types = (*(kernel.buffers[i] for i in kept), *bundles)
    written = (*(step.written[i] for i in kept), *(False for _ in bundles))
    work = replace(kernel.rewritten(lambda node: None, moved), buffers=types)
    return [*copies, Step(work, tuple(refs), written, (), step.label)]
