// What WGSL lacks, or defines too loosely. A kernel gets only the functions that it calls.
// A driver may reassociate floats and assume that they are finite, so special values go by their bits.
// `&&` and `||` are branches, and SwiftShader takes minutes to compile many of those, so common code has none.

// Integers of 32 bits. Division rounds down, and gives 0 for a divisor of 0.

fn tw_neg_i32(a: i32) -> i32 { return -a; }
fn tw_neg_u32(a: u32) -> u32 { return 0u - a; }
fn tw_abs_i32(a: i32) -> i32 { return select(a, -a, a < 0); }
fn tw_abs_u32(a: u32) -> u32 { return a; }
fn tw_shl_i32(a: i32, b: i32) -> i32 { return a << bitcast<u32>(b); }
fn tw_shl_u32(a: u32, b: u32) -> u32 { return a << b; }
fn tw_shr_i32(a: i32, b: i32) -> i32 { return a >> bitcast<u32>(b); }
fn tw_shr_u32(a: u32, b: u32) -> u32 { return a >> b; }
fn tw_div_u32(a: u32, b: u32) -> u32 { return select(a / b, 0u, b == 0u); }
fn tw_mod_u32(a: u32, b: u32) -> u32 { return a % b; }
fn tw_div_i32(a: i32, b: i32) -> i32 {
  let q = a / b;
  return select(select(q - i32((q * b != a) & (0 > (a ^ b))), -a, b == -1), 0, b == 0);
}
fn tw_mod_i32(a: i32, b: i32) -> i32 { return select(a - tw_div_i32(a, b) * b, 0, b == 0); }

// Integers of 64 bits, as their low and high words.

