//! Telling the shard a lock's ranges again, on a new connection (X7).

use crate::client::Error;
use crate::client::core::lane::Lane;
use crate::client::core::lane::ledger::{Hold, HoldKey};
use crate::client::core::lane::restate::SLICE_ENTRIES;
use crate::model::{ByteRange, ModeSet};
use crate::wire::{Ranged, Restatement, ShardRequest};

impl Lane {
    /// Ranges that were asked for before the session knew its server cannot be had from this one.
    pub(in crate::client::core::lane) fn note_whether_ranges_are_taken(&mut self, are_taken: bool) {
        self.ranges.are_refused = !are_taken;
        if !are_taken && self.ranges.size > 0 {
            self.standing.end(Error::Unsupported);
            self.calls = true;
        }
    }

    pub fn check_ranges_are_taken(&self) -> Result<(), Error> {
        if self.ranges.are_refused { Err(Error::Unsupported) } else { Ok(()) }
    }

    /// All of its holds and then its requests, unless that has been done. Returns how many.
    pub(in crate::client::core::lane) fn restate_ranges(&mut self, key: HoldKey) -> usize {
        let unstated = self.ranges.update(key, |entry| {
            let is_due =
                std::mem::replace(&mut entry.stated_on, self.connection) != self.connection;
            is_due.then(|| {
                // The shard repeats the recalls for which a request still waits.
                let unawaited = |hold: &Hold| Hold { awaited: ModeSet::EMPTY, ..*hold };
                entry.holds.update(ByteRange::WHOLE, |_, hold| hold.map(unawaited));
                let holds = Vec::from_iter(entry.holds.iter().map(|(run, &hold)| (run, hold)));
                (holds, Vec::from_iter(entry.requests.iter().map(|(_, &request)| request)))
            })
        });
        let Some((holds, requests)) = unstated else { return 0 };
        for (index, slice) in holds.chunks(SLICE_ENTRIES).enumerate() {
            if index > 0 {
                self.ping(ShardRequest::Ping);
            }
            for &(range, Hold { mode, token, settled, .. }) in slice {
                let (HoldKey { lock, from: inherited_from }, ask) = (key, None);
                let settled = settled && inherited_from.is_some();
                let said = Restatement { lock, mode, token, inherited_from, settled, ask };
                self.link.send(Ranged::new(range, ShardRequest::Restate(said)));
            }
        }
        requests.iter().for_each(|&request| self.send_range_request(key, request));
        holds.len() + requests.len()
    }
}
