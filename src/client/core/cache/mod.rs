//! One shard's locks as a session's local users share them: guards, queues, hooks and idle holds.
//!
//! What is held and what has been asked for is the [`Lane`]'s to say. Whatever happens to a lock is
//! noted, there or in its entry, and `advance` does what follows.

mod advance;
mod caches;
mod cells;
mod chores;
mod claims;
mod entries;
mod entry;
mod idle;
#[cfg(heirlock_loom)]
mod models;
mod ranges;
mod users;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::lane::{Answer, Hold};
use super::{Lane, Part, Phase};
use crate::client::{Error, Event};
use crate::model::limits::DRIVER_SLICE;
use crate::model::{ByteRange, LockId, Mode, Refusal, Time};
pub use caches::{CacheTerms, Caches};
pub use cells::Seat;
use chores::Chores;
pub use chores::{Chore, Flush, Invalidation, next_chore};
use claims::Claims;
pub use claims::{ClaimKey, InheritedHold, Outcome};
use entries::{Entries, Slot};
use idle::IdleRing;
pub use users::{Admission, Entered, LocalRequest, Place, Share};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// Of the waiter with this context.
    Timeout(u64),
    RetryChore,
}

/// Call [`observe`](Self::observe) before anything else. Afterwards send the lane's output, wake
/// those that it has woken, and look at the [`deadline`](Part::deadline).
pub struct Cache {
    lane: Lane,
    caches: Arc<Caches>,
    /// How many caches the session has, since each has its share of the limits.
    shards: usize,
    /// The lease lasts. Otherwise nobody is admitted, no chore starts and no answer is read (S3).
    is_trusted: bool,
    /// The session's, as of the start of the last review.
    phase: Phase,
    /// While every entry is being looked at anew, the next one.
    review: Option<Slot>,

    entries: Entries,
    waiters: usize,
    last_context: u64,
    idle: IdleRing,
    timers: BTreeSet<(Time, Slot, Timer)>,
    chores: Chores,
    claims: Claims,
    /// What the session is to hear of claims.
    news: VecDeque<Event>,
}

impl Cache {
    pub fn new(lane: Lane, caches: Arc<Caches>) -> Self {
        Self {
            entries: Entries::new(lane.seed()),
            claims: Claims::new(lane.seed()),
            lane,
            caches,
            shards: 1,
            is_trusted: false,
            phase: Phase::Joining,
            review: None,
            waiters: 0,
            last_context: 0,
            idle: IdleRing::default(),
            timers: BTreeSet::new(),
            chores: Chores::default(),
            news: VecDeque::new(),
        }
    }

    /// Says whether the lease lasts at this instant.
    #[inline]
    pub fn observe(&mut self, lease_lasts: bool) {
        let phase = self.lane.standing.phase();
        let is_trusted = lease_lasts && phase > Phase::Joining;
        if (is_trusted, phase) != (self.is_trusted, self.phase) {
            (self.is_trusted, self.phase, self.review) = (is_trusted, phase, Some(0));
            self.wake_for_chores();
        }
    }

    pub fn is_trusted(&self) -> bool {
        self.is_trusted
    }

    /// Acts on a slice of what the shard has said.
    pub fn read_answers(&mut self) {
        for _ in 0..2 * DRIVER_SLICE {
            if !self.has_answers() {
                return;
            }
            match self.lane.next_answer() {
                Some(Answer::Event(event)) => self.handle_event(event),
                Some(Answer::Awaited(lock, range)) => self.advance_lock(lock, range, None),
                Some(Answer::Restated) => self.review = Some(0),
                Some(Answer::Nothing) | None => {}
            }
        }
    }

