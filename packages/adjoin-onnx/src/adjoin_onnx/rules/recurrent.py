"""A recurrent layer as ONNX's LSTM, GRU or RNN, which run any number of steps."""

from typing import Any

import numpy as np

from adjoin.backend import dtypes
from adjoin_onnx.rules.table import rule
from adjoin_onnx.writer import Array, Writer

_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm_cell": ("LSTM", [0, 3, 1, 2], {}),
    "gru_cell": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "tanh_cell": ("RNN", [0], {}),
    "relu_cell": ("RNN", [0], {"activations": ["Relu"]}),
}
"""For each kernel: ONNX's op, adjoin's gates in the order of that op, and its attributes."""


@rule("recurrence")
def _recurrence(
    w: Writer,
    out: Array,
    inputs: Array,
    h: Array,
    c: Array,
    weight: Array,
    *bias: Array,
    cell: Any,
    tf32: bool,
) -> list[str] | None:
    size, dtype = weight.shape[1], out.dtype.wide
    if dtype is dtypes.float64 or not isinstance(size, int):
        return None
    kind, gates, attrs = _CELLS[cell.kernel.name]
    order = w.constant(np.arange(len(gates) * size).reshape(-1, size)[gates].ravel())
    first = w.constant([0])

    def arranged(x: str) -> str:
        return w.op("Unsqueeze", w.op("Gather", x, order) if len(gates) > 1 else x, first)

    # ONNX's op includes the input's projection, which adjoin does first, for all steps at once.
    x, *projection = map(w.wide, w.linear_layers.get(inputs.name, [inputs]))
    input_weight, *input_bias = projection or [w.constant(np.eye(len(gates) * size), dtype)]
    zeros = w.constant(np.zeros(len(gates) * size), dtype)
    biases = [arranged(next(iter(given), zeros)) for given in (input_bias, map(w.wide, bias))]
    states = [w.op("Unsqueeze", w.wide(state), first) for state in ((h, c) if kind == "LSTM" else (h,))]
    operands = (
        x,
        arranged(input_weight),
        arranged(w.wide(weight)),
        w.op("Concat", *biases, axis=1),
        "",
        *states,
    )
    steps, *_, last = w.ops(kind, 1 + len(states), *operands, hidden_size=size, **attrs)
    return [
        w.narrow(w.op("Squeeze", y, w.constant([axis])), out.dtype) for y, axis in ((steps, 1), (last, 0))
    ]
