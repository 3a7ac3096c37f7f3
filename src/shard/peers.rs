//! A shard's connections: the handshake, and each frame's way to its rule.

use super::Shard;
use super::members::{Owner, Slot, Standing};
use crate::model::limits::OPERATORS_MAX;
use crate::model::{ByteRange, LockId, SessionId, Token};
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::operator::{Answer, Query};
use crate::wire::standby::StandbyWord;
use crate::wire::{
    Batch, Deframer, Fault, Features, Frame, Hello, Lowering, Message, Ranged, Rejection, Role,
    Route, ShardReply, ShardRequest, Welcome,
};

pub struct Peer {
    deframer: Deframer,
    speaker: Speaker,
}

#[derive(Clone, Copy)]
enum Speaker {
    Stranger,
    Session(Owner),
    Operator { may_order: bool },
    Standby,
}

impl Endpoint for Shard {
    fn handle_bytes(&mut self, id: PeerId, bytes: &[u8], out: &mut Outbox) {
        if self.peers.len() <= id.0 {
            self.peers.resize_with(id.0 + 1, || None);
        }
        let Peer { mut deframer, mut speaker } = self.peers[id.0]
            .take()
            .unwrap_or(Peer { deframer: Deframer::default(), speaker: Speaker::Stranger });
        let (mut queries, requests) = (0, self.activity.requests);
        let outcome = deframer.feed_with(bytes, |bytes| {
            if let Speaker::Session(owner) = speaker {
                self.reports.note_word();
                if Frame::starts_ranged(bytes) && self.serve_plain_ranges(owner, bytes, out.to(id))
                {
                    return Ok(());
                }
            }
            let mut batch = Batch::take(bytes);
            if let Speaker::Session(owner) = speaker {
                self.locks.prefetch(owner.slot, batch.frames);
            }
            loop {
                if let Speaker::Session(owner) = speaker {
                    self.serve_plain(owner, &mut batch.frames, out.to(id));
                }
                let Some((frame, body)) = batch.next() else { return Ok(()) };
                let outcome = match speaker {
                    Speaker::Session(owner) => self.handle_request(id, owner, frame, body, out),
                    Speaker::Stranger => self.greet(id, frame, body, out).map(|it| speaker = it),
                    // Each may take a while, so they come one at a time.
                    Speaker::Operator { .. } if queries > 0 => Err(Fault::OutOfOrder),
                    Speaker::Operator { may_order } => {
                        Query::decode(frame, body).and_then(|query| {
                            queries += 1;
                            if query.is_order() && !may_order {
                                Answer::ONLY_OBSERVER.encode(out.to(id));
                                return Ok(());
                            }
                            self.handle_query(id, query, out)
                        })
                    }
                    Speaker::Standby => self.hear_standby(frame, body),
                };
                Rejection::tolerate_unknown(outcome, || out.to(id))?;
            }
        });
        self.peers[id.0] = Some(Peer { deframer, speaker });
        if let Speaker::Session(owner) = speaker {
            let (member, requests) =
                (&mut self.members[owner.slot], self.activity.requests - requests);
            member.contact.note_read(requests, member.is_through(), self.clock.now());
        }
        if let Err(fault) = outcome {
            out.take_back(id);
            Rejection::from(fault).encode(out.to(id));
            self.hang_up(id, out);
        }
    }

    /// A broken connection alone is never a failure (S2): the session's entries all stay.
    fn handle_closed(&mut self, id: PeerId) {
        let peer = self.peers.get_mut(id.0).and_then(Option::take);
        match peer.map(|peer| peer.speaker) {
            Some(Speaker::Session(owner)) => self.members[owner.slot].peer = None,
            Some(Speaker::Standby) => self.stream.iter_mut().for_each(|stream| stream.lose()),
            _ => {}
        }
        self.origins.remove(&id);
        let its_own = self.clearings.iter_mut().filter(|it| it.peer == Some(id));
        its_own.for_each(|it| *it = Default::default());
    }
}

