//! The control thread's core. It serves a term or stands by, and sends each connection that has
//! finished its handshake on to the roster, to a shard or to another server.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use super::following::Following;
use super::handshakes::HandshakeStats;
use super::lookouts::Lookouts;
use super::uplink::Rebuff;
use super::{Admitted, FromControl, Handover, Handshakes, ToControl, ToShard, ToWriter};
use crate::model::{Address, ClusterId, NodeId, Origin, Time};
use crate::replica::Stamp;
use crate::roster::mail::Term;
use crate::roster::{Parting, Roster, Stats};
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::operator::EtcdRow;
use crate::wire::{Fault, Features, Hello, Message, Redirect, Rejection, Role, Route, Unready};

enum Duty {
    /// Until this time, unless its lease in etcd is renewed first.
    Active(Box<Roster>, Time),
    /// With what clients are told.
    Standby(Redirect),
}

pub struct ControlStats {
    /// None on a standby.
    pub roster: Option<Stats>,
    /// Of a standby.
    pub trouble: Option<Unready>,
    /// It has yet to learn whether it has the active server's key.
    pub is_untried: bool,
    pub is_rdma_down: bool,
    pub etcd: Option<EtcdRow>,
    pub handshakes: HandshakeStats,
}

/// Each turn, a driver hands in new [connections](Self::connect), their [bytes](Endpoint) and the
/// [mail](Self::handle_mail), and calls [`finish_turn`](Self::finish_turn). Then it carries out
/// each [`poll`](Self::poll), sends the outbox, and waits until the [`deadline`](Self::deadline).
pub struct ControlCore {
    shards: usize,
    handshakes: Handshakes,
    /// Where its clients are to go.
    addresses: Vec<Address>,
    duty: Duty,
    following: Option<Following>,
    lookouts: Lookouts,
    /// Why it last could not follow, so that the log says it once.
    trouble: Option<String>,
    /// Whether the active server took its key, once one has been tried.
    has_the_key: Option<bool>,
    etcd: Option<EtcdRow>,
    /// For the driver to set.
    pub is_rdma_down: bool,
    is_stopping: bool,
    /// Connections whose `Hello` names a shard, with what they have sent.
    leaving: BTreeMap<PeerId, (usize, Admitted)>,
    output: VecDeque<FromControl>,
}

impl ControlCore {
    /// It stands by until it is elected.
    pub fn new(shards: usize, addresses: Vec<Address>, handshakes: Handshakes) -> Self {
        let (redirect, following, trouble, is_stopping, leaving, output) = Default::default();
        let duty = Duty::Standby(redirect);
        Self {
            shards,
            handshakes,
            addresses,
            duty,
            following,
            lookouts: Lookouts::default(),
            trouble,
            has_the_key: None,
            etcd: None,
            is_rdma_down: false,
            is_stopping,
            leaving,
            output,
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.duty, Duty::Active(..))
    }

    pub fn connect(&mut self, peer: PeerId, from: Option<Origin>, now: Time, out: &mut Outbox) {
        self.handshakes.start(peer, from, now, out);
    }

    /// Takes a connection that has been dialed.
    pub fn follow(&mut self, peer: PeerId, hello: Hello, out: &mut Outbox) {
        match &mut self.following {
            Some(following) => following.handle_dialed(peer, hello, &mut self.handshakes, out),
            None => out.close(peer),
        }
    }

    /// What to tell a connection that there is no descriptor for.
    pub fn refuse(&mut self, out: &mut Outbox) -> Vec<u8> {
        self.handshakes.refuse(out)
    }

    pub fn handle_mail(&mut self, mail: ToControl, now: Time, out: &mut Outbox) {
        match (mail, &mut self.duty) {
            (ToControl::Report(epoch, shard, report), Duty::Active(roster, _))
                if epoch == roster.epoch() =>
            {
                roster.handle_report(shard, report, out);
            }
            (ToControl::Written(outcome), Duty::Active(roster, _)) => {
                roster.handle_written(outcome)
            }
            (ToControl::Renewed(time), Duty::Active(_, ends)) => *ends = time,
            // From a term that is over.
            (ToControl::Report(..) | ToControl::Written(_) | ToControl::Renewed(_), _) => {}
            (ToControl::Elected(..), Duty::Active(..)) => unreachable!("terms do not overlap"),
            (ToControl::Elected(..), _) if self.is_stopping => {}
            (ToControl::Elected(start, ends), Duty::Standby(_)) => {
                self.stop_following(out);
                let (mut roster, term) = start.finish(now);
                (roster.etcd, self.has_the_key) = (self.etcd, None);
                tracing::info!(epoch = term.epoch, "this is the active server");
                self.lookouts.cluster = Some(roster.stamp().cluster);
                self.duty = Duty::Active(Box::new(roster), ends);
                self.lookouts.dismiss(&self.redirect(), out);
                self.output.push_back(FromControl::ToEveryShard(ToShard::Term(term)));
            }
            (ToControl::StandBy(redirect), _) => {
                self.stand_by(redirect.clone(), out);
                self.lookouts.tell(&redirect, out);
                self.start_following(&redirect, out);
            }
            (ToControl::Advertise(addresses), _) => {
                self.following.iter().for_each(|it| it.offer_again(&addresses, out));
                self.addresses = addresses;
            }
            (ToControl::Etcd(row), duty) => {
                self.etcd = Some(row);
                if let Duty::Active(roster, _) = duty {
                    roster.etcd = self.etcd;
                }
            }
            (ToControl::Vacant, _) => {
                self.following.iter_mut().for_each(|it| it.gather(&mut self.output));
            }
            (ToControl::Replicas(life, replicas), _) => {
                if let Some(following) = &mut self.following {
                    following.handle_replicas(life, replicas, &mut self.output);
                }
            }
            (ToControl::Stop, duty) => {
                self.is_stopping = true;
                match duty {
                    Duty::Active(roster, _) => roster.start_parting(now),
                    Duty::Standby(_) => self.output.push_back(FromControl::Stopped(None)),
                }
                self.stop_following(out);
            }
            (ToControl::Examine(reply), _) => _ = reply.send(self.stats()),
        }
    }

