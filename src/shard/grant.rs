//! Ordinary requests: order, conversion and release (G1 to G8).

use super::lock::{Hold, Recalls, Waiter};
use super::members::{Owner, Slot};
use super::visit::Visit;
use crate::model::{Grant, Mode, Refusal, SessionId};
use crate::wire::{Ask, Fault, Lowering, ShardReply};

impl Visit<'_> {
    /// Grants, queues or refuses a request from a session with none waiting here.
    pub fn request(&mut self, owner: Owner, ask: Ask) -> Result<(), Fault> {
        let held = self.hold_of(owner.slot);
        match held {
            Some(hold) if hold.mode.covers(ask.mode) => {
                self.send_grant(hold, ask.want_value);
                return Ok(());
            }
            // Between PR and CW the holder would believe in a mode that it no longer has (G3).
            Some(hold) if !ask.mode.covers(hold.mode) => return Err(Fault::OutOfOrder),
            _ => {}
        }
        let (mode, now) = (ask.mode, self.shard.clock.now());
        let waiter = Waiter::new(owner, ask, held, now);
        let behind = held.and_then(|hold| self.first_blocked_by(hold.mode));
        let held_back = self.is_held_back();
        let is_next =
            behind == self.lock().waiters.first() && self.lock().admits(mode, Some(owner.slot));

        if held.is_none() && !self.has_room_for(owner.slot) {
            self.refuse(owner, None, Refusal::Limit);
        } else if (is_next || mode == Mode::Null) && !held_back && !self.shard.tokens.is_exhausted()
        {
            match held.is_some() || self.has_memory_for_a_hold() {
                true => self.grant(waiter),
                false => self.refuse_for_memory(waiter),
            }
        } else if ask.nowait {
            self.turn_away(waiter, Refusal::WouldBlock);
        } else if self.would_deadlock(behind, mode) {
            self.refuse(owner, None, Refusal::Deadlock);
        } else if !self.shard.has_room_to_wait(owner.slot) {
            self.refuse(owner, None, Refusal::Limit);
        } else if !self.shard.has_memory_to_wait() {
            self.refuse_for_memory(waiter);
        } else {
            self.add_waiter(waiter, behind);
            let id = self.lock().id;
            self.shard.activity.note_queued(id, now);
            if ask.tell_queued {
                self.send(owner, ShardReply::Queued(id, None));
            }
        }
        Ok(())
    }

    /// Its blockers are recalled all the same, so a retry can get a lock that was only cached (G5).
    fn turn_away(&mut self, waiter: Waiter, refusal: Refusal) {
        self.refuse(waiter.owner, None, refusal);
        if !self.is_held_back() {
            self.hint(waiter.mode, waiter.owner.slot);
        }
    }

    fn refuse_for_memory(&mut self, waiter: Waiter) {
        self.shard.activity.note_shortage(self.shard.clock.now());
        self.turn_away(waiter, Refusal::Limit);
    }

    /// An upgrade goes ahead of those who wait for its old mode to go (G3).
    fn first_blocked_by(&self, held: Mode) -> Option<Slot> {
        if self.lock().waiters.wanted().fits(held) {
            return None;
        }
        self.waiters().find(|waiter| !held.fits(waiter.mode)).map(|waiter| waiter.owner.slot)
    }

    /// Whether a session that would stand behind the request holds a mode that blocks it (G3).
    fn would_deadlock(&self, behind: Option<Slot>, mode: Mode) -> bool {
        let upgrades = self.waiters_from(behind).filter(|waiter| waiter.is_upgrade);
        let upgrades = upgrades.take(self.lock().waiters.upgrades());
        upgrades.filter_map(|it| self.hold_of(it.owner.slot)).any(|hold| !hold.mode.fits(mode))
    }

    pub fn cancel(&mut self, owner: Owner) {
        // With no request here, its answer is already on the way.
        if self.remove_waiter(owner.slot).is_some() {
            self.refuse(owner, None, Refusal::Cancelled);
        }
    }

    /// Releases or downgrades the hold that has the token named, if `slot` has one (G8).
    pub fn lower(&mut self, slot: Slot, lowering: Lowering<'_>) {
        let is_named = |hold: &Hold| {
            hold.owner.slot == slot
                && { hold.token } == lowering.token
                && lowering.keep.is_none_or(|keep| hold.mode.covers(keep))
        };
        let inherited =
            self.lock().failed_holds.iter().position(|it| it.heir.as_ref().is_some_and(is_named));
        let mode = if let Some(index) = inherited {
            self.lower_inherited(index, lowering.keep, lowering.settled)
        } else if let Some(hold) = self.hold_of(slot).filter(is_named) {
            match lowering.keep {
                Some(keep) => self.replace_hold(hold, hold.lowered_to(keep)),
                None => self.remove_hold(hold),
            }
            if lowering.settled && hold.mode.is_dirty() {
                self.clear_marks();
            }
            hold.mode
        } else {
            return self.lose_value(slot, lowering);
        };
        if let Some(&value) = lowering.value.filter(|_| mode.is_dirty()) {
            self.set_value(self.has_room_for_a_value().then_some(value));
        }
    }

    /// An upgrade whose grant was lost with a connection has outdated what its holder now says
    /// again. That grant may be repeated, and must not have the value from before (G7).
    #[cold]
    fn lose_value(&mut self, slot: Slot, Lowering { token, value, .. }: Lowering<'_>) {
        let is_unheard_of =
            |hold: &Hold| self.shard.members.is_stale(hold.owner) && { hold.token } > token;
        if let Some(hold) = self.hold_of(slot).filter(is_unheard_of).filter(|_| value.is_some()) {
            self.distrust_value(hold.mode);
        }
    }

    /// Grants from the head of the queue until a request does not fit (G2).
    pub fn grant_waiters(&mut self) {
        // NL waits only while the lock is held back, and then not for its turn.
        let mut rest = self.lock().waiters.first();
        while self.lock().waiters.wanted().contains(Mode::Null) && !self.shard.tokens.is_exhausted()
        {
            let null = self.waiters_from(rest).find(|waiter| waiter.mode == Mode::Null);
            rest = self.grant_from_queue(null.expect("it is counted").owner.slot);
        }
        while !self.shard.tokens.is_exhausted()
            && let Some(slot) = self.lock().waiters.first()
            && self.waiter_of(slot).is_some_and(|it| self.lock().admits(it.mode, Some(slot)))
        {
            self.grant_from_queue(slot);
        }
    }

    /// Says whose request was behind this member's.
    fn grant_from_queue(&mut self, slot: Slot) -> Option<Slot> {
        let (waiter, behind) = self.remove_waiter(slot).expect("it was read from the queue");
        self.shard.activity.note_wait(self.shard.clock.now() - waiter.since);
        self.grant(waiter);
        behind
    }

    fn grant(&mut self, waiter: Waiter) {
        let Waiter { owner, mode, want_value, .. } = waiter;
        let mut hold = Hold::new(owner, mode, self.shard.tokens.take(), self.shard.clock.tenths());
        let old = self.hold_of(owner.slot);
        // A recall binds the hold across upgrades (G4).
        hold.recalls = old.map_or(Recalls::NONE, |old| old.recalls);
        if mode != Mode::Null {
            self.lapse_orphans();
        }
        self.send_grant(hold, want_value);
        // Before it joins its sharers, or all of them would be gone through again.
        let hold = self.recall_granted(hold);
        self.change_hold(old, Some(hold));
    }

    pub fn send_grant(&mut self, hold: Hold, want_value: bool) {
        let grant = Grant {
            unrecovered: self.lock().is_marked(),
            value: self.lock().value.filter(|_| want_value),
            ..self.shard.plain_grant(self.lock().id, hold.mode, hold.token)
        };
        self.send(hold.owner, ShardReply::Granted(grant));
        // The holder may think that it has answered them, with a release that this grant outdates.
        self.repeat_recalls(hold, None);
    }

    pub fn refuse(&mut self, owner: Owner, from: Option<SessionId>, refusal: Refusal) {
        self.shard.activity.note_refusal(refusal);
        self.send(owner, ShardReply::Refused(self.lock().id, from, refusal));
    }
}
