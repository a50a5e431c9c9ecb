//! How weights and KV are stored, and the innermost loop over each format.
//!
//! A *unit* holds the weights of sixteen outputs for a run of inputs. A tile's activations come in
//! *chunks* of sixteen 32-bit words, one chunk for each row in turn.

pub(crate) mod blocks;
mod codes;
pub(crate) mod floats;
pub(crate) mod ggml;
pub(crate) mod int8;
mod scales;

use bytemuck::Pod;

use crate::simd::{Lanes, Lookahead, Simd};

/// A tile's running sums: for each row, those of each panel.
pub(crate) type Sums<S, const ROWS: usize, const PANELS: usize> =
    [[<S as Simd>::Floats; PANELS]; ROWS];

pub(crate) trait Unit: Pod + Send + Sync {
    const INPUTS: usize;
    /// How many chunks of each row's activations go with one unit.
    const CHUNKS: usize;

    fn unpack(&self, output: usize, values: &mut [f32]);
    /// Rewrites a row of activations as chunks, in place. Returns the factor that its sums lack.
    fn encode(simd: impl Simd, row: &mut [Lanes]) -> f32;
    /// Adds the products of one unit of each panel to `sums`.
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        units: [&Self; PANELS],
        chunks: &[[Lanes; ROWS]],
        sums: &mut Sums<S, ROWS, PANELS>,
        ahead: &mut Lookahead<PANELS>,
    );
}

/// A unit that is made by rounding floats.
pub(crate) trait FromFloats: Unit {
    /// `values` holds each input's weights for the sixteen outputs.
    fn pack(values: &[Lanes]) -> Self;
}

/// Repeats `$body` for the first `$count` numbers, 8 or 16. The compiler would leave a loop of tall
/// tiles rolled, and its counting would take issue slots from the multiplications.
macro_rules! unrolled {
    (8, |$name:ident| $body:block) => {
        unrolled!($name, $body, 0 1 2 3 4 5 6 7)
    };
    (16, |$name:ident| $body:block) => {
        unrolled!($name, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($name:ident, $body:block, $($each:literal)*) => {
        $({
            let $name: usize = $each;
            $body
        })*
    };
}
use unrolled;
