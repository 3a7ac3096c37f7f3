//! Moving a lock on: admitting, stepping down, and asking the server.

use super::chores::ChoreStage;
use super::entry::{Departure, NextStep, Notes, StepDown, Waiter, Want};
use super::{Cache, Slot};
use crate::client::core::Phase;
use crate::client::core::lane::{self, Hold, PendingRequest};
use crate::client::{Error, Release, Request};
use crate::model::{Extent, Grant, LockId, Mode, Refusal, Time};

impl Cache {
    pub(super) fn handle_granted(&mut self, grant: &Grant, extents: &[Extent]) {
        let slot = self.open(grant.lock).expect("a request keeps its entry");
        if self.has_ranges(slot) {
            return self.handle_range_granted(slot, grant, extents);
        }
        let entry = &mut self.entries[slot];
        let notes = &mut entry.notes;
        (notes.unrecovered, notes.suspect) = (grant.unrecovered, grant.suspect);
        if !notes.value_unsent {
            notes.value = grant.value;
        }
        if notes.asked_again && grant.unrecovered && entry.users.is_empty() {
            // The backup may still be at work, and only a fresh request waits for it (B2).
            notes.departure = Some(Departure::Released);
        } else {
            let served = entry.queue.iter_mut().take_while(|it| grant.mode.covers(it.want.mode));
            served.for_each(|waiter| waiter.want.owed = true);
        }
        self.advance(slot);
    }

    /// If the waiter for whom it asked has gone, the next one asks anew.
    pub(super) fn handle_refused(&mut self, lock: LockId, reason: Refusal, context: u64) {
        let Some(slot) = self.open(lock) else { return };
        if self.has_ranges(slot) {
            return self.handle_range_refused(slot, reason, context);
        }
        let asker = self.entries[slot].queue.front().filter(|it| it.context == context);
        match (asker.map(|it| it.want), reason) {
            (None, _) | (_, Refusal::Cancelled) => {}
            // The upgrade was the library's idea, so the hold makes way. On a lock that is held
            // back the rival has not recalled it (G4), and asking again would get the same answer.
            (Some(Want { held: None, .. }), Refusal::Deadlock) => self.lane.presume_recall(lock),
            _ => self.refuse(slot, 0, Error::Refused(reason)),
        }
        self.advance(slot);
    }

    /// Does everything that can be done for a lock now. Its entry may be gone afterwards.
    pub(super) fn advance(&mut self, slot: Slot) {
        debug_assert!(self.entries[slot].loan.is_none(), "the cell may have guards");
        if self.phase > Phase::Open {
            self.turn_away(slot);
        }
        if self.entries[slot].ranges.is_some() {
            return self.advance_ranges(slot);
        }
        let lock = self.entries[slot].lock;
        let lane::Entry { hold, pending, .. } = loop {
            let known = self.lane.look_at(lock);
            let (hold, pending) = (known.hold.as_ref(), known.pending.as_ref());
            let has_moved = self.phase <= Phase::Draining
                && (self.admit_next(slot, hold)
                    || hold.is_some_and(|hold| self.lower(slot, hold, pending.is_some()))
                    || self.refuse_nowait(slot, hold)
                    || self.update_request(slot, hold, pending));
            if !has_moved {
                break known;
            }
        };
        self.tell_watchers(slot, hold.as_ref());
        let entry = &self.entries[slot];
        match hold {
            Some(hold)
                if pending.is_none() && entry.is_quiet(&hold) && self.phase == Phase::Open =>
            {
                self.keep_quietly(slot, &hold);
            }
            None if pending.is_none() && entry.is_idle() && entry.chore == ChoreStage::None => {
                self.remove_entry(slot);
            }
            _ => self.unlist_idle(slot),
        }
    }

    #[inline]
    pub(super) fn remove_entry(&mut self, slot: Slot) {
        self.unlist_idle(slot);
        self.entries.remove(slot);
        self.call_if_drained();
    }

    #[cold]
    fn turn_away(&mut self, slot: Slot) {
        while !self.entries[slot].queue.is_empty() {
            self.refuse(slot, 0, self.lane.standing.error());
        }
        if self.phase > Phase::Draining {
            self.unschedule_chore(slot);
            self.fail_confirmers(slot, &self.lane.standing.error());
        }
    }

    pub(super) fn fail_confirmers(&mut self, slot: Slot, error: &Error) {
        for ticket in self.entries[slot].confirmers.drain(..) {
            ticket.answer(Err(error.clone()), &mut self.lane.woken);
        }
        if let Some(ranges) = &mut self.entries[slot].ranges {
            ranges.fail_confirmers(error, &mut self.lane.woken);
        }
    }

    fn admit_next(&mut self, slot: Slot, hold: Option<&Hold>) -> bool {
        let entry = &mut self.entries[slot];
        let (Some(first), Some(hold)) = (entry.queue.front(), hold) else { return false };
        if !entry.chore.is_running() {
            entry.notes.departure.take_if(|departure| *departure == Departure::Evicted);
        }
        let admits =
            self.is_trusted && entry.view().next_step(Some(hold), first.want) == NextStep::Admit;
        if admits {
            let Waiter { ticket, want, .. } = self.dequeue(slot, 0);
            ticket.answer(Ok(self.admit(slot, hold, want)), &mut self.lane.woken);
        }
        admits
    }

