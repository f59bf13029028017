"""The checks of `aj.detect_nan`."""

import functools
import inspect
import math
import operator
from collections.abc import Sequence
from typing import Any

from adjoin.backend import Expr, walk
from adjoin.core.graph import Attrs
from adjoin.core.modes import using
from adjoin.core.op import Composite, Op
from adjoin.core.tensor import Tensor
from adjoin.ops.elementwise import isinf, isnan
from adjoin.ops.formula import Formula, pointwise
from adjoin.ops.joining import stack


@Composite
def _flaws(x: Tensor) -> Tensor:
    return stack([isnan(x).any(), isinf(x).any()])


def _found_in(tensors: Sequence[Tensor]) -> tuple[bool, bool]:
    """Whether any of them holds NaN, and whether any holds an infinity."""
    with using(detect_nan=False, grad=False):
        found = [_flaws(x).tolist() for x in tensors if x.dtype.is_float and x.size and x.device.has_data]
    return any(nan for nan, _ in found), any(infinity for _, infinity in found)


def _has_new_infinity(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """For an elementwise op: whether a result is infinite at a place where no operand is."""
    with using(detect_nan=False, grad=False):
        given = functools.reduce(operator.or_, [isinf(x) for x in inputs if x.dtype.is_float])
        return any((isinf(x) & ~given).any() for x in outputs if x.dtype.is_float)


def _spells_infinity(attr: Any) -> bool:
    if isinstance(attr, Formula):  # an infinity that is only compared with cannot come out
        operands = [arg for node in walk(attr.results) if node.dtype.is_float for arg in node.args]
        return _spells_infinity((*operands, *attr.results))
    if isinstance(attr, Expr):
        return attr.op == "const" and math.isinf(attr.attr)
    if isinstance(attr, tuple):
        return any(map(_spells_infinity, attr))
    return isinstance(attr, float) and math.isinf(attr)


def user_line() -> str:
    """The innermost line being run that is not adjoin's."""
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("adjoin."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def check(op: Op, attrs: Attrs, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Raises if the op's results hold NaN, or an infinity that it was not given."""
    if isinstance(op, Composite) and op._gradient:
        outputs = outputs[
            : op.results
        ]  # the rest are statistics, which are -inf for a row that is all masked
    nan, infinity = _found_in(outputs)
    if not (nan or infinity):
        return
    given_nan, given_infinity = _found_in(inputs)
    if not nan and any(map(_spells_infinity, attrs.values())):
        return
    if not nan and given_infinity and not (op is pointwise and _has_new_infinity(inputs, outputs)):
        return
    call = (
        f"{op.label(attrs)}({', '.join(str(x._value.spec) for x in inputs[:6])}{', ...' * (len(inputs) > 6)})"
    )
    what = "an infinity" if not nan else "NaN, which an operand held already," if given_nan else "NaN"
    raise FloatingPointError(f"{call} gave {what} at {user_line()}")
