"""Data on its way between the host and a device, or between two devices."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import adjoin as aj
from adjoin.compiler.builder import Builder
from adjoin.compiler.launch import Launch
from adjoin.core import dtypes
from adjoin.core.device import Device, DeviceError
from adjoin.core.device import device as find_device
from adjoin.core.dtypes import DType
from adjoin.core.graph import Attrs, TraceError
from adjoin.core.modes import modes, no_grad, untraced
from adjoin.core.numbers import PYTHON_NUMBERS
from adjoin.core.op import Op
from adjoin.core.tensor import LEAF, Tensor
from adjoin.core.value import Shape, Spec, Storage, Value, download, upload
from adjoin.ops import bounds
from adjoin.ops.joining import stack
from adjoin.ops.views import contiguous, duplicate, identity

if TYPE_CHECKING:
    import adjoin.ops.dlpack
    from adjoin.core.op import Signature


def asarray(
    data: Any,
    /,
    *,
    dtype: DType | None = None,
    device: Device | str | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `data`: a NumPy array, a number, nested lists, or a tensor.

    Python floats give float32 and ints int64; arrays keep their dtype. Data from outside is copied, unless
    `copy=False`, which shares its memory as `from_dlpack` does, or raises. With `requires_grad`, the result
    is a new leaf that gradients are computed for.
    """
    if dtype is not None:
        dtypes.checked("asarray", dtype)
    if not isinstance(data, Tensor) and (copy is False or _is_foreign(data)):
        data = aj.ops.dlpack.adopt("asarray", data, find_device(device), copy is not False)
    if isinstance(data, Tensor):
        if (dtype or data.dtype, find_device(device or data.device)) == (data.dtype, data.device):
            tensor = data if copy is False else data.copy() if copy else identity(data)
        elif copy is False:
            raise ValueError("asarray: another dtype or device needs a copy, but copy=False")
        else:
            tensor = data.to(device or data.device).astype(dtype or data.dtype)
    elif isinstance(data, list | tuple) and (inner := _first_tensor(data)) is not None:
        tensor = stack([asarray(item, dtype=dtype, device=device or inner.device) for item in data])
    else:
        array, dtype = _host_array(data, dtype)
        value = upload(array, dtype, find_device(device))
        tensor = Tensor(value if modes.tracer is None else modes.tracer.constant(value))
    if requires_grad:
        tensor = identity(tensor.detach())
        tensor.requires_grad = True
    return tensor


def _is_foreign(data: Any) -> bool:
    """Whether it is another library's array, which NumPy may be unable to read."""
    return not isinstance(data, np.ndarray | np.generic) and hasattr(data, "__dlpack__")


def _host_array(data: Any, dtype: DType | None) -> tuple[NDArray[Any], DType]:
    array = np.asarray(data) if dtype is None or hasattr(data, "dtype") else np.asarray(data, dtype.numpy)
    if array.dtype.kind in "OSUcmM":
        raise TypeError(f"asarray: cannot make a tensor of real numbers from this {type(data).__name__}")
    if dtype is not None:
        return dtypes.converted(array, dtype), dtype
    if array.dtype != np.float64 or next(_leaves(data), None) is not None:
        return array, dtypes.from_numpy(array.dtype)
    if array.size and array.max() >= 2**63 and float not in map(type, np.asarray(data, object).flat):
        raise OverflowError("asarray: no integer type holds all of these numbers; pass a dtype")
    return array, dtypes.float32


def _leaves(data: Any) -> Iterator[Any]:
    """What lies in nested lists, but for Python numbers, which are skipped a list at a time."""
    if not isinstance(data, list | tuple | range):
        if type(data) not in PYTHON_NUMBERS:
            yield data
    elif not PYTHON_NUMBERS.issuperset(map(type, data)):
        for item in data:
            yield from _leaves(item)


def _first_tensor(data: Any) -> Tensor | None:
    return next((leaf for leaf in _leaves(data) if isinstance(leaf, Tensor)), None)


def _fetch(value: Value) -> NDArray[Any]:
    if not value.spec.device.has_data:
        raise DeviceError("a tensor on the meta device has a shape but no data to read")
    if not value.spec.dense:
        with untraced():
            value = contiguous(Tensor(value))._value
    data = download(value)
    bounds.report(value.spec.device)
    return data


def read(x: Tensor) -> NDArray[Any]:
    if modes.tracer is not None and not modes.tracer.has_data:
        raise TraceError(
            "a compiled function cannot read a tensor's data (.item(), .numpy(), `if tensor:`, a boolean "
            "mask as an index); return the tensor and read it outside, or choose with aj.where"
        )
    return _fetch(x._value)


def describe(x: Tensor) -> str:
    details = f"dtype={x.dtype}, device={x.device}" + (", requires_grad=True" if x.requires_grad else "")
    name = type(x).__name__
    if (
        (modes.tracer is not None and not modes.tracer.has_data)
        or not x.device.has_data
        or not isinstance(x._value.source, Storage)
        or not x.size
    ):
        return f"{name}(shape={x.shape}, {details})"
    data = read(x).astype(x.dtype.wide.numpy)
    return f"{name}({np.array2string(data, separator=', ', prefix=name + '(', precision=4)}, {details})"


def _restored(kind: type[Tensor], value: Value, requires_grad: bool, is_state: bool) -> Tensor:
    tensor = kind.__new__(kind)
    Tensor.__init__(tensor, value)
    tensor._origin, tensor._is_state = LEAF if requires_grad else None, is_state
    return tensor


def deep_copy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    """A tensor with memory of its own on the same device, and no history."""
    with no_grad():
        memo[id(x)] = twin = _restored(type(x), duplicate(x)._value, x.requires_grad, x._is_state)
    vars(twin).update(deepcopy(vars(x), memo))
    return twin


def pickled(x: Tensor) -> tuple[Any, ...]:
    data = read(x) if x.device.has_data else (x.shape, x.dtype)
    return rebuild, (type(x), data, x.device, x.requires_grad, x._is_state), vars(x) or None


def rebuild(
    kind: type[Tensor], data: NDArray[Any] | tuple[Shape, DType], device: Device, *flags: bool
) -> Tensor:
    """Undoes `pickled`."""
    if isinstance(data, tuple):
        return _restored(kind, Value(Spec(*data, device), Storage(None, 0)), *flags)
    return _restored(kind, upload(data, dtypes.from_numpy(data.dtype), device), *flags)


class _Move(Op):
    """A copy to another device, by way of the host."""

    spans_devices = True

    def infer(self, specs: Sequence[Spec], attrs: Attrs, device: Device) -> Sequence[Spec]:
        return [Spec(specs[0].shape, specs[0].dtype, attrs["device"])]

    def lower(self, builder: Builder, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        raise TraceError("a compiled function runs on one device; move tensors before or after the call")

    def launcher(self, signature: "Signature", specs: Sequence[Spec], updated: int) -> Launch:
        (spec,) = signature.outputs
        if not spec.device.has_data:
            return lambda values: [Value(spec, Storage(None, 0))]
        return lambda values: [upload(_fetch(values[0]), spec.dtype, spec.device)]


transfer = _Move("to")
transfer.gradient(lambda g, out, x, device: transfer(g, device=x.device))


def move(x: Tensor, device: Device | str) -> Tensor:
    if isinstance(device, DType):
        raise TypeError(f"to: tensors change their dtype with x.astype(aj.{device})")
    device = find_device(device)
    return x.copy() if x.device is device else transfer(x, device=device)