    /// Call it with a time read after the turn's input and before sending: a heartbeat is answered
    /// only if it arrived within the term (R5).
    pub fn finish_turn(&mut self, now: Time, out: &mut Outbox) {
        if let Duty::Active(roster, ends) = &self.duty
            && now >= *ends
        {
            self.stand_by(Redirect { epoch: roster.epoch(), ..Redirect::default() }, out);
        }
        if let Duty::Active(roster, _) = &self.duty
            && let Some(record) = roster.disproved_record()
        {
            let epoch = roster.epoch();
            self.output.push_back(FromControl::ToWriter(ToWriter::Disproved(epoch, record)));
            self.stand_by(Redirect { epoch, ..Redirect::default() }, out);
        }
        self.handshakes.handle_time(now, out);
        if let Some(following) = &mut self.following {
            following.handle_time(now, &mut self.output);
            let trouble = following.trouble.take();
            self.has_the_key = match trouble {
                _ if following.cluster().is_some() => Some(true),
                Some(Rebuff::Key(_)) => Some(false),
                Some(Rebuff::TooOld) => Some(true),
                Some(_) => self.has_the_key.or(Some(true)),
                None => self.has_the_key,
            };
            if let Some(cause) =
                trouble.map(|it| it.to_string()).filter(|it| self.trouble.as_ref() != Some(it))
            {
                tracing::warn!(
                    cause,
                    "cannot follow the active server, so it can pass no table here"
                );
                self.trouble = Some(cause);
            }
        }
        let Duty::Active(roster, _) = &mut self.duty else { return };
        roster.handle_time(now, out);
        if let Some(parting) = roster.parting() {
            return self.part(parting, out);
        }
        self.output.extend(roster.poll_write().map(ToWriter::Write).map(FromControl::ToWriter));
        let news = std::iter::from_fn(|| roster.poll_news());
        self.output.extend(news.map(ToShard::News).map(FromControl::ToEveryShard));
        for (peer, (shard, admitted)) in take(&mut self.leaving) {
            let (from, unsent) = (admitted.operator_origin(), take(out.unsent(peer)));
            let handover = Handover { from, received: admitted.received, unsent };
            self.output.push_back(FromControl::HandOver(peer, shard, handover));
        }
    }

    pub fn poll(&mut self) -> Option<FromControl> {
        self.output.pop_front()
    }

    pub fn deadline(&self) -> Time {
        self.handshakes.deadline().min(match &self.duty {
            Duty::Active(roster, ends) => roster.deadline().min(*ends),
            Duty::Standby(_) => self.following.as_ref().map_or(Time::NEVER, Following::deadline),
        })
    }

    /// If that ends a term, every connection ends, and what was said in this turn is unsaid.
    fn stand_by(&mut self, redirect: Redirect, out: &mut Outbox) {
        if let Duty::Active(roster, _) = std::mem::replace(&mut self.duty, Duty::Standby(redirect))
        {
            self.hang_up_on_all(out);
            self.output.push_back(FromControl::ToWriter(ToWriter::Resign(roster.epoch())));
            self.output.push_back(FromControl::ToEveryShard(ToShard::Term(Term::default())));
            self.output.extend(self.is_stopping.then_some(FromControl::Stopped(None)));
        }
    }

    /// Ends the term for good. The shards keep their locks, and the record's writer its leadership,
    /// so that no epoch begins before the table is saved.
    fn part(&mut self, parting: Parting, out: &mut Outbox) {
        let Duty::Active(roster, _) = &self.duty else { unreachable!("only a term has a table") };
        let stamp @ Stamp { epoch, .. } = roster.stamp();
        self.duty = Duty::Standby(Redirect { epoch, ..Redirect::default() });
        self.hang_up_on_all(out);
        let unsaved = (parting == Parting::Unattended).then_some(stamp);
        self.output.push_back(FromControl::Stopped(unsaved));
    }

