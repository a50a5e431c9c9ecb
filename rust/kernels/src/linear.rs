//! Rows of activations times a packed matrix.
//!
//! A few rows make one *tile*, which streams through the weights at the speed of memory. More
//! rows make several tiles, which take turns on a cached strip of weights while the next arrives.

use std::cell::RefCell;
use std::ops::Range;

use crate::formats::Unit;
use crate::matrix::Matrix;
use crate::memory::{Disjoint, Scratch};
use crate::pool::{Cpu, Turn};
use crate::precision::for_precision;
use crate::simd::{Isa, LANES, Lanes, Lookahead, Simd, for_tile, vectorised};
use crate::{Error, require};

/// Larger batches are split, which bounds the scratch memory and keeps activations in cache.
pub(crate) const MAX_ROWS: usize = 240;
/// How far ahead of a lone tile its weights are requested, for each of its panels.
const LOOKAHEAD_BYTES: usize = 3072;

thread_local! {
    static ENCODED: RefCell<(Scratch, Scratch)> = RefCell::default();
    static ROW_SCRATCH: RefCell<Scratch> = RefCell::default();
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
        self.check(cpu)?;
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
        let (tiles, out) = (Tiles::of(rows, turn.isa), Disjoint::new(out));
        for band in &self.bands {
            let sink = Sink {
                out: &out,
                stride: self.outputs(),
                outputs: band.outputs.clone(),
                bias,
                add,
            };
            ENCODED.with_borrow_mut(|(chunks, scales)| {
                for_precision!(band.precision, |U| {
                    let chunks = chunks.take(rows * self.inputs().div_ceil(U::INPUTS) * U::CHUNKS);
                    let scales = scales.take(rows);
                    encode::<U>(turn, tiles, self.inputs(), fill, chunks, scales);
                    multiply::<U>(turn, band.strips.items(), tiles, chunks, scales, &sink);
                })
            });
        }
    }
}

/// Rows split as evenly as can be, since a short tile cannot keep the multipliers busy.
#[derive(Clone, Copy)]
pub(crate) struct Tiles {
    pub rows: usize,
    pub count: usize,
}

impl Tiles {
    pub fn of(rows: usize, isa: Isa) -> Self {
        Self {
            rows,
            count: rows.div_ceil(isa.tile_shape().0),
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
            let values = values.take::<Lanes>(inputs.next_multiple_of(U::INPUTS) / LANES);
            let (used, padding) = values.as_flattened_mut().split_at_mut(inputs);
            fill(row, used);
            padding.fill(0.0);
            // SAFETY: each task has a row of its own.
            let scale = unsafe { scales.part(row..row + 1) };
            scale[0] = vectorised!(isa, |simd| U::encode(simd, values));
            let tile = tiles.holding(row);
            for (index, chunk) in values[..row_chunks].iter().enumerate() {
                let at = tile.start * row_chunks + index * tile.len() + (row - tile.start);
                // SAFETY: tiles do not overlap, and within one the rows are interleaved.
                unsafe { chunks.part(at..at + 1)[0] = *chunk };
            }
        })
    });
}

/// Where the sums of one band go.
struct Sink<'a> {
    out: &'a Disjoint<'a, f32>,
    /// The length of a row of `out`.
    stride: usize,
    outputs: Range<usize>,
    bias: Option<&'a [f32]>,
    add: bool,
}

