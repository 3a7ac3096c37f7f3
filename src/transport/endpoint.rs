//! Where a transport meets a state machine: bytes in, bytes out, and nothing about locks.

use std::collections::VecDeque;

use super::withheld::Withheld;
use crate::auth::Tunnel;

/// One connection of one thread. The number is reused once the connection is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerId(pub usize);

/// A state machine that serves connections.
pub trait Endpoint {
    /// Takes the next bytes of a connection. The first call announces the connection.
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox);

    /// Forgets a connection that has ended. Not called for one that the endpoint closed itself.
    fn handle_closed(&mut self, peer: PeerId);
}

/// The connections of one of the state machines that share an outbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Group(pub u16);

#[derive(Default)]
struct Pending {
    bytes: Vec<u8>,
    /// Input that the endpoint has put off.
    unread: VecDeque<u8>,
    group: Group,
    listed: bool,
    closing: bool,
    behind: bool,
    withheld: Option<Box<Withheld>>,
    tunnel: Option<Box<Tunnel>>,
}

/// What an endpoint wants sent. It gathers for a whole turn, so each connection gets one send.
#[derive(Default)]
pub struct Outbox {
    peers: Vec<Pending>,
    touched: VecDeque<PeerId>,
    /// Those that may have withheld output.
    waiting: Vec<PeerId>,
    /// Whom the calls mean that name no peer.
    addressed: Group,
    /// Room for one read of an encrypted connection.
    opened: Vec<u8>,
}

impl Outbox {
    #[inline]
    pub fn address(&mut self, group: Group) {
        self.addressed = group;
    }

    /// Puts a connection in the group that is addressed.
    pub fn enrol(&mut self, peer: PeerId) {
        self.peers[peer.0].group = self.addressed;
    }

    /// Input for the endpoint to come back to. Meanwhile the peer counts as behind, and the transport
    /// soon stops reading from it. Touch the peer to have that start again.
    #[inline]
    pub fn unread(&mut self, peer: PeerId) -> &mut VecDeque<u8> {
        &mut self.peers[peer.0].unread
    }

    /// The buffer to append a peer's frames to.
    #[inline]
    pub fn to(&mut self, peer: PeerId) -> &mut Vec<u8> {
        let pending = &mut self.peers[peer.0];
        if !std::mem::replace(&mut pending.listed, true) {
            self.touched.push_back(peer);
        }
        let Some(withheld) = &mut pending.withheld else { return &mut pending.bytes };
        if !std::mem::replace(&mut withheld.listed, true) {
            self.waiting.push(peer);
        }
        &mut withheld.bytes
    }

    /// From now on a peer's bytes, both ways, go through this tunnel if there is one. What is unsent
    /// goes first, as it is.
    pub fn encrypt(&mut self, peer: PeerId, mut tunnel: Option<Box<Tunnel>>) {
        let pending = &mut self.peers[peer.0];
        tunnel.iter_mut().for_each(|it| it.put_first(std::mem::take(&mut pending.bytes)));
        pending.tunnel = tunnel;
    }

    /// For a connection that moves to another thread.
    pub fn take_tunnel(&mut self, peer: PeerId) -> Option<Box<Tunnel>> {
        self.peers[peer.0].tunnel.take()
    }

    /// From now on, a peer's output waits for [`release`](Self::release).
    pub fn withhold(&mut self, peer: PeerId) {
        self.peers[peer.0].withheld.get_or_insert_default();
    }

    /// Makes what has been withheld since the last call wait until the mark `needed` is reached,
    /// and lets go what need wait no longer. Marks never fall.
    pub fn release(&mut self, needed: u64, reached: u64) {
        self.waiting.retain(|&peer| {
            if self.peers[peer.0].group != self.addressed {
                return self.peers[peer.0].withheld.is_some();
            }
            let Pending { bytes, listed, withheld: Some(withheld), .. } = &mut self.peers[peer.0]
            else {
                return false;
            };
            let unsent = bytes.len();
            withheld.release(needed, reached, bytes);
            if bytes.len() > unsent && !std::mem::replace(listed, true) {
                self.touched.push_back(peer);
            }
            withheld.listed = !withheld.bytes.is_empty();
            withheld.listed
        });
    }

    /// Lets everything go, now and from now on.
    pub fn stop_withholding(&mut self) {
        self.release(0, u64::MAX);
        let group = self.peers.iter_mut().filter(|it| it.group == self.addressed);
        group.for_each(|pending| pending.withheld = None);
    }

    /// Drops a peer's withheld output, so that a last word can go at once.
    pub fn take_back(&mut self, peer: PeerId) {
        self.peers[peer.0].withheld = None;
    }

    /// Ends a connection after one last try at sending, but for what is withheld. The endpoint
    /// hears no more of it.
    pub fn close(&mut self, peer: PeerId) {
        self.take_back(peer);
        self.to(peer);
        self.peers[peer.0].closing = true;
        self.peers[peer.0].unread = VecDeque::new();
    }

