"""adjoin: train neural networks from Python, on any device."""

import pkgutil
from math import e, inf, nan, pi

from adjoin import linalg, random, testing
from adjoin.core.checkpoint import checkpoint
from adjoin.core.custom import custom_gradient
from adjoin.core.device import Device, DeviceError, device, devices
from adjoin.core.dtypes import (
    DType,
    bfloat16,
    bool,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from adjoin.core.errors import UnsupportedError
from adjoin.core.gradients import Gradients, grad, value_and_grad
from adjoin.core.graph import TraceError
from adjoin.core.modes import allow_host_fallback, allow_tf32, autocast, detect_nan, no_grad
from adjoin.core.tensor import Tensor
from adjoin.files.reading import load
from adjoin.files.writing import save
from adjoin.jit.function import compile
from adjoin.jit.kernels import kernel
from adjoin.jit.profiling import profile
from adjoin.jit.recording import Recording, record
from adjoin.ops import anomalies, assignment  # noqa: F401 (core reaches them by name)
from adjoin.ops.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from adjoin.ops.dlpack import from_dlpack
from adjoin.ops.einsum import einsum, tensordot, vecdot
from adjoin.ops.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    astype,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from adjoin.ops.floats import conj, imag, nan_to_num, nextafter, positive, real, signbit
from adjoin.ops.gather import dynamic_slice, one_hot, scatter_add, take, take_along_axis
from adjoin.ops.host import asarray
from adjoin.ops.inspection import NamespaceInfo, can_cast, finfo, iinfo, isdtype, result_type
from adjoin.ops.joining import concat, pad, stack
from adjoin.ops.ordering import argsort, cumulative_prod, cumulative_sum, diff, sort, topk
from adjoin.ops.products import matmul
from adjoin.ops.raw import Output, raw_kernel
from adjoin.ops.reductions import all, any, argmax, argmin, logsumexp, max, mean, min, prod, std, sum, var
from adjoin.ops.repeating import meshgrid, repeat, roll, tile
from adjoin.ops.searching import (
    count_nonzero,
    isin,
    nonzero,
    searchsorted,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from adjoin.ops.views import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flatten,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    split,
    squeeze,
    swapaxes,
    unstack,
)

# adjoin-nn installs its folders under this package's name.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"

__array_api_version__ = "2025.12"


def __array_namespace_info__() -> NamespaceInfo:
    """The Array API's way to ask for abilities, devices and dtypes."""
    return NamespaceInfo()


newaxis = None

__all__ = [
    "DType", "Device", "DeviceError", "Gradients", "Output", "Recording", "Tensor", "TraceError",
    "UnsupportedError", "abs", "acos", "acosh", "add", "all", "allow_host_fallback", "allow_tf32", "any",
    "arange", "argmax", "argmin", "argsort", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh",
    "autocast", "bfloat16", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to",
    "can_cast", "ceil", "checkpoint", "clip", "compile", "concat", "conj", "copysign", "cos", "cosh",
    "count_nonzero", "cumulative_prod", "cumulative_sum", "custom_gradient", "detect_nan", "device",
    "devices", "diff", "divide", "dynamic_slice", "e", "einsum", "empty", "empty_like", "equal", "erf", "exp",
    "expand_dims", "expm1", "eye", "finfo", "flatten", "flip", "float16", "float32", "float64", "floor",
    "floor_divide", "from_dlpack", "full", "full_like", "grad", "greater", "greater_equal", "hypot", "iinfo",
    "imag", "inf", "int8", "int16", "int32", "int64", "isdtype", "isfinite", "isin", "isinf", "isnan",
    "kernel", "less", "less_equal", "linalg", "linspace", "load", "log", "log1p", "log2", "log10",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min", "minimum", "moveaxis", "multiply", "nan",
    "nan_to_num", "negative", "newaxis", "nextafter", "no_grad", "nonzero", "not_equal", "one_hot", "ones",
    "ones_like", "pad", "permute_dims", "pi", "positive", "pow", "prod", "profile", "random", "raw_kernel",
    "real", "reciprocal", "record", "remainder", "repeat", "reshape", "result_type", "roll", "round", "rsqrt",
    "save", "scatter_add", "searchsorted", "sigmoid", "sign", "signbit", "sin", "sinh", "sort", "split",
    "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum", "swapaxes", "take", "take_along_axis",
    "tan", "tanh", "tensordot", "testing", "tile", "topk", "tril", "triu", "trunc", "uint8", "uint16",
    "uint32", "uint64", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack",
    "value_and_grad", "var", "vecdot", "where", "zeros", "zeros_like",
]  # fmt: skip
