"""Recurrent layers, with PyTorch's parameters and results."""

from collections.abc import Sequence
from typing import Any

import adjoin as aj
from adjoin import DType, Tensor
from adjoin.nn import functional as F
from adjoin.nn import init
from adjoin.nn.layer import Where, blank, initialize
from adjoin.nn.module import Module
from adjoin.ops.recurrent import gru, lstm, rnn


class _Recurrent(Module):
    gates: int
    states = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.directions = ("", "_reverse") if bidirectional else ("",)
        rows = self.gates * hidden_size
        for layer in range(num_layers):
            width = hidden_size * len(self.directions) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (rows, width),
                "weight_hh": (rows, hidden_size),
            }
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            for direction in self.directions:
                for name, shape in shapes.items():
                    setattr(self, f"{name}_l{layer}{direction}", blank(shape, device, dtype))
        initialize(self)

    def reset_parameters(self) -> None:
        init.by_fan_in(self.hidden_size, *self.parameters())

    def _run(
        self, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], biases: Sequence[Any]
    ) -> Sequence[Tensor]:
        """One layer in one direction: its outputs, then the last value of any state besides them."""
        raise NotImplementedError

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        name = type(self).__name__.lower()
        if len(x.shape) != 3:
            raise ValueError(f"{name}: input {x.shape} must have axes for time, batch and features")
        x = x.swapaxes(0, 1) if self.batch_first else x
        shape = self.num_layers * len(self.directions), x.shape[1], self.hidden_size
        if state is None:
            state = [aj.zeros(shape, dtype=x.dtype, device=x.device)] * self.states
        first = [state] if isinstance(state, Tensor) else state
        if [tensor.shape for tensor in first] != [shape] * self.states:
            raise ValueError(
                f"{name}: the state must be {self.states} of {shape}, not {[t.shape for t in first]}"
            )
        last: list[Sequence[Tensor]] = []
        own: dict[str, Any] = self._members
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            outputs = []
            for direction in self.directions:
                weights, biases = (
                    [own.get(f"{kind}_{side}_l{layer}{direction}") for side in ("ih", "hh")]
                    for kind in ("weight", "bias")
                )
                steps = aj.flip(x, axis=0) if direction else x
                output, *rest = self._run(steps, [tensor[len(last)] for tensor in first], weights, biases)
                outputs.append(aj.flip(output, axis=0) if direction else output)
                last.append([output[-1], *rest])
            x = aj.concat(outputs, axis=2) if len(outputs) > 1 else outputs[0]
        final = tuple(map(aj.stack, zip(*last)))
        return x.swapaxes(0, 1) if self.batch_first else x, final if self.states > 1 else final[0]

    def _inputs(self, x: Tensor, weights: Sequence[Any], biases: Sequence[Any]) -> Tensor:
        return F.linear(x, weights[0], biases[0] + biases[1] if self.bias else None)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"


class LSTM(_Recurrent):
    """Long short-term memory layers.

    The input is `(T, B, input_size)`, or `(B, T, input_size)` with `batch_first`. The result is every step's
    output and the last state `(h, c)`, each `(num_layers * directions, B, hidden_size)`.
    """

    gates, states = 4, 2

    def _run(
        self, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], biases: Sequence[Any]
    ) -> Sequence[Tensor]:
        return lstm(self._inputs(x, weights, biases), state[0], state[1], weights[1])


class GRU(_Recurrent):
    """Gated recurrent layers. As `LSTM`, but the state is `h` alone."""

    gates = 3

    def _run(
        self, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], biases: Sequence[Any]
    ) -> Sequence[Tensor]:
        return [gru(F.linear(x, weights[0], biases[0]), state[0], weights[1], biases[1])]


class RNN(_Recurrent):
    """Elman layers with a "tanh" or "relu" `nonlinearity`. Otherwise as `GRU`."""

    gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)

    def _run(
        self, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], biases: Sequence[Any]
    ) -> Sequence[Tensor]:
        return [rnn(self._inputs(x, weights, biases), state[0], weights[1], self.nonlinearity)]
