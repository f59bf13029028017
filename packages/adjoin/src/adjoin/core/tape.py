"""The tape: what each result was made from, and the walk back along it."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import adjoin as aj
from adjoin.core.modes import modes, using
from adjoin.core.tensor import LEAF, Tensor
from adjoin.core.value import Value

if TYPE_CHECKING:
    import adjoin.ops.anomalies
    import adjoin.ops.joining
    from adjoin.core.op import Signature

Edge = Tensor | tuple["Entry", int]
"""Where a gradient goes: to a leaf, or to one result of an entry."""

_clock = itertools.count()

FREED = (
    "backward: this result's tape was freed by an earlier backward(); "
    "pass retain_graph=True to that call, or detach() what should take no gradient"
)
FROM_BACKWARD = "a result of backward() cannot be differentiated again; compute it with aj.grad instead"


class Entry:
    """One call on the tape. It refers to its operands' history and never to its results: no cycles."""

    __slots__ = ("edges", "failure", "order", "results")

    def __init__(self, edges: Sequence[Edge | None], results: int, failure: str | None = None) -> None:
        self.edges = edges
        self.results = results
        self.failure = failure
        """Why no gradient can pass through here, if none can."""
        self.order = next(_clock)

    def pull(self, cotangents: Sequence[Tensor | None], wanted: tuple[bool, ...]) -> dict[int, Tensor]:
        """The gradients of the `wanted` operands, by position."""
        raise NotImplementedError

    def free(self) -> None:
        self.edges, self.failure = (), FREED


def dead_end(failure: str) -> Edge:
    """The origin of tensors that raise when a gradient reaches them."""
    return Entry((), 1, failure), 0


