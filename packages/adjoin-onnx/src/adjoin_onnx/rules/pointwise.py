"""Elementwise ops, `aj.kernel` functions among them: a node for each part of their expressions."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from adjoin.backend import MATH, Expr, activations, dtypes, walk
from adjoin_onnx.rules.expansions import expanded
from adjoin_onnx.rules.table import rule
from adjoin_onnx.writer import Array, Writer, carrier

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "hardswish": ("HardSwish", {}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "selu": ("Selu", {}),
    "elu": ("Elu", {}),
    "sigmoid": ("Sigmoid", {}),
    "relu": ("Relu", {}),
}
_NAMES = {op: op.capitalize() for op in (*MATH, "add", "sub", "mul", "div", "neg", "abs", "max", "min")}
_NAMES |= {"rint": "Round", "quot": "Div", "lt": "Less", "le": "LessOrEqual", "eq": "Equal", "where": "Where"}
_NAMES |= {op: f"Bitwise{op.capitalize()}" for op in ("and", "or", "xor", "not")}
_LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not", "max": "Or", "min": "And", "eq": "Equal"}


_patterns = functools.cache(activations)
"""Activations are known by what they compute, so they are found inside other kernels too."""


def _matches(pattern: Expr, node: Expr, bound: list[Expr]) -> bool:
    """Whether `node` is `pattern` of some argument, which goes into `bound`."""
    if pattern.op == "arg":
        bound.append(node)
        return node is bound[0] and node.dtype is pattern.dtype
    if (pattern.op, pattern.dtype, pattern.attr) != (node.op, node.dtype, node.attr):
        return False
    return all(_matches(p, n, bound) for p, n in zip(pattern.args, node.args))


def _activation(w: Writer, node: Expr, names: Mapping[Expr, str]) -> str | None:
    for name, (kind, attrs) in _ACTIVATIONS.items():
        bound: list[Expr] = []
        if _matches(_patterns()[name], node, bound) and not (w.exact and kind == "Sigmoid"):
            x = names[bound[0]]
            if kind == "HardSwish":  # ONNX's is a product, which is NaN at -inf
                x = w.op("Max", x, w.constant(-3, node.dtype))
            return w.op(kind, x, **attrs)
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
            names[node] = _write(w, plain, names)
        else:
            names[node] = _operation(w, node, [names[arg] for arg in node.args])
    return names[root]


@rule("pointwise")
def _pointwise(w: Writer, out: Array, *inputs: Array, results: Sequence[Expr]) -> list[str]:
    names = {Expr("arg", x.dtype, attr=i): x.name for i, x in enumerate(inputs)}
    written = []
    for expr in results:
        result, used = _write(w, expr, names), [node.attr for node in walk([expr]) if node.op == "arg"]
        if len(used) < len(inputs) and all(inputs[i].shape != out.shape for i in used):
            wide = w.op("Expand", w.cast(result, expr.dtype, expr.dtype.wide), w.vector(out.shape))
            result = w.cast(wide, expr.dtype.wide, expr.dtype)
        written.append(result)
    return written
