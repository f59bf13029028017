"""A whole recurrent layer as one op, so that it is one program eagerly too."""

from typing import Any, NamedTuple

from adjoin.core.op import Product
from adjoin.core.tensor import Tensor
from adjoin.ops.activations import relu
from adjoin.ops.creation import zeros_like
from adjoin.ops.elementwise import sigmoid, tanh, to_dtype, widened
from adjoin.ops.joining import concat, stack
from adjoin.ops.kernel import Elementwise, builtin
from adjoin.ops.products import layer_operands, matmul, product_operands
from adjoin.ops.views import contiguous, split


class Cell(NamedTuple):
    """One step. Its kernel takes the gates and the last memory, and gives the output and the new memory."""

    name: str
    kernel: Elementwise
    gates: int
    reads_input: bool = False
    """Whether the kernel gets the input's share of the gates first, apart from the state's share."""


@builtin
def _lstm_cell(enter: Any, forget: Any, candidate: Any, leave: Any, cell: Any) -> Any:
    cell = sigmoid(forget) * cell + sigmoid(enter) * tanh(candidate)
    return sigmoid(leave) * tanh(cell), cell


@builtin
def _gru_cell(*gates_and_state: Any) -> Any:
    x_reset, x_keep, x_new, h_reset, h_keep, h_new, h = gates_and_state
    new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return (new + sigmoid(x_keep + h_keep) * (h - new),) * 2


@builtin
def _tanh_cell(gate: Any, h: Any) -> Any:
    return (tanh(gate),) * 2


@builtin
def _relu_cell(gate: Any, h: Any) -> Any:
    return (relu(gate),) * 2


def _gates(cell: Cell, step: Tensor, own: Tensor) -> list[Tensor]:
    parts = [step, own] if cell.reads_input else [own]
    return [gate for part in parts for gate in split(part, cell.gates, axis=1)]


def _recurrence(
    inputs: Tensor, h: Tensor, c: Tensor, weight: Tensor, *bias: Tensor, cell: Cell
) -> list[Tensor]:
    """Gives the outputs and the last memory, and saves every step's gates and memory."""
    # A product for each gate is quickest on the weight's own rows, and one wide product on columns.
    recurrent = weight.mT if weight.device.backend.welcomes else contiguous(weight.mT)
    outputs, memories, gates = [], [widened(c)], []
    for step in inputs:
        gates.append(sum(bias if cell.reads_input else (*bias, step), start=matmul(h, recurrent)))
        h, memory = cell.kernel.all(*_gates(cell, step, gates[-1]), memories[-1])
        h = to_dtype(h, inputs.dtype)
        outputs.append(h)
        memories.append(memory)
    return [stack(outputs), to_dtype(memories[-1], c.dtype).copy(), stack(gates), stack(memories)]


_layer = Product(_recurrence, results=2)


@_layer.gradient
def _(
    g: list[Tensor | None],
    out: list[Tensor],
    inputs: Tensor,
    h: Tensor,
    c: Tensor,
    weight: Tensor,
    *bias: Tensor,
    cell: Cell,
) -> list[Tensor | None]:
    outputs, _, gates, memories = out
    to_outputs = zeros_like(outputs) if g[0] is None else g[0]
    to_memory = None if g[1] is None else widened(g[1])
    to_gates: list[Tensor] = []
    to_steps: list[Tensor] = []
    for t in reversed(range(len(inputs))):
        to_h = to_outputs[t] + matmul(to_gates[-1], weight) if to_gates else to_outputs[t]
        before, after = (
            [*_gates(cell, inputs[t], gates[t]), memories[t]],
            [widened(outputs[t]), memories[t + 1]],
        )
        *found, to_memory = cell.kernel.gradients(before, after, [widened(to_h), to_memory])
        to_gates.append(concat(found[-cell.gates :], axis=1))
        to_steps.append(concat(found[: cell.gates], axis=1) if cell.reads_input else to_gates[-1])
    # One large product for the weight, not one for each step.
    rows = stack(to_gates[::-1]).flatten(0, 1)
    to_weight = matmul(rows.mT, concat([h[None], outputs[:-1]]).flatten(0, 1))
    to_c = None if to_memory is None else to_dtype(to_memory, c.dtype)
    return [
        stack(to_steps[::-1]),
        matmul(to_gates[-1], weight),
        to_c,
        to_weight,
        *[rows.sum(0) for _ in bias],
    ]


def _run(
    cell: Cell, inputs: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    inputs, h, c, weight, *rest = layer_operands(cell.name, inputs, h, c, weight, bias)
    size = weight.shape[-1] if weight.ndim else 0
    width = cell.gates * size
    fits = inputs.ndim == 3 and inputs.shape[2:] + weight.shape == (width, width, size)
    fits = fits and h.shape == c.shape == (inputs.shape[1], size) and all(b.shape == (width,) for b in rest)
    if not fits or not len(inputs):
        shapes = ", ".join(str(tensor.shape) for tensor in (inputs, h, c, weight, *rest))
        raise ValueError(
            f"{cell.name}: got {shapes}, but needs inputs (T, B, {cell.gates}H) with at least one step, "
            f"states (B, H), a weight ({cell.gates}H, H) and any bias ({cell.gates}H,)"
        )
    return _layer.apply(product_operands(cell.name, [inputs, h, c, weight, *rest]), {"cell": cell})


def lstm(inputs: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """One LSTM layer in one direction: every step's hidden state `(T, B, H)`, and the last cell `(B, H)`.

    `inputs (T, B, 4H)` is the input's share of the gates, biases included. `h` and `c` are the first state,
    and `weight (4H, H)` is the recurrent weight. The gates come in PyTorch's order.
    """
    hiddens, cell, _, _ = _run(Cell("lstm", _lstm_cell, 4), inputs, h, c, weight)
    return hiddens, cell


def gru(inputs: Tensor, h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `lstm`, with three gates and no cell. The recurrent `bias (3H,)` is scaled by the reset gate."""
    return _run(Cell("gru", _gru_cell, 3, reads_input=True), inputs, h, h, weight, bias)[0]


def rnn(inputs: Tensor, h: Tensor, weight: Tensor, nonlinearity: str = "tanh") -> Tensor:
    """As `lstm`, with one gate that goes through "tanh" or "relu"."""
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"rnn: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return _run(Cell("rnn", _tanh_cell if nonlinearity == "tanh" else _relu_cell, 1), inputs, h, h, weight)[0]
