//! A vector in its own memory mapping: it grows without copying and gives memory back at once.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::slice;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

/// A multiple of every page size in use.
const FIRST_BYTES: usize = 64 << 10;
/// Load that comes and goes within this causes no system calls.
const KEPT_BYTES: usize = 256 << 10;
/// A large vector changes in steps of one huge page, so that no single step takes long.
const STEP_BYTES: usize = 2 << 20;

pub struct MappedVec<T> {
    start: NonNull<T>,
    len: usize,
    /// Zero until the first element.
    mapped_bytes: usize,
    /// Pages above this offset are untouched. A multiple of `STEP_BYTES`, or the whole mapping.
    usable_bytes: usize,
    /// With fewer elements than this it takes a step down.
    shrink_below: usize,
}

// SAFETY: it owns its elements, as a `Vec` does.
unsafe impl<T: Send> Send for MappedVec<T> {}
// SAFETY: a shared reference changes nothing.
unsafe impl<T: Sync> Sync for MappedVec<T> {}

impl<T> Default for MappedVec<T> {
    fn default() -> Self {
        Self {
            start: NonNull::dangling(),
            len: 0,
            mapped_bytes: 0,
            usable_bytes: 0,
            shrink_below: 0,
        }
    }
}

impl<T> MappedVec<T> {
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
        self.len = self.len.checked_sub(1)?;
        // SAFETY: `push` wrote this element, and it is now beyond `len`.
        let last = unsafe { self.start.add(self.len).read() };
        if self.len < self.shrink_below {
            self.shrink();
        }
        Some(last)
    }

    /// Starts loading an element into the cache.
    #[inline]
    pub fn prefetch(&self, index: usize) {
        let address = self.start.as_ptr().wrapping_add(index);
        prefetch(address.cast());
        if !size_of::<T>().is_power_of_two() {
            // It may lie across two cache lines.
            prefetch(address.wrapping_add(1).wrapping_byte_sub(1).cast());
        }
    }

    #[cold]
    fn grow(&mut self) {
        let step = self.usable_bytes;
        let usable = step + step.clamp(FIRST_BYTES, STEP_BYTES);
        if usable > self.mapped_bytes {
            // The mapping may have to move, so map a little ahead. Doubling it could exceed a cap
            // on the address space while half of that is unused.
            self.map(usable + usable / 16 / STEP_BYTES * STEP_BYTES);
        }
        self.set_usable(usable);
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
    fn shrink(&mut self) {
        self.set_usable(step_down(self.usable_bytes));
        self.map(self.usable_bytes);
    }

    fn set_usable(&mut self, bytes: usize) {
        self.usable_bytes = bytes;
        // Two steps of slack, so that a length that hovers at a boundary costs nothing.
        let low = if bytes > KEPT_BYTES { step_down(step_down(bytes)) } else { 0 };
        self.shrink_below = low / size_of::<T>();
    }

    fn map(&mut self, bytes: usize) {
        assert!(bytes >= self.len * size_of::<T>(), "the elements stay within the mapping");
        let (start, protection) = (self.start.as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks any new address, so nothing is overwritten. This is our whole
        // mapping, and `&mut self` rules out references into it.
        let mapping = unsafe {
            match self.mapped_bytes {
                0 => mm::mmap_anonymous(ptr::null_mut(), bytes, protection, MapFlags::PRIVATE),
                mapped => mm::mremap(start, mapped, bytes, MremapFlags::MAYMOVE),
            }
        };
        let start = mapping.ok().and_then(|start| NonNull::new(start.cast()));
        self.start = start.unwrap_or_else(|| handle_alloc_error(Layout::new::<T>()));
        self.mapped_bytes = bytes;
    }

    /// Advice that the kernel declines costs only speed or memory.
    fn advise(&mut self, offset: usize, bytes: usize, advice: Advice) {
        // SAFETY: the range is within the mapping, and none of this advice changes its contents.
        let _ = unsafe { mm::madvise(self.start.as_ptr().byte_add(offset).cast(), bytes, advice) };
    }
}

fn step_down(bytes: usize) -> usize {
    if bytes > STEP_BYTES { bytes - STEP_BYTES } else { bytes / 2 }
}

impl<T> Deref for MappedVec<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `push` wrote the first `len` elements, and a page is aligned for any `T`.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for MappedVec<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for MappedVec<T> {
    fn drop(&mut self) {
        // SAFETY: we own the elements and the whole mapping, and nothing refers to them any more.
        unsafe {
            ptr::drop_in_place(&raw mut **self);
            if self.mapped_bytes > 0 {
                let _ = mm::munmap(self.start.as_ptr().cast(), self.mapped_bytes);
            }
        }
    }
}

/// Starts loading all of `items` into the cache.
#[inline]
pub fn prefetch_all<T>(items: &[T]) {
    let start = items.as_ptr().cast::<u8>();
    (0..size_of_val(items)).step_by(64).for_each(|line| prefetch(start.wrapping_add(line)));
}

#[inline(always)]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint and never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mapping_follows_the_length_both_ways() {
        let mut numbers = MappedVec::default();
        let is_close = |numbers: &MappedVec<usize>| {
            let bytes = size_of_val(&numbers[..]);
            numbers.mapped_bytes <= (4 * bytes + KEPT_BYTES).min(bytes + bytes / 8 + 2 * STEP_BYTES)
        };
        for number in 0..5_000_000 {
            numbers.push(number);
            assert!(is_close(&numbers), "at {number}");
        }
        for number in (0..5_000_000).rev() {
            assert_eq!(numbers.pop(), Some(number));
            assert!(is_close(&numbers), "at {number}");
        }
    }
}
