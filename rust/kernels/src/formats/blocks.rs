//! Quantised weights: blocks of 32 codes, with their scales.
//!
//! Activations are rounded to eight bits, with a scale for each 32. A block's sum is then an exact
//! integer on any instruction set, and the blocks' sums are added in the order of the inputs.

use bytemuck::{Pod, Zeroable, cast, cast_mut, cast_ref};

use super::codes::{BLOCK_INPUTS, Codes, QUADS};
use super::scales::{Form, Scales};
use super::{Sums, Unit, unrolled};
use crate::math::{larger, largest_magnitude, nearest, power_of_two_above};
use crate::simd::{Lanes, Lookahead, Portable, Simd, sum_of};

/// A unit of `COUNT` blocks.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Blocks<C, F, const COUNT: usize> {
    pub scales: F,
    pub codes: [C; COUNT],
}

// SAFETY: both fields are plain data, and whole lines of sixteen lanes need no padding.
unsafe impl<C: Codes, F: Scales, const COUNT: usize> Zeroable for Blocks<C, F, COUNT> {}
// SAFETY: as above.
unsafe impl<C: Codes, F: Scales, const COUNT: usize> Pod for Blocks<C, F, COUNT> {}

/// A chunk: the activations of one row for one block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Activations {
    quads: [[i8; 4]; QUADS],
    /// What the sum of each scale's codes starts from.
    starts: [i32; 2],
    /// If it is a power of two, as `Simd::start_scaled` has prepared it.
    scale: f32,
    /// Of `quads`, times the scale.
    sum: f32,
    unused: [u32; 4],
}

impl<C: Codes, F: Scales, const COUNT: usize> Blocks<C, F, COUNT> {
    /// How many quads share a scale.
    const RUN: usize = match F::FORM {
        Form::TwoScales => QUADS / 2,
        _ => QUADS,
    };

    /// Whether the activations' scales are powers of two, which saves a multiplication and loses
    /// half a bit. The types with several blocks were designed for one scale in 256, and can
    /// afford that.
    const POWERS_OF_TWO: bool = COUNT > 1;

    /// Adds one block of each panel to `sums`.
    #[inline(always)]
    fn accumulate_block<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        codes: [&C; PANELS],
        factors: [[S::Floats; 2]; PANELS],
        rows: &[Lanes; ROWS],
        sums: &mut Sums<S, ROWS, PANELS>,
        ahead: &Lookahead<PANELS>,
    ) {
        let mut exact = [[simd.splat_int(0); PANELS]; ROWS];
        unrolled!(8, |quad| {
            ahead.keep_pace(simd, quad, QUADS, size_of::<Self>() / COUNT);
            let mut weights = [codes[0].quad(simd, quad); PANELS];
            for panel in 1..PANELS {
                weights[panel] = codes[panel].quad(simd, quad);
            }
            for row in 0..ROWS {
                let inputs: &Activations = cast_ref(&rows[row]);
                if quad.is_multiple_of(Self::RUN) {
                    exact[row] = [simd.splat_int(inputs.starts[quad / Self::RUN]); PANELS];
                }
                let four = inputs.quads[quad];
                for panel in 0..PANELS {
                    exact[row][panel] = match C::SIGNED {
                        true => simd.dot_signed(weights[panel], four, exact[row][panel]),
                        false => simd.dot_small(weights[panel], four, exact[row][panel]),
                    };
                }
            }
            if (quad + 1).is_multiple_of(Self::RUN) {
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        let (inputs, factor) =
                            (cast_ref(&rows[row]), factors[panel][quad / Self::RUN]);
                        Self::add(
                            simd,
                            exact[row][panel],
                            factor,
                            inputs,
                            &mut sums[row][panel],
                        );
                    }
                }
            }
        });
        if F::FORM == Form::ScaleAndMin {
            for panel in 0..PANELS {
                let [scale, mut min] = factors[panel];
                if C::ZERO != 0 {
                    min = simd.mul_add(scale, simd.splat(C::ZERO as f32), min);
                }
                for row in 0..ROWS {
                    let inputs: &Activations = cast_ref(&rows[row]);
                    sums[row][panel] = simd.mul_add(min, simd.splat(inputs.sum), sums[row][panel]);
                }
            }
        }
    }

    /// Adds an integer sum, times the scales of its weights and of its activations.
    #[inline(always)]
    fn add<S: Simd>(
        simd: S,
        mut exact: S::Ints,
        factor: S::Floats,
        inputs: &Activations,
        sum: &mut S::Floats,
    ) {
        if !C::SIGNED {
            exact = simd.finish_small(exact);
        }
        let scaled = match Self::POWERS_OF_TWO {
            true => simd.scaled(exact, inputs.scale),
            false => simd.mul(simd.to_floats(exact), simd.splat(inputs.scale)),
        };
        *sum = simd.mul_add(scaled, factor, *sum);
    }
}

