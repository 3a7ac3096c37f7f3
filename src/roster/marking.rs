//! Keeps the record's marks in step with the shards', and the number of temporary nodes' failures
//! within bounds (R4).

use super::Roster;
use super::journal::Effect;
use super::mail::{MarkChange, News};
use super::recovery::Recovery;
use crate::model::limits::TEMPORARY_FAILURES_KEPT;
use crate::model::{LockId, TEMPORARY_NODES};

impl Roster {
    pub(super) fn handle_mark_changes(&mut self, shard: usize, changes: Vec<MarkChange>) {
        for MarkChange { mark, is_recorded } in changes {
            let recovery = self.recoveries.get_mut(&mark.from);
            let recovery = recovery.expect("a failure is remembered for as long as it has marks");
            recovery.doubt_summary(shard);
            if is_recorded {
                recovery.await_write(self.marks.add(mark));
            } else {
                self.marks.remove(mark);
            }
        }
        self.journal.change();
    }

    /// The shard confirms the order once all that it has reported so far is durable.
    pub(super) fn handle_marks_cleared(&mut self, shard: usize, lock: Option<LockId>) {
        if let Some(lock) = lock {
            tracing::warn!(%lock, "an operator cleared the marks");
        }
        self.clearings.push_back((self.marks.horizon(), shard));
        self.confirm_clearings();
    }

    /// Call it as a write starts.
    pub(super) fn take_mark_pages(&mut self) {
        self.marks.take_pages(self.epoch);
        self.recoveries.values_mut().for_each(|it| it.note_pages_taken(&self.marks));
        self.confirm_clearings();
    }

    /// Call it between writes, so that the next one starts if there are pages left.
    pub(super) fn ask_to_write_marks(&mut self) {
        if self.journal.is_written() && !self.marks.has_taken(self.marks.horizon()) {
            self.journal.change();
        }
    }

    fn confirm_clearings(&mut self) {
        while let Some((_, shard)) = self.clearings.pop_front_if(|it| self.marks.has_taken(it.0)) {
            self.journal.then(Effect::Tell(News::Cleared(shard)));
        }
    }

    /// Each `run` that is killed is a failure of a new node. Beyond a number of those, the oldest
    /// takes over the marks and the lost knowledge of the next.
    pub(super) fn merge_temporary_failures(&mut self) {
        let is_candidate = |it: &&Recovery| {
            it.node >= TEMPORARY_NODES && !it.is_timed() && it.merging_into.is_none()
        };
        let candidates = self.recoveries.values().filter(is_candidate);
        let excess = candidates.clone().count().saturating_sub(TEMPORARY_FAILURES_KEPT);
        // Apart, since only a failure with a backup makes grants suspect.
        let mut oldest = [None; 2];
        let merges = candidates.filter_map(|it| {
            let into = *oldest[usize::from(it.backup.is_some())].get_or_insert(it.session);
            (into != it.session && it.absorbing == 0)
                .then_some((it.session, it.node, it.lost, into))
        });
        for (from, node, lost, into) in Vec::from_iter(merges.take(excess)) {
            tracing::info!(node, session = %from, %into, "its marks pass to an older failure");
            self.revise(into, |it| (it.absorbing, it.lost) = (it.absorbing + 1, it.lost || lost));
            self.journal.then(Effect::Tell(News::Merge { from, into }));
            self.revise(from, |it| (it.merging_into, it.lost) = (Some(into), false));
        }
    }
}
