//! The contract digest (section 4.1) and the committed-prefix chain (section 4.2).

use sha2::{Digest, Sha256};

pub type Hash = [u8; 32];

pub fn contract_digest(deterministic_cbor: &[u8]) -> Hash {
    let hasher = Sha256::new_with_prefix(b"SDCP-CONTRACT-1\0");
    hasher.chain_update(deterministic_cbor).finalize().into()
}

pub fn chain_start(contract_digest: &Hash, prompt: &[u32]) -> Hash {
    let hasher = Sha256::new_with_prefix(b"SDCP-PREFIX-1\0");
    finish_with_prompt(hasher.chain_update(contract_digest), prompt)
}

pub fn chain_extend(digest: &Hash, tokens: &[u32]) -> Hash {
    tokens.iter().fold(*digest, |digest, token| {
        let hasher = Sha256::new_with_prefix(digest);
        hasher.chain_update(token.to_be_bytes()).finalize().into()
    })
}

/// The hash of the prompt alone, whatever the contract.
pub fn prompt_hash(prompt: &[u32]) -> Hash {
    finish_with_prompt(Sha256::new(), prompt)
}

fn finish_with_prompt(mut hasher: Sha256, prompt: &[u32]) -> Hash {
    let length = u32::try_from(prompt.len()).expect("a prompt has fewer than 2^32 tokens");
    hasher.update(length.to_be_bytes());
    for token in prompt {
        hasher.update(token.to_be_bytes());
    }
    hasher.finalize().into()
}
