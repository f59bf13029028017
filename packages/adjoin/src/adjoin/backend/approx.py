"""Transcendental functions spelled out in plain ops, for devices that have no vector math library.

Each is right to a few ulp over the whole range, with denormals, infinities and NaN, and has no branch.
They need no fused multiply-add, though one makes them faster.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from adjoin.backend.expr import Expr
from adjoin.backend.formats import FORMATS
from adjoin.backend.term import Term
from adjoin.core import dtypes


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _split_exp(x: Term, offset: int) -> tuple[Term, Term]:
    """`r` and `k` with `x = r + n * ln(2)`, where the low bits of the integer `k` hold `n + offset`."""
    form = FORMATS[x.dtype]
    rounder = 1.5 * 2**form.fraction_bits + offset  # so large that adding it rounds to an integer
    shifted = x * math.log2(math.e) + rounder
    n = shifted - rounder
    return n * -form.ln2[1] + (n * -form.ln2[0] + x), shifted.view(form.integer)


def _exp(x: Term, rest: Term | None = None) -> Term:
    """Given the `rest` that rounding took from `x`, it is accurate enough to keep exact results exact."""
    form = FORMATS[x.dtype]
    vanishes = x < form.exp_range[0]  # kept out of the products: underflow is slow on some processors
    r, k = _split_exp(x.op("min", form.exp_range[1]).unless(vanishes, 0), 2 * form.bias)
    # 2**n as two factors, since it may itself be denormal or too large.
    first = k.op("shr", 1).op("shl", form.fraction_bits)
    second = k.op("shl", form.fraction_bits) - first
    if rest is None:
        size = _polynomial(r, (1, 1, *form.exp_series))
    else:
        line, curve = r + 1, r * r * _polynomial(r, form.exp_series)
        size = line + (r - (line - 1) + (line + curve) * rest + curve)
    return (size * first.view(x.dtype) * second.view(x.dtype)).unless(vanishes, 0)


def _moderate_expm1(x: Term) -> Term:
    """For `|x|` up to 80."""
    form = FORMATS[x.dtype]
    r, k = _split_exp(x, form.bias)
    scale = k.op("shl", form.fraction_bits).view(x.dtype)
    return scale * (r * r * _polynomial(r, form.exp_series) + r) + (scale - 1)


def _expm1(x: Term) -> Term:
    return _moderate_expm1(x).unless(abs(x) > 40, _exp(x) - 1).op("copysign", x)


def _tanh(x: Term) -> Term:
    t = _moderate_expm1(abs(x).op("min", 20) * 2)
    return (t / (t + 2)).op("copysign", x)


def _split_exponent(x: Term) -> tuple[Term, Term]:
    """`n` and `f` with `x = (1 + f) * 2**n` and `f` near 0."""
    form = FORMATS[x.dtype]
    denormal = x < 2.0 ** (1 - form.bias)
    bits = x.unless(denormal, x * 2**form.fraction_bits).view(form.integer)
    exponent = (bits - x.like(math.sqrt(0.5)).view(form.integer)).op("shr", form.fraction_bits)
    f = (bits - exponent.op("shl", form.fraction_bits)).view(x.dtype) - 1
    n = exponent.to(dtypes.int32).to(x.dtype)
    return n.unless(denormal, n - form.fraction_bits), f


def _split_log(x: Term) -> tuple[Term, Term]:
    """`n` and `log(m)` with `x = m * 2**n` and `m` near 1. Special values pass through `log(m)`."""
    form, (n, f) = FORMATS[x.dtype], _split_exponent(x)
    # log(1 + f) = 2 atanh(s), arranged so that the exact f comes first.
    s = f / (f + 2)
    series = _polynomial(s * s, [2 / (2 * i + 3) for i in range(form.log_terms)])
    log = f + s * (s * s * series - f)
    special = x.unless(x < 0, math.nan).unless(x.op("eq", 0), -math.inf)
    return n, special.unless((x > 0) & (x < math.inf), log)


def _log(x: Term) -> Term:
    (n, rest), (high, low) = _split_log(x), FORMATS[x.dtype].ln2
    return n * high + (n * low + rest)


def _log2(x: Term) -> Term:
    n, rest = _split_log(x)
    return rest * math.log2(math.e) + n


def _log1p(x: Term) -> Term:
    u = x + 1
    log = _log(u)
    rounding = (x - (u - 1)) / u
    return log.unless(abs(log) < math.inf, log + rounding).op("copysign", x)


def _erf(x: Term) -> Term:
    form = FORMATS[x.dtype]
    far = _moderate_expm1(_polynomial(abs(x).op("min", form.erf_end) - 1, form.erf_far))  # of the wrong sign
    return far.op("copysign", x).unless(abs(x) < 1, x * _polynomial(x * x, form.erf_near) + x)


def _atan2(y: Term, x: Term) -> Term:
    small, large = abs(y).op("min", abs(x)), abs(y).op("max", abs(x))
    t = (small / large).unless(small.op("eq", large), 1).unless(large.op("eq", 0), 0)
    angle = t * t * t * _polynomial(t * t, FORMATS[x.dtype].atan) + t
    angle = angle.unless(abs(y) > abs(x), y.like(math.pi / 2) - angle)
    return angle.unless(x.like(1).op("copysign", x) < 0, y.like(math.pi) - angle).op("copysign", y)


def _other_leg(x: Term) -> Term:
    return ((x.like(1) - x) * (x + 1)).op("sqrt")


# These work in float64, which makes them right for all of float32.


def _inverse_pi(bits: int) -> int:
    """The first `bits` bits of 1 / pi, up to 224."""

    def arctan(inverse: int) -> Fraction:
        return sum((Fraction((-1) ** (n // 2), n * inverse**n) for n in range(1, 100, 2)), Fraction())

    return int(2**bits / (16 * arctan(5) - 4 * arctan(239)))  # Machin's formula


def _inverse_pi_pieces() -> list[float]:
    """1 / pi, cut into pieces of 28 bits: each times a float32 is exact in float64."""
    bits = _inverse_pi(196)
    return [math.ldexp(bits >> (196 - end) & (2**28 - 1), -end) for end in range(28, 197, 28)]


def _sine(x: Term, phase: float) -> Term:
    """`sin(x + phase * pi)`. Whole periods are dropped exactly, so it holds for any `x`."""
    turns = x.like(phase)
    for piece in _inverse_pi_pieces():
        part = x * (piece / 2)
        turns = (part - part.op("rint")) * 2 + turns
    whole = turns.op("rint")
    r = (turns - whole) * math.pi
    sine = r * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return sine.unless(_is_odd(whole), sine.op("neg"))


def _is_odd(x: Term) -> Term:
    half = x * 0.5
    return (half - half.op("floor")).op("eq", 0.5)


def _sin(x: Term) -> Term:
    return _sine(x, 0).unless(x.op("eq", 0), x)


def _pow(x: Term, y: Term, size: Term) -> Term:
    """The signs and special cases, given the `size` of the result."""
    size = size.unless(abs(x).op("eq", 1) & y.op("eq", y), 1)
    result = size.unless(_is_odd(y), size.op("copysign", x))
    undefined = (x < 0) & (x > -math.inf) & (y.op("floor") < y)
    return result.unless(undefined, math.nan).unless(y.op("eq", 0) | x.op("eq", 1), 1)


def _sinh(x: Term) -> Term:
    t = _expm1(abs(x).op("min", 100))
    return ((t + t / (t + 1)) * 0.5).op("copysign", x)


def _cosh(x: Term) -> Term:
    t = _exp(abs(x))
    return (t + x.like(1) / t) * 0.5


def _hypot(x: Term, y: Term) -> Term:
    return (x * x + y * y).op("sqrt").unless(abs(x).op("eq", math.inf) | abs(y).op("eq", math.inf), math.inf)


def _asinh(x: Term) -> Term:
    size = _log1p(abs(x) + x * x / ((x * x + 1).op("sqrt") + 1))
    return size.op("copysign", x).unless(abs(x).op("eq", math.inf), x)


# For devices without float64: the three that cannot be made from other functions without losing accuracy.


def _sine_and_cosine(x: Term) -> tuple[Term, Term]:
    """Whole turns are dropped in integers, from the 96 bits of 1 / (2 pi) that matter at `x`'s exponent."""
    bits = abs(x).view(dtypes.uint32)
    start, table = bits.op("shr", 23).op("max", 118) - 118, _inverse_pi(223)  # it begins with a word of zeros
    mantissa = bits.op("and", 2**23 - 1).op("or", 2**23).to(dtypes.uint64)

    def part(word: int) -> Term:
        pairs = [mantissa.like(table >> 32 * (6 - word - i) & (2**64 - 1)) for i in range(5)]
        pair = pairs[0]
        for i in range(1, 5):
            pair = pair.unless(start.op("shr", 5).op("eq", i), pairs[i])
        return pair.op("shl", start.op("and", 31).to(dtypes.uint64)).op("shr", 32) * mantissa

    turns, small = part(0).op("shl", 32) + part(1) + part(2).op("shr", 32), abs(x) < 0.75
    quadrant = (turns + 2**61).op("shr", 62).to(dtypes.uint32).unless(small, 0)
    r = (turns.op("shl", 2).view(dtypes.int64).to(x.dtype) * (math.pi / 2**65)).unless(small, abs(x))
    r = r.unless(abs(x).op("eq", math.inf) | x.op("ne", x), math.nan)
    return _in_quadrant(x, r, quadrant, 11)


