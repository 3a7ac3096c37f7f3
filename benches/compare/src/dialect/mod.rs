//! How to ask each system for a lock, in its own wire protocol and with no client library.

mod encrypted;
mod frames;
mod postgres;
mod ranges;
mod redis;

use anyhow::Result;
pub use encrypted::{Encrypted, Secrets};
pub use frames::{Echo, Heirlock};
use heirlock::internals::auth::Tunnel;
pub use postgres::Postgres;
pub use ranges::Ranges;
pub use redis::Redis;
use socket2::{SockAddr, Socket};

/// A request about a lock, and the hold's token once there is one.
#[derive(Clone, Copy)]
pub enum Step {
    Acquire(u128, u64),
    Release(u128, u64),
}

pub trait Dialect: Sized {
    /// A connection that is ready for requests.
    fn open(address: &SockAddr) -> Result<(Self, Socket)>;

    /// The one that the connection goes through.
    fn take_tunnel(&mut self) -> Option<Box<Tunnel>> {
        None
    }

    fn encode(&self, step: Step, output: &mut Vec<u8>);

    /// Completes `output`, which is about to be written.
    fn end_batch(&self, _output: &mut Vec<u8>) {}

    /// Takes the reply to `step` off `input` if all of it is there, and gives the token, if the
    /// system has any. Every reply is checked.
    fn decode(&self, step: Step, input: &mut &[u8]) -> Result<Option<u64>>;

    /// Keeps a lease. `now` is in nanoseconds.
    fn renew(&mut self, _now: u64) -> Result<()> {
        Ok(())
    }
}

/// For the systems whose right reply is always the same bytes.
#[inline]
fn take_exactly(input: &mut &[u8], expected: &[u8]) -> Result<Option<u64>> {
    let Some(found) = input.split_off(..expected.len()) else {
        anyhow::ensure!(expected.starts_with(input), "a wrong reply: {}", input.escape_ascii());
        return Ok(None);
    };
    anyhow::ensure!(
        found == expected,
        "a wrong reply: {}{}",
        found.escape_ascii(),
        input.escape_ascii()
    );
    Ok(Some(0))
}
