//! The control thread's core. It sends each connection that has finished its handshake to its space,
//! and gives each space that has work its turn.

use std::collections::VecDeque;

use super::desk::{Desk, Ticket};
use super::duty::{Duty, DutyStats, Host};
use super::handshakes::HandshakeStats;
use super::spaces::{Place, SpaceId, Spaces};
use super::{Admitted, FromControl, Handshakes, ToControl, ToServer, ToShard};
use crate::model::{Address, Origin, SpaceName, Time};
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::operator::EtcdRow;
use crate::wire::spaces::SpaceQuery;
use crate::wire::{Fault, Hello, Message, Redirect, Rejection, Role, Unready};

pub struct ControlStats {
    pub default: DutyStats,
    /// The other spaces.
    pub named: Vec<(SpaceName, DutyStats)>,
    pub is_rdma_down: bool,
    pub etcd: Option<EtcdRow>,
    pub handshakes: HandshakeStats,
}

/// Each turn, a driver hands in new [connections](Self::connect), their [bytes](Endpoint) and the
/// [mail](Self::handle_mail), and calls [`finish_turn`](Self::finish_turn). Then it carries out
/// each [`poll`](Self::poll), sends the outbox, and waits until the [`deadline`](Self::deadline).
pub struct ControlCore {
    host: Host,
    spaces: Spaces<Duty>,
    desk: Desk,
    /// For the driver to set.
    pub is_rdma_down: bool,
    is_stopping: bool,
    output: VecDeque<(SpaceId, FromControl)>,
}

impl ControlCore {
    /// It has the space `default`, and stands by until it is elected.
    pub fn new(shards: usize, addresses: Vec<Address>, handshakes: Handshakes) -> Self {
        let host = Host { shards, addresses, handshakes, etcd: None };
        let spaces = Spaces::new(Duty::new(SpaceName::DEFAULT, None));
        let (desk, is_rdma_down, is_stopping, output) = Default::default();
        Self { host, spaces, desk, is_rdma_down, is_stopping, output }
    }

    /// For `default`.
    pub fn is_active(&self) -> bool {
        self.spaces.default_space().is_active()
    }

    /// Whether it has been told to stop, and every space has.
    pub fn has_stopped(&self) -> bool {
        self.is_stopping && self.spaces.all().iter().all(|it| !self.spaces.get(it.1).is_active())
    }

    pub fn connect(&mut self, peer: PeerId, from: Option<Origin>, now: Time, out: &mut Outbox) {
        self.spaces.forget(peer);
        self.host.handshakes.start(peer, from, now, out);
    }

    /// Takes a connection that has been dialed.
    pub fn follow(&mut self, peer: PeerId, hello: Hello, out: &mut Outbox) {
        let Some(place) = self.spaces.named(hello.space) else { return out.close(peer) };
        self.spaces.settle(peer, place, out).follow(peer, hello, &mut self.host, out);
    }

    /// What to tell a connection that there is no descriptor for.
    pub fn refuse(&mut self, out: &mut Outbox) -> Vec<u8> {
        self.host.handshakes.refuse(out)
    }

    /// Mail for a space that has been deleted is dropped.
    pub fn handle_mail(&mut self, space: SpaceId, mail: ToControl, now: Time, out: &mut Outbox) {
        if let Some(place) = self.spaces.find(space) {
            self.spaces.enter(place, out).handle_mail(mail, &mut self.host, now, out);
        }
    }

    pub fn handle_server_mail(&mut self, mail: ToServer, now: Time, out: &mut Outbox) {
        match mail {
            ToServer::Open(..) if self.is_stopping => {}
            ToServer::Open(id, name, settings) => {
                self.spaces.open(id, name, Duty::new(name, Some(settings)));
                self.output
                    .push_back((id, FromControl::ToEveryShard(ToShard::Open(name, settings))));
            }
            ToServer::Close(id) => {
                self.spaces.find(id).into_iter().for_each(|place| self.spaces.close(place, out));
                self.output.push_back((id, FromControl::ToEveryShard(ToShard::Close)));
            }
            ToServer::Answer(ticket, answer) => {
                for (peer, admitted) in self.desk.handle_answer(ticket, &answer, out) {
                    match self.spaces.named(admitted.hello.space) {
                        Some(place) => self.direct(peer, place, admitted, out),
                        None => turn_away(
                            peer,
                            admitted.hello,
                            answer.is_ok() && !self.is_stopping,
                            out,
                        ),
                    }
                }
            }
            ToServer::Advertise(addresses) => {
                self.host.addresses = addresses;
                for (_, place) in self.spaces.all() {
                    self.spaces.get(place).offer_again(&self.host, out);
                }
            }
            ToServer::Etcd(row) => {
                self.host.etcd = Some(row);
                for (_, place) in self.spaces.all() {
                    self.spaces.get_mut(place).note_etcd(&self.host);
                }
            }
            ToServer::Stop => {
                self.is_stopping = true;
                for (_, place) in self.spaces.all() {
                    self.handle_mail(self.spaces.id(place), ToControl::Stop, now, out);
                }
            }
            ToServer::Examine(reply) => _ = reply.send(self.stats()),
        }
    }

