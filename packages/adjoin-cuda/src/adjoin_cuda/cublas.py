"""Matrix products through cuBLASLt."""

import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from adjoin.backend import DType, External, Operand, Strides, dtypes
from adjoin_cuda import wheels
from adjoin_cuda.operands import MOST_BATCHES, MOST_ELEMENTS, aligned, dense, padded

# Values of the enumerations in library_types.h, cublas_api.h and cublasLt.h.
_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_ADD_BIAS = 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE = 2

_WORKSPACE_LIMIT = 32 << 20


class _Choice(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int32),
        ("rest", c_int32 * 5),
    )


class Matrix(NamedTuple):
    """An operand. In memory it is rows, or columns if `transposed`, that lie `pitch` elements apart."""

    transposed: bool
    pitch: int
    batch_stride: int


class Problem(NamedTuple):
    """`a (batch, m, k) @ b (batch, k, n)`, into a contiguous result."""

    dtype: DType
    batch: int
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    bias: bool
    tf32: bool


def as_matrix(operand: Operand) -> Matrix | None:
    """How cuBLAS can read `operand` where it lies, if it can."""
    (*batches, rows, columns), (*outer, down, across) = operand.shape, operand.strides
    moving = [(size, stride) for size, stride in zip(batches, outer) if size > 1]
    if any(stride != size * inner for (_, stride), (size, inner) in itertools.pairwise(moving)):
        return None
    batch_stride = moving[-1][1] if moving else 0
    if not operand.aligned or batch_stride < 0:
        return None
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Matrix(False, down if rows > 1 else columns, batch_stride)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return Matrix(True, across if columns > 1 else rows, batch_stride)
    return None


