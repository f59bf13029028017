"""Moving vectors: between lanes, and to and from memory. A mask of None means every lane."""

from collections.abc import Callable, Iterator, Sequence

from adjoin_cpu.ir import BOOL, I32, I64, VOID, Function, Int, Type, Value
from adjoin_cpu.target import Target

Mask = Value | None


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """The chosen lanes of `a` and `b` laid end to end."""
    return a.code.pure(a.type.times(len(lanes)), "shufflevector {}, {}, {}", a, b, a.code.vector(I32, lanes))


def lane(x: Value, index: Int) -> Value:
    return x.code.pure(x.type.times(1), "extractelement {}, {}", x, x.code.value(index))


def splat(x: Value, lanes: int) -> Value:
    """`x` in every lane, unless it is a vector already."""
    if x.type.lanes == lanes:
        return x
    type = x.type.times(lanes)
    if not x.name.startswith("%"):
        return Value(x.code, type, f"splat ({x})")
    first = x.code.pure(type, f"insertelement {type} poison, {{}}, i64 0", x)
    return x.code.pure(type, f"shufflevector {{}}, {type} poison, {I32.times(lanes)} zeroinitializer", first)


def ramp(code: Function, start: Int, step: Int, lanes: int) -> Value:
    """`start`, `start + step`, and so on."""
    steps = code.vector(I64, range(lanes))
    if step != 1:
        steps *= splat(code.value(step), lanes)
    return steps if start == 0 else steps + splat(code.value(start), lanes)


def first_lanes(code: Function, count: Int, lanes: int) -> Value:
    """The mask of the first `count` lanes. `count` is positive, and may be more than there are."""
    if isinstance(count, int):
        return code.vector(BOOL, [index < count for index in range(lanes)])
    bits = code.binary("lshr", code.value(-1), 64 - code.minimum(count, lanes))
    type = BOOL.times(lanes)
    return code.pure(type, f"bitcast {{}} to {type}", code.convert("trunc", bits, Type(f"i{lanes}")))


def lane_bits(mask: Value) -> Value:
    """A mask as an integer, with the first lane in the lowest bit."""
    bits = Type(f"i{mask.type.lanes}")
    return mask.code.pure(bits, f"bitcast {{}} to {bits}", mask)


def all_lanes(condition: Value, mask: Mask) -> Value:
    if mask is not None:
        condition = condition.code.select(mask, condition, 1)
    return lane_bits(condition).equals(-1)


