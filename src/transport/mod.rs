//! The server's event loops. They know bytes, not locks.

mod doorbell;
mod epoll;
mod sending;
mod uring;

use std::io;
use std::net::TcpStream;
use std::time::Duration;

pub use doorbell::Doorbell;
pub use epoll::Epoll;
pub use uring::Uring;

use crate::endpoint::{Endpoint, Outbox, PeerId};

/// Bytes read from one connection at a time, so that a flood takes turns with everyone else.
const READ_BYTES: usize = 16 << 10;
/// A turn stops reading after this many bytes, or this many reads, which bounds its length.
const TURN_BYTES: usize = 128 << 10;
const TURN_READS: usize = 128;

/// One thread's connections. A turn is `wait`, `receive`, the caller's own work, and `send`.
pub trait Transport {
    /// Takes a connection on.
    fn adopt(&mut self, stream: TcpStream, out: &mut Outbox) -> io::Result<PeerId>;

    /// Waits up to `timeout` for something to `receive`, and says whether there is.
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool>;

    /// Hands one turn's input to `endpoint`, and says whether the doorbell rang.
    fn receive(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> bool;

    /// Starts one send on each connection that has output, and ends those that are to close.
    fn send(&mut self, endpoint: &mut impl Endpoint, out: &mut Outbox) -> io::Result<()>;
}

#[cfg(test)]
mod tests;
