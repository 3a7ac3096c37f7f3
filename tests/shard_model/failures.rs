//! What failures do to one lock of the model (B1 to B7).

use heirlock::internals::record::MarkKind;
use heirlock::internals::roster::mail::RecoveryState;
use heirlock::{Mode, Refusal, SessionId};

use crate::lock::{Hold, Lock, Reply, fits};
use crate::model::{Breach, Life, World};

/// What one failure has left on the lock.
#[derive(Clone, Copy, Debug)]
pub struct FailedHold {
    pub marked: bool,
    /// The orphan's mode, until it is gone.
    pub orphan: Option<Mode>,
    pub recorded: Option<MarkKind>,
    was_claimed: bool,
    heir_failed: bool,
}

impl FailedHold {
    pub fn is_unclaimed(&self) -> bool {
        self.orphan.is_some() && !self.was_claimed
    }
}

impl Lock {
    pub fn is_marked(&self) -> bool {
        self.failed_holds.values().any(|failed| failed.marked)
    }

    pub fn clear_marks(&mut self) {
        self.failed_holds.values_mut().for_each(|failed| failed.marked = false);
    }

    pub fn heir_of(&self, from: SessionId) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.from == Some(from))
    }

    pub fn is_protected_for(&self, world: &World, from: SessionId) -> bool {
        world.recovery(from).is_some_and(|it| it.open) || self.failed_holds[&from].heir_failed
    }

    pub fn is_held_back(&self, world: &World) -> bool {
        world.holds_everything_back()
            || self.failed_holds.keys().any(|&from| self.is_protected_for(world, from))
    }

    pub fn drop_requests(&mut self, session: SessionId) {
        self.queue.retain(|&(waiter, _)| waiter != session);
        self.claims.retain(|&(claimant, _)| claimant != session);
    }

    /// B1 and B7.
    pub fn drop_holds(&mut self, world: &mut World, session: SessionId) {
        let dropped: Vec<_> = self.holds.extract_if(.., |hold| hold.session == session).collect();
        for Hold { from, mode, .. } in dropped {
            if mode.is_dirty() && self.value.take().is_some() {
                world.reached.push("failure voids a value");
            }
            if let Some(from) = from {
                let reprieve = world.recovery(from).is_some_and(|it| it.reprieve);
                self.failed_holds.get_mut(&from).unwrap().heir_failed = reprieve;
            } else if let Some(recovery) = world.recovery(session).filter(|_| mode.is_dirty()) {
                if recovery.backup.is_none() && self.is_marked() {
                    world.reached.push("no second mark");
                    continue;
                }
                let orphan = recovery.backup.map(|_| mode);
                let (recorded, was_claimed, heir_failed) = Default::default();
                let failed =
                    FailedHold { marked: true, orphan, recorded, was_claimed, heir_failed };
                self.failed_holds.insert(session, failed);
            }
        }
    }

    /// B4, and the end of B7's fresh period.
    pub fn follow(&mut self, world: &mut World, recovery: RecoveryState) {
        let Some(failed) = self.failed_holds.get_mut(&recovery.session) else { return };
        failed.heir_failed &= recovery.reprieve;
        if recovery.done && failed.is_unclaimed() {
            world.reached.push("done clears a mark");
            (failed.marked, failed.orphan) = (false, None);
        }
    }

    /// R4.
    pub fn record_marks(&mut self, world: &mut World) {
        for (from, failed) in self.failed_holds.clone() {
            let is_awaited =
                failed.is_unclaimed() && world.recovery(from).is_some_and(|it| it.open);
            let recorded = if !failed.marked {
                None
            } else if !is_awaited && self.heir_of(from).is_none() {
                world.reached.extend(
                    (failed.recorded == Some(MarkKind::Provisional)).then_some("mark turns firm"),
                );
                Some(MarkKind::Firm)
            } else {
                failed.recorded.or(world.lingering.contains(&from).then_some(MarkKind::Provisional))
            };
            self.failed_holds.insert(from, FailedHold { recorded, ..failed });
        }
    }

    pub fn claim(
        &mut self,
        world: &mut World,
        session: SessionId,
        from: SessionId,
        tell_queued: bool,
    ) -> Result<(), Breach> {
        if self.claims.contains(&(session, from)) {
            return Err(Breach);
        }
        if !self.answer(world, session, from) {
            self.claims.push((session, from));
            if tell_queued {
                self.say(world, session, Some(from), Reply::Queued);
            }
        }
        Ok(())
    }

    /// B3. False if the claim waits.
    pub fn answer(&mut self, world: &mut World, session: SessionId, from: SessionId) -> bool {
        if let Some(hold) = self.heir_of(from).filter(|hold| hold.session == session) {
            world.reached.push("claim is repeated");
            self.tell_grant(world, hold, false);
            return true;
        }
        let named = world.sessions[&from];
        let refusal = match (named.life, self.failed_holds.get(&from).copied()) {
            (Life::Gone, _) => Refusal::NotHeld,
            _ if named.backup.node() != Some(world.sessions[&session].node) => Refusal::NotBackup,
            (Life::Live | Life::Frozen, _) => return false,
            _ if self.heir_of(from).is_some() => {
                world.reached.push("claim waits for an earlier life");
                return false;
            }
            (Life::Failed(recovery), Some(failed @ FailedHold { orphan: Some(mode), .. })) => {
                world.reached.push(match failed {
                    FailedHold { heir_failed: true, .. } => "claim in a reprieve",
                    FailedHold { was_claimed: true, .. } => "claim after an unsettled release",
                    _ if recovery.open => "claim in time",
                    _ => "late claim",
                });
                assert!(self.holds.iter().all(|hold| fits(hold.mode, mode)), "G1: {self:?}");
                self.failed_holds
                    .insert(from, FailedHold { marked: true, was_claimed: true, ..failed });
                let hold = Hold::new(world, session, Some(from), mode);
                self.tell_grant(world, &hold, false);
                self.holds.push(hold);
                return true;
            }
            (_, Some(FailedHold { marked: true, .. })) => Refusal::TooLate,
            _ => Refusal::NotHeld,
        };
        self.refuse(world, session, Some(from), refusal);
        true
    }
}
