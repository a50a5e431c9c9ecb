//! The integers of one quantised block, 32 for each of sixteen outputs, at their stored width.
//!
//! A *quad* is four successive codes of each output, one to a byte, as dot-product instructions
//! take them. Narrower codes are packed so that a few shifts and masks give a quad.

use bytemuck::{Pod, Zeroable};

use crate::simd::{LANES, Simd, Words};

pub(crate) const BLOCK_INPUTS: usize = 32;
pub(crate) const QUADS: usize = BLOCK_INPUTS / 4;

/// One output's codes.
pub(crate) type Quads = [u32; QUADS];

pub(crate) trait Codes: Pod + Send + Sync {
    /// Whether a quad's bytes are signed. Otherwise they are below 64.
    const SIGNED: bool = false;
    /// Subtracted from each unsigned code. It centres them, which keeps AVX2's sums in 16 bits.
    const ZERO: i32 = 0;

    fn set(&mut self, output: usize, quads: Quads);
    fn quad<S: Simd>(&self, simd: S, index: usize) -> S::Ints;
}

/// The same value in each byte of a word.
pub(crate) const fn each_byte(value: u8) -> u32 {
    value as u32 * 0x0101_0101
}

/// Codes of four bits: two quads share each byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Bits4<const ZERO: i32>([Words; QUADS / 2]);

impl<const ZERO: i32> Codes for Bits4<ZERO> {
    const ZERO: i32 = ZERO;

    #[inline(always)]
    fn set(&mut self, output: usize, quads: Quads) {
        for (words, [low, high]) in self.0.iter_mut().zip(quads.as_chunks().0) {
            words[output] = low & each_byte(15) | (high & each_byte(15)) << 4;
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, simd: S, index: usize) -> S::Ints {
        simd.bits(&self.0[index / 2], 4 * (index % 2), 0, each_byte(15))
    }
}

/// Codes of five bits: the low four as in `Bits4`, and the fifth of all eight quads in one byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Bits5 {
    low: Bits4<0>,
    high: Words,
}

impl Codes for Bits5 {
    const ZERO: i32 = 16;

    #[inline(always)]
    fn set(&mut self, output: usize, quads: Quads) {
        self.low.set(output, quads);
        let fifth = |index: usize| (quads[index] >> 4 & each_byte(1)) << index;
        self.high[output] = (0..QUADS).map(fifth).sum();
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, simd: S, index: usize) -> S::Ints {
        let fifth = simd.bits(&self.high, index, 4, each_byte(16));
        simd.or(self.low.quad(simd, index), fifth)
    }
}

/// Four quads of six bits in three: the fourth is spread over the top bits of the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct FourInThree([Words; 3]);

impl FourInThree {
    #[inline(always)]
    pub fn set(&mut self, output: usize, quads: [u32; 4]) {
        for (index, words) in self.0.iter_mut().enumerate() {
            words[output] = quads[index] | (quads[3] >> (2 * index) & each_byte(3)) << 6;
        }
    }

    #[inline(always)]
    pub fn quad<S: Simd>(&self, simd: S, index: usize) -> S::Ints {
        if index < 3 {
            return simd.bits(&self.0[index], 0, 0, each_byte(63));
        }
        let low = simd.bits(&self.0[0], 6, 0, each_byte(3));
        let middle = simd.bits(&self.0[1], 6, 2, each_byte(3 << 2));
        let high = simd.bits(&self.0[2], 6, 4, each_byte(3 << 4));
        simd.or(simd.or(low, middle), high)
    }
}

/// Codes of six bits.
pub(crate) type Bits6 = [FourInThree; 2];

impl Codes for Bits6 {
    const ZERO: i32 = 32;

    #[inline(always)]
    fn set(&mut self, output: usize, quads: Quads) {
        for (half, quads) in self.iter_mut().zip(quads.as_chunks().0) {
            half.set(output, *quads);
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, simd: S, index: usize) -> S::Ints {
        self[index / 4].quad(simd, index % 4)
    }
}

/// Signed codes of eight bits.
pub(crate) type Bits8 = [Words; QUADS];

impl Codes for Bits8 {
    const SIGNED: bool = true;

    #[inline(always)]
    fn set(&mut self, output: usize, quads: Quads) {
        for (words, quad) in self.iter_mut().zip(quads) {
            words[output] = quad;
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, simd: S, index: usize) -> S::Ints {
        simd.load_ints(&self[index])
    }
}

/// Codes of four bits that choose among the unevenly spaced values of the IQ4 types.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct NonLinear(Bits4<0>);

impl NonLinear {
    const VALUES: [i8; LANES] = [
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    ];
}

impl Codes for NonLinear {
    const SIGNED: bool = true;

    #[inline(always)]
    fn set(&mut self, output: usize, quads: Quads) {
        self.0.set(output, quads);
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, simd: S, index: usize) -> S::Ints {
        simd.look_up(Self::VALUES, self.0.quad(simd, index))
    }
}
