"""Kernels with more buffers than the backend takes. Fusion makes none, but a single op may be one.

The smallest operands of such a kernel are first copied side by side, as integers, so that two buffers hold
any mix of dtypes. The kernel stores to one, which makes the three that every backend must take.
"""

from collections.abc import Sequence
from dataclasses import replace

from adjoin.backend import (
    ALIGNMENT,
    Access,
    DType,
    Expr,
    Integers,
    Kernel,
    Program,
    Ref,
    Step,
    Store,
    cast,
    dtypes,
    rewrite,
)
from adjoin.backend.term import Term


def within_buffers(program: Program, most: int) -> Program:
    """`program`, or one like it with a last slot for the copies, which the kernels use in turn."""

    def is_over(step: Step) -> bool:
        return len(step.buffers) > most and isinstance(step.work, Kernel)

    if not any(map(is_over, program.steps)):
        return program
    steps: list[Step] = []
    numbers: list[int] = []
    last_user: tuple[int, ...] = ()
    scratch = 0
    for old in program.steps:
        step = replace(old, after=tuple(numbers[earlier] for earlier in old.after))
        if is_over(step):
            copies, step, size = _bundled(step, most, program.sizes)
            first, scratch = len(steps), max(scratch, size)
            steps += [replace(copy, after=tuple(sorted({*step.after, *last_user}))) for copy in copies]
            step, last_user = replace(step, after=tuple(range(first, len(steps)))), (len(steps),)
        numbers.append(len(steps))
        steps.append(step)
    return replace(program, steps=tuple(steps), sizes=(*program.sizes, scratch))


def _bundled(step: Step, most: int, sizes: Sequence[int]) -> tuple[list[Step], Step, int]:
    """The copies, the step that reads them, and the bytes that they take."""
    kernel = step.work
    assert isinstance(kernel, Kernel)
    lengths = [
        min(extent, (sizes[slot] - start) // dtype.itemsize)
        for extent, (slot, start), dtype in zip(Integers(kernel).extents(), step.buffers, kernel.buffers)
    ]
    kept = list(range(len(step.buffers)))
    bundles: dict[DType, list[int]] = {}
    for buffer in sorted((i for i in kept if not step.written[i]), key=lengths.__getitem__):
        if len(kept) + len(bundles) > most:
            kept.remove(buffer)
            bundles.setdefault(_carrier(kernel.buffers[buffer]), []).append(buffer)

    places = {old: (new, 0) for new, old in enumerate(kept)}
    refs, copies, size = [step.buffers[i] for i in kept], [], 0
    for carrier, members in bundles.items():
        refs.append(Ref(len(sizes), size))
        for buffer in members:
            places[buffer] = len(refs) - 1, (size - refs[-1].offset) // carrier.itemsize
            ends = Ref(len(sizes), size), step.buffers[buffer]
            copies.append(
                Step(_copy(kernel.buffers[buffer], lengths[buffer]), ends, (True, False), (), step.label)
            )
            size += -(-lengths[buffer] * carrier.itemsize // ALIGNMENT) * ALIGNMENT

    def moved(access: Access) -> Access:
        buffer, start = places[access.buffer]
        return Access(buffer, access.strides, access.offset + start)

    def reloaded(node: Expr) -> Expr | None:
        if node.op != "load":
            return None
        if node.attr.buffer in kept:
            return Expr("load", node.dtype, node.args, moved(node.attr))
        return _unpacked(Term(Expr("load", _carrier(node.dtype), node.args, moved(node.attr))), node.dtype)

    values = rewrite([store.value for store in kernel.stores], reloaded)
    stores = tuple(Store(moved(store.access), value) for store, value in zip(kernel.stores, values))
    work = replace(kernel, buffers=(*(kernel.buffers[i] for i in kept), *bundles), stores=stores)
    written = (*(step.written[i] for i in kept), *(False for _ in bundles))
    return copies, replace(step, work=work, buffers=tuple(refs), written=written), size


def _carrier(dtype: DType) -> DType:
    return dtypes.int64 if dtype.itemsize == 8 else dtypes.int32


def _copy(dtype: DType, length: int) -> Kernel:
    x, carrier = Term(Expr("load", dtype, attr=Access(1, (1,)))), _carrier(dtype)
    packed = x.to(dtype.wide).view(carrier) if dtype.is_float else x.to(carrier)
    return Kernel((length,), (), (carrier, dtype), (Store(Access(0, (1,)), packed.expr),))


def _unpacked(x: Term, dtype: DType) -> Expr:
    if dtype is dtypes.bool:
        return x.op("ne", 0).expr
    return cast((x.view(dtype.wide) if dtype.is_float else x).expr, dtype)
