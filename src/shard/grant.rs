//! Ordinary requests: order, conversion, recall and release (G1 to G8).

use super::Shard;
use super::lock::{Hold, Waiter};
use super::locks::Entry;
use super::members::{Change, Owner, Slot};
use super::visit::Visit;
use crate::model::{Grant, LockId, Mode, Refusal, SessionId, Token};
use crate::transport::Outbox;
use crate::wire::{Ask, Fault, Lowering, ShardReply};

/// The two cases that make up nearly all traffic. Each does what a visit would, without
/// unpacking the lock.
impl Shard {
    /// Grants a lock that does not exist yet, if nothing stands in the way.
    #[inline]
    pub(super) fn grant_fresh(&mut self, owner: Owner, lock: LockId, mode: Mode) -> Option<Grant> {
        let clear = !self.barriers.hold_back_all()
            && !self.tokens.is_exhausted()
            && self.has_room_for_a_lock()
            && self.has_room_for_a_hold(owner.slot)
            && self.locks.table.find(lock).is_none();
        clear.then(|| {
            let hold = Hold::new(owner, mode, self.tokens.take(), self.clock.tenths());
            self.locks.table.insert(lock, Entry::Sole(hold, None));
            self.members.count_hold(&hold, Change::Add);
            self.plain_grant(lock, mode, hold.token)
        })
    }

    #[inline]
    pub(super) fn lower(&mut self, owner: Owner, lowering: Lowering<'_>, out: &mut Outbox) {
        let Some(position) = self.locks.table.find(lowering.lock) else { return };
        match self.locks.table[position] {
            Entry::Sole(hold, None)
                if hold.owner == owner
                    && { hold.token } == lowering.token
                    && lowering.keep.is_none() =>
            {
                self.locks.table.remove(position);
                self.members.count_hold(&hold, Change::Remove);
                self.members[owner.slot].releases += 1;
            }
            _ => self.visit(lowering.lock, out, |visit| visit.lower(owner.slot, lowering)),
        }
    }

    #[inline]
    pub(super) fn plain_grant(&self, lock: LockId, mode: Mode, token: Token) -> Grant {
        Grant {
            lock,
            mode,
            token,
            inherited_from: None,
            unrecovered: false,
            unverified: false,
            suspect: !self.suspect.is_empty(),
            value: None,
        }
    }
}

