//! Memory for weights and KV, and for outputs that several threads write.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::slice;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapOptions, MmapRaw};

/// Small buffers are cut from mappings of this size, so that they too get huge pages.
const MAPPING_BYTES: usize = 64 << 20;
const ALIGN_BYTES: usize = 64;

/// The mapping being cut up, and how much of it is taken.
static OPEN: Mutex<(Weak<MmapRaw>, usize)> = Mutex::new((Weak::new(), 0));

/// Zeroed memory that the system commits when it is first touched.
pub(crate) struct Buffer {
    mapping: Arc<MmapRaw>,
    offset: usize,
    bytes: usize,
}

impl Buffer {
    pub fn zeroed(bytes: usize) -> io::Result<Self> {
        if bytes > MAPPING_BYTES / 8 {
            return Ok(Self {
                mapping: map(bytes)?,
                offset: 0,
                bytes,
            });
        }
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let (mapping, offset) = match open.0.upgrade() {
            Some(mapping) if open.1 + bytes <= MAPPING_BYTES => (mapping, open.1),
            _ => (map(MAPPING_BYTES)?, 0),
        };
        *open = (
            Arc::downgrade(&mapping),
            (offset + bytes).next_multiple_of(ALIGN_BYTES),
        );
        Ok(Self {
            mapping,
            offset,
            bytes,
        })
    }

    pub fn items<T: Pod>(&self) -> &[T] {
        // SAFETY: the range lies in a live mapping, and no other buffer was given any of it.
        bytemuck::cast_slice(unsafe {
            slice::from_raw_parts(self.mapping.as_ptr().add(self.offset), self.bytes)
        })
    }

    pub fn items_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `items`, and `self` is borrowed exclusively.
        bytemuck::cast_slice_mut(unsafe {
            slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.offset), self.bytes)
        })
    }
}

fn map(bytes: usize) -> io::Result<Arc<MmapRaw>> {
    let mapping = MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?;
    // Only a hint: a kernel without huge pages refuses it.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(Arc::new(mapping.into()))
}

/// A slice whose parts are written by different tasks.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `part` hands each element to one thread at a time, as a `&mut [T]` would.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self {
            start: items.as_mut_ptr(),
            len: items.len(),
            borrow: PhantomData,
        }
    }

    /// For prefetching only: the item need not exist.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const u8 {
        self.start.wrapping_add(index).cast()
    }

    /// # Safety
    /// Parts that are alive at the same time must not overlap.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller vouches that nobody else holds it.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// A vector that is reused from call to call, aligned to a cache line.
#[derive(Default)]
pub(crate) struct Scratch(Vec<CacheLine>);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; ALIGN_BYTES]);

impl Scratch {
    /// The first `len` items, with whatever they last held.
    #[inline]
    pub fn take<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        if self.0.len() * ALIGN_BYTES < bytes {
            (self.0).resize(bytes.div_ceil(ALIGN_BYTES), CacheLine::zeroed());
        }
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(&mut self.0)[..bytes])
    }
}
