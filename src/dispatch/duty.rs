//! A server's duty for one space, on the control thread. It serves a term or stands by, and sends
//! each connection on to the roster, to a shard or to another server.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use tracing::Span;

use super::following::Following;
use super::lookouts::Lookouts;
use super::uplink::Rebuff;
use super::{Admitted, FromControl, Handover, Handshakes, ToControl, ToShard, ToWriter};
use crate::model::{Address, ClusterId, NodeId, SpaceName, SpaceSettings, Time};
use crate::replica::Stamp;
use crate::roster::mail::Term;
use crate::roster::{Parting, Roster, Stats};
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::operator::EtcdRow;
use crate::wire::{Fault, Features, Hello, Message, Redirect, Rejection, Role, Route, Unready};

/// What a server's duties have in common.
pub struct Host {
    pub shards: usize,
    /// Where its clients are to go.
    pub addresses: Vec<Address>,
    pub handshakes: Handshakes,
    pub etcd: Option<EtcdRow>,
}

enum Post {
    /// Until this time, unless its lease in etcd is renewed first.
    Active(Box<Roster>, Time),
    /// With what clients are told.
    Standby(Redirect),
}

pub struct DutyStats {
    /// None on a standby.
    pub roster: Option<Stats>,
    /// Of a standby.
    pub trouble: Option<Unready>,
    /// It has yet to learn whether it has the active server's key.
    pub is_untried: bool,
}

pub struct Duty {
    space: SpaceName,
    /// None for `default`, which has the server's.
    settings: Option<SpaceSettings>,
    /// Has the log say which space is meant.
    span: Span,
    post: Post,
    may_follow: bool,
    following: Option<Following>,
    lookouts: Lookouts,
    /// Why it last could not follow, so that the log says it once.
    trouble: Option<String>,
    /// Whether the active server took its key, once one has been tried.
    has_the_key: Option<bool>,
    is_stopping: bool,
    /// Connections whose `Hello` names a shard, with what they have sent.
    leaving: BTreeMap<PeerId, (usize, Admitted)>,
    output: VecDeque<FromControl>,
}

impl Duty {
    /// It stands by until it is elected.
    pub fn new(space: SpaceName, settings: Option<SpaceSettings>) -> Self {
        let (following, lookouts, trouble, has_the_key, leaving, output) = Default::default();
        Self {
            space,
            settings,
            span: super::span_of(space),
            post: Post::Standby(Redirect::default()),
            may_follow: true,
            following,
            lookouts,
            trouble,
            has_the_key,
            is_stopping: false,
            leaving,
            output,
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.post, Post::Active(..))
    }

    /// Takes a connection that has been dialed.
    pub fn follow(&mut self, peer: PeerId, hello: Hello, host: &mut Host, out: &mut Outbox) {
        match &mut self.following {
            Some(following) => following.handle_dialed(peer, hello, &mut host.handshakes, out),
            None => out.close(peer),
        }
    }

    /// For when the server's addresses have changed.
    pub fn offer_again(&self, host: &Host, out: &mut Outbox) {
        self.following.iter().for_each(|it| it.offer_again(&host.addresses, out));
    }

    pub fn note_etcd(&mut self, host: &Host) {
        if let Post::Active(roster, _) = &mut self.post {
            roster.etcd = host.etcd;
        }
    }

