//! TPC-C's transactions, one at a time on each session. Each counts as a pair.

pub mod pattern;
mod transaction;

use anyhow::Result;
use heirlock::{Connection, Event, Mode, Refusal, Release, Request, Token};

use super::keys::KeySpace;
use super::meter::Meter;
use super::sessions::{Sessions, check_event, poll_now};
use crate::remedies::with_remedy;
use transaction::{Requests, Transaction};

struct Terminal<'a> {
    session: Session<'a>,
    transaction: Transaction,
    /// None between transactions.
    begun_at: Option<u64>,
}

struct Session<'a> {
    connection: &'a mut Connection,
    keys: &'a KeySpace,
}

/// A transaction's latency runs from its first request to its last grant.
pub fn run(
    sessions: &mut Sessions,
    keys: &KeySpace,
    warehouses: u64,
    meter: &mut Meter<'_>,
) -> Result<()> {
    let mut terminals = Vec::from_iter(sessions.iter_mut().map(|connection| Terminal {
        session: Session { connection, keys },
        transaction: Transaction::default(),
        begun_at: None,
    }));
    let mut random = fastrand::Rng::new();
    while meter.goes_on() {
        for terminal in &mut terminals {
            poll_now(terminal.session.connection)?;
            let now = meter.read_clock();
            terminal.take_answers(meter)?;
            if terminal.begun_at.is_none() {
                pattern::draw(warehouses, &mut random, &mut terminal.transaction.locks);
                terminal.transaction.begin(&mut terminal.session)?;
                terminal.begun_at = Some(now);
            }
            terminal.session.connection.flush();
        }
    }
    Ok(())
}

impl Terminal<'_> {
    fn take_answers(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        while let Some(event) = self.session.connection.next_event() {
            let (lock, grant) = match event {
                Event::Granted { grant, .. } => (grant.lock, Some(grant)),
                Event::Refused { lock, reason: Refusal::WouldBlock, .. } => (lock, None),
                Event::Refused { lock, reason, .. } => {
                    meter.error(format_args!("a request was refused with {}", with_remedy(reason)));
                    (lock, None)
                }
                event => {
                    check_event(event, self.session.connection)?;
                    continue;
                }
            };
            let place = self.transaction.place_of(lock.halves().1)?;
            if let Some(grant) = &grant
                && !self.session.keys.is_right(grant, self.transaction.locks[place].1)
            {
                meter.error(format_args!("a wrong grant, {grant:?}"));
            }
            if self.transaction.answer(place, grant.map(|it| it.token), &mut self.session)? {
                meter.answered(self.begun_at.take().expect("it was in flight"));
                meter.interval.pairs += 1;
            }
        }
        Ok(())
    }
}

impl Requests for Session<'_> {
    #[inline]
    fn acquire(&mut self, number: u64, mode: Mode, nowait: bool) -> Result<()> {
        let request = if nowait { Request::new(mode).nowait() } else { Request::new(mode) };
        Ok(self.connection.acquire(self.keys.numbered(number), request)?)
    }

    #[inline]
    fn release(&mut self, number: u64, _: Token) -> Result<()> {
        Ok(self.connection.release(self.keys.numbered(number), Release::new())?)
    }
}
