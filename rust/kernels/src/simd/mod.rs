//! The few vector operations that the kernels are written in, and the choice of instruction set.
//!
//! AVX2, AVX-512 and NEON round alike in every lane, so they give the same bits.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod lookahead;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::{Pod, cast};
use half::f16;

pub(crate) use lookahead::Lookahead;
pub(crate) use portable::Portable;

pub(crate) const LANES: usize = 16;
pub(crate) type Lanes = [f32; LANES];
pub(crate) type Words = [u32; LANES];

pub(crate) trait Simd: Copy {
    type Floats: Pod;
    /// A 32-bit integer, or four bytes, in each lane.
    type Ints: Pod;
    /// Two 16-bit integers in each lane.
    type Pairs: Copy;

    #[inline(always)]
    fn load(self, values: &Lanes) -> Self::Floats {
        cast(*values)
    }
    #[inline(always)]
    fn store(self, values: Self::Floats) -> Lanes {
        cast(values)
    }
    fn splat(self, value: f32) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats;
    /// Word `i` holds lane `i` in its low half and lane `i + 8` in its high half.
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Self::Floats;
    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn narrow_f16(self, values: Self::Floats) -> [f16; LANES];

    #[inline(always)]
    fn load_ints(self, words: &Words) -> Self::Ints {
        cast(*words)
    }
    #[inline(always)]
    fn store_ints(self, values: Self::Ints) -> Words {
        cast(values)
    }
    fn splat_int(self, value: i32) -> Self::Ints;
    /// Shifts each word so that bit `from` becomes bit `to`, and keeps the bits of `mask`.
    fn bits(self, words: &Words, from: usize, to: usize, mask: u32) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Replaces each byte, which is below 16, with its entry in `table`.
    fn look_up(self, table: [i8; 16], bytes: Self::Ints) -> Self::Ints;
    fn to_floats(self, values: Self::Ints) -> Self::Floats;

    fn widen_i8(self, pairs: &[[i8; 2]; LANES]) -> Self::Pairs;
    /// Adds each lane's dot product with `pair` to `sum`.
    fn dot_pairs(self, pairs: Self::Pairs, pair: [i16; 2], sum: Self::Ints) -> Self::Ints;

    /// What a sum of `dot_signed` over these inputs must start from.
    #[inline(always)]
    fn start_signed(self, _inputs: &[i8]) -> i32 {
        0
    }
    /// Adds the dot product of each lane's signed bytes with `inputs`, none of which is -128.
    fn dot_signed(self, bytes: Self::Ints, inputs: [i8; 4], sum: Self::Ints) -> Self::Ints;

    /// What a sum of `dot_small` over these inputs starts from, if `zero` is taken from each byte.
    #[inline(always)]
    fn start_small(self, inputs: &[i8], zero: i32) -> i32 {
        -zero * sum_of(inputs)
    }
    /// As `dot_signed`, for bytes below 64. The sum is in a form of the instruction set's own, in
    /// which the bytes' largest distance from `zero` times the number of inputs may be 512 at most.
    #[inline(always)]
    fn dot_small(self, bytes: Self::Ints, inputs: [i8; 4], sum: Self::Ints) -> Self::Ints {
        self.dot_signed(bytes, inputs, sum)
    }
    /// The value of a sum of `dot_small`.
    #[inline(always)]
    fn finish_small(self, sum: Self::Ints) -> Self::Ints {
        sum
    }

    /// Prepares a sum for scaling by a power of two: its new start, and the argument of `scaled`.
    #[inline(always)]
    fn start_scaled(self, start: i32, scale: f32) -> (i32, f32) {
        (start, scale)
    }
    /// A sum below 2^22 times its power of two, which is exact.
    #[inline(always)]
    fn scaled(self, sum: Self::Ints, prepared: f32) -> Self::Floats {
        self.mul(self.to_floats(sum), self.splat(prepared))
    }

    fn prefetch(self, address: *const u8);
}

#[inline(always)]
pub(crate) fn sum_of(inputs: &[i8]) -> i32 {
    inputs.iter().map(|&input| i32::from(input)).sum()
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    /// The instruction sets that this CPU has, fastest first.
    pub fn available() -> Vec<Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::Portable),
        ];
        all.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }

    /// The most rows in one tile, and its panels: their sums and the operands fill the registers.
    /// `for_tile!` compiles exactly these shapes.
    pub(crate) fn tile_shape(self) -> (usize, usize) {
        match self {
            Self::Portable => (3, 1),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => (6, 1),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => (6, 2),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => (6, 1),
        }
    }
}

/// Compiles `$body` once for each instruction set. All that it calls must be `#[inline(always)]`.
macro_rules! vectorised {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            $crate::simd::Isa::Portable => {
                $crate::simd::enabled!($crate::simd::Portable, $simd, $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2(proof) => $crate::simd::enabled!(proof, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512(proof) => $crate::simd::enabled!(proof, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon(proof) => $crate::simd::enabled!(proof, $simd, $body),
        }
    };
}

/// As `vectorised!`, and once for each height of a tile, with its rows and panels as constants.
macro_rules! for_tile {
    ($isa:expr, $height:expr, |$simd:ident, $rows:ident, $panels:ident| $body:expr) => {
        match $isa {
            $crate::simd::Isa::Portable => {
                for_tile!($crate::simd::Portable, $height, $simd, $rows, $panels, $body, 1; 1 2 3)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2(proof) => {
                for_tile!(proof, $height, $simd, $rows, $panels, $body, 1; 1 2 3 4 5 6)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512(proof) => {
                for_tile!(proof, $height, $simd, $rows, $panels, $body, 2; 1 2 3 4 5 6)
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon(proof) => {
                for_tile!(proof, $height, $simd, $rows, $panels, $body, 1; 1 2 3 4 5 6)
            }
        }
    };
    (
        $proof:expr, $height:expr, $simd:ident, $rows:ident, $panels:ident, $body:expr,
        $width:literal; $($each:literal)*
    ) => {
        match $height {
            $($each => {
                const $rows: usize = $each;
                const $panels: usize = $width;
                $crate::simd::enabled!($proof, $simd, $body)
            })*
            _ => unreachable!("a tile has the shape that its instruction set gives"),
        }
    };
}

macro_rules! enabled {
    ($proof:expr, $simd:pat_param, $body:expr) => {
        $proof.enable(
            #[inline(always)]
            |$simd| $body,
        )
    };
}

pub(crate) use {enabled, for_tile, vectorised};