fn tw_i64(a: i32) -> vec2u { return bitcast<vec2u>(vec2i(a, a >> 31u)); }
fn tw_is_negative(a: vec2u) -> bool { return a.y >= 0x80000000u; }
fn tw_lt_u64(a: vec2u, b: vec2u) -> bool { return select(b.y > a.y, b.x > a.x, a.y == b.y); }
fn tw_lt_i64(a: vec2u, b: vec2u) -> bool {
  return tw_lt_u64(a ^ vec2u(0u, 0x80000000u), b ^ vec2u(0u, 0x80000000u));
}
fn tw_add_u64(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0u, u32(a.x > a.x + b.x)); }
fn tw_sub_u64(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0u, u32(b.x > a.x)); }
fn tw_neg_u64(a: vec2u) -> vec2u { return tw_sub_u64(vec2u(), a); }
fn tw_abs_u64(a: vec2u) -> vec2u { return a; }
fn tw_abs_i64(a: vec2u) -> vec2u { return select(a, tw_neg_u64(a), tw_is_negative(a)); }
fn tw_mul_u64(a: vec2u, b: vec2u) -> vec2u {
  let p = vec2u(a.x & 0xffffu, a.x >> 16u);
  let q = vec2u(b.x & 0xffffu, b.x >> 16u);
  let first = p.y * q.x + ((p.x * q.x) >> 16u);
  let second = p.x * q.y + (first & 0xffffu);
  return vec2u(a.x * b.x, p.y * q.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}
fn tw_shl_u64(a: vec2u, b: vec2u) -> vec2u {
  let n = b.x & 31u;
  let moved = vec2u(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
  return select(moved, vec2u(0u, moved.x), b.x >= 32u);
}
fn tw_shr_u64(a: vec2u, b: vec2u) -> vec2u {
  let n = b.x & 31u;
  let moved = vec2u((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
  return select(moved, vec2u(moved.y, 0u), b.x >= 32u);
}
fn tw_shr_i64(a: vec2u, b: vec2u) -> vec2u {
  return select(tw_shr_u64(a, b), ~tw_shr_u64(~a, b), tw_is_negative(a));
}
fn tw_div_u64(a: vec2u, b: vec2u) -> vec2u {
  if ((a.y | b.y) == 0u || all(b == vec2u())) { return vec2u(tw_div_u32(a.x, b.x), 0u); }
  var rest = vec2u();
  var bits = a; // those of the quotient come in as the dividend's go out
  for (var k = 0; k < 64; k++) {
    rest = tw_add_u64(rest, rest) | vec2u(bits.y >> 31u, 0u);
    let fits = !tw_lt_u64(rest, b);
    rest = select(rest, tw_sub_u64(rest, b), fits);
    bits = tw_add_u64(bits, bits) | vec2u(u32(fits), 0u);
  }
  return bits;
}
fn tw_mod_u64(a: vec2u, b: vec2u) -> vec2u {
  return select(tw_sub_u64(a, tw_mul_u64(tw_div_u64(a, b), b)), vec2u(), all(b == vec2u()));
}
fn tw_div_i64(a: vec2u, b: vec2u) -> vec2u {
  let q = tw_div_u64(tw_abs_i64(a), tw_abs_i64(b));
  if (!tw_is_negative(a ^ b) || all(b == vec2u())) { return q; }
  return select(~q, tw_neg_u64(q), all(tw_mul_u64(q, tw_abs_i64(b)) == tw_abs_i64(a)));
}
fn tw_mod_i64(a: vec2u, b: vec2u) -> vec2u {
  return select(tw_sub_u64(a, tw_mul_u64(tw_div_i64(a, b), b)), vec2u(), all(b == vec2u()));
}

// Conversions. Those to integers saturate, and take NaN to 0.

fn tw_float(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn tw_size(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn tw_sign(x: f32) -> u32 { return bitcast<u32>(x) & 0x80000000u; }
fn tw_is_nan(x: f32) -> bool { return tw_size(x) > 0x7f800000u; }
fn tw_mantissa(x: f32) -> u32 { return (tw_size(x) & 0x7fffffu) | 0x800000u; }
fn tw_exponent(x: f32) -> i32 { return i32(tw_size(x) >> 23u) - 127; }
fn tw_is_normal(x: f32) -> bool { return tw_size(x) - 0x800000u < 0x7f000000u; }
fn tw_u32_of_f32(x: f32) -> u32 {
  return select(select(u32(x), 0xffffffffu, tw_exponent(x) >= 32), 0u, bitcast<u32>(x) > 0x7f800000u);
}
fn tw_i32_of_f32(x: f32) -> i32 {
  let end = bitcast<i32>(0x7fffffffu + (tw_sign(x) >> 31u));
  return select(select(i32(x), end, tw_exponent(x) >= 31), 0, tw_is_nan(x));
}
fn tw_u64_of_f32(x: f32) -> vec2u {
  let e = tw_exponent(x);
  if (e < 32 || bitcast<u32>(x) > 0x7f800000u) { return vec2u(tw_u32_of_f32(x), 0u); }
  return select(tw_shl_u64(vec2u(tw_mantissa(x), 0u), tw_i64(e - 23)), vec2u(0xffffffffu), e >= 64);
}
fn tw_i64_of_f32(x: f32) -> vec2u {
  let size = tw_u64_of_f32(tw_float(tw_size(x)));
  if (tw_is_negative(size)) { return select(vec2u(0u, 0x80000000u), vec2u(~0u, 0x7fffffffu), tw_sign(x) == 0u); }
  return select(tw_neg_u64(size), size, tw_sign(x) == 0u);
}
fn tw_f32_of_u64(a: vec2u) -> f32 {
  if (a.y == 0u) { return f32(a.x); }
  let zeros = countLeadingZeros(a.y);
  let top = tw_shl_u64(a, vec2u(zeros, 0u));
  return f32(top.y | u32(top.x != 0u)) * tw_float((159u - zeros) << 23u);
}
fn tw_f32_of_i64(a: vec2u) -> f32 {
  let size = tw_f32_of_u64(tw_abs_i64(a));
  return select(size, -size, tw_is_negative(a));
}

// Floats.

fn tw_neg_f32(x: f32) -> f32 { return tw_float(bitcast<u32>(x) ^ 0x80000000u); }
fn tw_min_f32(a: f32, b: f32) -> f32 { return select(b, a, ((b > a) & !tw_is_nan(b)) | tw_is_nan(a)); }
fn tw_max_f32(a: f32, b: f32) -> f32 { return select(b, a, ((a > b) & !tw_is_nan(b)) | tw_is_nan(a)); }
fn tw_quotient_f32(a: f32, b: f32) -> f32 {
  // Correctly rounded: 26 bits of the mantissas' ratio are estimated, and put right by the remainder.
  let bottom = tw_mantissa(b);
  let is_less = bottom > tw_mantissa(a);
  let top = tw_mantissa(a) << u32(is_less);
  let e = tw_exponent(a) - tw_exponent(b) - i32(is_less);
  let guess = u32(f32(top) / f32(bottom) * 33554432.0);
  let rest = bitcast<i32>((top << 25u) - guess * bottom);
  let missed = tw_div_i32(rest, i32(bottom));
  let q = (guess + bitcast<u32>(missed)) | u32(rest != missed * i32(bottom));
  let rounded = (q + 1u + ((q >> 2u) & 1u)) >> 2u;
  let exact = tw_float(((u32(e + 126) << 23u) + rounded) | (tw_sign(a) ^ tw_sign(b)));
  return select(a / b, exact, tw_is_normal(a) & tw_is_normal(b) & (abs(e) <= 126));
}
fn tw_fmod_f32(a: f32, b: f32) -> f32 {
  if (tw_size(a) >= 0x7f800000u || tw_is_nan(b) || tw_size(b) == 0u) { return tw_float(0x7fc00000u); }
  if (tw_size(b) > tw_size(a)) { return a; }
  let bottom = min(tw_mantissa(b), tw_size(b));
  let last = max(tw_exponent(b), -126);
  var rest = min(tw_mantissa(a), tw_size(a)) % bottom;
  for (var e = tw_exponent(a); e > last; e -= 8) { rest = (rest << u32(min(e - last, 8))) % bottom; }
  return tw_float(tw_size(f32(rest) / 8388608.0 * tw_float(u32(last + 127) << 23u)) | tw_sign(a));
}
fn tw_log2(x: f32) -> f32 {
  let bits = select(tw_size(f32(tw_size(x))), tw_size(x), tw_is_normal(x));
  let n = (i32(bits) - 0x3f3504f3) >> 23u;
  let m = tw_float(bits - bitcast<u32>(n << 23u));
  let s = (m - 1.0) / (m + 1.0);
  let z = s * s;
  let series = 2.8853901 + z * (0.96179669 + z * (0.57707802 + z * (0.41219858 + z * 0.3205989)));
  return f32(n - select(149, 0, tw_is_normal(x))) + s * series;
}
fn tw_log_f32(x: f32) -> f32 {
  if (tw_size(x) == 0u) { return tw_float(0xff800000u); }
  if (bitcast<u32>(x) >= 0x7f800000u) { return select(x, tw_float(0x7fc00000u), tw_sign(x) != 0u); }
  return tw_log2(x) * 0.69314718;
}
fn tw_pow_f32(x: f32, y: f32) -> f32 {
  let nan = tw_float(0x7fc00000u);
  if (tw_size(y) == 0u || bitcast<u32>(x) == 0x3f800000u) { return 1.0; }
  if (tw_is_nan(x) || tw_is_nan(y)) { return nan; }
  let is_whole = tw_exponent(y) >= 23 || (tw_exponent(y) >= 0 && floor(y) == y);
  let is_odd = is_whole && tw_exponent(y) < 24 && (i32(y) & 1) == 1;
  var size = 1.0;
  if (tw_size(x) == 0u || tw_size(x) == 0x7f800000u || tw_exponent(y) >= 32) {
    let grows = (tw_exponent(x) >= 0) == (tw_sign(y) == 0u);
    size = select(select(0.0, tw_float(0x7f800000u), grows), 1.0, tw_size(x) == 0x3f800000u);
  } else if (is_whole && y <= 64.0 && y * f32(abs(tw_exponent(x)) + 1) >= -126.0) {
    var square = abs(x);
    for (var n = u32(abs(y)); n != 0u; n >>= 1u) {
      size *= select(1.0, square, (n & 1u) != 0u);
      square *= square;
    }
    size = select(size, 1.0 / size, y < 0.0);
  } else {
    if (!is_whole && tw_sign(x) != 0u) { return nan; }
    size = exp2(y * tw_log2(x));
  }
  return tw_float(tw_size(size) | select(0u, tw_sign(x), is_odd));
}
fn tw_tanh_f32(x: f32) -> f32 {
  let z = x * x;
  let series = -0.33333333 + z * (0.13333333 + z * (-0.053968254 + z * (0.021869489 - z * 0.0088632355)));
  let far = tw_float(tw_size(1.0 - 2.0 / (exp(2.0 * min(abs(x), 10.0)) + 1.0)) | tw_sign(x));
  return select(select(far, x * (1.0 + z * series), abs(x) < 0.35), x, tw_is_nan(x));
}
fn tw_wave(x: f32, quarters: u32) -> f32 {
  // sin(|x| + quarters * π / 2). The mantissa times 64 bits of 1 / 2π gives the fraction of a turn.
  if (tw_size(x) >= 0x7f800000u) { return tw_float(0x7fc00000u); }
  var angle = abs(x);
  var quarter = quarters;
  if (tw_exponent(x) >= -1) {
    var bits = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let start = u32(tw_exponent(x) + 9);
    let k = start >> 5u;
    let by = vec2u(start & 31u, 0u);
    let low = tw_shl_u64(vec2u(bits[k + 2u], bits[k + 1u]), by).y;
    let turn = tw_mul_u64(vec2u(tw_mantissa(x), 0u), vec2u(low, tw_shl_u64(vec2u(bits[k + 1u], bits[k]), by).y));
    quarter += (turn.y + 0x20000000u) >> 30u;
    angle = tw_f32_of_i64(tw_shl_u64(turn, vec2u(2u, 0u))) * 8.5153040e-20;
  }
  let z = angle * angle;
  let sine = angle * (1.0 + z * (-0.16666667 + z * (8.3333333e-3 + z * (-1.984127e-4 + z * 2.7557319e-6))));
  let cosine = 1.0 + z * (-0.5 + z * (0.041666667 + z * (-1.3888889e-3 + z * 2.4801587e-5)));
  return select(sine, cosine, (quarter & 1u) != 0u) * select(1.0, -1.0, (quarter & 2u) != 0u);
}
fn tw_sin_f32(x: f32) -> f32 { return tw_float(bitcast<u32>(tw_wave(x, 0u)) ^ tw_sign(x)); }
fn tw_cos_f32(x: f32) -> f32 { return tw_wave(x, 1u); }
