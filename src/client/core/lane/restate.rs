//! Telling the shard everything again, on a new connection (S4).
//!
//! That goes in slices, while the host goes on. So an entry is restated ahead of its turn when it
//! is about to change, and from then on it is as if the connection had never broken.

use super::ledger::{Entry, HoldKey, Walk};
use super::{Lane, RangeWalk, Unconfirmed};
use crate::model::{ModeSet, Time};
use crate::wire::{Features, Lowering, Ranged, Restatement, ShardRequest};

/// A shard does not answer restated holds, so a ping after each slice shows that it is alive.
pub(super) const SLICE_ENTRIES: usize = 4096;

impl Lane {
    pub(in crate::client::core) fn start_restating(&mut self, features: Features, now: Time) {
        self.link.bring_up(now);
        self.connection += 1;
        for &Unconfirmed { key, range, token, keep, settled, ref value, .. } in &self.unconfirmed {
            let (lock, value) = (key.lock, value.as_deref());
            let lowering = Lowering { lock, token, keep, settled, confirm: true, value };
            self.link.send(Ranged::new(range, ShardRequest::Lower(lowering)));
        }
        self.unsettled.iter().for_each(|&session| self.link.send(ShardRequest::Unsettled(session)));
        self.restate_remarks(features.contains(Features::MEMBERS));
        self.note_whether_ranges_are_taken(features.contains(Features::RANGES));
        self.restating = Some((Walk::ALL, RangeWalk::ALL));
    }

    #[inline]
    pub(super) fn may_restate_more(&self) -> bool {
        self.restating.is_some() && self.has_room_to_send()
    }

    pub(super) fn restate_slice(&mut self) {
        let Some((mut walk, mut range_walk)) = self.restating.filter(|_| self.has_room_to_send())
        else {
            return;
        };
        let mut entries = 0;
        while entries < SLICE_ENTRIES {
            if let Some(key) = walk.next(&self.ledger) {
                self.restate(key);
            } else if let Some(key) = range_walk.next(&self.ranges) {
                entries += self.restate_ranges(key);
            } else {
                self.restating = None;
                return self.ping(ShardRequest::Restated);
            }
            entries += 1;
        }
        self.restating = Some((walk, range_walk));
        self.ping(ShardRequest::Ping);
    }

    #[inline(always)]
    pub(super) fn restate_before_changing(&mut self, key: HoldKey) {
        if self.restating.is_some() {
            self.restate(key);
        }
    }

    fn restate(&mut self, key: HoldKey) {
        let unstated = self.ledger.update(key, |entry| {
            let is_due =
                std::mem::replace(&mut entry.stated_on, self.connection) != self.connection;
            // The shard repeats the recalls for which a request still waits.
            entry.hold.iter_mut().filter(|_| is_due).for_each(|it| it.awaited = ModeSet::EMPTY);
            is_due.then_some(*entry)
        });
        let Some(Entry { hold, pending, .. }) = unstated else { return };
        let mut ask = pending.map(|pending| pending.ask);
        if let Some(hold) = hold {
            self.link.send(ShardRequest::Restate(Restatement {
                lock: key.lock,
                mode: hold.mode,
                token: hold.token,
                inherited_from: key.from,
                settled: hold.settled && key.from.is_some(),
                ask: ask.take_if(|_| key.from.is_none()),
            }));
        }
        if let Some(ask) = ask {
            self.link.send(key.request(ask));
        }
    }
}
