//! How a session ends (S2, S6, B1).
//!
//! First every shard freezes it and says what it leaves. Then one write records the end together
//! with its recovery, if it needs one. Only then are its holds handed on.

use tracing::field::{debug, display};

use super::Roster;
use super::journal::{Effect, Notice};
use super::mail::{FreezeReport, News};
use super::recovery::{Period, Recovery};
use super::session::{Session, Stage};
use crate::model::{Backup, SessionId};
use crate::record::SessionEntry;
use crate::transport::Outbox;
use crate::wire::{ControlReply, Message};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("it closed with a lock still held for writing")]
    Closed,
    #[error("its lease ran out")]
    LeaseRanOut,
    #[error("it abandoned its session")]
    Abandoned,
    #[error("an operator evicted it")]
    Evicted,
    #[error("an operator vouched that it is off")]
    Fenced,
    #[error("it left a recall unanswered")]
    RecallUnanswered,
    #[error("it made no progress restating; check the MTU and firewalls on its way here")]
    RestatingStalled,
    #[error(
        "its heartbeats arrive, but its connection to shard {0} does not work and others wait for \
         its locks; check the MTU and firewalls on its way here"
    )]
    CutOff(usize),
}

pub struct Ending {
    cause: Cause,
    /// By shard.
    frozen: Vec<Option<FreezeReport>>,
}

impl Roster {
    /// Starts ending a session. From here on it is final, though not yet durable.
    pub(super) fn end(&mut self, id: SessionId, cause: Cause) {
        let frozen = vec![None; self.config.shards];
        let session = &mut self.sessions[id];
        if session.is_live() {
            session.advance(Stage::Ending(Ending { cause, frozen }));
            self.news.push_back(News::Freeze(id));
        }
    }

    pub(super) fn handle_frozen(&mut self, shard: usize, id: SessionId, frozen: FreezeReport) {
        for &from in &frozen.inherited_from {
            self.revise(from, |recovery| recovery.orphan_again(shard));
        }
        let session = &mut self.sessions[id];
        let Stage::Ending(ending) = &mut session.stage else { unreachable!("it was frozen") };
        assert!(ending.frozen[shard].replace(frozen).is_none(), "shard {shard} froze {id} twice");
        if ending.frozen.iter().all(Option::is_some) {
            let (cause, entry) = (ending.cause, session.entry);
            let frozen: Vec<_> = ending.frozen.drain(..).flatten().collect();
            session.advance(Stage::Departed);
            self.depart(entry, cause, &frozen);
        }
    }

    fn depart(&mut self, entry: SessionEntry, cause: Cause, frozen: &[FreezeReport]) {
        let SessionEntry { session, node, backup, .. } = entry;
        let Session { naming, label, origin, .. } = self.sessions[session];
        let period = Period::After(self.journal.change());
        let unknown = frozen.iter().any(|it| it.unknown);
        let may_be_dirty = unknown || frozen.iter().any(|it| it.dirty);
        let was_heir = frozen.iter().any(|it| !it.inherited_from.is_empty());
        if cause == Cause::Closed && !may_be_dirty && !was_heir {
            tracing::info!(node, %session, "closed");
            self.journal.then(Effect::Tell(News::Gone(session)));
            self.journal.then(Effect::Dismiss(session, ControlReply::Closed));
            return;
        }
        let (label, from) = (label.given().map(debug), origin.map(display));
        tracing::warn!(node, %session, %cause, label, from, "failed");
        self.totals.failures += 1;

        // These go first, so that no shard hands on an inherited hold before it has heard.
        for from in frozen.iter().flat_map(|it| &it.inherited_from) {
            self.revise(*from, |recovery| recovery.grant_reprieve(period));
        }
        if unknown {
            let its_duties = self.recoveries.values().filter(|it| it.backup == Some(node));
            for from in its_duties.map(|it| it.session).collect::<Vec<_>>() {
                self.revise(from, |recovery| recovery.lose_unrestated_heir(frozen));
            }
        }

        if may_be_dirty && backup != Backup::WriteThrough {
            self.begin_recovery(Recovery::new(entry, naming, frozen, period));
        } else {
            self.journal.then(Effect::Tell(News::Gone(session)));
        }
        self.journal.then(Effect::Dismiss(session, ControlReply::Failed));
        if let Some(backup) = backup.node() {
            self.journal.then(Effect::Announce(Notice::Failure { session, node, backup, naming }));
        }
    }

    pub(super) fn dismiss(&mut self, id: SessionId, farewell: ControlReply, out: &mut Outbox) {
        let session = self.sessions.remove(id);
        if let Some(peer) = session.peer {
            farewell.encode(out.to(peer));
            self.peers.close(peer, out);
        }
        self.tell_of_member(id, session.entry.node, out);
        for owed in session.evict_waiters {
            self.reply_once_synced(owed);
        }
    }
}
