"""Every row of the conformance table gives, once exported, what it gives in adjoin."""

import numpy as np
import pytest

import adjoin as aj
from adjoin.testing.table import ROWS
from adjoin_onnx import ExportError

NO_FLOAT64 = {"erf", "gelu", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"}
"""ONNX Runtime has no kernel for these."""

CASES = [
    case
    for row in ROWS
    for case in row.cases()
    if case.thorough and case.sample.compiles and not case.sample.large
    if case.dtype is not aj.float64 or row.name not in NO_FLOAT64
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_op(case, exported, device):
    tensors = [aj.asarray(array) for array in case.arrays()]
    before = device.rng_state().tolist()
    results = case.run(tensors)
    wide = [x.astype(x.dtype.wide) for x in tensors]  # ONNX Runtime takes no NumPy array of bfloat16

    def function(*operands):
        results = case.run([operand.astype(x.dtype) for operand, x in zip(operands, tensors)])
        return [y.astype(y.dtype.wide) for y in results]

    if device.rng_state().tolist() != before:
        with pytest.raises(ExportError, match="draws random numbers"):
            exported(function, wide, {})
        return
    for got, result in zip(exported(function, wide, {}).run(*wide), results, strict=True):
        expected = result.astype(result.dtype.wide).numpy()
        if result.dtype.is_float:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            bound = max(1e-5, 4 * aj.finfo(result.dtype).eps) * scale
            np.testing.assert_allclose(got, expected, rtol=0, atol=bound, strict=True)
        else:
            np.testing.assert_array_equal(got, expected, strict=True)