    /// Ends every connection, and takes back what has not been handed to the transport.
    pub fn abort_all(&mut self) {
        for peer in (0..self.peers.len()).map(PeerId) {
            if self.peers[peer.0].group == self.addressed {
                self.unsent(peer).clear();
                self.close(peer);
            }
        }
    }

    /// Whether the transport has seen to everything. If not, another turn is due at once.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.touched.is_empty()
    }

    /// Whether the peer may have sent something that this thread has not got round to. Its silence
    /// then says nothing about it.
    pub fn is_behind(&self, peer: PeerId) -> bool {
        self.peers[peer.0].behind || !self.peers[peer.0].unread.is_empty()
    }

    /// For transports. It must be up to date whenever the doorbell is reported. A peer that is not
    /// read because it does not read has only itself to blame.
    #[inline]
    pub fn set_behind(&mut self, peer: PeerId, behind: bool) {
        self.peers[peer.0].behind = behind;
    }

    /// For transports: starts afresh with this peer number.
    pub fn reset(&mut self, peer: PeerId) {
        if self.peers.len() <= peer.0 {
            self.peers.resize_with(peer.0 + 1, Pending::default);
        }
        let pending = &mut self.peers[peer.0];
        *pending = Pending { listed: pending.listed, ..Pending::default() };
    }

    /// For transports: a connection is gone, whichever end has ended it.
    pub fn forget(&mut self, peer: PeerId, endpoint: &mut impl Endpoint) {
        if !self.is_closing(peer) {
            endpoint.handle_closed(peer);
        }
        self.reset(peer);
    }

    /// For transports: the peers that [`next_touched`](Self::next_touched) will give.
    pub fn touched(&self) -> &VecDeque<PeerId> {
        &self.touched
    }

    /// For transports: a peer with new output or a close. It may be one that is gone.
    pub fn next_touched(&mut self) -> Option<PeerId> {
        let peer = self.touched.pop_front()?;
        self.peers[peer.0].listed = false;
        Some(peer)
    }

    /// For transports: how large a connection's empty buffer may stay. The more connections there
    /// are, the smaller, so that one burst on each does not leave the server short of memory.
    pub fn bytes_kept(&self) -> usize {
        ((2 << 20) / self.peers.len()).max(256)
    }

    /// For transports: the bytes not yet taken.
    pub fn unsent(&mut self, peer: PeerId) -> &mut Vec<u8> {
        &mut self.peers[peer.0].bytes
    }

    /// For transports: moves those bytes to an empty buffer, as they are to go on the wire. Nothing is
    /// sealed sooner, since a record cannot be taken back.
    #[inline]
    pub fn take_unsent(&mut self, peer: PeerId, wire: &mut Vec<u8>) {
        match &mut self.peers[peer.0] {
            Pending { bytes, tunnel: None, .. } => std::mem::swap(wire, bytes),
            _ => self.seal(peer, wire),
        }
    }

    #[inline(never)]
    fn seal(&mut self, peer: PeerId, wire: &mut Vec<u8>) {
        let kept = self.bytes_kept();
        let Pending { bytes, tunnel: Some(tunnel), .. } = &mut self.peers[peer.0] else { return };
        tunnel.seal(bytes, wire);
        bytes.clear();
        bytes.shrink_to(kept);
    }

    /// For transports: gives the endpoint what has come off the wire.
    #[inline]
    pub fn deliver(&mut self, peer: PeerId, wire: &[u8], endpoint: &mut impl Endpoint) {
        match self.peers[peer.0].tunnel {
            None => endpoint.handle_bytes(peer, wire, self),
            Some(_) => self.open(peer, wire, endpoint),
        }
    }

    #[inline(never)]
    fn open(&mut self, peer: PeerId, wire: &[u8], endpoint: &mut impl Endpoint) {
        let Some(tunnel) = &mut self.peers[peer.0].tunnel else { return };
        let mut opened = std::mem::take(&mut self.opened);
        if let Err(error) = tunnel.open(wire, |plain| opened.extend_from_slice(plain)) {
            tracing::debug!(%error, "dropped a connection");
            endpoint.handle_closed(peer);
            self.close(peer);
        } else if !opened.is_empty() {
            endpoint.handle_bytes(peer, &opened, self);
        }
        opened.clear();
        self.opened = opened;
    }

    /// For transports: whether the tunnel has bytes of its own to send.
    #[inline]
    pub fn has_tunnel_output(&self, peer: PeerId) -> bool {
        self.peers[peer.0].tunnel.as_ref().is_some_and(|tunnel| tunnel.has_output())
    }

    /// For transports: how many bytes are not yet theirs to take.
    pub fn withheld(&self, peer: PeerId) -> usize {
        self.peers[peer.0].withheld.as_ref().map_or(0, |withheld| withheld.bytes.len())
    }

    /// For transports: whether the endpoint has closed this connection.
    pub fn is_closing(&self, peer: PeerId) -> bool {
        self.peers[peer.0].closing
    }
}
