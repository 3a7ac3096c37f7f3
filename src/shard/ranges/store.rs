//! Where the locks with ranges lie, beside the table.

use std::collections::BTreeSet;
use std::ops::Index;

use slab::Slab;

use super::RangeLock;

#[derive(Default)]
pub struct RangeLocks {
    /// One that is being worked on has been taken out.
    locks: Slab<Option<Box<RangeLock>>>,
    contended: BTreeSet<u32>,
    bytes: usize,
}

impl RangeLocks {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.locks.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Those on which something waits.
    pub fn contended(&self) -> impl Iterator<Item = &RangeLock> {
        self.contended.iter().map(|&index| &self[index])
    }

    /// An index for a lock that is yet to be put there.
    pub(super) fn reserve(&mut self) -> u32 {
        self.locks.insert(None) as u32
    }

    pub(super) fn free(&mut self, index: u32) {
        assert!(self.locks.remove(index as usize).is_none(), "it was taken out");
    }

    #[inline]
    pub(super) fn take(&mut self, index: u32) -> Box<RangeLock> {
        let lock = self.locks[index as usize].take().expect("it is taken out once");
        self.bytes -= lock.bytes();
        if lock.is_contended() {
            self.contended.remove(&index);
        }
        lock
    }

    #[inline]
    pub(super) fn put(&mut self, index: u32, lock: Box<RangeLock>) {
        self.bytes += lock.bytes();
        if lock.is_contended() {
            self.contended.insert(index);
        }
        self.locks[index as usize] = Some(lock);
    }
}

impl Index<u32> for RangeLocks {
    type Output = RangeLock;

    #[inline]
    fn index(&self, index: u32) -> &RangeLock {
        self.locks[index as usize].as_ref().expect("it has been put back")
    }
}
