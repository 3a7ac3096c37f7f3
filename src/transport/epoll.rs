//! Connections on epoll: for the control thread, and for shards where io_uring is forbidden.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use slab::Slab;

use super::sending::Sending;
use super::{
    Endpoint, Lane, Outbox, PeerId, READ_BYTES, TURN_BYTES, TURN_READS, TURN_SENDS, Transport,
};
use crate::doorbell::Doorbell;

const DOORBELL: Token = Token(usize::MAX);

struct Connection {
    stream: OwnedFd,
    sending: Sending,
    // Readiness is edge-triggered, so it is remembered until a call comes up short.
    readable: bool,
    writable: bool,
    /// The peer has hung up, so a short read does not mean that all was read.
    ending: bool,
    /// Epoll is to say when there is room to write.
    watching_room: bool,
    /// It is in the `ready` queue.
    queued: bool,
}

pub struct Epoll {
    poll: Poll,
    events: Events,
    connections: Slab<Connection>,
    /// Connections to read from or write to, in turn. An entry may outlive its connection.
    ready: VecDeque<usize>,
    rung: bool,
    scratch: Box<[u8]>,
}

impl Epoll {
    pub fn new(doorbell: &Doorbell) -> io::Result<Self> {
        let mut epoll = Self {
            poll: Poll::new()?,
            events: Events::with_capacity(TURN_READS),
            connections: Slab::new(),
            ready: VecDeque::new(),
            rung: false,
            scratch: vec![0; READ_BYTES].into(),
        };
        epoll.ring_on(doorbell.as_raw_fd())?;
        Ok(epoll)
    }

    /// Gives a socket up, for another thread to adopt. There is none behind an RDMA peer.
    pub fn hand_over(&mut self, peer: PeerId) -> io::Result<Option<OwnedFd>> {
        let Some(key) = Lane::Socket.key(peer) else { return Ok(None) };
        let stream = self.connections.remove(key).stream;
        self.poll.registry().deregister(&mut SourceFd(&stream.as_raw_fd()))?;
        Ok(Some(stream))
    }

    fn lose(&mut self, key: usize, endpoint: &mut impl Endpoint, out: &mut Outbox) {
        self.connections.remove(key);
        out.forget(Lane::Socket.peer(key), endpoint);
    }
}

impl Connection {
    fn enqueue(&mut self, key: usize, ready: &mut VecDeque<usize>) {
        if !std::mem::replace(&mut self.queued, true) {
            ready.push_back(key);
        }
    }

    fn write(&mut self, peer: PeerId, out: &mut Outbox) -> io::Result<()> {
        while self.writable {
            let bytes = self.sending.next(peer, out);
            if bytes.is_empty() {
                break;
            }
            match send(&self.stream, bytes, SendFlags::NOSIGNAL) {
                Ok(count) => self.sending.advance(count, out),
                Err(Errno::AGAIN) => self.writable = false,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Room is watched for only while there is none. A Unix socket announces it each time that the
    /// peer reads, which would make two turns of each request.
    fn watch_room(&mut self, key: usize, registry: &Registry) -> io::Result<()> {
        if self.watching_room != self.writable {
            return Ok(());
        }
        self.watching_room = !self.writable;
        let interest = match self.watching_room {
            true => Interest::READABLE | Interest::WRITABLE,
            false => Interest::READABLE,
        };
        registry.reregister(&mut SourceFd(&self.stream.as_raw_fd()), Token(key), interest)
    }
}

impl Transport for Epoll {
    fn adopt(&mut self, stream: impl Into<OwnedFd>, out: &mut Outbox) -> io::Result<PeerId> {
        let stream = stream.into();
        ioctl_fionbio(&stream, true)?;
        let entry = self.connections.vacant_entry();
        let (key, interest) = (entry.key(), Interest::READABLE);
        self.poll.registry().register(&mut SourceFd(&stream.as_raw_fd()), Token(key), interest)?;
        let sending = Sending::default();
        entry.insert(Connection {
            stream,
            sending,
            readable: false,
            writable: true,
            ending: false,
            watching_room: false,
            queued: false,
        });
        let peer = Lane::Socket.peer(key);
        out.reset(peer);
        Ok(peer)
    }

    fn ring_on(&mut self, descriptor: RawFd) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&descriptor), DOORBELL, Interest::READABLE)
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let timeout = if self.ready.is_empty() { timeout } else { Some(Duration::ZERO) };
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for event in &self.events {
            let Some(connection) = self.connections.get_mut(event.token().0) else {
                self.rung = true;
                continue;
            };
            connection.ending |= event.is_read_closed() || event.is_error();
            connection.readable |= event.is_readable() || connection.ending;
            connection.writable |= event.is_writable() || event.is_error();
            connection.enqueue(event.token().0, &mut self.ready);
        }
        Ok(self.rung || !self.ready.is_empty())
    }

    fn receive(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> bool {
        let mut budget = TURN_BYTES;
        for _ in 0..self.ready.len().min(TURN_READS) {
            let Some(key) = (budget > 0).then(|| self.ready.pop_front()).flatten() else { break };
            let Some(connection) = self.connections.get_mut(key) else { continue };
            let peer = Lane::Socket.peer(key);
            connection.queued = false;
            // It may have become writable, so `send` is to look at it either way.
            out.to(peer);
            out.set_behind(peer, false);
            if !connection.readable
                || out.is_closing(peer)
                || connection.sending.is_backed_up(peer, out)
            {
                continue;
            }
            match recv(&connection.stream, &mut self.scratch[..], RecvFlags::empty()) {
                Ok((count @ 1.., _)) => {
                    connection.readable = count == READ_BYTES || connection.ending;
                    budget = budget.saturating_sub(count);
                    out.set_behind(peer, connection.readable);
                    out.deliver(peer, &self.scratch[..count], endpoint);
                }
                Err(Errno::AGAIN) => connection.readable = false,
                Ok((0, _)) | Err(_) => self.lose(key, endpoint, out),
            }
        }
        // The doorbell does not wait its turn.
        for &key in self.ready.iter().filter(|_| self.rung) {
            if self.connections.get(key).is_some_and(|connection| connection.readable) {
                out.set_behind(Lane::Socket.peer(key), true);
            }
        }
        std::mem::take(&mut self.rung)
    }

    fn send(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> io::Result<()> {
        for _ in 0..TURN_SENDS {
            let Some(peer) = out.next_touched() else { break };
            let Some(key) = Lane::Socket.key(peer) else { continue };
            let Some(connection) = self.connections.get_mut(key) else { continue };
            let failed = connection.write(peer, out).is_err()
                || connection.watch_room(key, self.poll.registry()).is_err();
            if failed || out.is_closing(peer) || connection.sending.is_overflowing(peer, out) {
                self.lose(key, endpoint, out);
            } else if connection.sending.is_backed_up(peer, out) {
                out.set_behind(peer, false);
            } else if connection.readable {
                connection.enqueue(key, &mut self.ready);
            }
        }
        Ok(())
    }
}
