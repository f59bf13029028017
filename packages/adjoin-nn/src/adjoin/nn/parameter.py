"""Parameters."""

from typing import Any

import adjoin as aj
from adjoin import Tensor
from adjoin.core.modes import is_tracing
from adjoin.core.tensor import require_tensors


class Parameter(Tensor):
    """A tensor that a module owns and an optimizer trains. Assignment keeps it the same object."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        require_tensors("Parameter", data)
        _refuse_tracing()
        super().__init__(data._value)
        self._is_state, self.requires_grad = True, requires_grad

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        _refuse_tracing()
        return super().__deepcopy__(memo)


def _refuse_tracing() -> None:
    if is_tracing():
        raise aj.TraceError(
            "a compiled function cannot create parameters; build or deepcopy the model outside it, and "
            "update a copy inside with `target.load_state_dict(model.state_dict())`"
        )
