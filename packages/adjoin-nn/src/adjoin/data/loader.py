"""The data loader."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import adjoin as aj
from adjoin import Device, Tensor
from adjoin.data.collation import collate, zip_nests

Indices = NDArray[np.int64]


class DataLoader:
    """Iterates over one epoch of batches, as tensors on `device`.

    `data` is an array, a tuple or dict of arrays of one length, or any dataset with `len` and indexing.
    Arrays may be tensors: those on the device are batched there, with no copies from the host. A dataset's
    samples are joined by `collate_fn`, on `num_workers` threads that work ahead of the training.

    The order of an epoch depends only on `seed` and the epoch's number. Each new iteration starts the next
    epoch, except that the first after `load_state_dict` goes on where the saved loader was.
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
    ) -> None:
        if batch_size < 1 or num_workers < 0:
            raise ValueError("DataLoader: batch_size must be at least 1, and num_workers at least 0")
        self.data, self.batch_size, self.shuffle, self.drop_last = data, batch_size, shuffle, drop_last
        self.collate_fn, self.num_workers, self.device = collate_fn, num_workers, aj.device(device)
        self.seed = secrets.randbits(63) if seed is None else seed
        columns: list[Any] = []
        zip_nests(columns.extend, [data])
        self._is_arrays = bool(columns) and all(isinstance(c, np.ndarray | Tensor) for c in columns)
        lengths = {len(column) for column in columns} if self._is_arrays else {len(data)}
        if len(lengths) > 1:
            raise ValueError(f"DataLoader: the arrays differ in length: {sorted(lengths)}")
        (self._length,) = lengths
        self.epoch = 0
        """The number of the epoch that is under way, or comes next."""
        self._taken, self._resuming = 0, False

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
        spans = [slice(number * size, (number + 1) * size) for number in range(first, len(self))]
        batches = self._of_arrays(order, spans) if self._is_arrays else self._of_samples(order, spans)
        for taken, batch in enumerate(batches, first + 1):
            # Counted before it is handed out, so that a state saved after its step resumes at the next.
            self.epoch, self._taken = (epoch, taken) if taken < len(self) else (epoch + 1, 0)
            yield zip_nests(lambda values: self._to_device(values[0]), [batch])

    def _of_arrays(self, order: Indices, spans: Iterable[slice]) -> Iterator[Any]:
        orders: dict[Device, Tensor] = {}

        def pick(array: Any, span: slice) -> Any:
            if not isinstance(array, Tensor):
                return array[order[span]]
            if array.device not in orders:
                orders[array.device] = aj.asarray(order, device=array.device)
            return aj.take(array, orders[array.device][span], axis=0)

        for span in spans:
            yield zip_nests(lambda arrays, span=span: pick(arrays[0], span), [self.data])  # type: ignore[misc]

    def _of_samples(self, order: Indices, spans: Sequence[slice]) -> Iterator[Any]:
        def fetch(span: slice) -> Any:
            return self.collate_fn([self.data[index] for index in order[span].tolist()])

        if not self.num_workers:
            yield from map(fetch, spans)
            return
        pool = ThreadPoolExecutor(self.num_workers)
        ahead: deque[Future[Any]] = deque()
        try:
            for span in spans:
                ahead.append(pool.submit(fetch, span))
                if len(ahead) > 2 * self.num_workers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if value.device is self.device else value.to(self.device)
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
        return aj.asarray(value, device=self.device) if is_numbers else value

    def _layout(self) -> dict[str, Any]:
        return {"length": self._length, "batch_size": self.batch_size, "drop_last": self.drop_last}

    def state_dict(self) -> dict[str, Any]:
        """The seed and the position: after the last batch that was handed out."""
        return {"seed": self.seed, "epoch": self.epoch, "batches": self._taken, **self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict` of a loader with the same amount of data in the same batches."""
        if (saved := {key: state[key] for key in self._layout()}) != self._layout():
            raise ValueError(f"load_state_dict: the state is of a loader with {saved}, not {self._layout()}")
        self.seed, self.epoch, self._taken = state["seed"], state["epoch"], state["batches"]
        self._resuming = True