def _in_quadrant(x: Term, r: Term, quadrant: Term, terms: int) -> tuple[Term, Term]:
    """The sine and the cosine of `x`, whose size is `r` and `quadrant` quarter turns."""
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(terms)]
    sine = r * r * r * _polynomial(r * r, series[3::2]) + r
    cosine = _polynomial(r * r, series[::2])

    def turned(quarters: Term) -> Term:
        size = sine.unless(quarters.op("and", 1).op("eq", 1), cosine)
        return size.unless(quarters.op("and", 2).op("eq", 2), size.op("neg"))

    return turned(quadrant) * x.like(1).op("copysign", x), turned(quadrant + 1)


def _head(x: Term) -> Term:
    """The first half of its bits. The product of two such is exact."""
    form = FORMATS[x.dtype]
    return x.view(form.integer).op("and", -(2 ** (form.fraction_bits // 2 + 1))).view(x.dtype)


def _long_log(x: Term) -> tuple[Term, Term]:
    """The logarithm of a positive `x` as a `_head`, and the rest."""
    (n, f), form = _split_exponent(x), FORMATS[x.dtype]
    head, divisor, (high, low) = _head(f / (f + 2)), _head(f + 2), form.ln2
    tail = (f - head * divisor - head * (f - (divisor - 2))) / (f + 2)
    s, series = head + tail, [2 / (2 * i + 3) for i in range(form.log_terms + 1)]
    rest = s * s * s * _polynomial(s * s, series) + tail * 2 + n * low
    log = _head(n * high + head * 2 + rest)
    return log, n * high - log + head * 2 + rest


def _long_pow(x: Term, y: Term) -> Term:
    """The logarithm is kept in two parts, since `exp` magnifies its error."""
    log, rest = _long_log(abs(x))
    exact, small = _head(y) * log, (y - _head(y)) * log + y * rest
    power = exact + small
    rough = y * abs(x).unless(abs(x) < math.inf, log).unless(x.op("eq", 0), -math.inf)
    is_moderate = abs(rough) < FORMATS[x.dtype].bias
    lost = x.like(0).unless(is_moderate, small - (power - exact))
    return _pow(x, y, _exp(rough.unless(is_moderate, power), lost))


# For float64, within limits.


def _moderate_angle(x: Term) -> tuple[Term, Term]:
    """What is left of `|x|` after whole quarter turns, and their number."""
    rounder, left = 1.5 * 2**52, Fraction(2**199, _inverse_pi(200))
    shifted, parts = abs(x) * (2 / math.pi) + rounder, []
    for bits in 31, 63, 95, 160:  # pi / 2 in pieces so short that their multiples are exact
        piece = math.ldexp(int(left * 2**bits), -bits)
        parts.append((shifted - rounder) * -piece)
        left -= Fraction(piece)
    exact = parts[0] + abs(x)
    rounded = parts[1] + exact
    return parts[3] + (parts[2] + (parts[1] + (exact - rounded)) + rounded), shifted.view(dtypes.int64)


def _moderate_sine_and_cosine(x: Term) -> tuple[Term, Term]:
    return _in_quadrant(x, *_moderate_angle(x), 18)


def _moderate_tangent(x: Term) -> Term:
    """`r + (sin(r) - r cos(r)) / cos(r)` rounds less than the plain quotient."""
    r, quadrant = _moderate_angle(x)
    cosine = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
    excess = [term / (2 * n + 3) / (2 * n + 1) for n, term in enumerate(cosine)]
    t = r * r * r * (_polynomial(r * r, excess) / _polynomial(r * r, cosine)) + r
    return t.unless(quadrant.op("and", 1).op("eq", 1), t.like(-1) / t) * x.like(1).op("copysign", x)


def _log10(x: Term) -> Term:
    """In two parts, so that it is exact for powers of ten."""
    (log, rest), (high, low) = _long_log(x), (0.4342944845557213, -2.6524694553078553e-09)
    return _log(x).unless(x > 0, log * high + (log * low + rest * (high + low)))


_DIRECT: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "erf": _erf,
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, x.like(1)),
    "asin": lambda x: _atan2(x, _other_leg(x)),
    "acos": lambda x: _atan2(_other_leg(x), x),
}
_WIDENED: dict[str, Callable[..., Term]] = {
    "sin": _sin,
    "cos": lambda x: _sine(x, 0.5),
    "tan": lambda x: _sin(x) / _sine(x, 0.5),
    "log10": lambda x: _log(x) * math.log10(math.e),
    "pow": lambda x, y: _pow(x, y, _exp(y * _log(abs(x)))),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": lambda x: _log1p(x - 1 + ((x - 1) * (x + 1)).op("sqrt")).unless(x < 1, math.nan),
    "atanh": lambda x: (_log1p(abs(x) * 2 / (x.like(1) - abs(x))) * 0.5).op("copysign", x),
    "hypot": _hypot,
}
_NARROW: dict[str, Callable[..., Term]] = {
    "sin": lambda x: _sine_and_cosine(x)[0],
    "cos": lambda x: _sine_and_cosine(x)[1],
    "pow": _long_pow,
}
_MOSTLY: dict[str, tuple[Callable[..., Term], float]] = {
    **{name: (_WIDENED[name], 100) for name in ("sinh", "cosh", "atanh")},
    **{name: (_WIDENED[name], 2.0**500) for name in ("asinh", "acosh")},
    "sin": (lambda x: _moderate_sine_and_cosine(x)[0], 2**21),
    "cos": (lambda x: _moderate_sine_and_cosine(x)[1], 2**21),
    "tan": (_moderate_tangent, 2**21),
    "log10": (_log10, math.inf),
    "pow": (_long_pow, 64),
}
"""Each with the limit on the size of its last argument."""


def approximate(node: Expr, float64: bool = True) -> Expr | None:
    """A rule for `rewrite`: `node` in plain ops if it is a function known here, else None.

    For float32 that is all of `MATH` but `fmod` and the single instructions. Some use float64 inside (see
    `_WIDENED`); without `float64`, only `sin`, `cos` and `pow` are left of those. For float64 it is those
    of `_DIRECT`.
    """
    if node.op in _DIRECT:
        return _DIRECT[node.op](*map(Term, node.args)).expr
    if node.dtype is not dtypes.float32:
        return None
    if float64 and node.op in _WIDENED:
        return _WIDENED[node.op](*(Term(arg).to(dtypes.float64) for arg in node.args)).to(node.dtype).expr
    formula = _NARROW.get(node.op)
    return formula(*map(Term, node.args)).expr if formula else None


def approximate_mostly(node: Expr) -> tuple[Expr, Expr] | None:
    """More functions of float64 in plain ops, each with the condition under which that is right.

    The caller needs a library for the rest: huge angles, high powers, and results near the range's ends.
    """
    if node.dtype is not dtypes.float64 or node.op not in _MOSTLY:
        return None
    args, (formula, limit) = [*map(Term, node.args)], _MOSTLY[node.op]
    return formula(*args).expr, (abs(args[-1]) < limit).expr
