"""Eager elementwise ops on new shapes. One with more or fewer rows is an earlier plan with another length."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from adjoin.backend import Kernel, Program, Step
from adjoin.compiler.plan import Plan, Result
from adjoin.core.caches import BoundedCache
from adjoin.core.value import Spec

_models: BoundedCache[Plan] = BoundedCache(1024)


def elementwise_plan(op: Hashable, specs: Sequence[Spec], result: Spec, make: Callable[[], Plan]) -> Plan:
    """What `make` would give for `op`, whose operands are `specs` and whose one result is like `result`."""
    if result.size < 2 or any(spec.order != tuple(range(len(spec.shape))) for spec in specs):
        return make()
    key = op, result.device, _row_layout(specs, result), *[(spec.dtype, spec.skew) for spec in specs]
    if model := _models.get(key):
        return _resized(model, specs, result)
    plan = make()
    return _models.store(key, plan) if _goes_by_rows(plan, result) else plan


def _row_layout(specs: Sequence[Spec], result: Spec) -> Hashable:
    """The size and the operands' strides along each axis, but for how many rows there are.

    The rows are as many of the first axes as every operand steps through evenly.
    """
    rank = len(result.shape)
    strides = zip(*[(0,) * (rank - len(spec.shape)) + spec.strides for spec in specs])
    (_, rows), *rest = [(size, steps) for size, steps in zip(result.shape, strides) if size > 1]
    while rest and rows == tuple([step * rest[0][0] for step in rest[0][1]]):
        _, rows = rest.pop(0)
    return rows, *rest


def _goes_by_rows(plan: Plan, result: Spec) -> bool:
    """Whether it is one kernel, whose first axis is the result's outermost."""
    match plan.program.steps:
        case [Step(work=Kernel(parallel=[length, *_], stores=[store]))]:
            return length * store.access.strides[0] == result.size
    return False


def _resized(model: Plan, specs: Sequence[Spec], result: Spec) -> Plan:
    (step,) = model.program.steps
    kernel = step.work
    assert isinstance(kernel, Kernel)
    length = result.size // kernel.stores[0].access.strides[0]
    step = replace(step, work=replace(kernel, parallel=(length, *kernel.parallel[1:])))
    sizes = (*[spec.span * spec.dtype.itemsize for spec in specs], result.nbytes)
    program = Program((step,), sizes, generic=True)
    return replace(model, program=program, fresh=sizes[-1:], results=(Result(result, len(specs), 0),))
