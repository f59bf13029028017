"""One step of a recurrent layer, for loops of your own."""

from collections.abc import Sequence
from typing import Any

import adjoin as aj
from adjoin import DType, Tensor
from adjoin.nn import functional as F
from adjoin.nn import init
from adjoin.nn.layer import Where, blank, initialize
from adjoin.nn.module import Module
from adjoin.ops.recurrent import gru, lstm, rnn


class _Cell(Module):
    gates: int
    states = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        rows = self.gates * hidden_size
        self.weight_ih = blank((rows, input_size), device, dtype)
        self.weight_hh = blank((rows, hidden_size), device, dtype)
        self.bias_ih, self.bias_hh = (blank(rows, device, dtype) if bias else None for _ in range(2))
        initialize(self)

    def reset_parameters(self) -> None:
        init.by_fan_in(self.hidden_size, *self.parameters())

    def _advance(self, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        """The next state, for `x` as a sequence of one step."""
        raise NotImplementedError

    def _inputs(self, x: Tensor) -> Tensor:
        bias = None if self.bias_ih is None else self.bias_ih + self.bias_hh
        return F.linear(x, self.weight_ih, bias)

    def forward(self, x: Tensor, hx: Any = None) -> Any:
        name, shape = type(self).__name__, (*x.shape[:-1], self.hidden_size)
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{name}: input {x.shape} must be (batch, {self.input_size}), or one row of that"
            )
        if hx is None:
            hx = [aj.zeros(shape, dtype=x.dtype, device=x.device)] * self.states
        state = [hx] if isinstance(hx, Tensor) else hx
        if (shapes := [tensor.shape for tensor in state]) != [shape] * self.states:
            raise ValueError(f"{name}: the state must be {self.states} of {shape}, not {shapes}")
        if x.ndim == 2:
            state = self._advance(x[None], state)
        else:
            state = [tensor[0] for tensor in self._advance(x[None, None], [tensor[None] for tensor in state])]
        return tuple(state) if self.states > 1 else state[0]

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class LSTMCell(_Cell):
    """From an input `(B, input_size)` and a state `(h, c)`, each `(B, hidden_size)`, the next state.

    The state defaults to zeros, and the batch axis may be left out.
    """

    gates, states = 4, 2

    def _advance(self, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        hiddens, cell = lstm(self._inputs(x), state[0], state[1], self.weight_hh)
        return hiddens[0], cell


class GRUCell(_Cell):
    """One step of a `GRU`. As `LSTMCell`, but the state is `h` alone."""

    gates = 3

    def _advance(self, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        return [gru(F.linear(x, self.weight_ih, self.bias_ih), state[0], self.weight_hh, self.bias_hh)[0]]


class RNNCell(_Cell):
    """One step of an `RNN`, with a "tanh" or "relu" `nonlinearity`. Otherwise as `GRUCell`."""

    gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)

    def _advance(self, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        return [rnn(self._inputs(x), state[0], self.weight_hh, self.nonlinearity)[0]]
