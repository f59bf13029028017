"""Scatter without atomic sums. Each element of the target belongs to one thread, which goes through all the
indices in order and applies those of its own rows.
"""

from adjoin.backend import Scatter, dtypes
from adjoin_webgpu.codegen import scalars
from adjoin_webgpu.codegen.code import THREADS, Code, Shader, Target, ceil_div

_STRETCH = 2**15
"""The most indices for one dispatch, which a driver may end if it runs for long."""
_AHEAD = 4
"""How many indices a thread loads at once."""


def generate(scatter: Scatter, target: Target) -> list[Shader]:
    return [_stretch(scatter, start, target) for start in range(0, scatter.count, _STRETCH)]


def _stretch(scatter: Scatter, start: int, target: Target) -> Shader:
    """The code is always generic, so that all stretches share it."""
    batch, rows, count, width = scatter.batch, scatter.rows, scatter.count, scatter.width
    code, end = Code([scatter.dtype, dtypes.int64, scatter.dtype], True), min(start + _STRETCH, count)
    wanted = min(rows, end - start, ceil_div(THREADS * target.processors, batch * width))
    owners = 1 << (wanted.bit_length() - 1)
    flat, inside = code.clamp(f"group * {THREADS}u + thread", batch * owners * width, THREADS)
    place = code.unravel(flat, range(3), (batch, owners, width))
    item, owner, column, pitch = place[0], place[1], place[2], code.count(width)
    first_index, first_row = (code.let(f"{item} * {code.count(n)}") for n in (count, rows))
    with code.when(inside), code.loop(code.count(start), code.count(end), f"{_AHEAD}u") as at:
        turns = [code.clamp(f"{at} + {i}u", end, _AHEAD) for i in range(_AHEAD)]
        indices = [code.load(1, f"{first_index} + {turn}") for turn, _ in turns]
        for (turn, exists), index in zip(turns, indices):
            with code.when(exists, f"{index}.y == 0u", f"({index}.x & {code.count(owners - 1)}) == {owner}"):
                address = code.let(f"({first_row} + {index}.x) * {pitch} + {column}")
                value = code.load(2, f"({first_index} + {turn}) * {pitch} + {column}")
                if scatter.accumulate:
                    value = code.let(scalars.apply("add", scatter.dtype, [code.load(0, address), value]))
                code.store(0, address, value)
    elements = [batch * rows * width, batch * count, batch * count * width]
    return code.finish(ceil_div(batch * owners * width, THREADS), elements)
