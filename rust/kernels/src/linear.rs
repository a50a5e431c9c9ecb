//! Rows of activations times a packed matrix.
//!
//! Up to six rows make one *tile*, which streams through the weights at the speed of memory. More
//! rows make several tiles, which take turns on a cached panel of weights while the next arrives.

use std::cell::RefCell;
use std::ops::Range;

use crate::formats::Unit;
use crate::matrix::{Matrix, for_precision};
use crate::memory::{Disjoint, scratch};
use crate::pool::{Cpu, Turn};
use crate::simd::{LANES, Lanes, Lookahead, Simd, TILE_ROWS, for_height, vectorised};
use crate::{Error, require};

/// Larger batches are split, which bounds the scratch memory and keeps activations in cache.
pub(crate) const MAX_ROWS: usize = 40 * TILE_ROWS;
/// How far ahead of a lone tile its weights are requested.
const LOOKAHEAD_BYTES: usize = 3072;

thread_local! {
    static ENCODED: RefCell<(Vec<Lanes>, Vec<f32>)> = RefCell::default();
    static ROW_SCRATCH: RefCell<Vec<Lanes>> = RefCell::default();
}

pub(crate) enum Output<'a> {
    Replace(&'a mut [f32]),
    AddTo(&'a mut [f32]),
}

impl Matrix {
    /// `out = rows * transposed weights`, both row-major.
    pub fn apply(&self, cpu: Cpu, rows: &[f32], out: &mut [f32]) -> Result<(), Error> {
        let (inputs, outputs) = (self.inputs(), self.outputs());
        let fits = rows.len() * outputs == out.len() * inputs && rows.len().is_multiple_of(inputs);
        require(fits, "the rows do not fit the matrix")?;
        let mut turn = cpu.take_turn();
        for (rows, out) in rows
            .chunks(MAX_ROWS * inputs)
            .zip(out.chunks_mut(MAX_ROWS * outputs))
        {
            let copy =
                |row: usize, to: &mut [f32]| to.copy_from_slice(&rows[row * inputs..][..inputs]);
            self.multiply(&mut turn, &copy, None, Output::Replace(out));
        }
        Ok(())
    }

    /// `fill` writes the row of activations with the given number.
    pub(crate) fn multiply(
        &self,
        turn: &mut Turn,
        fill: &(dyn Fn(usize, &mut [f32]) + Sync),
        bias: Option<&[f32]>,
        output: Output,
    ) {
        let (out, add) = match output {
            Output::Replace(out) => (out, false),
            Output::AddTo(out) => (out, true),
        };
        let rows = out.len() / self.outputs();
        if rows == 0 {
            return;
        }
        let tiles = Tiles::of(rows);
        let sink = Sink {
            out: Disjoint::new(out),
            outputs: self.outputs(),
            bias,
            add,
        };
        ENCODED.with_borrow_mut(|(chunks, scales)| {
            for_precision!(self.precision(), |U| {
                let chunks = scratch(chunks, rows * self.inputs().div_ceil(U::INPUTS) * U::CHUNKS);
                let scales = scratch(scales, rows);
                encode::<U>(turn, tiles, self.inputs(), fill, chunks, scales);
                multiply::<U>(turn, self.panels.items(), tiles, chunks, scales, &sink);
            })
        });
    }
}

/// Rows split as evenly as can be, since a short tile cannot keep the multipliers busy.
#[derive(Clone, Copy)]
pub(crate) struct Tiles {
    pub rows: usize,
    pub count: usize,
}

impl Tiles {
    pub fn of(rows: usize) -> Self {
        Self {
            rows,
            count: rows.div_ceil(TILE_ROWS),
        }
    }

    pub fn rows_of(self, tile: usize) -> Range<usize> {
        (tile * self.rows).div_ceil(self.count)..((tile + 1) * self.rows).div_ceil(self.count)
    }

    fn holding(self, row: usize) -> Range<usize> {
        self.rows_of(row * self.count / self.rows)
    }
}

fn encode<U: Unit>(
    turn: &mut Turn,
    tiles: Tiles,
    inputs: usize,
    fill: &(dyn Fn(usize, &mut [f32]) + Sync),
    chunks: &mut [Lanes],
    scales: &mut [f32],
) {
    let (isa, row_chunks) = (turn.isa, chunks.len() / tiles.rows);
    let (chunks, scales) = (Disjoint::new(chunks), Disjoint::new(scales));
    turn.run(tiles.rows, |row| {
        ROW_SCRATCH.with_borrow_mut(|values| {
            let values = scratch(values, inputs.next_multiple_of(U::INPUTS) / LANES);
            let (used, padding) = values.as_flattened_mut().split_at_mut(inputs);
            fill(row, used);
            padding.fill(0.0);
            // SAFETY: each task has a row of its own.
            let scale = unsafe { scales.part(row..row + 1) };
            scale[0] = vectorised!(isa, |_| U::encode(values));
            let tile = tiles.holding(row);
            for (index, chunk) in values[..row_chunks].iter().enumerate() {
                let at = tile.start * row_chunks + index * tile.len() + (row - tile.start);
                // SAFETY: tiles do not overlap, and within one the rows are interleaved.
                unsafe { chunks.part(at..at + 1)[0] = *chunk };
            }
        })
    });
}

struct Sink<'a> {
    out: Disjoint<'a, f32>,
    outputs: usize,
    bias: Option<&'a [f32]>,
    add: bool,
}

