"""The pointwise op: expressions of scalars applied to whole tensors, and their derived derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import adjoin as aj
from adjoin.backend import MATH, Expr, call, cast, const, rewrite, walk
from adjoin.compiler.builder import Builder
from adjoin.compiler.stages import Position, Read
from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.graph import Attrs
from adjoin.core.op import Cotangents, Op
from adjoin.core.tensor import Tensor
from adjoin.core.value import Shape, Value
from adjoin.ops.scalar import Scalar, explore, to_expr
from adjoin.ops.shapes import broadcast

if TYPE_CHECKING:
    import adjoin.ops.reductions

Rule = Callable[..., Any]
"""`rule(t, out, *args)`: for each argument, what `out` changes by when that argument changes by `t`."""

RULES: dict[str, Rule] = {}
"""The derivatives of the IR's ops. An op without one is flat."""

_ALWAYS, _NEVER = const(True, dtypes.bool), const(False, dtypes.bool)

_COSTS = dict.fromkeys(MATH, 50) | {"sqrt": 10, "div": 8, "quot": 20, "rem": 20, "arg": 0, "const": 0}
_COSTS |= dict.fromkeys(["floor", "ceil", "trunc", "rint", "copysign"], 1)


def argument(position: int, dtype: DType) -> Expr:
    return Expr("arg", dtype, attr=position)


def with_rule(value: Expr, args: Sequence[Expr], rule: Rule) -> Expr:
    """`value`, differentiated by `rule` and not by the way it is computed."""
    return Expr("ruled", value.dtype, (value, *args), rule)


def without_rules(results: Sequence[Expr]) -> Sequence[Expr]:
    return rewrite(results, lambda node: node.args[0] if node.op == "ruled" else None)


@dataclass(frozen=True, eq=False)
class Formula:
    """Each result as an expression of `argument`s."""

    name: str
    results: tuple[Expr, ...]

    @cached_property
    def lowered(self) -> list[tuple[Expr, list[int], int]]:
        """For each result, its expression in the IR's ops, the arguments that it uses and its cost."""
        found = []
        for expr in without_rules(self.results):
            nodes = walk([expr])
            used = sorted(node.attr for node in nodes if node.op == "arg")
            found.append((expr, used, sum(_COSTS.get(node.op, 1) for node in nodes)))
        return found


def stretched(x: Value, shape: Shape) -> Value:
    """`x` broadcast to `shape`."""
    return x.view(shape, (0,) * (len(shape) - len(x.spec.shape)) + x.spec.strides)


def _evaluate(expr: Expr, operands: Sequence[Value], read: Read, at: Position) -> Expr:
    def fill_in(node: Expr) -> Expr | None:
        if node.op == "arg":
            return read(operands[node.attr], at)
        return cast(node.args[0], node.dtype) if node.op == "cast" else None

    return rewrite([expr], fill_in)[0]


