"""The tracer that finds the outside tensors which a function reads and writes."""

from typing import NamedTuple

from adjoin.core.graph import Symbolic, Tracer
from adjoin.core.tensor import Tensor
from adjoin.core.value import Value


class Outside(NamedTuple):
    """The stand-in for a tensor from outside. The tensor itself is left alone until the program has run."""

    proxy: Tensor
    initial: Value


class StateTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.outside: dict[Tensor, Outside] = {}
        self.constants: dict[Value, Value] = {}
        self.first_writes: dict[Tensor, str] = {}

    def resolve(self, tensor: Tensor) -> Tensor:
        source = tensor._value.source
        if source is self.source:
            return tensor
        if tensor not in self.outside:
            if isinstance(source, Symbolic):
                source.buffer  # noqa: B018 (raises: the tensor escaped from another trace)
            proxy = Tensor(self.placeholder(tensor._value.spec))
            # Whatever its history, to the trace it is a leaf, filed under the tensor that the user holds.
            proxy._origin = None if tensor._origin is None else tensor
            self.outside[tensor] = Outside(proxy, proxy._value)
        return self.outside[tensor].proxy

    def note_write(self, tensor: Tensor, op: str) -> None:
        if not self.owns(tensor):
            self.first_writes.setdefault(tensor, op)

    def constant(self, value: Value) -> Value:
        placeholder = self.placeholder(value.spec)
        self.constants[placeholder] = value
        return placeholder

    def owns(self, tensor: Tensor) -> bool:
        return tensor._value.source is self.source