    /// Call it with a time read after the turn's input and before sending: a heartbeat is answered
    /// only if it arrived within the term (R5).
    pub fn finish_turn(&mut self, now: Time, out: &mut Outbox) {
        self.host.handshakes.handle_time(now, out);
        for _ in 0..self.spaces.wake_due(now) {
            let place = self.spaces.next_awake(out);
            while let Some((peer, bytes)) = self.spaces.resume(place, out) {
                self.hear(place, peer, &bytes, out);
            }
            let (id, duty) = (self.spaces.id(place), self.spaces.get_mut(place));
            self.output.extend(duty.finish_turn(now, out).map(|it| (id, it)));
            let deadline = duty.deadline();
            self.spaces.rest(place, deadline, now);
        }
    }

    pub fn poll(&mut self) -> Option<(SpaceId, FromControl)> {
        self.output.pop_front()
    }

    /// A question for the catalog, to which [`ToServer::Answer`] is due.
    pub fn poll_question(&mut self) -> Option<(Ticket, SpaceQuery)> {
        self.desk.poll()
    }

    pub fn deadline(&self) -> Time {
        match self.spaces.is_any_awake() {
            true => Time(0),
            false => self.host.handshakes.deadline().min(self.spaces.deadline()),
        }
    }

    /// A short question can have a long answer, so that counts against the space's share too.
    fn hear(&mut self, place: Place, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        let before = out.unsent(peer).len();
        self.spaces.get_mut(place).handle_bytes(peer, bytes, &self.host, out);
        self.spaces.charge(place, out.unsent(peer).len().saturating_sub(before));
    }

    fn direct(&mut self, peer: PeerId, place: Place, admitted: Admitted, out: &mut Outbox) {
        match admitted.hello.role {
            Role::Steward { may_order } => {
                self.desk.admit_steward(peer, admitted, may_order, self.host.shards, out);
            }
            _ => self.spaces.settle(peer, place, out).admit(peer, admitted, &self.host, out),
        }
    }

    fn stats(&self) -> ControlStats {
        let named = self.spaces.all().into_iter().filter(|it| !it.0.is_default());
        ControlStats {
            default: self.spaces.default_space().stats(&self.host),
            named: named.map(|(name, it)| (name, self.spaces.get(it).stats(&self.host))).collect(),
            is_rdma_down: self.is_rdma_down,
            etcd: self.host.etcd,
            handshakes: self.host.handshakes.stats(),
        }
    }
}

/// If the catalog could not be read, another server may know better.
fn turn_away(peer: PeerId, hello: Hello, is_certain: bool, out: &mut Outbox) {
    let doubt = Redirect { trouble: Some(Unready::CutOff), ..Redirect::default() };
    match is_certain {
        true => Rejection::from(Fault::UnknownSpace).encode(out.to(peer)),
        false => doubt.within(hello.features).encode(out.to(peer)),
    }
    out.close(peer);
}

impl Endpoint for ControlCore {
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        if let Some(place) = self.spaces.home_of(peer) {
            if self.spaces.offer(place, peer, bytes, out).is_some() {
                self.hear(place, peer, bytes, out);
            }
        } else if self.desk.has(peer) {
            self.desk.handle_bytes(peer, bytes, out);
        } else if let Some(admitted) = self.host.handshakes.hear(peer, bytes, out) {
            match self.spaces.named(admitted.hello.space) {
                Some(place) => self.direct(peer, place, admitted, out),
                None => self.desk.look_up(peer, admitted, out),
            }
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        if let Some(place) = self.spaces.forget(peer) {
            self.spaces.wake(place).handle_closed(peer);
        } else if !self.host.handshakes.handle_closed(peer) {
            self.desk.forget(peer);
        }
    }
}
