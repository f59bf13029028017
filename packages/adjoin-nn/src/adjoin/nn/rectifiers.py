"""The relatives of `ReLU`. Each is a function in `functional`, and ignores `inplace` as `ReLU` does."""

from adjoin import DType, Tensor
from adjoin.nn import functional as F
from adjoin.nn import init
from adjoin.nn.activations import Activation
from adjoin.nn.layer import Where, blank, initialize
from adjoin.nn.module import Module


class LeakyReLU(Module):
    """`x` where it is positive, else `negative_slope * x`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}"


class PReLU(Module):
    """`LeakyReLU` with one learned slope, or one for each channel. They start at `init`."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Where = None, dtype: DType | None = None
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = blank(num_parameters, device, dtype)
        initialize(self)

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


class Hardtanh(Module):
    """`x`, kept between two bounds."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Tensor) -> Tensor:
        return F.hardtanh(x, self.min_val, self.max_val)


class ELU(Module):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, a smooth `ReLU`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x, self.beta, self.threshold)


class GLU(Module):
    """The first half of the input along `axis`, times the sigmoid of the second half."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return F.glu(x, self.axis)


class ReLU6(Activation):
    """`x`, kept between 0 and 6."""

    def forward(self, x: Tensor) -> Tensor:
        return F.relu6(x)


class Hardsigmoid(Activation):
    """0 up to -3, 1 from 3 on, and a straight line between."""

    def forward(self, x: Tensor) -> Tensor:
        return F.hardsigmoid(x)


class Hardswish(Activation):
    """`x * hardsigmoid(x)`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.hardswish(x)


class SELU(Activation):
    """`ELU`, scaled so that a deep network's activations stay standardised."""

    def forward(self, x: Tensor) -> Tensor:
        return F.selu(x)


class Mish(Activation):
    """`x * tanh(softplus(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.mish(x)


class LogSigmoid(Activation):
    """The logarithm of the sigmoid."""

    def forward(self, x: Tensor) -> Tensor:
        return F.logsigmoid(x)
