"""Elementwise ops, `aj.kernel` functions among them: a node for each part of their expressions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import adjoin as aj
from adjoin.backend import MATH, Expr, dtypes, rewrite, walk
from adjoin.ops import activations, rectifiers
from adjoin.ops.formula import Formula, argument
from adjoin.ops.scalar import Scalar
from adjoin_onnx.rules.expansions import expanded
from adjoin_onnx.rules.table import rule
from adjoin_onnx.writer import Array, Writer, carrier

_ACTIVATIONS: list[tuple[str, dict[str, Any], Callable[..., Any]]] = [
    ("Gelu", {}, activations.gelu),
    ("Gelu", {"approximate": "tanh"}, functools.partial(activations.gelu, approximate="tanh")),
    ("HardSwish", {}, rectifiers.hardswish),
    ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}, rectifiers.hardsigmoid),
    ("Selu", {}, rectifiers.selu),
    ("Elu", {}, rectifiers.elu),
    ("Sigmoid", {}, aj.sigmoid),
    ("Relu", {}, activations.relu),
]
_NAMES = {op: op.capitalize() for op in (*MATH, "add", "sub", "mul", "div", "neg", "abs", "max", "min")}
_NAMES |= {"rint": "Round", "quot": "Div", "lt": "Less", "le": "LessOrEqual", "eq": "Equal", "where": "Where"}
_NAMES |= {op: f"Bitwise{op.capitalize()}" for op in ("and", "or", "xor", "not")}
_LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not", "max": "Or", "min": "And", "eq": "Equal"}


def _plain(node: Expr) -> Expr | None:
    return node.args[0] if node.op == "ruled" else None


@functools.cache
def _patterns() -> list[tuple[Expr, tuple[str, Mapping[str, Any]]]]:
    """Activations are known by what they compute, so they are found inside other kernels too."""
    x = Scalar(argument(0, dtypes.float32))
    return [(rewrite([f(x).expr], _plain)[0], (kind, attrs)) for kind, attrs, f in _ACTIVATIONS]


def _matches(pattern: Expr, node: Expr, bound: list[Expr]) -> bool:
    """Whether `node` is `pattern` of some argument, which goes into `bound`."""
    if pattern.op == "arg":
        bound.append(node)
        return node is bound[0] and node.dtype is pattern.dtype
    if (pattern.op, pattern.dtype, pattern.attr) != (node.op, node.dtype, node.attr):
        return False
    return all(_matches(p, n, bound) for p, n in zip(pattern.args, node.args))


def _activation(w: Writer, node: Expr, names: Mapping[Expr, str]) -> str | None:
    for pattern, (kind, attrs) in _patterns():
        bound: list[Expr] = []
        # Sigmoid's error is not relative to its tiny results.
        if _matches(pattern, node, bound) and not (w.exact and kind == "Sigmoid"):
            return w.op(kind, names[bound[0]], **attrs)
    return None


def _operation(w: Writer, node: Expr, args: Sequence[str]) -> str:
    op, dtype = node.op, node.args[-1].dtype
    if op == "cast":
        return w.cast(args[0], dtype, node.dtype)
    if dtype is dtypes.bool and op in _LOGIC:
        return w.op(_LOGIC[op], *args)
    if op in ("shl", "shr"):
        return w.op("BitShift", *args, direction="LEFT" if op == "shl" else "RIGHT")
    if op == "fmod":
        return w.op("Mod", *args, fmod=1)
    # Runtimes lack these for some types.
    is_rare = op == "where" or (op in ("max", "min") and dtype.itemsize < 4) or dtype is dtypes.bool
    inner = carrier(dtype) if is_rare else dtype
    args = [w.cast(x, dtype, inner) if arg.dtype is dtype else x for x, arg in zip(args, node.args)]
    if op == "where" and dtype is dtypes.bool:
        args[0] = w.cast(args[0], inner, dtype)
    result = w.op(_NAMES[op], *args)
    return result if op in ("lt", "le", "eq") else w.cast(result, inner, dtype)


def _write(w: Writer, root: Expr, names: dict[Expr, str]) -> str:
    """Writes the nodes under `root` that are not yet in `names`."""
    for node in walk([root], stop=names.__contains__):
        if node in names:
            continue
        if node.op == "const":
            names[node] = w.constant(node.attr, node.dtype)
        elif activation := _activation(w, node, names):
            names[node] = activation
        elif node.op == "native":
            inner = Expr(node.attr, node.dtype, node.args)
            names[node] = _operation(w, inner, [names[arg] for arg in node.args])
        elif (plain := expanded(node)) is not None:
            names[node] = _write(w, rewrite([plain], _plain)[0], names)
        else:
            names[node] = _operation(w, node, [names[arg] for arg in node.args])
    return names[root]


@rule("pointwise")
def _pointwise(w: Writer, out: Array, *inputs: Array, formula: Formula) -> list[str]:
    names = {argument(i, x.dtype): x.name for i, x in enumerate(inputs)}
    results = []
    for expr, used, _ in formula.lowered:
        result = _write(w, expr, names)
        if len(used) < len(inputs) and all(inputs[i].shape != out.shape for i in used):
            wide = w.op("Expand", w.cast(result, expr.dtype, expr.dtype.wide), w.vector(out.shape))
            result = w.cast(wide, expr.dtype.wide, expr.dtype)
        results.append(result)
    return results
