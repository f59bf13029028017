"""Joining samples into a batch, on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def zip_nests(function: Callable[[Sequence[Any]], Any], nests: Sequence[Any]) -> Any:
    """A nest of tuples and dicts like `nests`, with `function` of the values that they have in each place."""
    first = nests[0]
    if isinstance(first, Mapping):
        if any(not isinstance(nest, Mapping) or nest.keys() != first.keys() for nest in nests):
            raise ValueError(f"collate: not every sample has the keys {list(first)}")
        return {key: zip_nests(function, [nest[key] for nest in nests]) for key in first}
    if not isinstance(first, tuple):
        return function(nests)
    if any(not isinstance(nest, tuple) or len(nest) != len(first) for nest in nests):
        raise ValueError(f"collate: not every sample is a tuple of {len(first)}")
    fields = [zip_nests(function, column) for column in zip(*nests)]
    return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)


def collate(samples: Sequence[Any], pad_to_multiple: int | None = None, pad_value: float = 0) -> Any:
    """Stacks the numbers, lists and arrays in `samples`, field by field. Other values give lists.

    Samples are those, or tuples and dicts of them. With `pad_to_multiple`, the first axis of each array and
    list is padded with `pad_value` to the batch's longest, rounded up, so that few shapes occur.
    """

    def stack(values: Sequence[Any]) -> Any:
        if not isinstance(values[0], int | float | list) and not hasattr(values[0], "__array__"):
            return list(values)
        arrays = [_as_array(value) for value in values]
        if any(array.dtype.kind in "OSU" for array in arrays):
            return list(values)
        dtype = _common_dtype(arrays)
        arrays = [array.astype(dtype, copy=False) for array in arrays]
        if pad_to_multiple and arrays[0].ndim:
            length = -(-max(map(len, arrays)) // pad_to_multiple) * pad_to_multiple
            fill = _fill(pad_value, dtype)
            arrays = [_padded(array, length, fill) for array in arrays]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise ValueError(
                f"collate: samples have the shapes {sorted(shapes)[:4]}; "
                "pass pad_to_multiple if only their lengths differ"
            )
        return np.stack(arrays)

    return zip_nests(stack, samples)


def _as_array(value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            "collate: a list counts as one array, but the items of this one differ in shape; "
            "give a sample's fields as a tuple or a dict"
        ) from error
    from_python = array.dtype == np.float64 and type(value) in (float, list)
    return array.astype(np.float32) if from_python else array


def _common_dtype(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """As for tensors, integers do not widen floats. An empty list says nothing about the type."""
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    return np.result_type(*{dtype for dtype in dtypes if dtype.kind not in "biu"} or dtypes)


def _fill(pad_value: float, dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        fill = np.asarray(pad_value).astype(dtype)
    if dtype.kind in "biu" and fill.item() != pad_value:
        raise ValueError(f"collate: pad_value {pad_value} does not fit {dtype}; collate that field by itself")
    return fill


def _padded(array: NDArray[Any], length: int, value: NDArray[Any]) -> NDArray[Any]:
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1), constant_values=value)