    pub fn handle_mail(&mut self, mail: ToControl, host: &mut Host, now: Time, out: &mut Outbox) {
        let _span = self.span.clone().entered();
        match (mail, &mut self.post) {
            (ToControl::Report(epoch, shard, report), Post::Active(roster, _))
                if epoch == roster.epoch() =>
            {
                roster.handle_report(shard, report, out);
            }
            (ToControl::Written(outcome), Post::Active(roster, _)) => {
                roster.handle_written(outcome)
            }
            (ToControl::Renewed(time), Post::Active(_, ends)) => *ends = time,
            (ToControl::MoveTo(server), Post::Active(roster, _)) => roster.move_to(server),
            // From a term that is over.
            (
                ToControl::Report(..)
                | ToControl::Written(_)
                | ToControl::Renewed(_)
                | ToControl::MoveTo(_),
                _,
            ) => {}
            (ToControl::Elected(..), Post::Active(..)) => unreachable!("terms do not overlap"),
            (ToControl::Elected(..), _) if self.is_stopping => {}
            (ToControl::Elected(start, ends), Post::Standby(_)) => {
                self.stop_following(out);
                let (mut roster, term) = start.finish(now);
                self.settings.into_iter().for_each(|it| roster.revise_settings(it));
                (roster.etcd, self.has_the_key) = (host.etcd, None);
                tracing::info!(epoch = term.epoch, "this is the active server");
                self.lookouts.cluster = Some(roster.stamp().cluster);
                self.post = Post::Active(Box::new(roster), ends);
                self.lookouts.dismiss(&self.redirect(host), out);
                self.output.push_back(FromControl::ToEveryShard(ToShard::Term(term)));
            }
            (ToControl::StandBy(redirect), _) => {
                self.stand_by(redirect.clone(), out);
                self.lookouts.tell(&redirect, out);
                self.start_following(&redirect, host, out);
            }
            (ToControl::MayFollow(may_follow), _) => {
                self.may_follow = may_follow;
                if !may_follow {
                    self.stop_following(out);
                }
            }
            (ToControl::Revise(settings), post) => {
                self.settings = Some(settings);
                if let Post::Active(roster, _) = post {
                    roster.revise_settings(settings);
                }
                self.output.push_back(FromControl::ToEveryShard(ToShard::Revise(settings)));
            }
            (ToControl::Vacant, _) => {
                self.following.iter_mut().for_each(|it| it.gather(&mut self.output));
            }
            (ToControl::Replicas(life, replicas), _) => {
                if let Some(following) = &mut self.following {
                    following.handle_replicas(life, replicas, &mut self.output);
                }
            }
            (ToControl::Stop, post) => {
                self.is_stopping = true;
                match post {
                    Post::Active(roster, _) => roster.start_parting(now),
                    Post::Standby(_) => self.output.push_back(FromControl::Stopped(None)),
                }
                self.stop_following(out);
            }
        }
    }

    /// Gives what the turn has left to be carried out.
    pub fn finish_turn(
        &mut self,
        now: Time,
        out: &mut Outbox,
    ) -> impl Iterator<Item = FromControl> {
        let _span = self.span.clone().entered();
        if let Post::Active(roster, ends) = &self.post
            && now >= *ends
        {
            let redirect = Redirect { epoch: roster.epoch(), ..Redirect::default() };
            self.stand_by(redirect, out);
        }
        if let Post::Active(roster, _) = &self.post
            && let Some(record) = roster.disproved_record()
        {
            let epoch = roster.epoch();
            self.output.push_back(FromControl::ToWriter(ToWriter::Disproved(epoch, record)));
            self.stand_by(Redirect { epoch, ..Redirect::default() }, out);
        }
        self.tend_following(now);
        self.tend_roster(now, out);
        self.output.drain(..)
    }

