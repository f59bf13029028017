"""Export to ONNX, and the device `onnx`."""

from typing import TYPE_CHECKING, Any

from adjoin_onnx.backend import OnnxBackend
from adjoin_onnx.sizes import ExportError

if TYPE_CHECKING:
    from adjoin_onnx.exporting import export

__all__ = ["ExportError", "OnnxBackend", "export"]


def __getattr__(name: str) -> Any:
    """`aj.device("auto")` imports every backend, so the slow import of onnx waits until it is needed."""
    if name != "export":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from adjoin_onnx.exporting import export

    return export
