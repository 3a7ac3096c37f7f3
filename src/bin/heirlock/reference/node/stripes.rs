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

pub struct Stripes {
    capacity: usize,
    entries: RefCell<HashMap<Stripe, (Age, Cached)>>,
    /// Those that can be dropped at any time.
    clean: RefCell<BTreeMap<Age, Stripe>>,
    /// Those that are dirty, or of which the backup may have a copy.
    unsettled: RefCell<BTreeMap<Age, Stripe>>,
    changes: Cell<Age>,
    turnstiles: RefCell<HashMap<Stripe, Rc<Mutex<()>>>>,
    /// Wakes the background flush early.
    pub pressure: Notify,
}

impl Stripes {
    pub fn new(capacity: usize) -> Self {
        let (entries, clean, unsettled, changes, turnstiles, pressure) = Default::default();
        Self { capacity, entries, clean, unsettled, changes, turnstiles, pressure }
    }

    pub fn get(&self, stripe: Stripe) -> Option<Cached> {
        self.entries.borrow().get(&stripe).map(|(_, cached)| cached.clone())
    }

    /// Replaces a stripe's entry, and drops the oldest clean one if there is no room.
    pub fn put(&self, stripe: Stripe, cached: Cached) {
        let (mut clean, mut unsettled) = (self.clean.borrow_mut(), self.unsettled.borrow_mut());
        let (mut entries, age) =
            (self.entries.borrow_mut(), self.changes.replace(self.changes.get() + 1));
        let is_settled = !cached.is_dirty && cached.copied_on.is_none();
        if is_settled { &mut clean } else { &mut unsettled }.insert(age, stripe);
        if let Some((earlier, _)) = entries.insert(stripe, (age, cached)) {
            clean.remove(&earlier);
            unsettled.remove(&earlier);
        }
        if entries.len() > self.capacity
            && let Some((_, oldest)) = clean.pop_first()
        {
            entries.remove(&oldest);
        }
    }

    pub fn unsettled_count(&self) -> usize {
        self.unsettled.borrow().len()
    }

    /// The unsettled stripes but the `spared` newest, oldest first.
    pub fn oldest_unsettled(&self, spared: usize) -> Vec<Stripe> {
        let unsettled = self.unsettled.borrow();
        unsettled.values().take(unsettled.len().saturating_sub(spared)).copied().collect()
    }

    /// Runs `work` while nothing else writes or flushes this stripe. The lock keeps writers apart
    /// already, but a background flush takes no guard.
    pub async fn exclusively<T>(&self, stripe: Stripe, work: impl Future<Output = T>) -> T {
        let turnstile = self.turnstiles.borrow_mut().entry(stripe).or_default().clone();
        let turn = turnstile.lock().await;
        let outcome = work.await;
        drop(turn);
        if Rc::strong_count(&turnstile) == 2 {
            self.turnstiles.borrow_mut().remove(&stripe);
        }
        outcome
    }
}
