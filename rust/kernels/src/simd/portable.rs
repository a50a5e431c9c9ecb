//! Plain arrays, left to the compiler's vectoriser.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{LANES, Lanes, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Simd for Portable {
    type Floats = Lanes;
    type Ints = [i32; LANES];
    type Pairs = [[i8; 2]; LANES];

    #[inline(always)]
    fn load(self, values: &Lanes) -> Lanes {
        *values
    }

    #[inline(always)]
    fn store(self, values: Lanes) -> Lanes {
        values
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn mul_add(self, a: Lanes, b: Lanes, sum: Lanes) -> Lanes {
        // Without the instruction, `f32::mul_add` is a slow library call.
        if cfg!(target_arch = "aarch64") {
            from_fn(|lane| a[lane].mul_add(b[lane], sum[lane]))
        } else {
            from_fn(|lane| a[lane] * b[lane] + sum[lane])
        }
    }

    #[inline(always)]
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Lanes {
        bytemuck::cast([
            words.map(|word| word << 16),
            words.map(|word| word & 0xffff_0000),
        ])
    }

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> Lanes {
        let mut wide = [0.0; LANES];
        values.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn widen_i8(self, pairs: &Self::Pairs) -> Self::Pairs {
        *pairs
    }

    #[inline(always)]
    fn zero_ints(self) -> Self::Ints {
        [0; LANES]
    }

    #[inline(always)]
    fn dot_add(self, pairs: Self::Pairs, pair: [i16; 2], sum: Self::Ints) -> Self::Ints {
        let [first, second] = pair.map(i32::from);
        from_fn(|lane| {
            sum[lane] + i32::from(pairs[lane][0]) * first + i32::from(pairs[lane][1]) * second
        })
    }

    #[inline(always)]
    fn to_floats(self, values: Self::Ints) -> Lanes {
        values.map(|value| value as f32)
    }

    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}
}
