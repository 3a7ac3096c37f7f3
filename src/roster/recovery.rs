//! A failure, from its recovery period until its last mark is gone (B4, B5, B7, R3, R4).

use std::time::Duration;

use super::Roster;
use super::journal::{Effect, Notice};
use super::mail::{FreezeReport, MarkSummary, News, RecoveryState};
use super::marks::{RecordedMarks, Turn};
use super::session::Stage;
use crate::model::{NodeId, RESTORE_NODE, Refusal, SessionId};
use crate::record::{RecoveryEntry, SessionEntry};
use crate::transport::Outbox;
use crate::wire::change::Caveats;
use crate::wire::{ControlReply, Message, Verdict};

/// A span in which the backup goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    /// It starts once the backup can claim: when this version of the record is durable, and the
    /// last shard's grace has ended (R3). An unlimited one stays so.
    After(u64),
    Left(Duration),
}

impl Period {
    pub const OVER: Option<Self> = Some(Self::Left(Duration::ZERO));
}

pub struct Recovery {
    pub session: SessionId,
    pub node: NodeId,
    pub backup: Option<NodeId>,
    pub open: Option<Period>,
    /// The fresh period after an heir's failure. It is not recorded (B7).
    pub reprieve: Option<Period>,
    pub done: bool,
    pub lost: bool,
    /// Some shard does not know the orphans.
    pub blind: bool,
    /// The failure is durable, so the backup may hear of it.
    announced: bool,
    /// By shard.
    marks: Vec<ShardMarks>,
    /// When the marks that have been reported will all be in the record.
    unwritten: Option<Turn>,
    /// The record had no room for one of them.
    has_overflowed: bool,
    /// The failure to which its marks are passing, and how many are passing theirs to this one.
    pub merging_into: Option<SessionId>,
    pub absorbing: usize,
}

#[derive(Clone, Copy, Default)]
struct ShardMarks {
    summary: MarkSummary,
    /// An heir is ending, and the shard has yet to report the marks that it leaves.
    is_orphaned_again: bool,
}

impl From<MarkSummary> for ShardMarks {
    fn from(summary: MarkSummary) -> Self {
        Self { summary, is_orphaned_again: false }
    }
}

impl Recovery {
    /// With no backup to wait for it is closed from the start (B1, R3).
    pub fn new(failed: SessionEntry, frozen: &[FreezeReport], period: Period) -> Self {
        let backup = failed.backup.node();
        let blind = frozen.iter().any(|it| it.unknown);
        let summary = |it: &FreezeReport| {
            ShardMarks::from(MarkSummary { unclaimed: it.dirty, ..MarkSummary::default() })
        };
        Self {
            session: failed.session,
            node: failed.node,
            backup,
            open: backup.map(|_| period),
            reprieve: None,
            done: false,
            lost: blind && backup.is_none(),
            blind,
            announced: false,
            marks: frozen.iter().map(summary).collect(),
            unwritten: None,
            has_overflowed: false,
            merging_into: None,
            absorbing: 0,
        }
    }

    pub fn recorded(entry: RecoveryEntry, shards: usize) -> Self {
        let RecoveryEntry { session, node, backup, open, done, lost, complete, .. } = entry;
        let open = open.then_some(Period::After(0));
        let marks =
            vec![MarkSummary { recorded: complete, ..MarkSummary::default() }.into(); shards];
        Self {
            session,
            node,
            backup,
            open,
            reprieve: None,
            done,
            lost,
            blind: !complete,
            announced: true,
            marks,
            unwritten: None,
            has_overflowed: false,
            merging_into: None,
            absorbing: 0,
        }
    }

    /// One whose orphans and marks have come with a table (R6). Until the shards have reported,
    /// the record says of it what it said before.
    pub fn handed_over(entry: RecoveryEntry, shards: usize, caveats: Caveats) -> Self {
        let summary =
            MarkSummary { unclaimed: entry.open, recorded: entry.complete, finished: false };
        Self {
            reprieve: caveats.contains(Caveats::REPRIEVE).then_some(Period::After(0)),
            blind: caveats.contains(Caveats::UNKNOWN) && !entry.complete,
            marks: vec![ShardMarks { summary, is_orphaned_again: entry.fragile }; shards],
            ..Self::recorded(entry, shards)
        }
    }

