"""Views: other arrangements of the same memory. A reshape copies where no strides can express it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import adjoin as aj
from adjoin.backend import Expr, Strides
from adjoin.compiler.builder import Builder, within
from adjoin.compiler.stages import Position, Read, Region
from adjoin.core.modes import modes
from adjoin.core.op import Primitive
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape, Value, strides_as
from adjoin.ops.formula import stretched
from adjoin.ops.shapes import as_axes, as_axis, as_shape, broadcast, integers, replaced

if TYPE_CHECKING:
    import adjoin.ops.joining
    import adjoin.ops.reductions


class View(Primitive):
    """An op whose result remembers its source, so that an assignment meant for the source can be refused."""

    def __call__(self, *tensors: Tensor, **attrs: Any) -> Tensor:
        (x,) = tensors
        (view,) = self.apply(tensors, attrs)
        view._mark_view_of(x)
        return view


@Primitive
def identity(build: Builder, x: Value) -> Value:
    return x


identity.gradient(lambda g, out, x: g)


@Primitive
def contiguous(build: Builder, x: Value, *, strides: Strides | None = None) -> Value:
    """For code that knows the best layout: `x` contiguous, or with other dense `strides`."""
    return build.laid_out(x, strides)


contiguous.gradient(lambda g, out, x, **attrs: g)


@Primitive
def relaid(build: Builder, x: Value) -> Value:
    """`contiguous` for what is read many times over: a copy is stored, and not left to its readers."""
    result = build.laid_out(x)
    result.source.pinned |= result is not x
    return result


relaid.gradient(lambda g, out, x: g)


@Primitive
def duplicate(build: Builder, x: Value) -> Value:
    """`x` in new memory. `identity` will do, unless it matters where the data is."""
    return build.copy(x, x.spec.strides if x.spec.dense else None)


duplicate.gradient(lambda g, out, x: g)


@View
def _reshape(build: Builder, x: Value, *, shape: Shape) -> Value:
    known = math.prod(size for size in shape if size != -1)
    sizes = tuple(x.spec.size // known if size == -1 and known else size for size in shape)
    if shape.count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != x.spec.size:
        raise ValueError(
            f"reshape: shape {x.spec.shape} has {x.spec.size} elements, which do not fill {shape}"
        )
    if not x.spec.size:
        return build.empty(sizes, x.spec.dtype)
    if strides_as(x.spec, sizes) is None:
        x = build.copy(x)
    return x.view(sizes, strides_as(x.spec, sizes) or ())


_reshape.gradient(lambda g, out, x, shape: _reshape(g, shape=x.shape))


def reshape(x: Tensor, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """The same elements in the same order, in another shape. One size may be -1.

    With `copy`, the result may be written to. Either way, a write to one tensor never changes the other.
    """
    require_tensors("reshape", x)
    view = _reshape(x, shape=integers("reshape", shape))
    return view.copy() if copy else view


@streamlined
def flatten(x: Tensor, /, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """`x` with the axes from `start_axis` to `end_axis` joined into one."""
    require_tensors("flatten", x)
    start, end = (as_axis("flatten", axis, x.ndim or 1) for axis in (start_axis, end_axis))
    if start > end:
        raise ValueError(f"flatten: start_axis {start_axis} comes after end_axis {end_axis}")
    return _reshape(x, shape=(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))


@streamlined
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with new axes of size 1, at these places in the result."""
    require_tensors("expand_dims", x)
    shape, places = list(x.shape), integers("expand_dims", axis)
    for place in sorted(as_axes("expand_dims", places, x.ndim + len(places))):
        shape.insert(place, 1)
    return _reshape(x, shape=tuple(shape))


@streamlined
def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    """`x` without the given axes, which must have size 1."""
    require_tensors("squeeze", x)
    axes = as_axes("squeeze", axis, x.ndim)
    if any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have size 1")
    return _reshape(x, shape=tuple(size for a, size in enumerate(x.shape) if a not in axes))


