//! Which marks go into the record, and how they come back from it (R4).

use super::Shard;
use super::lock::FailedHold;
use super::members::Slot;
use super::visit::Visit;
use crate::record::Mark;
use crate::roster::mail::MarkChange;
use crate::transport::Outbox;

impl Shard {
    /// A mark from the record has no orphan, since that may have lapsed.
    pub(super) fn load_marks(&mut self, marks: &[Mark]) {
        let mut nobody = Outbox::default();
        for mark in marks {
            if self.owns(mark.lock) {
                let loaded =
                    FailedHold { recorded: true, ..FailedHold::mark(self.slot(mark.from)) };
                self.visit(mark.lock, &mut nobody, |visit| visit.add_failed_hold(loaded));
                self.reports.forget_mark_changes();
            }
        }
    }

    /// A table that was handed over is ahead of the record. So the record loses the marks that the
    /// table lacks, and gains the others from the sweep.
    pub(super) fn match_marks(&mut self, marks: &[Mark]) {
        let mut gone = Vec::new();
        for &mark in marks {
            if self.owns(mark.lock) {
                let from = self.slot(mark.from);
                gone.extend(
                    (!self.edit(mark.lock, |it| it.take_as_recorded(from))).then_some(mark),
                );
                self.reports.forget_mark_changes();
            }
        }
        gone.into_iter()
            .for_each(|mark| self.reports.note_mark(MarkChange { mark, is_recorded: false }));
    }
}

impl Visit<'_> {
    /// Says whether the lock has such a mark.
    fn take_as_recorded(&mut self, from: Slot) -> bool {
        self.lock().failed_hold_of(from).is_some_and(|index| {
            self.edit_failed_hold(index, |it| {
                it.recorded = it.marked && it.heir.is_none();
                it.recorded
            })
        })
    }

    /// The record needs the marks that nothing else would bring back after a restart: an heir
    /// restates its holds, and an orphan is safe while a blind recovery would follow.
    pub fn record_marks(&mut self) {
        for index in 0..self.lock().failed_holds.len() {
            let FailedHold { from, marked, orphan, heir, .. } = self.lock().failed_holds[index];
            let is_awaited =
                self.shard.members[from].recovery.open && orphan.is_some_and(|it| !it.claimed);
            self.edit_failed_hold(index, |it| {
                it.recorded = marked && heir.is_none() && !is_awaited
            });
        }
    }

    /// Passes on the marks of failures that are being merged into others.
    pub fn merge_marks(&mut self) {
        for index in (0..self.lock().failed_holds.len()).rev() {
            let failed = self.lock().failed_holds[index];
            let members = &self.shard.members;
            let Some(into) = members[failed.from].recovery.merging_into else { continue };
            if failed.marked && failed.heir.is_none() && !members.protects(&failed) {
                match self.lock().failed_hold_of(into) {
                    // An heir of that one must not be able to vouch for this loss (B6).
                    Some(other) if self.lock().failed_holds[other].heir.is_some() => continue,
                    Some(other) => {
                        self.edit_failed_hold(other, |it| (it.marked, it.orphan) = (true, None))
                    }
                    None => _ = self.add_failed_hold(FailedHold::mark(into)),
                }
                self.remove_failed_hold(index);
            }
        }
    }
}
