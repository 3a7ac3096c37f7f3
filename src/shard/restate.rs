//! Squaring what a client says on a new connection with what the shard has (S4, R2).

use super::lock::{FailedHold, Hold, Orphan};
use super::members::{Member, Owner, Standing};
use super::visit::Visit;
use crate::model::SessionId;
use crate::wire::{Ask, Fault, Restatement, ShardReply};

impl Visit<'_> {
    /// Takes a request that is new, or is said again without a hold.
    pub fn acquire(&mut self, owner: Owner, ask: Ask) -> Result<(), Fault> {
        if let Some(index) = self.lock.hold_of(owner.slot)
            && let hold = self.lock.holds[index]
            && hold.owner != owner
        {
            if hold.mode == ask.mode && !self.was_given_up(hold) {
                self.repeat_grant(index, owner, ask);
                return Ok(());
            }
            self.lock.drop_hold(index);
        }
        self.resume_request(owner, ask)
    }

    /// Whether a hold that was not restated is one whose release was lost, rather than its grant.
    pub fn was_given_up(&self, hold: Hold) -> bool {
        let members = &self.shard.members;
        members.is_stale(hold.owner) && { hold.token } <= members[hold.owner.slot].seen
    }

    pub fn restate(&mut self, owner: Owner, said: Restatement) -> Result<(), Fault> {
        if self.shard.members[owner.slot].restated {
            return Err(Fault::OutOfOrder);
        }
        if let Some(from) = said.inherited_from {
            return self.restate_inherited(owner, from, said);
        }
        let index = match self.lock.hold_of(owner.slot) {
            Some(index) => index,
            None => {
                self.lock.holds.push(self.believe(owner, said)?);
                self.lock.holds.len() - 1
            }
        };
        let hold = self.lock.holds[index];
        if let Some(ask) =
            said.ask.filter(|ask| ask.mode == hold.mode && { hold.token } > said.token)
        {
            self.repeat_grant(index, owner, ask);
            return Ok(());
        }
        check_not_overstated(hold, said)?;
        // A downgrade was lost, or the grant of an upgrade that has been cancelled since.
        self.lock.value.take_if(|_| hold.mode.is_dirty() && hold.mode != said.mode);
        let hold = &mut self.lock.holds[index];
        (hold.owner, hold.token) = (owner, said.token);
        hold.lower_to(said.mode);
        self.repeat_recalls(self.lock.holds[index], None);
        match said.ask {
            Some(ask) => self.resume_request(owner, ask),
            None => {
                self.lock.waiters.retain(|waiter| waiter.owner.slot != owner.slot);
                Ok(())
            }
        }
    }

    fn restate_inherited(
        &mut self,
        owner: Owner,
        from: SessionId,
        said: Restatement,
    ) -> Result<(), Fault> {
        let slot = self.shard.members.find(from);
        let index = match slot.and_then(|slot| self.lock.failed_hold_of(slot)) {
            Some(index) => index,
            None => self.rebuild_failed_hold(owner, from, said)?,
        };
        let heir = self.lock.failed_holds[index].heir.as_mut();
        let heir =
            heir.filter(|heir| heir.owner.slot == owner.slot).ok_or(Fault::BadRestatement)?;
        check_not_overstated(*heir, said)?;
        heir.owner = owner;
        let mut heir = *heir;
        self.lock.value.take_if(|_| heir.mode.is_dirty() && heir.mode != said.mode);
        self.lower_inherited(index, Some(said.mode), false);
        heir.lower_to(said.mode);
        self.repeat_recalls(heir, Some(from));
        Ok(())
    }

    /// Every restated inherited hold marks its lock, unless it was settled (R3).
    fn rebuild_failed_hold(
        &mut self,
        owner: Owner,
        from: SessionId,
        said: Restatement,
    ) -> Result<usize, Fault> {
        let heir = self.believe(owner, said)?;
        let members = &mut self.shard.members;
        let may_inherit = |failed: &Member| {
            let is_its_backup = failed.backup == Some(members[owner.slot].node);
            failed.standing == Standing::Failed && (is_its_backup || failed.recovery.forgotten)
        };
        let from = match members.find(from) {
            Some(slot) if may_inherit(&members[slot]) => slot,
            // Its marks were all cleared, so the record has forgotten it. The hold still stands.
            None if members.has_room() => {
                let mut forgotten = Member::new(from, 0, Standing::Failed);
                forgotten.recovery.forgotten = true;
                members.insert(forgotten)
            }
            _ => return Err(Fault::BadRestatement),
        };
        let marked = !said.settled && !members[from].recovery.forgotten;
        let orphan =
            (marked && said.mode.is_dirty()).then_some(Orphan { mode: said.mode, claimed: true });
        Ok(self.add_failed_hold(FailedHold {
            marked,
            orphan,
            heir: Some(heir),
            ..FailedHold::mark(from)
        }))
    }

    /// A hold that this shard has no trace of can only be from an earlier server.
    fn believe(&self, owner: Owner, said: Restatement) -> Result<Hold, Fault> {
        let member = &self.shard.members[owner.slot];
        let plausible = !member.known
            && member.counts.entries < crate::model::limits::LOCKS_PER_SESSION_MAX
            && self.shard.tokens.is_spent(said.token)
            && self.is_free_for(said.mode);
        let hold = Hold::new(owner, said.mode, said.token, self.shard.clock.tenths());
        if plausible { Ok(hold) } else { Err(Fault::BadRestatement) }
    }

    /// The request was granted, and the grant was lost with the old connection.
    fn repeat_grant(&mut self, index: usize, owner: Owner, ask: Ask) {
        self.lock.waiters.retain(|waiter| waiter.owner.slot != owner.slot);
        self.lock.holds[index].owner = owner;
        self.send_grant(self.lock.holds[index], ask.want_value);
    }

    /// A request that already waits keeps its place.
    fn resume_request(&mut self, owner: Owner, ask: Ask) -> Result<(), Fault> {
        if let Some(index) = self.lock.waiter_of(owner.slot) {
            let waiter = &mut self.lock.waiters[index];
            if waiter.owner == owner {
                return Err(Fault::OutOfOrder);
            }
            if waiter.mode == ask.mode && !ask.nowait {
                (waiter.owner, waiter.want_value, waiter.may_upgrade) =
                    (owner, ask.want_value, true);
                if ask.tell_queued {
                    self.send(owner, ShardReply::Queued(self.lock.id, None));
                }
                return Ok(());
            }
            self.lock.waiters.remove(index);
        }
        self.request(owner, ask)
    }
}

fn check_not_overstated(hold: Hold, said: Restatement) -> Result<(), Fault> {
    let within = hold.mode.covers(said.mode) && { hold.token } >= said.token;
    if within { Ok(()) } else { Err(Fault::BadRestatement) }
}
