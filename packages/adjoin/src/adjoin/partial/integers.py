"""Integer types that a backend lacks, computed in int64. The random generator needs uint32 and uint64.

A narrower integer is held as its value, and a uint64 as its bits.
"""

from collections.abc import Sequence
from dataclasses import replace

from adjoin.backend import Backend, DType, Expr, Kernel, Store, cast, const, walk
from adjoin.backend.term import Term
from adjoin.core import dtypes
from adjoin.core.dtypes import int64, uint64

_SIGN = -(2**63)
_SIGNED = {dtype.itemsize: dtype for dtype in dtypes.ALL if dtype.kind == "int"}


def in_int64(backend: Backend, roots: Sequence[Expr]) -> list[Expr] | None:
    """`roots` without the integer types that the backend lacks, if there is a way."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = [new[arg] for arg in node.args]
        if not any(_lacks(backend, x.dtype) for x in (node, *node.args)):
            new[node] = Expr(node.op, node.dtype, tuple(args), node.attr)
        elif result := _emulated(node, [*map(Term, args)]):
            new[node] = cast(result.expr, int64 if _lacks(backend, node.dtype) else node.dtype)
        else:
            return None
    return [new[root] for root in roots]


def without_lacking_integers(backend: Backend, kernel: Kernel) -> Kernel:
    """As `in_int64`. In memory, the signed type of the same size stands in."""
    values = in_int64(backend, [store.value for store in kernel.stores])
    if values is None:
        return kernel
    buffers = tuple(_SIGNED[dtype.itemsize] if _lacks(backend, dtype) else dtype for dtype in kernel.buffers)
    stores = [Store(access, cast(x, buffers[access.buffer])) for (access, _), x in zip(kernel.stores, values)]
    return replace(kernel, buffers=buffers, stores=tuple(stores))


def _lacks(backend: Backend, dtype: DType) -> bool:
    return dtype.is_integer and not backend.supports("const", dtype)


def _emulated(node: Expr, args: Sequence[Term]) -> Term | None:
    op, dtype = node.op, node.dtype
    if op == "const":
        return Term(const((node.attr - _SIGN) % 2**64 + _SIGN, int64))
    if op == "load":
        return _wrapped(
            Term(Expr(op, _SIGNED[dtype.itemsize], node.args and (args[0].expr,), node.attr)), dtype
        )
    if not args:
        return None
    x, source = args[0], node.args[-1].dtype
    if op in ("cast", "bitcast") and dtype.is_integer and not source.is_float:
        return _wrapped(x, dtype)
    if op == "bitcast":
        signed = _SIGNED[dtype.itemsize]
        return x.to(signed).view(dtype) if dtype.is_float else _wrapped(x.view(signed), dtype)
    if op == "cast":
        return x if dtype.is_float and source is not uint64 else None
    if op in ("add", "sub", "mul", "neg", "not", "shl"):
        return _wrapped(x.op(op, *args[1:]), dtype)
    if source is uint64 and op in ("lt", "le", "max", "min", "shr", "quot", "rem"):
        return _unsigned(op, x, args[1])
    if op in ("where", "and", "or", "xor", "eq", "ne", "lt", "le", "max", "min", "shr", "quot", "rem"):
        return x.op(op, *args[1:])
    return None


def _wrapped(x: Term, dtype: DType) -> Term:
    x, spare = x.to(int64), 64 - 8 * dtype.itemsize
    if not spare:
        return x
    return x.op("and", dtype.limits[1]) if dtype.kind == "uint" else x.op("shl", spare).op("shr", spare)


def _unsigned(op: str, a: Term, b: Term) -> Term:
    if op in ("lt", "le"):
        return a.op("xor", _SIGN).op(op, b.op("xor", _SIGN))
    if op in ("max", "min"):
        return a.op("xor", _SIGN).op(op, b.op("xor", _SIGN)).op("xor", _SIGN)
    half = a.op("shr", 1).op("and", ~_SIGN)
    if op == "shr":
        return half.op("shr", (b - 1).op("max", 0)).unless(b.op("eq", 0), a)
    # Twice the quotient of half the dividend is too small by at most 1.
    quotient = half.op("quot", b).op("shl", 1).unless(b < 0, 0)
    quotient = quotient.unless(_unsigned("le", b, a - quotient * b), quotient + 1)
    return quotient if op == "quot" else a - quotient * b
