//! Rule 192: the token is the argmax of log p plus Gumbel noise that both sides can compute.
//!
//! A token's noise is -ln E, for independent unit exponentials E. The least E of a group is drawn
//! first, and the others lie an exponential above it, since exponentials have no memory. That
//! bounds a whole group's scores, so the noise of most groups is never generated.

use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use hmac::Mac;

use super::draws::seeded_mac;
use super::profile::Support;
use super::{BLOCK, vector};
use crate::digest::prompt_hash;

/// Tokens in a group. The rule fixes it, and this code needs the block size to equal it.
const GROUP: usize = 256;
const _: () = assert!(GROUP == BLOCK);
/// As many words as the cipher makes at once.
const BATCH: usize = 32;

pub type CoupledKey = [u8; 32];
type Word = [u8; 8];

pub fn coupled_key(seed: u64, prompt: &[u32]) -> CoupledKey {
    let mac = seeded_mac(seed, b"SDCP-COUPLED-1\0").chain_update(prompt_hash(prompt));
    mac.finalize().into_bytes().into()
}

fn keystream(key: &CoupledKey, index: u64, stream: u32, first_word: usize, words: &mut [Word]) {
    let mut nonce = [0; 12];
    nonce[..4].copy_from_slice(&stream.to_be_bytes());
    nonce[4..].copy_from_slice(&index.to_be_bytes());
    let mut cipher = ChaCha20::new(key.into(), &nonce.into());
    cipher.seek(first_word * size_of::<Word>());
    cipher.write_keystream(words.as_flattened_mut());
}

/// A unit exponential from the top 52 bits, centred so that its uniform is strictly inside 0..1.
fn exponential(word: Word) -> f64 {
    -(((u64::from_le_bytes(word) >> 12) as f64 + 0.5) / (1u64 << 52) as f64).ln()
}

/// The token at output index `index`.
pub fn choose(support: &Support, key: &CoupledKey, index: u64) -> usize {
    let logits = support.logits;
    let log_weight =
        |logit: f32| (f64::from(logit) - f64::from(logits.max)) * support.inverse_temperature;
    let mut heads = vec![[0; 8]; logits.block_max.len()];
    keystream(key, index, 0, 0, &mut heads);

    let (mut best, mut best_score) = (0, f64::NEG_INFINITY);
    let mut words = [[0; 8]; BATCH];
    // The likeliest token's group goes first, because its score rules out the most.
    let first = logits.argmax() / GROUP;
    for group in (first..heads.len()).chain(0..first) {
        if logits.block_max[group] < support.floor {
            continue;
        }
        let least = exponential(heads[group]) / GROUP as f64;
        let most_noise = -least.ln();
        if log_weight(logits.block_max[group]) + most_noise < best_score {
            continue;
        }
        let leader = group * GROUP + usize::from(heads[group][0]);
        for (batch, values) in logits.values[logits.block(group)].chunks(BATCH).enumerate() {
            if vector::maximum(values)
                .is_some_and(|max| max < support.floor || log_weight(max) + most_noise < best_score)
            {
                continue;
            }
            keystream(key, index, group as u32 + 1, batch * BATCH, &mut words);
            for (token, (&logit, word)) in
                (group * GROUP + batch * BATCH..).zip(values.iter().zip(words))
            {
                if log_weight(logit) + most_noise < best_score || !support.contains(token) {
                    continue;
                }
                let above = if token == leader {
                    0.0
                } else {
                    exponential(word)
                };
                let score = log_weight(logit) - (least + above).ln();
                if score > best_score || score == best_score && token < best {
                    (best, best_score) = (token, score);
                }
            }
        }
    }
    best
}
