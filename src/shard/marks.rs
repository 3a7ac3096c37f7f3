//! Which marks go into the record, and how they come back from it (R4).

use super::Shard;
use super::lock::FailedHold;
use super::members::Slot;
use super::visit::Visit;
use crate::record::{Mark, MarkKind};
use crate::roster::mail::MarkChange;
use crate::transport::Outbox;

impl Shard {
    /// A mark from the record has no orphan, since that may have lapsed.
    pub(super) fn load_marks(&mut self, marks: &[(Mark, MarkKind)]) {
        let mut nobody = Outbox::default();
        for &(mark, kind) in marks {
            if self.owns(mark.lock) {
                let (from, in_doubt) = (self.slot(mark.from), kind == MarkKind::Provisional);
                let loaded =
                    FailedHold { recorded: Some(kind), in_doubt, ..FailedHold::mark(from) };
                if self.is_whole(mark.lock, mark.range) {
                    self.visit(mark.lock, &mut nobody, |visit| visit.add_failed_hold(loaded));
                } else {
                    self.edit_ranges(mark.lock, |visit| {
                        visit.edit(
                            mark.range,
                            |_, _| true,
                            |_, _, it| it.failed_holds.push(loaded),
                        );
                    });
                }
                self.reports.forget_mark_changes();
                self.doubted.extend(in_doubt.then_some(from));
            }
        }
    }

    /// A table that was handed over is ahead of the record. So the record loses the marks that the
    /// table lacks, and gains the others from the sweep.
    pub(super) fn match_marks(&mut self, marks: &[(Mark, MarkKind)]) {
        let mut gone = Vec::new();
        for &(mark, kind) in marks {
            if self.owns(mark.lock) {
                let from = self.slot(mark.from);
                let mut note = |visit: &mut Visit, range| match visit.lock().failed_hold_of(from) {
                    Some(index) => visit.edit_failed_hold(index, |it| it.recorded = Some(kind)),
                    None => {
                        let mark = Mark { range, ..mark };
                        gone.push(MarkChange { mark, old: Some(kind), new: None });
                    }
                };
                if self.is_whole(mark.lock, mark.range) {
                    self.edit(mark.lock, |visit| note(visit, mark.range));
                } else {
                    self.edit_ranges(mark.lock, |visit| {
                        visit.edit_as_is(
                            mark.range,
                            |_, _| true,
                            |visit, range, piece| {
                                visit.as_lock(piece, |lock| note(lock, range));
                            },
                        );
                    });
                }
                self.reports.forget_mark_changes();
            }
        }
        gone.into_iter().for_each(|change| self.reports.note_mark(change));
    }

    /// Decides a failure's marks that are in doubt, if its recovery allows that by now. They go
    /// only if the backup has said `done`, and has had its chance to restate what it still holds.
    pub(super) fn review_doubts(&mut self, failed: Slot) {
        let recovery = self.members[failed].recovery;
        if !recovery.open && !recovery.done {
            self.end_doubts(failed, true);
        } else if recovery.done && !self.barriers.is_grace() {
            self.end_doubts(failed, false);
        }
    }

    /// A session has ended without saying what it had inherited. While a recovery is open, a later
    /// life may still speak for it.
    pub(super) fn uphold_doubts_of(&mut self, heir: Slot) {
        for failed in self.doubted.clone() {
            let member = &self.members[failed];
            if member.backup == Some(self.members[heir].node) && !member.recovery.open {
                self.end_doubts(failed, true);
            }
        }
    }

    pub(super) fn end_doubts(&mut self, failed: Slot, stand: bool) {
        if self.doubted.remove(&failed) {
            self.members[failed].recovery.doubted_stand = Some(stand);
            self.resweep(failed);
        }
    }
}

impl Visit<'_> {
    /// A mark is provisional while the backup may yet deal with it in the ordinary way. Once firm,
    /// it stays so: a later server could not tell whether the heir had heard of a late claim's grant.
    pub fn record_marks(&mut self) {
        for index in 0..self.lock().failed_holds.len() {
            let failed = self.lock().failed_holds[index];
            let recovery = &self.shard.members[failed.from].recovery;
            let is_awaited = recovery.open && failed.orphan.is_some_and(|it| !it.claimed);
            let is_pending = is_awaited || failed.heir.is_some() || failed.in_doubt;
            let kind = match failed.recorded {
                _ if !failed.marked => None,
                _ if !is_pending => Some(MarkKind::Firm),
                None => recovery.lingers.then_some(MarkKind::Provisional),
                recorded => recorded,
            };
            self.edit_failed_hold(index, |it| it.recorded = kind);
        }
    }

    /// Passes on the marks of failures that are being merged into others.
    pub fn merge_marks(&mut self) {
        for index in (0..self.lock().failed_holds.len()).rev() {
            let failed = self.lock().failed_holds[index];
            let members = &self.shard.members;
            let Some(into) = members[failed.from].recovery.merging_into else { continue };
            if failed.marked
                && !failed.in_doubt
                && failed.heir.is_none()
                && !members.protects(&failed)
            {
                match self.lock().failed_hold_of(into) {
                    // An heir of that one must not be able to vouch for this loss (B6).
                    Some(other) if self.lock().failed_holds[other].heir.is_some() => continue,
                    Some(other) => self.edit_failed_hold(other, |it| {
                        (it.marked, it.orphan, it.in_doubt) = (true, None, false)
                    }),
                    None => _ = self.add_failed_hold(FailedHold::mark(into)),
                }
                self.remove_failed_hold(index);
            }
        }
    }
}
