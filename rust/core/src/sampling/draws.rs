//! The verifier's uniforms for rule 2 (section 6.4).

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::{Error, Result};

pub const ACCEPTANCE: u8 = 0;
pub const ADDITIONAL_TOKEN: u8 = 1;

/// One round's random numbers: from a MAC of the seed, session and round, or from the system.
pub struct Draws(Option<Hmac<Sha256>>);

pub fn seeded_mac(seed: u64, label: &[u8]) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(&seed.to_be_bytes());
    mac.expect("HMAC takes a key of any length")
        .chain_update(label)
}

impl Draws {
    pub fn seeded(seed: u64, session: &[u8; 16], round: u32) -> Self {
        let mac = seeded_mac(seed, b"SDCP-VERIFY-1\0").chain_update(session);
        Self(Some(mac.chain_update(round.to_be_bytes())))
    }

    /// Draws from the system. Every value is fresh, so reusing the object cannot repeat one.
    pub fn secure() -> Self {
        Self(None)
    }

    /// A number in `[0, 1)`. Positions count from 1.
    pub fn uniform(&self, position: u32, purpose: u8) -> Result<f64> {
        let bits = match &self.0 {
            Some(mac) => {
                let mac = mac
                    .clone()
                    .chain_update(position.to_be_bytes())
                    .chain_update([purpose]);
                u64::from_be_bytes(mac.finalize().into_bytes().as_chunks().0[0])
            }
            None => {
                getrandom::u64().map_err(|e| Error::Io(std::io::Error::other(e.to_string())))?
            }
        };
        Ok((bits >> 11) as f64 / (1u64 << 53) as f64)
    }
}
