"""The tensor: a handle to a value, with its place on the tape. Its methods only forward to ops."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

import adjoin as aj
from adjoin.core.device import Device, mixed_devices
from adjoin.core.dtypes import DType
from adjoin.core.modes import modes
from adjoin.core.value import Shape, Value

if TYPE_CHECKING:
    import adjoin.core.gradients
    import adjoin.ops.assignment
    import adjoin.ops.dlpack
    import adjoin.ops.host
    import adjoin.ops.indexing

Axes = int | Sequence[int] | None

LEAF: Any = object()
"""The origin of a tensor that gradients are computed for."""

_HABITS = {
    "grad": "use `grads = loss.backward()`, then `grads[p]`",
    "data": "use `p.detach()` to read, and `p[...] = value` under `aj.no_grad()` to write",
    "cuda": 'use `x.to("cuda")`',
    "cpu": 'use `x.to("cpu")`',
    "view": "use `x.reshape(shape)`",
    "transpose": "use `x.swapaxes(a, b)` or `x.permute(axes)`",
    "unsqueeze": "use `aj.expand_dims(x, axis=a)` or `x[None]`",
    "clone": "use `x.copy()`",
    "contiguous": "leave it out: adjoin chooses layouts",
    "float": "use `x.astype(aj.float32)`",
    "long": "use `x.astype(aj.int64)`",
    "half": "use `x.astype(aj.float16)`",
    "masked_fill": "use `aj.where(mask, value, x)`",
    "gather": "use `aj.take_along_axis(x, indices, axis=a)`",
    "expand": "use `aj.broadcast_to(x, shape)`",
    "chunk": "use `aj.split(x, sections, axis=a)`",
    "clamp": "use `x.clip(min, max)`",
    "pow": "use `x ** y`",
    "add_": "use `x += y`",
    "mul_": "use `x *= y`",
    "copy_": "use `x[...] = y`",
    "zero_": "use `x[...] = 0`",
    "numel": "use `x.size`",
    "dim": "use `x.ndim`",
    "requires_grad_": "use `x.requires_grad = True`",
}


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    namespace = vars(aj)
    if reflected:
        return lambda self, other: namespace[name](other, self)
    return lambda self, other: namespace[name](self, other)


def _in_place(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: aj.ops.assignment.in_place(name, self, other)


def _sizes(args: tuple[Any, ...]) -> Sequence[int]:
    return args[0] if len(args) == 1 and isinstance(args[0], (tuple, Sequence)) else args


class Tensor:
    """An array on a device. Make one with `aj.asarray`, `aj.zeros` and the like.

    Tensors are values: slices share memory, but `x[i] = v` and `x += y` change the object `x` alone.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes to the tensor

    # `__dict__` thus holds only the attributes that users add, which `aj.compile` watches.
    __slots__ = ("__dict__", "__weakref__", "_alias_of", "_base", "_is_state", "_origin", "_value")

    def __init__(self, value: Value) -> None:
        self._value = value
        self._origin: Any = None
        """None if it takes no gradients, else `LEAF` or the `tape.Edge` that they go to."""
        self._base: weakref.ref[Tensor] | None = None
        """The tensor that this is a view of, and that an item assignment would be meant for."""
        self._alias_of: weakref.ref[Tensor] | None = None
        """The parameter or buffer that this was detached from, and that any write would be meant for."""
        self._is_state = False
        """Whether it is a parameter or a buffer."""

    def _mark_view_of(self, source: Tensor) -> None:
        self._base = source._base if source._base and source._base() is not None else weakref.ref(source)
        self._alias_of = source._alias_of

    def _mark_detached_from(self, source: Tensor) -> None:
        self._alias_of = weakref.ref(source) if source._is_state else source._alias_of

    def _is_read_only(self) -> bool:
        return self._alias_of is not None and self._alias_of() is not None

    def _current(self) -> Tensor:
        tracer = modes.tracer
        return self if tracer is None else tracer.resolve(self)

    def _owns_memory(self) -> bool:
        """Whether it can be overwritten unseen. One reference is the attribute's, one the call's."""
        return (
            sys.getrefcount(self._value) == sys.getrefcount(self._value.source) == 2
            and self._value.spec.dense
            and not self._value.source.shared
        )

    def _become(self, other: Tensor) -> None:
        """Takes the value of `other`, and in grad mode its history."""
        target, other = self._current(), other._current()
        target._value, target._base = other._value, None
        if modes.grad and target._origin is not LEAF:
            target._origin = other if other._origin is LEAF else other._origin

    @property
    def shape(self) -> Shape:
        return self._value.spec.shape

    @property
    def dtype(self) -> DType:
        return self._value.spec.dtype

    @property
    def device(self) -> Device:
        return self._value.spec.device

    @property
    def ndim(self) -> int:
        return len(self._value.spec.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._value.spec.size

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to it, or through it."""
        return self._current()._origin is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not self.dtype.is_float:
            raise TypeError(f"requires_grad: only floating-point tensors have gradients, not {self.dtype}")
        if wanted != self.requires_grad:
            # In a trace, the gradient is filed under the tensor that the user holds.
            current = self._current()
            current._origin = None if not wanted else LEAF if current is self else self

    def backward(
        self,
        upstream: Tensor | None = None,
        *,
        wrt: Tensor | Iterable[Tensor] | None = None,
        retain_graph: bool = False,
    ) -> aj.Gradients:
        """The gradients of this scalar for every parameter and `requires_grad` tensor it was made from.

        A non-scalar needs the gradient `upstream` of its shape. `wrt` names the only tensors to compute
        gradients for. The tape is freed unless `retain_graph` is set.
        """
        return aj.core.gradients.backward(self, upstream, wrt, retain_graph)

    def detach(self) -> Tensor:
        """The same value, without its history."""
        return aj.ops.assignment.detach(self)

    def copy(self) -> Tensor:
        """The same value as a tensor of its own, which may be written to. Gradients flow through it."""
        return aj.ops.assignment.copy(self)

    def to(self, device: Device | str) -> Tensor:
        """The tensor on `device`. Gradients flow back."""
        return aj.ops.host.move(self, device)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Tensor:
        """The Array API's name for `to`."""
        if stream is not None:
            raise ValueError("to_device: each device orders its own work, so stream must be None")
        return self.to(device)

    def numpy(self) -> NDArray[Any]:
        """A copy of the data on the host."""
        return aj.ops.host.read(self)

    def tolist(self) -> Any:
        """The data as nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number; reduce it, or use tolist()")
        return self.numpy().item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor cannot become a NumPy array without a copy; use np.from_dlpack(x)")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares the memory, for another library's `from_dlpack`. Its work on `stream` waits for ours."""
        return aj.ops.dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return aj.ops.dlpack.sharing_of(self).device

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and not "2021.12" <= api_version <= aj.__array_api_version__:
            raise ValueError(f"adjoin follows the Array API {aj.__array_api_version__}, not {api_version}")
        return aj

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return aj.ops.host.describe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return aj.ops.host.pickled(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return aj.ops.host.deep_copy(self, memo)

    __hash__ = object.__hash__

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return aj.ops.indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        aj.ops.assignment.set_item(self, key, value)

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _in_place("add")
    __sub__, __rsub__, __isub__ = _operator("subtract"), _operator("subtract", True), _in_place("subtract")
    __mul__, __rmul__, __imul__ = _operator("multiply"), _operator("multiply", True), _in_place("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __itruediv__, __ifloordiv__ = _in_place("divide"), _in_place("floor_divide")
    __mod__, __rmod__, __imod__ = _operator("remainder"), _operator("remainder", True), _in_place("remainder")
    __pow__, __rpow__, __ipow__ = _operator("pow"), _operator("pow", True), _in_place("pow")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", True)
    __ilshift__, __irshift__ = _in_place("bitwise_left_shift"), _in_place("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else aj.equal(self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else aj.not_equal(self, other)

    def __neg__(self) -> Tensor:
        return aj.negative(self)

    def __pos__(self) -> Tensor:
        return self.copy()

    def __abs__(self) -> Tensor:
        return aj.abs(self)

    def __invert__(self) -> Tensor:
        return aj.bitwise_invert(self)

    abs = __abs__

    def exp(self) -> Tensor:
        return aj.exp(self)

    def log(self) -> Tensor:
        return aj.log(self)

    def sqrt(self) -> Tensor:
        return aj.sqrt(self)

    def tanh(self) -> Tensor:
        return aj.tanh(self)

    def clip(self, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
        return aj.clip(self, min, max)

    def astype(self, dtype: DType) -> Tensor:
        return aj.astype(self, dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return aj.reshape(self, _sizes(shape))

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        return aj.permute_dims(self, _sizes(axes))

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return aj.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: int | Sequence[int]) -> Tensor:
        return aj.squeeze(self, axis)

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Tensor:
        return aj.flatten(self, start_axis, end_axis)

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix."""
        if self.ndim != 2:
            raise ValueError(f"T: shape {self.shape} is not a matrix; use mT, swapaxes or permute")
        return self.mT

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return aj.matrix_transpose(self)

    def sum(self, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
        return aj.sum(self, axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
        return aj.prod(self, axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return aj.mean(self, axis, keepdims=keepdims)

    def var(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
        return aj.var(self, axis, correction=correction, keepdims=keepdims)

    def std(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
        return aj.std(self, axis, correction=correction, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return aj.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return aj.min(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return aj.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return aj.argmin(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return aj.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return aj.all(self, axis, keepdims=keepdims)


def _refusal(name: str, advice: str) -> property:
    def refuse(*_: object) -> NoReturn:
        raise AttributeError(f"adjoin tensors have no `{name}`; {advice}")

    return property(refuse, refuse)


for _name, _advice in _HABITS.items():
    setattr(Tensor, _name, _refusal(_name, _advice))


def require_tensors(op: str, *operands: Any) -> None:
    """Refuses arrays, lists and numbers where only tensors will do, and tensors on different devices."""
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(
                f"{op}: expected a tensor, not {type(operand).__name__}; convert it with aj.asarray"
            )
        if operand._value.spec.device is not operands[0]._value.spec.device:
            raise mixed_devices(op, [each._value.spec for each in operands if isinstance(each, Tensor)])
