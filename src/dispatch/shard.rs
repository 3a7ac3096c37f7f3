//! A shard thread's core. It serves its spaces in turn, behind the handshakes of the connections that
//! cannot be moved between threads, and so come here before they have said a word.

use std::collections::VecDeque;
use std::time::Duration;

use super::handshakes::HandshakeStats;
use super::spaces::{Place, SpaceId, Spaces};
use super::tenant::{Tenant, TenantStats};
use super::{Handover, Handshakes, ToControl, ToShard};
use crate::model::{Origin, SpaceName, Time};
use crate::replica::saved::Piece;
use crate::roster::mail::Term;
use crate::shard::{Shard, ShardConfig};
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::{Fault, Hello, Message, Rejection};

pub struct ShardStats {
    pub default: TenantStats,
    /// The other spaces, for a scrape.
    pub named: Vec<(SpaceName, TenantStats)>,
    pub handshakes: HandshakeStats,
}

/// Each turn, a driver calls [`start_turn`](Self::start_turn), hands in connections, their
/// [bytes](Endpoint) and the [mail](Self::handle_mail), and calls
/// [`finish_turn`](Self::finish_turn). Then it sends the outbox and each [`poll`](Self::poll).
pub struct ShardCore {
    /// That of `default`.
    config: ShardConfig,
    handshakes: Handshakes,
    spaces: Spaces<Tenant>,
    now: Time,
    /// Those that have had requests in this turn.
    busy: Vec<Place>,
    output: VecDeque<(SpaceId, ToControl)>,
}

impl ShardCore {
    /// It has the space `default`, and serves nobody until it is sent a term.
    pub fn new(config: ShardConfig, handshakes: Handshakes, now: Time) -> Self {
        let spaces = Spaces::new(Tenant::new(SpaceName::DEFAULT, config, now));
        Self { config, handshakes, spaces, now, busy: Vec::new(), output: VecDeque::new() }
    }

    /// That of `default`.
    #[inline]
    pub fn shard(&self) -> &Shard {
        &self.spaces.default_space().shard
    }

    #[inline]
    pub fn start_turn(&mut self, now: Time) {
        self.now = now;
        self.busy.clear();
    }

    #[inline]
    fn enter(&mut self, place: Place, out: &mut Outbox) -> &mut Tenant {
        let tenant = self.spaces.enter(place, out);
        tenant.shard.set_time(self.now);
        tenant
    }

    pub fn connect(&mut self, peer: PeerId, from: Option<Origin>, out: &mut Outbox) {
        self.spaces.forget(peer);
        self.handshakes.start(peer, from, self.now, out);
    }

    /// Takes a connection that has been dialed.
    pub fn follow(&mut self, peer: PeerId, hello: Hello, out: &mut Outbox) {
        let Some(place) = self.spaces.named(hello.space) else { return out.close(peer) };
        self.spaces.settle(peer, place, out).follow(peer, hello, &mut self.handshakes, out);
    }

    /// Ends a space's term, and hands out its locks (R6).
    pub fn save(&mut self, space: SpaceId, keep: impl FnMut(Piece), out: &mut Outbox) {
        let Some(place) = self.spaces.find(space) else { return };
        let tenant = self.enter(place, out);
        tenant.shard.save(keep);
        tenant.begin_term(Term::default(), out);
    }

    pub fn take_over(
        &mut self,
        space: SpaceId,
        peer: PeerId,
        handover: Handover,
        out: &mut Outbox,
    ) {
        out.encrypt(peer, handover.tunnel);
        out.to(peer).extend(handover.unsent);
        self.admit(self.spaces.find(space), peer, handover.from, &handover.received, out);
    }

    fn admit(
        &mut self,
        place: Option<Place>,
        peer: PeerId,
        from: Option<Origin>,
        received: &[u8],
        out: &mut Outbox,
    ) {
        let Some(place) = place else {
            // Only control can say that there is no such space.
            Rejection::from(Fault::WrongEpoch).encode(out.to(peer));
            return out.close(peer);
        };
        self.spaces.settle(peer, place, out);
        let tenant = self.enter(place, out);
        tenant.shard.note_origin(peer, from);
        tenant.shard.handle_bytes(peer, received, out);
    }

