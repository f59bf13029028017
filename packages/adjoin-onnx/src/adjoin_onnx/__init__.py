"""Export to ONNX, and the device `onnx`."""

from adjoin_onnx.exporting import export
from adjoin_onnx.sizes import ExportError

__all__ = ["ExportError", "export"]
