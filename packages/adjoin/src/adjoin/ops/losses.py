"""Losses over classes, and what all losses share."""

import math
from typing import Any

from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.op import Composite
from adjoin.core.streamlining import streamlined
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.activations import log_softmax, statistic_type
from adjoin.ops.bounds import as_int64, check_indices
from adjoin.ops.creation import as_number, iota
from adjoin.ops.elementwise import exp, log, maximum, to_dtype, where, widened
from adjoin.ops.gather import gather
from adjoin.ops.kernel import builtin
from adjoin.ops.reductions import shifted_exp
from adjoin.ops.shapes import as_axis
from adjoin.ops.views import moveaxis

REDUCTIONS = "mean", "sum", "none"


def check_reduction(op: str, reduction: str, known: tuple[str, ...] = REDUCTIONS) -> None:
    if reduction not in known:
        raise ValueError(f"{op}: reduction must be one of {', '.join(map(repr, known))}, not {reduction!r}")


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


@builtin
def weighted_log(weight: Any, logarithm: Any) -> Any:
    """The product, in which what is impossible costs nothing if it has no weight."""
    return weight * where((weight == 0) & (logarithm == -math.inf), 0, logarithm)


def _counted(labels: Tensor, ignore_index: int, dtype: DType) -> Tensor:
    return maximum(to_dtype(labels != ignore_index, dtype).sum(), 1)


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    narrow = dtypes.int32 if logits.shape[-1] < 2**31 else dtypes.int64
    classes = iota(size=logits.shape[-1], device=logits.device)
    return to_dtype(classes, narrow) == to_dtype(labels, narrow)[..., None]


@Composite
def _cross_entropy(
    logits: Tensor, labels: Tensor, *, ignore_index: int, reduction: str, dtype: DType
) -> tuple[Tensor, Tensor, Tensor]:
    labels, last = as_int64(labels), logits.ndim - 1
    shift, _, mass = shifted_exp(widened(logits), (last,))
    log_mass = log(mass)
    # A sum and not a gather, so that one kernel has done all the reading and the gradient can overwrite.
    chosen = where(_is_label(logits, labels), widened(logits), 0).sum(last)
    losses = where(labels == ignore_index, 0, (shift[..., 0] - chosen) + log_mass[..., 0])
    if reduction != "none":
        losses = losses.sum()
    if reduction == "mean":
        losses = losses / _counted(labels, ignore_index, losses.dtype)
    return to_dtype(losses, dtype), shift, log_mass


@_cross_entropy.gradient
def _(
    g: Tensor,
    out: list[Tensor],
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    dtype: DType,
) -> Tensor:
    _, shift, log_mass = out
    g, labels = widened(g), as_int64(labels)
    if reduction == "mean":
        g = g / _counted(labels, ignore_index, g.dtype)
    p = exp(widened(logits) - shift - log_mass)
    errors = p - to_dtype(_is_label(logits, labels), p.dtype)
    return to_dtype(where(labels[..., None] == ignore_index, 0, errors * g[..., None]), logits.dtype)


@Composite
def _class_loss(
    x: Tensor,
    target: Tensor,
    *weight: Tensor,
    smoothing: float,
    ignore_index: int,
    reduction: str,
    dtype: DType,
) -> Tensor:
    """The general case: labels become a distribution over the classes, as soft targets already are."""
    logs = log_softmax(widened(x))
    gain = to_dtype(weight[0], logs.dtype) if weight else 1

    def losses(distribution: Tensor, logs: Tensor) -> Tensor:
        if smoothing:
            distribution = distribution * (1 - smoothing) + smoothing / max(x.shape[-1], 1)
        return -weighted_log(distribution * gain, logs).sum(-1)

    if target.dtype.is_float:
        return to_dtype(reduced(losses(to_dtype(target, logs.dtype), logs), reduction), dtype)
    counts = (as_int64(target) != ignore_index)[..., None]
    chosen = _is_label(x, as_int64(target)) & counts
    each = losses(to_dtype(chosen, logs.dtype), where(counts if smoothing else chosen, logs, 0))
    return _weighted_mean(each, to_dtype(chosen, logs.dtype) * gain, reduction, dtype)


