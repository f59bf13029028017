"""How near to the reference a result must be. Every bound follows from the result's dtype."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from adjoin.core.dtypes import DType, from_numpy
from adjoin.core.tensor import Tensor

Array = NDArray[Any]

Accuracy = Literal["exact", "each", "overall"]
"""`exact` is the reference, rounded. With `each` the error is relative to the element itself. With `overall`
it is relative to the largest element, as it must be wherever terms can cancel."""


def precise(array: Array) -> Array:
    """A copy, in float64 if it holds floats."""
    return array.astype(np.float64) if from_numpy(array.dtype).is_float else array.copy()


def float_info(dtype: DType) -> "np.finfo[Any]":
    """As `np.finfo`, and for bfloat16 too."""
    import ml_dtypes  # slow to import

    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def tolerance(dtype: DType, accuracy: Accuracy) -> float:
    """The relative error allowed: some epsilons of the arithmetic, and any roundings to half precision."""
    epsilons, roundings = {"exact": (0, 0), "each": (8, 1), "overall": (32, 4)}[accuracy]
    rounding = 0 if dtype.wide is dtype else float(float_info(dtype).eps) / 2
    return epsilons * float(float_info(dtype.wide).eps) + roundings * rounding


def assert_close(got: Tensor, expected: Any, accuracy: Accuracy = "overall", slack: float = 0) -> None:
    """Compares shapes and values. `slack` is the absolute error of `expected` itself."""
    expected, dtype = np.asarray(expected), got.dtype
    if got.shape != expected.shape:
        raise AssertionError(f"the shape is {got.shape} and should be {expected.shape}")
    with np.errstate(over="ignore"):
        actual, rounded = precise(got.numpy()), precise(expected.astype(dtype.numpy))
    if accuracy == "exact" or not dtype.is_float:
        np.testing.assert_array_equal(actual, rounded)
        return
    finite = np.isfinite(rounded)
    # Below the smallest normal number, errors are no longer relative.
    smallest = float(float_info(dtype).tiny)
    scale = np.abs(expected[finite]).max(initial=smallest) if accuracy == "overall" else smallest
    bound = tolerance(dtype, accuracy)
    floor = bound * scale + float(float_info(dtype.wide).tiny) + slack
    rtol = bound if accuracy == "each" else 0
    np.testing.assert_allclose(actual, np.where(finite, expected, rounded), rtol=rtol, atol=floor)
