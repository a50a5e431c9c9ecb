//! Causal attention over paged KV, for one layer of a ragged batch.
//!
//! Positions that a query may not see get a weight of exactly zero, and lanes follow absolute
//! positions. So a query's result does not depend on which other queries share its tile.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use crate::formats::Unit;
use crate::formats::floats::{F16Line, accumulate_line};
use crate::kv::{self, BLOCK_TOKENS, Job, Kv, KvLine, KvShape};
use crate::linear::{Tiles, multiply_tile};
use crate::math::{exp, larger, rms_norm, rotate};
use crate::memory::{Disjoint, Scratch};
use crate::pool::Turn;
use crate::simd::{Isa, LANES, Lanes, Lookahead, Simd, for_tile, vectorised};

/// Below this many pages, writing them takes less time than waking another thread.
const PARALLEL_WRITES: usize = 8;
/// How many halves of pages ahead of their use they are requested.
const LOOKAHEAD_STOPS: usize = 2;

thread_local! {
    static TASK_SCRATCH: RefCell<Scratch> = RefCell::default();
}

pub(crate) struct Attention<'a> {
    pub layer: usize,
    pub heads: usize,
    /// How many positions a query sees, its own included.
    pub window: usize,
    pub query_norm: Option<&'a [f32]>,
    pub key_norm: Option<&'a [f32]>,
    pub epsilon: f32,
    pub jobs: &'a [Job<'a>],
    /// For each token: its queries, keys and values.
    pub projected: &'a [f32],
    /// For each token: the cosines and sines of its position.
    pub turns: &'a [f32],
    /// Whether queries are computed only for the rows that need logits.
    pub wanted_only: bool,
}

/// Some of a job's queries to one head of KV, counted over its tokens and the heads that share it.
struct QueryTile<'a> {
    blocks: &'a [u32],
    queries: Range<usize>,
    /// The position, row of input and row of output of the job's first token with a query.
    position: usize,
    row: usize,
    out_row: usize,
}

