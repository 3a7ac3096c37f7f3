//! Moving a lock on. Whatever happens to one is noted in its entry; `advance` does what follows.

use super::entry::{Ask, Departure, Entry, Hold, Lowering, Prospect};
use super::flushes::FlushStage;
use super::{Command, Phase, Slot, State};
use crate::client::{Error, Release, Request};
use crate::model::limits::DRIVER_SLICE;
use crate::model::{Grant, LockId, Mode, Refusal};

impl State {
    pub(super) fn handle_granted(&mut self, grant: &Grant) {
        let slot = self.slot_of(grant.lock).expect("a request keeps its entry");
        let entry = &mut self.entries[slot];
        entry.ask = Ask::None;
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

    pub(super) fn handle_ask_refused(&mut self, lock: LockId, reason: Refusal) {
        let slot = self.slot_of(lock).expect("a request keeps its entry");
        let entry = &mut self.entries[slot];
        // A request that still stands is the first waiter's.
        if std::mem::replace(&mut entry.ask, Ask::None) != Ask::Cancelled {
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
        let slot = self.slot_of(lock).expect("a hold keeps its entry");
        self.hold_mut(slot).wanted.insert(wanted);
        self.advance(slot);
    }

    /// Does everything that can be done for a lock now. Its entry may be gone afterwards.
    pub(super) fn advance(&mut self, slot: Slot) {
        if self.has_halted() {
            return;
        }
        self.send_settled(slot);
        while self.admit_next(slot) || self.lower(slot) || self.refuse_impatient(slot) {}
        self.update_ask(slot);
        self.tell_watchers(slot);
        let entry = &self.entries[slot];
        match &entry.hold {
            Some(hold) if entry.is_idle() && hold.wanted.is_empty() && hold.is_cacheable() => {
                self.keep_idle(slot);
            }
            None if entry.is_idle() && entry.ask == Ask::None => self.remove_entry(slot),
            _ => self.idle.remove(slot),
        }
    }

    fn admit_next(&mut self, slot: Slot) -> bool {
        let entry = &mut self.entries[slot];
        let Some(&first) = entry.queue.front() else { return false };
        if let Some(hold) = entry.hold.as_mut().filter(|_| entry.flush != FlushStage::Running) {
            hold.departure.take_if(|departure| *departure == Departure::Evicted);
        }
        let admits = !self.jeopardy && entry.prospect(&first) == Prospect::Admit;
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
        match entry.lowering_due() {
            Some(_) if unflushed => self.schedule_flush(slot),
            // A grant could overtake the lowering and void it (G8), so the request goes first.
            Some(lowering) if entry.ask == Ask::None => {
                self.send_lowering(slot, lowering);
                return true;
            }
            _ => self.unschedule_flush(slot),
        }
        false
    }

    fn send_lowering(&mut self, slot: Slot, Lowering { keep }: Lowering) {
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

    /// Like a lowering, it waits out a cancelled upgrade.
    fn send_settled(&mut self, slot: Slot) {
        let entry = &mut self.entries[slot];
        if let Some(hold) = entry.hold.as_mut().filter(|_| entry.ask == Ask::None)
            && std::mem::take(&mut hold.settle_unsent)
        {
            let how = Release::new().settled();
            self.commands.push_back(Command::Lower(entry.lock, Some(hold.mode), how));
        }
    }

    /// A no-wait request may wait for the server's answer, and for nothing else (G5).
    fn refuse_impatient(&mut self, slot: Slot) -> bool {
        let entry = &self.entries[slot];
        let Some(first) = entry.queue.front().filter(|first| first.nowait) else { return false };
        let blocked = self.jeopardy
            || entry.flush != FlushStage::None
            || entry.prospect(first) == Prospect::Wait;
        if blocked {
            self.refuse(slot, 0, Error::Refused(Refusal::WouldBlock));
        }
        blocked
    }

    /// Has the server asked for what the first waiter needs, and for nothing else.
    fn update_ask(&mut self, slot: Slot) {
        let entry = &mut self.entries[slot];
        let needed = match entry.queue.front() {
            Some(first)
                if entry.prospect(first) == Prospect::AskServer
                    && entry.lowering_due().is_none() =>
            {
                Ask::Sent { mode: first.mode, nowait: first.nowait }
            }
            _ => Ask::None,
        };
        match (entry.ask, needed) {
            (Ask::None, Ask::Sent { mode, nowait }) => {
                // The connection goes between PR and CW by way of CR (G3).
                if let Some(hold) = entry.hold.as_mut().filter(|hold| !mode.covers(hold.mode)) {
                    hold.lower_to(Mode::ConcurrentRead);
                }
                let request = Request::new(mode).with_value();
                let request = if nowait { request.nowait() } else { request };
                self.commands.push_back(Command::Request(entry.lock, None, request));
                entry.ask = needed;
            }
            (sent @ Ask::Sent { .. }, _) if sent != needed => {
                self.commands.push_back(Command::Cancel(entry.lock, None));
                entry.ask = Ask::Cancelled;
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

    fn keep_idle(&mut self, slot: Slot) {
        self.idle.insert(slot);
        if self.is_overfull() {
            self.evict_one();
        }
    }

    #[inline]
    pub(super) fn is_overfull(&self) -> bool {
        self.idle.len() > self.cache_capacity
    }

    pub(super) fn evict_one(&mut self) -> bool {
        let Some(slot) = self.idle.oldest().filter(|_| self.is_overfull()) else { return false };
        self.hold_mut(slot).departure = Some(Departure::Evicted);
        self.advance(slot);
        true
    }

    fn remove_entry(&mut self, slot: Slot) {
        self.idle.remove(slot);
        let Entry { lock, queue, .. } = self.entries.remove(slot);
        if self.spare_queues.len() < DRIVER_SLICE {
            self.spare_queues.push(queue);
        }
        self.slots.remove(self.slots.find(lock).expect("every entry is listed"));
    }
}
