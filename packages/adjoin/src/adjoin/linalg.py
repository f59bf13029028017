"""The part of the Array API's `linalg` extension that models use. There are no decompositions."""

from adjoin.ops.einsum import tensordot, vecdot
from adjoin.ops.products import matmul
from adjoin.ops.reductions import vector_norm
from adjoin.ops.views import matrix_transpose

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot", "vector_norm"]
