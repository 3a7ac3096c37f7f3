//! What a shard tells the roster, each thing once it is certain.

use std::collections::VecDeque;

use super::Shard;
use super::members::{Member, Slot, Standing};
use super::sweep::Pass;
use crate::model::Origin;
use crate::roster::mail::{Cleared, FreezeReport, MarkChange, MarkSummary, Progress, Report};

#[derive(Default)]
pub struct Reports {
    ready: VecDeque<Report>,
    mark_changes: Vec<MarkChange>,
    /// Operators' clearings of marks that are not yet reported.
    clearings: Vec<Report>,
    /// Frozen sessions that are not yet reported.
    freezing: Vec<Slot>,
    syncs: VecDeque<(u64, Pass)>,
    /// Once the grace is over, the pass that serves what queued during it.
    grace_swept: Option<Pass>,
    /// A session has sent a request or a probe since the last survey.
    is_spoken_to: bool,
    /// It has asked for another.
    awaits_survey: bool,
}

impl Reports {
    pub fn push(&mut self, report: Report) {
        self.ready.push_back(report);
    }

    #[inline]
    pub fn note_word(&mut self) {
        self.is_spoken_to = true;
    }

    pub fn ask_for_survey(&mut self) {
        if !std::mem::replace(&mut self.awaits_survey, true) {
            self.push(Report::WantsSurvey);
        }
    }

    pub fn answer_survey(&mut self, answers: Vec<Progress>) {
        let heard = std::mem::take(&mut self.is_spoken_to);
        self.push(Report::Surveyed(answers, heard));
        self.awaits_survey = false;
    }

    pub fn take(&mut self) -> impl Iterator<Item = Report> {
        self.ready.drain(..)
    }

    /// Those that were taken go before any that have come since.
    pub fn put_back(&mut self, taken: impl DoubleEndedIterator<Item = Report>) {
        taken.rev().for_each(|report| self.ready.push_front(report));
    }

    pub fn note_mark(&mut self, change: MarkChange) {
        let MarkChange { mark, old, new } = change;
        match self.mark_changes.last_mut() {
            // Neighbouring bytes take one place in the record.
            Some(last)
                if last.mark.range.end == mark.range.start
                    && (last.mark.from, last.mark.lock) == (mark.from, mark.lock)
                    && (last.old, last.new) == (old, new) =>
            {
                last.mark.range.end = mark.range.end;
            }
            _ => self.mark_changes.push(change),
        }
    }

    /// For marks that came from the record.
    pub fn forget_mark_changes(&mut self) {
        self.mark_changes.clear();
    }

    pub fn note_clearing(&mut self, cleared: Cleared, from: Option<Origin>) {
        self.clearings.push(Report::MarksCleared(cleared, from));
    }

    pub fn freeze(&mut self, slot: Slot) {
        self.freezing.push(slot);
    }

    pub fn sync_after(&mut self, number: u64, pass: Pass) {
        self.syncs.push_back((number, pass));
    }

    pub fn end_grace(&mut self, swept: Pass) {
        self.grace_swept = Some(swept);
        self.push(Report::GraceEnded);
    }
}

impl Shard {
    #[inline]
    pub fn poll_report(&mut self) -> Option<Report> {
        match &mut self.stream {
            Some(stream) => stream.poll_report(),
            None => self.reports.ready.pop_front(),
        }
    }

    /// The marks go first, so that the answer to a `Sync` finds the roster up to date.
    #[inline]
    pub(super) fn report(&mut self) {
        if let Some(next) = self.tokens.poll_low() {
            self.reports.push(Report::TokensLow(next));
        }
        // These cannot wait for the sweep: the heir that left one may be about to close, and after
        // a crash nobody would speak of it (R4).
        if !self.reports.mark_changes.is_empty() {
            let changes = std::mem::take(&mut self.reports.mark_changes);
            self.reports.push(Report::MarkChanges(changes));
        }
        if !self.members.changed.is_empty() {
            let mut changed = std::mem::take(&mut self.members.changed);
            changed.retain(|&slot| !self.report_on_ended(slot));
            self.members.changed = changed;
        }
        if !self.reports.clearings.is_empty() {
            self.reports.ready.extend(self.reports.clearings.drain(..));
        }
        if !self.reports.freezing.is_empty() {
            let mut freezing = std::mem::take(&mut self.reports.freezing);
            freezing.retain(|&slot| !self.report_frozen(slot));
            self.reports.freezing = freezing;
        }
        while let Some(&(number, pass)) = self.reports.syncs.front()
            && self.sweep.has_finished(pass)
        {
            self.reports.syncs.pop_front();
            self.reports.push(Report::Synced(number, self.load()));
        }
    }

    /// Reports an ended member's summary or frees its slot, unless that must wait.
    fn report_on_ended(&mut self, slot: Slot) -> bool {
        let Member {
            session,
            standing,
            ref counts,
            ref mut recovery,
            exact_after,
            has_frozen_heir,
            known,
            ..
        } = self.members[slot];
        let is_swept = !has_frozen_heir && self.sweep.has_finished(exact_after);
        if standing == Standing::Gone || recovery.forgotten {
            if is_swept && counts.entries + counts.failed_holds == 0 {
                self.members.remove(slot);
                if standing == Standing::Failed {
                    self.locks.remnants.forget(slot);
                }
            }
            return is_swept;
        }
        // Until the grace is over and its claims are judged, marks may still come in.
        let is_exact =
            is_swept && self.reports.grace_swept.is_some_and(|it| self.sweep.has_finished(it));
        if !is_exact {
            return false;
        }
        // A blind claim adds a mark, and the backup's `done` may reach the roster ahead of it.
        let is_reporting_all = !recovery.open || recovery.lingers && known;
        let summary = MarkSummary {
            unclaimed: counts.unclaimed > 0,
            heirless: counts.under_heirs == 0 && !recovery.open,
            recorded: counts.recorded == counts.marks && is_reporting_all,
            finished: counts.marks == 0 && !recovery.open && !recovery.reprieve,
        };
        if recovery.reported.replace(summary) != Some(summary) {
            self.reports.push(Report::Marks(session, summary));
        }
        true
    }

    /// Answers `Freeze`, unless holds that the session has given up are still counted.
    fn report_frozen(&mut self, slot: Slot) -> bool {
        let member = &self.members[slot];
        if member.restated && member.counts.stale > 0 {
            return false;
        }
        let (session, dirty, unknown) = (member.session, member.counts.dirty > 0, !member.known);
        let mut inherited_from = Vec::new();
        let failures = member.counts.inherited_from();
        for &from in &failures {
            // From here on its inherited holds stand for nothing, which the roster knows but the
            // counts do not. So they go unreported until the heir has been swept away.
            let failed = &mut self.members[from];
            (failed.has_frozen_heir, failed.recovery.reported) = (true, None);
            inherited_from.push(failed.session);
            self.stream_member(from);
        }
        self.members[slot].inherited_from = failures;
        self.reports.push(Report::Frozen(session, FreezeReport { dirty, unknown, inherited_from }));
        true
    }
}
