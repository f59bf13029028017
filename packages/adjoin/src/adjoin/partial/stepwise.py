"""Products, reductions and scatters in terms of simpler stages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from adjoin.backend import DType, Expr, call, cast, const, identity
from adjoin.compiler.index import Index, number
from adjoin.compiler.stages import Position, Read
from adjoin.core.dtypes import int64
from adjoin.core.value import Value
from adjoin.ops.shapes import replaced

if TYPE_CHECKING:
    from adjoin.compiler.builder import Builder

_FAN_IN = 8


def lacks(builder: "Builder", op: str, dtype: DType) -> bool:
    """Whether the backend has `dtype` but not `op`. Without the dtype, no simpler stage would run either."""
    backend = builder.device.backend
    return dtype in backend.dtypes and not backend.supports(op, dtype)


def reduce(builder: "Builder", kind: str, operands: Sequence[Value], axes: Sequence[int]) -> Value:
    """A `dot` as a sum of products, and any other reduction as a tree of elementwise stages."""
    x, dtype = operands[0], operands[0].spec.dtype.wide
    if kind == "dot":

        def product(read: Read, at: Position) -> Expr:
            return call("mul", *[cast(read(operand, at), dtype) for operand in operands])

        terms = builder.fill(builder.empty(x.spec.shape, dtype), product, operands, 1)
        return builder.reduce("sum", [terms], axes)
    for axis in axes:
        while x.spec.shape[axis] > 1:
            x = _shortened(builder, kind, x, axis)
    return x


def _shortened(builder: "Builder", kind: str, x: Value, axis: int) -> Value:
    """`x` with each few neighbours along `axis` combined."""
    shape, dtype = x.spec.shape, x.spec.dtype
    few = min(shape[axis], _FAN_IN)
    shorter = replaced(shape, axis, -(-shape[axis] // few))
    if shape[axis] % few:
        padded = replaced(shape, axis, shorter[axis] * few)
        x = builder.pad(x, padded, ((0, 1),) * len(shape), identity(kind, dtype))
    step = x.spec.strides[axis]
    groups = x.view((*shorter, few), (*replaced(x.spec.strides, axis, step * few), step))
    total = builder.reduce(kind, [groups], [len(shape)])
    return total.view(shorter, total.spec.strides[:-1])


def scatter(builder: "Builder", target: Value, index: Value, source: Value, accumulate: bool) -> Value:
    """Each row of `target` looks through all of `index`, so the time is that of `rows * count`."""
    (batch, rows, width), dtype, count = target.spec.shape, target.spec.dtype, index.spec.shape[1]

    def if_named(read: Read, at: Position, value: Expr, otherwise: Expr) -> Expr:
        return call("where", call("eq", read(index, [at[0], at[3]]), at[1].expr), value, otherwise)

    def term(read: Read, at: Position) -> Expr:
        return if_named(read, at, read(source, [at[0], at[3], at[2]]), const(0, dtype))

    def turn(read: Read, at: Position) -> Expr:
        return if_named(read, at, at[3].expr, number(-1))

    if accumulate:
        terms = builder.fill(builder.empty((batch, rows, width, count), dtype), term, [index, source], 2)
        found = builder.reduce("sum", [terms], [3])
    else:
        turns = builder.fill(builder.empty((batch, rows, 1, count), int64), turn, [index], 2)
        found = builder.reduce("amax", [turns], [3])

    def added(read: Read, at: Position) -> Expr:
        return call("add", read(target, at), read(found, [*at, Index()]))

    def overwritten(read: Read, at: Position) -> Expr:
        last = read(found, [*at[:2], Index(), Index()])
        new = read(source, [at[0], Index.of(last, count), at[2]])
        return call("where", call("lt", last, number(0)), read(target, at), new)

    body, inputs = (added, [target, found]) if accumulate else (overwritten, [target, found, source])
    return builder.fill(builder.empty(target.spec.shape, dtype), body, inputs, 2)
