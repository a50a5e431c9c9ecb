//! Elementwise steps, written so that the compiler vectorises them without reordering any sum.

use crate::simd::{LANES, Lanes};

/// Adding this leaves the nearest integer in a float's low bits.
pub(crate) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The nearest integer, in the low bits. Unlike a cast, this vectorises.
#[inline(always)]
pub(crate) fn nearest(value: f32) -> u32 {
    (value + ROUNDER).to_bits()
}

/// The least power of two that a positive normal value does not exceed. A NaN stays one.
#[inline(always)]
pub(crate) fn power_of_two_above(value: f32) -> f32 {
    const FRACTION: u32 = (1 << 23) - 1;
    larger(
        value,
        f32::from_bits(value.to_bits().wrapping_add(FRACTION) & !FRACTION),
    )
}

/// e^x, within 2 units in the last place. Exactly 0 below -87, and saturates above 88.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let bounded = x.clamp(-87.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let twos = shifted - ROUNDER;
    let rest = bounded - twos * LN_2_HIGH - twos * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// The larger of two values: one instruction, unlike `f32::max`.
#[inline(always)]
pub(crate) fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

#[inline(always)]
pub(crate) fn largest_magnitude(values: &[Lanes]) -> f32 {
    // Magnitudes order as their bits do, and an integer maximum may be taken in any order.
    let mut largest = 0;
    for value in values.as_flattened() {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

#[inline(always)]
pub(crate) fn rms_norm(values: &mut [f32], weights: &[f32], epsilon: f32) {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut squares = [0.0; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            squares[lane] += chunk[lane] * chunk[lane];
        }
    }
    let total = squares.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>();
    let scale = (total / values.len() as f32 + epsilon).sqrt().recip();
    for (value, weight) in values.iter_mut().zip(weights) {
        *value = *value * scale * weight;
    }
}

#[inline(always)]
pub(crate) fn swiglu(gates: &[f32], ups: &[f32], out: &mut [f32]) {
    for ((out, gate), up) in out.iter_mut().zip(gates).zip(ups) {
        *out = gate / (1.0 + exp(-gate)) * up;
    }
}

/// Applies RoPE to each pair `(head[i], head[i + half])`. `turns` holds cosines, then sines.
#[inline(always)]
pub(crate) fn rotate(head: &mut [f32], turns: &[f32]) {
    let (cosines, sines) = turns.split_at(turns.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cosines.len());
    for (((first, second), cos), sin) in firsts.iter_mut().zip(seconds).zip(cosines).zip(sines) {
        (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
    }
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_close_to_the_exact_value() {
        for x in (-87_000..88_000).map(|step| step as f32 / 1000.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(
                error.abs() < 2.0 * f64::from(f32::EPSILON),
                "exp({x}) is off by {error}"
            );
        }
    }

    #[test]
    fn exp_masks_exactly_and_keeps_a_nan() {
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert_eq!(exp(0.0), 1.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
