//! The server's event loops. They know bytes, not locks.

mod dual;
mod endpoint;
mod epoll;
mod sending;
mod uring;
mod withheld;

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::time::Duration;

pub use dual::Dual;
pub use endpoint::{Endpoint, Group, Outbox, PeerId};
pub use epoll::Epoll;
pub use uring::Uring;

/// Bytes read from one connection at a time, so that a flood takes turns with everyone else.
const READ_BYTES: usize = 16 << 10;
/// A turn stops reading after this many bytes or reads, and sends to this many connections at
/// most, which bounds its length.
const TURN_BYTES: usize = 64 << 10;
const TURN_READS: usize = 32;
const TURN_SENDS: usize = 32;

/// Sockets and RDMA streams number their peers apart, and share one outbox.
#[derive(Clone, Copy)]
enum Lane {
    Socket,
    Rdma,
}

impl Lane {
    fn peer(self, key: usize) -> PeerId {
        PeerId(key << 1 | self as usize)
    }

    fn key(self, peer: PeerId) -> Option<usize> {
        (peer.0 & 1 == self as usize).then_some(peer.0 >> 1)
    }
}

/// One thread's connections. A turn is `wait`, `receive`, the caller's own work, and `send`.
pub trait Transport {
    /// Takes on a connected stream socket, TCP or Unix.
    fn adopt(&mut self, stream: impl Into<OwnedFd>, out: &mut Outbox) -> io::Result<PeerId>;

    /// Makes a descriptor's becoming readable count as the doorbell. It must outlive the loop.
    fn ring_on(&mut self, descriptor: RawFd) -> io::Result<()>;

    /// Waits up to `timeout` for something to `receive`, and says whether there is.
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool>;

    /// Hands one turn's input to `endpoint`, and says whether the doorbell rang.
    fn receive(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> bool;

    /// Starts one send on each connection that has output, and ends those that are to close. Those
    /// beyond one turn's worth stay in the outbox, and go first next time.
    fn send(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> io::Result<()>;
}

#[cfg(test)]
mod tests;
