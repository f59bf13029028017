"""Products over named axes. They come down to `matmul`, so its fast paths and autocast serve them."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from adjoin.core import dtypes
from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.core.value import Shape
from adjoin.ops.elementwise import common_type, to_dtype, widened
from adjoin.ops.products import product_operands
from adjoin.ops.shapes import as_axes, as_axis, broadcast, integers
from adjoin.ops.views import moveaxis

Label = str | int
"""A letter, or for an axis that `...` stands for, its place from the end."""

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def grouped(self, *groups: Sequence[Label]) -> Tensor:
        """The tensor with one axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        shape = [math.prod(self.tensor.shape[axis] for axis in group) for group in axes]
        return self.tensor.permute([*itertools.chain(*axes)]).reshape(shape)

    def summed_to(self, kept: Collection[Label]) -> "_Term":
        x, axes = self.tensor, [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(x.sum(axes, dtype=x.dtype) if axes else x, [a for a in self.labels if a in kept])


def _split(described: str, subscripts: str) -> tuple[str, str | None, str]:
    parts = _SUBSCRIPTS.fullmatch(subscripts)
    if not parts:
        raise ValueError(f"{described}: {subscripts!r} must be letters, with at most one '...'")
    return parts[1], parts[2], parts[3]


def _parse(described: str, equation: str, shapes: Sequence[Shape]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and of the result's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(left.split(",")) != len(shapes):
        raise ValueError(f"{described}: it names {len(left.split(','))} operands, but got {len(shapes)}")
    inputs: list[list[Label]] = []
    for subscripts, shape in zip(left.split(","), shapes):
        before, dots, after = _split(described, subscripts)
        spare = len(shape) - len(before + after)
        if spare < 0 or (spare and not dots):
            raise ValueError(f"{described}: {subscripts!r} does not name the axes of shape {shape}")
        inputs.append([*before, *range(-spare, 0), *after])
    uses = Counter(itertools.chain(*inputs))
    dotted = sorted(label for label in uses if isinstance(label, int))
    if not arrow:
        return inputs, [*dotted, *sorted(a for a, count in uses.items() if isinstance(a, str) and count == 1)]
    before, dots, after = _split(described, right)
    output: list[Label] = [*before, *(dotted if dots else []), *after]
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise ValueError(f"{described}: each letter of the result must occur there once, and in an operand")
    return inputs, output


def _sizes(described: str, terms: Sequence[_Term]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x, labels in terms:
        own: dict[Label, int] = {}
        for label, size in zip(labels, x.shape):
            known = sizes.get(label, 1)
            if own.setdefault(label, size) != size or (known != size and 1 not in (known, size)):
                name = "..." if isinstance(label, int) else label
                other = known if own[label] == size else own[label]
                raise ValueError(f"{described}: {name!r} has the sizes {other} and {size}")
            sizes[label] = known if size == 1 else size
    return sizes


def _simplified(term: _Term, sizes: Mapping[Label, int]) -> _Term:
    """The term without the axes that broadcast, and with the diagonal of any that share a label."""
    x, labels = term
    if spread := [axis for axis, label in enumerate(labels) if x.shape[axis] != sizes[label]]:
        x, labels = x.squeeze(spread), [label for axis, label in enumerate(labels) if axis not in spread]
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair, size = [axis for axis, label in enumerate(labels) if label == twice][:2], sizes[twice]
        x = moveaxis(x, pair, (-2, -1)).flatten(-2)[..., :: size + 1]
        labels = [*(label for axis, label in enumerate(labels) if axis not in pair), twice]
    return _Term(x, labels)


def _product(a: _Term, b: _Term, kept: Collection[Label], sizes: Mapping[Label, int]) -> _Term:
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    stack = [[label] for label in batch]
    left, right = a.grouped(*stack, rows, inner), b.grouped(*stack, inner, columns)
    labels = batch + rows + columns
    return _Term(
        (left @ right if inner else left * right).reshape([sizes[label] for label in labels]), labels
    )


def _contracted(terms: Sequence[_Term], output: Sequence[Label], sizes: Mapping[Label, int]) -> Tensor:
    """Multiplies the terms two at a time, always the pair with the smallest result."""

    def kept(pair: tuple[int, int]) -> set[Label]:
        later = {*output, *(label for i, term in enumerate(terms) if i not in pair for label in term.labels)}
        return later & {*terms[pair[0]].labels, *terms[pair[1]].labels}

    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        pair = min(pairs, key=lambda pair: math.prod(sizes[label] for label in kept(pair)))
        product = _product(terms[pair[0]], terms[pair[1]], kept(pair), sizes)
        terms = [product, *(term for i, term in enumerate(terms) if i not in pair)]
    x, labels = terms[0].summed_to(output)
    return x.permute([labels.index(label) for label in output])


def _require_numbers(op: str, *tensors: Tensor) -> None:
    require_tensors(op, *tensors)
    if tensors and common_type(op, tensors) is dtypes.bool:
        raise TypeError(f"{op}: the operands are bool; convert with astype")


@streamlined
def einsum(equation: str, /, *operands: Tensor) -> Tensor:
    """The sum of products that `equation` spells, as in NumPy: `"bij,bjk->bik"` is a batched `matmul`.

    `...` and axes of size 1 broadcast, and a letter twice in one operand takes its diagonal. Without `->`,
    the result has the letters that occur once, in alphabetical order.
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum: the equation must be a string, not {type(equation).__name__}")
    _require_numbers("einsum", *operands)
    shapes = [x.shape for x in operands]
    described = f"einsum: {equation!r} on shapes {shapes}"
    inputs, output = _parse(described, equation, shapes)
    tensors = product_operands("einsum", operands) if len(operands) > 1 else operands
    terms = list(map(_Term, tensors, inputs))
    sizes = _sizes(described, terms)
    return _contracted([_simplified(term, sizes) for term in terms], output, sizes)


@streamlined
def tensordot(a: Tensor, b: Tensor, /, *, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or two lists of axes."""
    _require_numbers("tensordot", a, b)
    described = f"tensordot: shapes {a.shape} and {b.shape} with axes={axes}"
    if not isinstance(axes, Sequence):
        (count,) = integers("tensordot", axes)
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise ValueError(f"{described}: the count must be from 0 to {min(a.ndim, b.ndim)}")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(f"{described}: expected a count, or a list of axes for each operand")
    ours, theirs = as_axes(described, axes[0], a.ndim), as_axes(described, axes[1], b.ndim)
    if [a.shape[axis] for axis in ours] != [b.shape[axis] for axis in theirs]:
        raise ValueError(f"{described}: the sizes along those axes differ")
    left: list[Label] = [*range(a.ndim)]
    right: list[Label] = [ours[theirs.index(i)] if i in theirs else a.ndim + i for i in range(b.ndim)]
    a, b = product_operands("tensordot", [a, b])
    sizes = dict(zip(left + right, a.shape + b.shape))
    return _product(_Term(a, left), _Term(b, right), {*left} ^ {*right}, sizes).tensor


@Composite
def _vecdot(a: Tensor, b: Tensor, *, axis: int) -> Tensor:
    products = widened(a) * widened(b)
    return to_dtype(products.sum(axis, dtype=products.dtype), common_type("vecdot", [a, b]))


def vecdot(a: Tensor, b: Tensor, /, *, axis: int = -1) -> Tensor:
    """The dot products of the lines of `a` and `b` along `axis`. The other axes broadcast."""
    _require_numbers("vecdot", a, b)
    rank = len(broadcast("vecdot", a.shape, b.shape))
    axis = as_axis("vecdot", axis, rank) - rank
    if -axis > min(a.ndim, b.ndim) or a.shape[axis] != b.shape[axis]:
        raise ValueError(f"vecdot: shapes {a.shape} and {b.shape} must have the same size on axis {axis}")
    return _vecdot(a, b, axis=axis)
