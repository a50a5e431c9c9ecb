//! A checked row of logits, and the search for its best tokens.

use std::ops::Range;

use super::{BLOCK, Error, Result, vector};

/// One row of logits, checked, with the maximum of each block.
pub struct Logits<'a> {
    pub values: &'a [f32],
    pub block_max: Vec<f32>,
    pub max: f32,
}

/// A token's place in the profile's order: larger logits first, then smaller ids.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(u64);

impl Rank {
    pub fn new(logit: f32, token: usize) -> Self {
        // Adding zero turns -0.0 into 0.0, so that the two tie.
        let bits = (logit + 0.0).to_bits();
        let falling = if bits >> 31 == 0 {
            bits ^ (u32::MAX >> 1)
        } else {
            bits
        };
        Self(u64::from(falling) << 32 | token as u64)
    }

    pub fn token(self) -> usize {
        self.0 as u32 as usize
    }
}

impl<'a> Logits<'a> {
    pub fn new(values: &'a [f32]) -> Result<Self> {
        if u32::try_from(values.len()).is_err() {
            return Err(Error::BadArgument(
                "the vocabulary must be below 2^32".into(),
            ));
        }
        let mut block_max = Vec::with_capacity(values.len().div_ceil(BLOCK));
        for block in values.chunks(BLOCK) {
            let fault = || Error::BadLogits("the logits contain a NaN or +inf".into());
            block_max.push(vector::maximum(block).ok_or_else(fault)?);
        }
        match vector::maximum(&block_max) {
            Some(max) if max.is_finite() => Ok(Self {
                values,
                block_max,
                max,
            }),
            _ => Err(Error::BadLogits("the logits have no finite value".into())),
        }
    }

    pub fn block(&self, block: usize) -> Range<usize> {
        block * BLOCK..self.values.len().min((block + 1) * BLOCK)
    }

    /// The tokens whose logit is at least `floor`, by rising id.
    fn tokens_from(&self, floor: f32) -> impl Iterator<Item = usize> {
        (0..self.block_max.len())
            .filter(move |&block| self.block_max[block] >= floor)
            .flat_map(|block| self.block(block))
            .filter(move |&token| self.values[token] >= floor)
    }

    /// The token with the largest logit. The smallest id wins a tie.
    pub fn argmax(&self) -> usize {
        self.tokens_from(self.max).next().unwrap_or(0)
    }

    pub fn ranks_from(&self, floor: f32) -> Vec<Rank> {
        let mut ranks = Vec::new();
        self.tokens_from(floor)
            .for_each(|token| ranks.push(Rank::new(self.values[token], token)));
        ranks
    }

    /// The `count` best tokens whose logit is at least `floor`, in no order.
    pub fn best(&self, count: usize, mut floor: f32) -> Vec<Rank> {
        // If `count` blocks reach a value then so do `count` tokens, which rules out nearly all.
        if (1..=self.block_max.len()).contains(&count) {
            let mut maxima = self.block_max.clone();
            floor = floor.max(
                *maxima
                    .select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a))
                    .1,
            );
        }
        let mut ranks = self.ranks_from(floor);
        if count < ranks.len() {
            ranks.select_nth_unstable(count);
            ranks.truncate(count);
        }
        ranks
    }
}
