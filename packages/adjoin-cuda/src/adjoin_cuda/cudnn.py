"""Building and running cuDNN graphs, through nvidia-cudnn-frontend."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from ctypes import c_void_p
from typing import Any, NamedTuple

from adjoin.backend import DiskCache, DType, Strides
from adjoin_cuda import wheels
from adjoin_cuda.codegen import Target
from adjoin_cuda.operands import MOST_ELEMENTS, aligned, span

_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT"}
_REFUSALS = "CUDNN_STATUS_NOT_SUPPORTED", "CUDNN_STATUS_BAD_PARAM"


class Array(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides
    dtype: DType


def can_address(arrays: Sequence[Array]) -> bool:
    """Whether 32-bit indices reach all their elements. Some engines accept more, and then fail."""
    return all(span(array.shape, array.strides) <= MOST_ELEMENTS for array in arrays)


def _load_frontend() -> Any:
    """The package, imported as if PyTorch were absent: it would spend seconds on importing that too."""
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("cudnn")
    finally:
        if hidden:
            del sys.modules["torch"]


class Cudnn:
    def __init__(self, target: Target) -> None:
        for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):  # the frontend and cuDNN open these by name
            wheels.load(name)
        with wheels.needed("nvidia-cudnn-frontend"):
            self.frontend = _load_frontend()
        versions = self.frontend.__version__, self.frontend.backend_version(), wheels.load("cudart")._name
        self._cache = DiskCache("cudnn", f"{versions} {target}")
        self.handle = self.frontend.create_handle()
        self.lock = threading.Lock()
        self._plans: dict[Hashable, Plan | None] = {}

    def plan(
        self,
        key: Hashable,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        define: Callable[..., Sequence[Any]],
        avoid: Sequence[str] = (),
        keep: bool = False,
    ) -> "Plan | None":
        """The first deterministic way that cuDNN suggests to run `define(graph, *inputs)`, if it has one.

        `key` holds all that `define` depends on. `avoid` names the numerical notes that rule an engine out.
        `keep` puts the plan on disk, which pays for engines that compile their kernels.
        """
        key = key, tuple(inputs), tuple(outputs), tuple(avoid)
        with self.lock:
            if key not in self._plans:
                graph = self._restore(repr(key)) if keep else None
                if graph is None:
                    with self._may_decline():
                        graph = self._build(inputs, outputs, define, avoid)
                    if keep and graph is not None:
                        self._cache.put(repr(key), bytes(graph.serialize()))
                self._plans[key] = None if graph is None else Plan(self, graph)
            return self._plans[key]

    @contextlib.contextmanager
    def _may_decline(self) -> Iterator[None]:
        """The frontend's refusals have a class of their own. Those of cuDNN itself show only in the text."""
        try:
            yield
        except self.frontend.cudnnGraphNotSupportedError:
            pass
        except RuntimeError as error:
            if not any(status in str(error) for status in _REFUSALS):
                raise

    def _restore(self, key: str) -> Any:
        if saved := self._cache.get(key):
            with contextlib.suppress(RuntimeError, self.frontend.cudnnGraphNotSupportedError):
                graph = self.frontend.pygraph(handle=self.handle)
                graph.deserialize(self.handle, list(saved))
                return graph
        return None

    def _type(self, dtype: DType) -> Any:
        return getattr(self.frontend.data_type, _TYPES[dtype.name])

    def _build(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        define: Callable[..., Sequence[Any]],
        avoid: Sequence[str],
    ) -> Any:
        frontend, dtype = self.frontend, inputs[0].dtype
        wide = self._type(dtype.wide)
        graph = frontend.pygraph("adjoin", self._type(dtype), wide, wide, handle=self.handle)
        tensors = [
            graph.tensor(list(array.shape), list(array.strides), self._type(array.dtype), uid=uid)
            for uid, array in enumerate(inputs, 1)
        ]
        for uid, (tensor, array) in enumerate(zip(define(graph, *tensors), outputs), len(inputs) + 1):
            tensor.set_output(True).set_dim(list(array.shape)).set_stride(list(array.strides)).set_uid(uid)
            tensor.set_data_type(self._type(array.dtype))
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([frontend.heur_mode.A, frontend.heur_mode.FALLBACK])
        notes = ("NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", *avoid)
        graph.deselect_numeric_notes([getattr(frontend.numerical_note, note) for note in notes])
        graph.check_support()
        graph.build_plans()
        return graph


class Plan:
    """A built graph. Its buffers are the inputs, the outputs, and the workspace if it has one."""

    def __init__(self, cudnn: Cudnn, graph: Any) -> None:
        self._cudnn, self.graph = cudnn, graph
        self.workspace: int = graph.get_workspace_size()

    def __call__(self, stream: c_void_p, addresses: Sequence[int]) -> None:
        cudnn, workspace = self._cudnn, 0
        if self.workspace:
            addresses, workspace = addresses[:-1], aligned(addresses[-1])
        with cudnn.lock:
            cudnn.frontend.set_stream(cudnn.handle, stream.value)
            self.graph._execute(dict(enumerate(addresses, 1)), workspace, cudnn.handle)
