//! AVX2 with FMA and F16C. Sixteen lanes are two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Lanes, Simd};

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

impl Simd for Avx2 {
    type Floats = [__m256; 2];
    type Ints = [__m256i; 2];
    type Pairs = [__m256i; 2];

    #[inline(always)]
    fn load(self, values: &Lanes) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, values: Self::Floats) -> Lanes {
        cast(values)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves the features.
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe {
            [
                settled(_mm256_fmadd_ps(a[0], b[0], sum[0])),
                settled(_mm256_fmadd_ps(a[1], b[1], sum[1])),
            ]
        }
    }

    #[inline(always)]
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Self::Floats {
        let words = cast(*words);
        // SAFETY: `self` proves the features.
        unsafe {
            let high = _mm256_and_si256(words, _mm256_set1_epi32(!0xffff));
            [
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)),
                _mm256_castsi256_ps(high),
            ]
        }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats {
        let [low, high]: [__m128i; 2] = cast(*values);
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
    }

    #[inline(always)]
    fn widen_i8(self, pairs: &[[i8; 2]; LANES]) -> Self::Pairs {
        let [low, high]: [__m128i; 2] = cast(*pairs);
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_cvtepi8_epi16(low), _mm256_cvtepi8_epi16(high)] }
    }

    #[inline(always)]
    fn zero_ints(self) -> Self::Ints {
        cast([0i32; LANES])
    }

    #[inline(always)]
    fn dot_add(self, pairs: Self::Pairs, pair: [i16; 2], sum: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe {
            let pair = _mm256_set1_epi32(cast(pair));
            [
                cast(settled(cast(_mm256_add_epi32(
                    sum[0],
                    _mm256_madd_epi16(pairs[0], pair),
                )))),
                cast(settled(cast(_mm256_add_epi32(
                    sum[1],
                    _mm256_madd_epi16(pairs[1], pair),
                )))),
            ]
        }
    }

    #[inline(always)]
    fn to_floats(self, values: Self::Ints) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_cvtepi32_ps(values[0]), _mm256_cvtepi32_ps(values[1])] }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch is a hint, and never faults whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
