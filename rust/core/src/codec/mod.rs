//! Deterministic CBOR out, schema-checked CBOR in.

mod decode;
mod encode;
mod error;
pub mod schema;

pub use decode::{Value, decode, decode_sequence};
pub use encode::Writer;
pub use error::DecodeError;

/// How far arrays and maps may nest, in either direction.
pub const MAX_DEPTH: usize = 32;
