"""The launch of `scan.cuh`."""

from typing import NamedTuple

from adjoin.backend import DType, dtypes
from adjoin_cuda.codegen.code import Code, Routine, ceil_div
from adjoin_cuda.codegen.scalars import ctype

STRETCH = 512
"""The elements that a warp loads at once."""
_THREADS = 128
OPS = {"running_sums": 1, "running_products": 1, "linear_recurrence": 2}
"""The number of each op's operands."""


class Scan(NamedTuple):
    """Running totals within each `part` elements of contiguous rows. The operands are the first buffers."""

    op: str
    dtype: DType
    rows: int
    length: int
    part: int
    only_totals: bool = False
    """Whether it writes each part's total, as operands for a scan over the parts. If not, the next buffer
    is the result, and for rows of several parts the last holds the result of that scan."""
    marks: bool = False
    """Whether it counts in one row of bools. Its results are then those of the op `places_and_count`."""

    @property
    def parts(self) -> int:
        return ceil_div(self.length, self.part)


def generate(work: Scan, generic: bool) -> Routine:
    count, dtype = OPS[work.op], work.dtype
    kind = ctype(dtype) if dtype.is_float else f"u{8 * dtype.itemsize}"  # signed overflow is undefined in C
    carries = work.parts > 1 and not work.only_totals
    operands, results = ([dtypes.bool], [dtypes.int64, dtype]) if work.marks else ([dtype] * count, [dtype])
    buffers = operands + ([dtype] * count if work.only_totals else results + [dtype] * carries)
    code = Code(buffers, generic, dtypes.int64)
    length, part, parts, warps = map(
        code.number, (work.length, work.part, work.parts, work.rows * work.parts)
    )
    code.add(f"i64 warp = i64(block) * {_THREADS // 32} + threadIdx.x / 32, start = warp % {parts} * {part};")
    code.add(f"if (warp >= {warps}) return;")
    code.add(f"i64 first = warp / {parts} * {length} + start;")
    code.add(f"int size = smaller({length} - start, {part});")

    loads = ", ".join(f"{kind}(a.p{n}[first + i])" for n in range(count))
    code.add(f"Pack<{'double' if dtype.is_float else kind}, {count}> carry = {{}};")
    code.add(f"bool follows = {int(carries)} && start > 0;")
    if carries:
        code.add(f"if (follows) carry.at[0] = a.p{len(buffers) - 1}[warp - 1];")
    code.add(f"using Terms = Pack<{kind}, {count}>;")
    code.add(f"auto load = [&](int i) {{ return Terms{{{{{loads}}}}}; }};")
    with code.block(f"scan<{work.op}, {kind}>(size, carry, follows, load, [&](int i, Terms x)", ");"):
        if work.only_totals:
            for n in range(count):
                code.add(f"if (i == size - 1) a.p{count + n}[warp] = x.at[{n}];")
        elif work.marks:  # the unmarked fill the rest, from the end
            code.add(f"i64 at = first + i, last = {length} - 1;")
            code.add("a.p1[a.p0[at] ? x.at[0] - 1 : last - at + x.at[0]] = a.p0[at] ? at : last + 1;")
            code.add("if (at == last) *a.p2 = x.at[0];")
        else:
            code.add(f"a.p{count}[first + i] = x.at[0];")
    return code.finish("scan", ceil_div(work.rows * work.parts, _THREADS // 32), _THREADS, 0, "scan.cuh")
