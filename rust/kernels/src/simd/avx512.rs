//! AVX-512 with its byte and dot-product (VNNI) instructions. Sixteen lanes are one register.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, Words, sum_of};
use crate::math::ROUNDER;

/// Proof that the CPU has these features: only `detect` makes one.
#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }

    #[inline(always)]
    pub(crate) fn enable<T>(self, body: impl FnOnce(Self) -> T) -> T {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<T>(proof: Avx512, body: impl FnOnce(Avx512) -> T) -> T {
            body(proof)
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(self, body) }
    }
}

/// Makes the compiler finish a sum here, for the same reason as with AVX2.
#[inline]
#[target_feature(enable = "avx512f")]
fn settled(mut sum: __m512i) -> __m512i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;
    type Pairs = __m512i;

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { cast(settled(cast(_mm512_fmadd_ps(a, b, sum)))) }
    }

    #[inline(always)]
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe {
            let twice = _mm512_broadcast_i64x4(cast(*words));
            let high = _mm512_and_si512(twice, _mm512_set1_epi32(!0xffff));
            cast(_mm512_mask_slli_epi32::<16>(high, 0x00ff, twice))
        }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtph_ps(cast(*values)) }
    }

    #[inline(always)]
    fn narrow_f16(self, values: Self::Floats) -> [f16; LANES] {
        // SAFETY: `self` proves the features.
        unsafe { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)) }
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_epi32(value) }
    }

    #[inline(always)]
    fn bits(self, words: &Words, from: usize, to: usize, mask: u32) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe {
            let count = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let shifted = match from < to {
                true => _mm512_sll_epi32(self.load_ints(words), count),
                false => _mm512_srl_epi32(self.load_ints(words), count),
            };
            _mm512_and_si512(shifted, self.splat_int(mask as i32))
        }
    }

    #[inline(always)]
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_or_si512(a, b) }
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], bytes: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_shuffle_epi8(cast([table; 4]), bytes) }
    }

    #[inline(always)]
    fn to_floats(self, values: Self::Ints) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(values) }
    }

    #[inline(always)]
    fn widen_i8(self, pairs: &[[i8; 2]; LANES]) -> Self::Pairs {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi8_epi16(cast(*pairs)) }
    }

    #[inline(always)]
    fn dot_pairs(self, pairs: Self::Pairs, pair: [i16; 2], sum: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { settled(_mm512_dpwssd_epi32(sum, pairs, self.splat_int(cast(pair)))) }
    }

    #[inline(always)]
    fn start_signed(self, inputs: &[i8]) -> i32 {
        -128 * sum_of(inputs)
    }

    #[inline(always)]
    fn dot_signed(self, bytes: Self::Ints, inputs: [i8; 4], sum: Self::Ints) -> Self::Ints {
        // The instruction takes one side unsigned, so the bytes are raised by 128.
        // SAFETY: `self` proves the features.
        unsafe { self.dot_small(_mm512_xor_si512(bytes, _mm512_set1_epi8(-128)), inputs, sum) }
    }

    #[inline(always)]
    fn dot_small(self, bytes: Self::Ints, inputs: [i8; 4], sum: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe {
            settled(_mm512_dpbusd_epi32(
                sum,
                bytes,
                self.splat_int(cast(inputs)),
            ))
        }
    }

    /// The sum is made in the low bits of a float whose last place is worth `scale`. Taking that
    /// float away then converts and scales it, on an adder, while the multipliers stay free.
    #[inline(always)]
    fn start_scaled(self, start: i32, scale: f32) -> (i32, f32) {
        let base = scale * ROUNDER;
        (start.wrapping_add_unsigned(base.to_bits()), base)
    }

    #[inline(always)]
    fn scaled(self, sum: Self::Ints, base: f32) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_sub_ps(cast(sum), self.splat(base)) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch is a hint, and never faults whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