class Cublas:
    def __init__(self) -> None:
        self._library = wheels.load("cublasLt")
        self._handle = self._create("cublasLtCreate")
        self._plan = functools.lru_cache(maxsize=None)(self._make_plan)

    def matmul(self, a: Operand, b: Operand, tf32: bool, bias: Operand | None = None) -> External | None:
        wanted: list[Strides | None] = []
        matrices = []
        for operand in (a, b):
            matrix = as_matrix(operand)
            wanted.append(None if matrix else dense(operand.shape))
            *_, rows, columns = operand.shape
            matrices.append(matrix or Matrix(False, columns, rows * columns))
        if bias:
            wanted.append(None if bias.aligned and bias.strides == (1,) else (1,))
        (*batches, m, k), n = a.shape, b.shape[-1]
        batch = math.prod(batches)
        if batch > MOST_BATCHES or max(m, n, k, *(each.pitch for each in matrices)) > MOST_ELEMENTS:
            return None
        # For a float32 matrix that takes more room, cuBLASLt 13.6 chooses an algorithm that then fails.
        lines = (k if matrices[0].transposed else m), (n if matrices[1].transposed else k)
        room = max(count * each.pitch for count, each in zip(lines, matrices))
        if a.dtype is dtypes.float32 and room > MOST_ELEMENTS:
            return None
        plan = self._plan(Problem(a.dtype, batch, m, n, k, matrices[0], matrices[1], bias is not None, tf32))
        if plan is None:
            return None
        return External(
            "cublasLtMatmul", plan, tuple(wanted), (dense((*batches, m, n)),), padded(plan.workspace)
        )

    def linear(
        self, x: Operand, weight: Operand, bias: Operand | None = None, *, tf32: bool
    ) -> External | None:
        if as_matrix(weight) is None:  # the copy that matmul would ask for is one of the transpose
            return None
        return self.matmul(
            x, weight._replace(shape=weight.shape[::-1], strides=weight.strides[::-1]), tf32, bias
        )

    def _call(self, name: str, *args: Any) -> None:
        _check(getattr(self._library, name)(*args), name)

    def _create(self, name: str, *args: Any) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *args)
        return handle

    def _set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        self._call(
            f"cublasLt{kind}SetAttribute", handle, attribute, byref(value), c_size_t(ctypes.sizeof(value))
        )

    def _layout(self, problem: Problem, matrix: Matrix, rows: int, columns: int) -> c_void_p:
        # cuBLAS is column-major, so it sees each operand transposed, and computes b.T @ a.T.
        shape = (rows, columns) if matrix.transposed else (columns, rows)
        sizes = map(c_int64, (*shape, matrix.pitch))
        layout = self._create("cublasLtMatrixLayoutCreate", _TYPES[problem.dtype], *sizes)
        if problem.batch > 1:
            self._set("MatrixLayout", layout, _BATCH_COUNT, c_int32(problem.batch))
            self._set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(matrix.batch_stride))
        return layout

    def _make_plan(self, problem: Problem) -> "_Plan | None":
        dtype, _, m, n, k, a, b, bias, tf32 = problem
        compute = _COMPUTE_TF32 if tf32 and dtype is dtypes.float32 else _COMPUTE_32F
        compute = _COMPUTE_64F if dtype is dtypes.float64 else compute
        operation = self._create("cublasLtMatmulDescCreate", compute, _TYPES[dtype.wide])
        self._set("MatmulDesc", operation, _TRANSPOSE_A, c_int32(b.transposed))
        self._set("MatmulDesc", operation, _TRANSPOSE_B, c_int32(a.transposed))
        if bias:
            self._set("MatmulDesc", operation, _EPILOGUE, c_int32(_ADD_BIAS))
            self._set("MatmulDesc", operation, _BIAS_POINTER, c_void_p(16))  # the choice heeds its alignment
        result = Matrix(False, n, m * n)
        layouts = [self._layout(problem, *each) for each in ((b, k, n), (a, m, k), (result, m, n))]

        preference = self._create("cublasLtMatmulPreferenceCreate")
        self._set("MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(_WORKSPACE_LIMIT))
        # The other ways to split the inner axis add in half precision, or in the order of arrival.
        self._set("MatmulPreference", preference, _REDUCTION_SCHEMES, c_int32(_REDUCE_IN_COMPUTE_TYPE))
        for attribute, matrix in zip(_ALIGNMENTS, (b, a, result, result)):
            alignment = math.gcd(16, matrix.pitch * dtype.itemsize, matrix.batch_stride * dtype.itemsize)
            self._set("MatmulPreference", preference, attribute, c_int32(alignment))
        choice, count = _Choice(), c_int32()
        status = self._library.cublasLtMatmulAlgoGetHeuristic(
            self._handle, operation, *layouts, layouts[2], preference, 1, byref(choice), byref(count)
        )
        self._call("cublasLtMatmulPreferenceDestroy", preference)
        if status or not count.value or choice.state:
            return None
        return _Plan(self._library, self._handle, operation, layouts, choice, problem)


class _Plan:
    """One chosen algorithm. Its buffers are a, b, any bias, the result and any workspace."""

    def __init__(
        self,
        library: ctypes.CDLL,
        handle: c_void_p,
        operation: c_void_p,
        layouts: Sequence[c_void_p],
        choice: _Choice,
        problem: Problem,
    ) -> None:
        self.workspace: int = choice.workspace
        self._bias = problem.bias
        self._set = library.cublasLtMatmulDescSetAttribute
        self._matmul = library.cublasLtMatmul
        self._operation = operation
        # The arguments are made once, since ctypes is slow to make them; only the addresses change.
        self._pointers = a, b, _, result, workspace, stream = [c_void_p() for _ in range(6)]
        number = c_double if problem.dtype is dtypes.float64 else c_float
        self._arguments = (
            handle, operation, byref(number(1)), b, layouts[0], a, layouts[1], byref(number(0)),
            result, layouts[2], result, layouts[2],
            byref(choice), workspace, c_size_t(self.workspace), stream,
        )  # fmt: skip
        self._lock = threading.Lock()

    def __call__(self, stream: c_void_p, addresses: Sequence[int]) -> None:
        a, b, bias, result, workspace, queue = self._pointers
        with self._lock:
            a.value, b.value, result.value = addresses[0], addresses[1], addresses[2 + self._bias]
            queue.value = stream.value
            if self.workspace:
                workspace.value = aligned(addresses[-1])
            if self._bias:
                bias.value = addresses[2]
                self._set(self._operation, _BIAS_POINTER, byref(bias), c_size_t(8))
            _check(self._matmul(*self._arguments), "cublasLtMatmul")


def _check(status: int, name: str) -> None:
    if status:
        raise RuntimeError(f"{name} failed with cuBLAS status {status}")
