//! Takes a transaction's locks by rule X8, with no I/O. `scripts/compare` uses this file too.

use anyhow::{Context, Result};
use heirlock::{Mode, Token};

/// Where the requests go. Locks are known by number, and their ids rise with it.
pub trait Requests {
    fn acquire(&mut self, number: u64, mode: Mode, nowait: bool) -> Result<()>;
    fn release(&mut self, number: u64, token: Token) -> Result<()>;
}

#[derive(Default)]
pub struct Transaction {
    /// By number, each once.
    pub locks: Vec<(u64, Mode)>,
    /// Of those that are held.
    tokens: Vec<Option<Token>>,
    unanswered: usize,
}

impl Transaction {
    /// Tries all of its locks at once.
    #[inline]
    pub fn begin(&mut self, to: &mut impl Requests) -> Result<()> {
        self.unanswered = self.locks.len();
        self.tokens.resize(self.locks.len(), None);
        self.locks.iter().try_for_each(|&(number, mode)| to.acquire(number, mode, true))
    }

    /// Where a lock is among its own.
    #[inline]
    pub fn place_of(&self, number: u64) -> Result<usize> {
        // One shard answers a first try in order.
        let likely = self.locks.len() - self.unanswered;
        if self.locks.get(likely).is_some_and(|lock| lock.0 == number) {
            return Ok(likely);
        }
        let place = self.locks.iter().position(|lock| lock.0 == number);
        place.filter(|_| self.unanswered > 0).context("an answer came that was not asked for")
    }

    /// Takes a grant's token, or none for a refusal. Says whether that has ended the transaction,
    /// which then has released its locks.
    #[inline]
    pub fn answer(
        &mut self,
        place: usize,
        token: Option<Token>,
        to: &mut impl Requests,
    ) -> Result<bool> {
        self.tokens[place] = token;
        self.unanswered -= 1;
        if self.unanswered > 0 {
            return Ok(false);
        }
        let missing = self.tokens.iter().position(Option::is_none);
        for (&(number, _), token) in
            self.locks.iter().zip(&mut self.tokens).skip(missing.unwrap_or(0))
        {
            token.take().map_or(Ok(()), |token| to.release(number, token))?;
        }
        let Some((number, mode)) = missing.map(|place| self.locks[place]) else { return Ok(true) };
        self.unanswered = 1;
        to.acquire(number, mode, false).map(|()| false)
    }
}
