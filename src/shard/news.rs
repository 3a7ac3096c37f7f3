//! What the roster's news changes in a shard: a member at once, and its locks by the sweep.

use super::members::{Member, Recovery, Slot, Standing};
use super::stream::Stream;
use super::sweep::Pass;
use super::{RecoveryScope, Shard};
use crate::model::{RESTORE_NODE, SessionId};
use crate::roster::mail::{News, RecoveryState, Report, Term};
use crate::transport::Outbox;

impl Shard {
    pub(super) fn learn_the_record(&mut self, term: Term) {
        self.barriers.set_restore_wait(term.owes_wait);
        for recorded in term.sessions {
            let known = term.table.is_some();
            let slot = self.members.insert(Member { known, ..Member::live(recorded) });
            if !known {
                self.barriers.wait_for(slot);
            }
        }
        term.recoveries.into_iter().for_each(|state| self.update_recovery(state));
        for session in term.known {
            let slot = self.slot(session);
            self.members[slot].known = true;
            self.bar_for(slot);
        }
        for session in term.complete {
            let slot = self.slot(session);
            self.members[slot].recovery.was_complete = true;
        }
        if let Some(table) = &term.table {
            self.load_table(table);
            self.match_marks(&term.marks);
            self.apply_the_record();
        } else {
            self.load_marks(&term.marks);
        }
        if !self.barriers.is_grace() {
            self.end_grace();
        }
    }

    pub fn handle_news(&mut self, news: News, out: &mut Outbox) {
        match news {
            News::Joined(joined) => {
                self.session_ids.end =
                    self.session_ids.end.max(joined.session.get().saturating_add(1));
                let slot = self.members.insert(Member { known: true, ..Member::live(joined) });
                self.stream_member(slot);
            }
            News::BackupChanged(session, backup) => {
                let slot = self.slot(session);
                self.members[slot].backup = backup.node();
                self.wake_waiters_around(slot);
            }
            News::Freeze(session) => self.freeze(self.slot(session), out),
            News::Gone(session) => self.end(self.slot(session), Standing::Gone),
            News::Recovery(state) => self.update_recovery(state),
            News::Acknowledged(session) => self.set_lost(self.slot(session), false),
            News::Forget(session) => {
                let slot = self.slot(session);
                self.set_lost(slot, false);
                self.doubted.remove(&slot);
                let recovery = &mut self.members[slot].recovery;
                (recovery.forgotten, recovery.merging_into) = (true, None);
                self.members.changed.insert(slot);
            }
            News::Lingers(session) => {
                let slot = self.slot(session);
                self.members[slot].recovery.lingers = true;
                self.resweep(slot);
            }
            News::Merge { from, into } => {
                let (from, into) = (self.slot(from), self.slot(into));
                self.members[from].recovery.merging_into = Some(into);
                self.resweep(from);
            }
            News::Cleared(shard) if shard == self.config.index => self.confirm_clearing(out),
            News::Cleared(_) => {}
            News::RestoreWaitOver => {
                self.barriers.set_restore_wait(false);
                if !self.barriers.is_grace() {
                    self.end_grace();
                }
            }
            News::Tokens(limit) => {
                if self.tokens.is_exhausted() {
                    self.wake_waiters();
                }
                self.tokens.extend_to(limit);
            }
            News::Replicate(life, patience) => {
                let stream = Box::new(Stream::new(life, patience, self.clock.now()));
                assert!(self.stream.replace(stream).is_none(), "there is one standby at a time");
            }
            News::GrantAlone => self.grant_alone(out),
            News::Survey(sessions, now) => self.answer_survey(sessions, now, out),
            News::Sync(number) => self.reports.sync_after(number, self.sweep.horizon()),
        }
    }

    pub(super) fn slot(&self, session: SessionId) -> Slot {
        self.members
            .find(session)
            .expect("the roster speaks only of sessions that it has announced")
    }

    fn freeze(&mut self, slot: Slot, out: &mut Outbox) {
        self.detach(slot, out);
        self.members[slot].standing = Standing::Frozen;
        if self.members.note_news(slot) {
            self.wake_waiters_around(slot);
        }
        self.reports.freeze(slot);
    }

