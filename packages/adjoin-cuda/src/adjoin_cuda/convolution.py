"""Convolutions and their gradients through cuDNN, with channels last."""

from collections.abc import Mapping, Sequence
from typing import Any

from adjoin.backend import DType, External, Operand, dtypes
from adjoin_cuda.cudnn import Array, Cudnn, can_address
from adjoin_cuda.operands import CHANNELS_LAST, dense, padded

OPS = {
    "conv2d": ("conv_fprop", "image", "weight"),
    "conv2d_input_grad": ("conv_dgrad", "loss", "filter"),
    "conv2d_weight_grad": ("conv_wgrad", "loss", "image"),
}
"""For each op, cuDNN's names for it and for its inputs."""


def is_slow(op: str, dtype: DType, attrs: Mapping[str, Any]) -> bool:
    """cuDNN has quick, repeatable engines for a strided input gradient only on its tensor cores, and short
    strides. The others take up to 20 times as long as generated kernels, and a few over 1000 times."""
    longest = 1 if dtype is dtypes.float32 and not attrs["tf32"] else 2
    return bool(op == "conv2d_input_grad" and attrs["groups"] == 1 and max(attrs["stride"]) > longest)


def claim(
    cudnn: Cudnn, op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
) -> External | None:
    arrays = [Array(each.shape, dense(each.shape, CHANNELS_LAST), each.dtype) for each in (*inputs, *outputs)]
    if not can_address(arrays):
        return None
    geometry = {name: list(attrs[name]) for name in ("padding", "stride", "dilation")}
    method, *names = OPS[op]

    def define(graph: Any, *tensors: Any) -> list[Any]:
        return [getattr(graph, method)(**dict(zip(names, tensors)), **geometry)]

    # Transforms lose precision, and spread one NaN over a whole tile.
    avoid = ["FFT", "WINOGRAD"]
    if inputs[0].dtype is dtypes.float32 and not attrs["tf32"]:
        avoid += ["TENSOR_CORE", "DOWN_CONVERT_INPUTS"]
    plan = cudnn.plan((op, repr(geometry)), arrays[:2], arrays[2:], define, avoid)
    if plan is None:
        return None
    strides = tuple(array.strides for array in arrays)
    return External(f"cudnn {method}", plan, strides[:2], strides[2:], padded(plan.workspace))
