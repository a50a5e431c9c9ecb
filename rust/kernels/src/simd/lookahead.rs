//! Asks for memory ahead of its use, at the pace at which a kernel consumes it.

use super::Simd;

const LINE_BYTES: usize = 64;

/// The next addresses to request, one for each of the streams that a tile reads.
#[derive(Clone, Copy)]
pub(crate) struct Lookahead<const STREAMS: usize> {
    addresses: [*const u8; STREAMS],
    /// How far the requests move for each cache line that is consumed.
    step_bytes: usize,
}

impl<const STREAMS: usize> Lookahead<STREAMS> {
    /// One of `shares` kernel calls that together fetch the `bytes` at `address`, where the streams
    /// are interleaved. Spreading the requests keeps memory busy while later tiles work on what is
    /// already cached.
    #[inline(always)]
    pub fn share(address: *const u8, bytes: usize, share: usize, shares: usize) -> Self {
        let (first, step_bytes) = (bytes * share / shares, LINE_BYTES.div_ceil(shares));
        Self {
            addresses: std::array::from_fn(|n| address.wrapping_add(first + n * step_bytes)),
            step_bytes: STREAMS * step_bytes,
        }
    }

    /// Fetches each stream from an address of its own.
    #[inline(always)]
    pub fn at(addresses: [*const u8; STREAMS]) -> Self {
        Self {
            addresses,
            step_bytes: LINE_BYTES,
        }
    }

    /// Makes the requests for one of the `steps` in which a kernel consumes `bytes` of each stream.
    #[inline(always)]
    pub fn keep_pace(&self, simd: impl Simd, step: usize, steps: usize, bytes: usize) {
        let lines = bytes.div_ceil(LINE_BYTES);
        for line in (step * lines).div_ceil(steps)..((step + 1) * lines).div_ceil(steps) {
            for address in self.addresses {
                simd.prefetch(address.wrapping_add(line * self.step_bytes));
            }
        }
    }

    /// Notes that `bytes` of each stream have been consumed.
    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        for address in &mut self.addresses {
            *address = address.wrapping_add((bytes * self.step_bytes).div_ceil(LINE_BYTES));
        }
    }
}