impl Attention<'_> {
    /// Stores every token's key and value, then writes a row of `out` for each token with a query.
    pub fn run(&self, turn: &mut Turn, kv: &mut Kv, out: &mut [f32]) {
        if kv.shape.half {
            self.store::<F16Line>(turn, kv);
            self.attend::<F16Line>(turn, kv, out);
        } else {
            self.store::<Lanes>(turn, kv);
            self.attend::<Lanes>(turn, kv, out);
        }
    }

    /// `head` counts through a row's queries, keys and values.
    #[inline(always)]
    fn head(&self, shape: KvShape, row: usize, head: usize) -> &[f32] {
        let at = row * (self.heads + 2 * shape.heads) + head;
        &self.projected[at * shape.head_size..][..shape.head_size]
    }

    #[inline(always)]
    fn positioned(&self, values: &[f32], norm: Option<&[f32]>, row: usize, out: &mut [f32]) {
        out.copy_from_slice(values);
        if let Some(weights) = norm {
            rms_norm(out, weights, self.epsilon);
        }
        rotate(out, &self.turns[row * values.len()..][..values.len()]);
    }

    fn store<L: KvLine>(&self, turn: &mut Turn, kv: &mut Kv) {
        let (isa, shape) = (turn.isa, kv.shape);
        let pages = Disjoint::new(kv.pages.items_mut::<[L; LANES]>());
        let store_head = |head: usize| {
            let mut both = vec![[0.0; LANES]; 2 * shape.head_units()];
            let (key, value) = both.split_at_mut(shape.head_units());
            let mut row = 0;
            for job in self.jobs {
                for position in job.start..job.start + job.tokens.len() {
                    let page = shape.page(job.blocks[position / BLOCK_TOKENS], self.layer, head);
                    // SAFETY: each task has a head of its own, and so pages of its own.
                    let page = unsafe { pages.part(page) };
                    let raw_key = self.head(shape, row, self.heads + head);
                    let raw_value = self.head(shape, row, self.heads + shape.heads + head);
                    value.as_flattened_mut()[..shape.head_size].copy_from_slice(raw_value);
                    vectorised!(isa, |simd| {
                        let to = &mut key.as_flattened_mut()[..shape.head_size];
                        self.positioned(raw_key, self.key_norm, row, to);
                        kv::write(simd, page, position % BLOCK_TOKENS, key, value);
                    });
                    row += 1;
                }
            }
        };
        if self.turns.len() / shape.head_size * shape.heads < PARALLEL_WRITES {
            (0..shape.heads).for_each(store_head);
        } else {
            turn.run(shape.heads, store_head);
        }
    }

    fn query_tiles(&self, group: usize, isa: Isa) -> Vec<QueryTile<'_>> {
        let mut all = Vec::new();
        let (mut row, mut out_row) = (0, 0);
        for job in self.jobs {
            let asking = if self.wanted_only {
                job.rows
            } else {
                job.tokens.len()
            };
            let silent = job.tokens.len() - asking;
            let tiles = Tiles::of(asking * group, isa);
            all.extend((0..tiles.count).map(|tile| QueryTile {
                blocks: job.blocks,
                queries: tiles.rows_of(tile),
                position: job.start + silent,
                row: row + silent,
                out_row,
            }));
            row += job.tokens.len();
            out_row += asking;
        }
        all
    }

    fn attend<L: KvLine>(&self, turn: &mut Turn, kv: &Kv, out: &mut [f32]) {
        let (isa, out) = (turn.isa, Disjoint::new(out));
        let tiles = self.query_tiles(self.heads / kv.shape.heads, isa);
        turn.run(kv.shape.heads * tiles.len(), |task| {
            let (head, tile) = (task / tiles.len(), &tiles[task % tiles.len()]);
            TASK_SCRATCH.with_borrow_mut(|space| {
                for_tile!(isa, tile.queries.len(), |simd, ROWS, PANELS| {
                    self.attend_tile::<_, L, ROWS, PANELS>(simd, kv, head, tile, space, &out)
                })
            });
        });
    }

    #[inline(always)]
    fn attend_tile<S: Simd, L: KvLine, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        kv: &Kv,
        kv_head: usize,
        tile: &QueryTile,
        space: &mut Scratch,
        out: &Disjoint<f32>,
    ) {
        let shape = kv.shape;
        let (group, units, size) = (
            self.heads / shape.heads,
            shape.head_units(),
            shape.head_size,
        );
        let token = |row: usize| (tile.queries.start + row) / group;
        let head = |row: usize| kv_head * group + (tile.queries.start + row) % group;
        let seen = |row: usize| {
            let end = tile.position + token(row) + 1;
            end.saturating_sub(self.window)..end
        };
        let (first_block, end) = (seen(0).start / BLOCK_TOKENS, seen(ROWS - 1).end);
        let blocks = &tile.blocks[first_block..end.div_ceil(BLOCK_TOKENS)];
        let origin = first_block * BLOCK_TOKENS;

        let space = space.take::<Lanes>(units + (2 * units + blocks.len()) * ROWS);
        space[..units + 2 * units * ROWS].fill([0.0; LANES]);
        let (query, space) = space.split_at_mut(units);
        let (queries, space) = space.as_chunks_mut::<ROWS>().0.split_at_mut(units);
        let (mixed, scores) = space.split_at_mut(units);
        for row in 0..ROWS {
            let at = tile.row + token(row);
            let to = &mut query.as_flattened_mut()[..size];
            self.positioned(self.head(shape, at, head(row)), self.query_norm, at, to);
            for (chunks, chunk) in queries.iter_mut().zip(&*query) {
                chunks[row] = *chunk;
            }
        }

        // The walk goes through every block's keys, then through every block's values.
        let pages = kv.pages.items::<[L; LANES]>();
        let stop = |step: usize| {
            let (side, block) = if step < blocks.len() {
                (0, step)
            } else {
                (1, step - blocks.len())
            };
            let page = shape.page(blocks[block.min(blocks.len() - 1)], self.layer, kv_head);
            &pages[page][side * units..][..units]
        };
        for (first, scores) in (0..).step_by(PANELS).zip(scores.chunks_mut(PANELS)) {
            let keys: [_; PANELS] = from_fn(|n| stop(first + n.min(scores.len() - 1)));
            let ahead = Lookahead::at(from_fn(|n| {
                stop(first + n + LOOKAHEAD_STOPS).as_ptr().cast()
            }));
            let keys = (0..units).map(|unit| keys.map(|page| &page[unit]));
            for (to, found) in scores
                .iter_mut()
                .zip(multiply_tile(simd, keys, queries, ahead))
            {
                *to = found;
            }
        }
        for row in 0..ROWS {
            let seen = seen(row).start - origin..seen(row).end - origin;
            for hidden in (0..seen.start).chain(seen.end..scores.len() * LANES) {
                scores[hidden / LANES][row][hidden % LANES] = f32::NEG_INFINITY;
            }
        }
        let mut softmax = Softmax::new(scores, (size as f32).sqrt().recip());
        for (block, weights) in scores.iter_mut().enumerate() {
            softmax.exponentiate(weights);
            let step = blocks.len() + block;
            let (values, later) = (stop(step), stop(step + LOOKAHEAD_STOPS));
            // What lies past the end is stale, and zero times a stale NaN would not be zero.
            let filled = end - origin - block * BLOCK_TOKENS;
            for first in (0..units).step_by(PANELS) {
                // Past the last unit it is repeated, with the same result.
                let own: [_; PANELS] = from_fn(|n| (first + n).min(units - 1));
                let ahead = Lookahead::at(own.map(|unit| later[unit].as_ptr().cast()));
                mix(simd, values, own, filled, weights, mixed, ahead);
            }
        }

        for (row, totals) in softmax.totals.iter().enumerate() {
            let total: f32 = totals.iter().sum();
            let at = ((tile.out_row + token(row)) * self.heads + head(row)) * size;
            // SAFETY: each pair of token and head is a query of exactly one task.
            let out = unsafe { out.part(at..at + size) };
            for (out, mixed) in out.chunks_mut(LANES).zip(&*mixed) {
                for (out, mixed) in out.iter_mut().zip(mixed[row]) {
                    *out = mixed / total;
                }
            }
        }
    }
}

