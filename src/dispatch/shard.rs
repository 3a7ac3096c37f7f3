//! A shard thread's core: one term's shard, behind the handshakes of the connections that cannot
//! be moved between threads, and so come here before they have said a word.

use std::collections::VecDeque;
use std::time::Duration;

use super::handshakes::HandshakeStats;
use super::replicas::Replicas;
use super::{Handover, Handshakes, ToControl, ToShard};
use crate::model::{Origin, Time};
use crate::replica::saved::Piece;
use crate::replica::table_bytes_max;
use crate::roster::mail::Term;
use crate::shard::{Shard, ShardConfig};
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::Hello;
use crate::wire::operator::{ShardRow, WaitRow};

pub struct ShardStats {
    pub row: ShardRow,
    pub oldest_wait: Duration,
    pub waits: Vec<WaitRow>,
    pub handshakes: HandshakeStats,
    /// What this thread has of another server's table.
    pub replica_bytes: usize,
    /// What all threads together may have, for a takeover to use it.
    pub table_bytes_max: usize,
}

/// Each turn, a driver calls [`start_turn`](Self::start_turn), hands in connections, their
/// [bytes](Endpoint) and the [mail](Self::handle_mail), and calls
/// [`finish_turn`](Self::finish_turn). Then it sends the outbox and each [`poll`](Self::poll).
pub struct ShardCore {
    config: ShardConfig,
    handshakes: Handshakes,
    shard: Shard,
    replicas: Replicas,
    /// For control, beside the shard's reports.
    answers: VecDeque<ToControl>,
}

impl ShardCore {
    /// It serves nobody until it is sent a term.
    pub fn new(config: ShardConfig, handshakes: Handshakes, now: Time) -> Self {
        let replicas =
            Replicas::new(table_bytes_max(config.quota.bytes.saturating_mul(config.shards)));
        let shard = Shard::new(config, Term::default(), now);
        Self { config, handshakes, shard, replicas, answers: VecDeque::new() }
    }

    #[inline]
    pub fn shard(&self) -> &Shard {
        &self.shard
    }

    #[inline]
    pub fn start_turn(&mut self, now: Time) {
        self.shard.set_time(now);
    }

    pub fn connect(&mut self, peer: PeerId, from: Option<Origin>, out: &mut Outbox) {
        self.handshakes.start(peer, from, self.shard.time(), out);
    }

    /// Takes a connection that has been dialed.
    pub fn follow(&mut self, peer: PeerId, hello: Hello, out: &mut Outbox) {
        self.replicas.follow(peer, hello, &mut self.handshakes, out);
    }

    /// Ends the term, and hands out its locks (R6).
    pub fn save(&mut self, keep: impl FnMut(Piece), out: &mut Outbox) {
        self.shard.save(keep);
        self.handle_mail(ToShard::Term(Term::default()), out);
    }

    /// While it rises, spinning pays.
    #[inline]
    pub fn requests(&self) -> u64 {
        self.shard.requests() + self.replicas.reads
    }

    pub fn take_over(&mut self, peer: PeerId, handover: Handover, out: &mut Outbox) {
        out.to(peer).extend(handover.unsent);
        self.shard.note_origin(peer, handover.from);
        self.shard.handle_bytes(peer, &handover.received, out);
    }

    pub fn handle_mail(&mut self, mail: ToShard, out: &mut Outbox) {
        match mail {
            ToShard::Term(term) => {
                self.replicas.stop(out);
                out.abort_all();
                self.handshakes.clear();
                self.shard = Shard::new(self.config, term, self.shard.time());
            }
            ToShard::News(news) => self.shard.handle_news(news, out),
            ToShard::StopFollowing(life) => {
                self.answers.push_back(ToControl::Replicas(life, self.replicas.stop(out)));
            }
            ToShard::Examine(reply, is_scrape) => {
                let (row, handshakes) = (self.shard.row(), self.handshakes.stats());
                let (replica_bytes, table_bytes_max) =
                    (self.replicas.bytes(), self.replicas.table_bytes_max);
                let queues = is_scrape.then(|| (self.shard.oldest_wait(), self.shard.waits().rows));
                let (oldest_wait, waits) = queues.unwrap_or_default();
                let _ = reply.send(ShardStats {
                    row,
                    oldest_wait,
                    waits,
                    handshakes,
                    replica_bytes,
                    table_bytes_max,
                });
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
        let Some(report) = self.shard.poll_report() else { return self.answers.pop_front() };
        Some(ToControl::Report(self.shard.epoch(), self.config.index, report))
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.handshakes.deadline().min(self.shard.deadline())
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
        if self.replicas.handle_bytes(peer, bytes, out) {
            return;
        }
        if !self.handshakes.has(peer) {
            self.shard.handle_bytes(peer, bytes, out);
        } else if let Some(admitted) = self.handshakes.hear(peer, bytes, out) {
            self.shard.note_origin(peer, admitted.operator_origin());
            self.shard.handle_bytes(peer, &admitted.received, out);
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        if !self.handshakes.handle_closed(peer) && !self.replicas.handle_closed(peer) {
            self.shard.handle_closed(peer);
        }
    }
}
