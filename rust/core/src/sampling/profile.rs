//! Temperature, top-k and top-p (section 4.1), then min-p, without sorting the vocabulary.

use std::f64::consts::LOG2_E;

use super::logits::{Logits, Rank};
use super::{BLOCK, Error, Result, vector};

/// Lighter tokens count as weightless, which keeps slow subnormal numbers out of the loops.
const MIN_LOG2_WEIGHT: f64 = -125.0;

#[derive(Clone, Copy)]
pub struct Profile {
    temperature_milli: u64,
    top_k: usize,
    top_p_milli: u64,
    min_p_micro: u64,
}

impl Profile {
    /// The model's own distribution.
    pub const PLAIN: Self = Self {
        temperature_milli: 1000,
        top_k: 0,
        top_p_milli: 1000,
        min_p_micro: 0,
    };

    pub fn new(temperature_milli: u64, top_k: u64, top_p_milli: u64) -> Result<Self> {
        if top_p_milli > 1000 {
            return Err(Error::BadArgument(format!(
                "top_p_milli is {top_p_milli}, above 1000"
            )));
        }
        let top_k = usize::try_from(top_k).unwrap_or(usize::MAX);
        Ok(Self {
            temperature_milli,
            top_k,
            top_p_milli,
            min_p_micro: 0,
        })
    }

    /// Also drops the tokens that weigh less than so many millionths of the likeliest.
    pub fn with_min_p(self, min_p_micro: u64) -> Result<Self> {
        if min_p_micro > 1_000_000 {
            return Err(Error::BadArgument(format!(
                "min_p_micro is {min_p_micro}, above 1000000"
            )));
        }
        Ok(Self {
            min_p_micro,
            ..self
        })
    }

    pub(super) fn apply<'a>(&self, logits: &'a Logits<'a>) -> Support<'a> {
        let inverse_temperature = 1000.0 / self.temperature_milli.max(1) as f64;
        let mut support = Support {
            logits,
            inverse_temperature,
            scale: (inverse_temperature * LOG2_E) as f32,
            floor: f32::MIN,
            last_tied: usize::MAX,
        };
        support.floor = support.logit_at(MIN_LOG2_WEIGHT);
        if self.temperature_milli == 0 || self.top_p_milli == 0 {
            support.end_at(logits.argmax());
        } else if (1..logits.values.len()).contains(&self.top_k) {
            let mut best = logits.best(self.top_k, support.floor);
            support.end_at(best.iter().max().map_or(0, |rank| rank.token()));
            if self.top_p_milli < 1000 {
                let needed = self.share_of(support.mass(&best));
                support.end_at(support.reaching(&mut best, needed));
            }
        } else if self.top_p_milli < 1000 {
            support.end_at(self.last_of_nucleus(&support));
        }
        if self.min_p_micro > 0 {
            let floor = support.logit_at((self.min_p_micro as f64 / 1e6).log2());
            if floor > support.floor {
                (support.floor, support.last_tied) = (floor, usize::MAX);
            }
        }
        support
    }

    fn share_of(&self, total: f64) -> f64 {
        total * self.top_p_milli as f64 / 1000.0
    }

    fn last_of_nucleus(&self, support: &Support) -> usize {
        let total: f64 = support.block_sums().iter().sum();
        let needed = self.share_of(total);
        // Tokens lighter than this cannot outweigh what top-p drops, even all of them together.
        // A far higher floor is usually enough, so those are tried first.
        let safe_log2_weight = ((total - needed) / support.logits.values.len() as f64).log2();
        let mut ranks = Vec::new();
        for margin in [10.0, 5.0, -1.0] {
            ranks = support
                .logits
                .ranks_from(support.logit_at(safe_log2_weight + margin));
            if support.mass(&ranks) >= needed {
                break;
            }
        }
        support.reaching(&mut ranks, needed)
    }
}

/// The tokens that a profile keeps, with weights in proportion to their probabilities.
pub struct Support<'a> {
    pub logits: &'a Logits<'a>,
    pub inverse_temperature: f64,
    scale: f32,
    /// Tokens above this logit are kept, and those exactly at it up to the id `last_tied`.
    pub floor: f32,
    last_tied: usize,
}

impl Support<'_> {
    pub fn contains(&self, token: usize) -> bool {
        let logit = self.logits.values[token];
        logit > self.floor || logit == self.floor && token <= self.last_tied
    }

    /// 1 for the likeliest token, 0 outside the support.
    pub fn weight(&self, token: usize) -> f32 {
        if !self.contains(token) {
            return 0.0;
        }
        vector::exp2((self.logits.values[token] - self.logits.max) * self.scale)
    }

    pub fn block_weights<'b>(&self, block: usize, buffer: &'b mut [f32]) -> &'b [f32] {
        let tokens = self.logits.block(block);
        let tied = self
            .last_tied
            .saturating_add(1)
            .clamp(tokens.start, tokens.end)
            - tokens.start;
        let (logits, max) = (&self.logits.values[tokens], self.logits.max);
        vector::weights(&logits[..tied], max, self.scale, self.floor, buffer);
        if tied < logits.len() {
            let floor = self.floor.next_up();
            vector::weights(&logits[tied..], max, self.scale, floor, &mut buffer[tied..]);
        }
        &buffer[..logits.len()]
    }

    pub fn block_sums(&self) -> Vec<f64> {
        let mut buffer = [0.0; BLOCK];
        let sum = |(block, &max)| match max >= self.floor {
            true => vector::sum(self.block_weights(block, &mut buffer)),
            false => 0.0,
        };
        self.logits.block_max.iter().enumerate().map(sum).collect()
    }

    pub fn mass(&self, ranks: &[Rank]) -> f64 {
        ranks
            .iter()
            .map(|rank| f64::from(self.weight(rank.token())))
            .sum()
    }

    /// The lowest finite logit whose weight is at least `2^log2_weight`.
    fn logit_at(&self, log2_weight: f64) -> f32 {
        let exact = f64::from(self.logits.max) + log2_weight / f64::from(self.scale);
        let near = exact as f32;
        if f64::from(near) < exact {
            near.next_up()
        } else {
            near
        }
    }

    fn end_at(&mut self, token: usize) {
        (self.floor, self.last_tied) = (self.logits.values[token], token);
    }

    /// The last token of the shortest prefix that weighs `needed`, by halving, in linear time.
    fn reaching(&self, mut ranks: &mut [Rank], mut needed: f64) -> usize {
        while ranks.len() > 1 {
            let half = ranks.len() / 2;
            ranks.select_nth_unstable(half);
            let (better, worse) = ranks.split_at_mut(half);
            let mass = self.mass(better);
            if mass >= needed {
                ranks = better;
            } else {
                (ranks, needed) = (worse, needed - mass);
            }
        }
        ranks.first().map_or(0, |rank| rank.token())
    }
}
