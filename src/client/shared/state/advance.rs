//! Moving a lock on. Whatever happens to one is noted in its entry; `advance` does what follows.

use super::entry::{Departure, Hold, NextStep, ServerRequest, StepDown};
use super::flushes::FlushStage;
use super::{Command, Phase, Slot, State};
use crate::client::{Error, Release, Request};
use crate::model::{Grant, LockId, Mode, Refusal};

impl State {
    pub(super) fn handle_granted(&mut self, grant: &Grant) {
        let slot = self.entries.find(grant.lock).expect("a request keeps its entry");
        let entry = &mut self.entries[slot];
        entry.request = ServerRequest::None;
        let hold = entry.hold.get_or_insert(Hold::new(grant.mode, grant.token));
        (hold.mode, hold.token) = (grant.mode, grant.token);
        (hold.unrecovered, hold.suspect) = (grant.unrecovered, grant.suspect);
        if !hold.value_unsent {
            hold.value = grant.value;
        }
        let served = entry.queue.iter_mut().take_while(|waiter| grant.mode.covers(waiter.mode));
        served.for_each(|waiter| waiter.owed = true);
        self.advance(slot);
    }

    pub(super) fn handle_request_refused(&mut self, lock: LockId, reason: Refusal) {
        let slot = self.entries.find(lock).expect("a request keeps its entry");
        let entry = &mut self.entries[slot];
        // A request that still stands is the first waiter's.
        if std::mem::replace(&mut entry.request, ServerRequest::None) != ServerRequest::Cancelled {
            match &mut entry.hold {
                // The upgrade was the library's idea, so the way out is too: make way as if
                // recalled for EX, then ask again.
                Some(hold) if reason == Refusal::Deadlock && entry.queue[0].held.is_none() => {
                    hold.wanted.insert(Mode::Exclusive);
                }
                _ => self.refuse(slot, 0, Error::Refused(reason)),
            }
        }
        self.advance(slot);
    }

    pub(super) fn handle_recall(&mut self, lock: LockId, wanted: Mode) {
        let slot = self.entries.find(lock).expect("a hold keeps its entry");
        self.hold_mut(slot).wanted.insert(wanted);
        self.advance(slot);
    }

    /// Does everything that can be done for a lock now. Its entry may be gone afterwards.
    pub(super) fn advance(&mut self, slot: Slot) {
        if self.has_halted() {
            return;
        }
        self.send_settled(slot);
        while self.admit_next(slot) || self.lower(slot) || self.refuse_nowait(slot) {}
        self.update_request(slot);
        self.tell_watchers(slot);
        let entry = &self.entries[slot];
        match &entry.hold {
            Some(hold) if entry.is_idle() && hold.wanted.is_empty() && hold.is_cacheable() => {
                self.idle.insert(slot);
                self.evict_one();
            }
            None if entry.is_idle() && entry.request == ServerRequest::None => {
                self.idle.remove(slot);
                self.entries.remove(slot);
            }
            _ => self.idle.remove(slot),
        }
    }

    fn admit_next(&mut self, slot: Slot) -> bool {
        let entry = &mut self.entries[slot];
        let Some(&first) = entry.queue.front() else { return false };
        if let Some(hold) = entry.hold.as_mut().filter(|_| entry.flush != FlushStage::Running) {
            hold.departure.take_if(|departure| *departure == Departure::Evicted);
        }
        let admits = !self.lease.in_jeopardy() && entry.next_step(&first) == NextStep::Admit;
        if admits {
            self.admit_first(slot);
        }
        admits
    }

    /// Takes the next step towards a release or downgrade, and says whether it was the last.
    fn lower(&mut self, slot: Slot) -> bool {
        let entry = &mut self.entries[slot];
        let idle = entry.is_idle();
        let Some(hold) = &mut entry.hold else { return false };
        if idle && !hold.is_cacheable() {
            hold.departure.get_or_insert(Departure::Released(None));
        }
        // A writer that stays means EX to PW, under which writes may remain cached.
        let unflushed = hold.dirty && self.flushes.has_hook && !entry.users.have_writer();
        match entry.step_down_due() {
            Some(_) if unflushed => self.schedule_flush(slot),
            // A grant could overtake the release or downgrade (G8), so the request goes first.
            Some(step) if entry.request == ServerRequest::None => {
                self.send_step_down(slot, step);
                return true;
            }
            _ => self.unschedule_flush(slot),
        }
        false
    }

