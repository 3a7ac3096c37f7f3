//! Connections that have yet to say who they are and, if there are keys, to prove it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::auth::{Binding, Challenge, Encryption, KeyRing, Nonces, Tunnel};
use crate::model::limits::{HANDSHAKE_TIMEOUT, HANDSHAKES_MAX, TLS_HANDSHAKE_BYTES_MAX};
use crate::model::{Origin, Time};
use crate::transport::{Outbox, PeerId};
use crate::wire::{
    Credential, Fault, Features, Greeting, Hello, Message, Opcode, Rejection, Role,
    first_frame_bytes, split_frame,
};

/// A stranger must not be able to fill the log.
pub const WARNING_INTERVAL: Duration = Duration::from_secs(10);

struct Handshake {
    from: Option<Origin>,
    arrived: Time,
    /// Not yet parsed.
    bytes: Vec<u8>,
    challenged: Option<(Hello, Challenge)>,
    /// From the challenge on, if that has accepted TLS.
    securing: Option<Securing>,
}

#[derive(Default)]
struct Securing {
    /// Made once there is something to open.
    tunnel: Option<Box<Tunnel>>,
    /// Not yet opened.
    wire: Vec<u8>,
    opened_bytes: usize,
}

/// A connection that may come in.
pub struct Admitted {
    pub hello: Hello,
    pub from: Option<Origin>,
    /// What it has sent, as if there had been no challenge.
    pub received: Vec<u8>,
}

impl Admitted {
    /// A shard logs only where orders come from.
    pub fn operator_origin(&self) -> Option<Origin> {
        self.from.filter(|_| self.hello.role == Role::Operator)
    }
}

/// One thread's unfinished handshakes.
#[derive(Default)]
pub struct Handshakes {
    keys: Option<KeyRing>,
    nonces: Nonces,
    open: BTreeMap<PeerId, Handshake>,
    by_arrival: BTreeSet<(Time, PeerId)>,
    /// Those that wait for their key exchange. That takes as long as hundreds of requests, and any
    /// stranger can ask for it, so there is one to a turn.
    exchanges: BTreeSet<(Time, PeerId)>,
    /// By the warning.
    quiet_until: BTreeMap<&'static str, Time>,
    failed: u64,
    refused: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct HandshakeStats {
    pub open: usize,
    /// Connections that have ended without getting in.
    pub failed: u64,
    /// Connections that there was no descriptor for.
    pub refused: u64,
}

impl Handshakes {
    /// With no keys, everyone is who they say.
    pub fn new(keys: Option<KeyRing>, nonces: Nonces) -> Self {
        Self { keys, nonces, ..Self::default() }
    }

    /// Takes a new connection. If there are too many, the oldest makes way.
    pub fn start(&mut self, peer: PeerId, from: Option<Origin>, now: Time, out: &mut Outbox) {
        if self.open.len() >= HANDSHAKES_MAX {
            self.make_room(out);
        }
        let (bytes, challenged, securing) = Default::default();
        self.open.insert(peer, Handshake { from, arrived: now, bytes, challenged, securing });
        self.by_arrival.insert((now, peer));
    }

    #[inline]
    pub fn has(&self, peer: PeerId) -> bool {
        !self.open.is_empty() && self.open.contains_key(&peer)
    }

    /// Opens a handshake with another server, which has the same keys.
    pub fn greet(&mut self, hello: Hello, output: &mut Vec<u8>) -> Greeting {
        Greeting::open(hello, self.keys.clone(), &mut self.nonces, output)
    }

    /// A number that nobody can guess.
    pub fn draw(&mut self) -> u64 {
        u64::from_le_bytes(*self.nonces.draw().first_chunk().expect("a nonce is longer"))
    }

    pub fn stats(&self) -> HandshakeStats {
        HandshakeStats { open: self.open.len(), failed: self.failed, refused: self.refused }
    }

    pub fn hear(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) -> Option<Admitted> {
        let handshake = self.open.get_mut(&peer).expect("the caller has checked");
        let unread = handshake.securing.as_mut().map_or(&mut handshake.bytes, |it| &mut it.wire);
        unread.extend_from_slice(bytes);
        self.advance(peer, false, out)
    }

