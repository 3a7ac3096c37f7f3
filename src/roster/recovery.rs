//! A failure, from its recovery period until its last mark is gone (B4, B5, B7, R3, R4).

use std::time::Duration;

use super::Roster;
use super::journal::{Effect, Notice};
use super::mail::{FreezeReport, MarkSummary, News, RecoveryState};
use super::marking::Arrears;
use super::session::Stage;
use crate::model::{NodeId, RESTORE_NODE, Refusal, SessionId, Time};
use crate::record::{RecoveryEntry, SessionEntry};
use crate::transport::Outbox;
use crate::wire::change::Caveats;
use crate::wire::{ControlReply, Verdict};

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
    /// The number under which it had named that, or 0 (B8).
    pub naming: u64,
    pub open: Option<Period>,
    /// The fresh period after an heir's failure. It is not recorded (B7).
    pub reprieve: Option<Period>,
    pub done: bool,
    pub lost: bool,
    /// Some shard does not know the orphans.
    pub blind: bool,
    /// It came from the record with all of its marks, so blindness loses none.
    was_complete: bool,
    /// It has closed without `done`, so its unclaimed orphans may lapse.
    is_lapsing: bool,
    /// The failure is durable, so the backup may hear of it.
    announced: bool,
    /// By shard.
    marks: Vec<ShardMarks>,
    pub arrears: Arrears,
    /// What the write that is under way says of it, and what the last one said.
    pub is_complete_in_write: bool,
    pub is_complete_on_disk: bool,
    /// When its provisional marks are to be asked for.
    pub lingers_from: Option<Time>,
    /// The failure to which its marks are passing, and how many are passing theirs to this one.
    pub merging_into: Option<SessionId>,
    pub absorbing: usize,
}

#[derive(Clone, Copy, Default)]
struct ShardMarks {
    summary: MarkSummary,
    /// An heir has left marks that the shard has yet to report as firm.
    is_orphaned_again: bool,
}

impl From<MarkSummary> for ShardMarks {
    fn from(summary: MarkSummary) -> Self {
        Self { summary, is_orphaned_again: false }
    }
}

impl Recovery {
    /// With no backup to wait for it is closed from the start (B1, R3).
    pub fn new(failed: SessionEntry, naming: u64, frozen: &[FreezeReport], period: Period) -> Self {
        let backup = failed.backup.node();
        let blind = frozen.iter().any(|it| it.unknown);
        let summary = |it: &FreezeReport| {
            ShardMarks::from(MarkSummary { unclaimed: it.dirty, ..MarkSummary::default() })
        };
        Self {
            session: failed.session,
            node: failed.node,
            backup,
            naming,
            open: backup.map(|_| period),
            reprieve: None,
            done: false,
            lost: blind && backup.is_none(),
            blind,
            was_complete: false,
            is_lapsing: backup.is_none(),
            announced: false,
            marks: frozen.iter().map(summary).collect(),
            is_complete_in_write: false,
            is_complete_on_disk: false,
            arrears: Arrears::default(),
            lingers_from: None,
            merging_into: None,
            absorbing: 0,
        }
    }

    pub fn recorded(entry: RecoveryEntry, shards: usize) -> Self {
        let RecoveryEntry { session, node, backup, open, done, lost, complete, .. } = entry;
        let summary = MarkSummary { unclaimed: open && complete, ..MarkSummary::default() };
        Self {
            session,
            node,
            backup,
            naming: 0,
            open: open.then_some(Period::After(0)),
            reprieve: None,
            done,
            lost,
            blind: open || !complete,
            was_complete: complete,
            is_lapsing: !open && !done,
            announced: true,
            marks: vec![summary.into(); shards],
            is_complete_in_write: complete,
            is_complete_on_disk: complete,
            arrears: Arrears::default(),
            lingers_from: None,
            merging_into: None,
            absorbing: 0,
        }
    }