    pub fn handle_mail(&mut self, space: SpaceId, mail: ToShard, out: &mut Outbox) {
        match (mail, self.spaces.find(space)) {
            (ToShard::Open(name, settings), _) => {
                self.spaces.open(
                    space,
                    name,
                    Tenant::new(name, self.config.with(settings), self.now),
                );
            }
            (_, None) => {}
            (ToShard::Close, Some(place)) => self.spaces.close(place, out),
            (ToShard::Revise(settings), Some(place)) => self.enter(place, out).revise(settings),
            (ToShard::Term(term), Some(place)) => self.enter(place, out).begin_term(term, out),
            (ToShard::News(news), Some(place)) => {
                self.enter(place, out).shard.handle_news(news, out)
            }
            (ToShard::StopFollowing(life), Some(place)) => {
                let replicas = self.enter(place, out).stop_following(life, out);
                self.output.push_back((space, replicas));
            }
        }
    }

    pub fn stats(&mut self, is_scrape: bool, out: &mut Outbox) -> ShardStats {
        let spaces = self.spaces.all().into_iter().filter(|it| is_scrape || it.0.is_default());
        let mut named =
            Vec::from_iter(spaces.map(|(name, it)| (name, self.enter(it, out).stats(is_scrape))));
        let default = named.iter().position(|it| it.0.is_default()).expect("it is never closed");
        ShardStats { default: named.remove(default).1, named, handshakes: self.handshakes.stats() }
    }

    /// Says whether the next turn is due at once. If not, it is at the [`deadline`](Self::deadline).
    #[inline]
    pub fn finish_turn(&mut self, out: &mut Outbox) -> bool {
        self.handshakes.handle_time(self.now, out);
        for _ in 0..self.spaces.wake_due(self.now) {
            let place = self.spaces.next_awake(out);
            self.spaces.get_mut(place).shard.set_time(self.now);
            while let Some((peer, bytes)) = self.spaces.resume(place, out) {
                self.spaces.get_mut(place).handle_bytes(peer, &bytes, out);
            }
            let (id, tenant) = (self.spaces.id(place), self.spaces.get_mut(place));
            let has_work = tenant.shard.work(out);
            self.output.extend(std::iter::from_fn(|| Some((id, tenant.poll()?))));
            if tenant.take_requests() > 0 {
                self.busy.push(place);
            }
            let deadline = tenant.shard.deadline();
            self.spaces.rest(place, deadline, self.now);
            if has_work {
                self.spaces.wake(place);
            }
        }
        self.spaces.is_any_awake()
    }

    #[inline]
    pub fn poll(&mut self) -> Option<(SpaceId, ToControl)> {
        self.output.pop_front()
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.handshakes.deadline().min(self.spaces.deadline())
    }

    /// Whether this turn has had requests. While that is so, spinning pays.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Counts the time that the driver has spent on this turn's requests.
    #[inline]
    pub fn note_busy(&mut self, time: Duration) {
        let part = if self.busy.len() > 1 { time / self.busy.len() as u32 } else { time };
        self.busy.iter().for_each(|&place| self.spaces.get_mut(place).shard.note_busy(part));
    }
}

impl Endpoint for ShardCore {
    #[inline]
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        let Some(place) = self.spaces.home_of(peer) else {
            if let Some(admitted) = self.handshakes.hear(peer, bytes, out) {
                let (place, from) =
                    (self.spaces.named(admitted.hello.space), admitted.operator_origin());
                self.admit(place, peer, from, &admitted.received, out);
            }
            return;
        };
        if let Some(tenant) = self.spaces.offer(place, peer, bytes, out) {
            tenant.shard.set_time(self.now);
            tenant.handle_bytes(peer, bytes, out);
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        match self.spaces.forget(peer) {
            Some(place) => self.spaces.wake(place).handle_closed(peer),
            None => _ = self.handshakes.handle_closed(peer),
        }
    }
}
