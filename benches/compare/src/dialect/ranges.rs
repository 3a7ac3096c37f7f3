//! Heirlock's frames about ranges of one lock. A fresh id stands for a range between the held ones.

use anyhow::{Result, bail};
use heirlock::internals::wire::{Features, Message, Ranged, ShardReply, split_frame};
use heirlock::{LockId, Mode, Token};
use socket2::{SockAddr, Socket};

use super::{Dialect, Step};
use crate::gaps::Gaps;
use crate::session::{Control, acquire, release};

/// A session of a server with one shard, where another holds so many ranges.
pub struct Ranges<const HELD: u64>(Control);

impl<const HELD: u64> Ranges<HELD> {
    pub const GAPS: Gaps = Gaps::new(LockId::new(1), HELD);
}

impl<const HELD: u64> Dialect for Ranges<HELD> {
    fn open(address: &SockAddr) -> Result<(Self, Socket)> {
        Control::join_with(address, Features::RANGES).map(|(control, shard)| (Self(control), shard))
    }

    #[inline]
    fn encode(&self, step: Step, output: &mut Vec<u8>) {
        let gaps = Self::GAPS;
        match step {
            Step::Acquire(id, _) => {
                Ranged::new(gaps.free(id), acquire(gaps.lock, Mode::Exclusive)).encode(output)
            }
            Step::Release(id, token) => {
                Ranged::new(gaps.free(id), release(gaps.lock, Token::new(token), true))
                    .encode(output)
            }
        }
    }

    #[inline]
    fn decode(&self, step: Step, input: &mut &[u8]) -> Result<Option<u64>> {
        let Some((frame, body)) = split_frame(input) else { return Ok(None) };
        let Ranged { extent, message, .. } = Ranged::decode(frame, body)?;
        match (step, message) {
            (Step::Acquire(id, _), ShardReply::Granted(grant)) if extent == Self::GAPS.free(id) => {
                Ok(Some(grant.token.get()))
            }
            (Step::Release(_, held), ShardReply::Confirmed(_, token)) if token.get() == held => {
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
