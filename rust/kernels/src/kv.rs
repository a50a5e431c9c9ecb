//! Paged keys and values. The caller decides which blocks a sequence holds.
//!
//! A block is one contiguous run of memory for all layers, so it is committed, and can be copied,
//! as a whole. In it, each layer's each head has a *page*: its keys, then its values. Both are
//! laid out as weights are. A line of keys is one dimension of the sixteen positions; a line of
//! values is sixteen dimensions of one position.

use std::ops::Range;

use crate::formats::floats::{F16Line, Line};
use crate::memory::Buffer;
use crate::simd::{LANES, Lanes, Simd};
use crate::{Error, require};

pub const BLOCK_TOKENS: usize = LANES;

/// One sequence's part of a pass.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// Covers every position up to the last token.
    pub blocks: &'a [u32],
    /// The position of the first token.
    pub start: usize,
    pub tokens: &'a [u32],
    /// How many of the last tokens need logits.
    pub rows: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KvShape {
    pub layers: usize,
    pub heads: usize,
    pub head_size: usize,
    /// Float16 instead of float32.
    pub half: bool,
}

impl KvShape {
    /// Units of keys in a page, and as many of values.
    pub(crate) fn head_units(self) -> usize {
        self.head_size.div_ceil(LANES)
    }

    /// Pages in a block: odd, or a head's pages in successive blocks would share cache sets.
    fn block_pages(self) -> usize {
        (self.layers * self.heads) | 1
    }

    pub fn block_bytes(self) -> usize {
        let line_bytes = if self.half {
            size_of::<F16Line>()
        } else {
            size_of::<Lanes>()
        };
        self.block_pages() * 2 * self.head_units() * LANES * line_bytes
    }

    /// Counted in units.
    #[inline(always)]
    pub(crate) fn page(self, block: u32, layer: usize, head: usize) -> Range<usize> {
        let page = block as usize * self.block_pages() + layer * self.heads + head;
        page * 2 * self.head_units()..(page + 1) * 2 * self.head_units()
    }
}

/// The KV cache: a fixed number of blocks.
pub struct Kv {
    pub(crate) pages: Buffer,
    pub(crate) shape: KvShape,
    blocks: usize,
}

impl Kv {
    pub fn new(shape: KvShape, blocks: usize) -> Result<Self, Error> {
        let bytes = blocks.checked_mul(shape.block_bytes());
        let pages = Buffer::zeroed(bytes.ok_or(Error::Invalid("too many blocks of KV"))?)?;
        Ok(Self {
            pages,
            shape,
            blocks,
        })
    }

    /// Copies a block out. `out` needs no alignment.
    pub fn read_block(&self, block: usize, out: &mut [u8]) -> Result<(), Error> {
        out.copy_from_slice(&self.pages.items()[self.bytes_of(block, out.len())?]);
        Ok(())
    }

    pub fn write_block(&mut self, block: usize, data: &[u8]) -> Result<(), Error> {
        let bytes = self.bytes_of(block, data.len())?;
        self.pages.items_mut()[bytes].copy_from_slice(data);
        Ok(())
    }

    fn bytes_of(&self, block: usize, bytes: usize) -> Result<Range<usize>, Error> {
        require(block < self.blocks, "the block does not exist")?;
        require(
            bytes == self.shape.block_bytes(),
            "the buffer does not have the size of a block",
        )?;
        Ok(block * bytes..(block + 1) * bytes)
    }

    pub(crate) fn check(&self, job: &Job) -> Result<(), Error> {
        require(
            job.rows <= job.tokens.len(),
            "a job wants more rows than it has tokens",
        )?;
        let end = job.start.saturating_add(job.tokens.len());
        require(
            end <= job.blocks.len() * BLOCK_TOKENS,
            "a job has too few blocks",
        )?;
        let known = job
            .blocks
            .iter()
            .all(|&block| (block as usize) < self.blocks);
        require(known, "a job names a block that does not exist")
    }
}

/// A line that KV can be kept in.
pub(crate) trait KvLine: Line {
    /// Narrows values in a way that keeps a finite one finite.
    fn saturated(simd: impl Simd, values: Lanes) -> Self;
    /// Copies lane `from` of `other` into lane `to`.
    fn copy_lane(&mut self, to: usize, other: &Self, from: usize);
}

impl KvLine for Lanes {
    #[inline(always)]
    fn saturated(_simd: impl Simd, values: Lanes) -> Self {
        values
    }

    #[inline(always)]
    fn copy_lane(&mut self, to: usize, other: &Self, from: usize) {
        self[to] = other[from];
    }
}

impl KvLine for F16Line {
    #[inline(always)]
    fn saturated(simd: impl Simd, mut values: Lanes) -> Self {
        let limit = half::f16::MAX.to_f32_const();
        for value in &mut values {
            *value = value.clamp(-limit, limit);
        }
        simd.narrow_f16(simd.load(&values))
    }

    #[inline(always)]
    fn copy_lane(&mut self, to: usize, other: &Self, from: usize) {
        self[to] = other[from];
    }
}

/// Writes one position. `key` and `value` are padded with zeros, which replace what a block that
/// was written from outside may hold there: the keys' padding is summed into scores.
#[inline(always)]
pub(crate) fn write<L: KvLine>(
    simd: impl Simd,
    page: &mut [[L; LANES]],
    slot: usize,
    key: &[Lanes],
    value: &[Lanes],
) {
    let (keys, values) = page.split_at_mut(page.len() / 2);
    for (unit, key) in keys.iter_mut().zip(key) {
        let key = L::saturated(simd, *key);
        for (dimension, line) in unit.iter_mut().enumerate() {
            line.copy_lane(slot, &key, dimension);
        }
    }
    for (unit, value) in values.iter_mut().zip(value) {
        unit[slot] = L::saturated(simd, *value);
    }
}