    fn advance(&mut self, peer: PeerId, may_exchange: bool, out: &mut Outbox) -> Option<Admitted> {
        let handshake = self.open.get_mut(&peer)?;
        let mut answer = Vec::new();
        let outcome = handshake
            .advance(self.keys.as_ref(), &mut self.nonces, may_exchange, &mut answer)
            .inspect_err(|&fault| Rejection::from(fault).encode(&mut answer));
        match handshake.securing.as_mut().and_then(|it| it.tunnel.as_mut()) {
            Some(tunnel) => tunnel.seal(&answer, out.to(peer)),
            None => out.to(peer).extend(answer),
        }
        match outcome {
            Ok(None) => {
                if handshake.securing.as_ref().is_some_and(|it| !it.wire.is_empty()) {
                    self.exchanges.insert((handshake.arrived, peer));
                }
                None
            }
            Ok(Some(mut hello)) => {
                let Handshake { from, bytes: rest, securing, .. } = self.remove(peer)?;
                out.encrypt(peer, securing.and_then(|it| it.tunnel));
                hello.features.remove(Features::ENCRYPTION);
                let mut received = Vec::new();
                hello.encode(&mut received);
                received.extend(rest);
                Some(Admitted { hello, from, received })
            }
            Err(fault) => {
                out.close(peer);
                let handshake = self.remove(peer)?;
                let warning = match fault {
                    Fault::Unencrypted => "turned away a client that does not encrypt",
                    _ => "turned away a client that did not prove its key",
                };
                self.note_failure(handshake, warning);
                None
            }
        }
    }

    /// Forgets a connection that has ended, and says whether it was one of these.
    pub fn handle_closed(&mut self, peer: PeerId) -> bool {
        let Some(handshake) = self.remove(peer) else { return false };
        self.note_departure(handshake);
        true
    }

    /// A session that ends, or is evicted, drops the connections that it is making. It has had a key,
    /// and says so itself if that is no longer taken.
    fn note_departure(&mut self, handshake: Handshake) {
        let has_joined =
            |hello: &Hello| matches!(hello.role, Role::Lookout { .. } | Role::Attach { .. });
        let is_plaintext = self.keys.as_ref().is_some_and(|it| it.encryption == Encryption::Off);
        let warning = match &handshake.challenged {
            Some((hello, _)) if has_joined(hello) => return,
            Some((hello, _)) if is_plaintext && hello.features.contains(Features::ENCRYPTION) => {
                "a client left at the challenge; it may require encryption, which --plaintext turns off, or lack its key"
            }
            _ => "a client left when it was asked for its key; it may lack that",
        };
        self.note_failure(handshake, warning);
    }

    fn note_failure(
        &mut self,
        Handshake { from, arrived, challenged, .. }: Handshake,
        what: &'static str,
    ) {
        self.failed += 1;
        let Some((hello, _)) = challenged else { return };
        let quiet_until = self.quiet_until.entry(what).or_default();
        if arrived >= *quiet_until {
            *quiet_until = arrived + WARNING_INTERVAL;
            let (from, key) = (from.map(tracing::field::display), hello.role.scope());
            let _span = super::span_of(hello.space).entered();
            tracing::warn!(from, %key, "{what}");
        }
    }

