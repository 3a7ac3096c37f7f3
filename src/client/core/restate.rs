//! Telling the server everything again, on a new connection (S4).

use super::ledger::{Entry, HoldKey};
use super::link::{Link, Unconfirmed};
use super::{Machine, Phase};
use crate::wire::{ControlRequest, Features, Lowering, Restatement, Route, ShardRequest};

/// A shard does not answer restated holds, so pings among them show that it is alive.
const FRAMES_PER_PING: usize = 4096;

impl Machine {
    pub(super) fn restate(&mut self, shard: usize) {
        let shards = self.routes.shards().len();
        let link = &mut self.routes[Route::Shard(shard)];
        let unconfirmed = std::mem::take(&mut link.unconfirmed);
        for &Unconfirmed { key, token, keep, settled, ref value, .. } in &unconfirmed {
            let (lock, value) = (key.lock, value.as_deref());
            let lowering = Lowering { lock, token, keep, settled, confirm: true, value };
            link.send(ShardRequest::Lower(lowering));
        }
        link.unconfirmed = unconfirmed;
        for &session in &self.unsettled {
            link.send(ShardRequest::Unsettled(session));
        }
        let entries = self.ledger.iter().filter(|(key, _)| key.lock.shard(shards) == shard);
        for (count, (key, entry)) in (1..).zip(entries) {
            restate_entry(link, key, entry);
            if count % FRAMES_PER_PING == 0 {
                link.ping(ShardRequest::Ping);
            }
        }
        link.ping(ShardRequest::Restated);
        self.check_ready();
    }

    pub(super) fn restate_to_control(&mut self, features: Features) {
        // Ahead of the heartbeat, so that a server with an old record renews nothing (R8).
        if features.contains(Features::HISTORY) && self.backup_change.is_none() {
            self.routes[Route::Control].send(ControlRequest::HasBackup(self.backup));
        }
        self.routes[Route::Control].probe(self.now);
        if let Some(backup) = self.backup_change {
            self.routes[Route::Control].send(ControlRequest::SetBackup(backup));
        }
        self.verdicts.mark_unsent();
        self.send_verdicts();
        match self.phase {
            Phase::Closing => self.routes[Route::Control].send(ControlRequest::Close),
            Phase::Abandoning => self.routes[Route::Control].send(ControlRequest::Abandon),
            _ => {}
        }
    }
}

fn restate_entry(link: &mut Link, key: HoldKey, entry: &Entry) {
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
