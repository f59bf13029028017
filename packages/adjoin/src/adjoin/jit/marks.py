"""What a tensor carries besides its value and its history, for a replay to give its results too."""

from collections.abc import Mapping, Sequence

from adjoin.core.graph import TraceError
from adjoin.core.tensor import Tensor
from adjoin.jit.tokens import is_plain


class Marks:
    """Those of the tensors that a traced call `made`. All tensors go by their `numbers`."""

    def __init__(self, made: Sequence[Tensor], numbers: Mapping[Tensor, int]) -> None:
        self._buffers = [numbers[tensor] for tensor in made if tensor._is_state]
        self._views = _sources(made, numbers, "_base")
        self._detached = _sources(made, numbers, "_alias_of")
        self._attributes = [(numbers[tensor], dict(vars(tensor))) for tensor in made if vars(tensor)]
        for _, attributes in self._attributes:
            for name in (name for name, value in attributes.items() if not is_plain(value)):
                raise TraceError(
                    f"a tensor that leaves a compiled function can carry numbers and strings, but not the "
                    f"{type(attributes[name]).__name__} in its attribute {name}; return that beside it"
                )

    def __bool__(self) -> bool:
        return bool(self._buffers or self._views or self._detached or self._attributes)

    def apply(self, tensors: Sequence[Tensor]) -> None:
        for number in self._buffers:
            tensors[number]._is_state = True
        for number, source in self._views:
            tensors[number]._mark_view_of(tensors[source])
        for number, source in self._detached:
            tensors[number]._mark_detached_from(tensors[source])
        for number, attributes in self._attributes:
            vars(tensors[number]).update(attributes)


def _sources(made: Sequence[Tensor], numbers: Mapping[Tensor, int], mark: str) -> list[tuple[int, int]]:
    """Each tensor that has the weak reference `mark`, with the tensor that it got that from."""

    def target(tensor: Tensor) -> Tensor | None:
        reference = getattr(tensor, mark)
        return reference and reference()  # type: ignore[no-any-return]

    # An argument passes on its own mark, which may refer to a tensor that the call never saw.
    new = set(made)
    heirs = {found: i for t, i in numbers.items() if t not in new and (found := target(t)) is not None}
    sources = heirs | dict(numbers)
    return [
        (numbers[t], sources[found]) for t in made if (found := target(t)) is not None and found in sources
    ]