    fn end(&mut self, slot: Slot, standing: Standing) {
        self.members[slot].standing = standing;
        if self.members.note_news(slot) {
            self.sweep_around(slot);
        } else {
            // Claims on it may wait in locks that it never held.
            self.wake_waiters_around(slot);
        }
        for from in std::mem::take(&mut self.members[slot].inherited_from) {
            self.members[from].has_frozen_heir = false;
            self.stream_member(from);
            self.members.recount(from, self.sweep.horizon());
        }
        self.members.recount(slot, self.sweep.horizon());
        if !self.members[slot].known {
            self.uphold_doubts_of(slot);
        }
        self.stop_awaiting(slot);
    }

    fn update_recovery(&mut self, state: RecoveryState) {
        let RecoveryState { session, node, backup, open, reprieve, done, lost } = state;
        let slot = self.members.find(session).unwrap_or_else(|| {
            // It failed under an earlier server.
            self.members.insert(Member::new(session, node, Standing::Failed))
        });
        if self.members[slot].standing == Standing::Frozen {
            self.end(slot, Standing::Failed);
        }
        let member = &mut self.members[slot];
        member.backup = backup;
        let recovery = &mut member.recovery;
        (recovery.open, recovery.reprieve, recovery.done) = (open, reprieve, done);
        self.review_doubts(slot);
        self.resweep(slot);
        self.bar_for(slot);
        // An heir may have told this shard first, so only the operator's word takes it back.
        if lost {
            self.set_lost(slot, true);
        }
        self.stream_member(slot);
    }

    /// Holds back the whole shard, or stops doing so, as this member's recovery calls for (B2, R3).
    fn bar_for(&mut self, slot: Slot) {
        let Member { recovery, known, .. } = self.members[slot];
        let bars = recovery.open && (!known || self.config.scope == RecoveryScope::Shard);
        let has_changed = if bars { self.barriers.raise(slot) } else { self.barriers.lift(slot) };
        if has_changed {
            self.wake_waiters();
        }
    }

    fn set_lost(&mut self, slot: Slot, lost: bool) {
        let member = &mut self.members[slot];
        member.recovery.lost = lost;
        if member.node == RESTORE_NODE {
            self.restore = lost.then_some(member.session);
        }
        if lost && (member.backup.is_some() || member.node == RESTORE_NODE) {
            self.suspect.insert(slot);
        } else {
            self.suspect.remove(&slot);
        }
        self.stream_member(slot);
    }

    /// An heir says that it left marks of `from` behind. That is news only to a new server (R4).
    pub(super) fn handle_unsettled(&mut self, heir: Slot, from: SessionId) {
        let Some(slot) = self.members.find(from) else { return };
        let (heir, failed) = (&self.members[heir], &self.members[slot]);
        let Recovery { was_complete, lost, .. } = failed.recovery;
        let is_news = !heir.known && (was_complete || !failed.known);
        let is_remembered = failed.standing == Standing::Failed && !failed.recovery.forgotten;
        if is_news && is_remembered && failed.backup == Some(heir.node) {
            if was_complete && self.doubted.contains(&slot) || !was_complete && !lost {
                self.set_lost(slot, lost || !was_complete);
                self.reports.push(Report::Unsettled(from));
            }
            self.end_doubts(slot, true);
        }
    }

    pub(super) fn stop_awaiting(&mut self, slot: Slot) {
        if self.barriers.stop_waiting_for(slot) {
            self.end_grace();
        }
    }

    fn end_grace(&mut self) {
        self.doubted.clone().into_iter().for_each(|failed| self.review_doubts(failed));
        self.wake_waiters();
        self.reports.end_grace(self.sweep.horizon());
    }

    /// Looks again at whatever waits, now that what holds it back has changed.
    pub(super) fn wake_waiters(&mut self) {
        if self.members.waiting > 0 {
            let contended = self.locks.contended_blocks();
            self.sweep.request(contended, contended);
        }
    }

    /// The same for what may wait on account of one member.
    fn wake_waiters_around(&mut self, slot: Slot) {
        if self.members.waiting > 0 {
            let contended = self.locks.contended_blocks();
            self.sweep.request(&self.members[slot].blocks.within(contended), contended);
        }
    }

    /// Looks again at what a failure has left, and then reports on it.
    pub(super) fn resweep(&mut self, failed: Slot) {
        if self.members[failed].counts.failed_holds > 0 {
            self.members[failed].exact_after = self.sweep_around(failed);
        }
        self.members.changed.insert(failed);
    }

    /// Looks again at all that a member has or has left.
    pub(super) fn sweep_around(&mut self, slot: Slot) -> Pass {
        self.sweep.request(&self.members[slot].blocks, self.locks.contended_blocks())
    }
}
