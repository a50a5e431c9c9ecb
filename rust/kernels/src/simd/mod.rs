//! The few vector operations that the kernels are written in, and the choice of instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;

use half::f16;

pub(crate) use portable::Portable;

pub(crate) const LANES: usize = 16;
pub(crate) type Lanes = [f32; LANES];

/// The most rows in one tile: their sums and the operands fill AVX2's sixteen registers.
pub(crate) const TILE_ROWS: usize = 6;

pub(crate) trait Simd: Copy {
    type Floats: Copy;
    type Ints: Copy;
    /// Two 16-bit integers in each lane.
    type Pairs: Copy;

    fn load(self, values: &Lanes) -> Self::Floats;
    fn store(self, values: Self::Floats) -> Lanes;
    fn splat(self, value: f32) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats;
    /// Word `i` holds lane `i` in its low half and lane `i + 8` in its high half.
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Self::Floats;
    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn widen_i8(self, pairs: &[[i8; 2]; LANES]) -> Self::Pairs;
    fn zero_ints(self) -> Self::Ints;
    /// Adds each lane's dot product with `pair` to `sum`.
    fn dot_add(self, pairs: Self::Pairs, pair: [i16; 2], sum: Self::Ints) -> Self::Ints;
    fn to_floats(self, values: Self::Ints) -> Self::Floats;
    fn prefetch(self, address: *const u8);
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
}

impl Isa {
    /// The instruction sets that this CPU has, fastest first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if let Some(proof) = avx2::Avx2::detect() {
            return vec![Self::Avx2(proof), Self::Portable];
        }
        vec![Self::Portable]
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
        }
    }
}

/// Compiles `$body` once for each instruction set. All that it calls must be `#[inline(always)]`.
macro_rules! vectorised {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            $crate::simd::Isa::Portable => {
                let $simd = $crate::simd::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2(proof) => proof.enable(
                #[inline(always)]
                |$simd| $body,
            ),
        }
    };
}
pub(crate) use vectorised;

/// Compiles `$body` once for each tile height, with `$name` as a constant.
macro_rules! for_height {
    ($height:expr, |$name:ident| $body:expr) => {
        for_height!($height, $name, $body, 1 2 3 4 5 6)
    };
    ($height:expr, $name:ident, $body:expr, $($each:literal)*) => {
        match $height {
            $($each => {
                const $name: usize = $each;
                $body
            })*
            _ => unreachable!("a tile has 1 to TILE_ROWS rows"),
        }
    };
}
pub(crate) use for_height;

/// Asks for memory ahead of its use, one request for each cache line that a kernel consumes.
#[derive(Clone, Copy)]
pub(crate) struct Lookahead {
    address: *const u8,
    step_bytes: usize,
}

impl Lookahead {
    pub const LINE_BYTES: usize = 64;

    /// One of `shares` kernel calls that together fetch the `bytes` at `address`. Spreading the
    /// requests keeps memory busy while later tiles work on what is already cached.
    pub fn share(address: *const u8, bytes: usize, share: usize, shares: usize) -> Self {
        Self {
            address: address.wrapping_add(bytes * share / shares),
            step_bytes: Self::LINE_BYTES.div_ceil(shares),
        }
    }

    pub fn at(address: *const u8) -> Self {
        Self::share(address, 0, 0, 1)
    }

    #[inline(always)]
    pub fn advance(&mut self, simd: impl Simd) {
        simd.prefetch(self.address);
        self.address = self.address.wrapping_add(self.step_bytes);
    }

    /// Keeps pace with a kernel that has consumed half a cache line more.
    #[inline(always)]
    pub fn skip_half(&mut self) {
        self.address = self.address.wrapping_add(self.step_bytes / 2);
    }
}
