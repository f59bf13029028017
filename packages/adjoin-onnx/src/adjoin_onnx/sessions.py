"""A graph of adjoin's ops as a session of ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from adjoin.backend import Graph, Operand, UnsupportedError, const, dtypes
from adjoin_onnx.backend import CPU, Bytes, strided
from adjoin_onnx.rules.arrays import filled
from adjoin_onnx.sizes import ExportError
from adjoin_onnx.translation import translate
from adjoin_onnx.writer import Array, Writer, code

_ERRORS_ONLY = 3


def _open(model: Any, provider: str, options: Mapping[str, str], optimize: bool) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.use_deterministic_compute = _ERRORS_ONLY, True
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:  # eager code makes thousands of sessions, which cannot each have threads and an arena
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.intra_op_num_threads, settings.enable_cpu_mem_arena = 1, False
    providers = {provider: dict(options)}
    providers.setdefault(CPU, {})  # for the nodes that the provider does not take
    return onnxruntime.InferenceSession(
        model.SerializeToString(), settings, [*providers.items()], enable_fallback=False
    )


def check_provider(provider: str, options: Mapping[str, str]) -> None:
    """ONNX Runtime would only warn of a provider that it lacks or cannot start, and use the CPU."""
    if provider not in (available := onnxruntime.get_available_providers()):
        raise ValueError(f"this build of ONNX Runtime has no {provider}; it has {', '.join(available)}")
    x = Array("x", (1,), dtypes.float32)
    if provider not in _open(Writer().model([x], {"y": x}), provider, options, False).get_providers():
        raise RuntimeError(f"ONNX Runtime could not start its {provider}")


class Session:
    """The `call` of an External. It reads operands of any strides, and writes results in their places."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Operand],
        provider: str,
        options: Mapping[str, str],
        optimize: bool,
    ) -> None:
        writer = Writer(exact=True)
        arrays = [
            Array(filled(writer, x.shape, const(0, x.dtype)) if 0 in x.shape else f"in{i}", x.shape, x.dtype)
            for i, x in enumerate(inputs)
        ]
        try:
            results = {f"out{i}": y for i, y in enumerate(translate(writer, [graph], arrays))}
        except ExportError as error:
            raise UnsupportedError(f"the device onnx cannot run this: {error}") from None
        fed = [i for i, x in enumerate(inputs) if 0 not in x.shape]
        self._session = _open(writer.model([arrays[i] for i in fed], results), provider, options, optimize)
        self._inputs = [(i, arrays[i].name, inputs[i], code(inputs[i].dtype)) for i in fed]
        self._outputs = [
            (len(inputs) + i, name, y.shape, code(y.dtype)) for i, (name, y) in enumerate(results.items())
        ]

    def __call__(self, *buffers: Bytes) -> None:
        binding, held = self._session.io_binding(), []
        for i, name, x, element in self._inputs:
            held.append(np.ascontiguousarray(strided(buffers[i], x.shape, x.dtype, x.strides)))
            binding.bind_input(name, "cpu", 0, element, x.shape, held[-1].ctypes.data)
        for i, name, shape, element in self._outputs:
            binding.bind_output(name, "cpu", 0, element, shape, buffers[i].ctypes.data)
        self._session.run_with_iobinding(binding)
