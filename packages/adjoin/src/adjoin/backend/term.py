"""Writing expressions with Python's operators."""

from adjoin.backend.expr import Expr, call, cast, const
from adjoin.core.dtypes import DType


class Term:
    """An expression with Python's operators. Numbers take its dtype."""

    def __init__(self, expr: Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    def like(self, value: "Term | float") -> "Term":
        return value if isinstance(value, Term) else Term(const(value, self.dtype))

    def op(self, name: str, *others: "Term | float") -> "Term":
        return Term(call(name, self.expr, *(self.like(other).expr for other in others)))

    def to(self, dtype: DType) -> "Term":
        return Term(cast(self.expr, dtype))

    def view(self, dtype: DType) -> "Term":
        return Term(Expr("bitcast", dtype, (self.expr,)))

    def unless(self, condition: "Term", value: "Term | float") -> "Term":
        """`value` where `condition` holds, and this term elsewhere."""
        return Term(call("where", condition.expr, self.like(value).expr, self.expr))

    def __add__(self, other: "Term | float") -> "Term":
        return self.op("add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.op("sub", other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self.op("mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.op("div", other)

    def __lt__(self, other: "Term | float") -> "Term":
        return self.op("lt", other)

    def __gt__(self, other: "Term | float") -> "Term":
        return self.like(other) < self

    def __and__(self, other: "Term") -> "Term":
        return self.op("and", other)

    def __or__(self, other: "Term") -> "Term":
        return self.op("or", other)

    def __abs__(self) -> "Term":
        return self.op("abs")
