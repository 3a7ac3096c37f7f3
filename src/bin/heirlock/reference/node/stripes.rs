//! The cached stripes, and the bounds on them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use bytes::Bytes;
use heirlock::Token;
use tokio::sync::{Mutex, Notify};

use crate::reference::Stripe;

/// Orders entries by their last change.
type Age = u64;

#[derive(Clone)]
pub struct Cached {
    pub data: Bytes,
    /// The hold under which it was read or written. Under another, it may be out of date.
    pub token: Token,
    /// The store lacks it.
    pub is_dirty: bool,
    /// The stream on which the backup may have a copy. While that is named, the lock must stay.
    pub copied_on: Option<u64>,
}

#[derive(Default)]
pub struct Stripes {
    capacity: usize,
    entries: RefCell<HashMap<Stripe, (Age, Cached)>>,
    /// Those that can be dropped at any time.
    clean: RefCell<BTreeMap<Age, Stripe>>,
    /// Those that cannot: they are dirty, or the backup may have a copy.
    pinned: RefCell<BTreeMap<Age, Stripe>>,
    changes: Cell<Age>,
    mutexes: RefCell<HashMap<Stripe, Rc<Mutex<()>>>>,
    /// Wakes the background flush early.
    pub pressure: Notify,
}

impl Stripes {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn get(&self, stripe: Stripe) -> Option<Cached> {
        self.entries.borrow().get(&stripe).map(|(_, cached)| cached.clone())
    }

    /// Replaces a stripe's entry, and drops the oldest clean one if there is no room.
    pub fn put(&self, stripe: Stripe, cached: Cached) {
        let (mut clean, mut pinned) = (self.clean.borrow_mut(), self.pinned.borrow_mut());
        let (mut entries, age) =
            (self.entries.borrow_mut(), self.changes.replace(self.changes.get() + 1));
        let is_clean = !cached.is_dirty && cached.copied_on.is_none();
        if is_clean { &mut clean } else { &mut pinned }.insert(age, stripe);
        if let Some((earlier, _)) = entries.insert(stripe, (age, cached)) {
            clean.remove(&earlier);
            pinned.remove(&earlier);
        }
        if entries.len() > self.capacity
            && let Some((_, oldest)) = clean.pop_first()
        {
            entries.remove(&oldest);
        }
    }

    pub fn pinned_count(&self) -> usize {
        self.pinned.borrow().len()
    }

    /// The pinned stripes but the `spared` newest, oldest first.
    pub fn oldest_pinned(&self, spared: usize) -> Vec<Stripe> {
        let pinned = self.pinned.borrow();
        pinned.values().take(pinned.len().saturating_sub(spared)).copied().collect()
    }

    /// Runs `work` while nothing else writes or flushes this stripe. The lock keeps writers apart
    /// already, but a background flush takes no guard.
    pub async fn exclusively<T>(&self, stripe: Stripe, work: impl Future<Output = T>) -> T {
        let mutex = self.mutexes.borrow_mut().entry(stripe).or_default().clone();
        let turn = mutex.lock().await;
        let outcome = work.await;
        drop(turn);
        if Rc::strong_count(&mutex) == 2 {
            self.mutexes.borrow_mut().remove(&stripe);
        }
        outcome
    }
}
