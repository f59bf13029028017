"""The contract between core and a device. A backend imports nothing else from adjoin."""

from adjoin.backend.approx import approximate, approximate_mostly
from adjoin.backend.base import VERSION, Backend, Memory, NoRoomError, Reduction, Run
from adjoin.backend.cache import DiskCache
from adjoin.backend.expr import (
    COMPARISONS,
    MATH,
    REDUCTIONS,
    Expr,
    call,
    cast,
    const,
    identity,
    rewrite,
    walk,
)
from adjoin.backend.graph import Graph, Node, Value, activations
from adjoin.backend.host import OnHost
from adjoin.backend.integers import Integers
from adjoin.backend.kernel import ALIGNMENT, Access, Kernel, Scatter, Store, Sweep
from adjoin.backend.matrices import Matrices, Side, as_sum
from adjoin.backend.pool import Finalized, Ledger, Pool
from adjoin.backend.program import Buffer, External, Operand, Program, Ref, Step, Strides, Work
from adjoin.backend.raw import RawLaunch
from adjoin.backend.sharing import HOST, Sharing
from adjoin.backend.term import Term
from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.errors import UnsupportedError

__all__ = [
    "ALIGNMENT", "COMPARISONS", "HOST", "MATH", "REDUCTIONS", "VERSION", "Access", "Backend", "Buffer",
    "DType", "DiskCache", "Expr", "External", "Finalized", "Graph", "Integers", "Kernel", "Ledger",
    "Matrices", "Memory", "NoRoomError", "Node", "OnHost", "Operand", "Pool", "Program", "RawLaunch",
    "Reduction", "Ref", "Run", "Scatter", "Sharing", "Side", "Step", "Store", "Strides", "Sweep", "Term",
    "UnsupportedError", "Value", "Work", "activations", "approximate", "approximate_mostly", "as_sum", "call",
    "cast", "const", "dtypes", "identity", "rewrite", "walk",
]  # fmt: skip
