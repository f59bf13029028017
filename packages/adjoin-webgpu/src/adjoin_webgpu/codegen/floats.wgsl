// Shader compilers may assume that there is no NaN and no -0, and may regroup sums and products. So NaN and
// signs are handled as bits, and sums and factors pass through a value that the compiler cannot know.

fn opaque(bits: u32) -> u32 { return bits + unknown_zero(); }  // two xors in a row would cancel
fn keep(x: f32) -> f32 { return bitcast<f32>(opaque(bitcast<u32>(x))); }
fn size_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return size_bits(x) > 0x7f800000u; }
fn is_normal(x: f32) -> bool { return size_bits(x) - 0x800000u < 0x7f000000u; }
fn ordered(a: f32, b: f32) -> bool { return max(size_bits(a), size_bits(b)) <= 0x7f800000u; }
fn nan() -> f32 { return bitcast<f32>(opaque(0x7fc00000u)); }
fn exponent(x: f32) -> u32 { return size_bits(x) >> 23u; }
fn mantissa(x: f32) -> u32 { return (size_bits(x) & 0x7fffffu) | select(0x800000u, 0u, exponent(x) == 0u); }

fn add_float32(a: f32, b: f32) -> f32 { return keep(a + b); }
fn sub_float32(a: f32, b: f32) -> f32 { return keep(a - keep(b)); }
fn mul_float32(a: f32, b: f32) -> f32 { return keep(a) * keep(b); }
fn abs_float32(a: f32) -> f32 { return bitcast<f32>(size_bits(a)); }
fn neg_float32(a: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a) ^ 0x80000000u); }
fn lt_float32(a: f32, b: f32) -> bool { return ordered(a, b) & (a < b); }
fn le_float32(a: f32, b: f32) -> bool { return ordered(a, b) & (a <= b); }
fn eq_float32(a: f32, b: f32) -> bool { return ordered(a, b) & (a == b); }
fn ne_float32(a: f32, b: f32) -> bool { return !eq_float32(a, b); }
fn max_float32(a: f32, b: f32) -> f32 { return select(nan(), max(a, b), ordered(a, b)); }
fn min_float32(a: f32, b: f32) -> f32 { return select(nan(), min(a, b), ordered(a, b)); }
fn copysign_float32(a: f32, b: f32) -> f32 {
    return bitcast<f32>(size_bits(a) | (bitcast<u32>(b) & 0x80000000u));
}

// Moves `part` into `total`, all but what rounding would lose.
fn carry(total: ptr<function, f32>, part: ptr<function, f32>) {
    let sum = add_float32(*total, *part);
    *part = select(0.0, sub_float32(*part, sub_float32(sum, *total)), is_normal(sum));
    *total = sum;
}

fn rough_quotient(a: f32, b: f32) -> f32 {
    let scale = select(1.0, 0.25, exponent(b) > 251u);  // the reciprocal must not underflow
    // A compiler may take x / x for 1, which it is not for 0, an infinity or NaN.
    let is_undefined = (size_bits(a) == size_bits(b)) & (size_bits(a) - 1u >= 0x7f7fffffu);
    return select(keep(a * scale) / keep(b * scale), nan(), is_undefined);
}

// A GPU's quotient is a few ulp off, so that 6 / 3 need not be 2. So the mantissas are divided as integers: an
// estimate, a correction from its remainder, and a last step to the nearest. No quotient lies halfway.
fn div_float32(a: f32, b: f32) -> f32 {
    let divisor = i32(mantissa(b));
    let below_one = u32(mantissa(a) < mantissa(b));
    let inverse = 1.0 / f32(divisor);
    let estimate = i32(f32(mantissa(a) << below_one) * inverse * 0x1p23f);
    let rest = bitcast<i32>(mantissa(a) << (23u + below_one)) - estimate * divisor;
    let correction = i32(round(f32(rest) * inverse));
    let twice_left = 2 * (rest - correction * divisor);
    let nearest = estimate + correction + i32(twice_left > divisor) - i32(twice_left < -divisor);
    let scale = i32(exponent(a)) - i32(exponent(b)) - i32(below_one) + 126;  // `nearest` has the leading 1
    let size = bitcast<f32>(min((u32(scale) << 23u) + u32(nearest), 0x7f800000u));
    let exact = copysign_float32(size, bitcast<f32>(bitcast<u32>(a) ^ bitcast<u32>(b)));
    return select(rough_quotient(a, b), exact, is_normal(a) & is_normal(b) & (scale >= 0));
}

fn fmod_float32(a: f32, b: f32) -> f32 {
    if exponent(a) == 255u || size_bits(b) == 0u || is_nan(b) { return nan(); }
    if size_bits(a) < size_bits(b) { return a; }
    let unit = max(exponent(b), 1u);
    var rest = mantissa(a) % mantissa(b);
    for (var left = i32(max(exponent(a), 1u) - unit); left > 0; left -= 8) {
        rest = (rest << u32(min(left, 8))) % mantissa(b);
    }
    return copysign_float32(keep(f32(rest) * 0x1p-23f) * bitcast<f32>(unit << 23u), a);
}

fn to_int32(x: f32) -> i32 { return select(select(i32(x), 0x7fffffff, x >= 0x1p31f), 0, is_nan(x)); }
fn to_uint32(x: f32) -> u32 { return select(select(u32(x), 0xffffffffu, x >= 0x1p32f), 0u, is_nan(x)); }

// Half precision is converted by hand: WGSL's own packing leaves the rounding and overflow open.

fn nearest_even(bits: u32, dropped: u32) -> u32 {
    return (bits + (1u << (dropped - 1u)) - 1u + ((bits >> dropped) & 1u)) >> dropped;
}

fn from_bfloat16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }
fn to_bfloat16(x: f32) -> u32 { return select(nearest_even(bitcast<u32>(x), 16u), 0x7fc0u, is_nan(x)); }

fn from_float16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(112u << 23u, 224u << 23u, size >= 0x7c00u);
    let widened = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
    return bitcast<f32>(widened | ((bits & 0x8000u) << 16u));
}

fn to_float16(x: f32) -> u32 {
    let normal = min(nearest_even(size_bits(x) - (112u << 23u), 13u), 0x7c00u);
    let denormal = nearest_even(mantissa(x), min(126u - exponent(x), 25u));
    let size = select(select(normal, denormal, exponent(x) < 113u), 0x7e00u, is_nan(x));
    return size | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}
