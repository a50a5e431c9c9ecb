//! The `int8` dtype, to which floats are rounded as they are loaded.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};

use super::floats::{Bf16Line, Line};
use super::{FromFloats, Sums, Unit, unrolled};
use crate::math::{largest_magnitude, nearest};
use crate::simd::{LANES, Lanes, Lookahead, Portable, Simd};

/// Eight-bit weights with a scale for each output. Activations are cut to sixteen bits, not eight:
/// AVX2 multiplies those just as fast, and they have room for the outliers of language models.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Int8Unit {
    pairs: [[[[i8; 2]; LANES]; LANES]; 2],
    scales: Bf16Line,
}

impl FromFloats for Int8Unit {
    #[inline(always)]
    fn pack(values: &[Lanes]) -> Self {
        let mut largest = [f32::MIN_POSITIVE * 128.0; LANES];
        for line in values {
            largest = from_fn(|lane| largest[lane].max(line[lane].abs()));
        }
        // Rounding moves a scale by at most 1 in 256, so no weight rounds past 127.
        let scales = Bf16Line::narrow(largest.map(|value| value / 127.0));
        let inverse = scales.widen(Portable).map(f32::recip);
        let mut unit = Self {
            scales,
            ..Self::zeroed()
        };
        for (pairs, lines) in unit
            .pairs
            .as_flattened_mut()
            .iter_mut()
            .zip(values.chunks_exact(2))
        {
            for lane in 0..LANES {
                let quantised = |line: &Lanes| nearest(line[lane] * inverse[lane]) as i8;
                pairs[lane] = [quantised(&lines[0]), quantised(&lines[1])];
            }
        }
        unit
    }
}

impl Unit for Int8Unit {
    const INPUTS: usize = 4 * LANES;
    const CHUNKS: usize = 2;

    fn unpack(&self, output: usize, values: &mut [f32]) {
        let scale = self.scales.widen(Portable)[output];
        let weights = self
            .pairs
            .as_flattened()
            .iter()
            .flat_map(|pairs| pairs[output]);
        for (value, weight) in values.iter_mut().zip(weights) {
            *value = f32::from(weight) * scale;
        }
    }

    #[inline(always)]
    fn encode(_simd: impl Simd, row: &mut [Lanes]) -> f32 {
        let scale = (largest_magnitude(row) / f32::from(i16::MAX)).max(f32::MIN_POSITIVE);
        let inverse = scale.recip();
        for chunk in 0..row.len() / 2 {
            let mut narrow = [0i16; 2 * LANES];
            for (narrow, value) in narrow.iter_mut().zip(row[2 * chunk..][..2].as_flattened()) {
                *narrow = nearest(value * inverse) as i16;
            }
            row[chunk] = cast(narrow);
        }
        scale
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        units: [&Self; PANELS],
        chunks: &[[Lanes; ROWS]],
        sums: &mut Sums<S, ROWS, PANELS>,
        ahead: &mut Lookahead<PANELS>,
    ) {
        // 64 products of 8 by 16 bits cannot overflow 32.
        let mut exact = [[simd.splat_int(0); PANELS]; ROWS];
        for (half, chunks) in chunks[..2].iter().enumerate() {
            unrolled!(16, |word| {
                ahead.keep_pace(simd, word, LANES, size_of::<Self>() / 2);
                let mut weights = [simd.widen_i8(&units[0].pairs[half][word]); PANELS];
                for panel in 1..PANELS {
                    weights[panel] = simd.widen_i8(&units[panel].pairs[half][word]);
                }
                for row in 0..ROWS {
                    let pair = cast(chunks[row][word]);
                    for panel in 0..PANELS {
                        exact[row][panel] = simd.dot_pairs(weights[panel], pair, exact[row][panel]);
                    }
                }
            });
            ahead.advance(size_of::<Self>() / 2);
        }
        for panel in 0..PANELS {
            let scales = units[panel].scales.widen(simd);
            for row in 0..ROWS {
                let sum = simd.to_floats(exact[row][panel]);
                sums[row][panel] = simd.mul_add(sum, scales, sums[row][panel]);
            }
        }
    }
}
