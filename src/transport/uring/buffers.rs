//! The ring of buffers that the kernel picks from for each receive.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

use crate::transport::READ_BYTES;

pub const GROUP: u16 = 0;
/// A power of two. Each goes back as soon as it is parsed, so few are needed.
const BUFFERS: u16 = 256;
/// The kernel takes them in turn, so with more than are needed each has left the cache by then.
const LENT_MIN: usize = 16;
const LENT_PER_CONNECTION: usize = 2;
/// The kernel wants the ring on a page boundary, and pages are at most this large.
const PAGE_BYTES: usize = 64 << 10;
/// One page for the ring, then the buffers.
const LAYOUT: Layout =
    match Layout::from_size_align(PAGE_BYTES + BUFFERS as usize * READ_BYTES, PAGE_BYTES) {
        Ok(layout) => layout,
        Err(_) => unreachable!(),
    };

pub struct Buffers {
    memory: NonNull<u8>,
    tail: u16,
    /// Those that the kernel does not have, and how many that should be.
    spares: Vec<u16>,
    spares_wanted: usize,
}

impl Buffers {
    /// # Safety
    /// The result must not be dropped while `ring` has a receive under way.
    pub unsafe fn register(ring: &IoUring) -> io::Result<Self> {
        // SAFETY: the layout is not empty.
        let memory =
            NonNull::new(unsafe { alloc::alloc(LAYOUT) }).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut buffers =
            Self { memory, tail: 0, spares: (0..BUFFERS).collect(), spares_wanted: 0 };
        // SAFETY: the ring's page is ours and aligned, and the caller keeps it for long enough.
        unsafe {
            memory.write_bytes(0, BUFFERS as usize * size_of::<BufRingEntry>());
            ring.submitter().register_buf_ring_with_flags(
                memory.as_ptr() as u64,
                BUFFERS,
                GROUP,
                0,
            )?;
        }
        buffers.provide_for(0);
        Ok(buffers)
    }

    /// Lends the kernel enough for this many connections.
    pub fn provide_for(&mut self, connections: usize) {
        let lent = LENT_MIN.max(connections * LENT_PER_CONNECTION);
        self.spares_wanted = usize::from(BUFFERS).saturating_sub(lent);
        while self.spares.len() > self.spares_wanted
            && let Some(id) = self.spares.pop()
        {
            self.give_back(id);
        }
    }

    /// Shows `read` what a completion has put in a buffer, and gives the buffer back.
    ///
    /// # Safety
    /// `id` and `count` must be those of a receive's completion, and be used only once.
    pub unsafe fn consume(&mut self, id: u16, count: usize, read: impl FnOnce(&[u8])) {
        // SAFETY: the kernel wrote `count` bytes there, and leaves them alone until `give_back`.
        read(unsafe { std::slice::from_raw_parts(self.buffer(id), count) });
        if self.spares.len() < self.spares_wanted {
            self.spares.push(id);
        } else {
            self.give_back(id);
        }
    }

    fn buffer(&self, id: u16) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(PAGE_BYTES + usize::from(id) * READ_BYTES)
    }

    fn give_back(&mut self, id: u16) {
        let ring = self.memory.cast::<BufRingEntry>();
        // SAFETY: the entry is in the ring and past the tail, so the kernel is not reading it.
        let entry = unsafe { ring.add((self.tail % BUFFERS).into()).as_mut() };
        entry.set_addr(self.buffer(id) as u64);
        entry.set_len(READ_BYTES as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned field of the ring, which the kernel reads atomically.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(ring.as_ptr()).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        // SAFETY: allocated with this layout, and no receive is under way: see `register`.
        unsafe { alloc::dealloc(self.memory.as_ptr(), LAYOUT) };
    }
}
