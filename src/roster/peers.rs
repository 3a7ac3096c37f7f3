//! The control connections: the handshake, each frame's way to its rule, and replies that wait.

use std::collections::BTreeMap;

use super::Roster;
use super::ending::Cause;
use super::journal::Effect;
use super::members::Audience;
use super::session::Stage;
use crate::model::limits::{ANSWERS_OWED_MAX, OPERATORS_MAX};
use crate::model::{NodeId, Origin, SessionId};
use crate::record::SessionEntry;
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::operator::{Answer, Query, to_json};
use crate::wire::standby::StandbyWord;
use crate::wire::{
    ControlReply, ControlRequest, Deframer, Fault, Features, Frame, Hello, MemberRequest, Message,
    Opcode, Receipt, Rejection, Role, Route, Welcome,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Speaker {
    Stranger,
    Session(SessionId),
    Operator,
    Observer,
    Standby,
}

struct Peer {
    deframer: Deframer,
    speaker: Speaker,
    /// Tells it from later connections with the same id.
    serial: u64,
    owed: usize,
    features: Features,
    origin: Option<Origin>,
    /// The last count of the record's writes that it was sent.
    writes_told: u64,
}

impl Peer {
    fn send_receipt(&mut self, id: PeerId, receipt: Receipt, out: &mut Outbox) {
        if self.features.contains(Features::HISTORY) && self.writes_told < receipt.writes {
            self.writes_told = receipt.writes;
            ControlReply::Recorded(receipt).encode(out.to(id));
        }
    }
}

#[derive(Default)]
pub struct Peers {
    open: BTreeMap<PeerId, Peer>,
    opened: u64,
    pub audience: Audience,
}

/// A reply that waits until the change behind it is durable and has reached every shard.
pub struct PendingReply {
    peer: PeerId,
    serial: u64,
    speaker: Speaker,
    reply: Reply,
}

pub enum Reply {
    Control(ControlReply),
    /// One row of JSON.
    Row(Vec<u8>),
    /// Made up only when it is sent, from what the shards have just said.
    Status,
}

impl Peers {
    fn entry(&mut self, id: PeerId) -> &mut Peer {
        self.open.entry(id).or_insert_with(|| {
            self.opened += 1;
            Peer {
                deframer: Deframer::default(),
                speaker: Speaker::Stranger,
                serial: self.opened,
                owed: 0,
                features: Features::empty(),
                origin: None,
                writes_told: 0,
            }
        })
    }

    fn remove(&mut self, id: PeerId) -> Option<Peer> {
        self.audience.forget(id);
        self.open.remove(&id)
    }

    pub fn close(&mut self, id: PeerId, out: &mut Outbox) {
        self.remove(id);
        out.close(id);
    }

    pub fn origin(&self, id: PeerId) -> Option<Origin> {
        self.open[&id].origin
    }

    /// Sends as much of a notice as the peer knows how to read.
    pub fn notify(&self, id: PeerId, notice: &ControlReply, out: &mut Outbox) {
        match *notice {
            ControlReply::NodeFailed(session, node, _)
                if !self.has_feature(id, Features::MEMBERS) =>
            {
                ControlReply::NodeFailed(session, node, 0).encode(out.to(id));
            }
            _ => notice.encode(out.to(id)),
        }
    }

    pub fn owe(&mut self, id: PeerId, reply: Reply) -> PendingReply {
        let peer = self.get(id);
        peer.owed += 1;
        PendingReply { peer: id, serial: peer.serial, speaker: peer.speaker, reply }
    }

    /// Tells a session how many writes are durable, unless it knows.
    pub fn send_receipt(&mut self, id: PeerId, receipt: Receipt, out: &mut Outbox) {
        self.get(id).send_receipt(id, receipt, out);
    }

    /// The same for each that has had its `Welcome`, and so a first receipt.
    pub fn send_receipt_to_all(&mut self, receipt: Receipt, out: &mut Outbox) {
        let welcomed = self.open.iter_mut().filter(|(_, peer)| peer.writes_told > 0);
        welcomed.for_each(|(&id, peer)| peer.send_receipt(id, receipt, out));
    }

    pub fn has_feature(&self, id: PeerId, feature: Features) -> bool {
        self.open[&id].features.contains(feature)
    }

    /// The sessions that have a connection, each with it.
    pub fn of_sessions(&self) -> impl Iterator<Item = (SessionId, PeerId)> {
        self.open.iter().filter_map(|(&id, peer)| match peer.speaker {
            Speaker::Session(session) => Some((session, id)),
            _ => None,
        })
    }

    /// Queries are to come one at a time, since each may take a while. The first release let an
    /// operator send several, and that of `default` still may.
    fn may_pipeline(&self, id: PeerId) -> bool {
        self.open[&id].speaker != Speaker::Observer && !self.has_feature(id, Features::SPACES)
    }

    fn count(&self, speaker: Speaker) -> usize {
        self.open.values().filter(|peer| peer.speaker == speaker).count()
    }

    fn get(&mut self, id: PeerId) -> &mut Peer {
        self.open.get_mut(&id).expect("a connection stays open while its frames are handled")
    }
}

impl Endpoint for Roster {
    fn handle_bytes(&mut self, id: PeerId, bytes: &[u8], out: &mut Outbox) {
        let mut deframer = std::mem::take(&mut self.peers.entry(id).deframer);
        let mut last = Rejection::from(Fault::Malformed);
        let mut queries = 0;
        let outcome = deframer.feed(bytes, |batch| {
            for (frame, body) in batch {
                queries += usize::from(frame.opcode() == Ok(Opcode::Query));
                if queries > 1 && !self.peers.may_pipeline(id) {
                    return Err(Fault::OutOfOrder);
                }
                let outcome = self.handle_frame(id, frame, body, out).map_err(|rejection| {
                    last = rejection;
                    rejection.fault
                });
                Rejection::tolerate_unknown(outcome, || out.to(id))?;
            }
            Ok(())
        });
        self.peers.get(id).deframer = deframer;
        if let Err(fault) = outcome {
            (if last.fault == fault { last } else { fault.into() }).encode(out.to(id));
            out.close(id);
            self.handle_closed(id);
        }
    }

    /// A broken connection alone is never a failure (S2).
    fn handle_closed(&mut self, id: PeerId) {
        match self.peers.remove(id).map(|peer| peer.speaker) {
            Some(Speaker::Session(session)) => self.sessions[session].peer = None,
            Some(Speaker::Standby) => self.standbys.unlink(id),
            _ => {}
        }
    }
}

impl Roster {
    /// Says where a connection is from, before its first bytes.
    pub fn note_origin(&mut self, id: PeerId, origin: Option<Origin>) {
        self.peers.entry(id).origin = origin;
    }

    fn handle_frame(
        &mut self,
        id: PeerId,
        frame: &Frame,
        body: &[u8],
        out: &mut Outbox,
    ) -> Result<(), Rejection> {
        let Peer { speaker, owed, .. } = *self.peers.get(id);
        match speaker {
            Speaker::Stranger => {
                self.peers.get(id).speaker = self.greet(id, Hello::decode(frame, body)?, out)?
            }
            Speaker::Session(session) => match ControlRequest::decode(frame, body) {
                Err(Fault::UnknownOpcode) if self.peers.has_feature(id, Features::MEMBERS) => {
                    self.handle_member_request(id, session, MemberRequest::decode(frame, body)?)?;
                }
                request => self.handle_request(id, session, request?, out)?,
            },
            Speaker::Operator | Speaker::Observer if owed > 0 => {
                return Err(Fault::OutOfOrder.into());
            }
            Speaker::Operator | Speaker::Observer => match Query::decode(frame, body)? {
                query if query.is_order() && speaker == Speaker::Observer => {
                    Answer::ONLY_OBSERVER.encode(out.to(id));
                }
                query => self.handle_query(id, query, out)?,
            },
            Speaker::Standby => {
                self.standbys.hear(id, StandbyWord::decode(frame, body)?, self.clock.now())?;
            }
        }
        Ok(())
    }

    fn greet(
        &mut self,
        peer: PeerId,
        hello: Hello,
        out: &mut Outbox,
    ) -> Result<Speaker, Rejection> {
        self.peers.get(peer).features = hello.features;
        if let Role::Attach { session, cluster, epoch, .. } = hello.role
            && cluster == self.cluster
        {
            self.hear_witness(session, epoch, hello.receipt);
        }
        let its_cluster = match hello.role {
            Role::Attach { cluster, .. } if hello.features.contains(Features::REASONS) => cluster,
            _ => hello.tie,
        };
        let id = match hello.role {
            _ if hello.route != Route::Control => return Err(Fault::Misrouted.into()),
            Role::Lookout { .. } | Role::Steward { .. } => return Err(Fault::Misrouted.into()),
            _ if ![0, self.cluster].contains(&its_cluster) => {
                return Err(Rejection { cluster: self.cluster, ..Fault::OtherCluster.into() });
            }
            Role::Operator | Role::Observer => {
                let is_operator = hello.role == Role::Operator;
                let speaker = if is_operator { Speaker::Operator } else { Speaker::Observer };
                if self.peers.count(speaker) >= OPERATORS_MAX {
                    return Err(Fault::Limit.into());
                }
                self.welcome_for(peer, SessionId::new(0), 0).encode(out.to(peer));
                return Ok(speaker);
            }
            Role::Standby { epoch, .. } if epoch != self.epoch => {
                return Err(Fault::WrongEpoch.into());
            }
            Role::Standby { life, .. } => {
                self.standbys.link(peer, life, self.clock.now())?;
                self.welcome_for(peer, SessionId::new(0), 0).encode(out.to(peer));
                return Ok(Speaker::Standby);
            }
            // Others are left waiting for their welcome.
            Role::Join { .. }
                if self.journal.error.is_some() && hello.features.contains(Features::REASONS) =>
            {
                return Err(Fault::Unrecorded.into());
            }
            Role::Join { node, key, backup, lease, recall_timeout } => {
                let (session, evicted) = (SessionId::new(0), false);
                self.join(
                    SessionEntry { session, node, key, backup, lease, recall_timeout, evicted },
                    peer,
                )?
            }
            // The client has been with a later server, so this one's word counts for nothing (R5).
            Role::Attach { cluster, epoch, .. }
                if cluster == self.cluster && epoch > self.epoch =>
            {
                return Err(Fault::WrongEpoch.into());
            }
            Role::Attach { session, node, key, cluster, .. } => {
                let entry = self.sessions.get(session).map(|it| it.entry);
                let known = entry.is_some_and(|it| (it.node, it.key) == (node, key));
                if !known || cluster != self.cluster {
                    return Err(Fault::UnknownSession.into());
                }
                session
            }
        };
        self.attach(id, peer, hello.label, out);
        Ok(Speaker::Session(id))
    }

    pub(super) fn welcome_for(&self, peer: PeerId, session: SessionId, node: NodeId) -> Welcome {
        Welcome {
            cluster: self.cluster,
            epoch: self.epoch,
            shards: self.config.shards,
            session,
            node,
            features: self.peers.open[&peer].features,
        }
    }

    fn handle_request(
        &mut self,
        peer: PeerId,
        id: SessionId,
        request: ControlRequest,
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        let session = &mut self.sessions[id];
        let SessionEntry { node, lease, .. } = session.entry;
        if session.is_live() {
            self.hearing.note_word();
        }
        match request {
            _ if matches!(session.stage, Stage::Joining) => return Err(Fault::OutOfOrder),
            ControlRequest::Heartbeat(stamp) => {
                self.peers.send_receipt(peer, self.history.receipt, out);
                let gives_reason = self.peers.has_feature(peer, Features::REASONS);
                session.heartbeat(stamp, gives_reason).encode(out.to(peer));
            }
            ControlRequest::HasBackup(_) if !self.peers.has_feature(peer, Features::HISTORY) => {
                return Err(Fault::UnknownOpcode);
            }
            ControlRequest::HasBackup(stated) => self.hear_backup(id, stated),
            // Its farewell is on the way.
            _ if !session.is_live() => {}
            ControlRequest::SetBackup(..) | ControlRequest::Conclude(..)
                if session.owed >= ANSWERS_OWED_MAX =>
            {
                return Err(Fault::Limit);
            }
            ControlRequest::SetBackup(backup, naming) => {
                let is_numbered = self.peers.has_feature(peer, Features::MEMBERS);
                // Once confirmed, no shard may still turn the new backup's claims away.
                self.set_backup(id, backup, if is_numbered { naming } else { 0 });
                self.reply_once_durable(peer, Reply::Control(ControlReply::BackupSet(backup)));
            }
            ControlRequest::Conclude(failed, verdict) => {
                let outcome = match self.sessions.ids().contains(&failed.get()) {
                    true => self.conclude(node, failed, verdict),
                    false => Err(self.peers.open[&peer].features.unknown_session()),
                };
                let reply = ControlReply::Concluded(failed, verdict, outcome);
                self.reply_once_durable(peer, Reply::Control(reply));
            }
            ControlRequest::Close => {
                self.note_parting(lease);
                self.end(id, Cause::Closed);
            }
            ControlRequest::Abandon => {
                let cause = session.evicted.unwrap_or(Cause::Abandoned);
                self.end(id, cause);
            }
        }
        Ok(())
    }

    pub(super) fn reply_once_durable(&mut self, peer: PeerId, reply: Reply) {
        let owed = self.peers.owe(peer, reply);
        if let Speaker::Session(session) = owed.speaker {
            self.sessions[session].owed += 1;
        }
        self.journal.then(Effect::Reply(owed));
    }

    pub(super) fn send_reply(
        &mut self,
        PendingReply { peer: id, serial, speaker, reply }: PendingReply,
        out: &mut Outbox,
    ) {
        if let Speaker::Session(session) = speaker
            && let Some(session) = self.sessions.get_mut(session)
        {
            session.owed -= 1;
        }
        let Some(peer) = self.peers.open.get_mut(&id).filter(|peer| peer.serial == serial) else {
            return;
        };
        peer.owed -= 1;
        let row = match reply {
            Reply::Control(reply) => {
                peer.send_receipt(id, self.history.receipt, out);
                reply.encode(out.to(id));
                if let (ControlReply::BackupSet(_), Speaker::Session(session)) = (reply, speaker) {
                    self.tell_of_backup(&self.sessions[session], out);
                }
                return;
            }
            Reply::Row(row) => row,
            Reply::Status => to_json(&self.status()),
        };
        Answer::Row(&row).encode(out.to(id));
        Answer::End(None).encode(out.to(id));
    }
}
