//! The drafter's side of each rule. Each function returns a token and its confidence.

use super::distribution::{Distribution, locate};
use super::logits::Logits;
use super::rows::encode_sparse;
use super::{BLOCK, CoupledKey, Error, Profile, Result, coupled, vector};

pub fn greedy(logits: &[f32]) -> Result<(usize, f64)> {
    let logits = Logits::new(logits)?;
    let token = logits.argmax();
    Ok((
        token,
        Distribution::new(Profile::PLAIN.apply(&logits)).probability(token),
    ))
}

pub fn coupled(
    logits: &[f32],
    profile: &Profile,
    key: &CoupledKey,
    index: u64,
) -> Result<(usize, f64)> {
    let logits = Logits::new(logits)?;
    let support = profile.apply(&logits);
    let token = coupled::choose(&support, key, index);
    Ok((token, Distribution::new(support).probability(token)))
}

/// Writes q to `row` and samples from those very values (section 5.2).
///
/// The row has the target's width: logits beyond it are masked, and a wider row ends in zeros.
pub fn dense(
    logits: &[f32],
    profile: &Profile,
    uniform: f64,
    row: &mut [f32],
) -> Result<(usize, f64)> {
    check_uniform(uniform)?;
    let logits = Logits::new(&logits[..logits.len().min(row.len())])?;
    let (row, padding) = row.split_at_mut(logits.values.len());
    padding.fill(0.0);
    let support = profile.apply(&logits);
    let weigh = |(block, values)| vector::sum(support.block_weights(block, values));
    let total: f64 = row.chunks_mut(BLOCK).enumerate().map(weigh).sum();
    let scale = total.recip() as f32;
    let normalise = |values: &mut [f32]| {
        values.iter_mut().for_each(|value| *value *= scale);
        vector::sum(values)
    };
    let sums: Vec<f64> = row.chunks_mut(BLOCK).map(normalise).collect();
    let sum: f64 = sums.iter().sum();
    let (block, rest) = locate(sums, uniform * sum);
    let values = row[logits.block(block)].iter().map(|&value| value.into());
    let token = block * BLOCK + locate(values, rest).0;
    Ok((token, f64::from(row[token]).min(1.0)))
}

/// Cuts q to its `top` likeliest tokens, samples from the result, and returns it as a sparse row.
pub fn sparse(
    logits: &[f32],
    profile: &Profile,
    uniform: f64,
    top: usize,
) -> Result<(usize, f64, Vec<u8>)> {
    check_uniform(uniform)?;
    if top == 0 {
        return Err(Error::BadArgument("top must be at least 1".into()));
    }
    let logits = Logits::new(logits)?;
    let support = profile.apply(&logits);
    let mut kept = logits.best(top, support.floor);
    kept.retain(|rank| support.contains(rank.token()));
    kept.sort_unstable_by_key(|rank| rank.token());
    let total = support.mass(&kept);
    let entry = |token| {
        (
            token as u32,
            (f64::from(support.weight(token)) / total) as f32,
        )
    };
    let entries: Vec<_> = kept.iter().map(|rank| entry(rank.token())).collect();
    let values = || entries.iter().map(|entry| f64::from(entry.1));
    let (token, value) = entries[locate(values(), uniform * values().sum::<f64>()).0];
    Ok((token as usize, value.into(), encode_sparse(&entries)))
}

fn check_uniform(uniform: f64) -> Result<()> {
    if !(0.0..1.0).contains(&uniform) {
        return Err(Error::BadArgument(format!(
            "uniform is {uniform}, outside [0, 1)"
        )));
    }
    Ok(())
}
