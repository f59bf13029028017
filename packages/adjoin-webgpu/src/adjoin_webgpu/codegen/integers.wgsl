// 64-bit integers, which WGSL lacks, as a low word `x` and a high word `y`.

fn widen(a: i32) -> vec2u { return bitcast<vec2u>(vec2i(a, a >> 31u)); }
fn is_negative(a: vec2u) -> bool { return a.y >= 0x80000000u; }

fn add_uint64(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0u, u32(a.x + b.x < a.x)); }
fn sub_uint64(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0u, u32(a.x < b.x)); }
fn neg_uint64(a: vec2u) -> vec2u { return sub_uint64(vec2u(), a); }
fn negated_if(a: vec2u, condition: bool) -> vec2u { return select(a, neg_uint64(a), condition); }
fn abs_int64(a: vec2u) -> vec2u { return negated_if(a, is_negative(a)); }

fn mul_uint64(a: vec2u, b: vec2u) -> vec2u {
    let p = vec2u(a.x & 0xffffu, a.x >> 16u);
    let q = vec2u(b.x & 0xffffu, b.x >> 16u);
    let first = p.y * q.x + ((p.x * q.x) >> 16u);
    let second = p.x * q.y + (first & 0xffffu);
    return vec2u(a.x * b.x, p.y * q.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

fn lt_uint64(a: vec2u, b: vec2u) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }
fn lt_int64(a: vec2u, b: vec2u) -> bool {
    return select(bitcast<i32>(a.y) < bitcast<i32>(b.y), a.x < b.x, a.y == b.y);
}
fn le_uint64(a: vec2u, b: vec2u) -> bool { return !lt_uint64(b, a); }
fn le_int64(a: vec2u, b: vec2u) -> bool { return !lt_int64(b, a); }
fn max_uint64(a: vec2u, b: vec2u) -> vec2u { return select(a, b, lt_uint64(a, b)); }
fn max_int64(a: vec2u, b: vec2u) -> vec2u { return select(a, b, lt_int64(a, b)); }
fn min_uint64(a: vec2u, b: vec2u) -> vec2u { return select(b, a, lt_uint64(a, b)); }
fn min_int64(a: vec2u, b: vec2u) -> vec2u { return select(b, a, lt_int64(a, b)); }

// What crosses between the words is shifted twice, since a shift by 32 is one by 0.
fn shl_uint64(a: vec2u, by: vec2u) -> vec2u {
    let n = by.x & 31u;
    let within = vec2u(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
    return select(within, vec2u(0u, within.x), by.x >= 32u);
}
fn shr_uint64(a: vec2u, by: vec2u) -> vec2u {
    let n = by.x & 31u;
    let within = vec2u((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
    return select(within, vec2u(within.y, 0u), by.x >= 32u);
}
fn shr_int64(a: vec2u, by: vec2u) -> vec2u {
    return select(shr_uint64(a, by), ~shr_uint64(~a, by), is_negative(a));
}

fn leading_zeros(a: vec2u) -> u32 {
    return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

// Each round takes away a float estimate that errs on the low side, and gains 18 bits or more.
fn quot_uint64(a: vec2u, b: vec2u) -> vec2u {
    if (a.y | b.y) == 0u { return vec2u(a.x / b.x, 0u); }
    let inverse = 0.999998 / from_uint64(b);
    var rest = a;
    var quotient = vec2u();
    for (var i = 0; i < 6 && le_uint64(b, rest); i++) {
        let part = whole_part(max(from_uint64(rest) * inverse, 1.0));
        rest = sub_uint64(rest, mul_uint64(part, b));
        quotient = add_uint64(quotient, part);
    }
    return quotient;
}
fn quot_int64(a: vec2u, b: vec2u) -> vec2u {
    return negated_if(quot_uint64(abs_int64(a), abs_int64(b)), is_negative(a ^ b));
}
fn rem_uint64(a: vec2u, b: vec2u) -> vec2u { return sub_uint64(a, mul_uint64(quot_uint64(a, b), b)); }
fn rem_int64(a: vec2u, b: vec2u) -> vec2u { return sub_uint64(a, mul_uint64(quot_int64(a, b), b)); }

fn from_uint64(a: vec2u) -> f32 {
    let zeros = leading_zeros(a);
    let top = shl_uint64(a, vec2u(zeros, 0u));
    let rounded = nearest_even((top.y >> 1u) | u32(((top.y & 1u) | top.x) != 0u), 7u);
    return select(bitcast<f32>(((189u - zeros) << 23u) + rounded), 0.0, zeros == 64u);
}
fn from_int64(a: vec2u) -> f32 { return copysign_float32(from_uint64(abs_int64(a)), bitcast<f32>(a.y)); }

fn whole_part(x: f32) -> vec2u {
    let up = shl_uint64(vec2u(mantissa(x), 0u), vec2u(exponent(x) - 150u, 0u));
    return select(up, vec2u(mantissa(x) >> min(150u - exponent(x), 31u), 0u), exponent(x) < 150u);
}
fn to_uint64(x: f32) -> vec2u {
    let size = select(whole_part(x), ~vec2u(), exponent(x) > 190u);
    return select(size, vec2u(), bitcast<u32>(x) > 0x7f800000u);  // negative, or NaN
}
fn to_int64(x: f32) -> vec2u {
    let negative = bitcast<i32>(x) < 0;
    let limit = select(vec2u(0xffffffffu, 0x7fffffffu), vec2u(0u, 0x80000000u), negative);
    return select(select(negated_if(whole_part(x), negative), limit, exponent(x) > 189u), vec2u(), is_nan(x));
}
