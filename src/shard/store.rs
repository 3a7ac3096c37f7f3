//! How locks are kept: inline while they have one holder and nothing else, boxed otherwise.

use slab::Slab;

use super::lock::{Hold, Lock};
use crate::model::LockId;
use crate::table::Table;

/// Emptied boxes kept for reuse, so that contention allocates nothing in a steady state.
const SPARES_MAX: usize = 4096;

#[derive(Clone, Copy)]
pub enum Entry {
    Sole(Hold),
    Boxed(u32),
}

const _: () = assert!(Table::<Entry>::ENTRY_BYTES == 40);

pub struct Store {
    pub table: Table<Entry>,
    boxed: Slab<Box<Lock>>,
    #[expect(clippy::vec_box, reason = "the boxes are what is being kept")]
    spares: Vec<Box<Lock>>,
}

/// A lock that is out of the store, in its full form.
pub struct Taken {
    pub lock: Box<Lock>,
    position: Option<usize>,
}

impl Store {
    pub fn new(seed: u64) -> Self {
        Self { table: Table::new(seed), boxed: Slab::new(), spares: Vec::new() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Takes a lock out, empty if it does not exist. It must be put back before any other change.
    pub fn take(&mut self, id: LockId) -> Taken {
        let position = self.table.find(id);
        let sole = match position.map(|position| self.table[position]) {
            Some(Entry::Boxed(key)) => {
                return Taken { lock: self.boxed.remove(key as usize), position };
            }
            Some(Entry::Sole(hold)) => Some(hold),
            None => None,
        };
        let mut lock = self.spares.pop().unwrap_or_else(|| Box::new(Lock::new(id)));
        lock.id = id;
        lock.holds.extend(sole);
        Taken { lock, position }
    }

    pub fn put_back(&mut self, Taken { mut lock, position }: Taken) {
        let id = lock.id;
        let entry = if lock.is_plain() && lock.holds.len() <= 1 {
            let sole = lock.holds.pop();
            if self.spares.len() < SPARES_MAX {
                self.spares.push(lock);
            }
            if self.boxed.is_empty() && self.boxed.capacity() > SPARES_MAX {
                self.boxed = Slab::new();
            }
            sole.map(Entry::Sole)
        } else {
            Some(Entry::Boxed(self.boxed.insert(lock) as u32))
        };
        match (position, entry) {
            (Some(position), Some(entry)) => self.table[position] = entry,
            (Some(position), None) => self.table.remove(position),
            (None, Some(entry)) => _ = self.table.insert(id, entry),
            (None, None) => {}
        }
    }
}
