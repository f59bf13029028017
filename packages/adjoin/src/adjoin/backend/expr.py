"""Scalar expressions: what a kernel computes at one point.

Operands of an op share one dtype, which is the result's too, except where noted. Half-precision
values are only loaded, stored and cast: all arithmetic on them is spelled out in float32.

| ops | on | notes |
|---|---|---|
| `const` | any | `attr` is the Python number |
| `axis` | int64 | the position along axis `attr` of the kernel |
| `load` | any | `attr` is an `Access`; an int64 argument, if there is one, adds to the address |
| `cast` | any | floats round to nearest even; to integers they truncate, saturate, and NaN gives 0 |
| `bitcast` | equal sizes | never bool |
| `where` | any | the first argument is bool; both branches are safe to evaluate |
| `add sub mul neg abs` | numbers | integers wrap; `mul` and `add` may contract to one rounding |
| `max min` | any | NaN if either is NaN |
| `lt le eq ne` | any | give bool |
| `and or xor not` | bool, integers | |
| `shl shr` | integers | by less than the width; `shr` keeps the sign of signed types |
| `quot rem` | integers | C's `/` and `%`; never by zero, never overflowing |
| `div`, `MATH` | floats | `MATH` are the C functions of the same names |
| `sum prod amax amin` | numbers | over all reduced axes; `amax` and `amin` propagate NaN |
| `dot` | floats | the sum of products of two loads with no argument, in the wide dtype of theirs |
| `tally` | floats | a sum over the parallel axes in `attr`, only stored; see `Backend.welcomes` |
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from adjoin.core import dtypes
from adjoin.core.dtypes import DType, Number

MATH = frozenset(
    {"sqrt", "floor", "ceil", "trunc", "rint", "exp", "expm1", "log", "log1p", "log2", "log10", "erf"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
    | {"pow", "atan2", "fmod", "copysign", "hypot"}
)
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "dot": "add"}
"""Each reduction, and the op that combines two of its partial results."""

_interned: WeakValueDictionary[Hashable, "Expr"] = WeakValueDictionary()


class Expr:
    """A node of an expression. Equal expressions are one object, so they compare and hash by identity."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op")
    op: str
    dtype: DType
    args: tuple["Expr", ...]
    attr: Any

    def __new__(cls, op: str, dtype: DType, args: tuple["Expr", ...] = (), attr: Any = None) -> "Expr":
        # repr tells -0.0 from 0.0, and makes NaN equal to itself.
        key = op, dtype, args, repr(attr) if op == "const" else attr
        self = _interned.get(key)
        if self is None:
            self = _interned[key] = object.__new__(cls)
            self.op, self.dtype, self.args, self.attr = op, dtype, args, attr
        return self

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{'' if self.attr is None else f' {self.attr}'}>"


def const(value: Number, dtype: DType) -> Expr:
    """`value`, rounded to `dtype`."""
    with np.errstate(over="ignore"):
        return Expr("const", dtype, attr=np.array(value, dtype.numpy).item())


def cast(x: Expr, dtype: DType) -> Expr:
    """`x` as `dtype`. Half precision converts only to and from float32."""
    if x.dtype is dtype:
        return x
    if x.op == "cast" and x.args[0].dtype is dtype and x.dtype is dtype.wide:
        return x.args[0]
    if (x.dtype.wide is not x.dtype and dtype is not dtypes.float32) or dtype.wide is not dtype:
        x = cast(x, dtypes.float32)
    return Expr("cast", dtype, (x,))


def call(op: str, *args: Expr) -> Expr:
    """An op whose dtype follows from its arguments."""
    return Expr(op, dtypes.bool if op in COMPARISONS else args[-1].dtype, args)


def identity(reduction: str, dtype: DType) -> Expr:
    """What a reduction starts from."""
    low, high = dtype.limits
    return const({"add": 0, "mul": 1, "max": low, "min": high}[REDUCTIONS[reduction]], dtype)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node under `roots` once, arguments first. The arguments of nodes that `stop` are left out."""
    done: dict[Expr, None] = {}
    stack: list[Expr | None] = [*roots]
    stack.reverse()
    waiting: list[Expr] = []  # each has a None on the stack, below its arguments
    while stack:
        node = stack.pop()
        if node is None:
            done[waiting.pop()] = None
        elif node not in done:
            if not node.args or (stop and stop(node)):
                done[node] = None
            else:
                waiting.append(node)
                stack += None, *node.args[::-1]
    return list(done)


def levels(nodes: Iterable[Expr]) -> dict[Expr, int]:
    """For nodes in the order of `walk`, how many reductions must run one after another to give each."""
    found: dict[Expr, int] = {}
    for node in nodes:
        found[node] = max(map(found.__getitem__, node.args), default=0) + (node.op in REDUCTIONS)
    return found


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """`roots` with `rule` applied to each node, bottom up. A rule that returns None keeps the node."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = tuple(map(new.__getitem__, node.args))
        rebuilt = node if args == node.args else Expr(node.op, node.dtype, args, node.attr)
        new[node] = rule(rebuilt) or rebuilt
    return [new[root] for root in roots]
