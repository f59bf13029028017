"""What layers with parameters share."""

import adjoin as aj
from adjoin import Device, DType
from adjoin.nn import init
from adjoin.nn.module import Module
from adjoin.nn.parameter import Parameter

Where = Device | str | None


def blank(shape: int | tuple[int, ...], device: Where, dtype: DType | None) -> Parameter:
    """A parameter of zeros."""
    return Parameter(aj.zeros(shape, dtype=dtype, device=device))


def initialize(layer: Module) -> None:
    """The second half of building a layer, which `nn.zero_init` skips."""
    if init.is_wanted():
        layer.reset_parameters()
