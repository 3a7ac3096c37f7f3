//! A vector in its own memory mapping: it grows without copying and gives memory back at once.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::slice;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

/// A multiple of every page size in use.
const MAPPED_BYTES_MIN: usize = 64 << 10;
/// Memory goes back in steps of one huge page, so that no single step takes long.
const STEP_BYTES: usize = 2 << 20;

pub struct MappedVec<T: Copy> {
    start: NonNull<T>,
    len: usize,
    mapped_bytes: usize,
    /// Pages above this offset are untouched or were given back. A multiple of `STEP_BYTES`,
    /// or the whole mapping.
    usable_bytes: usize,
}

// SAFETY: it owns its elements, as a `Vec` does.
unsafe impl<T: Copy + Send> Send for MappedVec<T> {}

impl<T: Copy> MappedVec<T> {
    pub fn new() -> Self {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let mapping = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), MAPPED_BYTES_MIN, protection, MapFlags::PRIVATE)
        };
        let start = Self::mapped_or_abort(mapping);
        Self { start, len: 0, mapped_bytes: MAPPED_BYTES_MIN, usable_bytes: MAPPED_BYTES_MIN }
    }

    #[inline]
    pub fn push(&mut self, value: T) {
        if (self.len + 1) * size_of::<T>() > self.usable_bytes {
            self.grow();
        }
        // SAFETY: the element lies within `usable_bytes`, which lies within the mapping.
        unsafe { self.start.add(self.len).write(value) };
        self.len += 1;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let last = *self.last()?;
        self.len -= 1;
        // Two steps of slack, so that a length that hovers at a boundary costs nothing.
        if self.len * size_of::<T>() + 2 * STEP_BYTES < self.usable_bytes {
            self.give_back();
        }
        Some(last)
    }

    /// Starts loading an element into the cache.
    #[inline]
    pub fn prefetch(&self, index: usize) {
        let address = self.start.as_ptr().wrapping_add(index);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is a hint and never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
            if !size_of::<T>().is_power_of_two() {
                // It may lie across two cache lines.
                _mm_prefetch::<_MM_HINT_T0>(address.wrapping_add(1).wrapping_byte_sub(1).cast());
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = address;
    }

    #[cold]
    fn grow(&mut self) {
        if self.usable_bytes == self.mapped_bytes {
            let doubled = self.mapped_bytes * 2;
            // SAFETY: this is our whole mapping, and `&mut self` rules out references into it.
            let mapping = unsafe {
                mm::mremap(
                    self.start.as_ptr().cast(),
                    self.mapped_bytes,
                    doubled,
                    MremapFlags::MAYMOVE,
                )
            };
            self.start = Self::mapped_or_abort(mapping);
            self.mapped_bytes = doubled;
        }
        let step = self.usable_bytes;
        self.usable_bytes = self.mapped_bytes.min(step + STEP_BYTES);
        if step >= STEP_BYTES {
            // Lookups in a large table want huge pages, but faulting one in can take milliseconds.
            // A step that starts on small pages stays on them until the kernel's own thread
            // merges them.
            self.advise(0, self.mapped_bytes, Advice::LinuxNoHugepage);
            self.advise(step, 1, Advice::LinuxPopulateWrite);
            self.advise(0, self.mapped_bytes, Advice::LinuxHugepage);
        }
    }

    #[cold]
    fn give_back(&mut self) {
        self.usable_bytes -= STEP_BYTES;
        self.advise(self.usable_bytes, STEP_BYTES, Advice::LinuxDontNeed);
    }

    /// Advice that the kernel declines costs only speed or memory.
    fn advise(&mut self, offset: usize, bytes: usize, advice: Advice) {
        // SAFETY: the range is within the mapping, and only pages above `len` are discarded.
        let _ = unsafe { mm::madvise(self.start.as_ptr().byte_add(offset).cast(), bytes, advice) };
    }

    fn mapped_or_abort(mapping: rustix::io::Result<*mut std::ffi::c_void>) -> NonNull<T> {
        let start = mapping.ok().and_then(|start| NonNull::new(start.cast()));
        start.unwrap_or_else(|| handle_alloc_error(Layout::new::<T>()))
    }
}

impl<T: Copy> Deref for MappedVec<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `push` wrote the first `len` elements, and a page is aligned for any `T`.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T: Copy> DerefMut for MappedVec<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T: Copy> Drop for MappedVec<T> {
    fn drop(&mut self) {
        // SAFETY: this is our whole mapping, and nothing refers to it any more.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.mapped_bytes) };
    }
}