    pub fn entry(&self) -> RecoveryEntry {
        let Self { session, node, backup, done, lost, .. } = *self;
        let open = self.open.is_some();
        // An unclaimed orphan is safe while a blind recovery would follow, or once vouched for.
        let is_unreported =
            |it: &ShardMarks| it.is_orphaned_again || it.summary.unclaimed && !open && !done;
        let fragile =
            self.marks.iter().any(is_unreported) || self.unwritten.is_some() || self.has_overflowed;
        let is_all_reported = self.marks.iter().all(|it| it.summary.recorded);
        let complete = is_all_reported && !fragile && (done || !self.blind);
        RecoveryEntry { session, node, backup, open, done, lost, fragile, complete }
    }

    pub fn state(&self) -> RecoveryState {
        let Self { session, node, backup, done, lost, .. } = *self;
        let (open, reprieve) = (self.open.is_some(), self.reprieve.is_some());
        RecoveryState { session, node, backup, open, reprieve, done, lost }
    }

    pub fn is_timed(&self) -> bool {
        self.open.or(self.reprieve).is_some()
    }

    pub fn may_have_marks(&self) -> bool {
        self.marks.iter().any(|it| !it.summary.finished) || self.absorbing > 0
    }

    /// Its marks on this shard have changed, and a new summary will follow.
    pub fn doubt_summary(&mut self, shard: usize) {
        let summary = &mut self.marks[shard].summary;
        (summary.recorded, summary.finished) = (false, false);
    }

    /// One more of its marks will be written in this turn, or never.
    pub fn await_write(&mut self, turn: Option<Turn>) {
        self.unwritten = self.unwritten.max(turn);
        if turn.is_none() && !std::mem::replace(&mut self.has_overflowed, true) {
            let Self { node, session, .. } = *self;
            tracing::error!(node, %session, "the record has no room for its marks; a restart would lose them");
        }
    }

    pub fn note_pages_taken(&mut self, marks: &RecordedMarks) {
        self.unwritten.take_if(|&mut turn| marks.has_taken(turn));
    }

    /// What a session of `node` is told each time that it connects (B1, R4).
    pub fn notices_for(&self, node: NodeId) -> impl Iterator<Item = ControlReply> {
        let as_backup = self.announced && self.backup == Some(node) && self.may_have_marks();
        let failed = as_backup.then_some(ControlReply::NodeFailed(self.session, self.node));
        failed
            .into_iter()
            .chain(self.lost.then_some(ControlReply::KnowledgeLost(self.session, self.node)))
    }

    /// Ends the period and any reprieve.
    pub fn close(&mut self, reason: &str) {
        self.reprieve = None;
        self.close_period(reason);
    }

    pub fn end_spent_periods(&mut self) {
        if self.reprieve == Period::OVER {
            self.reprieve = None;
        }
        if self.open == Period::OVER {
            self.close_period("the period ended");
        }
    }

    fn close_period(&mut self, reason: &str) {
        if self.open.take().is_some() {
            tracing::info!(node = self.node, session = %self.session, reason, "recovery closed");
            self.lost |= self.blind && !self.done;
        }
    }

    fn finish_absorbing(&mut self) {
        self.absorbing -= 1;
    }

    pub fn lose_knowledge(&mut self) {
        self.lost = true;
    }

    /// Its heir is ending with unsettled holds on this shard.
    pub fn orphan_again(&mut self, shard: usize) {
        self.marks[shard].is_orphaned_again = true;
    }

    pub fn grant_reprieve(&mut self, period: Period) {
        if self.reprieve.replace(period) != Some(period) {
            let Self { node, session, .. } = *self;
            tracing::warn!(node, %session, "its heir failed; those locks wait for a fresh period");
        }
    }

    /// The backup has failed before restating what it may have inherited under an earlier server.
    pub fn lose_unrestated_heir(&mut self) {
        match self.open {
            // Its `done` vouched for claims that are gone. A later life may still say it again.
            Some(_) if self.blind => self.done = false,
            None if self.blind && self.may_have_marks() => self.lost = true,
            _ => {}
        }
    }

    pub fn log_lost(&self) {
        let Self { node, session, .. } = *self;
        if node == RESTORE_NODE {
            return tracing::error!(
                %session,
                "knowledge lost: the record is an old copy, so storage may lack any node's writes; \
                 check the data, then run `heirlock recovery acknowledge --all`"
            );
        }
        tracing::error!(
            node,
            %session,
            "knowledge lost: storage may lack this session's writes, on locks that the server \
             cannot name; check the data, then run `heirlock recovery acknowledge {session}`"
        );
    }
}

