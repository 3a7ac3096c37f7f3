//! Where a connection waits until it has said who it is and, if there are keys, proved it. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use crate::auth::{Challenge, KeyRing, Nonces};
use crate::model::Time;
use crate::model::limits::{HANDSHAKE_TIMEOUT, HANDSHAKES_MAX};
use crate::transport::{Outbox, PeerId};
use crate::wire::{
    Credential, Fault, Hello, Message, Opcode, Rejection, first_frame_bytes, split_frame,
};

/// A stranger must not be able to fill the log.
pub const WARNING_INTERVAL: Duration = Duration::from_secs(10);

struct Visitor {
    from: Option<SocketAddr>,
    arrived: Time,
    /// Not yet parsed.
    bytes: Vec<u8>,
    challenged: Option<(Hello, Challenge)>,
}

/// A connection that may come in.
pub struct Admitted {
    /// What it has asked for.
    pub hello: Hello,
    /// What it has sent, as if there had been no challenge.
    pub opening: Vec<u8>,
}

/// One thread's unfinished handshakes.
#[derive(Default)]
pub struct Lobby {
    keys: Option<KeyRing>,
    nonces: Nonces,
    visitors: BTreeMap<PeerId, Visitor>,
    by_arrival: BTreeSet<(Time, PeerId)>,
    quiet_until: Time,
    failures: u64,
}

/// A lobby's counts, for the metrics.
#[derive(Clone, Copy, Debug)]
pub struct Handshakes {
    /// Connections that are here.
    pub open: usize,
    /// Connections that have left without getting in.
    pub failed: u64,
}

impl Lobby {
    /// With no keys, everyone is who they say.
    pub fn new(keys: Option<KeyRing>, nonces: Nonces) -> Self {
        Self { keys, nonces, ..Self::default() }
    }

    /// Takes a new connection. In a full lobby the one that has dawdled longest makes way.
    pub fn enter(&mut self, peer: PeerId, from: Option<SocketAddr>, now: Time, out: &mut Outbox) {
        if self.visitors.len() >= HANDSHAKES_MAX {
            self.make_room(out);
        }
        self.visitors
            .insert(peer, Visitor { from, arrived: now, bytes: Vec::new(), challenged: None });
        self.by_arrival.insert((now, peer));
    }

    /// Whether a connection is still here.
    #[inline]
    pub fn has(&self, peer: PeerId) -> bool {
        !self.visitors.is_empty() && self.visitors.contains_key(&peer)
    }

    /// See the type.
    pub fn handshakes(&self) -> Handshakes {
        Handshakes { open: self.visitors.len(), failed: self.failures }
    }

    /// Takes the next bytes of a connection that is here.
    pub fn hear(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) -> Option<Admitted> {
        let visitor = self.visitors.get_mut(&peer).expect("the caller has checked");
        visitor.bytes.extend_from_slice(bytes);
        match visitor.advance(self.keys.as_ref(), &mut self.nonces, out.to(peer)) {
            Ok(hello) => {
                let (hello, rest) = (hello?, self.remove(peer)?.bytes);
                let mut opening = Vec::new();
                hello.encode(&mut opening);
                opening.extend(rest);
                Some(Admitted { hello, opening })
            }
            Err(fault) => {
                Rejection::from(fault).encode(out.to(peer));
                self.show_out(peer, out);
                None
            }
        }
    }

    /// Forgets a connection that has ended, and says whether it was here.
    pub fn handle_closed(&mut self, peer: PeerId) -> bool {
        let Some(Visitor { from, arrived, challenged, .. }) = self.remove(peer) else {
            return false;
        };
        self.failures += 1;
        if let Some((hello, _)) = challenged.filter(|_| arrived >= self.quiet_until) {
            self.quiet_until = arrived + WARNING_INTERVAL;
            let (from, key) = (from.map(tracing::field::display), hello.role.scope());
            tracing::warn!(from, %key, "turned away a client that did not prove its key");
        }
        true
    }

    /// Ends the connections whose time is up.
    #[inline]
    pub fn handle_time(&mut self, now: Time, out: &mut Outbox) {
        while self.deadline() <= now {
            self.make_room(out);
        }
    }

    /// When [`handle_time`](Self::handle_time) is next due.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.by_arrival.first().map_or(Time::NEVER, |&(arrived, _)| arrived + HANDSHAKE_TIMEOUT)
    }

    /// Ends the connection that has dawdled longest, and says whether there was one.
    pub fn make_room(&mut self, out: &mut Outbox) -> bool {
        self.by_arrival.first().copied().map(|(_, peer)| self.show_out(peer, out)).is_some()
    }

    /// Forgets everyone, once the caller has ended every connection.
    pub fn clear(&mut self) {
        self.visitors.clear();
        self.by_arrival.clear();
    }

    /// With no rejection, a client simply tries again.
    fn show_out(&mut self, peer: PeerId, out: &mut Outbox) {
        out.close(peer);
        self.handle_closed(peer);
    }

    fn remove(&mut self, peer: PeerId) -> Option<Visitor> {
        let visitor = self.visitors.remove(&peer)?;
        self.by_arrival.remove(&(visitor.arrived, peer));
        Some(visitor)
    }
}

impl Visitor {
    /// Works through its whole frames, and gives its `Hello` once that can be believed.
    fn advance(
        &mut self,
        keys: Option<&KeyRing>,
        nonces: &mut Nonces,
        output: &mut Vec<u8>,
    ) -> Result<Option<Hello>, Fault> {
        loop {
            let first = self.bytes.first().filter(|_| self.challenged.is_none());
            if first.is_some_and(|&opcode| opcode != Opcode::Hello as u8) {
                return Err(Fault::NotHeirlock);
            }
            let size = first_frame_bytes(&self.bytes)?;
            let Some((frame, body)) = split_frame(&mut &self.bytes[..]) else { return Ok(None) };
            let believed = match (keys, &self.challenged) {
                (None, _) => Some(Hello::decode(frame, body)?),
                (Some(keys), None) => {
                    let hello = Hello::decode(frame, body)?;
                    let challenge = Challenge::new(
                        keys,
                        hello.role.scope(),
                        &self.bytes[..size],
                        nonces.draw(),
                    );
                    Credential::Challenge(challenge.bytes()).encode(output);
                    self.challenged = Some((hello, challenge));
                    None
                }
                (Some(_), Some((hello, challenge))) => {
                    let Ok(Credential::Proof(proof)) = Credential::decode(frame, body) else {
                        return Err(Fault::Denied);
                    };
                    Credential::Proof(&challenge.check(proof).ok_or(Fault::Denied)?).encode(output);
                    Some(*hello)
                }
            };
            self.bytes.drain(..size);
            if believed.is_some() {
                return Ok(believed);
            }
        }
    }
}
