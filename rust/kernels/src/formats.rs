//! How weights and KV are stored, and the innermost loop over each format.
//!
//! A *line* holds one input's weights for sixteen outputs, and a *unit* a run of lines. A tile's
//! activations come in *chunks* of sixteen 32-bit words, one chunk for each row in turn.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::math::largest_magnitude;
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
        let mut line = Self::zeroed();
        line.convert_from_f32_slice(&values);
        line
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

/// Adds `line * chunks[row][input]` to each row's sums.
#[inline(always)]
pub(crate) fn accumulate_line<S: Simd, const ROWS: usize>(
    simd: S,
    line: &impl Line,
    chunks: &[Lanes; ROWS],
    input: usize,
    sums: &mut [S::Floats; ROWS],
) {
    let weights = line.widen(simd);
    for row in 0..ROWS {
        sums[row] = simd.mul_add(weights, simd.splat(chunks[row][input]), sums[row]);
    }
}

/// Repeats `$body` for the sixteen words of a chunk. The compiler would leave a loop of tall tiles
/// rolled, and its counting would take issue slots from the multiplications.
macro_rules! for_each_word {
    (|$name:ident| $body:block) => {
        for_each_word!($name, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($name:ident, $body:block, $($each:literal)*) => {
        $({
            let $name: usize = $each;
            $body
        })*
    };
}

pub(crate) trait Unit: Pod + Send + Sync {
    const INPUTS: usize;
    /// How many chunks of each row's activations go with one unit.
    const CHUNKS: usize;

    /// `values` holds `INPUTS` lines.
    fn pack(values: &[Lanes]) -> Self;
    fn unpack(&self, output: usize, values: &mut [f32]);
    /// Rewrites a row of activations as chunks, in place. Returns the factor that its sums lack.
    fn encode(row: &mut [Lanes]) -> f32;
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        chunks: &[[Lanes; ROWS]],
        sums: &mut [S::Floats; ROWS],
        ahead: &mut Lookahead,
    );
}

impl<L: Line> Unit for [L; LANES] {
    const INPUTS: usize = LANES;
    const CHUNKS: usize = 1;

    #[inline(always)]
    fn pack(values: &[Lanes]) -> Self {
        let mut unit = Self::zeroed();
        for (line, values) in unit.iter_mut().zip(values) {
            *line = L::narrow(*values);
        }
        unit
    }

    fn unpack(&self, output: usize, values: &mut [f32]) {
        for (value, line) in values.iter_mut().zip(self) {
            *value = line.widen(Portable)[output];
        }
    }

    #[inline(always)]
    fn encode(_row: &mut [Lanes]) -> f32 {
        1.0
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        chunks: &[[Lanes; ROWS]],
        sums: &mut [S::Floats; ROWS],
        ahead: &mut Lookahead,
    ) {
        for_each_word!(|input| {
            if (input * size_of::<L>()).is_multiple_of(Lookahead::LINE_BYTES) {
                ahead.advance(simd);
            }
            accumulate_line(simd, &self[input], &chunks[0], input, sums);
        });
    }
}

/// Eight-bit weights with a scale for each output. Activations are cut to sixteen bits, not eight:
/// AVX2 multiplies those just as fast, and they have room for the outliers of language models.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Int8Unit {
    pairs: [[[[i8; 2]; LANES]; LANES]; 2],
    scales: Bf16Line,
}

/// The nearest integer, in the low bits. Unlike a cast, this vectorises.
#[inline(always)]
fn nearest(value: f32) -> u32 {
    (value + crate::math::ROUNDER).to_bits()
}

impl Unit for Int8Unit {
    const INPUTS: usize = 4 * LANES;
    const CHUNKS: usize = 2;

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
    fn encode(row: &mut [Lanes]) -> f32 {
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
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        chunks: &[[Lanes; ROWS]],
        sums: &mut [S::Floats; ROWS],
        ahead: &mut Lookahead,
    ) {
        // 64 products of 8 by 16 bits cannot overflow 32.
        let mut exact = [simd.zero_ints(); ROWS];
        for (lines, chunks) in self.pairs.iter().zip(chunks) {
            for_each_word!(|word| {
                if word.is_multiple_of(2) {
                    ahead.advance(simd);
                }
                let weights = simd.widen_i8(&lines[word]);
                for row in 0..ROWS {
                    exact[row] = simd.dot_add(weights, cast(chunks[row][word]), exact[row]);
                }
            });
        }
        ahead.skip_half();
        let scales = self.scales.widen(simd);
        for row in 0..ROWS {
            sums[row] = simd.mul_add(simd.to_floats(exact[row]), scales, sums[row]);
        }
    }
}
