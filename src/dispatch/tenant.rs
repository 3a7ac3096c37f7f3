//! One space on a shard's thread: its shard for a term, or its replicas of another server's.

use std::time::Duration;

use super::replicas::Replicas;
use super::{Handshakes, ToControl};
use crate::model::{Life, SpaceName, SpaceSettings, Time};
use crate::replica::table_bytes_max;
use crate::roster::mail::Term;
use crate::shard::{Shard, ShardConfig};
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::Hello;
use crate::wire::operator::{ShardRow, WaitRow};

pub struct TenantStats {
    pub row: ShardRow,
    pub oldest_wait: Duration,
    pub waits: Vec<WaitRow>,
    /// What this thread has of another server's table.
    pub replica_bytes: usize,
    /// What all threads together may have, for a takeover to use it.
    pub table_bytes_max: usize,
}

pub struct Tenant {
    space: SpaceName,
    config: ShardConfig,
    pub shard: Shard,
    replicas: Replicas,
    /// Its requests when they were last counted.
    counted: u64,
}

impl Tenant {
    /// It serves nobody until it is given a term.
    pub fn new(space: SpaceName, config: ShardConfig, now: Time) -> Self {
        let (shard, replicas) =
            (Shard::new(config, Term::default(), now), Replicas::new(replica_limit(space, config)));
        Self { space, config, shard, replicas, counted: 0 }
    }

    pub fn revise(&mut self, settings: SpaceSettings) {
        self.config = self.config.with(settings);
        self.replicas.table_bytes_max = replica_limit(self.space, self.config);
        self.shard.revise(settings);
    }

    pub fn begin_term(&mut self, term: Term, out: &mut Outbox) {
        self.replicas.stop(out);
        out.abort_all();
        self.shard = Shard::new(self.config, term, self.shard.time());
        self.counted = self.replicas.reads;
    }

    pub fn follow(
        &mut self,
        peer: PeerId,
        hello: Hello,
        handshakes: &mut Handshakes,
        out: &mut Outbox,
    ) {
        self.replicas.follow(peer, hello, handshakes, out);
    }

    pub fn stop_following(&mut self, life: Life, out: &mut Outbox) -> ToControl {
        ToControl::Replicas(life, self.replicas.stop(out))
    }

    /// Those since the last call. Probes do not count.
    #[inline]
    pub fn take_requests(&mut self) -> u64 {
        let total = self.shard.requests() + self.replicas.reads;
        total - std::mem::replace(&mut self.counted, total)
    }

    #[inline]
    pub fn poll(&mut self) -> Option<ToControl> {
        let report = self.shard.poll_report()?;
        Some(ToControl::Report(self.shard.epoch(), self.config.index, report))
    }

    /// Only a scrape of the metrics needs a look into the queues.
    pub fn stats(&mut self, is_scrape: bool) -> TenantStats {
        let queues = is_scrape.then(|| (self.shard.oldest_wait(), self.shard.waits().rows));
        let (oldest_wait, waits) = queues.unwrap_or_default();
        let (replica_bytes, table_bytes_max) =
            (self.replicas.bytes(), self.replicas.table_bytes_max);
        TenantStats { row: self.shard.row(), oldest_wait, waits, replica_bytes, table_bytes_max }
    }
}

fn replica_limit(space: SpaceName, config: ShardConfig) -> usize {
    table_bytes_max(space, config.quota.bytes.saturating_mul(config.shards))
}

impl Endpoint for Tenant {
    #[inline]
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        if !self.replicas.handle_bytes(peer, bytes, out) {
            self.shard.handle_bytes(peer, bytes, out);
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        if !self.replicas.handle_closed(peer) {
            self.shard.handle_closed(peer);
        }
    }
}
