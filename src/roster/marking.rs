//! Keeps the record's marks in step with the shards', and the number of temporary nodes' failures
//! within bounds (R4).

use super::Roster;
use super::journal::Effect;
use super::mail::{Cleared, MarkChange, News};
use super::marks::{RecordedMarks, Turn};
use super::recovery::Recovery;
use crate::model::limits::TEMPORARY_FAILURES_KEPT;
use crate::model::{Origin, TEMPORARY_NODES, Time};
use crate::record::{Mark, MarkKind};

/// How far the record is behind with one failure's marks.
#[derive(Default)]
pub struct Arrears {
    /// When it will have each of them, and when each firm one as such.
    any: Option<Turn>,
    firm: Option<Turn>,
    /// How many marked bytes it has no room for, by kind.
    missing: [u128; 2],
    has_overflowed: bool,
}

impl Arrears {
    /// For marks that have turned firm as they were loaded.
    pub fn until(turn: Turn) -> Self {
        Self { firm: Some(turn), ..Self::default() }
    }

    pub fn lacks_any(&self) -> bool {
        self.any.is_some() || self.missing != [0; 2]
    }

    pub fn lacks_firm(&self) -> bool {
        self.firm.is_some() || self.missing[MarkKind::Firm as usize] > 0
    }

    fn apply(&mut self, MarkChange { mark, old, new }: MarkChange, marks: &mut RecordedMarks) {
        let mut page = None;
        if let Some(old) = old {
            let mut unrecorded = mark.range.len();
            while let Some((stored, kind, number)) = marks.take_overlapping(mark) {
                unrecorded -= stored.range.intersection(mark.range).len();
                for part in stored.range.without(mark.range).map(|range| Mark { range, ..mark }) {
                    if !marks.put_back(part, kind, number) {
                        self.add(part, kind, marks);
                    }
                }
                page = Some(number).filter(|_| stored.range.contains(mark.range));
            }
            self.missing[old as usize] -= u128::from(unrecorded);
        }
        match new {
            Some(new) if page.is_some_and(|number| marks.put_back(mark, new, number)) => {
                self.firm = self.firm.max(marks.make_firm(mark));
            }
            Some(new) => self.add(mark, new, marks),
            None => {}
        }
    }

    fn add(&mut self, mark: Mark, kind: MarkKind, marks: &mut RecordedMarks) {
        let turn = marks.add(mark, kind);
        self.missing[kind as usize] += turn.map_or(mark.range.len().into(), |_| 0);
        self.any = self.any.max(turn);
        self.firm = self.firm.max(turn.filter(|_| kind == MarkKind::Firm));
        if turn.is_none() && !std::mem::replace(&mut self.has_overflowed, true) {
            let session = mark.from;
            tracing::error!(%session, "the record has no room for its marks; a restart would lose them");
        }
    }

    fn note_pages_taken(&mut self, marks: &RecordedMarks) {
        for turn in [&mut self.any, &mut self.firm] {
            turn.take_if(|&mut turn| marks.has_taken(turn));
        }
    }
}

impl Roster {
    pub(super) fn handle_mark_changes(&mut self, shard: usize, changes: Vec<MarkChange>) {
        for changes in changes.chunk_by(|one, next| one.mark.from == next.mark.from) {
            // A claim may bring back a mark that an operator has cleared, as its failure goes.
            let Some(recovery) = self.recoveries.get_mut(&changes[0].mark.from) else { continue };
            let entry = recovery.entry();
            recovery.doubt_summary(shard);
            changes.iter().for_each(|&it| recovery.arrears.apply(it, &mut self.marks));
            if recovery.entry() != entry {
                self.journal.change();
            }
        }
    }

    /// The shard confirms the order once all that it has reported so far is durable.
    pub(super) fn handle_marks_cleared(
        &mut self,
        shard: usize,
        cleared: Cleared,
        from: Option<Origin>,
    ) {
        let from = from.map(tracing::field::display);
        match cleared {
            Cleared::Nothing => {}
            Cleared::Lock(lock) => tracing::warn!(%lock, from, "an operator cleared the marks"),
            Cleared::Many(None) => tracing::warn!(shard, from, "an operator is clearing all marks"),
            Cleared::Many(Some(session)) => {
                tracing::warn!(shard, %session, from, "an operator is clearing a failure's marks");
            }
        }
        self.clearings.push_back((self.marks.hurry(), shard));
        self.confirm_clearings();
    }

    /// Most recoveries are over at once, and writing their marks would only delay them.
    pub(super) fn ask_for_provisional_marks(&mut self) {
        let now = self.clock.now();
        for recovery in self.recoveries.values_mut().filter(|it| it.backup.is_some()) {
            let due = *recovery.lingers_from.get_or_insert(now + self.config.provisional_delay);
            if due <= now {
                recovery.lingers_from = Some(Time::NEVER);
                self.journal.then(Effect::Tell(News::Lingers(recovery.session)));
            }
        }
    }

    /// Call it as a write starts.
    pub(super) fn take_mark_pages(&mut self) {
        self.marks.take_pages(self.epoch, self.clock.now());
        for recovery in self.recoveries.values_mut() {
            recovery.arrears.note_pages_taken(&self.marks);
            recovery.is_complete_in_write = recovery.entry().complete;
        }
        self.confirm_clearings();
    }

    /// Call it when that write has landed.
    pub(super) fn confirm_mark_pages(&mut self) {
        self.marks.confirm_write();
        self.recoveries
            .values_mut()
            .for_each(|it| it.is_complete_on_disk = it.is_complete_in_write);
    }

    /// Call it between writes, so that the next one starts if there are pages left.
    pub(super) fn ask_to_write_marks(&mut self) {
        if self.journal.is_written() && self.marks.has_a_page_due(self.clock.now()) {
            self.journal.change();
        }
    }

    fn confirm_clearings(&mut self) {
        while let Some(&(turn, shard)) = self.clearings.front()
            && self.marks.has_taken(turn)
        {
            self.clearings.pop_front();
            self.journal.then(Effect::Tell(News::Cleared(shard)));
        }
    }

    /// Each `run` that is killed is a failure of a new node. Beyond a number of those, the oldest
    /// takes over the marks and the lost knowledge of the next.
    pub(super) fn merge_temporary_failures(&mut self) {
        // An heir that has yet to restate would take a merged mark for its own, and settle it.
        if self.shards_in_grace > 0 || self.recoveries.len() <= TEMPORARY_FAILURES_KEPT {
            return;
        }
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