impl Visit<'_> {
    /// Grants, queues or refuses a request from a session with none waiting here.
    pub fn request(&mut self, owner: Owner, ask: Ask) -> Result<(), Fault> {
        let held = self.lock.hold_of(owner.slot).map(|index| self.lock.holds[index]);
        match held {
            Some(hold) if hold.mode.covers(ask.mode) => {
                self.send_grant(hold, ask.want_value);
                return Ok(());
            }
            // Between PR and CW the holder would believe in a mode that it no longer has (G3).
            Some(hold) if !ask.mode.covers(hold.mode) => return Err(Fault::OutOfOrder),
            _ => {}
        }
        let Ask { mode, want_value, .. } = ask;
        let waiter = Waiter {
            owner,
            mode,
            want_value,
            may_upgrade: held.is_some(),
            since: self.shard.clock.now(),
        };
        // An upgrade goes ahead of those who wait for its old mode to go (G3).
        let blocked = |it: &Waiter| held.is_some_and(|hold| !hold.mode.fits(it.mode));
        let place = self.lock.waiters.iter().position(blocked).unwrap_or(self.lock.waiters.len());
        let held_back = self.is_held_back();
        let is_next = place == 0 && self.lock.modes_held(Some(owner.slot)).fits(mode);

        if held.is_none() && !self.has_room_for(owner.slot) {
            self.refuse(owner, None, Refusal::Limit);
        } else if (is_next || mode == Mode::Null) && !held_back && !self.shard.tokens.is_exhausted()
        {
            self.grant(waiter);
        } else if ask.nowait {
            self.refuse(owner, None, Refusal::WouldBlock);
            if !held_back {
                self.recall_for(mode, Some(owner.slot));
            }
        } else if self.would_deadlock(place, mode) {
            self.refuse(owner, None, Refusal::Deadlock);
        } else if !self.has_room_to_wait(owner.slot) {
            self.refuse(owner, None, Refusal::Limit);
        } else {
            self.lock.waiters.insert(place, waiter);
            self.shard.activity.note_queued(self.lock.id, self.shard.clock.now());
            if ask.tell_queued {
                self.send(owner, ShardReply::Queued(self.lock.id, None));
            }
        }
        Ok(())
    }

    /// Whether a session that would stand behind `place` holds a mode that blocks `mode` (G3).
    fn would_deadlock(&self, place: usize, mode: Mode) -> bool {
        let behind = self.lock.waiters.range(place..).filter(|waiter| waiter.may_upgrade);
        let mut holds = behind.filter_map(|waiter| self.lock.hold_of(waiter.owner.slot));
        holds.any(|index| !self.lock.holds[index].mode.fits(mode))
    }

    pub fn cancel(&mut self, owner: Owner) {
        // With no request here, its answer is already on the way.
        if let Some(index) = self.lock.waiter_of(owner.slot) {
            self.lock.waiters.remove(index);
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
            self.lock.failed_holds.iter().position(|it| it.heir.as_ref().is_some_and(is_named));
        let mode = if let Some(index) = inherited {
            self.lower_inherited(index, lowering.keep, lowering.settled)
        } else if let Some(index) = self.lock.holds.iter().position(is_named) {
            let mode = self.lock.holds[index].mode;
            match lowering.keep {
                Some(keep) => self.lock.holds[index].lower_to(keep),
                None => _ = self.lock.holds.swap_remove(index),
            }
            if lowering.settled && mode.is_dirty() {
                self.clear_marks();
            }
            mode
        } else {
            return;
        };
        if let Some(value) = lowering.value.filter(|_| mode.is_dirty()) {
            self.lock.value = Some(*value);
        }
        self.shard.members[slot].releases += 1;
    }

    /// Grants from the head of the queue until a request does not fit (G2).
    pub fn grant_waiters(&mut self) {
        // NL waits only while the lock is held back, and then not for its turn.
        while !self.shard.tokens.is_exhausted()
            && let Some(index) = self.lock.waiters.iter().position(|it| it.mode == Mode::Null)
            && let Some(waiter) = self.lock.waiters.remove(index)
        {
            self.grant_from_queue(waiter);
        }
        let mut held = self.lock.modes_held(None);
        while !self.shard.tokens.is_exhausted()
            && let Some(&waiter) = self.lock.waiters.front()
        {
            let own = waiter.may_upgrade.then_some(waiter.owner.slot);
            let others = if own.is_some() { self.lock.modes_held(own) } else { held };
            if !others.fits(waiter.mode) {
                break;
            }
            held.insert(waiter.mode);
            self.lock.waiters.pop_front();
            self.grant_from_queue(waiter);
        }
    }

    fn grant_from_queue(&mut self, waiter: Waiter) {
        self.shard.activity.note_wait(self.shard.clock.now() - waiter.since);
        self.grant(waiter);
    }

    fn grant(&mut self, waiter: Waiter) {
        let mut hold = Hold::new(
            waiter.owner,
            waiter.mode,
            self.shard.tokens.take(),
            self.shard.clock.tenths(),
        );
        match waiter.may_upgrade.then(|| self.lock.hold_of(waiter.owner.slot)).flatten() {
            Some(index) => {
                // A recall binds the hold across upgrades (G4).
                hold.recalled = self.lock.holds[index].recalled;
                self.lock.holds[index] = hold;
            }
            None => self.lock.holds.push(hold),
        }
        if waiter.mode != Mode::Null {
            self.lapse_orphans();
        }
        self.send_grant(hold, waiter.want_value);
    }

    pub fn send_grant(&mut self, hold: Hold, want_value: bool) {
        let grant = Grant {
            unrecovered: self.lock.is_marked(),
            value: self.lock.value.filter(|_| want_value),
            ..self.shard.plain_grant(self.lock.id, hold.mode, hold.token)
        };
        self.send(hold.owner, ShardReply::Granted(grant));
        // The holder may think that it has answered them, with a release that this grant outdates.
        self.repeat_recalls(hold, None);
    }

    /// Recalls every hold that blocks any waiter, not just the head (G4).
    pub fn recall_blockers(&mut self) {
        // Per mode: whether anyone wants it, and who if it is only one. Nobody blocks themselves.
        let mut wanted: [Option<Option<Slot>>; 6] = [None; 6];
        for waiter in &self.lock.waiters {
            let entry = &mut wanted[waiter.mode as usize];
            *entry = Some(entry.is_none().then_some(waiter.owner.slot));
        }
        for mode in Mode::ALL.into_iter().rev() {
            if let Some(except) = wanted[mode as usize] {
                self.recall_for(mode, except);
            }
        }
    }

    fn recall_for(&mut self, wanted: Mode, except: Option<Slot>) {
        let recall = |hold: &mut Hold| {
            (!hold.mode.fits(wanted) && hold.recalled.insert_uncovered(wanted))
                .then_some(hold.owner)
        };
        for index in 0..self.lock.holds.len() {
            let hold = &mut self.lock.holds[index];
            if Some(hold.owner.slot) != except
                && let Some(owner) = recall(hold)
            {
                self.shard.activity.recalls += 1;
                self.send(owner, ShardReply::Recall(self.lock.id, None, wanted));
            }
        }
        for index in 0..self.lock.failed_holds.len() {
            let failed = &mut self.lock.failed_holds[index];
            if let Some(owner) = failed.heir.as_mut().and_then(recall) {
                let from = self.shard.members[failed.from].session;
                self.shard.activity.recalls += 1;
                self.send(owner, ShardReply::Recall(self.lock.id, Some(from), wanted));
            }
        }
    }

    pub fn repeat_recalls(&mut self, hold: Hold, from: Option<SessionId>) {
        for wanted in hold.recalled.iter() {
            self.send(hold.owner, ShardReply::Recall(self.lock.id, from, wanted));
        }
    }

    pub fn refuse(&mut self, owner: Owner, from: Option<SessionId>, refusal: Refusal) {
        self.shard.activity.note_refusal(refusal);
        self.send(owner, ShardReply::Refused(self.lock.id, from, refusal));
    }
}