/// Adds some units of one block's values, weighted, to those units of `mixed`.
#[inline(always)]
fn mix<S: Simd, L: KvLine, const ROWS: usize, const PANELS: usize>(
    simd: S,
    values: &[[L; BLOCK_TOKENS]],
    units: [usize; PANELS],
    filled: usize,
    weights: &[Lanes; ROWS],
    mixed: &mut [[Lanes; ROWS]],
    mut ahead: Lookahead<PANELS>,
) {
    let values = units.map(|unit| &values[unit]);
    let mut held = [[simd.splat(0.0); PANELS]; ROWS];
    for panel in 0..PANELS {
        for row in 0..ROWS {
            held[row][panel] = simd.load(&mixed[units[panel]][row]);
        }
    }
    if filled >= BLOCK_TOKENS {
        Unit::accumulate(
            simd,
            values,
            std::slice::from_ref(weights),
            &mut held,
            &mut ahead,
        );
    } else {
        for slot in 0..filled {
            accumulate_line(simd, values, weights, slot, &mut held);
        }
    }
    for panel in 0..PANELS {
        for row in 0..ROWS {
            mixed[units[panel]][row] = simd.store(held[row][panel]);
        }
    }
}

/// The softmax of each row of a tile, short of dividing by the total.
struct Softmax<const ROWS: usize> {
    peaks: [f32; ROWS],
    scale: f32,
    /// Of the weights so far, by lane.
    totals: [Lanes; ROWS],
}

impl<const ROWS: usize> Softmax<ROWS> {
    #[inline(always)]
    fn new(scores: &[[Lanes; ROWS]], scale: f32) -> Self {
        let mut peaks = [[f32::NEG_INFINITY; LANES]; ROWS];
        for block in scores {
            for (peak, score) in peaks
                .as_flattened_mut()
                .iter_mut()
                .zip(block.as_flattened())
            {
                *peak = larger(*peak, *score);
            }
        }
        Self {
            peaks: peaks.map(|lanes| lanes.into_iter().fold(f32::NEG_INFINITY, larger)),
            scale,
            totals: [[0.0; LANES]; ROWS],
        }
    }

    /// Turns the scores of the next block into weights.
    #[inline(always)]
    fn exponentiate(&mut self, block: &mut [Lanes; ROWS]) {
        for (scores, peak) in block.iter_mut().zip(self.peaks) {
            scores.iter_mut().for_each(|score| *score -= peak);
        }
        for (total, score) in self
            .totals
            .as_flattened_mut()
            .iter_mut()
            .zip(block.as_flattened_mut())
        {
            *score = exp(*score * self.scale);
            *total += *score;
        }
    }
}
