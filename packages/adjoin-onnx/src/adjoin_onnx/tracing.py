"""Tracing a model at enough sizes to tell how it depends on its free axes."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from adjoin import Recording, TraceError, record
from adjoin_onnx.sizes import ExportError

Sizes = Mapping[str, int]
Trace = tuple[Sizes, Recording]

FAR = 1031
"""A size that is well past the usual bounds, such as that of `x[:512]`."""


def traced(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    shapes: Sequence[Sequence[int]] | None = None,
) -> Recording:
    try:
        return record(function, args, kwargs, shapes)
    except TraceError as error:
        raise ExportError(f"export: the model must be one that aj.compile can trace: {error}") from error


class Prober:
    """Traces a call again, with other sizes along the free axes of its inputs."""

    def __init__(
        self,
        trace: Callable[[Sequence[Sequence[int]]], Recording],
        first: Recording,
        axes: Sequence[Mapping[int, str]],
    ) -> None:
        self._trace = trace
        self._inputs = [(x.spec.shape, free) for x, free in zip(first.inputs, axes)]
        self.example = {name: shape[i] for shape, free in self._inputs for i, name in free.items()}
        self._traced = {tuple(self.example.values()): first}
        self._failure: Exception | None = None
        self.pairs = {name: self._pair(name) for name in self.example}

    def at(self, sizes: Sizes) -> Trace:
        if (key := tuple(sizes.values())) not in self._traced:
            shapes = [
                [sizes[free[i]] if i in free else n for i, n in enumerate(shape)]
                for shape, free in self._inputs
            ]
            self._traced[key] = self._trace(shapes)
        return sizes, self._traced[key]

    def _accepted(self, candidates: Iterable[Sizes], count: int) -> list[Trace]:
        """The first `count` of the sizes that the model does not refuse."""
        found = []
        for sizes in candidates:
            try:
                found.append(self.at(sizes))
            except Exception as error:  # a model may refuse a size with any error
                self._failure = error
            if len(found) == count:
                break
        return found

    def _not_free(self, name: str) -> ExportError:
        return ExportError(
            f"export: the axis {name!r} is not free, since other sizes than {self.example[name]} fail: "
            f"{self._failure}; leave it out of dynamic_axes, or name it on every input that has it"
        )

    def _pair(self, name: str) -> list[int]:
        own = self.example[name]
        near = [size for size in (own, own + 1, own - 1, own + 2, own + 3) if size > 1]
        found = self._accepted(({**self.example, name: size} for size in near), 2)
        if len(found) < 2:
            raise self._not_free(name) from self._failure
        return [sizes[name] for sizes, _ in found]

    def grid(self) -> list[Trace]:
        """All combinations of two sizes for each axis, near the example's."""
        corners = [dict(zip(self.pairs, sizes)) for sizes in itertools.product(*self.pairs.values())]
        found = self._accepted(corners, len(corners))
        if len(found) < len(corners):
            raise self._not_free(" or ".join(self.pairs)) from self._failure
        return found

    def checks(self) -> list[Trace]:
        """For each axis, the largest size that the model takes and the smallest; then some near the grid."""
        base = {name: pair[0] for name, pair in self.pairs.items()}
        large, small = [], [self.at(self.example)]
        for name, pair in self.pairs.items():
            far = max(FAR, 2 * max(pair) + 1)
            sizes = [*(far >> i for i in range(far.bit_length()) if far >> i > max(pair)), max(pair) + 1]
            third = self._accepted(({**base, name: n} for n in (*sizes, min(pair) - 1) if n > 0), 1)
            if not third:
                raise ExportError(f"export: the axis {name!r} is not free: it takes only the sizes {pair}")
            large += third
            small += self._accepted(({**base, name: n} for n in range(1, min(*pair, 4))), 3)
        for step in 1, 2:  # with the grid, four sizes in a row, for numbers that go by a remainder
            above = {name: max(pair) + step for name, pair in self.pairs.items()}
            below = {name: max(min(pair) - step, 2) for name, pair in self.pairs.items()}
            large += self._accepted([above, below], 1)
        # Where a tensor has become empty, as `x[1:]` does at 1, the trace no longer shows its bounds.
        usual = _empties(self.at(base)[1])
        return large + [trace for trace in small if _empties(trace[1]) <= usual]


def _empties(recording: Recording) -> int:
    return sum(not value.spec.size for node in recording.nodes for value in node.outputs)
