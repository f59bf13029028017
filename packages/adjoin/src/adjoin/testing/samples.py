"""What the table of ops is written in: rows, their samples, and the data in those."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import adjoin as aj
from adjoin.core.dtypes import ALL, DType
from adjoin.testing.accuracy import Accuracy, Array, precise

HALVES = aj.float16, aj.bfloat16
FLOATS = *HALVES, aj.float32, aj.float64
TRAINING = aj.float32, aj.bfloat16
"""The types that fast paths are most often for."""
INTEGERS = tuple(dtype for dtype in ALL if dtype.is_integer)
NUMBERS = *INTEGERS, *FLOATS
EACH_SIZE = aj.bool, aj.int16, aj.bfloat16, aj.float32, aj.int64
"""For ops that only move data."""
EACH_KIND = aj.bool, aj.int8, aj.int64, aj.uint32, *FLOATS


@dataclass(frozen=True)
class Data:
    """Stands for a tensor among a sample's arguments."""

    make: Callable[[np.random.Generator, DType], Any]
    dtype: DType | None = None
    """None for the dtype under test."""


def numbers(*shape: int, low: float = -2, high: float = 2, dtype: DType | None = None) -> Data:
    """Random numbers. Integers get ten times the range, as far as their type allows."""

    def make(rng: np.random.Generator, dtype: DType) -> Array:
        if dtype.is_float:
            return rng.uniform(low, high, shape)
        if dtype is aj.bool:
            return rng.random(shape) < 0.5
        least, most = max(dtype.limits[0], math.ceil(10 * low)), min(dtype.limits[1], math.floor(10 * high))
        return rng.integers(int(least), int(most), shape, endpoint=True)

    return Data(make, dtype)


def positive(*shape: int) -> Data:
    """Numbers that stay clear of poles at 0, and whose sums do not cancel."""
    return numbers(*shape, low=0.25, high=3)


def distinct(*shape: int) -> Data:
    """Numbers without ties. Up to 512 of them stay distinct in half precision."""
    count = math.prod(shape)
    return Data(lambda rng, _: (rng.permutation(count) - count // 2).reshape(shape) / 64)


def indices(*shape: int, low: int = 0, high: int, dtype: DType = aj.int64) -> Data:
    return Data(lambda rng, _: rng.integers(low, high, shape), dtype)


def flags(*shape: int, chance: float = 0.5) -> Data:
    return Data(lambda rng, _: rng.random(shape) < chance, aj.bool)


def given(values: Any, dtype: DType | None = None) -> Data:
    return Data(lambda rng, _: values, dtype)


def edges(*shape: int) -> Data:
    """The values of a dtype at which formulas and hardware go wrong. One size must be -1."""

    def make(rng: np.random.Generator, dtype: DType) -> Array:
        low, high = dtype.limits
        values: list[Any] = [0, 1]
        if dtype.is_float:
            sizes = 0.0, 1e-30, 1e-4, 0.5, 1.0, 2.5, 3.0, 20.0, 88.5, 100.0, 1e4, 1e30, math.inf
            values = [math.nan, *sizes, *(-size for size in sizes)]
        elif dtype.is_integer:
            width = 8 * dtype.itemsize
            values += [n for n in (2, 3, 7, width - 1, width, -1, -2, -7, low, low + 1, high) if n >= low]
        return np.array(values, np.float64 if dtype.is_float else dtype.numpy).reshape(shape)

    return Data(make)


@dataclass(frozen=True)
class Sample:
    """The arguments of one call. `Data` may lie inside their lists and tuples too."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dtypes: Sequence[DType] = ()
    """By default a row's first sample gets all the row's dtypes, and the others one."""
    result: DType | None = None
    """The dtype of the results, where that is not the one that the reference or `dtype=` implies."""
    smooth: bool = True
    """Whether finite differences hold here: no ties, poles, infinities or NaN."""
    strided: bool = False
    """Whether it is run in every layout, as a row's first sample always is."""
    compiles: bool = True
    large: bool = False
    """Whether it is of a size for vendor libraries, and too large for the reference backend."""

    def on(self, *dtypes: DType) -> "Sample":
        return self.but(dtypes=dtypes)

    def but(self, **changes: Any) -> "Sample":
        return Sample(**vars(self) | changes)


def sample(*args: Any, **kwargs: Any) -> Sample:
    return Sample(args, kwargs)


def corner(*args: Any, **kwargs: Any) -> Sample:
    """A sample of which only the values are checked."""
    return Sample(args, kwargs, smooth=False)


@dataclass(frozen=True)
class Row:
    """One op. `reference` takes the same arguments as NumPy arrays, with all floats in float64."""

    function: Callable[..., Any]
    reference: Callable[..., Any]
    samples: Sequence[Sample]
    empty: Sequence[Sample]
    """Samples with an axis of size 0."""
    dtypes: Sequence[DType] = FLOATS
    accuracy: Accuracy = "overall"
    order: int = 1
    """The highest derivative that is checked."""

    @property
    def name(self) -> str:
        return self.function.__name__

    def cases(self, empty: bool = False) -> Iterator["Case"]:
        """Each sample with each of its dtypes."""
        for number, each in enumerate(self.empty if empty else self.samples):
            first = not (number or empty)
            usual = next(dtype for dtype in (aj.float32, aj.int32, *self.dtypes) if dtype in self.dtypes)
            for dtype in each.dtypes or (self.dtypes if first else [usual]):
                yield Case(self, each, dtype, number, dtype is usual or bool(each.dtypes))


class Case(NamedTuple):
    """A sample with a dtype."""

    row: Row
    sample: Sample
    dtype: DType
    number: int
    thorough: bool
    """Whether it is worth more tests than the one of its values."""

    def __str__(self) -> str:
        return f"{self.row.name}-{self.number}-{self.dtype}"

    def arrays(self, variant: int = 0) -> list[Array]:
        """The tensor arguments, in order. They are the same in every run."""
        rng = np.random.default_rng([zlib.crc32(self.row.name.encode()), self.number, variant])
        found: list[Data] = []
        self._arguments(found.append)
        with np.errstate(over="ignore"):
            kinds = [data.dtype or self.dtype for data in found]
            return [np.asarray(data.make(rng, kind)).astype(kind.numpy) for data, kind in zip(found, kinds)]

    def run(self, tensors: Sequence[aj.Tensor]) -> list[aj.Tensor]:
        return self._call(self.row.function, tensors)

    def expected(self, arrays: Sequence[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in self._call(self.row.reference, [*map(precise, arrays)])]

    def result_type(self, expected: Array) -> DType:
        """The dtype that the op must give where the reference gives `expected`."""
        if stated := self.sample.result or self.sample.kwargs.get("dtype"):
            return stated
        if expected.dtype.kind == "f":
            return self.dtype if self.dtype.is_float else aj.float32
        return next(dtype for dtype in ALL if dtype.numpy == expected.dtype)

    def _call(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        args, kwargs = self._arguments(lambda data: next(remaining))
        results = function(*args, **kwargs)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _arguments(self, replace: Callable[[Data], Any]) -> tuple[Any, dict[str, Any]]:
        def filled(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(filled, value))
            return replace(value) if isinstance(value, Data) else value

        return filled(self.sample.args), {name: filled(value) for name, value in self.sample.kwargs.items()}