    fn hang_up_on_all(&mut self, out: &mut Outbox) {
        out.abort_all();
        self.handshakes.clear();
        self.leaving.clear();
    }

    /// While no server is known to be active, one that is in step stays so: it may yet take over.
    fn start_following(&mut self, Redirect { epoch, active, .. }: &Redirect, out: &mut Outbox) {
        let is_due = self.following.as_ref().is_none_or(|it| it.is_over() || it.epoch() < *epoch);
        if let Some(&Address::Tcp(active)) = active.iter().find(|it| matches!(it, Address::Tcp(_)))
            && *epoch > 0
            && is_due
            && !self.is_stopping
        {
            self.stop_following(out);
            let (life, output) = (self.handshakes.draw(), &mut self.output);
            self.following = Some(Following::start(life, *epoch, active, self.shards, output));
        }
    }

    fn stop_following(&mut self, out: &mut Outbox) {
        if let Some(following) = self.following.take() {
            following.drop_links(&mut self.output, out);
        }
    }

    fn direct(&mut self, peer: PeerId, admitted: Admitted, out: &mut Outbox) {
        let hello = admitted.hello;
        if let Role::Lookout { node, cluster } = hello.role {
            return self.admit_lookout(peer, node, cluster, out);
        }
        match (hello.route, &mut self.duty) {
            (_, Duty::Standby(_)) => self.redirect().within(hello.features).encode(out.to(peer)),
            (Route::Control, Duty::Active(roster, _)) => {
                roster.note_origin(peer, admitted.from);
                return roster.handle_bytes(peer, &admitted.received, out);
            }
            (Route::Shard(shard), _) if shard < self.shards => {
                self.leaving.insert(peer, (shard, admitted));
                return;
            }
            // Its sender may have counted the shards of an earlier server.
            (Route::Shard(_), _) => Rejection::from(Fault::WrongEpoch).encode(out.to(peer)),
        }
        out.close(peer);
    }

    fn admit_lookout(&mut self, peer: PeerId, node: NodeId, cluster: ClusterId, out: &mut Outbox) {
        if self.lookouts.cluster != Some(cluster) {
            Rejection::from(Fault::WrongEpoch).encode(out.to(peer));
            return out.close(peer);
        }
        self.redirect().within(Features::empty()).encode(out.to(peer));
        if self.is_active() { out.close(peer) } else { self.lookouts.keep(peer, node, out) }
    }

    /// Where the active server is, which may be here.
    fn redirect(&self) -> Redirect {
        match &self.duty {
            Duty::Active(roster, _) => Redirect {
                epoch: roster.epoch(),
                active: self.addresses.clone(),
                ..Redirect::default()
            },
            Duty::Standby(redirect) => Redirect {
                cluster: Some(redirect.cluster)
                    .filter(|&it| it != 0)
                    .or(self.lookouts.cluster)
                    .unwrap_or(0),
                trouble: redirect
                    .trouble
                    .or((self.has_the_key == Some(false)).then_some(Unready::Key)),
                ..redirect.clone()
            },
        }
    }

    fn stats(&self) -> ControlStats {
        ControlStats {
            roster: if let Duty::Active(roster, _) = &self.duty {
                Some(roster.stats())
            } else {
                None
            },
            trouble: self.redirect().trouble,
            is_untried: self.following.is_some() && self.has_the_key.is_none(),
            is_rdma_down: self.is_rdma_down,
            etcd: self.etcd,
            handshakes: self.handshakes.stats(),
        }
    }
}

impl Endpoint for ControlCore {
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        if self.handshakes.has(peer) {
            if let Some(admitted) = self.handshakes.hear(peer, bytes, out) {
                self.direct(peer, admitted, out);
            }
        } else if let Some((_, admitted)) = self.leaving.get_mut(&peer) {
            admitted.received.extend_from_slice(bytes);
        } else if let Some(following) = self.following.as_mut().filter(|it| it.is_on(peer)) {
            following.hear(bytes, &self.addresses, &mut self.output, out);
            self.lookouts.cluster = following.cluster().or(self.lookouts.cluster);
        } else if let Duty::Active(roster, _) = &mut self.duty {
            roster.handle_bytes(peer, bytes, out);
        } else {
            assert!(self.lookouts.forget(peer), "a standby lets nobody else in");
            Rejection::from(Fault::OutOfOrder).encode(out.to(peer));
            out.close(peer);
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        if let Some(following) = self.following.as_mut().filter(|it| it.is_on(peer)) {
            following.handle_closed();
        } else if !self.handshakes.handle_closed(peer)
            && self.leaving.remove(&peer).is_none()
            && !self.lookouts.forget(peer)
            && let Duty::Active(roster, _) = &mut self.duty
        {
            roster.handle_closed(peer);
        }
    }
}