@View
def _permute_dims(build: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
    if len(as_axes("permute_dims", axes, len(x.spec.shape))) != len(x.spec.shape):
        raise ValueError(f"permute_dims: axes {axes} do not name every axis of shape {x.spec.shape}")
    return x.view([x.spec.shape[axis] for axis in axes], [x.spec.strides[axis] for axis in axes])


@_permute_dims.gradient
def _(g: Tensor, out: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return _permute_dims(g, axes=tuple(sorted(range(x.ndim), key=lambda i: axes[i] % x.ndim)))


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in the order `axes`."""
    require_tensors("permute_dims", x)
    return _permute_dims(x, axes=integers("permute_dims", axes))


@streamlined
def swapaxes(x: Tensor, /, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    require_tensors("swapaxes", x)
    a, b = as_axis("swapaxes", axis1, x.ndim), as_axis("swapaxes", axis2, x.ndim)
    axes = list(range(x.ndim))
    axes[a], axes[b] = b, a
    return _permute_dims(x, axes=tuple(axes))


@streamlined
def matrix_transpose(x: Tensor, /) -> Tensor:
    """`x` with its last two axes exchanged."""
    require_tensors("matrix_transpose", x)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose: shape {x.shape} is not a matrix or a stack of them")
    return swapaxes(x, -1, -2)


@streamlined
def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """`x` with the axes `source` at the places `destination`, and the others in order."""
    require_tensors("moveaxis", x)
    sources, places = as_axes("moveaxis", source, x.ndim), as_axes("moveaxis", destination, x.ndim)
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length")
    moved, rest = dict(zip(places, sources)), (axis for axis in range(x.ndim) if axis not in sources)
    return _permute_dims(x, axes=tuple(moved[i] if i in moved else next(rest) for i in range(x.ndim)))


@View
def _broadcast_to(build: Builder, x: Value, *, shape: Shape) -> Value:
    if broadcast("broadcast_to", x.spec.shape, shape) != shape:
        raise ValueError(f"broadcast_to: shape {x.spec.shape} is larger than {shape}")
    return stretched(x, shape)


_broadcast_to.gradient(lambda g, out, x, shape: aj.ops.reductions.sum_to(g, x.shape))


def broadcast_to(x: Tensor, /, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated to fill `shape`, without copying."""
    require_tensors("broadcast_to", x)
    return _broadcast_to(x, shape=as_shape("broadcast_to", shape))


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape that tensors of `shapes` broadcast to."""
    return broadcast("broadcast_shapes", *[as_shape("broadcast_shapes", shape) for shape in shapes])


@streamlined
def broadcast_arrays(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, broadcast to one shape."""
    require_tensors("broadcast_arrays", *tensors)
    shape = broadcast("broadcast_arrays", *[x.shape for x in tensors])
    return tuple(_broadcast_to(x, shape=shape) for x in tensors)


class Slice(View):
    """Positions change from call to call more than shapes do, so eager code plans no program for them."""

    def __call__(self, *tensors: Tensor, **attrs: Any) -> Tensor:
        (x,) = tensors
        if modes.tracer is not None or (x._origin is not None and modes.grad):
            return super().__call__(x, **attrs)
        view = Tensor(self.function(None, x._value, **attrs))
        view._mark_view_of(x)
        return view


@Slice
def getitem(build: Builder | None, x: Value, *, sizes: Shape, region: Region, shape: Shape) -> Value:
    """The `sizes` elements in `region`, with axes of size 1 added or dropped to give `shape`."""
    return within(x, sizes, region, shape)


@getitem.gradient
def _(g: Tensor, out: Tensor, x: Tensor, sizes: Shape, region: Region, shape: Shape) -> Tensor:
    g = _reshape(g, shape=sizes)
    return g if sizes == x.shape else aj.ops.joining.place(g, shape=x.shape, regions=(region,))


def along(ndim: int, axis: int, start: int, step: int = 1) -> Region:
    """The region that begins at `start` on one axis, and at 0 on the others."""
    return tuple((start, step) if a == axis else (0, 1) for a in range(ndim))


def narrow(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    """`size` elements from `start` on, along an axis counted from the front."""
    sizes = replaced(x.shape, axis, size)
    return getitem(x, sizes=sizes, region=along(x.ndim, axis, start), shape=sizes)


@streamlined
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    require_tensors("unstack", x)
    axis = as_axis("unstack", axis, x.ndim)
    sizes, shape = replaced(x.shape, axis, 1), replaced(x.shape, axis)
    return tuple(
        getitem(x, sizes=sizes, region=along(x.ndim, axis, i), shape=shape) for i in range(x.shape[axis])
    )


@streamlined
def split(x: Tensor, sections: int | Sequence[int], /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """`x` cut along `axis` into that many equal `sections`, or before those positions, as in NumPy."""
    require_tensors("split", x)
    axis = as_axis("split", axis, x.ndim)
    size = x.shape[axis]
    if isinstance(sections, int | np.integer):
        if sections < 1 or size % sections:
            raise ValueError(f"split: axis {axis} of shape {x.shape} has no {sections} equal sections")
        sections = [i * size // sections for i in range(1, sections)]
    spans = [range(size)[start:stop] for start, stop in zip([0, *sections], [*sections, size])]
    return tuple(narrow(x, axis, span.start, len(span)) for span in spans)


@View
def _flip(build: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
    shape = x.spec.shape

    def body(read: Read, at: Position) -> Expr:
        return read(x, [i * -1 + (shape[axis] - 1) if axis in axes else i for axis, i in enumerate(at)])

    return build.fill(build.like(shape, x.spec.dtype, [x]), body, [x])


_flip.gradient(lambda g, out, x, axes: _flip(g, axes=axes))


@streamlined
def flip(x: Tensor, /, *, axis: int | Sequence[int] | None = None) -> Tensor:
    """`x` in reverse order along `axis`, or along all axes."""
    require_tensors("flip", x)
    return _flip(x, axes=as_axes("flip", axis, x.ndim))
