//! The quantised types of GGUF files, and how one output's stored block goes into a unit.
//!
//! Codes and scales are only moved, so each weight keeps its value, and nearly its size.

use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned};
use half::f16;

use super::Unit;
use super::blocks::Blocks;
use super::codes::{Bits4, Bits5, Bits6, Bits8, Codes, NonLinear, Quads, each_byte};
use super::floats::F16Line;
use super::scales::{SignedBytes, SixBitPairs};

pub(crate) type Q4_0 = Blocks<Bits4<8>, F16Line, 1>;
pub(crate) type Q4_1 = Blocks<Bits4<0>, [F16Line; 2], 1>;
pub(crate) type Q5_0 = Blocks<Bits5, F16Line, 1>;
pub(crate) type Q5_1 = Blocks<Bits5, [F16Line; 2], 1>;
pub(crate) type Q8_0 = Blocks<Bits8, F16Line, 1>;
pub(crate) type Iq4Nl = Blocks<NonLinear, F16Line, 1>;
pub(crate) type Q4K = Blocks<Bits4<0>, SixBitPairs, 8>;
pub(crate) type Q5K = Blocks<Bits5, SixBitPairs, 8>;
pub(crate) type Q6K = Blocks<Bits6, SignedBytes<4>, 8>;
pub(crate) type Iq4Xs = Blocks<NonLinear, SignedBytes<2>, 8>;

/// A unit that is made of a file's blocks.
pub(crate) trait FromStored: Unit {
    /// The size in the file of one output's `INPUTS` weights.
    const BYTES: usize;

    fn set(&mut self, output: usize, stored: Fields);
}

/// A stored block, whose fields are taken in turn.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    #[inline(always)]
    fn next<T: bytemuck::Pod>(&mut self) -> T {
        let (field, rest) = self.0.split_at(size_of::<T>());
        self.0 = rest;
        pod_read_unaligned(field)
    }

    /// Sixteen bytes, whose low halves are the first codes and whose high halves the last.
    #[inline(always)]
    fn nibbles(&mut self) -> Quads {
        let words: [u32; 4] = self.next();
        from_fn(|quad| words[quad % 4] >> (4 * (quad / 4)) & each_byte(15))
    }

    /// A word with each code's fifth bit, then `nibbles`.
    #[inline(always)]
    fn five_bits(&mut self) -> Quads {
        let (high, low): (u32, _) = (self.next(), self.nibbles());
        // The product moves four neighbouring bits to a byte each.
        let spread = |quad: usize| ((high >> (4 * quad) & 15) * 0x0020_4081) & each_byte(1);
        from_fn(|quad| low[quad] | spread(quad) << 4)
    }
}

/// Some bits of each of 32 bytes, moved from bit `from` to bit `to`.
#[inline(always)]
fn bits(bytes: Quads, from: usize, count: usize, to: usize) -> Quads {
    bytes.map(|word| (word >> from & each_byte((1 << count) - 1)) << to)
}

#[inline(always)]
fn joined(low: Quads, high: Quads) -> Quads {
    from_fn(|quad| low[quad] | high[quad])
}

/// Implements `FromStored` for a type of one block: a scale, perhaps a minimum, then the codes.
macro_rules! single_block {
    ($unit:ty, $bytes:literal, $codes:ident) => {
        impl FromStored for $unit {
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn set(&mut self, output: usize, mut stored: Fields) {
                let lines: &mut [F16Line] =
                    bytemuck::cast_slice_mut(std::slice::from_mut(&mut self.scales));
                lines
                    .iter_mut()
                    .for_each(|line| line[output] = stored.next());
                self.codes[0].set(output, stored.$codes());
            }
        }
    };
}

single_block!(Q4_0, 18, nibbles);
single_block!(Q4_1, 20, nibbles);
single_block!(Q5_0, 22, five_bits);
single_block!(Q5_1, 24, five_bits);
single_block!(Q8_0, 34, next);
single_block!(Iq4Nl, 18, nibbles);

impl SixBitPairs {
    /// Takes the two steps and the twelve bytes of multiples that begin a Q4_K or Q5_K block.
    #[inline(always)]
    fn set(&mut self, output: usize, stored: &mut Fields) {
        self.steps[0][output] = stored.next();
        self.steps[1][output] = -stored.next::<f16>();
        let [scales, mins, rest]: [u32; 3] = stored.next();
        let later = |first: u32, low: u32| low & each_byte(15) | first >> 2 & each_byte(3 << 4);
        let quads = [
            scales & each_byte(63),
            later(scales, rest),
            mins & each_byte(63),
            later(mins, rest >> 4),
        ];
        self.multiples.set(output, quads);
    }
}

impl FromStored for Q4K {
    const BYTES: usize = 144;

    #[inline(always)]
    fn set(&mut self, output: usize, mut stored: Fields) {
        self.scales.set(output, &mut stored);
        let low: [Quads; 4] = stored.next();
        for (block, codes) in self.codes.iter_mut().enumerate() {
            codes.set(output, bits(low[block / 2], 4 * (block % 2), 4, 0));
        }
    }
}

impl FromStored for Q5K {
    const BYTES: usize = 176;

    #[inline(always)]
    fn set(&mut self, output: usize, mut stored: Fields) {
        self.scales.set(output, &mut stored);
        let (high, low): (Quads, [Quads; 4]) = (stored.next(), stored.next());
        for (block, codes) in self.codes.iter_mut().enumerate() {
            let low = bits(low[block / 2], 4 * (block % 2), 4, 0);
            codes.set(output, joined(low, bits(high, block, 1, 4)));
        }
    }
}

impl FromStored for Q6K {
    const BYTES: usize = 210;

    #[inline(always)]
    fn set(&mut self, output: usize, mut stored: Fields) {
        let (low, high): ([[Quads; 2]; 2], [Quads; 2]) = (stored.next(), stored.next());
        for (block, codes) in self.codes.iter_mut().enumerate() {
            let (half, within) = (block / 4, block % 4);
            let low = bits(low[half][within % 2], 4 * (within / 2), 4, 0);
            codes.set(output, joined(low, bits(high[half], 2 * within, 2, 4)));
        }
        for words in &mut self.scales.multiples {
            words[output] = stored.next::<u32>() ^ each_byte(128);
        }
        self.scales.step[output] = stored.next();
    }
}

impl FromStored for Iq4Xs {
    const BYTES: usize = 136;

    #[inline(always)]
    fn set(&mut self, output: usize, mut stored: Fields) {
        self.scales.step[output] = stored.next();
        let (high, low): (u16, u32) = (stored.next(), stored.next());
        // The file's multiples are 32 too high.
        let multiples: [u8; 8] = from_fn(|block| {
            (low >> (4 * block) & 15) as u8 + 16 * (high >> (2 * block) & 3) as u8 + (128 - 32)
        });
        let quads: [u32; 2] = cast(multiples);
        for (words, quad) in self.scales.multiples.iter_mut().zip(quads) {
            words[output] = quad;
        }
        for codes in &mut self.codes {
            codes.set(output, stored.nibbles());
        }
    }
}
