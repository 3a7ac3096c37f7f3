//! Backup first: orphans, claims, heirs and marks (B1 to B7, R3).

use super::lock::{Claim, FailedHold, Hold, Orphan};
use super::members::{Owner, Slot, Standing};
use super::visit::Visit;
use crate::model::limits::WAITING_PER_SESSION_MAX;
use crate::model::{Grant, Mode, Refusal, SessionId};
use crate::wire::{Fault, ShardReply};

/// What becomes of a claim. The index is that of a failed hold.
pub enum Judgement {
    Wait,
    Repeat(usize),
    Inherit(usize, Mode),
    Refuse(Refusal),
}

impl Visit<'_> {
    /// Makes an orphan and a mark of a void hold, if it is a failed writer's (B1).
    pub fn orphan(&mut self, hold: Hold) {
        let from = hold.owner.slot;
        let member = &self.shard.members[from];
        // With no backup to claim it, a second mark says nothing new; and a node that fails over
        // and over on one lock would fill the record.
        let stands = |it: &FailedHold| it.marked && !it.in_doubt;
        let redundant = member.backup.is_none() && self.lock().failed_holds.iter().any(stands);
        if member.standing == Standing::Failed && hold.mode.is_dirty() && !redundant {
            let orphan = member.backup.map(|_| Orphan { mode: hold.mode, claimed: false });
            self.add_failed_hold(FailedHold { orphan, ..FailedHold::mark(from) });
        }
    }

    pub fn catch_up_failed_holds(&mut self) {
        for index in 0..self.lock().failed_holds.len() {
            let FailedHold { from, heir, .. } = self.lock().failed_holds[index];
            let members = &self.shard.members;
            let recovery = members[from].recovery;
            let void_heir = heir.filter(|heir| members.is_void(heir.owner));
            let has_ended = void_heir.is_some_and(|heir| members[heir.owner.slot].has_ended());
            if void_heir.is_some() {
                self.drop_heir(index);
            }
            self.edit_failed_hold(index, |failed| {
                failed.reprieved = (failed.reprieved || has_ended) && recovery.reprieve;
                // The backup has claimed all that it has data for, so storage is whole here (B4).
                if recovery.done && failed.orphan.take_if(|orphan| !orphan.claimed).is_some() {
                    failed.marked = false;
                }
                if let Some(stands) = recovery.doubted_stand
                    && std::mem::take(&mut failed.in_doubt)
                {
                    failed.marked &= stands;
                }
            });
        }
    }

    /// Drops an inherited hold that was not released properly; it is an orphan again (B7).
    pub fn drop_heir(&mut self, index: usize) {
        if let Some(heir) = self.edit_failed_hold(index, |failed| failed.heir.take()) {
            self.distrust_value(heir.mode);
        }
    }

    #[inline]
    pub fn drop_spent_failed_holds(&mut self) {
        for index in (0..self.lock().failed_holds.len()).rev() {
            let failed = &self.lock().failed_holds[index];
            if !failed.marked && failed.heir.is_none() && !self.shard.members.protects(failed) {
                self.remove_failed_hold(index);
            }
        }
    }

    /// Someone is about to read or write, so an old copy must never be flushed after this (B5).
    /// Beside an heir in PW that someone is a CR reader, who expects the data to change.
    pub fn lapse_orphans(&mut self) {
        for index in 0..self.lock().failed_holds.len() {
            if !self.lock().failed_holds[index].heir.is_some_and(|heir| heir.mode.is_dirty()) {
                self.edit_failed_hold(index, |failed| failed.orphan = None);
            }
        }
    }

    pub fn clear_marks(&mut self) {
        for index in 0..self.lock().failed_holds.len() {
            self.edit_failed_hold(index, |failed| failed.marked = false);
        }
    }

    /// Releases or downgrades an inherited hold, and returns the mode that it had.
    pub fn lower_inherited(&mut self, index: usize, keep: Option<Mode>, settled: bool) -> Mode {
        self.edit_failed_hold(index, |failed| {
            let heir = failed.heir.expect("the caller found the hold");
            failed.heir = keep.map(|keep| heir.lowered_to(keep));
            if settled && heir.mode.is_dirty() {
                // Only this failure's mark: an older one is not the heir's to vouch for (B6).
                (failed.marked, failed.orphan) = (false, None);
            } else if let (Some(orphan), Some(Mode::ProtectedWrite)) = (&mut failed.orphan, keep) {
                // CR readers may join now, and a later claim must fit beside them.
                orphan.mode = Mode::ProtectedWrite;
            }
            heir.mode
        })
    }

    /// Notes that the heir has spoken of its hold on this connection, and returns the hold.
    pub fn renew_heir(&mut self, index: usize, owner: Owner) -> Hold {
        self.edit_failed_hold(index, |failed| {
            let heir = failed.heir.as_mut().expect("the caller found the hold");
            heir.owner = owner;
            *heir
        })
    }

    pub fn claim(
        &mut self,
        owner: Owner,
        from: SessionId,
        mode: Mode,
        tell_queued: bool,
    ) -> Result<(), Fault> {
        let mut claim = Claim { owner, from, mode, since: self.shard.clock.now() };
        if let Some(index) = self.lock().claim_of(owner.slot, from) {
            if self.lock().claims[index].owner == owner {
                return Err(Fault::OutOfOrder);
            }
            claim.since = self.remove_claim(index).since;
        }
        if self.is_new() && self.shard.is_far_beyond_the_table() {
            self.refuse(owner, Some(from), Refusal::Limit);
            return Ok(());
        }
        if self.answer(claim) {
            return Ok(());
        }
        let members = &self.shard.members;
        // A real orphan is in the table already, unless the recovery is blind. The quotas of
        // requests do not apply: a claim that is refused and not repeated is lost data.
        let is_blind = members.find(from).is_some_and(|from| !members[from].known);
        if members[owner.slot].counts.waiting >= WAITING_PER_SESSION_MAX
            || !is_blind && !self.fits_the_table()
        {
            self.refuse(owner, Some(from), Refusal::Limit);
            return Ok(());
        }
        if !self.shard.has_memory_for_a_waiting_claim() {
            self.shard.activity.note_shortage(self.shard.clock.now());
            self.refuse(owner, Some(from), Refusal::Limit);
            return Ok(());
        }
        self.add_claim(claim);
        if tell_queued {
            self.send(owner, ShardReply::Queued(self.lock().id, Some(from)));
        }
        Ok(())
    }

    pub fn cancel_claim(&mut self, owner: Owner, from: SessionId) {
        if let Some(index) = self.lock().claim_of(owner.slot, from) {
            self.remove_claim(index);
            self.refuse(owner, Some(from), Refusal::Cancelled);
        }
    }

    #[inline]
    pub fn answer_claims(&mut self) {
        let mut index = 0;
        while let Some(&claim) = self.lock().claims.get(index) {
            if !self.shard.members.is_stale(claim.owner) && self.answer(claim) {
                self.remove_claim(index);
            } else {
                index += 1;
            }
        }
    }

    /// Answers a claim and says so, unless it has to wait.
    fn answer(&mut self, claim: Claim) -> bool {
        match self.judge_claim(claim) {
            Judgement::Wait => return false,
            Judgement::Refuse(refusal) => self.refuse(claim.owner, Some(claim.from), refusal),
            Judgement::Repeat(index) => self.send_inheritance(index, claim.owner),
            Judgement::Inherit(index, mode) => {
                let heir = Hold::new(
                    claim.owner,
                    mode,
                    self.shard.tokens.take(),
                    self.shard.clock.tenths(),
                );
                self.bequeath(index, heir);
                self.shard.activity.claims += 1;
                self.send_inheritance(index, claim.owner);
            }
        }
        true
    }

    pub fn bequeath(&mut self, index: usize, heir: Hold) {
        self.edit_failed_hold(index, |failed| {
            (failed.marked, failed.in_doubt) = (true, false);
            failed.orphan = Some(Orphan { mode: heir.mode, claimed: true });
            failed.heir = Some(heir);
        });
    }

    pub fn judge_claim(&mut self, claim: Claim) -> Judgement {
        let from = self.shard.members.find(claim.from);
        match from {
            // `not-held` would have the backup discard what may be the only copy (R8).
            _ if self.shard.restore > Some(claim.from) => Judgement::Refuse(Refusal::NotBackup),
            Some(from) => self.judge(claim, from),
            None if self.shard.session_ids.contains(&claim.from.get()) => {
                Judgement::Refuse(Refusal::NotHeld)
            }
            None => {
                Judgement::Refuse(self.shard.members[claim.owner.slot].features.unknown_session())
            }
        }
    }

    /// The table of B3.
    fn judge(&mut self, claim: Claim, from: Slot) -> Judgement {
        let index = self.lock().failed_hold_of(from);
        if let Some(index) = index
            && let Some(heir) = self.lock().failed_holds[index].heir
            && heir.owner.slot == claim.owner.slot
        {
            if !self.was_given_up(heir) {
                return Judgement::Repeat(index);
            }
            self.drop_heir(index);
        }
        let (failed, claimant) = (&self.shard.members[from], &self.shard.members[claim.owner.slot]);
        if failed.standing == Standing::Gone || failed.recovery.forgotten {
            return Judgement::Refuse(Refusal::NotHeld);
        }
        if failed.backup != Some(claimant.node) {
            return Judgement::Refuse(Refusal::NotBackup);
        }
        if failed.standing != Standing::Failed
            || self.shard.barriers.is_grace()
            // The pieces of one claim share a token, which has been seen to.
            || self.shard.tokens.is_exhausted() && !self.is_piece
        {
            return Judgement::Wait;
        }
        let Some(index) = index else {
            return match failed.known {
                true => Judgement::Refuse(Refusal::NotHeld),
                false => self.judge_blind(claim, from),
            };
        };
        match self.lock().failed_holds[index] {
            FailedHold { heir: Some(_), .. } => Judgement::Wait,
            FailedHold { orphan: Some(Orphan { mode, .. }), .. }
                if self.lock().admits(mode, None) =>
            {
                Judgement::Inherit(index, mode)
            }
            // What came from the record says nothing of an orphan, either way.
            FailedHold { orphan: None, .. } if self.may_trust(claim, from) => {
                Judgement::Inherit(index, claim.mode)
            }
            FailedHold { marked: true, .. } => {
                // The backup has data that storage will now lack, so its `done` cannot vouch here.
                self.edit_failed_hold(index, |failed| failed.in_doubt = false);
                Judgement::Refuse(Refusal::TooLate)
            }
            FailedHold { marked: false, .. } => Judgement::Refuse(Refusal::NotHeld),
        }
    }

    /// An open blind recovery has held every lock back, so no orphan has lapsed (R3).
    fn may_trust(&self, claim: Claim, from: Slot) -> bool {
        let failed = &self.shard.members[from];
        let has_orphan = self.lock().failed_holds.iter().any(|failed| failed.orphan.is_some());
        !failed.known && failed.recovery.open && !has_orphan && self.lock().admits(claim.mode, None)
    }

    /// The server cannot know whether the failed session held this lock (R3).
    fn judge_blind(&mut self, claim: Claim, from: Slot) -> Judgement {
        let recovery = self.shard.members[from].recovery;
        if self.may_trust(claim, from) {
            return Judgement::Inherit(self.add_failed_hold(FailedHold::mark(from)), claim.mode);
        }
        // The backup has data that storage will now lack, and nothing else may say so. But once
        // the roster has been told that no mark is left, it may forget the failure at any time.
        if !recovery.lost && !recovery.reported.is_some_and(|summary| summary.finished) {
            self.add_failed_hold(FailedHold::mark(from));
        }
        Judgement::Refuse(Refusal::TooLate)
    }

    fn send_inheritance(&mut self, index: usize, owner: Owner) {
        let (heir, from) = (self.renew_heir(index, owner), self.lock().failed_holds[index].from);
        let failed = &self.shard.members[from];
        let grant = Grant {
            inherited_from: Some(failed.session),
            unverified: !failed.known,
            unrecovered: self
                .lock()
                .failed_holds
                .iter()
                .any(|other| other.from != from && other.marked),
            ..self.shard.plain_grant(self.lock().id, heir.mode, heir.token)
        };
        self.send(owner, ShardReply::Granted(grant));
        self.repeat_recalls(heir, grant.inherited_from);
    }
}