def _weighted_mean(losses: Tensor, weights: Tensor, reduction: str, dtype: DType) -> Tensor:
    """`reduced`, with a mean that divides by the sum of `weights`, if there is any."""
    if reduction != "mean":
        return to_dtype(reduced(losses, reduction), dtype)
    mass = weights.sum()
    return to_dtype(losses.sum() / where(mass == 0, 1, mass), dtype)


def _class_operands(
    op: str, x: Tensor, target: Tensor, weight: Tensor | None, axis: int | None, ignore: int, soft: bool
) -> list[Tensor]:
    """The operands, checked and with the classes last. With `soft`, the target may be probabilities."""
    require_tensors(op, x, target)
    rows, last = x, x.ndim - 1
    if axis is None and last > 1:
        raise ValueError(f"{op}: say which axis of input {x.shape} holds the classes, such as axis=-1")
    axis = last if axis is None and last >= 0 else as_axis(op, axis or 0, last + 1)
    if axis != last:
        rows = moveaxis(x, axis, -1)
    shape = rows.shape
    if weight is not None:
        require_tensors(op, x, weight)
        if weight.shape != shape[-1:]:
            raise ValueError(f"{op}: weight {weight.shape} needs one entry for each of {shape[-1]} classes")
    if target.shape == shape[:-1]:
        check_indices(op, target, shape[-1], from_end=False, ignore=ignore)
    elif soft and target.dtype.is_float and target.shape == x.shape:
        if ignore >= 0:
            raise ValueError(f"{op}: ignore_index needs integer labels, not {target._value.spec}")
        target = moveaxis(target, axis, -1)
    else:
        other = ", or floating-point probabilities of its own shape" if soft else ""
        raise ValueError(
            f"{op}: input {x.shape} needs labels {shape[:-1]}{other}, not {target.dtype} {target.shape}"
        )
    return [rows, target] if weight is None else [rows, target, weight]


@streamlined
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Tensor:
    """Minus the log-probability that `softmax(logits)` gives to each label.

    Integer `labels` have the shape of `logits` without the class `axis`, which logits of more than two
    dimensions must name. Labels equal to `ignore_index` count for nothing; if all are, the mean is 0.
    Floating-point `labels` are soft targets: probabilities, in the shape of `logits`.

    `weight (classes,)` scales each class's loss, and the mean over integer labels is weighted by it.
    `label_smoothing` is the share of each target that is spread evenly over all classes.
    """
    name = "cross_entropy"
    dtype = statistic_type(name, logits)
    check_reduction(name, reduction)
    if label_smoothing and not 0 <= as_number(f"{name}: label_smoothing", label_smoothing) <= 1:
        raise ValueError(f"{name}: label_smoothing must lie between 0 and 1, not {label_smoothing}")
    operands = _class_operands(name, logits, labels, weight, axis, ignore_index, soft=True)
    if weight is None and not label_smoothing and not labels.dtype.is_float:
        return _cross_entropy(*operands, ignore_index=ignore_index, reduction=reduction, dtype=dtype)
    settings = {"ignore_index": ignore_index, "reduction": reduction, "dtype": dtype}
    return _class_loss(*operands, smoothing=float(label_smoothing), **settings)


@Composite
def _nll_loss(
    logs: Tensor, labels: Tensor, *weight: Tensor, ignore_index: int, reduction: str, dtype: DType
) -> Tensor:
    labels = as_int64(labels)
    counts = labels != ignore_index
    chosen = where(counts, _at_labels(widened(logs), labels), 0)
    gain = where(counts, gather(to_dtype(weight[0], chosen.dtype), labels), 0) if weight else counts
    return _weighted_mean(-weighted_log(gain, chosen), to_dtype(gain, chosen.dtype), reduction, dtype)


@Composite
def _at_labels(x: Tensor, labels: Tensor) -> Tensor:
    return gather(x, labels, batch=labels.ndim)


# Unlike the scatter that would be derived, this fuses with what comes before.
_at_labels.gradient(lambda g, out, x, labels: where(_is_label(x, labels), g[..., None], 0))


@streamlined
def nll_loss(
    log_probabilities: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
) -> Tensor:
    """Minus the log-probability of each integer label: `cross_entropy` after the `log_softmax`."""
    dtype = statistic_type("nll_loss", log_probabilities)
    check_reduction("nll_loss", reduction)
    operands = _class_operands("nll_loss", log_probabilities, labels, weight, axis, ignore_index, soft=False)
    return _nll_loss(*operands, ignore_index=ignore_index, reduction=reduction, dtype=dtype)
