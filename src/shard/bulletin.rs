//! A shard's dealings with the roster: the news that it takes in, and what it reports back.

use super::members::{Life, Member, Slot};
use super::sweep::Pass;
use super::{RecoveryScope, Shard};
use crate::model::SessionId;
use crate::roster::mail::{Joined, Leavings, Progress, RecoveryState, Tally, ToRoster, ToShard};
use crate::transport::Outbox;

impl Shard {
    /// Takes one message from the roster.
    pub fn handle_mail(&mut self, news: ToShard, out: &mut Outbox) {
        match news {
            ToShard::Joined(Joined { session, node, key, backup, recorded }) => {
                let member = Member::new(session, node, Life::Live);
                self.members.insert(Member {
                    key,
                    backup: backup.node(),
                    known: !recorded,
                    ..member
                });
                self.awaited += usize::from(recorded);
            }
            ToShard::BackupChanged(session, backup) => {
                let slot = self.slot(session);
                self.members[slot].backup = backup.node();
                self.wake_waiters();
            }
            ToShard::Freeze(session) => self.freeze(self.slot(session), out),
            ToShard::Gone(session) => self.end(self.slot(session), Life::Gone),
            ToShard::Recovery(state) => self.update_recovery(state),
            ToShard::Acknowledged(session) => self.set_lost(self.slot(session), false),
            ToShard::Forget(session) => {
                let slot = self.slot(session);
                self.set_lost(slot, false);
                self.members[slot].recovery.forgotten = true;
                self.members.changed.insert(slot);
            }
            ToShard::Tokens(limit) => {
                if self.tokens.is_exhausted() {
                    self.wake_waiters();
                }
                self.tokens.extend_to(limit);
            }
            ToShard::Survey(sessions) => {
                let progress = sessions.into_iter().map(|it| self.progress(it)).collect();
                self.mail.push_back(ToRoster::Surveyed(progress));
            }
            ToShard::Sync(number) => self.syncs.push_back((number, self.sweep.horizon())),
        }
    }

    fn slot(&self, session: SessionId) -> Slot {
        self.members
            .find(session)
            .expect("the roster speaks only of sessions that it has announced")
    }

    fn freeze(&mut self, slot: Slot, out: &mut Outbox) {
        self.detach(slot, out);
        self.members[slot].life = Life::Frozen;
        if self.members[slot].counts.waiting > 0 {
            self.sweep.request();
        }
        self.freezing.push(slot);
    }

    fn end(&mut self, slot: Slot, life: Life) {
        self.members[slot].life = life;
        // Claims on it may wait in locks that it never held.
        self.wake_waiters();
        if self.members[slot].counts.entries > 0 {
            self.sweep.request();
        }
        let benefactors = std::mem::take(&mut self.members[slot].benefactors);
        let benefactors: Vec<_> = benefactors.into_iter().map(|it| self.slot(it)).collect();
        for changed in benefactors.into_iter().chain([slot]) {
            self.members[changed].exact_after = self.sweep.horizon();
            self.members.changed.insert(changed);
        }
        if !self.members[slot].known {
            self.stop_awaiting_one();
        }
    }

    fn update_recovery(&mut self, state: RecoveryState) {
        let RecoveryState { session, node, backup, open, reprieve, done, lost } = state;
        let slot = self.members.find(session).unwrap_or_else(|| {
            // It failed under an earlier server.
            self.members.insert(Member::new(session, node, Life::Failed))
        });
        if self.members[slot].life == Life::Frozen {
            self.end(slot, Life::Failed);
        }
        let member = &mut self.members[slot];
        member.backup = backup;
        let recovery = &mut member.recovery;
        (recovery.open, recovery.reprieve, recovery.done) = (open, reprieve, done);
        if member.counts.bequests > 0 {
            member.exact_after = member.exact_after.max(self.sweep.request());
        }
        if open && (!member.known || self.config.scope == RecoveryScope::Shard) {
            self.barring.insert(slot);
        } else if self.barring.remove(&slot) {
            self.wake_waiters();
        }
        // An heir may have told this shard first, so only the operator's word takes it back.
        if lost {
            self.set_lost(slot, true);
        }
        self.members.changed.insert(slot);
    }

