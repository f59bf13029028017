"""Recurrent layers."""

from typing import Any

import adjoin as aj
from adjoin import DType, Tensor
from adjoin.nn import functional as F
from adjoin.nn import init
from adjoin.nn.layer import Where, blank, initialize
from adjoin.nn.module import Module
from adjoin.ops.recurrent import lstm


class LSTM(Module):
    """Long short-term memory layers, with PyTorch's parameters and results.

    The input is `(T, B, input_size)`, or `(B, T, input_size)` with `batch_first`. The result is every step's
    output and the last state `(h, c)`, each `(num_layers * directions, B, hidden_size)`.
    """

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
        gates = 4 * hidden_size
        for layer in range(num_layers):
            width = hidden_size * len(self.directions) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (gates, width),
                "weight_hh": (gates, hidden_size),
            }
            shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)} if bias else {}
            for direction in self.directions:
                for name, shape in shapes.items():
                    setattr(self, f"{name}_l{layer}{direction}", blank(shape, device, dtype))
        initialize(self)

    def reset_parameters(self) -> None:
        init.by_fan_in(self.hidden_size, *self.parameters())

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if len(x.shape) != 3:
            raise ValueError(f"lstm: input {x.shape} must have axes for time, batch and features")
        x = x.swapaxes(0, 1) if self.batch_first else x
        shape = self.num_layers * len(self.directions), x.shape[1], self.hidden_size
        h, c = state or (aj.zeros(shape, dtype=x.dtype, device=x.device),) * 2
        if h.shape != shape or c.shape != shape:
            raise ValueError(f"lstm: the state {h.shape} and {c.shape} must both be {shape}")
        hiddens: list[Tensor] = []
        cells: list[Tensor] = []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            outputs = []
            for direction in self.directions:
                steps = aj.flip(x, axis=0) if direction else x
                output, cell = self._run(f"l{layer}{direction}", steps, h[len(cells)], c[len(cells)])
                outputs.append(aj.flip(output, axis=0) if direction else output)
                hiddens.append(output[-1])
                cells.append(cell)
            x = aj.concat(outputs, axis=2) if len(outputs) > 1 else outputs[0]
        return x.swapaxes(0, 1) if self.batch_first else x, (aj.stack(hiddens), aj.stack(cells))

    def _run(self, suffix: str, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        own: dict[str, Any] = self._members
        bias = own[f"bias_ih_{suffix}"] + own[f"bias_hh_{suffix}"] if self.bias else None
        return lstm(F.linear(x, own[f"weight_ih_{suffix}"], bias), h, c, own[f"weight_hh_{suffix}"])

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"
