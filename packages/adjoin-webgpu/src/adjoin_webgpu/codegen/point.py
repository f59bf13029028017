"""Evaluating a kernel's expressions at one point."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from adjoin.backend import Access, DType, Expr, Integers, Kernel, Store, dtypes, walk
from adjoin_webgpu.codegen import scalars
from adjoin_webgpu.codegen.code import Code, Shader


class KernelCode(Code):
    def __init__(self, kernel: Kernel, generic: bool) -> None:
        super().__init__(kernel.buffers, generic)
        self.kernel, self.integers = kernel, Integers(kernel)

    def held(self, node: Expr) -> DType:
        """The type of the variable that holds `node`. An int64 has one word only if its range proves it."""
        return dtypes.int32 if self.integers.is_small(node) else node.dtype

    def shader(self, groups: int) -> Shader:
        counted = max(math.prod(self.kernel.parallel), math.prod(self.kernel.reduced))
        return self.finish(groups, self.integers.extents())._replace(counted=counted)


@dataclass
class Point:
    """Emits each expression once."""

    code: KernelCode
    positions: Mapping[int, str]
    known: dict[Expr, str] = field(default_factory=dict)

    def moved(self, positions: Mapping[int, str]) -> "Point":
        """Another point. It shares what this one knows, which must be constant along the axes that move."""
        return Point(self.code, {**self.positions, **positions}, dict(self.known))

    def value(self, root: Expr) -> str:
        for node in walk([root], self.known.__contains__):
            if node not in self.known:
                self.known[node] = self._evaluate(node)
        return self.known[root]

    def stored(self, store: Store) -> str:
        """The value of `store`, as memory holds it."""
        return scalars.convert(self.value(store.value), self.code.held(store.value), store.value.dtype)

    def prepare(self, roots: Iterable[Expr], axes: Iterable[int]) -> None:
        """Evaluates all under `roots` that is constant along `axes`, ahead of moves along them."""
        moving = frozenset(axes)
        for node in walk(roots, self.known.__contains__):
            if not self.code.kernel.axes[node] & moving:
                self.value(node)

    def address(self, access: Access) -> str:
        *strides, offset = self.code.strides(access)
        return " + ".join([offset, *(f"{self.positions[i]} * {s}" for i, s in enumerate(strides) if s)])

    def store(self, stores: Iterable[Store], *conditions: str | None) -> None:
        """All values come first, since a load must not see what is stored over it."""
        values = {store: self.stored(store) for store in stores}
        with self.code.when(*conditions):
            for (access, _), value in values.items():
                self.code.store(access.buffer, self.address(access), value)

    def _evaluate(self, node: Expr) -> str:
        code, dtype = self.code, self.code.held(node)
        if node.op == "const":
            small = code.integers.is_small(node)
            return (
                f"bitcast<i32>({code.count(node.attr)})"
                if small
                else code.let(code.constant(node.attr, dtype))
            )
        if node.op == "axis":
            return code.let(scalars.convert(self.positions[node.attr], dtypes.uint32, dtype))
        args = [(self.known[arg], code.held(arg)) for arg in node.args]
        if node.op == "load":
            shifts = [scalars.convert(x, held, dtypes.uint32) for x, held in args]
            return code.load(node.attr.buffer, " + ".join([self.address(node.attr), *shifts]))
        if node.op == "cast":
            return code.let(scalars.convert(*args[0], dtype))
        # Work on int64 takes one word only where all its operands and its result have one.
        narrow = node.op != "bitcast" and dtypes.int64 not in (dtype, *(held for _, held in args))
        operands = [
            x if narrow else scalars.convert(x, held, arg.dtype) for (x, held), arg in zip(args, node.args)
        ]
        source = args[-1][1] if narrow else node.args[-1].dtype
        result = scalars.formula(node.op, node.dtype, source, operands)
        return code.let(result if narrow else scalars.convert(result, node.dtype, dtype))
