"""What each op becomes in ONNX."""

from adjoin_onnx.rules import arrays, layers, pointwise, recurrent, reductions
from adjoin_onnx.rules.table import RULES

__all__ = ["RULES", "arrays", "layers", "pointwise", "recurrent", "reductions"]
