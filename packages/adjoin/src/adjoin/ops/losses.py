"""Losses."""

from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.op import Composite
from adjoin.core.tensor import Tensor, require_tensors
from adjoin.ops.activations import statistic_type
from adjoin.ops.bounds import as_int64, check_indices
from adjoin.ops.creation import iota
from adjoin.ops.elementwise import exp, log, maximum, square, to_dtype, where, widened
from adjoin.ops.reductions import shifted_exp
from adjoin.ops.shapes import as_axis
from adjoin.ops.views import moveaxis


def _check_reduction(op: str, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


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


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
) -> Tensor:
    """Minus the log-probability that `softmax(logits)` gives to each integer label.

    `labels` has the shape of `logits` without the class `axis`, which logits of more than two dimensions must
    name. Labels equal to `ignore_index` count for nothing; if all are, the mean is 0.
    """
    dtype = statistic_type("cross_entropy", logits)
    require_tensors("cross_entropy", logits, labels)
    _check_reduction("cross_entropy", reduction)
    if axis is None and logits.ndim > 2:
        raise ValueError(
            f"cross_entropy: say which axis of logits {logits.shape} holds the classes, such as axis=-1"
        )
    axis = as_axis("cross_entropy", -1 if axis is None else axis, logits.ndim)
    rows = logits if axis == logits.ndim - 1 else moveaxis(logits, axis, -1)
    if labels.shape != rows.shape[:-1]:
        raise ValueError(
            f"cross_entropy: logits {logits.shape} need labels {rows.shape[:-1]}, not {labels.shape}"
        )
    check_indices("cross_entropy", labels, rows.shape[-1], from_end=False, ignore=ignore_index)
    return _cross_entropy(rows, labels, ignore_index=ignore_index, reduction=reduction, dtype=dtype)


@Composite
def _mse_loss(x: Tensor, target: Tensor, *, reduction: str, dtype: DType) -> Tensor:
    losses = square(widened(x) - widened(target))
    return to_dtype(
        losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum(), dtype
    )


def mse_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared differences of two tensors of the same shape."""
    dtype = statistic_type("mse_loss", x)
    require_tensors("mse_loss", x, target)
    _check_reduction("mse_loss", reduction)
    if x.shape != target.shape:
        raise ValueError(f"mse_loss: input {x.shape} and target {target.shape} must have the same shape")
    return _mse_loss(x, target, reduction=reduction, dtype=dtype)
