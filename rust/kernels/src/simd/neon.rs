//! NEON with the dot-product instructions. Sixteen lanes are four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, Words};

/// Proof that the CPU has these features: only `detect` makes one.
#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    #[inline(always)]
    pub(crate) fn enable<T>(self, body: impl FnOnce(Self) -> T) -> T {
        #[target_feature(enable = "neon,dotprod")]
        fn enabled<T>(proof: Neon, body: impl FnOnce(Neon) -> T) -> T {
            body(proof)
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(self, body) }
    }
}

/// An array of the results for each of the four registers.
macro_rules! each {
    (|$part:ident| $body:expr) => {
        [
            {
                let $part = 0;
                $body
            },
            {
                let $part = 1;
                $body
            },
            {
                let $part = 2;
                $body
            },
            {
                let $part = 3;
                $body
            },
        ]
    };
}

// Stable Rust has no intrinsics for the next three instructions.

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        )
    };
    sum
}

#[inline(always)]
fn fcvtl(narrow: uint16x4_t) -> float32x4_t {
    let wide;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack))
    };
    wide
}

#[inline(always)]
fn fcvtn(wide: float32x4_t) -> uint16x4_t {
    let narrow;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) narrow, in(vreg) wide, options(pure, nomem, nostack))
    };
    narrow
}

impl Simd for Neon {
    type Floats = [float32x4_t; 4];
    type Ints = [int32x4_t; 4];
    /// The first of each pair, then the second.
    type Pairs = [[int16x4_t; 4]; 2];

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { [vdupq_n_f32(value); 4] }
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { each!(|i| vmulq_f32(a[i], b[i])) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { each!(|i| vfmaq_f32(sum[i], a[i], b[i])) }
    }

    #[inline(always)]
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Self::Floats {
        let [first, second]: [uint32x4_t; 2] = cast(*words);
        // SAFETY: `self` proves the features.
        unsafe {
            let high = vdupq_n_u32(!0xffff);
            cast([
                vshlq_n_u32::<16>(first),
                vshlq_n_u32::<16>(second),
                vandq_u32(first, high),
                vandq_u32(second, high),
            ])
        }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats {
        let parts: [uint16x4_t; 4] = cast(*values);
        each!(|i| fcvtl(parts[i]))
    }

    #[inline(always)]
    fn narrow_f16(self, values: Self::Floats) -> [f16; LANES] {
        cast(each!(|i| fcvtn(values[i])))
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { [vdupq_n_s32(value); 4] }
    }

    #[inline(always)]
    fn bits(self, words: &Words, from: usize, to: usize, mask: u32) -> Self::Ints {
        let words: [uint32x4_t; 4] = cast(*words);
        // SAFETY: `self` proves the features.
        unsafe {
            let (left, mask) = (vdupq_n_s32(to as i32 - from as i32), vdupq_n_u32(mask));
            cast(each!(|i| vandq_u32(vshlq_u32(words[i], left), mask)))
        }
    }

    #[inline(always)]
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { each!(|i| vorrq_s32(a[i], b[i])) }
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], bytes: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe { cast(each!(|i| vqtbl1q_s8(cast(table), cast(bytes[i])))) }
    }

    #[inline(always)]
    fn to_floats(self, values: Self::Ints) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { each!(|i| vcvtq_f32_s32(values[i])) }
    }

    #[inline(always)]
    fn widen_i8(self, pairs: &[[i8; 2]; LANES]) -> Self::Pairs {
        let [low, high]: [int16x8_t; 2] = cast(*pairs);
        // SAFETY: `self` proves the features.
        unsafe {
            let firsts = [
                vshrq_n_s16::<8>(vshlq_n_s16::<8>(low)),
                vshrq_n_s16::<8>(vshlq_n_s16::<8>(high)),
            ];
            cast([firsts, [vshrq_n_s16::<8>(low), vshrq_n_s16::<8>(high)]])
        }
    }

    #[inline(always)]
    fn dot_pairs(self, pairs: Self::Pairs, pair: [i16; 2], sum: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves the features.
        unsafe {
            let sum = each!(|i| vmlal_n_s16(sum[i], pairs[0][i], pair[0]));
            each!(|i| vmlal_n_s16(sum[i], pairs[1][i], pair[1]))
        }
    }

    #[inline(always)]
    fn dot_signed(self, bytes: Self::Ints, inputs: [i8; 4], sum: Self::Ints) -> Self::Ints {
        let inputs = self.splat_int(cast(inputs));
        // SAFETY: `self` proves the features.
        unsafe { each!(|i| sdot(sum[i], bytes[i], inputs[i])) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch is a hint, and never faults whatever the address.
        unsafe {
            asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}
