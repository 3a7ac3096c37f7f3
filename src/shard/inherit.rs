//! Backup first: orphans, claims, heirs and marks (B1 to B7, R3).

use super::lock::{Bequest, Claim, Hold, Orphan};
use super::members::{Life, Owner, Slot};
use super::visit::Visit;
use crate::model::limits::WAITING_PER_SESSION_MAX;
use crate::model::{Grant, Mode, Refusal, SessionId};
use crate::wire::{Fault, ShardReply};

/// What becomes of a claim. The index is that of a bequest.
enum Judgement {
    Wait,
    Repeat(usize),
    Inherit(usize, Mode),
    Refuse(Refusal),
}

impl Visit<'_> {
    /// Makes an orphan and a mark of a void hold, if it is a failed writer's (B1).
    pub fn bequeath(&mut self, hold: Hold) {
        let from = hold.owner.slot;
        let member = &self.shard.members[from];
        // With no backup to claim it, a second mark says nothing new; and a node that fails over
        // and over on one lock would fill the record.
        let redundant = member.backup.is_none() && self.lock.is_marked();
        if member.life == Life::Failed && hold.mode.is_dirty() && !redundant {
            let orphan = member.backup.map(|_| Orphan { mode: hold.mode, claimed: false });
            self.add_bequest(Bequest { orphan, ..Bequest::mark(from) });
        }
    }

    pub fn add_bequest(&mut self, bequest: Bequest) -> usize {
        self.lock.bequests.reserve_exact(1);
        self.lock.bequests.push(bequest);
        self.lock.bequests.len() - 1
    }

    pub fn catch_up_bequests(&mut self) {
        for index in 0..self.lock.bequests.len() {
            let Bequest { from, heir, .. } = self.lock.bequests[index];
            let members = &self.shard.members;
            let recovery = members[from].recovery;
            if let Some(heir) = heir.filter(|heir| members.is_void(heir.owner)) {
                self.lock.bequests[index].reprieved |= members[heir.owner.slot].has_ended();
                self.drop_heir(index);
            }
            let bequest = &mut self.lock.bequests[index];
            bequest.reprieved &= recovery.reprieve;
            // The backup has claimed all that it has data for, so storage is whole here (B4).
            if recovery.done && bequest.orphan.take_if(|orphan| !orphan.claimed).is_some() {
                bequest.marked = false;
            }
        }
    }

    /// Drops an inherited hold that was not released properly; it is an orphan again (B7).
    pub fn drop_heir(&mut self, index: usize) {
        let heir = self.lock.bequests[index].heir.take();
        self.lock.value.take_if(|_| heir.is_some_and(|heir| heir.mode.is_dirty()));
    }

    pub fn drop_spent_bequests(&mut self) {
        let members = &self.shard.members;
        self.lock.bequests.retain(|it| it.marked || it.heir.is_some() || members.protects(it));
    }

    /// Someone is about to read or write, so an old copy must never be flushed after this (B5).
    /// Beside an heir in PW that someone is a CR reader, who expects the data to change.
    pub fn lapse_orphans(&mut self) {
        for bequest in &mut self.lock.bequests {
            if !bequest.heir.is_some_and(|heir| heir.mode.is_dirty()) {
                bequest.orphan = None;
            }
        }
    }

    pub fn clear_marks(&mut self) {
        self.lock.bequests.iter_mut().for_each(|bequest| bequest.marked = false);
    }

    /// Releases or downgrades an inherited hold, and returns the mode that it had.
    pub fn lower_inherited(&mut self, index: usize, keep: Option<Mode>, settled: bool) -> Mode {
        let bequest = &mut self.lock.bequests[index];
        let heir = bequest.heir.as_mut().expect("the caller found the hold");
        let mode = heir.mode;
        match keep {
            Some(keep) => heir.lower_to(keep),
            None => bequest.heir = None,
        }
        if settled && mode.is_dirty() {
            // Only this failure's mark: an older one is not the heir's to vouch for (B6).
            (bequest.marked, bequest.orphan) = (false, None);
        } else if let (Some(orphan), Some(Mode::ProtectedWrite)) = (&mut bequest.orphan, keep) {
            // CR readers may join now, and a later claim must fit beside them.
            orphan.mode = Mode::ProtectedWrite;
        }
        mode
    }

    pub fn claim(
        &mut self,
        owner: Owner,
        from: SessionId,
        mode: Mode,
        tell_queued: bool,
    ) -> Result<(), Fault> {
        let mut claim = Claim { owner, from, mode, since: self.shard.time };
        if let Some(index) = self.lock.claim_of(owner.slot, from) {
            if self.lock.claims[index].owner == owner {
                return Err(Fault::OutOfOrder);
            }
            claim.since = self.lock.claims.remove(index).since;
        }
        if self.is_far_beyond_the_table() {
            self.refuse(owner, Some(from), Refusal::Limit);
            return Ok(());
        }
        if self.answer(claim) {
            return Ok(());
        }
        let members = &self.shard.members;
        // A real orphan is in the table already, unless the recovery is blind. No other quota
        // applies: a refused claim is lost data.
        let is_blind = members.find(from).is_some_and(|from| !members[from].known);
        if members[owner.slot].counts.waiting >= WAITING_PER_SESSION_MAX
            || !is_blind && !self.fits_the_table()
        {
            self.refuse(owner, Some(from), Refusal::Limit);
            return Ok(());
        }
        self.lock.claims.push(claim);
        if tell_queued {
            self.send(owner, ShardReply::Queued(self.lock.id, Some(from)));
        }
        Ok(())
    }

    pub fn cancel_claim(&mut self, owner: Owner, from: SessionId) {
        if let Some(index) = self.lock.claim_of(owner.slot, from) {
            self.lock.claims.remove(index);
            self.refuse(owner, Some(from), Refusal::Cancelled);
        }
    }

    pub fn answer_claims(&mut self) {
        let mut index = 0;
        while let Some(&claim) = self.lock.claims.get(index) {
            if !self.shard.members.is_stale(claim.owner) && self.answer(claim) {
                self.lock.claims.remove(index);
            } else {
                index += 1;
            }
        }
    }

    /// Answers a claim and says so, unless it has to wait.
    fn answer(&mut self, claim: Claim) -> bool {
        let from = self.shard.members.find(claim.from);
        match from.map_or(Judgement::Refuse(Refusal::NotHeld), |from| self.judge(claim, from)) {
            Judgement::Wait => return false,
            Judgement::Refuse(refusal) => self.refuse(claim.owner, Some(claim.from), refusal),
            Judgement::Repeat(index) => self.send_inheritance(index, claim.owner),
            Judgement::Inherit(index, mode) => {
                let heir = Hold::new(claim.owner, mode, self.shard.tokens.take(), self.shard.now);
                let bequest = &mut self.lock.bequests[index];
                bequest.marked = true;
                bequest.orphan = Some(Orphan { mode, claimed: true });
                bequest.heir = Some(heir);
                self.shard.activity.claims += 1;
                self.send_inheritance(index, claim.owner);
            }
        }
        true
    }

    /// The table of B3.
    fn judge(&mut self, claim: Claim, from: Slot) -> Judgement {
        let index = self.lock.bequest_of(from);
        if let Some(index) = index
            && let Some(heir) = self.lock.bequests[index].heir
            && heir.owner.slot == claim.owner.slot
        {
            if !self.was_given_up(heir) {
                return Judgement::Repeat(index);
            }
            self.drop_heir(index);
        }
        let (failed, claimant) = (&self.shard.members[from], &self.shard.members[claim.owner.slot]);
        if failed.life == Life::Gone || failed.recovery.forgotten {
            return Judgement::Refuse(Refusal::NotHeld);
        }
        if failed.backup != Some(claimant.node) {
            return Judgement::Refuse(Refusal::NotBackup);
        }
        if failed.life != Life::Failed || self.shard.awaited > 0 || self.shard.tokens.is_exhausted()
        {
            return Judgement::Wait;
        }
        let Some(index) = index else {
            return match failed.known {
                true => Judgement::Refuse(Refusal::NotHeld),
                false => self.judge_blind(claim, from),
            };
        };
        match self.lock.bequests[index] {
            Bequest { heir: Some(_), .. } => Judgement::Wait,
            Bequest { orphan: Some(Orphan { mode, .. }), .. } if self.is_free_for(mode) => {
                Judgement::Inherit(index, mode)
            }
            Bequest { marked: true, .. } => Judgement::Refuse(Refusal::TooLate),
            Bequest { marked: false, .. } => Judgement::Refuse(Refusal::NotHeld),
        }
    }

    /// The server cannot know whether the failed session held this lock (R3).
    fn judge_blind(&mut self, claim: Claim, from: Slot) -> Judgement {
        let recovery = self.shard.members[from].recovery;
        let has_orphan = self.lock.bequests.iter().any(|bequest| bequest.orphan.is_some());
        if recovery.open && !has_orphan && self.is_free_for(claim.mode) {
            return Judgement::Inherit(self.add_bequest(Bequest::mark(from)), claim.mode);
        }
        // The backup has data that storage will now lack, and nothing else may say so. But once
        // the roster has been told that no mark is left, it may forget the failure at any time.
        if !recovery.lost && !recovery.reported.is_some_and(|tally| tally.finished) {
            self.add_bequest(Bequest::mark(from));
        }
        Judgement::Refuse(Refusal::TooLate)
    }

    pub fn is_free_for(&self, mode: Mode) -> bool {
        self.lock.modes_held(None).fits(mode)
    }

    fn send_inheritance(&mut self, index: usize, owner: Owner) {
        let bequest = &mut self.lock.bequests[index];
        let heir = bequest.heir.as_mut().expect("it has just been judged to have one");
        heir.owner = owner;
        let (heir, from) = (*heir, bequest.from);
        let failed = &self.shard.members[from];
        let grant = Grant {
            inherited_from: Some(failed.session),
            unverified: !failed.known,
            unrecovered: self.lock.bequests.iter().any(|other| other.from != from && other.marked),
            ..self.shard.plain_grant(self.lock.id, heir.mode, heir.token)
        };
        self.send(owner, ShardReply::Granted(grant));
        self.repeat_recalls(heir, grant.inherited_from);
    }
}
