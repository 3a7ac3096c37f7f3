//! Claims on ranges. Each piece is judged as a lock would be, and the claim gets one answer (X6).

use super::grant::Extents;
use super::piece::FullPiece;
use super::{Piece, RangeVisit};
use crate::model::limits::{RANGE_WAITERS_MAX, RANGES_OVERSHOOT_MAX, WAITING_PER_SESSION_MAX};
use crate::model::{ByteRange, Extent, Grant, Mode, Refusal, SessionId, Token};
use crate::shard::inherit::Judgement;
use crate::shard::lock::{Claim, Hold};
use crate::shard::members::Owner;
use crate::wire::{Fault, Ranged, ShardReply};

/// What a claim's pieces come to.
#[derive(Default)]
struct Findings {
    has_orphan: bool,
    is_late: bool,
    /// Of the bytes that the claimant has inherited already.
    tokens: Vec<Token>,
}

impl RangeVisit<'_> {
    pub(super) fn claim(
        &mut self,
        owner: Owner,
        from: SessionId,
        mode: Mode,
        tell_queued: bool,
        range: ByteRange,
    ) -> Result<(), Fault> {
        let mut claim = Claim { owner, from, mode, since: self.shard.clock.now() };
        let is_earlier = |(wanted, it): &(ByteRange, Claim)| {
            (it.owner.slot, it.from) == (owner.slot, from) && wanted.overlaps(range)
        };
        while let Some(index) = self.lock.claims.iter().position(is_earlier) {
            if self.lock.claims[index].1.owner == owner {
                return Err(Fault::OutOfOrder);
            }
            claim.since = self.remove_claim(index).since;
        }
        // Blind claims may overfill a lock and the table, but no honest backup has this many.
        let is_far_beyond = self.is_new() && self.shard.is_far_beyond_the_table()
            || self.lock.size() >= RANGES_OVERSHOOT_MAX * self.shard.config.quota.ranges_per_lock;
        if !is_far_beyond && self.answer(range, claim) {
            return Ok(());
        }
        let members = &self.shard.members;
        let is_blind = members.find(from).is_some_and(|from| !members[from].known);
        if is_far_beyond
            || members[owner.slot].counts.waiting >= WAITING_PER_SESSION_MAX
            || self.lock.claims.len() >= RANGE_WAITERS_MAX
            || !is_blind && !self.fits_the_table()
            || !self.shard.has_memory_for_a_waiting_claim()
        {
            self.refuse(owner, Some(from), range, Refusal::Limit);
            return Ok(());
        }
        self.add_claim(range, claim);
        if tell_queued {
            self.send(owner, Ranged::new(range, ShardReply::Queued(self.lock.id, Some(from))));
        }
        Ok(())
    }

    pub(super) fn cancel_claim(&mut self, owner: Owner, from: SessionId, range: ByteRange) {
        let is_meant = |(wanted, it): &(_, Claim)| {
            (*wanted, it.owner.slot, it.from) == (range, owner.slot, from)
        };
        if let Some(index) = self.lock.claims.iter().position(is_meant) {
            self.remove_claim(index);
            self.refuse(owner, Some(from), range, Refusal::Cancelled);
        }
    }

    pub(super) fn answer_claims(&mut self) {
        let mut index = 0;
        while let Some(&(range, claim)) = self.lock.claims.get(index) {
            let may_go = self.touched.overlaps(range) && !self.shard.members.is_stale(claim.owner);
            if may_go && self.answer(range, claim) {
                self.remove_claim(index);
            } else {
                index += 1;
            }
        }
    }

    /// Answers a claim and says so, unless it has to wait for any of its bytes.
    fn answer(&mut self, range: ByteRange, claim: Claim) -> bool {
        let Findings { has_orphan, is_late, tokens } = match self.survey(range, claim) {
            Ok(findings) => findings,
            Err(None) => return false,
            Err(Some(refusal)) => {
                self.refuse(claim.owner, Some(claim.from), range, refusal);
                return true;
            }
        };
        // Whoever claims the whole lock may not look at which bytes it has got.
        let token = match tokens[..] {
            _ if is_late && range.is_whole() => None,
            [] if !has_orphan => None,
            [token] if !has_orphan => Some(token),
            _ if self.shard.tokens.is_exhausted() => return false,
            _ => Some(self.shard.tokens.take()),
        };
        let mut extents = Extents::default();
        let inherit = |this: &mut Self, range, piece: &mut FullPiece| {
            if let Some((mode, unrecovered)) = this.inherit(piece, claim, token) {
                extents.push(Extent { range, mode, unrecovered });
            }
        };
        self.edit(range, |_, _| true, inherit);
        let Some(token) = token else {
            let refusal = if is_late { Refusal::TooLate } else { Refusal::NotHeld };
            self.refuse(claim.owner, Some(claim.from), range, refusal);
            return true;
        };
        self.shard.activity.claims += u64::from(has_orphan);
        let grant = Grant {
            inherited_from: Some(claim.from),
            unverified: !self.shard.members[self.shard.slot(claim.from)].known,
            ..self.shard.plain_grant(self.lock.id, claim.mode, token)
        };
        self.send_grant(claim.owner, range, grant, extents);
        true
    }

    /// Judges copies of the pieces. It fails with a refusal that goes for all, or with none to wait.
    fn survey(&mut self, mut range: ByteRange, claim: Claim) -> Result<Findings, Option<Refusal>> {
        let mut findings = Findings::default();
        while let Some((stretch, _)) = self.lock.pieces.first_stretch(range) {
            if self.shard.sweep.is_running() {
                self.catch_up(stretch);
            }
            let piece = self.lock.pieces.run_at(stretch.start).map(|(_, piece)| piece);
            let mut piece = piece.map(Piece::unpack).unwrap_or_default();
            match self.as_lock(&mut piece, |lock| lock.judge_claim(claim)) {
                Judgement::Wait => return Err(None),
                Judgement::Inherit(..) => findings.has_orphan = true,
                Judgement::Repeat(index) => {
                    let Hold { token, .. } =
                        piece.failed_holds[index].heir.expect("it is the heir");
                    findings
                        .tokens
                        .extend((findings.tokens.last() != Some(&token)).then_some(token));
                }
                Judgement::Refuse(Refusal::TooLate) => findings.is_late = true,
                Judgement::Refuse(Refusal::NotHeld) => {}
                Judgement::Refuse(refusal) => return Err(Some(refusal)),
            }
            range.start = stretch.end;
            self.steps += 4;
        }
        Ok(findings)
    }

    /// Does for one piece what has been decided: with a token it is granted. Says as what the
    /// claimant is to hear of it, if at all.
    fn inherit(
        &mut self,
        piece: &mut FullPiece,
        claim: Claim,
        token: Option<Token>,
    ) -> Option<(Option<Mode>, bool)> {
        let (owner, now) = (claim.owner, self.shard.clock.tenths());
        self.as_lock(piece, |lock| {
            let index = match (lock.judge_claim(claim), token) {
                (Judgement::Inherit(index, mode), Some(token)) => {
                    lock.bequeath(index, Hold::new(owner, mode, token, now));
                    index
                }
                (Judgement::Repeat(index), Some(token)) => {
                    let renew = |heir| Hold { owner, token, ..heir };
                    lock.edit_failed_hold(index, |failed| failed.heir = failed.heir.map(renew));
                    index
                }
                // The backup has data that storage will now lack, so its `done` cannot vouch here.
                (Judgement::Inherit(index, _), None) => {
                    lock.edit_failed_hold(index, |failed| {
                        (failed.marked, failed.in_doubt) = (true, false);
                        failed.orphan.iter_mut().for_each(|orphan| orphan.claimed = true);
                    });
                    return None;
                }
                (Judgement::Refuse(Refusal::TooLate), _) => return Some((None, true)),
                _ => return None,
            };
            let all = &lock.lock().failed_holds;
            let has_other_mark = all.iter().any(|it| it.from != all[index].from && it.marked);
            Some((all[index].heir.map(|heir| heir.mode), has_other_mark))
        })
    }
}