    fn set_lost(&mut self, slot: Slot, lost: bool) {
        let member = &mut self.members[slot];
        member.recovery.lost = lost;
        if lost && member.backup.is_some() {
            self.suspect.insert(slot);
        } else {
            self.suspect.remove(&slot);
        }
    }

    /// An heir says that it left marks of `from` behind. That is news only to a new server (R4).
    pub(super) fn handle_unsettled(&mut self, heir: Slot, from: SessionId) {
        let Some(slot) = self.members.find(from) else { return };
        let (heir, failed) = (&self.members[heir], &self.members[slot]);
        let is_news = !heir.known && !failed.known && !failed.recovery.lost;
        let is_remembered = failed.life == Life::Failed && !failed.recovery.forgotten;
        if is_news && is_remembered && failed.backup == Some(heir.node) {
            self.set_lost(slot, true);
            self.mail.push_back(ToRoster::Unsettled(from));
        }
    }

    fn progress(&mut self, session: SessionId) -> Progress {
        let slot = self.slot(session);
        let member = &mut self.members[slot];
        if !member.known {
            let restated = member.counts.entries - member.counts.stale;
            member.restated_most = member.restated_most.max(restated);
        }
        Progress {
            session,
            owes_recall: member.counts.recalled > 0,
            releases: member.releases,
            restating: !member.known,
            restated: member.restated_most as u64 + u64::from(member.known),
        }
    }

    /// Tells the roster whatever has become certain. Tallies go first, so that the answer to a
    /// `Sync` finds the roster up to date.
    #[inline]
    pub(super) fn report(&mut self) {
        if let Some(next) = self.tokens.poll_low() {
            self.mail.push_back(ToRoster::TokensLow(next));
        }
        if !self.members.changed.is_empty() {
            let mut changed = std::mem::take(&mut self.members.changed);
            changed.retain(|&slot| !self.report_on_ended(slot));
            self.members.changed = changed;
        }
        if !self.freezing.is_empty() {
            let mut freezing = std::mem::take(&mut self.freezing);
            freezing.retain(|&slot| !self.report_leavings(slot));
            self.freezing = freezing;
        }
        while let Some(&(number, pass)) = self.syncs.front()
            && self.sweep.has_finished(pass)
        {
            self.syncs.pop_front();
            self.mail.push_back(ToRoster::Synced(number, self.load()));
        }
    }

    /// Reports an ended member's tally or frees its slot, unless that must wait.
    fn report_on_ended(&mut self, slot: Slot) -> bool {
        let Member { session, life, ref counts, ref mut recovery, exact_after, .. } =
            self.members[slot];
        let is_swept = self.sweep.has_finished(exact_after);
        if life == Life::Gone || recovery.forgotten {
            if is_swept && counts.entries + counts.bequests == 0 {
                self.members.remove(slot);
            }
            return is_swept;
        }
        // Until the grace is over and its claims are judged, marks may still come in.
        let is_exact = is_swept && self.awaited == 0 && self.sweep.has_finished(self.grace_swept);
        // A loose mark cannot wait for that: the heir that left it may be about to close, and
        // after a crash nobody would speak of it (R4).
        if !is_exact && counts.loose == 0 {
            return false;
        }
        let tally = Tally {
            unclaimed: counts.unclaimed > 0,
            loose: counts.loose > 0,
            finished: counts.marks == 0 && !recovery.open && !recovery.reprieve,
        };
        if recovery.reported.replace(tally) != Some(tally) {
            self.mail.push_back(ToRoster::Tally(session, tally));
        }
        is_exact
    }

    /// Answers `Freeze`, unless holds that the session has given up are still counted.
    fn report_leavings(&mut self, slot: Slot) -> bool {
        let member = &self.members[slot];
        if member.restated && member.counts.stale > 0 {
            return false;
        }
        let (session, dirty, unknown) = (member.session, member.counts.dirty > 0, !member.known);
        let mut inherited_from = Vec::new();
        for from in member.counts.benefactors() {
            // From here on its inherited holds stand for nothing, which the roster knows but the
            // counts do not. So they go unreported until the heir has been swept away.
            let failed = &mut self.members[from];
            (failed.exact_after, failed.recovery.reported) = (Pass::NEVER, None);
            inherited_from.push(failed.session);
        }
        self.members[slot].benefactors.clone_from(&inherited_from);
        self.mail.push_back(ToRoster::Frozen(session, Leavings { dirty, unknown, inherited_from }));
        true
    }
}
