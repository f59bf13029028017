"""Lowering: ops become stages and calls, and every array gets its order of axes in memory."""

import bisect
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from adjoin.backend import (
    ALIGNMENT,
    REDUCTIONS,
    Expr,
    External,
    Operand,
    Scatter,
    Strides,
    call,
    cast,
    const,
    identity,
)
from adjoin.compiler.cuts import Cut, choose_cut, outline
from adjoin.compiler.index import Index, unravel
from adjoin.compiler.stages import Array, Body, Call, Position, Read, Region, Stage, covers, start_in_parent
from adjoin.core.device import Device
from adjoin.core.dtypes import DType, float32, float64, uint8
from adjoin.core.graph import Attrs, Graph, Interpreter
from adjoin.core.value import Shape, Spec, Value, dense_strides
from adjoin.partial import stepwise

if TYPE_CHECKING:
    from adjoin.core.op import Op

UNROLLED = 9
"""Reductions up to this length, such as pooling windows, are written out term by term."""
_FEW_ROUNDINGS = 2**14


class Builder(Interpreter):
    """Collects the work of one program. Primitives call its methods; composites run with it as the tracer."""

    def __init__(self, device: Device, generic: bool = True) -> None:
        self.device, self.generic = device, generic
        self.inputs: list[Array] = []
        self.work: list[Stage | Call] = []
        self.label = ""
        self._done: dict[Hashable, Sequence[Value]] = {}
        self._rows: set[tuple[int, int]] = set()
        """The number and the length of the rows that each product or reduction so far goes along."""

    def apply(self, op: "Op", values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        key = (op, *attrs.items(), *[(value.source, value.offset, value.spec) for value in values])
        if key not in self._done:
            self._done[key] = op.lower(self, values, attrs)
        return self._done[key]

    @contextmanager
    def apart(self) -> Iterator[None]:
        """A block whose ops are not merged with equal ones outside it."""
        outside, self._done = self._done, {}
        try:
            yield
        finally:
            self._done = outside

    def input(self, spec: Spec) -> Value:
        self.inputs.append(Array(Spec((spec.span,), spec.dtype, spec.device), slot=len(self.inputs)))
        return Value(spec, self.inputs[-1])

    def empty(self, shape: Shape, dtype: DType, strides: Strides | None = None) -> Value:
        return Array(Spec(shape, dtype, self.device, strides)).value

    def add(self, work: Stage | Call) -> None:
        self.work.append(work)
        for value in work.outputs:
            value.source.writers.append(work)

    def fill(
        self,
        target: Value,
        body: Body,
        inputs: Sequence[Value],
        cost: int = 0,
        reads: Sequence[int] | None = None,
    ) -> Value:
        """Stores `body` at each position of `target`. By default it reads each input once a position."""
        spec = target.spec
        if spec.size:
            reads = reads or [spec.size] * len(inputs)
            self.add(Stage(spec.shape, spec.order, body, target, inputs, reads, cost, self.label))
        return target

    def like(self, shape: Shape, dtype: DType, models: Sequence[Value]) -> Value:
        """An empty array with its axes in the order of the first of the fullest `models`."""
        model = max(models, key=lambda value: sum(map(bool, value.spec.strides)), default=None)
        return self.empty(shape, dtype, dense_strides(shape, model.spec.order if model else None))

    def constant_array(self, shape: Shape, fill: Expr) -> Value:
        return self.fill(self.empty(shape, fill.dtype), lambda read, at: fill, [])

    def copy_into(self, target: Value, x: Value) -> Value:
        return self.fill(target, lambda read, at: read(x, at), [x])

    def copy(self, x: Value, strides: Strides | None = None) -> Value:
        """`x` in a new array, contiguous unless dense `strides` are given."""
        return self.copy_into(self.empty(x.spec.shape, x.spec.dtype, strides), x)

    def converted(self, x: Value, dtype: DType) -> Value:
        if x.spec.dtype is dtype:
            return x
        return self.fill(self.like(x.spec.shape, dtype, [x]), lambda read, at: cast(read(x, at), dtype), [x])

    def widened_for(self, x: Value, count: int) -> Value:
        """`x`, in float64 if `count` roundings may all lean one way, as in a scatter or a product."""
        is_long = x.spec.dtype is float32 and count > _FEW_ROUNDINGS
        return self.converted(x, float64) if is_long and float64 in self.device.backend.dtypes else x

    def laid_out(self, x: Value, strides: Strides | None = None) -> Value:
        """As `copy`, unless `x` is aligned and has those strides already."""
        return (
            x if x.spec is Spec(x.spec.shape, x.spec.dtype, self.device, strides) else self.copy(x, strides)
        )

    def reduce(self, kind: str, operands: Sequence[Value], axes: Sequence[int], split: bool = True) -> Value:
        """A reduction of the IR over `axes`, which stay with size 1. The operands share a shape."""
        spec = operands[0].spec
        product = kind == "dot"
        dtype = spec.dtype.wide if product else spec.dtype
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(spec.shape))
        length = math.prod(spec.shape[axis] for axis in axes)
        if not spec.size:
            return self.constant_array(shape, identity(kind, dtype))
        order = range(len(shape)) if product else spec.order
        inner = [axis for axis in order if axis in axes]
        target = self.empty(shape, dtype, dense_strides(shape, order))
        if length <= (1 if product else UNROLLED):
            return self.unroll(kind, operands, inner, target)
        if stepwise.lacks(self, kind, spec.dtype):
            return stepwise.reduce(self, kind, operands, inner)
        whole = outline(spec, inner, product)
        if (product or whole.contiguous) and not self.generic:
            columns = ([1, *(size for size in shape if size > 1)])[-1] if product else length
            self._rows.add(((whole.results if product else spec.size) // columns, columns))
        passed_by = kind == "sum" and not whole.contiguous and (length, whole.results) in self._rows
        if split and (cut := choose_cut(spec, inner, product, passed_by)):
            return self._reduce_in_parts(kind, operands, inner, cut, passed_by)
        for operand in operands:
            operand.source.pinned |= product

        def body(read: Read, at: Position) -> Expr:
            return Expr(kind, dtype, tuple([read(operand, at) for operand in operands]))

        loops = [axis for axis in order if axis not in axes] + inner
        reads = [spec.size] * len(operands)
        hosts = not product and self.device.backend.can_host(whole)
        self.add(
            Stage(spec.shape, loops, body, target, operands, reads, 1, self.label, length, product, hosts)
        )
        return target

    def unroll(self, kind: str, operands: Sequence[Value], inner: Sequence[int], target: Value) -> Value:
        """A reduction over the axes `inner`, written out term by term."""
        spec = operands[0].spec
        length = spec.size // target.spec.size

        def term(read: Read, at: Position, i: int) -> Expr:
            offsets = unravel(Index(constant=i), spec.shape, inner)
            position = [offsets[axis] if axis in inner else index for axis, index in enumerate(at)]
            factors = [read(operand, position) for operand in operands]
            return (
                call("mul", *[cast(x, target.spec.dtype) for x in factors]) if kind == "dot" else factors[0]
            )

        def body(read: Read, at: Position) -> Expr:
            terms = [term(read, at, i) for i in range(length)]
            return functools.reduce(functools.partial(call, REDUCTIONS[kind]), terms)

        return self.fill(target, body, operands, length, [spec.size] * len(operands))

    def _reduce_in_parts(
        self, kind: str, operands: Sequence[Value], inner: Sequence[int], cut: Cut, passed_by: bool
    ) -> Value:
        (axis, parts, within), shape = cut, operands[0].spec.shape
        size = -(-shape[axis] // parts)
        # The parts become a new first axis.
        sizes = (parts, *shape[:axis], size, *shape[axis + 1 :])
        if size * parts != shape[axis]:
            (x,) = operands
            operands = [self._uneven_parts(x, axis, sizes, identity(kind, x.spec.dtype))]
        else:
            operands = [x.view(sizes, (x.spec.strides[axis] * size, *x.spec.strides)) for x in operands]
        partial = self.reduce(kind, operands, [a + 1 for a in within], split=False)
        if isinstance(stage := self.work[-1], Stage):
            stage.passes_by = passed_by and stage.length > 1
        across = [0] + [a + 1 for a in inner if a not in within]
        total = self.reduce("sum" if kind == "dot" else kind, [partial], across)
        return total.view(total.spec.shape[1:], total.spec.strides[1:])

    def _uneven_parts(self, x: Value, axis: int, shape: Shape, fill: Expr) -> Value:
        """A part that would pass the end starts earlier, with `fill` for what others hold.

        So only a part's start is computed, and its elements lie as evenly as those of `x`.
        """
        size = shape[axis + 1]

        def body(read: Read, at: Position) -> Expr:
            part, *place = at
            start = Index.of((part * size).expr, x.spec.shape[axis] - size + 1)
            is_own = call("le", call("sub", (part * size).expr, start.expr), place[axis].expr)
            place[axis] += start
            return masked(read(x, place), [is_own], fill)

        order = [a + 1 for a in x.spec.order]
        order.insert(order.index(axis + 1), 0)
        target = self.empty(shape, x.spec.dtype, dense_strides(shape, order))
        return self.fill(target, body, [x], 2, [x.spec.size])

    def pad(self, x: Value, shape: Shape, region: Region, fill: Expr) -> Value:
        """`fill` everywhere but in `region`, which holds `x`. Readers can inline it."""

        def body(read: Read, at: Position) -> Expr:
            sources = [
                (i + -start).undone(step, size) for i, (start, step), size in zip(at, region, x.spec.shape)
            ]
            return masked(
                read(x, [index for index, _ in sources]), [c for _, cs in sources for c in cs], fill
            )

        if not x.spec.size:
            return self.constant_array(shape, fill)
        target = self.fill(self.like(shape, x.spec.dtype, [x]), body, [x], 2, [x.spec.size])
        if fill is const(0, fill.dtype):
            target.source.padded = x, region
        return target

    def place(self, pieces: Sequence[Value], shape: Shape, regions: Sequence[Region]) -> Value:
        """Zeros, with each piece in its region. The regions are disjoint."""
        dtype = pieces[0].spec.dtype
        if len(pieces) == 1:
            return self.pad(pieces[0], shape, regions[0], const(0, dtype))
        target = self.like(shape, dtype, pieces)
        array: Array = target.source
        array.pinned = True
        gaps = sum(piece.spec.size for piece in pieces) < target.spec.size
        if gaps:
            self.fill(target, lambda read, at: const(0, dtype), [])
        for piece, region in zip(pieces, regions):
            part = within(target, piece.spec.shape, region)
            source: Array = piece.source
            movable = source.slot is None and source.parent is None and covers(piece)
            if movable and not gaps and part.spec is piece.spec and part.offset % ALIGNMENT == 0:
                source.parent, source.pinned = (array, part.offset), True
                bisect.insort(array.parts, source, key=start_in_parent)
            elif piece.spec.size:
                self.copy_into(part, piece)
                stage, first = array.writers[-1], array.writers[0]
                assert isinstance(stage, Stage) and isinstance(first, Stage)
                stage.after, stage.is_piece = first if gaps else None, not gaps
        return target

    def revision(self, x: Value, strides: Strides | None = None) -> Value:
        """An array that starts as `x`, for one stage or call to change."""
        if strides is not None:
            x = self.laid_out(x, strides)
        if not covers(x):
            x = self.copy(x, strides)
        x.source.pinned = True
        return Array(x.spec, pinned=True, base=x.source).value

    def scatter(self, target: Value, index: Value, source: Value, accumulate: bool) -> Value:
        """The IR's `Scatter`, on operands of its shapes."""
        if not source.spec.size or not target.spec.size:
            return target
        if stepwise.lacks(self, "scatter", target.spec.dtype):
            return stepwise.scatter(self, target, index, source, accumulate)
        batch, rows, width = target.spec.shape
        work = Scatter(target.spec.dtype, batch, rows, index.spec.shape[1], width, accumulate)
        result = self.revision(target, dense_strides(target.spec.shape))
        inputs = [self.laid_out(index), self.laid_out(source)]
        self.add(Call(work, [result, *inputs], inputs, [result], self.label))
        return result

    def claim(
        self, op: str, values: Sequence[Value], specs: Sequence[Spec], attrs: Attrs
    ) -> list[Value] | None:
        """The results of a composite op, if the backend has a fast path for this use."""
        given = [value.spec for value in values]
        if not all(spec.size for spec in (*given, *specs)):
            return None

        def offer(results: Sequence[Spec]) -> External | None:
            return self.device.backend.claim(op, [*map(_operand, given)], [*map(_operand, results)], attrs)

        external = offer(specs)
        if external is None or (external.eager_only and not self.generic):
            return None
        return self._call(external, values, specs, offer)

    def claim_graph(self, graph: Graph, values: Sequence[Value]) -> list[Value] | None:
        """The results of a whole graph, if the backend takes it over."""
        found = dict(zip(graph.inputs, values))
        computed = [x for x in dict.fromkeys(graph.outputs) if x not in found and x.spec.size]
        work, operands = Graph(graph.inputs, graph.nodes, computed), [_operand(x.spec) for x in values]
        external = self.device.backend.claim_graph(work, operands, self.generic) if computed else None
        if external is None:
            return None
        self.label = external.name
        found.update(zip(computed, self._call(external, values, [x.spec for x in computed])))
        return [found.get(x) or self.empty(x.spec.shape, x.spec.dtype) for x in graph.outputs]

    def _call(
        self,
        external: External,
        values: Sequence[Value],
        specs: Sequence[Spec],
        offer: Callable[[Sequence[Spec]], External | None] | None = None,
    ) -> list[Value]:
        inputs = [x if want is None else self.laid_out(x, want) for x, want in zip(values, external.inputs)]
        outputs = [
            self.empty(spec.shape, spec.dtype, strides) for spec, strides in zip(specs, external.outputs)
        ]
        scratch = [self.empty((external.workspace,), uint8)] if external.workspace else []
        self.add(Call(external, inputs + outputs + scratch, inputs, outputs + scratch, self.label, offer))
        return outputs


def _operand(spec: Spec) -> Operand:
    return Operand(spec.shape, spec.dtype, spec.strides, not spec.skew)


def within(x: Value, sizes: Shape, region: Region, shape: Shape | None = None) -> Value:
    """The view of `sizes` elements of `x` in `region`. Its `shape` may add or drop axes of size 1."""
    shift, steps, strides = 0, [], []
    for size, (start, step), stride in zip(sizes, region, x.spec.strides):
        shift += start * stride
        if size != 1:
            steps.append(step * stride)
    shape = sizes if shape is None else shape
    for size in shape:
        strides.append(0 if size == 1 else steps.pop(0))
    return x.view(shape, strides, shift)


def masked(x: Expr, conditions: Sequence[Expr], fill: Expr) -> Expr:
    """`x` where all `conditions` hold, else `fill`."""
    return (
        call("where", functools.reduce(functools.partial(call, "and"), conditions), x, fill)
        if conditions
        else x
    )
