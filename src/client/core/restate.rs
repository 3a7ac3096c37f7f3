//! Telling a shard everything again, on a new connection (S4).

use super::Machine;
use super::ledger::{Entry, Key};
use super::link::Link;
use crate::model::Token;
use crate::wire::{Message, Restatement, ShardRequest};

/// A shard does not answer restated holds, so pings among them show that it is alive.
const FRAMES_PER_PING: usize = 4096;

impl Machine {
    pub(super) fn restate(&mut self, shard: usize) {
        let shards = self.shards.len();
        let link = &mut self.shards[shard];
        for lowering in &link.unconfirmed {
            lowering.request().encode(&mut link.output.bytes);
        }
        for &session in &self.unsettled {
            link.send(ShardRequest::Unsettled(session));
        }
        let entries = self.ledger.iter().filter(|(key, _)| key.lock.shard(shards) == shard);
        for (count, (key, entry)) in (1..).zip(entries) {
            restate_entry(link, key, entry);
            if count % FRAMES_PER_PING == 0 {
                link.ping();
            }
        }
        link.send(ShardRequest::Restated);
        link.unanswered += 1;
        self.check_ready();
    }

    /// Drops every shard connection and makes ready for a new server's shards.
    pub(super) fn reroute(&mut self, shards: usize) {
        self.disconnect_shards();
        let seen = self.shards.iter().map(|link| link.seen).max().unwrap_or(Token::new(0));
        let fresh = (0..shards).map(|_| Link { seen, ..Link::new() }).collect();
        let old = std::mem::replace(&mut self.shards, fresh);
        for lowering in old.into_iter().flat_map(|link| link.unconfirmed) {
            self.shards[lowering.key.lock.shard(shards)].unconfirmed.push_back(lowering);
        }
        self.reading = 0;
    }
}

fn restate_entry(link: &mut Link, key: Key, entry: &Entry) {
    let mut ask = entry.pending.map(|pending| pending.ask);
    if let Some(hold) = entry.hold {
        link.send(ShardRequest::Restate(Restatement {
            lock: key.lock,
            mode: hold.mode,
            token: hold.token,
            inherited_from: key.from,
            settled: hold.settled && key.from.is_some(),
            ask: ask.take_if(|_| key.from.is_none()),
        }));
    }
    if let Some(ask) = ask {
        link.send(key.request(ask));
    }
}
