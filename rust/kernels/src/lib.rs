//! CPU kernels for scoring.
//!
//! Every output is summed in one fixed order by one thread, so results do not depend on the other
//! rows of a batch or on the number of threads.

mod attention;
mod formats;
mod kv;
mod linear;
mod llama;
mod math;
mod matrix;
mod memory;
mod pack;
mod pool;
mod precision;
mod simd;

pub use kv::{BLOCK_TOKENS, Job, Kv, KvShape};
pub use llama::{Layer, Llama, Projection, Shape};
pub use matrix::Matrix;
pub use pack::{Part, Source};
pub use pool::Cpu;
pub use precision::Precision;
pub use simd::Isa;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

fn require(condition: bool, otherwise: &'static str) -> Result<(), Error> {
    condition.then_some(()).ok_or(Error::Invalid(otherwise))
}