    fn send_step_down(&mut self, slot: Slot, StepDown { keep }: StepDown) {
        self.unschedule_flush(slot);
        let hold = self.hold_mut(slot);
        let mut how = Release::new();
        if let Some(value) = hold.value.filter(|_| std::mem::take(&mut hold.value_unsent)) {
            how = how.value(value);
        }
        if let Some(Departure::Released(Some(ticket))) = hold.departure {
            how = how.confirm(ticket.0);
        }
        match keep {
            Some(mode) => hold.lower_to(mode),
            None => self.entries[slot].hold = None,
        }
        self.commands.push_back(Command::Lower(self.entries[slot].lock, keep, how));
    }

    /// Like a downgrade, it waits out a cancelled upgrade.
    fn send_settled(&mut self, slot: Slot) {
        let entry = &mut self.entries[slot];
        if let Some(hold) = entry.hold.as_mut().filter(|_| entry.request == ServerRequest::None)
            && std::mem::take(&mut hold.settle_unsent)
        {
            let how = Release::new().settled();
            self.commands.push_back(Command::Lower(entry.lock, Some(hold.mode), how));
        }
    }

    /// A no-wait request may wait for the server's answer, and for nothing else (G5).
    fn refuse_nowait(&mut self, slot: Slot) -> bool {
        let entry = &self.entries[slot];
        let Some(first) = entry.queue.front().filter(|first| first.nowait) else { return false };
        let blocked = self.lease.in_jeopardy()
            || entry.flush != FlushStage::None
            || entry.next_step(first) == NextStep::Wait;
        if blocked {
            self.refuse(slot, 0, Error::Refused(Refusal::WouldBlock));
        }
        blocked
    }

    /// Has the server asked for what the first waiter needs, and for nothing else.
    fn update_request(&mut self, slot: Slot) {
        let entry = &mut self.entries[slot];
        let needed = match entry.queue.front() {
            Some(first)
                if entry.next_step(first) == NextStep::AskServer
                    && entry.step_down_due().is_none() =>
            {
                ServerRequest::Sent { mode: first.mode, nowait: first.nowait }
            }
            _ => ServerRequest::None,
        };
        match (entry.request, needed) {
            (ServerRequest::None, ServerRequest::Sent { mode, nowait }) => {
                // The connection goes between PR and CW by way of CR (G3).
                if let Some(hold) = entry.hold.as_mut().filter(|hold| !mode.covers(hold.mode)) {
                    hold.lower_to(Mode::ConcurrentRead);
                }
                let request = Request::new(mode).with_value();
                let request = if nowait { request.nowait() } else { request };
                self.commands.push_back(Command::Request(entry.lock, None, request));
                entry.request = needed;
            }
            (sent @ ServerRequest::Sent { .. }, _) if sent != needed => {
                self.commands.push_back(Command::Cancel(entry.lock, None));
                entry.request = ServerRequest::Cancelled;
            }
            _ => {}
        }
    }

    fn tell_watchers(&mut self, slot: Slot) {
        let entry = &mut self.entries[slot];
        let everyone = entry.users.is_empty() || !matches!(self.phase, Phase::Open);
        let wanted = entry.hold.as_ref().map(|hold| hold.wanted).unwrap_or_default();
        if everyone || !wanted.is_empty() {
            let told = entry.watchers.extract_if(.., |(mode, _)| everyone || !wanted.fits(*mode));
            told.for_each(|(_, ticket)| self.tickets.answer(ticket, Ok(())));
        }
    }

    pub(super) fn evict_one(&mut self) -> bool {
        let Some(slot) = self.idle.next_to_evict() else { return false };
        self.hold_mut(slot).departure = Some(Departure::Evicted);
        self.advance(slot);
        true
    }
}
