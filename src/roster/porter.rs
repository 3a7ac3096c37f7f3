//! Reads each new connection's `Hello` and sends it on to the roster or to a shard. No I/O.

use std::collections::BTreeMap;

use super::Roster;
use crate::endpoint::{Endpoint, Outbox, PeerId};
use crate::model::Time;
use crate::model::limits::{HANDSHAKE_TIMEOUT, HANDSHAKES_MAX};
use crate::wire::{Fault, Message, Rejection, Route};

struct Visitor {
    bytes: Vec<u8>,
    give_up_at: Time,
}

/// The roster, behind a door. Connections for the roster pass straight through once they are in.
pub struct Porter {
    /// The roster behind it.
    pub roster: Roster,
    shards: usize,
    lobby: BTreeMap<PeerId, Visitor>,
    /// Visitors whose `Hello` names a shard.
    leaving: BTreeMap<PeerId, usize>,
}

impl Porter {
    /// A porter for a server with this many shards.
    pub fn new(roster: Roster, shards: usize) -> Self {
        Self { roster, shards, lobby: BTreeMap::new(), leaving: BTreeMap::new() }
    }

    /// Takes a new connection. In a full lobby the one that has dawdled longest makes way.
    pub fn handle_accepted(&mut self, peer: PeerId, now: Time, out: &mut Outbox) {
        if self.lobby.len() >= HANDSHAKES_MAX
            && let Some((&slowest, _)) = self.lobby.iter().min_by_key(|(_, it)| it.give_up_at)
        {
            self.show_out(slowest, out);
        }
        self.lobby.insert(peer, Visitor { bytes: Vec::new(), give_up_at: now + HANDSHAKE_TIMEOUT });
    }

    /// A connection to hand to a shard, with the bytes read from it.
    pub fn poll_handover(&mut self) -> Option<(PeerId, usize, Vec<u8>)> {
        let (peer, shard) = self.leaving.pop_first()?;
        Some((peer, shard, self.lobby.remove(&peer).expect("it leaves from the lobby").bytes))
    }

    /// Runs the timers, the roster's too.
    pub fn handle_time(&mut self, now: Time, out: &mut Outbox) {
        let overdue = self.lobby.iter().filter(|(_, visitor)| visitor.give_up_at <= now);
        for peer in overdue.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            self.show_out(peer, out);
        }
        self.roster.handle_time(now, out);
    }

    /// When [`handle_time`](Self::handle_time) is next due.
    pub fn deadline(&self) -> Time {
        self.lobby
            .values()
            .map(|visitor| visitor.give_up_at)
            .fold(self.roster.deadline(), Time::min)
    }

    fn reject(&mut self, peer: PeerId, fault: Fault, out: &mut Outbox) {
        Rejection::from(fault).encode(out.to(peer));
        self.show_out(peer, out);
    }

    /// With no rejection, the client simply tries again.
    fn show_out(&mut self, peer: PeerId, out: &mut Outbox) {
        out.close(peer);
        self.handle_closed(peer);
    }
}

impl Endpoint for Porter {
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        let Some(visitor) = self.lobby.get_mut(&peer) else {
            return self.roster.handle_bytes(peer, bytes, out);
        };
        visitor.bytes.extend_from_slice(bytes);
        match Route::of_opening(&visitor.bytes) {
            Ok(None) => {}
            Ok(Some(Route::Control)) => {
                let opening = std::mem::take(&mut visitor.bytes);
                self.lobby.remove(&peer);
                self.roster.handle_bytes(peer, &opening, out);
            }
            Ok(Some(Route::Shard(shard))) if shard < self.shards => {
                _ = self.leaving.insert(peer, shard)
            }
            // Its sender may have counted the shards of an earlier server.
            Ok(Some(Route::Shard(_))) => self.reject(peer, Fault::WrongEpoch, out),
            Err(fault) => self.reject(peer, fault, out),
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        self.leaving.remove(&peer);
        if self.lobby.remove(&peer).is_none() {
            self.roster.handle_closed(peer);
        }
    }
}
