//! The protocol's hot path: codec, digests, randomness, sampling and acceptance.

pub mod codec;
pub mod digest;
pub mod sampling;
pub mod suffix;