class SavingEntry(Entry):
    __slots__ = ("recompute", "saved")
    saved: dict[int, Value]
    """What the derivative reads, by position in `inputs + outputs`."""
    recompute: Callable[[int, Tensor], dict[int, Value]] | None
    """Under `aj.checkpoint`: gives the rest of that, from the entry's order and one of its cotangents."""

    def operands(self, positions: Iterable[int], cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        """Tensors by position in `inputs + outputs + cotangents`. In grad mode they have their history."""
        saved, inputs = self.saved, len(self.edges)
        if self.recompute:
            saved = saved | self.recompute(self.order, next(g for g in cotangents if g is not None))
        known = inputs + self.results
        tensors: list[Any] = []
        for i in positions:
            if i >= known:
                tensors.append(cotangents[i - known])
                continue
            tensor = Tensor(saved[i])
            if modes.grad and tensor.dtype.is_float:
                tensor._origin = self.edges[i] if i < inputs else (self, i - inputs)
            tensors.append(tensor)
        return tensors

    def free(self) -> None:
        super().free()
        self.saved, self.recompute = {}, None


class OpEntry(SavingEntry):
    __slots__ = ("line", "signature")
    signature: "Signature"
    line: str | None
    """Under `aj.detect_nan`, where the user's code made the call."""

    def pull(self, cotangents: Sequence[Tensor | None], wanted: tuple[bool, ...]) -> dict[int, Tensor]:
        pullback = self.signature.pullback(wanted, tuple([g is not None for g in cotangents]))
        try:
            return dict(zip(pullback.gives, pullback(self.operands(pullback.reads, cotangents))))
        except FloatingPointError as error:
            if self.line:
                error.args = (f"{error}, for the forward call at {self.line}",)
            raise


def edge(tensor: Tensor) -> Edge | None:
    origin: Edge | None = tensor._origin
    return tensor if origin is LEAF else origin


def record(signature: "Signature", inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Puts a call on the tape. At least one input takes gradients."""
    if not signature.floats:
        return
    edges: list[Any] = []
    wanted, is_live = [], False
    for tensor in inputs:
        origin = tensor._origin
        edges.append(tensor if origin is LEAF else origin)
        wanted.append(origin is not None)
        is_live = is_live or (origin is not None and not (type(origin) is tuple and origin[0].failure))
    if not is_live:  # a running total of spent losses must not grow a tape
        newest = max(filter(None, edges), key=lambda e: e[0].order)
        for i in signature.floats:
            outputs[i]._origin = newest
        return
    entry = OpEntry(edges, len(outputs))
    entry.signature, entry.recompute = signature, None
    entry.line = aj.ops.anomalies.user_line() if modes.detect_nan else None
    tensors = [*inputs, *outputs]
    entry.saved = {i: tensors[i]._value for i in signature.saves(tuple(wanted))}
    for i in signature.floats:
        outputs[i]._origin = entry, i


def history(roots: Sequence[Edge | None], since: int = 0) -> list[Entry]:
    """The entries that `roots` were made from, oldest first, leaving out those older than `since`."""
    found: dict[Entry, None] = {}
    stack: list[Edge | None] = list(roots)
    while stack:
        e = stack.pop()
        if type(e) is tuple and e[0] not in found and e[0].order >= since:
            found[e[0]] = None
            stack.extend(e[0].edges)
    return sorted(found, key=lambda entry: entry.order)


def reaches_back(roots: Sequence[Edge | None], since: int) -> bool:
    """Whether `roots` were made from a leaf, or from an entry older than `since`."""
    edges = itertools.chain(roots, *[entry.edges for entry in history(roots, since)])
    return any(e[0].order < since if type(e) is tuple else e is not None for e in edges)


def now() -> int:
    """A time that every later entry comes after."""
    return next(_clock)


def backward(
    seeds: Sequence[tuple[Edge, Tensor]], targets: Collection[Edge] | None, retain: bool, since: int = 0
) -> dict[Edge, Tensor]:
    """Sends the cotangents in `seeds` back to `targets`, or to all leaves.

    The grad mode decides whether the results have a history of their own.
    """
    entries = history([root for root, _ in seeds], since)
    leading: set[Entry] = set()

    def is_wanted(e: Edge | None) -> bool:
        if e is None or targets is None:
            return e is not None
        return e in targets or (type(e) is tuple and e[0] in leading)

    for entry in entries:
        if entry.failure:
            raise RuntimeError(entry.failure)
        if any(map(is_wanted, entry.edges)):
            leading.add(entry)

    pending: dict[Edge, list[Tensor]] = {}
    found: dict[Edge, Tensor] = {}

    def send(e: Edge, gradient: Tensor) -> None:
        terms = pending.setdefault(e, [])
        terms.append(gradient)
        # A trace sums all terms at once, so that gradients of disjoint slices can become one concat.
        if len(terms) > 1 and modes.tracer is None:
            terms[:] = [aj.ops.joining.accumulate(*terms)]

    def collect(e: Edge) -> Tensor | None:
        terms = pending.pop(e, None)
        if terms is None:
            return None
        total = terms[0] if len(terms) == 1 else aj.ops.joining.accumulate(*terms)
        if type(e) is not tuple if targets is None else e in targets:
            found[e] = total
        return total

    with using(autocast=None, recomputed={}):
        for root, gradient in seeds:
            send(root, gradient)
        while entries:
            entry = entries.pop()
            if entry not in leading:
                continue
            cotangents = [collect((entry, i)) for i in range(entry.results)]
            if any(g is not None for g in cotangents):
                edges: Sequence[Any] = entry.edges
                for i, gradient in entry.pull(cotangents, tuple(map(is_wanted, edges))).items():
                    send(edges[i], gradient)
            if not retain:
                entry.free()
        for e in list(pending):
            collect(e)
    return found


def pull_back(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For gradient rules: calls `function` again, and gives the gradients of `inputs` through it."""
    leaves = [Tensor(tensor._value) for tensor in inputs]
    for leaf in leaves:
        leaf._origin = LEAF if leaf.dtype.is_float else None
    with using(grad=True):
        roots = [edge(out) for out in function(*leaves)]
    seeds = [(root, g) for root, g in zip(roots, cotangents) if root is not None and g is not None]
    found = backward(seeds, None, retain=False)
    return [found.get(leaf) for leaf in leaves]
