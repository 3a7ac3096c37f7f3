//! A cache's entries, by lock and by slot.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use slab::Slab;

use super::entry::{Entry, Waiter};
use crate::client::core::Ticket;
use crate::model::LockId;
use crate::model::limits::DRIVER_SLICE;
use crate::table::Table;

/// Where a lock's entry is, for as long as it exists.
pub type Slot = usize;

pub struct Entries {
    slots: Table<Slot>,
    slab: Slab<Entry>,
    /// Empty lists, so that a new entry allocates nothing.
    spare: Vec<(VecDeque<Waiter>, Vec<Ticket>)>,
}

impl Entries {
    pub fn new(seed: u64) -> Self {
        Self { slots: Table::new(seed), slab: Slab::new(), spare: Vec::new() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slab.is_empty()
    }

    /// Every slot is below this.
    pub fn slots(&self) -> usize {
        self.slab.capacity()
    }

    pub fn get(&self, slot: Slot) -> Option<&Entry> {
        self.slab.get(slot)
    }

    #[inline]
    pub fn find(&self, lock: LockId) -> Option<Slot> {
        self.slots.find(lock).map(|position| self.slots[position])
    }

    pub fn any(&self) -> Option<Slot> {
        Some(self.slots[self.slots.len().checked_sub(1)?])
    }

    pub fn add(&mut self, lock: LockId) -> Slot {
        let (queue, confirmers) = self.spare.pop().unwrap_or_default();
        self.insert(Entry::new(lock, queue, confirmers))
    }

    #[inline(always)]
    pub fn insert(&mut self, entry: Entry) -> Slot {
        self.slots.insert(entry.lock, self.slab.vacant_key());
        self.slab.insert(entry)
    }

    #[inline(always)]
    pub fn take(&mut self, slot: Slot) -> Entry {
        let entry = self.slab.remove(slot);
        self.slots.remove(self.slots.find(entry.lock).expect("every entry is listed"));
        entry
    }

    pub fn remove(&mut self, slot: Slot) {
        let Entry { queue, confirmers, .. } = self.take(slot);
        if self.spare.len() < DRIVER_SLICE {
            self.spare.push((queue, confirmers));
        }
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
