"""`aj.raw_kernel`: code in a device's own language as an op. The backend gets it as a claim."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adjoin.backend import RawLaunch, const
from adjoin.compiler.builder import Builder
from adjoin.core import dtypes, tape
from adjoin.core.device import Device
from adjoin.core.device import device as find_device
from adjoin.core.dtypes import DType
from adjoin.core.errors import UnsupportedError
from adjoin.core.graph import Attrs
from adjoin.core.modes import modes
from adjoin.core.op import Op
from adjoin.core.tensor import Tensor
from adjoin.core.value import Spec, Value
from adjoin.ops.shapes import as_shape

Sizes = int | Sequence[int]


@dataclass(frozen=True)
class Output:
    """Stands for a result among the arguments of a raw kernel, which must write all of it unless `zeroed`."""

    shape: Sizes
    dtype: DType
    zeroed: bool = False


class _Raw(Op):
    def label(self, attrs: Attrs) -> str:
        return str(attrs["launch"].name)

    def infer(self, specs: Sequence[Spec], attrs: Attrs, device: Device) -> Sequence[Spec]:
        return [Spec(shape, dtype, device) for shape, dtype in attrs["outputs"]]

    def lower(self, builder: Builder, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        device, name = builder.device, self.label(attrs)
        specs = self.infer((), attrs, device)
        results = [builder.empty(spec.shape, spec.dtype) for spec in specs]
        if not any(spec.size for spec in specs):
            return results
        # An empty array has no memory to point to, so one element stands in.
        inputs = [
            builder.laid_out(x) if x.spec.size else builder.constant_array((1,), const(0, x.spec.dtype))
            for x in values
        ]
        outputs = [spec if spec.size else Spec((1,), spec.dtype, device) for spec in specs]
        claimed = builder.claim(self.name, inputs, outputs, {"launch": attrs["launch"]})
        if claimed is None:
            raise UnsupportedError(
                f"{name}: device {device} runs no raw kernels; aj.kernel works on every device"
            )
        return [value if blank.spec.size else blank for value, blank in zip(claimed, results)]


_raw = _Raw("raw_kernel")


def _dimensions(name: str, what: str, sizes: Sizes, least: int) -> tuple[int, int, int]:
    found = as_shape(f"{name}: {what}", sizes)
    if not 1 <= len(found) <= 3 or min(found) < least:
        raise ValueError(f"{name}: {what} must be one to three sizes of at least {least}, not {sizes}")
    x, y, z = (*found, 1, 1)[:3]
    return x, y, z


def _call(
    source: str, name: str, args: Sequence[Any], grid: Sizes, block: Sizes, shared: int, device: Any
) -> Any:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    declared = [arg for arg in args if isinstance(arg, Output)]
    if not declared:
        raise ValueError(f"{name}: a raw kernel only reads its tensors; pass an aj.Output for each result")
    outputs = tuple((as_shape(name, each.shape), dtypes.checked(name, each.dtype)) for each in declared)
    inputs, results = iter(range(len(tensors))), iter(range(len(tensors), len(tensors) + len(declared)))
    arguments: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor | Output):
            arguments.append(RawLaunch.Pointer(next(inputs if isinstance(arg, Tensor) else results)))
        elif isinstance(arg, np.integer | np.floating | np.bool):
            arguments.append(arg.item())
        elif isinstance(arg, int | float | bytes | None):
            arguments.append(arg)
        else:
            raise TypeError(
                f"{name}: an argument must be a tensor, an aj.Output, a number, bytes or None, "
                f"not {type(arg).__name__}"
            )
    launch = RawLaunch(
        source,
        name,
        tuple(arguments),
        _dimensions(name, "grid", grid, least=int(any(0 not in shape for shape, _ in outputs))),
        _dimensions(name, "block", block, least=1),
        as_shape(f"{name}: shared", [shared])[0],
        tuple(each.zeroed for each in declared),
    )
    device = tensors[0].device if tensors else find_device(device)
    # Equality takes 1 for 1.0 and 0.0 for -0.0, and their texts tell them apart.
    attrs = {"launch": launch, "text": repr(arguments), "outputs": outputs, "device": device}
    found = _raw.apply(tensors, attrs)
    if modes.grad and any(x._current()._origin is not None for x in tensors):
        failure = f"{name}: a raw kernel has no gradient; use aj.custom_gradient, or detach() its inputs"
        for result in found:
            result._origin = tape.dead_end(failure) if result.dtype.is_float else None
    return found[0] if len(found) == 1 else tuple(found)


def raw_kernel(source: str, name: str) -> Callable[..., Any]:
    """The kernel `name` in `source`, which is in a device's own language: for `cuda`, CUDA C++ or PTX.

    Call it as `kernel(*arguments, grid=, block=, shared=0)`, with an argument for each of its parameters: a
    tensor that it reads, an `aj.Output` that it writes, a number, bytes, or None for a null pointer. The call
    gives the outputs. It runs where its tensors are, or else on `device=`. `aj.custom_gradient` gives it a
    gradient.
    """
    if not isinstance(source, str) or not isinstance(name, str):
        raise TypeError("raw_kernel: expected the text of the source, and the kernel's name")
    text = source.removeprefix("\ufeff")

    def kernel(
        *args: Any, grid: Sizes, block: Sizes, shared: int = 0, device: Device | str | None = None
    ) -> Any:
        return _call(text, name, args, grid, block, shared, device)

    return kernel
