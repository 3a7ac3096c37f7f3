//! A shard thread's core: one term's shard, behind the handshakes of the connections that cannot
//! be moved between threads, and so come here before they have said a word.

use std::time::Duration;

use super::handshakes::HandshakeStats;
use super::{Handover, Handshakes, ToControl, ToShard};
use crate::model::Time;
use crate::roster::mail::Term;
use crate::shard::{Shard, ShardConfig};
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::operator::ShardRow;

pub struct ShardStats {
    pub row: ShardRow,
    pub handshakes: HandshakeStats,
}

/// Each turn, a driver calls [`start_turn`](Self::start_turn), hands in connections, their
/// [bytes](Endpoint) and the [mail](Self::handle_mail), and calls
/// [`finish_turn`](Self::finish_turn). Then it sends the outbox and each [`poll`](Self::poll).
pub struct ShardCore {
    config: ShardConfig,
    handshakes: Handshakes,
    shard: Shard,
}

impl ShardCore {
    /// It serves nobody until it is sent a term.
    pub fn new(config: ShardConfig, handshakes: Handshakes, now: Time) -> Self {
        Self { config, handshakes, shard: Shard::new(config, Term::default(), now) }
    }

    #[inline]
    pub fn shard(&self) -> &Shard {
        &self.shard
    }

    #[inline]
    pub fn start_turn(&mut self, now: Time) {
        self.shard.set_time(now);
    }

    pub fn connect(&mut self, peer: PeerId, out: &mut Outbox) {
        self.handshakes.start(peer, None, self.shard.time(), out);
    }

    pub fn take_over(&mut self, peer: PeerId, handover: Handover, out: &mut Outbox) {
        out.to(peer).extend(handover.unsent);
        self.shard.handle_bytes(peer, &handover.received, out);
    }

    pub fn handle_mail(&mut self, mail: ToShard, out: &mut Outbox) {
        match mail {
            ToShard::Term(term) => {
                out.abort_all();
                self.handshakes.clear();
                self.shard = Shard::new(self.config, term, self.shard.time());
            }
            ToShard::News(news) => self.shard.handle_news(news, out),
            ToShard::Examine(reply) => {
                let (row, handshakes) = (self.shard.row(), self.handshakes.stats());
                let _ = reply.send(ShardStats { row, handshakes });
            }
        }
    }

    /// Says whether the next turn is due at once. If not, it is at the [`deadline`](Self::deadline).
    #[inline]
    pub fn finish_turn(&mut self, out: &mut Outbox) -> bool {
        self.handshakes.handle_time(self.shard.time(), out);
        self.shard.work(out)
    }

    #[inline]
    pub fn poll(&mut self) -> Option<ToControl> {
        let report = self.shard.poll_report()?;
        Some(ToControl::Report(self.shard.epoch(), self.config.index, report))
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.handshakes.deadline()
    }

    /// Counts time that the driver has spent on requests.
    #[inline]
    pub fn note_busy(&mut self, time: Duration) {
        self.shard.note_busy(time);
    }
}

impl Endpoint for ShardCore {
    #[inline]
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        if !self.handshakes.has(peer) {
            self.shard.handle_bytes(peer, bytes, out);
        } else if let Some(admitted) = self.handshakes.hear(peer, bytes, out) {
            self.shard.handle_bytes(peer, &admitted.received, out);
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        if !self.handshakes.handle_closed(peer) {
            self.shard.handle_closed(peer);
        }
    }
}
