//! The sampling profile, the acceptance rules and the drafter's side of each.
//!
//! A row of logits is handled in blocks. One pass finds the maximum of each, and whatever follows
//! skips the blocks that cannot matter. docs/protocol.md is the specification.

mod coupled;
mod distribution;
pub mod draft;
mod draws;
mod logits;
mod profile;
mod rows;
pub mod rules;
mod vector;

pub use coupled::{CoupledKey, coupled_key};
pub use distribution::{logprobs, rank};
pub use draws::Draws;
pub use profile::Profile;
pub use rows::DraftRows;

const BLOCK: usize = 256;

#[derive(Debug)]
pub enum Error {
    /// The drafter's fault: rows that are no distributions or give a proposed token no mass.
    BadRows(String),
    /// The model's fault: a NaN, a +inf or no finite value.
    BadLogits(String),
    /// The caller's fault.
    BadArgument(String),
    Io(std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
