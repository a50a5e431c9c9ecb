//! Plain arrays, left to the compiler's vectoriser.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{LANES, Lanes, Simd, Words};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Portable {
    #[inline(never)]
    pub(crate) fn enable<T>(self, body: impl FnOnce(Self) -> T) -> T {
        body(self)
    }
}

impl Simd for Portable {
    type Floats = Lanes;
    type Ints = [i32; LANES];
    type Pairs = [[i8; 2]; LANES];

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|lane| a[lane] * b[lane])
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
        cast([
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
    fn narrow_f16(self, values: Lanes) -> [f16; LANES] {
        let mut narrow = [f16::ZERO; LANES];
        narrow.convert_from_f32_slice(&values);
        narrow
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        [value; LANES]
    }

    #[inline(always)]
    fn bits(self, words: &Words, from: usize, to: usize, mask: u32) -> Self::Ints {
        let (right, left) = (from.saturating_sub(to), to.saturating_sub(from));
        cast(words.map(|word| word >> right << left & mask))
    }

    #[inline(always)]
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        from_fn(|lane| a[lane] | b[lane])
    }

    #[inline(never)]
    fn look_up(self, table: [i8; 16], bytes: Self::Ints) -> Self::Ints {
        let bytes: [u8; 4 * LANES] = cast(bytes);
        cast(bytes.map(|byte| table[usize::from(byte & 15)]))
    }

    #[inline(always)]
    fn to_floats(self, values: Self::Ints) -> Lanes {
        values.map(|value| value as f32)
    }

    #[inline(always)]
    fn widen_i8(self, pairs: &Self::Pairs) -> Self::Pairs {
        *pairs
    }

    #[inline(always)]
    fn dot_pairs(self, pairs: Self::Pairs, pair: [i16; 2], sum: Self::Ints) -> Self::Ints {
        let [first, second] = pair.map(i32::from);
        from_fn(|lane| {
            sum[lane] + i32::from(pairs[lane][0]) * first + i32::from(pairs[lane][1]) * second
        })
    }

    // One copy vectorises well; one for each place of use takes minutes to compile.
    #[inline(never)]
    fn dot_signed(self, bytes: Self::Ints, inputs: [i8; 4], mut sum: Self::Ints) -> Self::Ints {
        for (index, input) in inputs.into_iter().enumerate() {
            for lane in 0..LANES {
                sum[lane] += (bytes[lane] << (24 - 8 * index) >> 24) * i32::from(input);
            }
        }
        sum
    }

    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}
}
