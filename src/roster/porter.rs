//! Sends each connection that has got through the lobby on to the roster, to a shard or, from a
//! standby, to another server. No I/O.

use std::collections::BTreeMap;

use super::Roster;
use crate::lobby::{Admitted, Lobby};
use crate::model::Time;
use crate::transport::{Endpoint, Outbox, PeerId};
use crate::wire::{Fault, Message, Redirect, Rejection, Route};

/// The roster, behind a door. Connections for the roster pass straight through once they are in.
pub struct Porter {
    /// Where new connections go.
    pub lobby: Lobby,
    /// The roster behind it, while the server is the active one.
    pub roster: Option<Roster>,
    /// When it stops being that, unless its lease in etcd is renewed first.
    pub term_ends: Time,
    /// What visitors are told otherwise.
    redirect: Redirect,
    shards: usize,
    /// Visitors whose `Hello` names a shard, with what they have sent.
    leaving: BTreeMap<PeerId, (usize, Vec<u8>)>,
}

impl Porter {
    /// A porter for a standby with this many shards.
    pub fn new(shards: usize, lobby: Lobby) -> Self {
        let (redirect, leaving) = Default::default();
        Self { lobby, roster: None, term_ends: Time::NEVER, redirect, shards, leaving }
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

    /// What visitors are told while there is no roster.
    pub fn redirect(&self) -> &Redirect {
        &self.redirect
    }

    /// A connection to hand to a shard, with the bytes read from it.
    pub fn poll_handover(&mut self) -> Option<(PeerId, usize, Vec<u8>)> {
        self.leaving.pop_first().map(|(peer, (shard, opening))| (peer, shard, opening))
    }

    /// Runs the timers, the roster's too. Call it with a time read after the turn's input and
    /// before sending: a heartbeat is answered only if it arrived within the term (R5).
    pub fn handle_time(&mut self, now: Time, out: &mut Outbox) {
        if let Some(roster) = self.roster.as_ref().filter(|_| now >= self.term_ends) {
            self.stand_by(Redirect { epoch: roster.epoch, ..Redirect::default() }, out);
        }
        self.lobby.handle_time(now, out);
        self.roster.iter_mut().for_each(|roster| roster.handle_time(now, out));
    }

    /// When [`handle_time`](Self::handle_time) is next due.
    pub fn deadline(&self) -> Time {
        let own = self.roster.as_ref().map_or(Time::NEVER, |it| it.deadline().min(self.term_ends));
        own.min(self.lobby.deadline())
    }

    fn direct(&mut self, peer: PeerId, Admitted { hello, opening }: Admitted, out: &mut Outbox) {
        match (hello.route, &mut self.roster) {
            (Route::Control, Some(roster)) => return roster.handle_bytes(peer, &opening, out),
            (Route::Shard(shard), Some(_)) if shard < self.shards => {
                self.leaving.insert(peer, (shard, opening));
                return;
            }
            // Its sender may have counted the shards of an earlier server.
            (Route::Shard(_), Some(_)) => Rejection::from(Fault::WrongEpoch).encode(out.to(peer)),
            (_, None) => self.redirect.encode(out.to(peer)),
        }
        out.close(peer);
    }
}

impl Endpoint for Porter {
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        if self.lobby.has(peer) {
            if let Some(admitted) = self.lobby.hear(peer, bytes, out) {
                self.direct(peer, admitted, out);
            }
        } else if let Some((_, opening)) = self.leaving.get_mut(&peer) {
            opening.extend_from_slice(bytes);
        } else {
            self.roster.as_mut().expect("a standby lets nobody in").handle_bytes(peer, bytes, out);
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        if !self.lobby.handle_closed(peer) && self.leaving.remove(&peer).is_none() {
            self.roster.iter_mut().for_each(|roster| roster.handle_closed(peer));
        }
    }
}
