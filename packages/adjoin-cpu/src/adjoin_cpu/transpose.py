"""The routine that copies a transposed tile into the scratch."""

from functools import cache

from adjoin_cpu import vectors
from adjoin_cpu.ir import I64, POINTER, Function, Type, module
from adjoin_cpu.target import Target

TRANSPOSE_PADDING = 16
"""Whole squares are written, so both sides of the copy need room for a multiple of this."""


@cache
def transpose_routine(target: Target, itemsize: int) -> str:
    """`routine(copy, copy_pitch, source, source_pitch, rows, columns)`. The sizes are those of the copy."""
    code = Function(POINTER, I64, POINTER, I64, I64, I64)
    copy, copy_pitch, source, source_pitch, rows, columns = code.parameters
    side = target.vector_bytes // max(itemsize, 4)
    type = Type(f"i{8 * itemsize}", side)
    with code.loop(0, columns, side) as left:
        lines = [source + code.minimum(left + i, columns - 1) * source_pitch for i in range(side)]
        with code.loop(0, rows, side) as top:
            corner = copy + left * itemsize + top * copy_pitch
            for mask in vectors.partial(code, target, rows - top, side):
                square = [vectors.read(type, line + top * itemsize, mask) for line in lines]
                for i, row in enumerate(vectors.transposed(square)):
                    code.store(row, corner + copy_pitch * i if i else corner)
    return module(code)
