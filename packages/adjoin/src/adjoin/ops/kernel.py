"""A Python function of scalars as an elementwise op."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from adjoin.backend import Expr, cast
from adjoin.core import dtypes
from adjoin.core.caches import BoundedCache
from adjoin.core.dtypes import number_key
from adjoin.core.errors import DeviceError
from adjoin.core.graph import Attrs
from adjoin.core.numbers import PYTHON_NUMBERS, as_data, is_passing
from adjoin.core.tensor import Tensor
from adjoin.ops.formula import Formula, Rule, argument, pointwise, with_rule
from adjoin.ops.scalar import Scalar, context, explore, result_type, to_expr


class Traced(NamedTuple):
    attrs: Attrs
    several: bool


class Elementwise:
    """A function of scalars that also takes tensors. See `aj.kernel`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.name = function.__name__.strip("_")
        self.function = function
        self.only_converts_numbers = False
        """Whether a 0-d tensor of the other operands' dtype can stand for any number."""
        self._rule: Rule | None = None
        self._traced: BoundedCache[Traced] = BoundedCache(1024)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def __reduce__(self) -> str:
        return self.function.__qualname__

    def derivative(self, rule: Rule) -> Rule:
        """Replaces the derived derivative of a kernel with one result.

        `rule(t, out, *args)` gives what `out` changes by when an argument changes by `t`: a tuple with an
        entry for each argument, or one value if there is one argument.
        """
        self._rule = rule
        self._traced.clear()
        return rule

    @overload
    def __call__(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor: ...
    @overload
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = self._positional(args, kwargs)
        tensors = []
        key: list[Hashable] = []
        for arg in args:
            if isinstance(arg, Tensor):
                tensors.append(arg)
                key.append(arg._value.spec.dtype)
            elif isinstance(arg, Scalar):
                return self._on_scalars(args)
            else:
                key.append(number_key(arg if type(arg) in PYTHON_NUMBERS else self._plain(arg)))
        if not tensors:
            if context.decided is None:
                raise TypeError(
                    f"{self.name}: at least one operand must be a tensor; make one with aj.asarray"
                )
            return self._on_scalars(args)
        form = tuple(key)
        if self.only_converts_numbers and form not in self._traced and (sent := self._sent(form, args)):
            with contextlib.suppress(TypeError, ValueError, DeviceError):  # an error shall show the numbers
                return self(*sent)
        attrs, several = self._find(form, args)
        results = pointwise.apply(tensors, attrs)
        return tuple(results) if several else results[0]

    def all(self, *args: Any) -> tuple[Tensor, ...]:
        """A call, typed for kernels with several results."""
        return tuple(self(*args))

    def gradients(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> list[Any]:
        """For gradient rules: the gradients of `inputs`, through an earlier call that gave `results`."""
        attrs, _ = self._find(tuple([x.dtype for x in inputs]), inputs)
        signature = pointwise.signature([x._value.spec.plain() for x in inputs], attrs)
        pullback = signature.pullback((True,) * len(inputs), tuple(g is not None for g in cotangents))
        known: list[Any] = [*inputs, *results, *cotangents]
        found = dict(zip(pullback.gives, pullback([known[i] for i in pullback.reads])))
        return [found.get(i) for i in range(len(inputs))]

    def _find(self, key: Hashable, args: Sequence[Any]) -> Traced:
        return self._traced.get(key) or self._traced.store(key, self._trace(args))

    def _sent(self, form: Hashable, args: Sequence[Any]) -> list[Any] | None:
        """`args` with tensors for their numbers, if those are passing."""
        typed = [x for x in args if isinstance(x, Tensor) and x.dtype is not dtypes.bool]
        numbers = [i for i, x in enumerate(args) if x is not None and not isinstance(x, Tensor)]
        if numbers and len({x.dtype for x in typed}) == 1 and is_passing((self, form), len(self._traced)):
            data = {i: as_data(self._plain(args[i]), typed[0].dtype, typed[0].device) for i in numbers}
            if all(x is not None for x in data.values()):
                return [data.get(i, arg) for i, arg in enumerate(args)]
        return None

    def _positional(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"{self.name}: a kernel cannot have keyword-only parameters")
        return bound.args

    def _plain(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError(
            f"{self.name}: operands must be tensors or numbers, not {type(value).__name__}; "
            "convert it with aj.asarray"
        )

    def _on_scalars(self, args: Sequence[Any]) -> Any:
        if any(isinstance(arg, Tensor) for arg in args):
            raise TypeError(f"{self.name}: a kernel cannot read a tensor from outside; make it an argument")
        result = explore(self.function, [arg.item() if isinstance(arg, np.generic) else arg for arg in args])
        if self._rule is None or not isinstance(result, Scalar) or not result.dtype.is_float:
            return result
        return Scalar(with_rule(result.expr, [to_expr(arg, result.dtype) for arg in args], self._rule))

    def _trace(self, args: Sequence[Any]) -> Traced:
        given = [arg.dtype for arg in args if isinstance(arg, Tensor)]
        scalars = iter([Scalar(cast(argument(i, dtype), dtype.wide)) for i, dtype in enumerate(given)])
        floats = [dtype for dtype in given if dtype.is_float]
        storage = functools.reduce(dtypes.promote, floats) if floats else dtypes.float32
        before, context.float_type = context.float_type, storage.wide
        try:
            result = self._on_scalars([next(scalars) if isinstance(arg, Tensor) else arg for arg in args])
            exprs = [to_expr(value) for value in (result if isinstance(result, tuple) else [result])]
        except (TypeError, ValueError, OverflowError) as error:
            operands = ", ".join(repr(arg._value.spec if isinstance(arg, Tensor) else arg) for arg in args)
            raise type(error)(f"{self.name}({operands}): {error}").with_traceback(
                error.__traceback__
            ) from None
        finally:
            context.float_type = before
        results = tuple(cast(expr, storage) if expr.dtype is storage.wide else expr for expr in exprs)
        return Traced({"formula": Formula(self.name, results)}, isinstance(result, tuple))


def builtin(function: Callable[..., Any]) -> Elementwise:
    """`aj.kernel` for functions that read nothing that can change, which saves looking at every call."""
    return Elementwise(function)


def promoted(args: Sequence[Any], floating: bool = False) -> list[Expr]:
    """Scalars and numbers as expressions of their common type, a floating-point one if asked."""
    dtype = result_type([*args, 1.0] if floating else args)
    return [to_expr(arg, dtype) for arg in args]