    /// One whose orphans and marks have come with a table (R6). Until the shards have reported,
    /// the record says of it what it said before.
    pub fn handed_over(entry: RecoveryEntry, shards: usize, caveats: Caveats) -> Self {
        let summary = MarkSummary { unclaimed: entry.open, ..MarkSummary::default() };
        Self {
            reprieve: caveats.contains(Caveats::REPRIEVE).then_some(Period::After(0)),
            blind: caveats.contains(Caveats::BLIND),
            marks: vec![ShardMarks { summary, is_orphaned_again: entry.fragile }; shards],
            ..Self::recorded(entry, shards)
        }
    }

    pub fn entry(&self) -> RecoveryEntry {
        let Self { session, node, backup, done, lost, .. } = *self;
        let open = self.open.is_some();
        let is_turning_firm =
            |it: &ShardMarks| it.is_orphaned_again || it.summary.unclaimed && self.is_lapsing;
        let fragile = self.marks.iter().any(is_turning_firm) || self.arrears.lacks_firm();
        // What a blind recovery has not found by its end is lost, and then acknowledged.
        let is_known = !self.blind || !lost && (done || !open);
        let is_reported = is_known && self.marks.iter().all(|it| it.summary.recorded);
        let complete = (self.was_complete || is_reported) && !self.arrears.lacks_any();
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

    /// Whether its backup may yet flush without anybody's help (M2).
    pub fn is_under_way(&self) -> bool {
        let is_at_work = self.marks.iter().any(|it| !it.summary.heirless);
        self.is_timed() || self.backup.is_some() && is_at_work
    }

    pub fn may_have_marks(&self) -> bool {
        self.marks.iter().any(|it| !it.summary.finished) || self.absorbing > 0
    }

    pub fn may_have_unnamed_marks(&self) -> bool {
        self.blind && !self.was_complete && !self.done
    }

    /// Its marks on this shard have changed, and a new summary will follow.
    pub fn doubt_summary(&mut self, shard: usize) {
        self.marks[shard].summary.finished = false;
    }

    /// What a session of `node` is told each time that it connects (B1, R4).
    pub fn notices_for(&self, node: NodeId) -> impl Iterator<Item = ControlReply> {
        let as_backup = self.announced && self.backup == Some(node) && self.may_have_marks();
        let failed =
            as_backup.then_some(ControlReply::NodeFailed(self.session, self.node, self.naming));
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
            self.is_lapsing = !self.done;
            self.lost |= self.may_have_unnamed_marks();
        }
    }

    fn finish_absorbing(&mut self) {
        self.absorbing -= 1;
    }

    /// An heir says that it left marks behind under an earlier server.
    pub fn note_unsettled(&mut self, shard: usize) {
        match self.was_complete {
            true => self.orphan_again(shard),
            false => self.lost = true,
        }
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
    pub fn lose_unrestated_heir(&mut self, frozen: &[FreezeReport]) {
        match self.open {
            // Its `done` vouched for claims that are gone. A later life may still say it again.
            Some(_) if self.blind => self.done = false,
            None if self.was_complete => {
                let shards = (0..frozen.len()).filter(|&shard| frozen[shard].unknown);
                shards.for_each(|shard| self.orphan_again(shard));
            }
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
            None if blind => {
                tracing::warn!(node, %session, "it had no backup, and not all of its locks are known")
            }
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
        let (entry, state, was_under_way) =
            (recovery.entry(), recovery.state(), recovery.is_under_way());
        change(recovery);
        let has_turned = recovery.is_under_way() != was_under_way;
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
        if let Some(successor) = self.session_of(state.node).filter(|_| has_turned) {
            self.peers.audience.note_change(successor);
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
            Notice::Failure { session, node, backup, naming } => {
                self.recoveries.entry(session).and_modify(|recovery| recovery.announced = true);
                (ControlReply::NodeFailed(session, node, naming), Some(backup))
            }
            Notice::KnowledgeLost { session, node } => {
                (ControlReply::KnowledgeLost(session, node), None)
            }
        };
        // A session that is still joining gets its notices with its welcome.
        let admitted = self.sessions.iter().filter(|it| !matches!(it.stage, Stage::Joining));
        let listeners = admitted.filter(|it| only_to.is_none_or(|node| node == it.entry.node));
        listeners.filter_map(|it| it.peer).for_each(|peer| self.peers.notify(peer, &reply, out));
    }
}
