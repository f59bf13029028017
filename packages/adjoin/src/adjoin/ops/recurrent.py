"""A whole recurrent layer as one op, so that it is one program eagerly too."""

from typing import Any

from adjoin.core.op import Product
from adjoin.core.tensor import Tensor
from adjoin.ops.creation import zeros_like
from adjoin.ops.elementwise import sigmoid, tanh, to_dtype, widened
from adjoin.ops.joining import concat, stack
from adjoin.ops.kernel import builtin
from adjoin.ops.products import layer_operands, matmul
from adjoin.ops.views import contiguous, split


@builtin
def _lstm_cell(enter: Any, forget: Any, candidate: Any, leave: Any, cell: Any) -> Any:
    cell = sigmoid(forget) * cell + sigmoid(enter) * tanh(candidate)
    return sigmoid(leave) * tanh(cell), cell


def _lstm(inputs: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> list[Tensor]:
    recurrent = contiguous(weight.mT)
    hiddens, cells, gates = [], [widened(c)], []
    for step in inputs:
        gates.append(step + matmul(h, recurrent))
        h, cell = _lstm_cell.all(*split(gates[-1], 4, axis=1), cells[-1])
        h = to_dtype(h, inputs.dtype)
        hiddens.append(h)
        cells.append(cell)
    return [stack(hiddens), to_dtype(cells[-1], c.dtype).copy(), stack(gates), stack(cells)]


lstm_layer = Product(_lstm, results=2)


@lstm_layer.gradient
def _(
    g: list[Tensor | None], out: list[Tensor], inputs: Tensor, h: Tensor, c: Tensor, weight: Tensor
) -> list[Tensor]:
    hiddens, _, gates, cells = out
    to_hiddens = zeros_like(hiddens) if g[0] is None else g[0]
    to_cell = widened(zeros_like(c) if g[1] is None else g[1])
    to_gates: list[Tensor] = []
    for t in reversed(range(len(inputs))):
        to_h = to_hiddens[t] + matmul(to_gates[-1], weight) if to_gates else to_hiddens[t]
        before, after = [*split(gates[t], 4, axis=1), cells[t]], [widened(hiddens[t]), cells[t + 1]]
        found = _lstm_cell.gradients(before, after, [widened(to_h), to_cell])
        to_gates.append(concat(found[:4], axis=1))
        to_cell = found[4]
    to_inputs = stack(to_gates[::-1])
    # One large product for the weight, not one for each step.
    to_weight = matmul(to_inputs.flatten(0, 1).mT, concat([h[None], hiddens[:-1]]).flatten(0, 1))
    return [to_inputs, matmul(to_gates[-1], weight), to_dtype(to_cell, c.dtype), to_weight]


def lstm(inputs: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """One LSTM layer in one direction: every step's hidden state `(T, B, H)`, and the last cell `(B, H)`.

    `inputs (T, B, 4H)` is the input's share of the gates, biases included. `h` and `c` are the first state,
    and `weight (4H, H)` is the recurrent weight. The gates come in PyTorch's order.
    """
    inputs, h, c, weight = layer_operands("lstm", inputs, h, c, weight)
    size = weight.shape[-1] if weight.ndim else 0
    fits = inputs.ndim == 3 and inputs.shape[2:] + weight.shape == (4 * size, 4 * size, size)
    if not (fits and len(inputs) and h.shape == c.shape == (inputs.shape[1], size)):
        raise ValueError(
            f"lstm: inputs {inputs.shape}, h {h.shape}, c {c.shape} and weight {weight.shape} "
            "must be (T, B, 4H), (B, H), (B, H) and (4H, H), with at least one step"
        )
    hiddens, cell, _, _ = lstm_layer.apply([inputs, h, c, weight], {})
    return hiddens, cell