impl Sink<'_> {
    /// # Safety
    /// No other thread may be writing this panel.
    #[inline(always)]
    unsafe fn write(&self, panel: usize, first_row: usize, sums: &[Lanes], scales: &[f32]) {
        let first = panel * LANES;
        let width = LANES.min(self.outputs - first);
        let bias = self.bias.map(|all| &all[first..][..width]);
        for (row, (sums, &scale)) in (first_row..).zip(sums.iter().zip(scales)) {
            let at = row * self.outputs + first;
            // SAFETY: these columns belong to the caller's panel alone.
            let out = unsafe { self.out.part(at..at + width) };
            let mut values = *sums;
            values.iter_mut().for_each(|value| *value *= scale);
            for addends in [bias, self.add.then_some(&*out)].into_iter().flatten() {
                values
                    .iter_mut()
                    .zip(addends)
                    .for_each(|(value, addend)| *value += addend);
            }
            match out.as_chunks_mut().0 {
                [whole] => *whole = values,
                _ => out.copy_from_slice(&values[..width]),
            }
        }
    }
}

fn multiply<U: Unit>(
    turn: &mut Turn,
    weights: &[U],
    tiles: Tiles,
    chunks: &[Lanes],
    scales: &[f32],
    sink: &Sink,
) {
    let (isa, panels) = (turn.isa, sink.outputs.div_ceil(LANES));
    let units = weights.len() / panels;
    turn.run(panels, |panel| {
        let weights = &weights[panel * units..][..units];
        let addresses = weights.as_ptr_range();
        for tile in 0..tiles.count {
            let ahead = match tiles.count {
                1 => Lookahead::at(addresses.start.wrapping_byte_add(LOOKAHEAD_BYTES).cast()),
                _ => Lookahead::share(
                    addresses.end.cast(),
                    size_of_val(weights),
                    tile,
                    tiles.count,
                ),
            };
            let rows = tiles.rows_of(tile);
            let chunks = &chunks[rows.start * units * U::CHUNKS..];
            for_height!(rows.len(), |ROWS| vectorised!(isa, |simd| {
                let sums = multiply_tile::<_, U, ROWS>(simd, weights, chunks.as_chunks().0, ahead);
                // SAFETY: each task has a panel of its own.
                unsafe { sink.write(panel, rows.start, &sums, &scales[rows.start..]) };
            }));
        }
    });
}

#[inline(always)]
pub(crate) fn multiply_tile<S: Simd, U: Unit, const ROWS: usize>(
    simd: S,
    weights: &[U],
    chunks: &[[Lanes; ROWS]],
    mut ahead: Lookahead,
) -> [Lanes; ROWS] {
    let mut held = [simd.splat(0.0); ROWS];
    for (unit, chunks) in weights.iter().zip(chunks.chunks_exact(U::CHUNKS)) {
        unit.accumulate(simd, chunks, &mut held, &mut ahead);
    }
    let mut sums = [[0.0; LANES]; ROWS];
    for row in 0..ROWS {
        sums[row] = simd.store(held[row]);
    }
    sums
}
