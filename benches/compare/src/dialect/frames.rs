//! Heirlock's frames, to a shard or to the echo server.

use anyhow::{Result, bail, ensure};
use heirlock::internals::wire::{Message, ShardReply, split_frame};
use heirlock::{LockId, Mode, Token};
use socket2::{SockAddr, Socket};

use super::{Dialect, Step};
use crate::pipe::connect;
use crate::session::{Control, acquire, release};

#[inline]
fn encode(step: Step, output: &mut Vec<u8>) {
    match step {
        Step::Acquire(id, _) => acquire(LockId::new(id), Mode::Exclusive).encode(output),
        Step::Release(id, token) => {
            release(LockId::new(id), Token::new(token), true).encode(output)
        }
    }
}

pub struct Echo;

impl Dialect for Echo {
    fn open(address: &SockAddr) -> Result<(Self, Socket)> {
        Ok((Self, connect(address)?))
    }

    #[inline]
    fn encode(&self, step: Step, output: &mut Vec<u8>) {
        encode(step, output);
    }

    #[inline]
    fn decode(
        &self,
        (Step::Acquire(id, _) | Step::Release(id, _)): Step,
        input: &mut &[u8],
    ) -> Result<Option<u64>> {
        let Some((frame, _)) = split_frame(input) else { return Ok(None) };
        ensure!(frame.lock().get() == id, "a wrong echo");
        Ok(Some(0))
    }
}

/// A session of a server with one shard.
pub struct Heirlock(pub Control);

impl Dialect for Heirlock {
    fn open(address: &SockAddr) -> Result<(Self, Socket)> {
        Control::join(address).map(|(control, shard)| (Self(control), shard))
    }

    #[inline]
    fn encode(&self, step: Step, output: &mut Vec<u8>) {
        encode(step, output);
    }

    #[inline]
    fn decode(&self, step: Step, input: &mut &[u8]) -> Result<Option<u64>> {
        let Some((frame, body)) = split_frame(input) else { return Ok(None) };
        match (step, ShardReply::decode(frame, body)?) {
            (Step::Acquire(id, _), ShardReply::Granted(grant)) if grant.lock.get() == id => {
                Ok(Some(grant.token.get()))
            }
            (Step::Release(id, _), ShardReply::Confirmed(lock, _)) if lock.get() == id => {
                Ok(Some(0))
            }
            _ => bail!("a wrong reply: {frame:?}"),
        }
    }

    #[inline]
    fn renew(&mut self, now: u64) -> Result<()> {
        self.0.renew(now)
    }
}