impl<C: Codes, F: Scales, const COUNT: usize> Unit for Blocks<C, F, COUNT> {
    const INPUTS: usize = COUNT * BLOCK_INPUTS;
    const CHUNKS: usize = COUNT;

    fn unpack(&self, output: usize, values: &mut [f32]) {
        let mut factors = [[Lanes::zeroed(); 2]; COUNT];
        self.scales.expand(Portable, &mut factors);
        for (index, values) in values.chunks_mut(4).enumerate() {
            let (block, quad) = (index / QUADS, index % QUADS);
            let codes: [i8; 4] = cast(self.codes[block].quad(Portable, quad)[output]);
            let factor = |which: usize| factors[block][which][output];
            for (value, code) in values.iter_mut().zip(codes) {
                *value = match F::FORM {
                    Form::ScaleAndMin => factor(0) * f32::from(code) + factor(1),
                    _ => factor(quad / Self::RUN) * (i32::from(code) - C::ZERO) as f32,
                };
            }
        }
    }

    #[inline(always)]
    fn encode(simd: impl Simd, row: &mut [Lanes]) -> f32 {
        for block in 0..row.len() / 2 {
            let values = [row[2 * block], row[2 * block + 1]];
            let encoded: &mut Activations = cast_mut(&mut row[block]);
            let mut scale = larger(largest_magnitude(&values) / 127.0, f32::MIN_POSITIVE);
            if Self::POWERS_OF_TWO {
                scale = power_of_two_above(scale);
            }
            let (inverse, mut codes) = (scale.recip(), [0i8; BLOCK_INPUTS]);
            for (code, value) in codes.iter_mut().zip(values.as_flattened()) {
                *code = nearest(value * inverse) as i8;
            }
            (encoded.quads, encoded.scale) = (cast(codes), scale);
            for (start, codes) in encoded.starts.iter_mut().zip(codes.chunks(4 * Self::RUN)) {
                *start = match C::SIGNED {
                    true => simd.start_signed(codes),
                    false => simd.start_small(codes, C::ZERO),
                };
                if Self::POWERS_OF_TWO {
                    (*start, encoded.scale) = simd.start_scaled(*start, scale);
                }
            }
            if F::FORM == Form::ScaleAndMin {
                encoded.sum = sum_of(&codes) as f32 * scale;
            }
        }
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
        let mut all = [[[simd.splat(0.0); 2]; COUNT]; PANELS];
        for panel in 0..PANELS {
            units[panel].scales.expand(simd, &mut all[panel]);
        }
        for (block, rows) in chunks[..COUNT].iter().enumerate() {
            let (mut codes, mut factors) =
                ([&units[0].codes[block]; PANELS], [all[0][block]; PANELS]);
            for panel in 1..PANELS {
                (codes[panel], factors[panel]) = (&units[panel].codes[block], all[panel][block]);
            }
            Self::accumulate_block(simd, codes, factors, rows, sums, ahead);
            ahead.advance(size_of::<Self>() / COUNT);
        }
    }
}