    fn tend_following(&mut self, now: Time) {
        let Some(following) = &mut self.following else { return };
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
            tracing::warn!(cause, "cannot follow the active server, so it can pass no table here");
            self.trouble = Some(cause);
        }
    }

    fn tend_roster(&mut self, now: Time, out: &mut Outbox) {
        let Post::Active(roster, _) = &mut self.post else { return };
        roster.handle_time(now, out);
        if let Some(parting) = roster.parting() {
            return self.part(parting, out);
        }
        self.output.extend(roster.poll_write().map(ToWriter::Write).map(FromControl::ToWriter));
        let news = std::iter::from_fn(|| roster.poll_news());
        self.output.extend(news.map(ToShard::News).map(FromControl::ToEveryShard));
        for (peer, (shard, mut admitted)) in take(&mut self.leaving) {
            admitted.received.extend(take(out.unread(peer)));
            let (from, unsent) = (admitted.operator_origin(), take(out.unsent(peer)));
            let tunnel = out.take_tunnel(peer);
            let handover = Handover { from, received: admitted.received, unsent, tunnel };
            self.output.push_back(FromControl::HandOver(peer, shard, handover));
        }
    }

    pub fn deadline(&self) -> Time {
        match &self.post {
            Post::Active(roster, ends) => roster.deadline().min(*ends),
            Post::Standby(_) => self.following.as_ref().map_or(Time::NEVER, Following::deadline),
        }
    }

    /// If that ends a term, every connection ends, and what was said in this turn is unsaid.
    fn stand_by(&mut self, redirect: Redirect, out: &mut Outbox) {
        if let Post::Active(roster, _) = std::mem::replace(&mut self.post, Post::Standby(redirect))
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
        let Post::Active(roster, _) = &self.post else { unreachable!("only a term has a table") };
        let stamp @ Stamp { epoch, .. } = roster.stamp();
        let redirect = Redirect { epoch, ..Redirect::default() };
        let is_worth_saving = self.space.is_default() || !roster.is_empty();
        self.post = Post::Standby(redirect);
        self.hang_up_on_all(out);
        let is_unsaved = parting == Parting::Unattended && is_worth_saving;
        self.output.push_back(FromControl::Stopped(is_unsaved.then_some((self.space, stamp))));
    }

    fn hang_up_on_all(&mut self, out: &mut Outbox) {
        out.abort_all();
        self.leaving.clear();
    }

    /// While no server is known to be active, one that is in step stays so: it may yet take over.
    fn start_following(&mut self, redirect: &Redirect, host: &mut Host, out: &mut Outbox) {
        let Redirect { epoch, ref active, .. } = *redirect;
        let is_due = self.following.as_ref().is_none_or(|it| it.is_over() || it.epoch() < epoch);
        if let Some(&Address::Tcp(active)) = active.iter().find(|it| matches!(it, Address::Tcp(_)))
            && epoch > 0
            && is_due
            && self.may_follow
            && !self.is_stopping
        {
            self.stop_following(out);
            let (life, output) = (host.handshakes.draw(), &mut self.output);
            self.following =
                Some(Following::start(self.space, life, epoch, active, host.shards, output));
        }
    }

    fn stop_following(&mut self, out: &mut Outbox) {
        if let Some(following) = self.following.take() {
            following.drop_links(&mut self.output, out);
        }
    }

    pub fn admit(&mut self, peer: PeerId, admitted: Admitted, host: &Host, out: &mut Outbox) {
        let (_span, hello) = (self.span.clone().entered(), admitted.hello);
        if let Role::Lookout { node, cluster } = hello.role {
            return self.admit_lookout(peer, node, cluster, host, out);
        }
        match (hello.route, &mut self.post) {
            (_, Post::Standby(_)) => {
                self.redirect(host).within(hello.features).encode(out.to(peer))
            }
            (Route::Control, Post::Active(roster, _)) => {
                roster.note_origin(peer, admitted.from);
                return roster.handle_bytes(peer, &admitted.received, out);
            }
            (Route::Shard(shard), _) if shard < host.shards => {
                self.leaving.insert(peer, (shard, admitted));
                return;
            }
            // Its sender may have counted the shards of an earlier server.
            (Route::Shard(_), _) => Rejection::from(Fault::WrongEpoch).encode(out.to(peer)),
        }
        out.close(peer);
    }

    fn admit_lookout(
        &mut self,
        peer: PeerId,
        node: NodeId,
        cluster: ClusterId,
        host: &Host,
        out: &mut Outbox,
    ) {
        if self.lookouts.cluster != Some(cluster) {
            Rejection::from(Fault::WrongEpoch).encode(out.to(peer));
            return out.close(peer);
        }
        self.redirect(host).within(Features::empty()).encode(out.to(peer));
        if self.is_active() { out.close(peer) } else { self.lookouts.keep(peer, node, out) }
    }

    /// Where the active server is, which may be here.
    fn redirect(&self, host: &Host) -> Redirect {
        match &self.post {
            Post::Active(roster, _) => Redirect {
                epoch: roster.epoch(),
                active: host.addresses.clone(),
                ..Redirect::default()
            },
            Post::Standby(redirect) => Redirect {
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

    pub fn stats(&self, host: &Host) -> DutyStats {
        DutyStats {
            roster: if let Post::Active(roster, _) = &self.post {
                Some(roster.stats())
            } else {
                None
            },
            trouble: self.redirect(host).trouble,
            is_untried: self.following.is_some() && self.has_the_key.is_none(),
        }
    }

    pub fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], host: &Host, out: &mut Outbox) {
        let _span = self.span.clone().entered();
        if let Some((_, admitted)) = self.leaving.get_mut(&peer) {
            admitted.received.extend_from_slice(bytes);
        } else if let Some(following) = self.following.as_mut().filter(|it| it.is_on(peer)) {
            following.hear(bytes, &host.addresses, &mut self.output, out);
            self.lookouts.cluster = following.cluster().or(self.lookouts.cluster);
        } else if let Post::Active(roster, _) = &mut self.post {
            roster.handle_bytes(peer, bytes, out);
        } else {
            assert!(self.lookouts.forget(peer), "a standby lets nobody else in");
            Rejection::from(Fault::OutOfOrder).encode(out.to(peer));
            out.close(peer);
        }
    }

    pub fn handle_closed(&mut self, peer: PeerId) {
        if let Some(following) = self.following.as_mut().filter(|it| it.is_on(peer)) {
            following.handle_closed();
        } else if self.leaving.remove(&peer).is_none()
            && !self.lookouts.forget(peer)
            && let Post::Active(roster, _) = &mut self.post
        {
            roster.handle_closed(peer);
        }
    }
}
