//! The roster's answers to operators, and their orders.

use super::Roster;
use super::ending::Cause;
use super::peers::Reply;
use super::recovery::{Period, Recovery};
use super::session::{Session, Stage};
use crate::model::limits::BANS_MAX;
use crate::model::{Backup, NodeId, SessionId, TEMPORARY_NODES};
use crate::transport::{Outbox, PeerId};
use crate::wire::operator::{
    Answer, BanRow, NodeRow, Place, Query, RecoveryRow, Status, Text, to_json,
};
use crate::wire::{Fault, Message};

impl Roster {
    pub(super) fn handle_query(
        &mut self,
        peer: PeerId,
        query: Query,
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        if query.is_order() {
            let from = self.peers.origin(peer).map(tracing::field::display);
            let order = String::from_utf8_lossy(&to_json(&query)).into_owned();
            tracing::warn!(%order, from, "an operator's order");
        }
        let outcome = match query {
            Query::Status => {
                // It does not wait for the record, which may be the very thing that is stuck.
                let owed = self.peers.owe(peer, Reply::Status);
                self.reply_once_synced(owed);
                Ok(())
            }
            Query::Nodes => {
                send_rows(self.sessions.by_node().map(|session| self.node_row(session)), out.to(peer));
                Ok(())
            }
            Query::Recoveries => {
                send_rows(self.recoveries.values().map(Recovery::row), out.to(peer));
                Ok(())
            }
            Query::Evict { node, fenced } => self.evict(peer, node, fenced),
            Query::Ban { node } => self.ban(peer, node),
            Query::Admit { node } => self.lift_ban(peer, node),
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
            grace: self.has_had_grace && self.shards_in_grace > 0,
            restore_wait_ms: self.restore_wait_left().map(|left| left.as_millis() as u64),
            cluster: format!("{:032x}", self.cluster),
            epoch: Text(self.epoch),
            record_error: self.journal.error.clone(),
            replicate: self.config.replicate,
            standbys: self.standby_rows(),
            etcd: self.etcd,
            banned: self.banned.iter().copied().collect(),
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
        if fenced {
            session.evict(Cause::Fenced);
        } else if session.evict_on_record() {
            self.journal.change();
        }
        let id = session.entry.session;
        let (row, session) = (self.node_row(&self.sessions[id]), &mut self.sessions[id]);
        if fenced {
            session.evict_waiters.push(self.peers.owe(peer, Reply::Row(to_json(&row))));
            self.end(row.session.0, Cause::Fenced);
        } else {
            self.reply_once_durable(peer, Reply::Row(to_json(&row)));
        }
        Ok(())
    }

    /// It evicts too, in the same write, so that no join can fall between the two.
    fn ban(&mut self, peer: PeerId, node: NodeId) -> Result<(), String> {
        if node == 0 || node >= TEMPORARY_NODES {
            return Err(format!(
                "node {node} is temporary or no node, so a ban would stop nobody; evict it without --ban"
            ));
        }
        if self.banned.len() >= BANS_MAX && !self.banned.contains(&node) {
            return Err(format!(
                "{BANS_MAX} nodes are banned already; lift a ban with `heirlock admit`"
            ));
        }
        self.banned.insert(node);
        if let Some(id) = self.sessions.of_node(node).map(|it| it.entry.session) {
            self.sessions[id].evict_on_record();
        }
        self.journal.change();
        self.reply_once_durable(peer, Reply::Row(to_json(&BanRow { node, banned: true })));
        Ok(())
    }

    fn lift_ban(&mut self, peer: PeerId, node: NodeId) -> Result<(), String> {
        // One that is not banned may have been admitted by an order that was never confirmed.
        if self.banned.remove(&node) {
            self.turned_away.remove(&node);
            self.journal.change();
        }
        self.reply_once_durable(peer, Reply::Row(to_json(&BanRow { node, banned: false })));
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

impl Roster {
    pub(super) fn node_row(&self, session: &Session) -> NodeRow {
        let state = match session.stage {
            Stage::Joining => "joining",
            Stage::Ending(_) | Stage::Departed => "ending",
            Stage::Live if session.evicted.is_some() => "evicted",
            Stage::Live if session.peer.is_none() => "disconnected",
            Stage::Live if session.watch.restating => "restating",
            Stage::Live => "live",
        };
        NodeRow {
            node: session.entry.node,
            session: Text(session.entry.session),
            state: state.into(),
            backup: session.entry.backup.node(),
            write_through: session.entry.backup == Backup::WriteThrough,
            lease_ms: session.entry.lease.as_millis() as u64,
            lease_left_ms: session.lease_left(self.clock.now()).as_millis() as u64,
            backup_absent: self.lacks_its_backup(session),
            place: Place {
                label: session.label.given().map(|it| it.as_str().into()),
                address: session.origin.map(|it| it.to_string()),
            },
            published: hex::encode(session.published.as_deref().unwrap_or_default()),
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
