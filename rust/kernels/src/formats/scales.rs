//! What turns the codes of a unit's blocks into weights, as it is stored.

use bytemuck::{Pod, Zeroable};

use super::codes::FourInThree;
use super::floats::F16Line;
use super::unrolled;
use crate::simd::{Simd, Words};

/// The meaning of a block's two factors.
#[derive(PartialEq, Eq)]
pub(crate) enum Form {
    /// A weight is the first times its code.
    Scale,
    /// A weight is the first times its code as stored, plus the second.
    ScaleAndMin,
    /// Each scales the codes of half the block.
    TwoScales,
}

pub(crate) trait Scales: Pod + Send + Sync {
    const FORM: Form;

    /// Writes the two factors of each block of the unit. All are exact in float32.
    fn expand<S: Simd>(&self, simd: S, factors: &mut [[S::Floats; 2]]);
}

/// A scale for the one block.
impl Scales for F16Line {
    const FORM: Form = Form::Scale;

    #[inline(always)]
    fn expand<S: Simd>(&self, simd: S, factors: &mut [[S::Floats; 2]]) {
        factors[0][0] = simd.widen_f16(self);
    }
}

/// A scale and a minimum for the one block.
impl Scales for [F16Line; 2] {
    const FORM: Form = Form::ScaleAndMin;

    #[inline(always)]
    fn expand<S: Simd>(&self, simd: S, factors: &mut [[S::Floats; 2]]) {
        factors[0] = [simd.widen_f16(&self[0]), simd.widen_f16(&self[1])];
    }
}

/// Byte `index` of each word.
#[inline(always)]
fn byte<S: Simd>(simd: S, words: &Words, index: usize) -> S::Floats {
    simd.to_floats(simd.bits(words, 8 * index, 0, 0xff))
}

/// For each of eight blocks, a scale and a minimum as six-bit multiples of a step.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SixBitPairs {
    /// The eight scales, then the eight minimums.
    pub multiples: FourInThree,
    pub steps: [F16Line; 2],
}

impl Scales for SixBitPairs {
    const FORM: Form = Form::ScaleAndMin;

    #[inline(always)]
    fn expand<S: Simd>(&self, simd: S, factors: &mut [[S::Floats; 2]]) {
        unrolled!(16, |index| {
            let words = simd.store_ints(self.multiples.quad(simd, index / 4));
            let step = simd.widen_f16(&self.steps[index / 8]);
            factors[index % 8][index / 8] = simd.mul(byte(simd, &words, index % 4), step);
        });
    }
}

/// For each of eight blocks, one scale or two as signed eight-bit multiples of a step.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SignedBytes<const WORDS: usize> {
    /// Each is stored 128 too high.
    pub multiples: [Words; WORDS],
    pub step: F16Line,
}

// SAFETY: both fields are plain data, and their sizes are multiples of the alignment.
unsafe impl<const WORDS: usize> Zeroable for SignedBytes<WORDS> {}
// SAFETY: as above.
unsafe impl<const WORDS: usize> Pod for SignedBytes<WORDS> {}

impl<const WORDS: usize> Scales for SignedBytes<WORDS> {
    const FORM: Form = match WORDS {
        2 => Form::Scale,
        _ => Form::TwoScales,
    };

    #[inline(always)]
    fn expand<S: Simd>(&self, simd: S, factors: &mut [[S::Floats; 2]]) {
        let step = simd.widen_f16(&self.step);
        let (bias, each) = (simd.mul(step, simd.splat(-128.0)), WORDS / 2);
        unrolled!(16, |index| {
            if let Some(words) = self.multiples.get(index / 4) {
                let multiple = byte(simd, words, index % 4);
                factors[index / each][index % each] = simd.mul_add(multiple, step, bias);
            }
        });
    }
}
