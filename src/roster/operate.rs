//! The roster's answers to operators, and their orders.

use super::Roster;
use super::ending::Cause;
use super::peers::Reply;
use super::recovery::{Period, Recovery};
use super::session::{Session, Stage};
use crate::model::{Backup, NodeId, SessionId, Time};
use crate::transport::{Outbox, PeerId};
use crate::wire::operator::{Answer, NodeRow, Query, RecoveryRow, Status, Text, to_json};
use crate::wire::{Fault, Message};

impl Roster {
    pub(super) fn handle_query(
        &mut self,
        peer: PeerId,
        query: Query,
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        let now = self.clock.now();
        let outcome = match query {
            Query::Status => {
                // It does not wait for the record, which may be the very thing that is stuck.
                let owed = self.peers.owe(peer, Reply::Status);
                self.reply_once_synced(owed);
                Ok(())
            }
            Query::Nodes => {
                send_rows(self.sessions.by_node().map(|session| session.row(now)), out.to(peer));
                Ok(())
            }
            Query::Recoveries => {
                send_rows(self.recoveries.values().map(Recovery::row), out.to(peer));
                Ok(())
            }
            Query::Evict { node, fenced } => self.evict(peer, node, fenced),
            Query::CloseRecovery { session: Text(session) } => self.order(peer, session, |it| {
                it.close("an operator closed it");
                Ok(())
            }),
            Query::Acknowledge { session: Text(session) } => self.order(peer, session, |it| {
                if !std::mem::take(&mut it.lost) {
                    return Err(format!("no knowledge is lost about session {session}"));
                }
                tracing::warn!(node = it.node, %session, "an operator acknowledged the lost knowledge");
                Ok(())
            }),
            _ => return Err(Fault::Misrouted),
        };
        if let Err(reason) = outcome {
            Answer::Error(reason.as_bytes()).encode(out.to(peer));
        }
        Ok(())
    }

    pub(super) fn status(&self) -> Status {
        let loads = || self.syncs.loads();
        Status {
            shards: self.config.shards,
            sessions: self.sessions.iter().filter(|it| !matches!(it.stage, Stage::Joining)).count(),
            locks: loads().map(|load| load.locks).sum(),
            waiters: loads().map(|load| load.waiters).sum(),
            marks: loads().map(|load| load.marks).sum(),
            open_recoveries: self.recoveries.values().filter(|it| it.open.is_some()).count(),
            knowledge_lost: self.recoveries.values().filter(|it| it.lost).count(),
            io: self.config.io.into(),
            grace: self.shards_in_grace > 0,
            restore_wait_ms: self.restore_wait_left().map(|left| left.as_millis() as u64),
            cluster: format!("{:032x}", self.cluster),
            epoch: Text(self.epoch),
            record_error: self.journal.error.clone(),
        }
    }

    fn evict(&mut self, peer: PeerId, node: NodeId, fenced: bool) -> Result<(), String> {
        let id = self.sessions.of_node(node).map(|it| it.entry.session);
        let session = id.map(|id| &mut self.sessions[id]);
        let Some(session) = session.filter(|it| !matches!(it.stage, Stage::Joining)) else {
            return Err(format!(
                "node {node} has no session; `heirlock nodes` lists those that do"
            ));
        };
        session.evict(if fenced { Cause::Fenced } else { Cause::Evicted });
        let row = session.row(self.clock.now());
        if fenced {
            session.evict_waiters.push(self.peers.owe(peer, Reply::Row(to_json(&row))));
            self.end(row.session.0, Cause::Fenced);
        } else {
            if !std::mem::replace(&mut session.entry.evicted, true) {
                self.journal.change();
            }
            self.reply_once_durable(peer, Reply::Row(to_json(&row)));
        }
        Ok(())
    }

    /// Changes a recovery, and answers with its row once that has taken effect.
    fn order(
        &mut self,
        peer: PeerId,
        session: SessionId,
        change: impl FnOnce(&mut Recovery) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut row =
            Err(format!("session {session} has no recovery; see `heirlock recovery list`"));
        self.revise(session, |recovery| row = change(recovery).map(|()| recovery.row()));
        self.reply_once_durable(peer, Reply::Row(to_json(&row?)));
        Ok(())
    }
}

fn send_rows(rows: impl Iterator<Item: serde::Serialize>, output: &mut Vec<u8>) {
    rows.for_each(|row| Answer::Row(&to_json(&row)).encode(output));
    Answer::End(None).encode(output);
}

impl Session {
    pub(super) fn row(&self, now: Time) -> NodeRow {
        let state = match self.stage {
            Stage::Joining => "joining",
            Stage::Ending(_) | Stage::Departed => "ending",
            Stage::Live if self.evicted.is_some() => "evicted",
            Stage::Live if self.peer.is_none() => "disconnected",
            Stage::Live if self.watch.restating => "restating",
            Stage::Live => "live",
        };
        NodeRow {
            node: self.entry.node,
            session: Text(self.entry.session),
            state: state.into(),
            backup: self.entry.backup.node(),
            write_through: self.entry.backup == Backup::WriteThrough,
            lease_ms: self.entry.lease.as_millis() as u64,
            lease_left_ms: self.lease_left(now).as_millis() as u64,
        }
    }
}

impl Recovery {
    pub(super) fn row(&self) -> RecoveryRow {
        let state = match (self.open, self.reprieve) {
            (Some(_), _) => "open",
            (None, Some(_)) => "reprieve",
            (None, None) => "closed",
        };
        let left_ms = match self.open.or(self.reprieve) {
            Some(Period::Left(left)) => Some(left.as_millis() as u64),
            _ => None,
        };
        RecoveryRow {
            session: Text(self.session),
            node: self.node,
            backup: self.backup,
            state: state.into(),
            left_ms,
            blind: self.blind,
            done: self.done,
            marked: self.may_have_marks(),
            recorded: self.is_complete_on_disk,
            knowledge_lost: self.lost,
        }
    }
}
