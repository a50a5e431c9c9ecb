//! The inner loops, in safe code that the compiler vectorises.
//!
//! Each is compiled twice. Both versions give the same bits, because the order of every sum is
//! spelled out and no multiplication is fused with an addition.

use super::BLOCK;

/// A binary32 value as it lies in a draft row: little-endian and not necessarily aligned.
pub type Stored = [u8; 4];

const LANES: usize = 16;

macro_rules! dispatched {
    ($($(#[$doc:meta])* fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $out:ty)? $body:block)*) => {
        mod portable {
            use super::*;
            $(#[inline(always)] pub fn $name($($arg: $type),*) $(-> $out)? $body)*
        }
        $($(#[$doc])* pub fn $name($($arg: $type),*) $(-> $out)? {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                #[target_feature(enable = "avx2")]
                fn wide($($arg: $type),*) $(-> $out)? {
                    portable::$name($($arg),*)
                }
                // SAFETY: `wide` needs nothing but AVX2, which this CPU has just reported.
                return unsafe { wide($($arg),*) };
            }
            portable::$name($($arg),*)
        })*
    };
}

dispatched! {
    /// The largest of one or more values, or `None` if there is a NaN or +inf.
    fn maximum(values: &[f32]) -> Option<f32> {
        // Integer reductions vectorise, and a NaN cannot hide in them.
        let (mut signed_max, mut min, mut max) = (i32::MIN, u32::MAX, 0);
        for bits in values.iter().map(|value| value.to_bits()) {
            signed_max = signed_max.max(bits as i32);
            min = min.min(bits);
            max = max.max(bits);
        }
        let sound = signed_max < f32::INFINITY.to_bits() as i32 && max <= f32::NEG_INFINITY.to_bits();
        // Among negative values the largest has the smallest bits.
        sound.then_some(f32::from_bits(if signed_max >= 0 { signed_max as u32 } else { min }))
    }

    /// `2^((logit - max) * scale)` for at most one block, or 0 below `floor`, which must keep
    /// that exponent above -126.
    fn weights(logits: &[f32], max: f32, scale: f32, floor: f32, out: &mut [f32]) {
        // Two short loops, because a CPU overlaps few iterations of one long dependency chain.
        let mut powers = [0.0; BLOCK];
        for ((fraction, power), &logit) in out.iter_mut().zip(&mut powers).zip(logits) {
            let kept = u32::from(logit >= floor).wrapping_neg();
            let masked = |value: f32| f32::from_bits(value.to_bits() & kept);
            let parts = split((logit - max) * scale);
            (*power, *fraction) = (masked(parts.0), masked(parts.1));
        }
        for (weight, &power) in out.iter_mut().zip(&powers[..logits.len()]) {
            *weight = power * exp2_near_zero(*weight);
        }
    }

    fn sum(values: &[f32]) -> f64 {
        sum_by(values, values, |value, _| f64::from(value))
    }

    /// The sum, or NaN if a value is negative.
    fn checked_sum(values: &[Stored]) -> f64 {
        let bits = values.iter().map(|&value| u32::from_le_bytes(value));
        if bits.fold(0, u32::max) > (-0.0f32).to_bits() {
            return f64::NAN;
        }
        sum_by(values, values, |value, _| f64::from(f32::from_le_bytes(value)))
    }

    fn excess_sum(weights: &[f32], draft: &[Stored], draft_scale: f64) -> f64 {
        sum_by(weights, draft, |weight, draft| excess(weight, draft, draft_scale))
    }
}

/// One term of the residual `max(0, p - q)`, in the units of the target's weights.
#[inline(always)]
pub fn excess(weight: f32, draft: Stored, draft_scale: f64) -> f64 {
    let difference = f64::from(weight) - f64::from(f32::from_le_bytes(draft)) * draft_scale;
    if difference > 0.0 { difference } else { 0.0 }
}

/// 2^x, within two units in the last place for -126 < x <= 0, and exactly 1 at 0.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    let (power, fraction) = split(x);
    power * exp2_near_zero(fraction)
}

/// Two to the nearest integer, and what is left of `x`.
#[inline(always)]
fn split(x: f32) -> (f32, f32) {
    // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let rounded = x + ROUNDER;
    (
        f32::from_bits(rounded.to_bits() << 23),
        x - (rounded - ROUNDER),
    )
}

#[inline(always)]
fn exp2_near_zero(f: f32) -> f32 {
    // Fitted to (2^f - 1) / f on -0.5..0.5, lowest power first.
    const C: [f32; 6] = [
        std::f32::consts::LN_2,
        2.4022648e-1,
        5.550329e-2,
        9.618374e-3,
        1.3399848e-3,
        1.5370705e-4,
    ];
    let square = f * f;
    let tail = (C[2] + C[3] * f) + (C[4] + C[5] * f) * square;
    1.0 + f * ((C[0] + C[1] * f) + tail * square)
}

#[inline(always)]
fn sum_by<A: Copy, B: Copy>(a: &[A], b: &[B], term: impl Fn(A, B) -> f64) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] += term(a[lane], b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b));
    let quarter = |i: usize| (lanes[i] + lanes[i + 4]) + (lanes[i + 8] + lanes[i + 12]);
    let start = [0, 1, 2, 3].map(quarter).iter().sum();
    rest.fold(start, |sum, term| sum + term)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logits(count: usize) -> Vec<f32> {
        (0..count)
            .map(|i| (i as f32 * 12.9898).sin() * 20.0 - 20.0)
            .collect()
    }

    #[test]
    fn both_versions_give_the_same_bits() {
        for count in (1..70).chain([BLOCK - 1, BLOCK]) {
            let logits = logits(count);
            let (mut fast, mut plain) = (vec![0.0; count], vec![0.0; count]);
            weights(&logits, 0.0, 1.7, -30.0, &mut fast);
            portable::weights(&logits, 0.0, 1.7, -30.0, &mut plain);
            assert_eq!(fast, plain);
            let stored: Vec<_> = fast.iter().rev().map(|w| w.to_le_bytes()).collect();
            assert_eq!(maximum(&logits), portable::maximum(&logits));
            assert_eq!(sum(&fast), portable::sum(&fast));
            assert_eq!(checked_sum(&stored), portable::checked_sum(&stored));
            assert_eq!(
                excess_sum(&fast, &stored, 0.9),
                portable::excess_sum(&fast, &stored, 0.9)
            );
        }
    }

    #[test]
    fn exp2_is_within_two_units_in_the_last_place() {
        assert_eq!(exp2(0.0), 1.0);
        for step in 0..1_250_000 {
            let x = step as f32 * -1e-4;
            let error = f64::from(exp2(x)) / f64::from(x).exp2() - 1.0;
            assert!(error.abs() < f64::from(f32::EPSILON), "{error} at {x}");
        }
    }

    #[test]
    fn maximum_sees_every_sign_and_every_fault() {
        assert_eq!(maximum(&[-3.0, -1.0, f32::NEG_INFINITY]), Some(-1.0));
        assert_eq!(maximum(&[-3.0, 2.0, 0.5]), Some(2.0));
        for fault in [f32::NAN, -f32::NAN, f32::INFINITY] {
            assert_eq!(maximum(&[1.0, fault, -1.0]), None);
        }
    }
}
