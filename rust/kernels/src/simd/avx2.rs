//! AVX2 with FMA and F16C. Sixteen lanes are two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, Words};

/// Proof that the CPU has these features: only `detect` makes one.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    #[inline(always)]
    pub(crate) fn enable<T>(self, body: impl FnOnce(Self) -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(proof: Avx2, body: impl FnOnce(Avx2) -> T) -> T {
            body(proof)
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(self, body) }
    }
}

/// Makes the compiler finish a sum here. Left alone, it moves a tile's loads early and its additions
/// late, and runs out of registers.
#[inline]
#[target_feature(enable = "avx")]
fn settled(mut sum: __m256) -> __m256 {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
    sum
}

/// An array of the results for each of the two registers.
macro_rules! both {
    (|$half:ident| $body:expr) => {
        [
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            },
        ]
    };
}

impl Simd for Avx2 {
    type Floats = [__m256; 2];
    type Ints = [__m256i; 2];
    type Pairs = [__m256i; 2];

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_set1_ps(value); 2] }
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { both!(|i| _mm256_mul_ps(a[i], b[i])) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { both!(|i| settled(_mm256_fmadd_ps(a[i], b[i], sum[i]))) }
    }

    #[inline(always)]
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Self::Floats {
        let words = cast(*words);
        // SAFETY: `self` proves the features.
        unsafe {
            let high = _mm256_and_si256(words, _mm256_set1_epi32(!0xffff));
            cast([_mm256_slli_epi32::<16>(words), high])
        }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats {
        let halves: [__m128i; 2] = cast(*values);
        // SAFETY: `self` proves the features.
        unsafe { both!(|i| _mm256_cvtph_ps(halves[i])) }
    }

    #[inline(always)]
    fn narrow_f16(self, values: Self::Floats) -> [f16; LANES] {
        // SAFETY: `self` proves the features.
        unsafe {
            cast(both!(|i| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(
                values[i]
            )))
        }
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_set1_epi32(value); 2] }
    }

    #[inline(always)]
    fn bits(self, words: &Words, from: usize, to: usize, mask: u32) -> Self::Ints {
        let (words, mask) = (self.load_ints(words), self.splat_int(mask as i32));
        // SAFETY: `self` proves the features.
        unsafe {
            let count = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let shifted = match from < to {
                true => both!(|i| _mm256_sll_epi32(words[i], count)),
                false => both!(|i| _mm256_srl_epi32(words[i], count)),
            };
            both!(|i| _mm256_and_si256(shifted[i], mask[i]))
        }
    }

    #[inline(always)]
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { both!(|i| _mm256_or_si256(a[i], b[i])) }
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], bytes: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { both!(|i| _mm256_shuffle_epi8(cast([table; 2]), bytes[i])) }
    }

    #[inline(always)]
    fn to_floats(self, values: Self::Ints) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { both!(|i| _mm256_cvtepi32_ps(values[i])) }
    }

    #[inline(always)]
    fn widen_i8(self, pairs: &[[i8; 2]; LANES]) -> Self::Pairs {
        let halves: [__m128i; 2] = cast(*pairs);
        // SAFETY: `self` proves the features.
        unsafe { both!(|i| _mm256_cvtepi8_epi16(halves[i])) }
    }

    #[inline(always)]
    fn dot_pairs(self, pairs: Self::Pairs, pair: [i16; 2], sum: Self::Ints) -> Self::Ints {
        let pair = self.splat_int(cast(pair));
        // SAFETY: `self` proves the features.
        unsafe {
            let products = both!(|i| _mm256_madd_epi16(pairs[i], pair[i]));
            both!(|i| cast(settled(cast(_mm256_add_epi32(sum[i], products[i])))))
        }
    }

    #[inline(always)]
    fn dot_signed(self, bytes: Self::Ints, inputs: [i8; 4], sum: Self::Ints) -> Self::Ints {
        let inputs = self.splat_int(cast(inputs));
        // The instruction takes one side unsigned, so the bytes' signs move to the inputs.
        // SAFETY: `self` proves the features.
        unsafe {
            let signed = both!(|i| _mm256_sign_epi8(inputs[i], bytes[i]));
            let pairs = both!(|i| _mm256_maddubs_epi16(_mm256_abs_epi8(bytes[i]), signed[i]));
            self.dot_pairs(pairs, [1, 1], sum)
        }
    }

    #[inline(always)]
    fn start_small(self, inputs: &[i8], zero: i32) -> i32 {
        let mut halves = [0i16; 2];
        for quad in inputs.as_chunks::<4>().0 {
            halves[0] += i16::from(quad[0]) + i16::from(quad[1]);
            halves[1] += i16::from(quad[2]) + i16::from(quad[3]);
        }
        cast(halves.map(|half| half * -zero as i16))
    }

    #[inline(always)]
    fn dot_small(self, bytes: Self::Ints, inputs: [i8; 4], sum: Self::Ints) -> Self::Ints {
        let inputs = self.splat_int(cast(inputs));
        // Each lane has two sums of 16 bits. They may wrap on the way, but they end in range.
        // SAFETY: `self` proves the features.
        unsafe {
            let pairs = both!(|i| _mm256_maddubs_epi16(bytes[i], inputs[i]));
            both!(|i| cast(settled(cast(_mm256_add_epi16(sum[i], pairs[i])))))
        }
    }

    #[inline(always)]
    fn finish_small(self, sum: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { both!(|i| _mm256_madd_epi16(sum[i], _mm256_set1_epi16(1))) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch is a hint, and never faults whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