    /// Takes the next step towards a release or downgrade, and says whether it has told the shard.
    fn lower(&mut self, slot: Slot, hold: &Hold, is_asking: bool) -> bool {
        let entry = &mut self.entries[slot];
        if entry.is_idle() {
            if !entry.notes.is_cacheable() || self.phase > Phase::Open {
                entry.notes.departure = Some(Departure::Released);
            } else if self.caches.terms.capacity == 0 {
                entry.notes.departure.get_or_insert(Departure::Evicted);
            }
        }
        // A grant could overtake what is said here (G8), so a request is withdrawn first.
        if !is_asking && std::mem::take(&mut entry.notes.settle_unsent) {
            let settled =
                self.lane.lower(entry.lock, Some(hold.mode), Release::new().settled(), None);
            settled.expect("it is held");
        }
        let step = entry.view().step_down_due(hold);
        if entry.chore.is_running() || entry.view().chore_due(hold, step).is_some() {
            let is_awaited = !hold.recalled.is_empty() || !entry.queue.is_empty();
            self.schedule_chore(slot, is_awaited);
            return false;
        }
        self.unschedule_chore(slot);
        step.filter(|_| !is_asking).map(|step| self.step_down(slot, hold, step)).is_some()
    }

    fn step_down(&mut self, slot: Slot, hold: &Hold, StepDown { keep }: StepDown) {
        let entry = &mut self.entries[slot];
        let notes = &mut entry.notes;
        let value = notes.value.filter(|_| std::mem::take(&mut notes.value_unsent));
        let how = Release { value, ..Release::new() };
        self.lane.lower(entry.lock, keep, how, entry.confirmers.pop()).expect("it is held");
        for ticket in entry.confirmers.drain(..) {
            self.lane.confirm(entry.lock, hold.token, keep, ticket);
        }
        notes.ceiling = None;
        if keep.is_none() {
            *notes = Notes::default();
        }
    }

    /// A no-wait request may wait for the server's answer, and for nothing else (G5).
    fn refuse_nowait(&mut self, slot: Slot, hold: Option<&Hold>) -> bool {
        let entry = &self.entries[slot];
        let Some(first) = entry.queue.front().filter(|first| first.nowait) else { return false };
        let blocked = !self.is_trusted
            || entry.chore != ChoreStage::None
            || entry.view().next_step(hold, first.want) == NextStep::Wait;
        if blocked {
            self.refuse(slot, 0, Error::Refused(Refusal::WouldBlock));
        }
        blocked
    }

    /// Has the server asked for what the first waiter needs, and for nothing else. Says whether
    /// that has changed anything.
    fn update_request(
        &mut self,
        slot: Slot,
        hold: Option<&Hold>,
        pending: Option<&PendingRequest>,
    ) -> bool {
        let entry = &mut self.entries[slot];
        let (lock, stays) =
            (entry.lock, hold.is_none_or(|it| entry.view().step_down_due(it).is_none()));
        let must_ask =
            |it: &&Waiter| stays && entry.view().next_step(hold, it.want) == NextStep::AskServer;
        match (pending, entry.queue.front().filter(must_ask)) {
            (None, None) => return false,
            (Some(pending), Some(asker)) if asker.is_served_by(pending) => return false,
            (Some(_), _) => return !self.lane.is_withdrawing(lock) && self.lane.cancel(lock, None),
            (None, Some(asker)) => {
                let mode = asker.want.mode;
                let request = Request::new(mode).with_value().context(asker.context);
                let request = if asker.nowait { request.nowait() } else { request };
                entry.notes.asked_again = hold.is_some_and(|hold| hold.mode.covers(mode));
                // The lane would take this step too, but with no hook before it.
                if let Some(stone) = hold.and_then(|hold| hold.stepping_stone(mode)) {
                    entry.notes.lower_ceiling(stone);
                } else if let Err(error) = self.lane.request(lock, None, request, || Time::NEVER) {
                    self.refuse(slot, 0, error);
                }
            }
        }
        true
    }

    fn tell_watchers(&mut self, slot: Slot, hold: Option<&Hold>) {
        let entry = &mut self.entries[slot];
        let recalled = hold.map(|hold| hold.recalled).unwrap_or_default();
        let everyone = entry.users.is_empty() || self.phase > Phase::Open;
        if !entry.watchers.is_empty() && (everyone || !recalled.is_empty()) {
            let is_due = |mode: Mode| everyone || !recalled.fits(mode);
            for watcher in entry.watchers.extract_if(.., |watcher| is_due(watcher.mode)) {
                watcher.ticket.answer(Ok(()), &mut self.lane.woken);
            }
        }
    }
}

impl Waiter {
    /// A request that waits keeps its place at the server for the next waiter of its mode. The
    /// answer to one that does not may be older than that waiter.
    fn is_served_by(&self, PendingRequest { ask, context, .. }: &PendingRequest) -> bool {
        *context == self.context && (ask.mode, ask.nowait) == (self.want.mode, self.nowait)
            || ask.mode == self.want.mode && !ask.nowait && !self.nowait
    }
}
