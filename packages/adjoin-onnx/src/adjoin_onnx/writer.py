"""An ONNX graph under construction."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from adjoin.backend import DType, dtypes
from adjoin_onnx.sizes import Dim, Dims, ExportError, Size, described, fit, is_fixed

OPSET = 21

_CARRIERS = {
    dtypes.bool: dtypes.int32, dtypes.int8: dtypes.int32, dtypes.int16: dtypes.int32,
    dtypes.uint8: dtypes.int32, dtypes.uint16: dtypes.int32, dtypes.uint32: dtypes.int64,
    dtypes.uint64: dtypes.int64, dtypes.float16: dtypes.float32, dtypes.bfloat16: dtypes.float32,
}  # fmt: skip


class Array(NamedTuple):
    """A value of the ONNX graph that stands for a tensor."""

    name: str
    shape: Dims
    dtype: DType


Source = str | Array


def code(dtype: DType) -> int:
    """ONNX's number for a dtype."""
    return int(helper.np_dtype_to_tensor_dtype(dtype.numpy))


def carrier(dtype: DType) -> DType:
    """A type that holds every value of `dtype`, and that runtimes have most ops for."""
    return _CARRIERS.get(dtype, dtype)


class Writer:
    """Collects nodes, each once. Methods take values by name, and give the name of their result."""

    def __init__(self, traces: Sequence[Mapping[str, int]] = ({},), exact: bool = False) -> None:
        self.traces = traces
        """The sizes of the free axes in each trace."""
        self.exact = exact
        """Whether to spend nodes on corners where runtimes are loose: NaN, tiny results and long sums."""
        self.scope = ""
        """What the names of new nodes begin with."""
        self.linear_layers: dict[str, Sequence[Array]] = {}
        """The operands of each linear layer, by its result, for ONNX's recurrent ops to absorb."""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._made: dict[Hashable, list[str]] = {}
        self._transposes: dict[str, tuple[str, Sequence[int]]] = {}
        self._measures: dict[Size, tuple[str, int]] = {}

    def ops(self, kind: str, count: int, *inputs: Source, **attrs: Any) -> list[str]:
        """Adds a node with `count` results."""
        names = [x.name if isinstance(x, Array) else x for x in inputs]
        if free := [name for name, value in attrs.items() if not is_fixed(*np.ravel(value))]:
            raise ExportError(f"ONNX's {kind} needs fixed {free[0]}, but they depend on the free axes")
        key = kind, count, *names, repr(attrs)
        if key not in self._made:
            name = f"{self.scope}/{kind}_{len(self._nodes)}"
            self._made[key] = [f"{name}:{i}" for i in range(count)]
            self._nodes.append(helper.make_node(kind, names, self._made[key], name, **attrs))
        return self._made[key]

    def op(self, kind: str, *inputs: Source, **attrs: Any) -> str:
        return self.ops(kind, 1, *inputs, **attrs)[0]

    def cast(self, x: Source, source: DType, dtype: DType) -> str:
        if source is dtype:
            return x.name if isinstance(x, Array) else x
        return self.op("Cast", x, to=code(dtype))

    def transposed(self, x: str, axes: Sequence[int]) -> str:
        """`x` with its axes in this order. Successive transpositions become one, or none."""
        x, earlier = self._transposes.get(x, (x, range(len(axes))))
        order = [earlier[axis] for axis in axes]
        if order == sorted(order):
            return x
        self._transposes[result := self.op("Transpose", x, perm=order)] = x, order
        return result

    def wide(self, x: Array) -> str:
        """`x` in its `carrier` type."""
        return self.cast(x, x.dtype, carrier(x.dtype))

    def narrow(self, x: str, dtype: DType) -> str:
        """Undoes `wide`."""
        return self.cast(x, carrier(dtype), dtype)

    def constant(self, data: Any, dtype: DType = dtypes.int64) -> str:
        """A number, which may be a `Size`, or an array of plain ones."""
        if isinstance(data, Size):
            return self._computed(data, dtype)
        array = np.asarray(data, dtype.numpy)
        key = dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = [f"/constant_{len(self._constants)}"]
            self._constants.append(numpy_helper.from_array(array, self._made[key][0]))
        return self._made[key][0]

    def vector(self, dims: Sequence[Dim]) -> str:
        """A shape, or any other list of sizes."""
        if is_fixed(*dims):
            return self.constant(dims)
        first = self.constant([0])
        items = [
            self.constant([n]) if is_fixed(n) else self.op("Unsqueeze", self.constant(n), first) for n in dims
        ]
        return self.op("Concat", *items, axis=0)

    def measure(self, x: Array) -> None:
        """Notes that the sizes of `x` can be read from it."""
        for axis, size in enumerate(x.shape):
            if isinstance(size, Size):
                self._measures.setdefault(size, (x.name, axis))

    def _read(self, size: Size) -> str:
        name, axis = self._measures[size]
        return self.op("Gather", self.op("Shape", name), self.constant(axis))

    def _computed(self, size: Size, dtype: DType) -> str:
        polynomial = fit(size, self.traces)
        is_whole = polynomial is not None and all(factor.denominator == 1 for factor in polynomial.values())
        if not is_whole and size in self._measures:  # as after a strided convolution
            return self.cast(self._read(size), dtypes.int64, dtype)
        if polynomial is None or not (is_whole or dtype.is_float):
            raise ExportError(
                f"a number is {described(size, self.traces)}, which no sum of products of the sizes gives"
            )
        inner = dtypes.int64 if is_whole else dtype.wide
        terms = []
        for names, factor in polynomial.items():
            parts = [self.cast(self._read(self.size_of(name)), dtypes.int64, inner) for name in names]
            if factor != 1 or not names:
                parts.append(self.constant(int(factor) if is_whole else float(factor), inner))
            terms.append(self.fold("Mul", parts))
        return self.cast(self.fold("Add", terms), inner, dtype)

    def size_of(self, axis: str) -> Size:
        return Size(tuple(trace[axis] for trace in self.traces))

    def fold(self, kind: str, operands: Sequence[str]) -> str:
        """The operands, combined by a binary op."""
        return functools.reduce(functools.partial(self.op, kind), operands)

    def model(self, inputs: Sequence[Array], outputs: Mapping[str, Array]) -> onnx.ModelProto:
        """The graph, with only the nodes that `outputs` need. Weights are the caller's to add."""
        nodes = [helper.make_node("Identity", [x.name], [name]) for name, x in outputs.items()]
        needed = {x.name for x in outputs.values()}
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(node.input)
        axes = {self.size_of(name): name for name in self.traces[0]}

        def declared(name: str, x: Array) -> onnx.ValueInfoProto:
            shape = [axes.get(n) if isinstance(n, Size) else n for n in x.shape]
            return helper.make_tensor_value_info(name, code(x.dtype), shape)

        graph = helper.make_graph(
            nodes[::-1],
            "adjoin",
            [declared(x.name, x) for x in inputs],
            [declared(name, x) for name, x in outputs.items()],
            [constant for constant in self._constants if constant.name in needed],
        )
        return helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="adjoin"
        )