    /// Call it once in each turn.
    #[inline]
    pub fn handle_time(&mut self, now: Time, out: &mut Outbox) {
        while self.expiry() <= now {
            self.make_room(out);
        }
        // The newest, or with a long queue each would be answered just as its client gives up.
        if let Some((_, peer)) = self.exchanges.pop_last() {
            // No proof can have come before the answer to this.
            let admitted = self.advance(peer, true, out);
            debug_assert!(admitted.is_none());
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        if self.exchanges.is_empty() { self.expiry() } else { Time(0) }
    }

    #[inline]
    fn expiry(&self) -> Time {
        self.by_arrival.first().map_or(Time::NEVER, |&(arrived, _)| arrived + HANDSHAKE_TIMEOUT)
    }

    /// What to tell a connection that there is no descriptor for. If another can make way, that
    /// is nothing, and so it tries again.
    pub fn refuse(&mut self, out: &mut Outbox) -> Vec<u8> {
        self.refused += 1;
        let mut answer = Vec::new();
        if !self.make_room(out) {
            Rejection::from(Fault::Limit).encode(&mut answer);
        }
        answer
    }

    /// Ends the oldest handshake, and says whether there was one.
    fn make_room(&mut self, out: &mut Outbox) -> bool {
        self.by_arrival.first().copied().map(|(_, peer)| self.close(peer, out)).is_some()
    }

    /// With no rejection, a client simply tries again.
    fn close(&mut self, peer: PeerId, out: &mut Outbox) {
        out.close(peer);
        let handshake = self.remove(peer).expect("only an open one is closed");
        self.note_departure(handshake);
    }

    fn remove(&mut self, peer: PeerId) -> Option<Handshake> {
        let handshake = self.open.remove(&peer)?;
        self.by_arrival.remove(&(handshake.arrived, peer));
        self.exchanges.remove(&(handshake.arrived, peer));
        Some(handshake)
    }
}

impl Handshake {
    /// Works through its whole frames, and gives its `Hello` once that can be believed.
    fn advance(
        &mut self,
        keys: Option<&KeyRing>,
        nonces: &mut Nonces,
        may_exchange: bool,
        output: &mut Vec<u8>,
    ) -> Result<Option<Hello>, Fault> {
        loop {
            if let Some(securing) = &mut self.securing {
                securing.open(may_exchange, &mut self.bytes)?;
            }
            let first = self.bytes.first().filter(|_| self.challenged.is_none());
            if first.is_some_and(|&opcode| opcode != Opcode::Hello as u8) {
                return Err(Fault::NotHeirlock);
            }
            let size = first_frame_bytes(&self.bytes)?;
            let Some((frame, body)) = split_frame(&mut &self.bytes[..]) else {
                return self.securing.iter().try_for_each(Securing::check_size).map(|()| None);
            };
            let believed = match (keys, &self.challenged) {
                (None, _) => Some(Hello::decode(frame, body)?),
                (Some(keys), None) => {
                    let hello = Hello::decode(frame, body)?;
                    let mut keys = keys.within(hello.key_space());
                    if !hello.features.contains(Features::ENCRYPTION) {
                        keys.encryption = Encryption::Off;
                    }
                    let opening = &self.bytes[..size];
                    let challenge =
                        Challenge::new(&keys, hello.role.scope(), opening, nonces.draw());
                    Credential::Challenge(challenge.bytes()).encode(output);
                    self.challenged = Some((hello, challenge));
                    if keys.encryption != Encryption::Off {
                        // What follows the `Hello` must not pass for something that was sealed.
                        let wire = self.bytes.split_off(size);
                        self.securing = Some(Securing { wire, ..Securing::default() });
                    }
                    None
                }
                (Some(keys), Some((hello, challenge))) => {
                    let Ok(Credential::Proof(proof)) = Credential::decode(frame, body) else {
                        return Err(Fault::Denied);
                    };
                    let binding = self.securing.as_ref().map(Securing::binding).transpose()?;
                    let counterproof = challenge.check(proof, binding).ok_or(Fault::Denied)?;
                    // Only now, so that a client without the key hears of that first.
                    if binding.is_none() && keys.encryption == Encryption::Required {
                        return Err(Fault::Unencrypted);
                    }
                    Credential::Proof(&counterproof).encode(output);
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

impl Securing {
    /// Opens what has come, unless that is for the key exchange and must wait.
    fn open(&mut self, may_exchange: bool, plain: &mut Vec<u8>) -> Result<(), Fault> {
        if may_exchange || self.tunnel.as_ref().is_some_and(|it| it.has_exchanged_keys()) {
            let wire = std::mem::take(&mut self.wire);
            self.opened_bytes += wire.len();
            let tunnel = self.tunnel.get_or_insert_with(Tunnel::accept);
            tunnel.open(&wire, |it| plain.extend_from_slice(it)).map_err(|_| Fault::Denied)?;
        }
        Ok(())
    }

    fn check_size(&self) -> Result<(), Fault> {
        let fits = self.opened_bytes + self.wire.len() <= TLS_HANDSHAKE_BYTES_MAX;
        if fits { Ok(()) } else { Err(Fault::Oversized) }
    }

    fn binding(&self) -> Result<Binding, Fault> {
        self.tunnel.as_ref().and_then(|it| it.binding()).ok_or(Fault::Denied)
    }
}
