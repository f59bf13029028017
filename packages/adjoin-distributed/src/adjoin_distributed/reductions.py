"""Sums and weighted means over the ranks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import adjoin as aj
from adjoin import DType, Gradients, Tensor
from adjoin.core import nest
from adjoin.core.op import Composite
from adjoin.ops.bounds import fault, fault_for
from adjoin_distributed.collectives import all_reduce, header, tag_of
from adjoin_distributed.job import agree, current
from adjoin_distributed.replicas import number_of
from adjoin_distributed.transports import RankError, Transport

T = TypeVar("T")

BUCKET_BYTES = 16 << 20
_OUT_OF_STEP = fault_for(RankError)


def average(values: T, count: int | float | Tensor, *, bucket_bytes: int = BUCKET_BYTES) -> T:
    """The mean over all ranks of gradients, a tensor, or any nest of those. The results take no gradients.

    `count` is this rank's weight: the number of samples, or of tokens, that its own loss is the mean of. So
    the result is that of the whole batch however it was divided, and a rank that got none adds nothing.
    """
    if isinstance(count, Tensor) and count.ndim:
        raise ValueError(f"average: count must be a number or a 0-d tensor, not of shape {count.shape}")
    if not isinstance(count, Tensor) and not count >= 0:
        raise ValueError(f"average: count must be at least 0, not {count}")
    return cast(T, _combined("average", values, count, bucket_bytes))


def total(values: T, *, bucket_bytes: int = BUCKET_BYTES) -> T:
    """As `average`, for the sum. Integers and booleans give int64."""
    return cast(T, _combined("total", values, None, bucket_bytes))


def _mapped(caller: str, function: Callable[[Tensor, int | None], Any], value: Any) -> Any:
    """A nest with `function` of each tensor, and of its parameter's number if it is a gradient."""
    if isinstance(value, Tensor | None):
        return value if value is None else function(value, None)
    if isinstance(value, Gradients):
        # The backward pass reaches the last parameters first, so their bucket can leave while it goes on.
        order = sorted(value, key=lambda p: -number_of(caller, p))
        return Gradients([(p, function(value[p], number_of(caller, p))) for p in order])
    if isinstance(value, dict):
        return {key: _mapped(caller, function, item) for key, item in value.items()}
    if (container := nest.container(value)) is None:
        raise TypeError(f"{caller}: expected tensors, not {type(value).__name__}; use aj.asarray")
    extra, items = container[0](value)
    return container[1](extra, [_mapped(caller, function, item) for item in items])


def _combined(caller: str, values: Any, count: float | Tensor | None, limit: int) -> Any:
    channels = current(caller).channels
    found: list[tuple[Tensor, int | None]] = []
    _mapped(caller, lambda x, number: found.append((x, number)), values)
    if not found:
        raise ValueError(f"{caller}: there is no tensor to combine")
    tensors, numbers = zip(*found)
    if (device := tensors[0].device) not in channels:
        raise aj.DeviceError(f"{caller}: the tensors are on {device}, and not on the device that init() gave")
    transport, token = channels[device]
    weight = (
        [] if count is None else [count if isinstance(count, Tensor) else aj.full((), count, device=device)]
    )
    tag = tag_of((numbers, bool(weight), limit, [(x.shape, x.dtype) for x in tensors]))
    agree(transport, device, tag)
    attrs = {"transport": transport, "tag": tag, "weighted": bool(weight), "limit": limit}
    with aj.no_grad():
        results = iter(_exchange.update([token, fault(device)], *weight, *tensors, **attrs))
    return _mapped(caller, lambda x, number: next(results), values)


def _sum_type(dtype: DType, weighted: bool) -> DType:
    return dtype.wide if dtype.is_float else aj.float32 if weighted else aj.int64


def _buckets(tensors: Sequence[Tensor], weighted: bool, limit: int) -> Iterator[tuple[DType, list[int]]]:
    """The positions of the tensors that travel together, each bucket as soon as it is full."""
    filling: dict[DType, list[int]] = {}
    sizes: dict[DType, int] = {}
    for i, x in enumerate(tensors):
        dtype = _sum_type(x.dtype, weighted)
        filling.setdefault(dtype, []).append(i)
        sizes[dtype] = sizes.get(dtype, 0) + x.size * dtype.itemsize
        if sizes[dtype] >= limit:
            del sizes[dtype]
            yield dtype, filling.pop(dtype)
    yield from filling.items()


@Composite
def _exchange(
    token: Tensor,
    fault: Tensor,
    *operands: Tensor,
    transport: Transport,
    tag: int,
    weighted: bool,
    limit: int,
) -> list[Tensor]:
    """Gives the token, the fault and the results. One rank's bad index or other tag stops all updates."""
    tensors = list(operands[weighted:])
    token, found = header(transport, token, fault, tag)
    for dtype, bucket in _buckets(list(tensors), weighted, limit):
        weight = operands[0].astype(dtype) if weighted else aj.ones((), dtype=dtype, device=token.device)
        # The mean of no samples is NaN, which a product with 0 would keep.
        pieces = [aj.where(weight == 0, 0, tensors[i].astype(dtype) * weight) for i in bucket]
        token, sums = all_reduce(transport, token, aj.concat([*pieces, weight], axis=None))
        start = 0
        for i, x in ((i, tensors[i]) for i in bucket):
            part = sums[start : (start := start + x.size)].reshape(x.shape)
            if weighted:
                part = part / aj.where(sums[-1] == 0, 1, sums[-1])
            tensors[i] = part.astype(x.dtype) if x.dtype.is_float else part
    return [token, aj.where(found[1] + found[2] == 0, found[0], _OUT_OF_STEP), *tensors]
