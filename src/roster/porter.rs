//! Reads each new connection's `Hello` and sends it on to the roster, to a shard or, from a
//! standby, to another server. No I/O.

use std::collections::BTreeMap;

use super::Roster;
use crate::endpoint::{Endpoint, Outbox, PeerId};
use crate::model::Time;
use crate::model::limits::{HANDSHAKE_TIMEOUT, HANDSHAKES_MAX};
use crate::wire::{Fault, Message, Redirect, Rejection, Route};

struct Visitor {
    bytes: Vec<u8>,
    give_up_at: Time,
}

/// The roster, behind a door. Connections for the roster pass straight through once they are in.
pub struct Porter {
    /// The roster behind it, while the server is the active one.
    pub roster: Option<Roster>,
    /// When it stops being that, unless its lease in etcd is renewed first.
    pub term_ends: Time,
    /// What visitors are told otherwise.
    redirect: Redirect,
    shards: usize,
    lobby: BTreeMap<PeerId, Visitor>,
    /// Visitors whose `Hello` names a shard.
    leaving: BTreeMap<PeerId, usize>,
}

impl Porter {
    /// A porter for a standby with this many shards.
    pub fn new(shards: usize) -> Self {
        let (redirect, lobby, leaving) = Default::default();
        Self { roster: None, term_ends: Time::NEVER, redirect, shards, lobby, leaving }
    }

    /// Starts letting visitors in.
    pub fn take_office(&mut self, roster: Roster, term_ends: Time) {
        (self.roster, self.term_ends) = (Some(roster), term_ends);
    }

    /// Sends everyone on from now. If there was a roster, all of its connections end, and what it
    /// has said in this turn is unsaid.
    pub fn stand_by(&mut self, redirect: Redirect, out: &mut Outbox) {
        self.redirect = redirect;
        if self.roster.take().is_some() {
            out.abort_all();
            self.lobby.clear();
            self.leaving.clear();
        }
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

    /// Runs the timers, the roster's too. Call it with a time read after the turn's input and
    /// before sending: a heartbeat is answered only if it arrived within the term (R5).
    pub fn handle_time(&mut self, now: Time, out: &mut Outbox) {
        if let Some(roster) = self.roster.as_ref().filter(|_| now >= self.term_ends) {
            self.stand_by(Redirect { epoch: roster.epoch, ..Redirect::default() }, out);
        }
        let overdue = self.lobby.iter().filter(|(_, visitor)| visitor.give_up_at <= now);
        for peer in overdue.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            self.show_out(peer, out);
        }
        self.roster.iter_mut().for_each(|roster| roster.handle_time(now, out));
    }

    /// When [`handle_time`](Self::handle_time) is next due.
    pub fn deadline(&self) -> Time {
        let own = self.roster.as_ref().map_or(Time::NEVER, |it| it.deadline().min(self.term_ends));
        self.lobby.values().map(|visitor| visitor.give_up_at).fold(own, Time::min)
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
            let roster = self.roster.as_mut().expect("a standby lets nobody in");
            return roster.handle_bytes(peer, bytes, out);
        };
        visitor.bytes.extend_from_slice(bytes);
        match (Route::of_opening(&visitor.bytes), &mut self.roster) {
            (Ok(None), _) => {}
            (Ok(Some(_)), None) => {
                self.redirect.encode(out.to(peer));
                self.show_out(peer, out);
            }
            (Ok(Some(Route::Control)), Some(roster)) => {
                let opening = std::mem::take(&mut visitor.bytes);
                self.lobby.remove(&peer);
                roster.handle_bytes(peer, &opening, out);
            }
            (Ok(Some(Route::Shard(shard))), _) if shard < self.shards => {
                _ = self.leaving.insert(peer, shard)
            }
            // Its sender may have counted the shards of an earlier server.
            (Ok(Some(Route::Shard(_))), _) => self.reject(peer, Fault::WrongEpoch, out),
            (Err(fault), _) => self.reject(peer, fault, out),
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        self.leaving.remove(&peer);
        if self.lobby.remove(&peer).is_none() {
            self.roster.iter_mut().for_each(|roster| roster.handle_closed(peer));
        }
    }
}
