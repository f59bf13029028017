"""The positions that sort rows. A few are found by insertion, short rows by counting, the rest by radix."""

from collections.abc import Callable
from typing import NamedTuple

from adjoin.backend import DType, dtypes
from adjoin_cpu import vectors
from adjoin_cpu.arithmetic import cast, from_memory, memory_type
from adjoin_cpu.ir import BOOL, I32, I64, Int, Type, Value, Variable, ceil_div, round_up
from adjoin_cpu.launch import KernelCode, Launch
from adjoin_cpu.schedule import ENOUGH_TASKS, TASK_CYCLES
from adjoin_cpu.target import CACHE_LINE, Target

MAX_LENGTH = 2**31 - 1
_FEW = 64
_SHORT = 128
_LONG = 4096
"""From this length on, wider digits are worth their larger table of counts."""


class Sort(NamedTuple):
    """The first `kept` positions for each row of a contiguous array. Ties keep their order."""

    dtype: DType
    rows: int
    length: int
    kept: int
    descending: bool

    @property
    def key(self) -> Type:
        return I64 if self.dtype.itemsize == 8 else I32

    @property
    def rows_in_task(self) -> int:
        return max(ceil_div(self.rows, ENOUGH_TASKS), TASK_CYCLES // (20 * self.length), 1)

    @property
    def list_bytes(self) -> int:
        """Of a row's keys, with room to write whole vectors. A task has two such lists, and two of places."""
        return round_up(self.length, CACHE_LINE) * self.key.size + CACHE_LINE

    @property
    def workspace(self) -> int:
        return ceil_div(self.rows, self.rows_in_task) * 4 * self.list_bytes


def launch(sort: Sort, target: Target) -> Launch:
    code, lanes = KernelCode(target, 3, generic=True), target.lanes
    ((top, bottom),) = code.task_box((sort.rows,), (sort.rows_in_task,), (0,))
    source, result, workspace = code.buffers
    length, count, room = (code.value(code.number(n)) for n in (sort.length, sort.kept, sort.list_bytes))
    lists = [workspace + (top // code.number(sort.rows_in_task) * 4 + index) * room for index in range(4)]
    flipped = vectors.splat(code.read(sort.key, code.table([-sort.descending])), lanes)

    with code.loop(top, bottom) as row:
        for at, mask in vectors.strips(code, 0, length, lanes):
            address = source + (length * row + at) * sort.dtype.itemsize
            keys = _keys(vectors.read(memory_type(sort.dtype).times(lanes), address, mask), sort)
            keys = code.binary("xor", keys, flipped)
            code.store(code.select(mask, keys, -1) if mask else keys, lists[0] + at * sort.key.size)
        places = result + count * row * 8
        if sort.kept <= min(_FEW, sort.length // 8):
            _by_insertion(code, sort.key, code.pin(lists[0]), lists[1], length, places, count)
        elif sort.length <= _SHORT:
            _by_rank(code, sort.key, code.pin(lists[0]), length, places, count)
        else:
            _by_digits(code, sort, lists, length, places, count)
    return code.launch()


def _keys(stored: Value, sort: Sort) -> Value:
    """Unsigned integers in the order of the values. All NaN are the largest, and both zeros are one."""
    code, dtype, sign = stored.code, sort.dtype, -(1 << 8 * sort.key.size - 1)
    if not dtype.is_float:
        wide = cast(from_memory(stored, dtype), dtype, dtypes.int64 if sort.key is I64 else dtypes.int32)
        return code.binary("xor", wide, sign) if dtype.kind == "int" else wide
    x = cast(stored, dtype, dtype.wide)
    bits = code.convert("bitcast", code.binary("fadd", x, 0), sort.key)
    keys = code.binary("xor", bits, code.binary("ashr", bits, 8 * sort.key.size - 1) | sign)
    return code.select(code.compare("fcmp ord", x, x), keys, -1)


def _by_insertion(
    code: KernelCode, key: Type, keys: Value, best: Value, length: Value, places: Value, count: Value
) -> None:
    """Keeps the `best` keys so far in order. Most vectors have none to add."""
    lanes, worst = code.target.lanes, best + (count - 1) * key.size
    with code.loop(0, length, lanes) as first:
        vector = code.read(key.times(lanes), keys + first * key.size)
        better = code.compare("icmp ult", vector, vectors.splat(code.load(key, worst), lanes))
        with (
            code.when(vectors.lane_bits(better).differs(0) | (count > first)),
            code.loop(first, code.minimum(first + lanes, length)) as index,
        ):
            own = code.read(key, keys + index * key.size)
            with code.when(code.compare("icmp ult", own, code.load(key, worst)) | (count > index)):
                gap = _make_room(own, best, I64, places, code.minimum(index, count - 1))
                code.store(own, best + gap * key.size)
                code.store(index, places + gap * 8)


def _by_rank(code: KernelCode, key: Type, keys: Value, length: Value, places: Value, count: Value) -> None:
    """Each lane counts the keys that go before its own."""
    lanes = code.target.lanes
    with code.loop(0, length, lanes) as first:
        own, ranks = (
            code.read(key.times(lanes), keys + first * key.size),
            code.variable(code.value(0, I32.times(lanes))),
        )
        indices = code.convert("trunc", vectors.ramp(code, first, 1, lanes), I32)
        with code.loop(0, length) as index:
            other = vectors.splat(code.read(key, keys + index * key.size), lanes)
            earlier = indices > vectors.splat(code.convert("trunc", code.value(index), I32), lanes)
            before = code.compare("icmp ult", other, own) | (other.equals(own) & earlier)
            ranks.set(code.select(before, ranks.get() + 1, ranks.get()))
        code.store(ranks.get(), code.scratch + CACHE_LINE)
        with code.loop(0, code.minimum(length - first, lanes)) as lane:
            rank = code.convert("zext", code.load(I32, code.scratch + CACHE_LINE + lane * 4), I64)
            code.store(first + lane, code.select(rank < count, places + rank * 8, code.scratch + 8))


def _by_digits(
    code: KernelCode, sort: Sort, lists: list[Value], length: Value, places: Value, count: Value
) -> None:
    """Wide keys are first sorted by their top digits alone, which mostly leaves few out of order."""
    key, bits = sort.key, 11 if sort.length >= _LONG else 8
    current = [code.variable(address) for address in lists]
    if sort.kept <= sort.length // 4:
        length = _shortlist(code, key, lists[0], lists[1], length, count, code.number(bits))
    else:
        with code.loop(0, length) as index:
            code.store(code.convert("trunc", code.value(index), I32), lists[1] + index * 4)
    lowest, end = code.variable(0), code.value(8 * key.size)
    if key is I64:
        end = _bits_that_differ(code.pin(lists[0]), length)
        telling = sort.length.bit_length() + (12 if sort.dtype.is_float else 2)  # exponents tell little
        lowest.set(end - code.minimum(end, code.number(round_up(telling, bits))))
    with code.forever() as done:
        with code.loop(lowest.get(), end, code.number(bits)) as shift:
            _by_digit(code, key, current, length, code.value(shift), code.number(1 << bits))
        code.leave(done, lowest.get().equals(0))
        _try_insertion(key, current[0].get(), current[1].get(), length, done)
        lowest.set(0)
    order = current[1].get()
    with code.loop(0, count) as index:
        code.store(code.convert("zext", code.read(I32, order + index * 4), I64), places + index * 8)


def _shortlist(
    code: KernelCode, key: Type, keys: Value, order: Value, length: Value, count: Value, bits: Int
) -> Value:
    """Drops the keys whose top digit shows that they are not among the first `count`. Gives how many stay."""
    counts = code.scratch + CACHE_LINE

    def digit(own: Value) -> Value:
        return code.binary("lshr", code.convert("zext", own, I64), 8 * key.size - bits)

    digits = code.binary("shl", code.value(1), bits)
    _count_digits(counts, digits, length, lambda index: digit(code.load(key, keys + index * key.size)))
    end, enough, kept = code.variable(0), code.variable(0), code.variable(0)
    with code.forever() as found:
        enough.set(enough.get() + code.convert("zext", code.load(I32, counts + end.get() * 4), I64))
        end.set(end.get() + 1)
        code.leave(found, enough.get() > count - 1)
    with code.loop(0, length) as index:
        own = code.load(key, keys + index * key.size)
        code.store(own, keys + kept.get() * key.size)
        code.store(code.convert("trunc", code.value(index), I32), order + kept.get() * 4)
        kept.set(kept.get() + code.convert("zext", digit(own) < end.get(), I64))
    return kept.get()


def _count_digits(counts: Value, digits: Int, length: Value, digit_at: Callable[[Int], Value]) -> None:
    """Fills the table `counts` with how many keys have each digit."""
    code = counts.code
    with code.loop(0, digits, 16) as first:
        code.store(code.value(0, I32.times(16)), counts + first * 4)
    with code.loop(0, length) as index:
        counter = counts + digit_at(index) * 4
        code.store(code.load(I32, counter) + 1, counter)


def _bits_that_differ(keys: Value, length: Value) -> Value:
    """How many of the low bits it takes to tell 64-bit keys apart."""
    code = keys.code
    differences = code.variable(0)
    with code.loop(0, length) as index:
        difference = code.binary("xor", code.read(I64, keys + index * 8), code.read(I64, keys))
        differences.set(differences.get() | difference)
    return 64 - code.intrinsic("ctlz", differences.get(), code.value(0, BOOL))


def _by_digit(
    code: KernelCode, key: Type, lists: list[Variable], length: Value, shift: Value, digits: Int
) -> None:
    """One pass, which moves keys and places to the other pair of `lists`."""
    counts = code.scratch + CACHE_LINE
    keys, order, new_keys, new_order = (variable.get() for variable in lists)

    def digit_at(index: Int) -> Value:
        wide = code.convert("zext", code.read(key, keys + index * key.size), I64)
        return code.binary("lshr", wide, shift) & (digits - 1)

    def counter(index: Int) -> Value:
        return counts + digit_at(index) * 4

    _count_digits(counts, digits, length, digit_at)
    with code.when(code.convert("zext", code.load(I32, counter(0)), I64) < length):  # else all are alike
        total = code.variable(code.value(0, I32))
        with code.loop(0, digits) as digit:
            start = total.get()
            total.set(start + code.load(I32, counts + digit * 4))
            code.store(start, counts + digit * 4)
        with code.loop(0, length) as index:
            place = code.load(I32, counter(index))
            code.store(place + 1, counter(index))
            to = code.convert("zext", place, I64)
            code.store(code.read(key, keys + index * key.size), new_keys + to * key.size)
            code.store(code.read(I32, order + index * 4), new_order + to * 4)
        for variable, address in zip(lists, (new_keys, new_order, keys, order)):
            variable.set(address)


def _try_insertion(key: Type, keys: Value, order: Value, length: Value, done: str) -> None:
    """Leaves for `done` if it gets the lists in order by moving each entry about once."""
    code = keys.code
    moves = code.variable(0)
    with code.forever() as too_many:
        with code.loop(1, length) as index:
            own, place = code.load(key, keys + index * key.size), code.load(I32, order + index * 4)
            gap = _make_room(own, keys, I32, order, index)
            code.store(own, keys + gap * key.size)
            code.store(place, order + gap * 4)
            moves.set(moves.get() + index - gap)
            code.leave(too_many, moves.get() > length)
        code.leave(done, code.value(1, BOOL))


def _make_room(own: Value, keys: Value, place: Type, places: Value, end: Int) -> Value:
    """Moves the keys before `end` that are above `own` up by one, with their places. Gives the gap."""
    code, key = own.code, own.type
    gap = code.variable(end)
    with code.forever() as found:
        at = gap.get()
        code.leave(found, at.equals(0))
        before = code.load(key, keys + (at - 1) * key.size)
        code.leave(found, code.compare("icmp ule", before, own))
        code.store(before, keys + at * key.size)
        code.store(code.load(place, places + (at - 1) * place.size), places + at * place.size)
        gap.set(at - 1)
    return gap.get()
