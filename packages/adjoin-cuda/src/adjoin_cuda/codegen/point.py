"""Evaluating a kernel's expressions at one point, or at a few neighbours along one axis."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from adjoin.backend import (
    ALIGNMENT,
    REDUCTIONS,
    Access,
    DType,
    Expr,
    Integers,
    Kernel,
    Store,
    const,
    dtypes,
    walk,
)
from adjoin_cuda.codegen import scalars
from adjoin_cuda.codegen.code import Code


def is_aligned(access: Access, axis: int, width: int, dtype: DType, divisor: int = 0) -> bool:
    """Whether each run of `width` elements along `axis` may move as a `Pack`.

    `divisor` divides whatever else is added to the address.
    """
    step = min(width, ALIGNMENT // dtype.itemsize)
    others = [stride for other, stride in enumerate(access.strides) if other != axis]
    return access.strides[axis] == 1 and all(n % step == 0 for n in (access.offset, divisor, *others))


def pack_type(dtype: DType, width: int) -> str:
    return f"Pack<{scalars.ctype(dtype)}, {width}>"


def _power_in_sigmoid(node: Expr) -> Expr | None:
    """The `exp` in a float32 `1 / (1 + exp(x))`, whose division needs none of the usual care."""
    one = const(1, dtypes.float32) if node.op == "div" else None
    if one is None or node.args[0] is not one or node.args[1].op != "add" or one not in node.args[1].args:
        return None
    return next((term for term in node.args[1].args if term.op == "exp"), None)


@dataclass
class Point:
    """Emits each expression once, as one variable, or as `width` of them if it varies along `axis`."""

    code: Code
    kernel: Kernel
    integers: Integers
    positions: Mapping[int, str]
    axis: int
    width: int
    trusting: bool = False
    """Whether to take all runs of neighbours as aligned, and to note in `misaligned` those that are not."""
    misaligned: list[Access] = field(default_factory=list)
    parent: "Point | None" = None
    own: frozenset[int] = frozenset()
    """The axes along which it has moved from `parent`, which evaluates all that is constant along them."""
    known: dict[Expr, list[str]] = field(default_factory=dict)

    def moved(self, positions: Mapping[int, str]) -> "Point":
        merged = {**self.positions, **positions}
        return replace(self, positions=merged, parent=self, own=frozenset(positions), known={})

    def dtype(self, node: Expr) -> DType:
        """The type of the variables that hold `node`."""
        return dtypes.int32 if self.integers.is_small(node) else node.dtype

    def values(self, root: Expr) -> list[str]:
        """The variables that hold `root`: `width` of them, or one."""
        for node in walk([root], lambda node: node in self._home(node).known):
            home = self._home(node)
            if node not in home.known:
                home.known[node] = home._evaluate(node)
        return self._home(root).known[root]

    def each(self, node: Expr) -> list[str]:
        """The variable that holds `node` for each of the `width` neighbours."""
        values = self.values(node)
        return values * (self.width // len(values))

    def prepare(self, roots: Iterable[Expr], axes: frozenset[int]) -> None:
        """Evaluates all under `roots` that is constant along `axes`, ahead of a loop over them."""
        for node in walk(roots, self.known.__contains__):
            if not self.kernel.axes[node] & axes:
                self.values(node)

    def start_loads(self, roots: Iterable[Expr]) -> None:
        """Emits the loads under `roots` that wait for no reduction, so that they are in flight together."""
        waiting: set[Expr] = set()
        for node in walk(roots, lambda node: node.op in REDUCTIONS):
            if node.op in REDUCTIONS or waiting.intersection(node.args):
                waiting.add(node)
            elif node.op == "load":
                self.values(node)

    def store(self, store: Store) -> None:
        access, dtype = store.access, store.value.dtype
        values = self.each(store.value)
        if self.width == 1 or not access.strides[self.axis]:
            self.code.add(f"*({self.address(access)}) = {values[0]};")
        elif self._packs(access, dtype):
            items = ", ".join(values)
            self.code.add(
                f"store_pack({self.address(access)}, {pack_type(dtype, self.width)}{{{{{items}}}}});"
            )
        else:
            for element, value in zip(self._elements(access, ["0"] * self.width), values):
                self.code.add(f"{element} = {value};")

    def _home(self, node: Expr) -> "Point":
        return self if self.parent is None or self.kernel.axes[node] & self.own else self.parent

    def _varies(self, node: Expr) -> bool:
        return self.width > 1 and self.axis in self.kernel.axes[node]

    def _evaluate(self, node: Expr) -> list[str]:
        dtype, count = self.dtype(node), self.width if self._varies(node) else 1
        if node.op == "const":
            return [self.code.number(node.attr, dtype)]
        if node.op == "axis":
            return [self.code.let(dtype, f"{self.positions[node.attr]} + {i}") for i in range(count)]
        args = [self._home(arg).known[arg] for arg in node.args]
        args = [values * (count // len(values)) for values in args]
        if node.op == "load":
            return self._load(node, args[0] if args else ["0"] * count)
        if node.op == "cast" and dtype is dtypes.bfloat16 and count % 2 == 0:
            both = zip(args[0][::2], args[0][1::2])
            pairs = [self.code.let("u32", f"pair_to_bfloat16({low}, {high})") for low, high in both]
            return [f"u16({pair}{shift})" for pair in pairs for shift in ("", " >> 16")]
        if power := _power_in_sigmoid(node):
            return [self.code.let(dtype, f"inverse_of_one_plus({x})") for x in self.values(power)]
        return [self.code.let(dtype, self._formula(node, list(operands))) for operands in zip(*args)]

    def _formula(self, node: Expr, args: list[str]) -> str:
        source = node.args[-1].dtype
        if node.op == "cast":
            return scalars.convert(args[0], source, node.dtype)
        if node.op == "bitcast":
            return f"bitcast<{scalars.ctype(node.dtype)}, {scalars.ctype(source)}>({args[0]})"
        if source is dtypes.uint64 and self.code.generic:  # knowing this much halves a random number's work
            for i, arg in enumerate(node.args):
                if arg.op == "const" and node.op == "shr" and i == 1 and arg.attr == 32:
                    args[i] = "32"
                elif arg.op == "const" and node.op == "mul" and arg.attr < 2**32:
                    args[i] = f"u32({args[i]})"
        if source is dtypes.int64:
            if all(self.dtype(x) is not dtypes.int64 for x in (node, *node.args)):
                source = dtypes.int32
            else:
                args = [f"i64({x})" if self.integers.is_small(arg) else x for x, arg in zip(args, node.args)]
        return scalars.apply(node.op, source, args)

    def _load(self, node: Expr, shifts: list[str]) -> list[str]:
        access = node.attr
        if len(shifts) > 1 and not any(map(self._varies, node.args)):
            divisor = self.integers.divisors[node.args[0]] if node.args else 0
            if self._packs(access, node.dtype, divisor):
                function = f"load_pack<{scalars.ctype(node.dtype)}, {self.width}>"
                name = self.code.let("auto", f"{function}({self.address(access)} + {shifts[0]})")
                return [f"{name}.at[{i}]" for i in range(self.width)]
        return [self.code.let(node.dtype, element) for element in self._elements(access, shifts)]

    def _packs(self, access: Access, dtype: DType, divisor: int = 0) -> bool:
        aligned = is_aligned(access, self.axis, self.width, dtype, divisor)
        if self.trusting and access.strides[self.axis] == 1 and not aligned:
            self.misaligned.append(access)
            return True
        return aligned

    def address(self, access: Access) -> str:
        *strides, offset = self.code.strides(access)
        terms = [offset, *(f"{self.positions[i]} * {s}" for i, s in enumerate(strides) if access.strides[i])]
        return f"a.p{access.buffer} + ({' + '.join(terms)})"

    def _elements(self, access: Access, shifts: list[str]) -> list[str]:
        first = self.code.let("auto", self.address(access))
        stride = self.code.strides(access)[self.axis] if len(shifts) > 1 else "0"
        return [f"({first} + {i} * {stride})[{shift}]" for i, shift in enumerate(shifts)]
