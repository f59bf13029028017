"""The device `onnx`. Its tensors are in the host's memory, and ONNX Runtime runs each graph whole."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from adjoin.backend import Access, Backend, DType, External, Graph, Kernel, OnHost, Operand, Run, Work, dtypes

Bytes = NDArray[np.uint8]

CPU = "CPUExecutionProvider"
MAX_SIZE = 2**31
"""Providers count elements in 32 bits."""

_VIEWS = {
    "identity",
    "detach",
    "reshape",
    "permute_dims",
    "broadcast_to",
    "getitem",
    "contiguous",
    "duplicate",
}
"""Ops that only arrange data. A graph of nothing else is left to core, which shares memory or copies it."""


class OnnxBackend(OnHost, Backend):
    """`provider` takes the place of `$ADJOIN_ONNX_PROVIDER`, and `options` are that provider's own."""

    contract = 1
    speed = 1
    dtypes = frozenset(dtypes.ALL) - {dtypes.float64}  # ONNX Runtime lacks many functions in it

    def __init__(
        self, index: int = 0, *, provider: str | None = None, options: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(index)
        self.provider = provider or os.environ.get("ADJOIN_ONNX_PROVIDER") or CPU
        self.options = ({"device_id": str(index)} if index else {}) | dict(options or {})
        self.hardware = f"ONNX Runtime's {self.provider}"
        if self.provider != CPU:
            from adjoin_onnx.sessions import check_provider

            check_provider(self.provider, self.options)
        elif index:
            raise ValueError(f"{CPU} has only the device onnx:0")

    def claim_graph(self, graph: Graph, inputs: Sequence[Operand], generic: bool) -> External | None:
        specs = {value.spec for node in graph.nodes for value in (*node.inputs, *node.outputs)}
        if all(node.op.name in _VIEWS for node in graph.nodes) or any(
            x.dtype not in self.dtypes for x in specs
        ):
            return None
        if (largest := max(specs, key=lambda x: x.size)).size >= MAX_SIZE:
            raise MemoryError(
                f"{largest.nbytes:,} bytes were asked for, for {largest}, "
                "but a tensor on the device onnx has fewer than 2**31 elements"
            )
        from adjoin_onnx.sessions import Session

        session = Session(graph, inputs, self.provider, self.options, optimize=not generic)
        strides = tuple(value.spec.strides for value in graph.outputs)
        return External("onnxruntime", session, (None,) * len(inputs), strides)

    def runner(self, work: Work) -> Run:
        """Around a session, core makes only copies. The evaluator is for those that are not plain."""
        if isinstance(work, Kernel) and len(work.stores) == 1:
            value = work.stores[0].value
            if value.op == "load" and not value.args:
                return partial(_copy, work)
        return super().runner(work)


def _copy(kernel: Kernel, buffers: Sequence[Bytes]) -> None:
    def elements(access: Access) -> NDArray[np.generic]:
        dtype = kernel.buffers[access.buffer]
        return strided(
            buffers[access.buffer][access.offset * dtype.itemsize :], kernel.shape, dtype, access.strides
        )

    ((target, source),) = kernel.stores
    elements(target)[...] = elements(source.attr)


def strided(buffer: Bytes, shape: Sequence[int], dtype: DType, strides: Sequence[int]) -> NDArray[np.generic]:
    return np.ndarray(shape, dtype.numpy, buffer, strides=[stride * dtype.itemsize for stride in strides])