impl Shard {
    fn handle_request(
        &mut self,
        peer: PeerId,
        owner: Owner,
        frame: &Frame,
        body: &[u8],
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        if frame.is_ranged() {
            if !self.members[owner.slot].features.contains(Features::RANGES) {
                return Err(Fault::UnknownOpcode);
            }
            return self.handle_ranged(peer, owner, Ranged::decode(frame, body)?, out);
        }
        let request = match ShardRequest::decode(frame, body) {
            Ok(request) => request,
            Err(Fault::UnknownOpcode) => return self.handle_remark(peer, owner, frame, body, out),
            Err(fault) => return Err(fault),
        };
        if request.lock().is_some_and(|lock| self.locks.find_ranges(lock).is_some()) {
            return self.handle_ranged(peer, owner, Ranged::new(ByteRange::WHOLE, request), out);
        }
        match request {
            ShardRequest::Acquire(lock, ask) => {
                self.admit(lock)?;
                self.visit(lock, out, |visit| visit.acquire(owner, ask))?;
            }
            ShardRequest::Lower(lowering) => {
                self.admit(lowering.lock)?;
                self.visit(lowering.lock, out, |visit| visit.lower(owner.slot, lowering));
                if lowering.confirm {
                    ShardReply::Confirmed(lowering.lock, lowering.token).encode(out.to(peer));
                }
            }
            ShardRequest::Cancel(lock, from) => {
                self.admit(lock)?;
                self.visit(lock, out, |visit| match from {
                    Some(from) => visit.cancel_claim(owner, from),
                    None => visit.cancel(owner),
                });
            }
            ShardRequest::Claim { lock, from, mode, tell_queued } => {
                self.admit(lock)?;
                self.visit(lock, out, |visit| visit.claim(owner, from, mode, tell_queued))?;
            }
            ShardRequest::Restate(said) => {
                self.admit(said.lock)?;
                self.visit(said.lock, out, |visit| visit.restate(owner, said))?;
            }
            ShardRequest::Unsettled(from) => self.handle_unsettled(owner.slot, from),
            ShardRequest::Restated => {
                self.finish_restating(owner.slot)?;
                ShardReply::Ready.encode(out.to(peer));
            }
            ShardRequest::Ping => ShardReply::Pong.encode(out.to(peer)),
        }
        Ok(())
    }

    fn handle_ranged(
        &mut self,
        peer: PeerId,
        owner: Owner,
        request: Ranged<ShardRequest>,
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        let lock = request.message.lock().ok_or(Fault::Malformed)?;
        self.admit(lock)?;
        self.handle_range_request(lock, owner, request, out)?;
        if let ShardRequest::Lower(Lowering { token, confirm: true, .. }) = request.message {
            ShardReply::Confirmed(lock, token).encode(out.to(peer));
        }
        Ok(())
    }

    /// Whether these bytes are all of a lock that has no ranges.
    pub(super) fn is_whole(&self, lock: LockId, range: ByteRange) -> bool {
        range.is_whole() && self.locks.find_ranges(lock).is_none()
    }

    /// Two shards that both served a lock would both grant it.
    #[inline]
    pub(super) fn owns(&self, lock: LockId) -> bool {
        lock.shard(self.config.shards) == self.config.index
    }

    #[inline]
    pub(super) fn admit(&mut self, lock: LockId) -> Result<(), Fault> {
        self.activity.requests += 1;
        if self.owns(lock) { Ok(()) } else { Err(Fault::Misrouted) }
    }

