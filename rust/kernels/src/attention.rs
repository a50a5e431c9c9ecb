//! Causal attention over paged KV, for one layer of a ragged batch.
//!
//! Positions that a query may not see get a weight of exactly zero, and lanes follow absolute
//! positions. So a query's result does not depend on which other queries share its tile.

use std::cell::RefCell;
use std::ops::Range;

use crate::formats::{F16Line, Unit, accumulate_line};
use crate::kv::{self, BLOCK_TOKENS, Job, Kv, KvLine, KvShape};
use crate::linear::{Tiles, multiply_tile};
use crate::math::{exp, larger, rms_norm, rotate};
use crate::memory::{Disjoint, scratch};
use crate::pool::Turn;
use crate::simd::{LANES, Lanes, Lookahead, Simd, for_height, vectorised};

/// Below this many pages, writing them takes less time than waking another thread.
const PARALLEL_WRITES: usize = 8;

thread_local! {
    static TASK_SCRATCH: RefCell<Vec<Lanes>> = RefCell::default();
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
            let mut key = vec![0.0; shape.head_size];
            let mut row = 0;
            for job in self.jobs {
                for position in job.start..job.start + job.tokens.len() {
                    let page = shape.page(job.blocks[position / BLOCK_TOKENS], self.layer, head);
                    // SAFETY: each task has a head of its own, and so pages of its own.
                    let page = unsafe { pages.part(page) };
                    let raw_key = self.head(shape, row, self.heads + head);
                    let value = self.head(shape, row, self.heads + shape.heads + head);
                    vectorised!(isa, |_| {
                        self.positioned(raw_key, self.key_norm, row, &mut key);
                        kv::write(page, position % BLOCK_TOKENS, &key, value);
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

    fn query_tiles(&self, group: usize) -> Vec<QueryTile<'_>> {
        let mut all = Vec::new();
        let (mut row, mut out_row) = (0, 0);
        for job in self.jobs {
            let asking = if self.wanted_only {
                job.rows
            } else {
                job.tokens.len()
            };
            let silent = job.tokens.len() - asking;
            let tiles = Tiles::of(asking * group);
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
        let tiles = self.query_tiles(self.heads / kv.shape.heads);
        turn.run(kv.shape.heads * tiles.len(), |task| {
            let (head, tile) = (task / tiles.len(), &tiles[task % tiles.len()]);
            TASK_SCRATCH.with_borrow_mut(|space| {
                for_height!(tile.queries.len(), |ROWS| vectorised!(isa, |simd| {
                    self.attend_tile::<_, L, ROWS>(simd, kv, head, tile, space, &out)
                }))
            });
        });
    }

    #[inline(always)]
    fn attend_tile<S: Simd, L: KvLine, const ROWS: usize>(
        &self,
        simd: S,
        kv: &Kv,
        kv_head: usize,
        tile: &QueryTile,
        space: &mut Vec<Lanes>,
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

        let space = scratch(space, units + (2 * units + blocks.len()) * ROWS);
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
        for (step, scores) in scores.iter_mut().enumerate() {
            let ahead = Lookahead::at(stop(step + 1).as_ptr().cast());
            *scores = multiply_tile(simd, stop(step), queries, ahead);
        }
        let mut totals = [0.0; ROWS];
        for (row, total) in totals.iter_mut().enumerate() {
            let seen = seen(row).start - origin..seen(row).end - origin;
            *total = exponentiate(scores, row, seen, (size as f32).sqrt().recip());
        }
        for (block, weights) in scores.iter().enumerate() {
            let step = blocks.len() + block;
            let mut ahead = Lookahead::at(stop(step + 1).as_ptr().cast());
            // What lies past the end is stale, and zero times a stale NaN would not be zero.
            let filled = end - origin - block * BLOCK_TOKENS;
            for (values, mixed) in stop(step).iter().zip(&mut *mixed) {
                mix(simd, values, filled, weights, mixed, &mut ahead);
            }
        }

        for (row, total) in totals.into_iter().enumerate() {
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

#[inline(always)]
fn mix<S: Simd, L: KvLine, const ROWS: usize>(
    simd: S,
    values: &[L; BLOCK_TOKENS],
    filled: usize,
    weights: &[Lanes; ROWS],
    mixed: &mut [Lanes; ROWS],
    ahead: &mut Lookahead,
) {
    let mut held = [simd.splat(0.0); ROWS];
    for row in 0..ROWS {
        held[row] = simd.load(&mixed[row]);
    }
    if filled >= BLOCK_TOKENS {
        values.accumulate(simd, std::slice::from_ref(weights), &mut held, ahead);
    } else {
        for (slot, line) in values[..filled].iter().enumerate() {
            accumulate_line(simd, line, weights, slot, &mut held);
        }
    }
    for row in 0..ROWS {
        mixed[row] = simd.store(held[row]);
    }
}

/// Turns one row's scores into softmax weights, short of dividing by the total that it returns.
#[inline(always)]
fn exponentiate<const ROWS: usize>(
    scores: &mut [[Lanes; ROWS]],
    row: usize,
    seen: Range<usize>,
    scale: f32,
) -> f32 {
    for hidden in (0..seen.start).chain(seen.end..scores.len() * LANES) {
        scores[hidden / LANES][row][hidden % LANES] = f32::NEG_INFINITY;
    }
    let mut peaks = [f32::NEG_INFINITY; LANES];
    for block in &*scores {
        for (peak, score) in peaks.iter_mut().zip(block[row]) {
            *peak = larger(*peak, score);
        }
    }
    let peak = peaks.into_iter().fold(f32::NEG_INFINITY, larger);
    let mut totals = [0.0; LANES];
    for block in scores {
        for (total, score) in totals.iter_mut().zip(&mut block[row]) {
            *score = exp((*score - peak) * scale);
            *total += *score;
        }
    }
    totals.iter().sum()
}