def fold_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """The lanes combined pairwise into a scalar."""
    while (lanes := x.type.lanes) > 2:
        x = combine(shuffle(x, x, range(lanes // 2)), shuffle(x, x, range(lanes // 2, lanes)))
    return combine(lane(x, 0), lane(x, 1))


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square. Each round swaps the off-diagonal blocks of one size."""
    rows, size = list(rows), len(rows)
    for block in (1 << bit for bit in range(size.bit_length() - 1)):
        low = [size + i - block if i & block else i for i in range(size)]
        high = [index + block for index in low]
        for top in (i for i in range(size) if not i & block):
            a, b = rows[top], rows[top + block]
            rows[top], rows[top + block] = shuffle(a, b, low), shuffle(a, b, high)
    return rows


def read(type: Type, address: Value, mask: Mask) -> Value:
    """Consecutive elements at a pointer, or one at each of a vector of them. Other lanes are 0."""
    code = address.code
    if mask is None and address.type.lanes == 1:
        return code.read(type, address)
    name = "load" if address.type.lanes == 1 else "gather"
    arguments = address, code.value(type.size, I32), _explicit(code, mask, type), code.value(0, type)
    call = code.declare(type, f"llvm.masked.{name}.{type.suffix}.{address.type.suffix}", *arguments)
    return code.pure(type, call, *arguments)


def read_spaced(type: Type, first: Value, spacing: int, mask: Mask) -> Value:
    """Every `spacing`-th element, picked from the vectors that span them: much faster than a gather."""
    code, lanes = first.code, type.lanes
    lowest, span = min(0, spacing * (lanes - 1)), lanes << (abs(spacing) - 1).bit_length()
    picks = [index * spacing - lowest for index in range(lanes)]
    if mask is None and spacing > 1:
        mask = code.value(1, BOOL.times(lanes))  # the span reaches past the last element
    if mask is not None:
        spread = [picks.index(index) if index in picks else lanes for index in range(span)]
        mask = shuffle(mask, code.value(0, mask.type), spread)
    spanned = read(type.times(span), first + lowest * type.size, mask)
    return shuffle(spanned, spanned, picks)


def read_clamped(type: Type, address: Value, first: Value, low: Value, high: Value) -> Value:
    """The elements from number `first` on, with those at `low` and `high` in the place of any beyond them."""
    code, lanes, start = address.code, type.lanes, address + first * type.size
    result = code.variable(code.value(0, type))
    for at_edge in code.cases((first < low) | (first > high - (lanes - 1))):
        if not at_edge:
            result.set(read(type, start, None))
            continue
        places = ramp(code, first, 1, lanes)
        below, above = places < splat(low, lanes), places > splat(high, lanes)
        result.set(read(type, start, code.binary("xor", below | above, -1)))
        for beyond, edge in (below, low), (above, high):
            element = code.read(type.times(1), address + edge * type.size)
            result.set(code.select(beyond, splat(element, lanes), result.get()))
    return result.get()


def write(value: Value, address: Value, mask: Mask) -> None:
    """The reverse of `read`."""
    code, type = address.code, value.type
    if mask is None and address.type.lanes == 1:
        return code.store(value, address)
    if mask and address.type.lanes == 1 and mask.name == first_lanes(code, 1, type.lanes).name:
        # LLVM makes this a scalar store too, but a too wide one if `value` was truncated.
        return code.store(lane(value, 0), address)
    name = "store" if address.type.lanes == 1 else "scatter"
    arguments = value, address, code.value(type.size, I32), _explicit(code, mask, type)
    call = code.declare(VOID, f"llvm.masked.{name}.{type.suffix}.{address.type.suffix}", *arguments)
    return code.do(call.format(*arguments))


def write_spaced(value: Value, first: Value, spacing: int, mask: Mask) -> None:
    """The reverse of `read_spaced`, for a positive `spacing`. The elements in between are not touched."""
    code, lanes = first.code, value.type.lanes
    spread = [
        min(i // spacing, lanes) if i % spacing == 0 else lanes
        for i in range(lanes << (spacing - 1).bit_length())
    ]
    mask = _explicit(code, mask, value.type)
    write(shuffle(value, value, spread), first, shuffle(mask, code.value(0, mask.type), spread))


def _explicit(code: Function, mask: Mask, type: Type) -> Value:
    return mask or code.value(1, BOOL.times(type.lanes))


def partial(code: Function, target: Target, count: Int, lanes: int) -> Iterator[Mask]:
    """Yields the mask of the first `count` lanes; where masks are slow, also None in a branch for all."""
    if target.masks or isinstance(count, int):
        yield first_lanes(code, count, lanes)
    else:
        for some in code.cases(count < lanes):
            yield first_lanes(code, count, lanes) if some else None


def strips(
    code: Function, begin: Int, end: Int, lanes: int, whole: bool = False
) -> Iterator[tuple[Int, Mask]]:
    """Covers a range with vectors: yields their position and mask, inside each loop that it takes.

    `whole` promises that the length is a multiple of `lanes`. Only the rest gets a mask, since masked
    accesses stream from memory at half the speed.
    """
    length = end - begin
    rest = 0 if whole else length % lanes
    if end - rest != begin:
        with code.loop(begin, end - rest, lanes) as position:
            yield position, None
    if isinstance(rest, Value):
        with code.when(rest > 0):
            yield end - rest, first_lanes(code, rest, lanes)
    elif rest:
        yield end - rest, first_lanes(code, rest, lanes)
