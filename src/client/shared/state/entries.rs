//! The session's locks, by id and by slot.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use slab::Slab;

use super::entry::{Entry, Waiter};
use crate::model::LockId;
use crate::model::limits::{DRIVER_SLICE, LOCKS_PER_SESSION_MAX};
use crate::table::Table;

/// Where a lock's entry is. It stays there while it has a guard, a waiter or a flush.
pub type Slot = usize;

pub struct Entries {
    slots: Table<Slot>,
    slab: Slab<Entry>,
    /// Empty ones, so that a new entry allocates nothing.
    spare_queues: Vec<VecDeque<Waiter>>,
}

impl Entries {
    pub fn new(seed: u64) -> Self {
        Self { slots: Table::new(seed), slab: Slab::new(), spare_queues: Vec::new() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slab.is_empty()
    }

    #[inline]
    pub fn find(&self, lock: LockId) -> Option<Slot> {
        self.slots.find(lock).map(|position| self.slots[position])
    }

    pub fn slots_where(&self, test: fn(&Entry) -> bool) -> Vec<Slot> {
        self.slab.iter().filter(|(_, entry)| test(entry)).map(|(slot, _)| slot).collect()
    }

    /// Gives no slot if the session has as many locks as it may.
    pub fn add(&mut self, lock: LockId) -> Option<Slot> {
        (self.slab.len() < LOCKS_PER_SESSION_MAX).then(|| {
            let slot =
                self.slab.insert(Entry::new(lock, self.spare_queues.pop().unwrap_or_default()));
            self.slots.insert(lock, slot);
            slot
        })
    }

    pub fn remove(&mut self, slot: Slot) {
        let Entry { lock, queue, .. } = self.slab.remove(slot);
        if self.spare_queues.len() < DRIVER_SLICE {
            self.spare_queues.push(queue);
        }
        self.slots.remove(self.slots.find(lock).expect("every entry is listed"));
    }
}

impl Index<Slot> for Entries {
    type Output = Entry;

    #[inline]
    fn index(&self, slot: Slot) -> &Entry {
        &self.slab[slot]
    }
}

impl IndexMut<Slot> for Entries {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Entry {
        &mut self.slab[slot]
    }
}
