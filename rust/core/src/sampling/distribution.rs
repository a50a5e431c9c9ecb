//! A normalised row, and the draws from it and from its residual.

use super::logits::Logits;
use super::profile::{Profile, Support};
use super::rows::DraftRow;
use super::{BLOCK, Error, Result, vector};

/// The probabilities of one position's tokens under a sampling profile.
pub struct Distribution<'a> {
    pub support: Support<'a>,
    block_sums: Vec<f64>,
    pub total: f64,
}

impl<'a> Distribution<'a> {
    pub fn new(support: Support<'a>) -> Self {
        let block_sums = support.block_sums();
        let total = block_sums.iter().sum();
        Self {
            support,
            block_sums,
            total,
        }
    }

    pub fn probability(&self, token: usize) -> f64 {
        f64::from(self.support.weight(token)) / self.total
    }

    pub fn sample(&self, uniform: f64) -> usize {
        let (block, rest) = locate(self.block_sums.iter().copied(), uniform * self.total);
        let mut buffer = [0.0; BLOCK];
        let weights = self.support.block_weights(block, &mut buffer);
        block * BLOCK + locate(weights.iter().map(|&weight| weight.into()), rest).0
    }

    /// Draws from `max(0, p - q)`, or from p if rounding has left that empty.
    pub fn sample_residual(&self, draft: &DraftRow, uniform: f64) -> usize {
        let draft_scale = self.total / draft.sum;
        let (mut buffer, mut draft_buffer) = ([0.0; BLOCK], [[0; 4]; BLOCK]);
        let mut sums = self.block_sums.clone();
        for (block, sum) in sums.iter_mut().enumerate() {
            let tokens = self.support.logits.block(block);
            if *sum > 0.0 && draft.has_any(&tokens) {
                let weights = self.support.block_weights(block, &mut buffer);
                *sum = vector::excess_sum(
                    weights,
                    draft.values(tokens, &mut draft_buffer),
                    draft_scale,
                );
            }
        }
        let total: f64 = sums.iter().sum();
        if total <= 0.0 {
            return self.sample(uniform);
        }
        let (block, rest) = locate(sums, uniform * total);
        let weights = self.support.block_weights(block, &mut buffer);
        let draft = draft.values(self.support.logits.block(block), &mut draft_buffer);
        let terms = weights
            .iter()
            .zip(draft)
            .map(|(&p, &q)| vector::excess(p, q, draft_scale));
        block * BLOCK + locate(terms, rest).0
    }
}

/// The first index whose running sum exceeds `point`, and how far into its mass the point lies.
///
/// If rounding carries the point past the end, the last index with any mass takes it.
pub fn locate(masses: impl IntoIterator<Item = f64>, point: f64) -> (usize, f64) {
    let (mut found, mut running) = ((0, 0.0), 0.0);
    for (index, mass) in masses
        .into_iter()
        .enumerate()
        .filter(|&(_, mass)| mass > 0.0)
    {
        found = (index, point - running);
        running += mass;
        if running > point {
            break;
        }
    }
    found
}

/// The log-softmax of `token`, then of the `top` best tokens that are not masked, best first.
pub fn logprobs(logits: &[f32], token: u32, top: usize) -> Result<Vec<(u32, f32)>> {
    let logits = Logits::new(logits)?;
    super::rules::check_tokens(&[token], logits.values.len()).map_err(Error::BadArgument)?;
    let total = Distribution::new(Profile::PLAIN.apply(&logits)).total;
    let mut best = if top > 0 {
        logits.best(top, f32::MIN)
    } else {
        Vec::new()
    };
    best.sort_unstable();
    let tokens = std::iter::once(token as usize).chain(best.iter().map(|rank| rank.token()));
    let logprob =
        |token: usize| f64::from(logits.values[token]) - f64::from(logits.max) - total.ln();
    Ok(tokens
        .map(|token| (token as u32, logprob(token) as f32))
        .collect())
}

/// The place of `token`, from 1, by falling logit and then rising id. It must be in the row.
pub fn rank(logits: &[f32], token: u32) -> usize {
    let (before, rest) = logits.split_at(token as usize);
    let own = rest[0];
    let ahead = before.iter().filter(|&&logit| logit >= own).count();
    1 + ahead + rest.iter().filter(|&&logit| logit > own).count()
}

#[cfg(test)]
mod tests {
    use super::locate;

    #[test]
    fn a_point_never_lands_on_an_index_without_mass() {
        let masses = [0.0, 0.5, 0.0, 0.5, 0.0];
        assert_eq!(
            [0.0, 0.5, 1.5].map(|point| locate(masses, point).0),
            [1, 3, 3]
        );
    }
}