impl Roster {
    pub(super) fn begin_recovery(&mut self, recovery: Recovery) {
        let Recovery { node, session, backup, blind, .. } = recovery;
        self.totals.recoveries += u64::from(backup.is_some());
        match backup {
            Some(backup) => tracing::info!(node, %session, backup, blind, "recovery opened"),
            None => tracing::warn!(node, %session, "it had no backup; its locks are marked"),
        }
        self.journal.then(Effect::Tell(News::Recovery(recovery.state())));
        if recovery.lost {
            recovery.log_lost();
            self.journal.then(Effect::Announce(Notice::KnowledgeLost { session, node }));
        }
        recovery.check_new();
        assert!(self.recoveries.insert(session, recovery).is_none(), "{session} fails twice");
    }

    /// Changes a recovery, if it is remembered, and records and tells whatever that calls for.
    pub(super) fn revise(&mut self, session: SessionId, change: impl FnOnce(&mut Recovery)) {
        let Some(recovery) = self.recoveries.get_mut(&session) else { return };
        let (entry, state) = (recovery.entry(), recovery.state());
        change(recovery);
        recovery.check_change_from(state);
        if recovery.entry() != entry {
            self.journal.change();
        }
        self.totals.recoveries_undone +=
            u64::from(state.open && recovery.open.is_none() && !recovery.done);
        if recovery.state() != state {
            self.journal.then(Effect::Tell(News::Recovery(recovery.state())));
        }
        if recovery.lost && !state.lost {
            recovery.log_lost();
            self.journal
                .then(Effect::Announce(Notice::KnowledgeLost { session, node: state.node }));
        } else if state.lost && !recovery.lost {
            self.journal.then(Effect::Tell(News::Acknowledged(session)));
        }
        if !recovery.is_timed() && !recovery.lost && !recovery.may_have_marks() {
            tracing::info!(node = state.node, %session, "recovery finished; no mark is left");
            let merged_into = self.recoveries.remove(&session).and_then(|it| it.merging_into);
            self.journal.change();
            self.journal.then(Effect::Tell(News::Forget(session)));
            if let Some(into) = merged_into {
                self.revise(into, Recovery::finish_absorbing);
            }
        }
    }

    /// Takes a backup's verdict (B4).
    pub(super) fn conclude(
        &mut self,
        node: NodeId,
        failed: SessionId,
        verdict: Verdict,
    ) -> Result<(), Refusal> {
        let living = self.sessions.get(failed).filter(|it| !matches!(it.stage, Stage::Departed));
        let backup = match (living, self.recoveries.get(&failed)) {
            (Some(session), _) => session.entry.backup.node(),
            (None, Some(recovery)) => recovery.backup,
            (None, None) if self.predates_restore(failed) => None,
            // Nothing is left to decide, as when a verdict is repeated after a reconnect.
            (None, None) => return Ok(()),
        };
        if backup != Some(node) {
            return Err(Refusal::NotBackup);
        }
        if living.is_some() {
            return Err(Refusal::NotFailed);
        }
        let full_period = self.config.full_period;
        self.revise(failed, |recovery| {
            recovery.done |= verdict == Verdict::Done;
            match verdict {
                _ if full_period => {}
                Verdict::Done => recovery.close("the backup is done"),
                Verdict::GiveUp => recovery.close("the backup gave up"),
            }
        });
        Ok(())
    }

    pub(super) fn handle_marks(&mut self, shard: usize, session: SessionId, summary: MarkSummary) {
        self.revise(session, |recovery| recovery.marks[shard] = summary.into());
    }

    pub(super) fn handle_grace_ended(&mut self) {
        self.shards_in_grace -= 1;
        if self.shards_in_grace == 0 && self.has_had_grace {
            tracing::info!("grace over: every recorded session is back or has failed");
        }
    }

    pub(super) fn announce(&mut self, notice: Notice, out: &mut Outbox) {
        let (reply, only_to) = match notice {
            Notice::Failure { session, node, backup } => {
                self.recoveries.entry(session).and_modify(|recovery| recovery.announced = true);
                (ControlReply::NodeFailed(session, node), Some(backup))
            }
            Notice::KnowledgeLost { session, node } => {
                (ControlReply::KnowledgeLost(session, node), None)
            }
        };
        // A session that is still joining gets its notices with its welcome.
        let admitted = self.sessions.iter().filter(|it| !matches!(it.stage, Stage::Joining));
        let listeners = admitted.filter(|it| only_to.is_none_or(|node| node == it.entry.node));
        listeners.filter_map(|it| it.peer).for_each(|peer| reply.encode(out.to(peer)));
    }
}
