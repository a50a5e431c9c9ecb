//! Weights and KV as floats. A *line* holds one input's weights for sixteen outputs.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::{FromFloats, Sums, Unit, unrolled};
use crate::simd::{LANES, Lanes, Lookahead, Portable, Simd};

pub(crate) trait Line: Pod + Send + Sync {
    fn narrow(values: Lanes) -> Self;
    fn widen<S: Simd>(&self, simd: S) -> S::Floats;
}

impl Line for Lanes {
    #[inline(always)]
    fn narrow(values: Lanes) -> Self {
        values
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S) -> S::Floats {
        simd.load(self)
    }
}

pub(crate) type F16Line = [f16; LANES];

impl Line for F16Line {
    #[inline(always)]
    fn narrow(values: Lanes) -> Self {
        Portable.narrow_f16(values)
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S) -> S::Floats {
        simd.widen_f16(self)
    }
}

/// A line of bfloat16, interleaved so that one shift and one mask widen it.
pub(crate) type Bf16Line = [u32; LANES / 2];

impl Line for Bf16Line {
    #[inline(always)]
    fn narrow(values: Lanes) -> Self {
        // Rounds to even without a branch, which `bf16::from_f32` has and which stops vectorising.
        let rounded = |lane: usize| {
            let bits = values[lane].to_bits();
            let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            if values[lane].is_nan() {
                bf16::NAN.to_bits().into()
            } else {
                nearest
            }
        };
        from_fn(|word| rounded(word) | rounded(word + LANES / 2) << 16)
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S) -> S::Floats {
        simd.widen_bf16(self)
    }
}

/// Adds line `input` of each unit, times `chunks[row][input]`, to each row's sums.
#[inline(always)]
pub(crate) fn accumulate_line<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    units: [&[impl Line; LANES]; PANELS],
    chunks: &[Lanes; ROWS],
    input: usize,
    sums: &mut Sums<S, ROWS, PANELS>,
) {
    let mut weights = [simd.splat(0.0); PANELS];
    for panel in 0..PANELS {
        weights[panel] = units[panel][input].widen(simd);
    }
    for row in 0..ROWS {
        let value = simd.splat(chunks[row][input]);
        for panel in 0..PANELS {
            sums[row][panel] = simd.mul_add(weights[panel], value, sums[row][panel]);
        }
    }
}

impl<L: Line> FromFloats for [L; LANES] {
    #[inline(always)]
    fn pack(values: &[Lanes]) -> Self {
        let mut unit = Self::zeroed();
        for (line, values) in unit.iter_mut().zip(values) {
            *line = L::narrow(*values);
        }
        unit
    }
}

impl<L: Line> Unit for [L; LANES] {
    const INPUTS: usize = LANES;
    const CHUNKS: usize = 1;

    fn unpack(&self, output: usize, values: &mut [f32]) {
        for (value, line) in values.iter_mut().zip(self) {
            *value = line.widen(Portable)[output];
        }
    }

    #[inline(always)]
    fn encode(_simd: impl Simd, _row: &mut [Lanes]) -> f32 {
        1.0
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        units: [&Self; PANELS],
        chunks: &[[Lanes; ROWS]],
        sums: &mut Sums<S, ROWS, PANELS>,
        ahead: &mut Lookahead<PANELS>,
    ) {
        unrolled!(16, |input| {
            ahead.keep_pace(simd, input, LANES, size_of::<Self>());
            accumulate_line(simd, units, &chunks[0], input, sums);
        });
        ahead.advance(size_of::<Self>());
    }
}
