//! A transaction in Heirlock's frames. Its releases share a write with the next one's requests.

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use heirlock::internals::wire::{Ask, ShardReply, ShardRequest};
use heirlock::{LockId, Mode, Refusal, Token};
use socket2::SockAddr;

use super::Terminal;
use super::pattern::{self, WAREHOUSES};
use super::transaction::{Requests, Transaction};
use crate::pipe::Pipe;
use crate::session::{Session, release};

pub struct Heirlock {
    session: Session,
    transaction: Transaction,
}

impl Terminal for Heirlock {
    fn open(address: &SockAddr) -> Result<Self> {
        Ok(Self { session: Session::open(address)?, transaction: Transaction::default() })
    }

    fn pipe(&mut self) -> &mut Pipe {
        &mut self.session.pipe
    }

    fn begin(&mut self, random: &mut Rng) -> Result<()> {
        pattern::draw(WAREHOUSES, random, &mut self.transaction.locks);
        self.transaction.begin(&mut self.session)
    }

    fn take_replies(&mut self) -> Result<bool> {
        let mut has_ended = false;
        while let Some(reply) = self.session.next_reply()? {
            let (lock, granted) = match reply {
                ShardReply::Granted(grant) => (grant.lock, Some((grant.mode, grant.token))),
                ShardReply::Refused(lock, None, Refusal::WouldBlock) => (lock, None),
                // The lock goes when the transaction ends.
                ShardReply::Recall(..) => continue,
                _ => bail!("a wrong reply: {reply:?}"),
            };
            let place = self.transaction.place_of(lock.halves().1)?;
            let (_, asked) = self.transaction.locks[place];
            ensure!(granted.is_none_or(|(mode, _)| mode == asked), "a wrong grant of {lock}");
            let token = granted.map(|(_, token)| token);
            has_ended = self.transaction.answer(place, token, &mut self.session)?;
        }
        Ok(has_ended)
    }

    fn renew(&mut self, now: u64) -> Result<()> {
        self.session.control.renew(now)
    }
}

impl Requests for Session {
    #[inline]
    fn acquire(&mut self, number: u64, mode: Mode, nowait: bool) -> Result<()> {
        self.ask(ShardRequest::Acquire(LockId::pair(0, number), Ask { nowait, ..Ask::new(mode) }));
        Ok(())
    }

    #[inline]
    fn release(&mut self, number: u64, token: Token) -> Result<()> {
        self.ask(release(LockId::pair(0, number), token, false));
        Ok(())
    }
}
