//! How locks are kept: inline while they are simple, boxed otherwise.

use slab::Slab;

use super::lock::{FailedHold, Hold, Lock, Orphan};
use super::members::Slot;
use crate::model::LockId;
use crate::table::Table;

/// Emptied boxes kept for reuse, so that contention allocates nothing in a steady state.
const SPARES_MAX: usize = 4096;

#[derive(Clone, Copy)]
pub enum Entry {
    /// One hold and nothing else. With a failed member, it is an heir's that has not settled.
    Sole(Hold, Option<Slot>),
    /// One failure's mark, and its orphan if that can be claimed.
    Failed {
        from: Slot,
        marked: bool,
        orphan: Option<Orphan>,
    },
    Boxed(u32),
}

impl Entry {
    /// Empties a lock into an entry, if one can say all of it. So the locks of a failed session
    /// cost no more than they did while it lived.
    fn pack(lock: &mut Lock) -> Result<Option<Self>, TooComplex> {
        if !(lock.waiters.is_empty() && lock.claims.is_empty() && lock.value.is_none()) {
            return Err(TooComplex);
        }
        let entry = match (&lock.holds[..], &lock.failed_holds[..]) {
            ([], []) => None,
            (&[hold], []) => Some(Self::Sole(hold, None)),
            ([], &[FailedHold { from, marked, orphan, heir: None, reprieved: false }]) => {
                Some(Self::Failed { from, marked, orphan })
            }
            ([], &[failed @ FailedHold { from, heir: Some(heir), .. }])
                if failed == FailedHold::inherited(from, heir) =>
            {
                Some(Self::Sole(heir, Some(from)))
            }
            _ => return Err(TooComplex),
        };
        lock.holds.clear();
        lock.failed_holds.clear();
        Ok(entry)
    }

    fn unpack(self, lock: &mut Lock) {
        match self {
            Self::Sole(hold, None) => lock.holds.push(hold),
            Self::Sole(heir, Some(from)) => {
                lock.failed_holds.push(FailedHold::inherited(from, heir))
            }
            Self::Failed { from, marked, orphan } => {
                lock.failed_holds.push(FailedHold { marked, orphan, ..FailedHold::mark(from) })
            }
            Self::Boxed(_) => unreachable!("that is never packed"),
        }
    }
}

struct TooComplex;

const _: () = assert!(Table::<Entry>::ENTRY_BYTES == 40);

pub struct Locks {
    pub table: Table<Entry>,
    boxed: Slab<Box<Lock>>,
    #[expect(clippy::vec_box, reason = "the boxes are what is being kept")]
    spares: Vec<Box<Lock>>,
}

/// A lock that is out of the table, in its full form.
pub struct Taken {
    pub lock: Box<Lock>,
    position: Option<usize>,
}

impl Locks {
    pub fn new(seed: u64) -> Self {
        Self { table: Table::new(seed), boxed: Slab::new(), spares: Vec::new() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The locks that have waiters, among at most `count` of those in their full form.
    pub fn with_waiters(&self, count: usize) -> impl Iterator<Item = &Lock> {
        let boxed = (0..count.min(self.boxed.capacity())).filter_map(|key| self.boxed.get(key));
        boxed.map(Box::as_ref).filter(|lock| !lock.waiters.is_empty())
    }

    /// Takes a lock out, empty if it does not exist. It must be put back before any other change.
    pub fn take(&mut self, id: LockId) -> Taken {
        let position = self.table.find(id);
        let entry = position.map(|position| self.table[position]);
        if let Some(Entry::Boxed(key)) = entry {
            return Taken { lock: self.boxed.remove(key as usize), position };
        }
        let mut lock = self.spares.pop().unwrap_or_else(|| Box::new(Lock::new(id)));
        lock.id = id;
        if let Some(entry) = entry {
            entry.unpack(&mut lock);
        }
        Taken { lock, position }
    }

    pub fn put_back(&mut self, Taken { mut lock, position }: Taken) {
        let id = lock.id;
        let entry = if let Ok(entry) = Entry::pack(&mut lock) {
            if self.spares.len() < SPARES_MAX {
                self.spares.push(lock);
            }
            if self.boxed.is_empty() && self.boxed.capacity() > SPARES_MAX {
                self.boxed = Slab::new();
            }
            entry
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
