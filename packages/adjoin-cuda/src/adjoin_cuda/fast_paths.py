"""Which composite ops the backend takes over, and who runs them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from adjoin.backend import External, Operand, dtypes
from adjoin_cuda import attention, convolution, few_channels, ordering
from adjoin_cuda.codegen import Target, hopper
from adjoin_cuda.cublas import Cublas, as_matrix
from adjoin_cuda.cudnn import Cudnn

OPS = frozenset({"matmul", "linear", *convolution.OPS, *attention.OPS, *ordering.OPS})
SMALL_PRODUCT = {4: 2**29, 2: 2**28}
"""By element size, the most multiplications for which a generated product beats cuBLAS."""
_LONG_INNER = 1024
_SHORT_INNER = 2048


class FastPaths:
    """A library is loaded when it is first needed. A subclass may give None, to go without."""

    def __init__(self, target: Target) -> None:
        self._target = target

    @cached_property
    def cublas(self) -> Cublas | None:
        return Cublas()

    @cached_property
    def cudnn(self) -> Cudnn | None:
        return Cudnn(self._target)

    def claim(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Mapping[str, Any]
    ) -> External | None:
        if not all(output.aligned for output in outputs):  # core suggests a place inside a larger array
            return None
        if op in ordering.OPS:
            return ordering.claim(self._target, op, inputs, outputs, attrs)
        tensor_cores = self._target.arch >= 80  # of the kind that generated kernels use
        if op in attention.OPS:
            return (
                attention.claim(self._target, lambda: self.cudnn, op, inputs, outputs, attrs)
                if tensor_cores
                else None
            )
        if op not in ("matmul", "linear", *convolution.OPS):
            return None
        dtype = inputs[0].dtype
        if not dtype.is_float or (dtype is dtypes.bfloat16 and not tensor_cores):
            return None
        if op in convolution.OPS:
            if tensor_cores and few_channels.applies(op, inputs, outputs, attrs):
                return few_channels.claim(self._target, op, inputs, outputs, attrs)
            if tensor_cores and convolution.is_slow(op, dtype, attrs):
                return None
            if dtype is dtypes.float64 or not self.cudnn:  # through its frontend, cuDNN gets float64 wrong
                return None
            return convolution.claim(self.cudnn, op, inputs, outputs, attrs)
        if (tensor_cores and self._is_small(inputs[0], outputs[0], attrs["tf32"])) or not self.cublas:
            return None
        if op == "linear":
            external = self.cublas.linear(*inputs, tf32=attrs["tf32"])
        else:
            external = self.cublas.matmul(inputs[0], inputs[1], attrs["tf32"])
        return external and replace(external, eager_only=self._pays_to_fuse(inputs[:2], outputs[0]))

    def _pays_to_fuse(self, operands: Sequence[Operand], result: Operand) -> bool:
        """A widening product has much to write for its work, and most often an activation after it."""
        inner, columns = operands[0].shape[-1], result.shape[-1]
        if self._target.arch != hopper.ARCH or result.dtype.itemsize != 2 or len(result.shape) != 2:
            return False
        in_vectors = all((matrix := as_matrix(x)) and matrix.pitch % 8 == 0 for x in operands)
        is_large = math.prod(result.shape) * inner > hopper.FEWEST
        return in_vectors and is_large and columns % 8 == 0 and inner <= min(_SHORT_INNER, columns // 2)

    def _is_small(self, a: Operand, result: Operand, tf32: bool) -> bool:
        limit = SMALL_PRODUCT.get(a.dtype.itemsize, 0)
        if a.dtype is dtypes.float32 and (tf32 or not self._target.splits_floats):
            limit //= 16
        # cuBLAS cuts a long inner axis into parts, and so reads much less than small tiles do.
        if a.dtype.itemsize == 2 and a.shape[-1] > _LONG_INNER:
            limit //= 16
        return math.prod(result.shape) * a.shape[-1] <= limit
