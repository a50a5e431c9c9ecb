//! The acceptance rules (section 6.4).
//!
//! `logits` holds M + 1 rows of `vocab` values. A round returns how many tokens it accepts, and the
//! additional token.

use super::distribution::Distribution;
use super::draws::{ACCEPTANCE, ADDITIONAL_TOKEN};
use super::logits::Logits;
use super::{CoupledKey, DraftRows, Draws, Error, Profile, Result, coupled};

pub type Outcome = (usize, usize);

/// Rule 1.
pub fn greedy(logits: &[f32], vocab: usize, tokens: &[u32]) -> Result<Outcome> {
    let rows = checked_rows(logits, vocab, tokens)?;
    Ok(while_equal(tokens, |position| rows[position].argmax()))
}

/// Rule 2. Without draft rows it is one step of self-decoding.
pub fn speculative(
    logits: &[f32],
    vocab: usize,
    draft: Option<&DraftRows>,
    profile: &Profile,
    draws: &Draws,
) -> Result<Outcome> {
    if let Some(width) = draft.map(DraftRows::vocab).filter(|&width| width != vocab) {
        let cause = format!("the draft rows are {width} wide, but the logits {vocab}");
        return Err(Error::BadArgument(cause));
    }
    let tokens = draft.map_or(&[][..], DraftRows::tokens);
    let rows = checked_rows(logits, vocab, tokens)?;
    let target = |accepted: usize| Distribution::new(profile.apply(&rows[accepted]));
    let uniform = |accepted: usize, purpose| draws.uniform(accepted as u32 + 1, purpose);

    if let Some(draft) = draft {
        for (accepted, token) in tokens.iter().map(|&token| token as usize).enumerate() {
            let (target, draft) = (target(accepted), draft.row(accepted));
            if uniform(accepted, ACCEPTANCE)?
                >= target.probability(token) / draft.probability(token)
            {
                let uniform = uniform(accepted, ADDITIONAL_TOKEN)?;
                return Ok((accepted, target.sample_residual(&draft, uniform)));
            }
        }
    }
    let accepted = tokens.len();
    Ok((
        accepted,
        target(accepted).sample(uniform(accepted, ADDITIONAL_TOKEN)?),
    ))
}

/// Rule 192. `index` counts the output tokens before the first proposed one.
pub fn coupled(
    logits: &[f32],
    vocab: usize,
    tokens: &[u32],
    profile: &Profile,
    key: &CoupledKey,
    index: u64,
) -> Result<Outcome> {
    let rows = checked_rows(logits, vocab, tokens)?;
    Ok(while_equal(tokens, |position| {
        coupled::choose(
            &profile.apply(&rows[position]),
            key,
            index.wrapping_add(position as u64),
        )
    }))
}

fn while_equal(tokens: &[u32], choose: impl Fn(usize) -> usize) -> Outcome {
    for (accepted, &proposed) in tokens.iter().enumerate() {
        let own = choose(accepted);
        if own != proposed as usize {
            return (accepted, own);
        }
    }
    (tokens.len(), choose(tokens.len()))
}

/// Checks every row before the first draw: a failure that depended on the draws would be a bias.
fn checked_rows<'a>(logits: &'a [f32], vocab: usize, tokens: &[u32]) -> Result<Vec<Logits<'a>>> {
    let rows = tokens.len() + 1;
    if vocab == 0 || rows.checked_mul(vocab) != Some(logits.len()) {
        let found = logits.len().checked_div(vocab).unwrap_or(0);
        let cause = format!("this round needs {rows} rows of logits, not {found}");
        return Err(Error::BadArgument(cause));
    }
    check_tokens(tokens, vocab).map_err(Error::BadArgument)?;
    logits.chunks(vocab).map(Logits::new).collect()
}

pub(super) fn check_tokens(tokens: &[u32], vocab: usize) -> std::result::Result<(), String> {
    match tokens.iter().find(|&&token| token as usize >= vocab) {
        Some(token) => Err(format!(
            "token {token} is outside the vocabulary of {vocab}"
        )),
        None => Ok(()),
    }
}
