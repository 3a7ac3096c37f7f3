//! Squaring what a client says on a new connection with what the shard has (S4, R2).

use super::lock::{FailedHold, Hold, Orphan, Waiter};
use super::members::{Member, Owner, Standing};
use super::visit::Visit;
use crate::model::SessionId;
use crate::wire::{Ask, Fault, Restatement, ShardReply};

impl Visit<'_> {
    /// Takes a request that is new, or is said again without a hold.
    pub fn acquire(&mut self, owner: Owner, ask: Ask) -> Result<(), Fault> {
        if let Some(hold) = self.hold_of(owner.slot).filter(|hold| hold.owner != owner) {
            if hold.mode == ask.mode && !self.was_given_up(hold) {
                self.repeat_grant(hold, owner, ask);
                return Ok(());
            }
            self.drop_hold(hold);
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
            let index = self.square_inherited(owner, from, said)?;
            let heir = self.renew_heir(index, owner);
            self.repeat_recalls(heir, Some(from));
            return Ok(());
        }
        if let Some(hold) = self.hold_of(owner.slot) {
            let is_granted = |ask: &Ask| ask.mode == hold.mode && { hold.token } > said.token;
            if let Some(ask) = said.ask.filter(is_granted) {
                self.repeat_grant(hold, owner, ask);
                return Ok(());
            }
            let restated = Hold { owner, token: said.token, ..self.square(hold, said)? };
            self.replace_hold(hold, restated);
            self.repeat_recalls(restated, None);
        } else {
            self.add_hold(self.believe(owner, said)?);
        }
        if let Some(ask) = said.ask {
            return self.resume_request(owner, ask);
        }
        self.remove_waiter(owner.slot);
        Ok(())
    }

    /// Lowers a hold to what its holder says of it. A downgrade may have been lost, or the grant
    /// of an upgrade that has been cancelled since.
    pub fn square(&mut self, hold: Hold, said: Restatement) -> Result<Hold, Fault> {
        if !hold.mode.covers(said.mode) || { hold.token } < said.token {
            return Err(Fault::BadRestatement);
        }
        if hold.mode != said.mode {
            self.distrust_value(hold.mode);
        }
        Ok(hold.lowered_to(said.mode))
    }

    /// The same for an inherited hold. Returns the index of its failed hold.
    pub fn square_inherited(
        &mut self,
        owner: Owner,
        from: SessionId,
        said: Restatement,
    ) -> Result<usize, Fault> {
        let slot = self.shard.members.find(from);
        let index = match slot.and_then(|slot| self.lock().failed_hold_of(slot)) {
            Some(index) if self.lock().failed_holds[index].heir.is_some() => index,
            // The mark has come from the record.
            Some(index) => {
                let rebuilt = self.rebuild_failed_hold(owner, from, said)?;
                self.edit_failed_hold(index, |it| {
                    *it = FailedHold { recorded: it.recorded, ..rebuilt }
                });
                index
            }
            None => {
                let rebuilt = self.rebuild_failed_hold(owner, from, said)?;
                self.add_failed_hold(rebuilt)
            }
        };
        let heir =
            self.lock().failed_holds[index].heir.filter(|heir| heir.owner.slot == owner.slot);
        let mode = self.square(heir.ok_or(Fault::BadRestatement)?, said)?.mode;
        self.lower_inherited(index, Some(mode), false);
        Ok(index)
    }

    /// Every restated inherited hold marks its lock, unless it was settled (R3).
    fn rebuild_failed_hold(
        &mut self,
        owner: Owner,
        from: SessionId,
        said: Restatement,
    ) -> Result<FailedHold, Fault> {
        let heir = self.believe(owner, said)?;
        let members = &mut self.shard.members;
        let may_inherit = |failed: &Member| {
            let is_its_backup = failed.backup == Some(members[owner.slot].node);
            failed.standing == Standing::Failed && (is_its_backup || failed.recovery.forgotten)
        };
        let from = match members.find(from) {
            Some(slot) if may_inherit(&members[slot]) => slot,
            // Its marks were all cleared, so the record has forgotten it. The hold still stands.
            None if members.has_room() => members.insert(Member::forgotten(from)),
            _ => return Err(Fault::BadRestatement),
        };
        let marked = !said.settled && !members[from].recovery.forgotten;
        self.shard.stream_member(from);
        let orphan =
            (marked && said.mode.is_dirty()).then_some(Orphan { mode: said.mode, claimed: true });
        Ok(FailedHold { marked, orphan, heir: Some(heir), ..FailedHold::mark(from) })
    }

    /// A hold that this shard has no trace of can only be from an earlier server.
    pub fn believe(&self, owner: Owner, said: Restatement) -> Result<Hold, Fault> {
        let member = &self.shard.members[owner.slot];
        let plausible = !member.known
            && member.counts.entries < crate::model::limits::LOCKS_PER_SESSION_MAX
            && self.shard.tokens.is_spent(said.token)
            && self.lock().admits(said.mode, None);
        let hold = Hold::new(owner, said.mode, said.token, self.shard.clock.tenths());
        if plausible { Ok(hold) } else { Err(Fault::BadRestatement) }
    }

    /// The request was granted, and the grant was lost with the old connection.
    fn repeat_grant(&mut self, hold: Hold, owner: Owner, ask: Ask) {
        self.remove_waiter(owner.slot);
        self.replace_hold(hold, Hold { owner, ..hold });
        self.send_grant(Hold { owner, ..hold }, ask.want_value);
    }

    /// A request that already waits keeps its place.
    fn resume_request(&mut self, owner: Owner, ask: Ask) -> Result<(), Fault> {
        if self.waiter_of(owner.slot).is_some_and(|waiter| waiter.owner == owner) {
            return Err(Fault::OutOfOrder);
        }
        match self.remove_waiter(owner.slot) {
            Some((waiter, behind)) if waiter.mode == ask.mode && !ask.nowait => {
                let held = self.hold_of(owner.slot);
                self.add_waiter(Waiter::new(owner, ask, held, waiter.since), behind);
                if ask.tell_queued {
                    self.send(owner, ShardReply::Queued(self.lock().id, None));
                }
                Ok(())
            }
            _ => self.request(owner, ask),
        }
    }
}