class _Pointwise(Op):
    is_elementwise = True

    def label(self, attrs: Attrs) -> str:
        return str(attrs["formula"].name)

    def lower(self, builder: Builder, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        formula: Formula = attrs["formula"]
        shape = broadcast(formula.name, *[x.spec.shape for x in values])
        operands = [stretched(x, shape) for x in values]
        return [
            builder.fill(
                builder.like(shape, expr.dtype, operands),
                partial(_evaluate, expr, operands),
                [operands[i] for i in used],
                cost,
            )
            for expr, used, cost in formula.lowered
        ]

    def derive(
        self, cotangents: Cotangents, outputs: Sequence[Tensor], inputs: Sequence[Tensor], attrs: Attrs
    ) -> Cotangents:
        formula: Formula = attrs["formula"]
        # The derivative's arguments are the inputs, the outputs and the cotangents, in that order.
        tensors = [*inputs, *outputs]
        known = {
            _unrounded(expr): _widened(argument(len(inputs) + i, expr.dtype))
            for i, expr in enumerate(formula.results)
            if _unrounded(expr).op not in ("arg", "const", "cast")
        }
        seeds = []
        for expr, g in zip(formula.results, cotangents):
            if g is not None:
                seeds.append((expr, _widened(argument(len(tensors), g.dtype))))
                tensors.append(g)

        def gradient(i: int, x: Tensor) -> Tensor | None:
            if not x.dtype.is_float:
                return None
            terms = [tangent(expr, argument(i, x.dtype), cast(seed, x.dtype.wide)) for expr, seed in seeds]
            total = _sum([term and cast(term, x.dtype.wide) for term in terms])
            if total is None:
                return None
            total = _substituted(total, known)
            fits = x.shape == outputs[0].shape
            full = _apply_to_used(
                f"{formula.name}_backward", cast(total, x.dtype) if fits else total, tensors
            )
            return full if fits else aj.ops.reductions.sum_to(full, x.shape).astype(x.dtype)

        return [gradient(i, x) for i, x in enumerate(inputs)]


pointwise = _Pointwise("pointwise")
pointwise.differentiable = True


def _widened(x: Expr) -> Expr:
    return cast(x, x.dtype.wide)


def _unrounded(x: Expr) -> Expr:
    return x.args[0] if x.op == "cast" and x.args[0].dtype is x.dtype.wide else x


def _substituted(expr: Expr, known: dict[Expr, Expr]) -> Expr:
    """`expr` reading the results in `known` instead of computing them again."""
    new = dict(known)
    for node in walk([expr], stop=known.__contains__):
        if node not in new:
            new[node] = Expr(node.op, node.dtype, tuple([new[arg] for arg in node.args]), node.attr)
    return new[expr]


def _apply_to_used(name: str, expr: Expr, tensors: Sequence[Tensor]) -> Tensor:
    """Applies `expr` to only the tensors that it reads, so that the tape need not keep the others."""
    used = sorted((node for node in walk([expr]) if node.op == "arg"), key=lambda node: node.attr)
    if expr.op == "arg":
        return tensors[expr.attr]  # type: ignore[no-any-return]
    renumbered = {node: argument(i, node.dtype) for i, node in enumerate(used)}
    formula = Formula(name, (_substituted(expr, renumbered),))
    return pointwise(*[tensors[node.attr] for node in used], formula=formula)


def _sum(terms: Sequence[Expr | None]) -> Expr | None:
    total = None
    for term in filter(None, terms):
        total = term if total is None else call("add", total, term)
    return total


def tangent(root: Expr, variable: Expr, change: Expr) -> Expr | None:
    """What `root` changes by when `variable` changes by `change`. None stands for 0.

    Going forwards, each `where` passes on the change of the branch that it takes, so an infinity in the
    other branch cannot reach the result.
    """
    changes = {variable: change}
    for node in walk([root]):
        args = node.args[1:] if node.op in ("ruled", "where") else node.args
        given = [changes.get(arg) for arg in args]
        rule = node.attr if node.op == "ruled" else RULES.get(node.op)
        if not node.dtype.is_float or not any(given):
            continue
        if node.op == "cast":
            changes[node] = cast(changes[args[0]], node.dtype.wide)
        elif node.op == "where":
            changes[node] = call("where", node.args[0], *[t or const(0, node.dtype) for t in given])
        elif rule:
            total = _sum([t and _share(rule, t, node, args, i) for i, t in enumerate(given)])
            if total:
                changes[node] = total
    return changes.get(root)


def _share(rule: Rule, t: Expr, node: Expr, args: Sequence[Expr], i: int) -> Expr | None:
    shares = explore(rule, [Scalar(x) for x in (t, node, *args)])
    share = shares[i] if isinstance(shares, tuple) else shares
    if share is None:
        return None
    # Where an earlier branch was flat, an infinite slope here must not turn its zero into NaN.
    flows, change = _flows(t), to_expr(share, node.dtype)
    return change if flows is _ALWAYS else call("where", flows, change, const(0, node.dtype))


def _flows(change: Expr) -> Expr:
    """The condition under which the branches taken lead to anything but a constant zero in `change`."""
    found: dict[Expr, Expr] = {}
    for node in walk([change], stop=lambda node: node.op not in ("where", "add", "cast")):
        if node.op == "where":
            yes, no = found[node.args[1]], found[node.args[2]]
            found[node] = yes if yes is no else call("where", node.args[0], yes, no)
        elif node.op in ("add", "cast"):
            terms = [found[arg] for arg in node.args]
            found[node] = _ALWAYS if _ALWAYS in terms else call("or", terms[0], terms[-1])
        else:
            found[node] = _NEVER if node.op == "const" and node.attr == 0 else _ALWAYS
    return found[change]
