"""The data loader."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import adjoin as aj
from adjoin import Device, Tensor
from adjoin.data.collation import collate, zip_nests

Indices = NDArray[np.int64]
T = TypeVar("T")

_CHUNK_BYTES, _CHUNK_BATCHES = 4 << 20, 64
_GATHERERS = 3
"""Threads for arrays on the host. One alone cannot keep up with a short step on a GPU."""


class DataLoader:
    """Iterates over one epoch of batches, as tensors on `device`.

    `data` is an array, any dataset with `len` and indexing, or a tuple or dict of those, all of one length.
    Arrays may be tensors: those on the device are batched there, with no copies from the host. With a dataset
    or a `collate_fn`, samples are joined by that function, on `num_workers` threads that work ahead.

    The order of an epoch depends only on its number and on `seed`, by default one that the device's
    generator draws. Each new iteration starts the next epoch, except that the first after `load_state_dict`
    goes on where the saved loader was.

    With `shard=(i, n)`, it gives every `n`th sample of each batch, from the `i`th on. A short last batch
    goes to as many shards as get two samples each, and the rest get none. Loaders with one seed and each `i`
    share out the batches between them.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        seed: int | None = None,
        collate_fn: Callable[[list[Any]], Any] = collate,
        num_workers: int = 0,
        device: Device | str | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        if batch_size < 1 or num_workers < 0 or (seed or 0) < 0:
            raise ValueError("DataLoader: batch_size must be at least 1, and num_workers and seed at least 0")
        if not _is_indexable(data):
            raise TypeError(f"DataLoader: data needs len and indexing, which a {type(data).__name__} lacks")
        self.data, self.batch_size, self.shuffle, self.drop_last = data, batch_size, shuffle, drop_last
        self.collate_fn, self.num_workers, self.device = collate_fn, num_workers, aj.device(device)
        if seed is None:
            seed = aj.random.randint(0, 2**62, device=self.device).item() if shuffle else 0
        self.seed, self.shard = seed, shard
        self._columns = _columns_of(data)
        lengths = {len(column) for column in self._columns or [data]}
        if len(lengths) > 1:
            raise ValueError(f"DataLoader: the arrays differ in length: {sorted(lengths)}")
        (self._length,) = lengths
        self.epoch = 0
        """The number of the epoch that is under way, or comes next."""
        self._taken, self._resuming = 0, False
        self._scratches: list[dict[Any, NDArray[Any]]] = []

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return (self._length + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[Any]:
        if self._taken and not self._resuming:  # the last epoch was left unfinished
            self.epoch, self._taken = self.epoch + 1, 0
        self._resuming = False
        return self._epoch(self.epoch, self._taken)

    def _epoch(self, epoch: int, first: int) -> Iterator[Any]:
        rng, size = np.random.default_rng([self.seed, epoch]), self.batch_size
        order = rng.permutation(self._length) if self.shuffle else np.arange(self._length)
        order = order[first * size : len(self) * size]
        for taken, batch in enumerate(self._share(order), first + 1):
            # Counted before it is handed out, so that a state saved after its step resumes at the next.
            self.epoch, self._taken = (epoch, taken) if taken < len(self) else (epoch + 1, 0)
            yield batch
        if not len(self):
            self.epoch = epoch + 1

    def _share(self, order: Indices) -> Iterator[Any]:
        """This shard's part of each batch."""
        (index, count), size = self.shard, self.batch_size
        if not 0 <= index < count <= size:
            raise ValueError(f"DataLoader: batches of {size} have no shard {index} of {count}")
        only_arrays = self._columns and all(isinstance(c, np.ndarray | Tensor) for c in self._columns)
        batches = self._of_arrays if only_arrays and self.collate_fn is collate else self._of_samples
        short = len(order) % size if count > 1 else 0
        full, last = order[: len(order) - short], order[len(order) - short :]
        own = full if count == 1 else full.reshape(-1, size)[:, index::count].ravel()
        yield from batches(own, len(range(index, size, count)))
        # Batch norm cannot train on one sample, so fewer shards take two each.
        sharers = min(count, max(short // 2, 1) if size >= 2 * count else short)
        if short and index < sharers:
            yield from batches(last[index::sharers], size)
        elif short:  # any sample shows the shapes of an empty batch
            yield from map(_emptied, batches(last[:1], 1))

    def _of_arrays(self, order: Indices, size: int) -> Iterator[Any]:
        """Many batches are gathered and sent at once, so that each costs little more than a slice."""
        row = sum(column.dtype.itemsize * math.prod(column.shape[1:]) for column in self._columns)
        rows = size * min(max(1, _CHUNK_BYTES // max(1, row * size)), _CHUNK_BATCHES)

        def gather(indices: Indices) -> tuple[int, list[Any]]:
            try:
                scratch = self._scratches.pop()
            except IndexError:
                scratch = {}
            chunks = [self._to_device(_rows(column, indices, scratch)) for column in self._columns]
            self._scratches.append(scratch)
            return len(indices), chunks

        # Threads would not help tensors, and could meet an error of the training thread's device.
        on_host = all(isinstance(column, np.ndarray) for column in self._columns)
        threads = _GATHERERS if on_host and len(order) > rows else 0  # one chunk has nothing to overlap
        for length, chunks in _prefetched(gather, _parts(order, rows), threads):
            spans = [(start, min(size, length - start)) for start in range(0, length, size)]
            yield from _abreast(self._nested([[_piece(chunk, *span) for span in spans] for chunk in chunks]))

    def _nested(self, pieces: list[Any]) -> Any:
        """A piece of each column, in the tuples and dicts that the columns came in."""
        remaining = iter(pieces)
        return zip_nests(lambda _: next(remaining), [self.data])

    def _sample(self, index: int) -> Any:
        return (
            self._nested([column[index] for column in self._columns]) if self._columns else self.data[index]
        )

    def _of_samples(self, order: Indices, size: int) -> Iterator[Any]:
        def fetch(indices: Indices) -> Any:
            return self._to_device(self.collate_fn([self._sample(index) for index in indices.tolist()]))

        return _prefetched(fetch, _parts(order, size), self.num_workers)

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if value.device is self.device else value.to(self.device)
        if isinstance(value, list):
            return [self._to_device(item) for item in value]
        if isinstance(value, tuple | Mapping):
            return zip_nests(lambda values: self._to_device(values[0]), [value])
        if isinstance(value, np.ndarray):
            is_numbers = value.dtype.kind not in "OSU"
        else:  # newer versions of NumPy give their scalars `__dlpack__`, even strings
            is_numbers = hasattr(value, "__dlpack__") and not isinstance(value, np.generic)
        return aj.asarray(value, device=self.device) if is_numbers else value

    def _layout(self) -> dict[str, Any]:
        return {"length": self._length, "batch_size": self.batch_size, "drop_last": self.drop_last}

    def state_dict(self) -> dict[str, Any]:
        """The seed and the position: after the last batch that was handed out."""
        return {
            "seed": self.seed,
            "epoch": self.epoch,
            "batches": self._taken,
            "shuffle": self.shuffle,
            **self._layout(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict` of a loader with the same amount of data in the same batches."""
        if (saved := {key: state[key] for key in self._layout()}) != self._layout():
            raise ValueError(f"load_state_dict: the state is of a loader with {saved}, not {self._layout()}")
        if state["batches"] and state.get("shuffle", self.shuffle) != self.shuffle:
            raise ValueError(
                f"load_state_dict: the state is from within an epoch with shuffle={state['shuffle']}"
            )
        self.seed, self.epoch, self._taken = state["seed"], state["epoch"], state["batches"]
        self._resuming = True


def _is_indexable(value: Any) -> bool:
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and getattr(value, "shape", None) != ()


def _columns_of(data: Any) -> list[Any]:
    """What holds one field of every sample. There is none if `data` is a tuple of whole samples."""
    columns: list[Any] = []
    zip_nests(columns.extend, [data])
    if not all(_is_indexable(column) and not isinstance(column, str | bytes) for column in columns):
        return []
    # A pandas column would be indexed by its labels, and so fall out of step with the others.
    return [column.to_numpy() if hasattr(column, "iloc") else column for column in columns]


def _abreast(nest: Any) -> Iterator[Any]:
    """From tuples and dicts of lists, those of their first items, of their second, and so on."""
    if isinstance(nest, dict):
        return (dict(zip(nest, items)) for items in _abreast(tuple(nest.values())))
    if not isinstance(nest, tuple):
        return iter(list(nest))
    if not nest:
        return itertools.repeat(nest)
    return map(getattr(nest, "_make", tuple), zip(*map(_abreast, nest)))


def _emptied(batch: Any) -> Any:
    """A batch like this one, of no samples."""
    if isinstance(batch, tuple | Mapping):
        return zip_nests(lambda values: _emptied(values[0]), [batch])
    if isinstance(batch, list):  # of fields if they are tensors, and else of samples
        return [_emptied(item) for item in batch if isinstance(item, Tensor)]
    return _piece(batch, 0, 0) if getattr(batch, "ndim", 0) else batch


def _parts(order: Indices, size: int) -> Iterator[Indices]:
    return (order[start : start + size] for start in range(0, len(order), size))


def _rows(column: Any, indices: Indices, scratch: dict[Any, NDArray[Any]]) -> Any:
    """The rows at `indices`. Numbers on the host go to memory in `scratch`, since new pages are slow."""
    if isinstance(column, Tensor):
        return aj.take(column.detach(), aj.asarray(indices, device=column.device), axis=0)
    if column.dtype.kind in "OSU" or not column.flags.c_contiguous:  # `take` would copy all of it first
        return column[indices]
    kind = column.shape[1:], column.dtype
    if len(scratch.get(kind, ())) < len(indices):
        scratch[kind] = np.empty((len(indices), *column.shape[1:]), column.dtype)
    return column.take(indices, axis=0, out=scratch[kind][: len(indices)], mode="clip")


def _piece(chunk: Any, start: int, count: int) -> Any:
    """Rows of a chunk. A tensor's are not marked as a view, since the batch is the user's to write to."""
    if not isinstance(chunk, Tensor):
        return chunk[start : start + count]
    spec = chunk._value.spec
    return Tensor(chunk._value.view((count, *spec.shape[1:]), spec.strides, start * spec.strides[0]))


def _prefetched(function: Callable[[Indices], T], parts: Iterable[Indices], threads: int) -> Iterator[T]:
    """`map(function, parts)`, with `threads` that keep a little ahead."""
    if not threads:
        yield from map(function, parts)
        return
    pool = ThreadPoolExecutor(threads)
    ahead: deque[Future[T]] = deque()
    try:
        for part in parts:
            ahead.append(pool.submit(function, part))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
