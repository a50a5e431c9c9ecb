//! Encodes messages as deterministic CBOR.

use minicbor::Encoder;
use minicbor::data::Int;

/// Writes the core deterministic encoding of RFC 8949, section 4.2.1.
pub struct Writer(Encoder<Vec<u8>>);

impl Default for Writer {
    fn default() -> Self {
        // Enough for a proposal or a verdict without growing.
        Self(Encoder::new(Vec::with_capacity(1024)))
    }
}

/// Unwraps a write's result. Every write goes to a `Vec`, whose error type is `Infallible`.
fn written<T, E: std::fmt::Debug>(result: Result<T, E>) {
    result.expect("a write to memory cannot fail");
}

impl Writer {
    pub fn uint(&mut self, value: u64) {
        written(self.0.u64(value));
    }

    /// Writes an integer, or nothing and returns `None` outside CBOR's range, -2^64 to 2^64 - 1.
    pub fn int(&mut self, value: i128) -> Option<()> {
        written(self.0.int(Int::try_from(value).ok()?));
        Some(())
    }

    pub fn bool(&mut self, value: bool) {
        written(self.0.bool(value));
    }

    pub fn bytes(&mut self, value: &[u8]) {
        written(self.0.bytes(value));
    }

    pub fn text(&mut self, value: &str) {
        written(self.0.str(value));
    }

    pub fn array<T, E>(
        &mut self,
        mut items: impl ExactSizeIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> Result<(), E>,
    ) -> Result<(), E> {
        written(self.0.array(items.len() as u64));
        items.try_for_each(|item| write(self, item))
    }

    /// Writes a map with its keys sorted. They must be distinct.
    pub fn map<T, E>(
        &mut self,
        entries: &mut [(&str, T)],
        mut write: impl FnMut(&mut Self, &T) -> Result<(), E>,
    ) -> Result<(), E> {
        // An encoded text key starts with its length, so shorter keys sort first.
        entries.sort_unstable_by_key(|&(key, _)| (key.len(), key));
        written(self.0.map(entries.len() as u64));
        entries.iter().try_for_each(|(key, value)| {
            self.text(key);
            write(self, value)
        })
    }

    pub fn finish(self) -> Vec<u8> {
        self.0.into_writer()
    }
}