impl Sink<'_> {
    /// Requests a tile's outputs, which a large batch has pushed out of the cache.
    #[inline(always)]
    fn prefetch(&self, simd: impl Simd, panels: Range<usize>, rows: Range<usize>) {
        for row in rows {
            for panel in panels.clone() {
                simd.prefetch(
                    self.out
                        .address(row * self.stride + self.outputs.start + panel * LANES),
                );
            }
        }
    }

    /// # Safety
    /// No other thread may be writing this panel.
    #[inline(always)]
    unsafe fn write(&self, panel: usize, first_row: usize, sums: &[Lanes], scales: &[f32]) {
        let first = self.outputs.start + panel * LANES;
        let width = LANES.min(self.outputs.end - first);
        let bias = self.bias.map(|all| &all[first..][..width]);
        for (row, (sums, &scale)) in (first_row..).zip(sums.iter().zip(scales)) {
            let at = row * self.stride + first;
            // SAFETY: these columns belong to the caller's panel alone.
            let out = unsafe { self.out.part(at..at + width) };
            // The same, but a length that the compiler knows makes it a few vector instructions.
            match out.first_chunk_mut::<LANES>() {
                Some(whole) => self.finish(whole, *sums, scale, bias),
                None => self.finish(out, *sums, scale, bias),
            }
        }
    }

    #[inline(always)]
    fn finish(&self, out: &mut [f32], mut values: Lanes, scale: f32, bias: Option<&[f32]>) {
        let values = &mut values[..out.len()];
        values.iter_mut().for_each(|value| *value *= scale);
        if let Some(bias) = bias {
            add(values, bias);
        }
        if self.add {
            add(values, out);
        }
        out.copy_from_slice(values);
    }
}

#[inline(always)]
fn add(values: &mut [f32], addends: &[f32]) {
    let addends = &addends[..values.len()];
    for (value, addend) in values.iter_mut().zip(addends) {
        *value += addend;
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
    let (isa, panels) = (turn.isa, sink.outputs.len().div_ceil(LANES));
    let width = isa.tile_shape().1;
    let strips = panels.div_ceil(width);
    let (strip_units, row_chunks) = (weights.len() / strips, chunks.len() / tiles.rows);
    turn.run(strips, |number| {
        let strip = &weights[number * strip_units..][..strip_units];
        // A lone tile requests its own weights. Several share the requests for the next strip.
        let bytes = size_of_val(strip);
        let distance = if tiles.count == 1 {
            LOOKAHEAD_BYTES * width
        } else {
            bytes
        };
        let later = strip.as_ptr().wrapping_byte_add(distance).cast();
        for tile in 0..tiles.count {
            let rows = tiles.rows_of(tile);
            let chunks = &chunks[rows.start * row_chunks..];
            for_tile!(isa, rows.len(), |simd, ROWS, PANELS| {
                let units = strip
                    .as_chunks::<PANELS>()
                    .0
                    .iter()
                    .map(<[U; PANELS]>::each_ref);
                sink.prefetch(
                    simd,
                    number * PANELS..(number + 1) * PANELS,
                    rows.start..rows.start + ROWS,
                );
                let ahead = Lookahead::share(later, bytes, tile, tiles.count);
                let sums =
                    multiply_tile::<_, U, ROWS, PANELS>(simd, units, chunks.as_chunks().0, ahead);
                for (panel, sums) in (number * PANELS..panels).zip(&sums) {
                    // SAFETY: each task has panels of its own.
                    unsafe { sink.write(panel, rows.start, sums, &scales[rows.start..]) };
                }
            });
        }
    });
}

/// For each panel, the sums of each row.
#[inline(always)]
pub(crate) fn multiply_tile<'a, S: Simd, U: Unit, const ROWS: usize, const PANELS: usize>(
    simd: S,
    weights: impl Iterator<Item = [&'a U; PANELS]>,
    chunks: &[[Lanes; ROWS]],
    mut ahead: Lookahead<PANELS>,
) -> [[Lanes; ROWS]; PANELS] {
    let mut held = [[simd.splat(0.0); PANELS]; ROWS];
    for (units, chunks) in weights.zip(chunks.chunks_exact(U::CHUNKS)) {
        U::accumulate(simd, units, chunks, &mut held, &mut ahead);
    }
    let mut sums = [[[0.0; LANES]; ROWS]; PANELS];
    for panel in 0..PANELS {
        for row in 0..ROWS {
            sums[panel][row] = simd.store(held[row][panel]);
        }
    }
    sums
}
