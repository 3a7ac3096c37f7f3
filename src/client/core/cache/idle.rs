//! The holds that are only cached: lending them to cells, and evicting them by CLOCK.

use std::sync::atomic::Ordering;

use super::entry::{Departure, excludes_writers};
use super::{Cache, Slot};
use crate::client::core::Phase;
use crate::client::core::lane::Hold;
use crate::model::{Mode, ModeSet};

/// The hand's steps that the caller who overfills the cache takes itself.
const CALLER_STEPS: usize = 64;

impl Cache {
    /// Call it when nothing is left to do for a hold. Its entry may be gone afterwards.
    pub(super) fn keep_quietly(&mut self, slot: Slot, hold: &Hold) {
        let entry = &mut self.entries[slot];
        let is_worth_it = entry.notes.is_reused && excludes_writers(hold.mode);
        if is_worth_it && entry.watchers.is_empty() && self.phase == Phase::Open {
            let admits = |&mode: &Mode| hold.mode.covers(mode) && entry.users.fit(mode, None);
            let admits: ModeSet = Mode::ALL.into_iter().filter(admits).collect();
            entry.loan = self.caches.cells.lend(entry.lock, hold.token, admits);
        }
        if !entry.users.is_empty() {
            self.unlist_idle(slot);
        } else {
            self.list_idle(slot);
        }
    }

    /// Its entry may be gone afterwards.
    pub(super) fn list_idle(&mut self, slot: Slot) {
        if self.idle.insert(slot) {
            let total = self.caches.counts.idle_locks.fetch_add(1, Ordering::Relaxed) + 1;
            // If this cache is within its share, the session finds one that is not.
            self.lane.calls |= total > self.caches.terms.capacity && !self.must_evict();
            self.evict(CALLER_STEPS);
        }
    }

    #[inline]
    pub(super) fn take_cell_back(&mut self, slot: Slot) {
        let entry = &mut self.entries[slot];
        let Some(loan) = entry.loan.take() else { return };
        let (returned, terms) = (self.caches.cells.take_back(loan), self.caches.terms);
        entry.users.add(returned.mode, returned.guards);
        let written_under = returned.written_under.filter(|_| terms.has_flush_hook);
        entry.notes.written_under = entry.notes.written_under.or(written_under);
        entry.notes.is_read |= terms.has_invalidate_hook && returned.may_have_cached;
    }

    #[inline]
    pub(super) fn unlist_idle(&mut self, slot: Slot) {
        if self.idle.remove(slot) {
            self.caches.counts.idle_locks.fetch_sub(1, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(super) fn must_evict(&self) -> bool {
        let capacity = self.caches.terms.capacity;
        self.idle.len * self.shards > capacity
            && self.caches.counts.idle_locks.load(Ordering::Relaxed) > capacity
    }

    pub(super) fn evict(&mut self, steps: usize) {
        for _ in 0..steps {
            let Some(slot) = self.must_evict().then(|| self.idle.oldest()) else { return };
            let loan = self.entries[slot].loan.as_ref();
            if loan.is_some_and(|loan| self.caches.cells.take_used(loan)) {
                self.idle.remove(slot);
                self.idle.insert(slot);
                continue;
            }
            self.take_cell_back(slot);
            self.unlist_idle(slot);
            let entry = &mut self.entries[slot];
            entry.notes.departure = entry.users.is_empty().then_some(Departure::Evicted);
            self.advance(slot);
        }
    }
}

/// The holds with no guard outside a cell, oldest first, as a ring through `nodes`. Node 0 is its
/// anchor, and a slot's node is the slot plus one. A node outside the ring points at itself.
#[derive(Default)]
pub struct IdleRing {
    nodes: Vec<Neighbours>,
    len: usize,
}

#[derive(Clone, Copy)]
struct Neighbours {
    older: u32,
    newer: u32,
}

impl Neighbours {
    fn alone(node: usize) -> Self {
        Self { older: node as u32, newer: node as u32 }
    }
}

impl IdleRing {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn oldest(&self) -> Slot {
        self.nodes[0].newer as usize - 1
    }

    /// Adds a slot as the newest, and says so, unless it is listed.
    #[inline]
    fn insert(&mut self, slot: Slot) -> bool {
        let (node, known) = (slot + 1, self.nodes.len());
        self.nodes.extend((known..=node).map(Neighbours::alone));
        let is_new = self.nodes[node].newer as usize == node;
        if is_new {
            let older = std::mem::replace(&mut self.nodes[0].older, node as u32);
            self.nodes[older as usize].newer = node as u32;
            self.nodes[node] = Neighbours { older, newer: 0 };
            self.len += 1;
        }
        is_new
    }

    /// Says whether the slot was listed.
    #[inline]
    fn remove(&mut self, slot: Slot) -> bool {
        let node = slot + 1;
        let listed = self.nodes.get(node).filter(|it| it.newer as usize != node);
        let Some(&Neighbours { older, newer }) = listed else { return false };
        self.nodes[older as usize].newer = newer;
        self.nodes[newer as usize].older = older;
        self.nodes[node] = Neighbours::alone(node);
        self.len -= 1;
        true
    }
}