    #[inline]
    fn has_answers(&self) -> bool {
        let may_read = self.is_trusted || self.lane.has_own_answers();
        may_read && self.lane.has_answers() && !self.lane.standing.has_halted()
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Granted { ref grant, ref extents, .. } if grant.inherited_from.is_none() => {
                self.handle_granted(grant, extents);
            }
            Event::Refused { lock, inherited_from: None, reason, context, .. } => {
                self.handle_refused(lock, reason, context);
            }
            Event::Recall { lock, inherited_from: None, wanted, range } => {
                self.advance_lock(lock, range, Some(wanted));
            }
            event => self.handle_claim_event(event),
        }
    }

    #[inline]
    fn hold(&mut self, slot: Slot) -> Option<Hold> {
        self.lane.look_at(self.entries[slot].lock).hold
    }

    /// A lock's entry, with all of its guards counted in it.
    #[inline]
    fn open(&mut self, lock: LockId) -> Option<Slot> {
        self.entries.find(lock).inspect(|&slot| self.take_cell_back(slot))
    }

    /// The recalls on some of its bytes have changed, perhaps by a new one.
    fn advance_lock(&mut self, lock: LockId, range: ByteRange, wanted: Option<Mode>) {
        if let Some(slot) = self.open(lock) {
            self.note_range_recall(slot, range, wanted);
            self.advance(slot);
        }
    }

    fn run_timers(&mut self, now: Time) {
        for _ in 0..DRIVER_SLICE {
            let Some(&(due, slot, timer)) = self.timers.first().filter(|it| it.0 <= now) else {
                return;
            };
            self.timers.remove(&(due, slot, timer));
            match timer {
                Timer::Timeout(context) => {
                    self.refuse_waiter(slot, |it| it.context == context, Refusal::Timeout);
                }
                Timer::RetryChore => self.retry_chore(slot),
            }
        }
    }

    /// A close releases as it reviews, so it keeps pace with the link.
    #[inline]
    fn may_review(&self) -> bool {
        self.review.is_some() && (self.phase != Phase::Draining || self.lane.has_room_to_send())
    }

    fn review_entries(&mut self, count: usize) {
        let Some(first) = self.review else { return };
        let end = first.saturating_add(count).min(self.entries.slots());
        for slot in first..end {
            let is_ending = self.phase > Phase::Open;
            if self.entries.get(slot).is_some_and(|it| is_ending || it.loan.is_none()) {
                self.take_cell_back(slot);
                self.advance(slot);
            }
        }
        self.review = (end < self.entries.slots()).then_some(end);
    }

    /// Lets nobody wait any longer, in a session that has halted.
    pub(super) fn halt(&mut self) {
        self.observe(false);
        self.review_entries(usize::MAX);
    }

    /// The error of a chore that keeps failing, once for each failure.
    pub(super) fn take_chore_failure(&mut self) -> Option<Error> {
        self.chores.failure.take()
    }

    fn call_if_drained(&mut self) {
        self.lane.calls |= self.phase == Phase::Draining && self.is_drained();
    }

    /// Takes an entry out, with nothing left here that points at it.
    fn move_entry(&mut self, slot: Slot, successors: &mut [Self]) {
        self.take_cell_back(slot);
        self.unlist_idle(slot);
        self.unschedule_chore(slot);
        let entry = self.entries.take(slot);
        let successor = &mut successors[entry.lock.shard(successors.len())];
        let new_slot = successor.entries.insert(entry);
        for waiter in &successor.entries[new_slot].queue {
            let timer = Timer::Timeout(waiter.context);
            if self.timers.remove(&(waiter.deadline, slot, timer)) {
                successor.timers.insert((waiter.deadline, new_slot, timer));
            }
            successor.waiters += 1;
        }
    }
}

impl Part for Cache {
    #[inline]
    fn lane(&self) -> &Lane {
        &self.lane
    }

    #[inline]
    fn lane_mut(&mut self) -> &mut Lane {
        &mut self.lane
    }

    fn work(&mut self, now: Time, events: &mut VecDeque<Event>) {
        self.observe(now < self.lane.standing.valid_until());
        self.lane.keep_going(now);
        self.read_answers();
        self.run_timers(now);
        if self.may_review() {
            self.review_entries(DRIVER_SLICE);
        }
        self.evict(DRIVER_SLICE);
        events.append(&mut self.news);
    }

    #[inline]
    fn deadline(&self) -> Time {
        if self.lane.standing.has_halted() {
            return self.lane.own_deadline();
        }
        if self.has_answers() || self.may_review() || self.must_evict() || !self.news.is_empty() {
            return Time(0);
        }
        self.timers.first().map_or(Time::NEVER, |it| it.0).min(self.lane.own_deadline())
    }

    fn is_drained(&self) -> bool {
        let has_leftovers = self.waiters > 0 || !self.timers.is_empty() || !self.idle.is_empty();
        debug_assert!(!self.entries.is_empty() || !has_leftovers, "they belong to entries");
        self.entries.is_empty() && self.claims.is_empty() && self.lane.is_drained()
    }

    fn sibling(&self, shards: usize) -> Self {
        Self { shards, ..Self::new(self.lane.sibling(shards), self.caches.clone()) }
    }

    fn move_to(&mut self, successors: &mut [Self]) -> bool {
        // What this ends is to be answered here, where the locks still are.
        self.is_trusted = false;
        self.lane.disconnect(Time(0));
        self.read_answers();
        if self.has_answers() {
            return true;
        }
        for _ in 0..DRIVER_SLICE {
            if let Some(slot) = self.entries.any() {
                self.move_entry(slot, successors);
            } else if !self.claims.move_one(successors) {
                for successor in successors.iter_mut() {
                    successor.last_context = successor.last_context.max(self.last_context);
                }
                successors[0].news.append(&mut self.news);
                return self.lane.move_among(successors);
            }
        }
        true
    }
}