    #[cold]
    fn greet(
        &mut self,
        peer: PeerId,
        frame: &Frame,
        body: &[u8],
        out: &mut Outbox,
    ) -> Result<Speaker, Fault> {
        let Hello { route, role, features: offered, .. } = Hello::decode(frame, body)?;
        let Self { config: super::ShardConfig { index, shards, .. }, cluster, epoch, .. } = *self;
        if route != Route::Shard(index) {
            return Err(Fault::Misrouted);
        }
        let (session, features) = (SessionId::new(0), offered & Features::SPACES);
        let mut welcome = Welcome { cluster, epoch, shards, session, node: 0, features };
        let speaker = match role {
            Role::Join { .. } | Role::Lookout { .. } | Role::Steward { .. } => {
                return Err(Fault::Misrouted);
            }
            Role::Operator | Role::Observer => {
                let may_order = role == Role::Operator;
                if self.operators(may_order) >= OPERATORS_MAX {
                    return Err(Fault::Limit);
                }
                Speaker::Operator { may_order }
            }
            Role::Standby { epoch: theirs, .. } if theirs != epoch => {
                return Err(Fault::WrongEpoch);
            }
            Role::Standby { life, .. } => {
                self.link_standby(life, peer).map(|()| Speaker::Standby)?
            }
            Role::Attach {
                session,
                node,
                key,
                cluster: their_cluster,
                epoch: their_epoch,
                seen,
            } => {
                if (their_cluster, their_epoch) != (cluster, epoch) {
                    return Err(Fault::WrongEpoch);
                }
                let is_theirs = |&slot: &Slot| {
                    let member = &self.members[slot];
                    (member.standing, member.node, member.key) == (Standing::Live, node, key)
                };
                let slot =
                    self.members.find(session).filter(is_theirs).ok_or(Fault::UnknownSession)?;
                (welcome.session, welcome.node) = (session, node);
                welcome.features |= offered
                    & (Features::AWAITED
                        | Features::MEMBERS
                        | Features::REASONS
                        | Features::RANGES);
                let owner = self.attach(slot, peer, seen, out)?;
                self.members[slot].features = welcome.features;
                Speaker::Session(owner)
            }
        };
        welcome.encode(out.to(peer));
        let is_withholding = self.stream.as_ref().is_some_and(|stream| stream.is_withholding());
        if is_withholding && matches!(speaker, Speaker::Session(_)) {
            out.withhold(peer);
        }
        Ok(speaker)
    }

    fn hear_standby(&mut self, frame: &Frame, body: &[u8]) -> Result<(), Fault> {
        match (StandbyWord::decode(frame, body)?, &mut self.stream) {
            (StandbyWord::Applied(bytes), Some(stream)) => {
                stream.handle_applied(bytes, self.clock.now())
            }
            _ => Err(Fault::OutOfOrder),
        }
    }

    /// Observers are counted apart, so that they cannot keep operators out.
    fn operators(&self, who_order: bool) -> usize {
        let is_one = |it: &&Peer| matches!(it.speaker, Speaker::Operator { may_order } if may_order == who_order);
        self.peers.iter().flatten().filter(is_one).count()
    }

    /// Makes `peer` the member's connection. All that it has is stale until restated (S4).
    fn attach(
        &mut self,
        slot: Slot,
        peer: PeerId,
        seen: Token,
        out: &mut Outbox,
    ) -> Result<Owner, Fault> {
        let member = &mut self.members[slot];
        if member.counts.stale == 0 {
            member.oldest_connection = member.connection;
        }
        let connection = member.connection.wrapping_add(1);
        if connection == member.oldest_connection {
            // After 65,535 connections that never restated, the oldest entry would pass for new.
            return Err(Fault::Limit);
        }
        self.detach(slot, out);
        let member = &mut self.members[slot];
        (member.peer, member.connection, member.seen) = (Some(peer), connection, seen);
        member.restated = false;
        member.contact.note_attach();
        member.counts.stale = member.counts.entries;
        Ok(Owner { slot, connection })
    }

    pub(super) fn detach(&mut self, slot: Slot, out: &mut Outbox) {
        if let Some(peer) = self.members[slot].peer {
            self.hang_up(peer, out);
        }
    }

    pub(super) fn hang_up(&mut self, peer: PeerId, out: &mut Outbox) {
        out.close(peer);
        self.handle_closed(peer);
    }

    fn finish_restating(&mut self, slot: Slot) -> Result<(), Fault> {
        let member = &mut self.members[slot];
        if std::mem::replace(&mut member.restated, true) {
            return Err(Fault::OutOfOrder);
        }
        if !std::mem::replace(&mut member.known, true) {
            self.stream_member(slot);
        }
        if self.members.note_news(slot) {
            self.sweep_around(slot);
        }
        self.stop_awaiting(slot);
        Ok(())
    }
}
