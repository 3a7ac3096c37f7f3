//! What a hand-off costs the shard, by the length of the queue.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heirlock::internals::wire::{Ask, ShardReply, ShardRequest};
use heirlock::{LockId, Mode, Token};

use crate::Args;
use crate::crowd::{Crowd, numbered_lock};
use crate::rounds::{interleave, measures};
use crate::server::System;
use crate::session::{Session, acquire, release};

/// Locks, and waiters on each. The second has about as many sockets to go round as the third.
const CASES: [(usize, usize); 3] = [(1, 40), (98, 40), (1, 4000)];

/// Sessions that take turns at one lock. Each asks again as it releases, so the queue stays full.
struct Ring {
    lock: LockId,
    first: usize,
    length: usize,
    /// Counted from `first`.
    holder: usize,
    token: Token,
}

impl Ring {
    fn hand_off(&mut self, sessions: &mut [Session]) -> Result<()> {
        let holder = &mut sessions[self.first + self.holder];
        holder.expect(ShardReply::Recall(self.lock, None, Mode::Exclusive))?;
        holder.ask(release(self.lock, self.token, false));
        holder.send(acquire(self.lock, Mode::Exclusive))?;
        self.holder = (self.holder + 1) % self.length;
        let token = sessions[self.first + self.holder].await_grant(self.lock, Mode::Exclusive)?;
        ensure!(std::mem::replace(&mut self.token, token) < token, "a token has not risen");
        Ok(())
    }
}

struct Queues {
    crowd: Crowd,
    rings: Vec<Ring>,
}

impl Queues {
    fn start((locks, waiters): (usize, usize)) -> Result<Self> {
        let length = waiters + 1;
        let mut crowd = Crowd::start(System::HeirlockAsleep, locks * length)?;
        let rings = crowd.during(|_, members| {
            let ring = |number| {
                let (lock, first) = (numbered_lock(number), number * length);
                members.sessions[first].ask(acquire(lock, Mode::Exclusive));
                let token = members.sessions[first].await_grant(lock, Mode::Exclusive)?;
                for waiter in first + 1..first + length {
                    let ask = Ask { tell_queued: true, ..Ask::new(Mode::Exclusive) };
                    members.sessions[waiter].ask(ShardRequest::Acquire(lock, ask));
                    members.sessions[waiter].expect(ShardReply::Queued(lock, None))?;
                    members.renew()?;
                }
                Ok(Ring { lock, first, length, holder: 0, token })
            };
            (0..locks).map(ring).collect()
        })?;
        Ok(Self { crowd, rings })
    }

    /// The shard's CPU time for each hand-off.
    fn microseconds(&mut self, time: Duration) -> Result<f64> {
        self.crowd.during(|server, members| {
            let (before, started, mut count) = (server.shard_seconds()?, Instant::now(), 0);
            while started.elapsed() < time {
                self.rings.iter_mut().try_for_each(|ring| ring.hand_off(&mut members.sessions))?;
                count += self.rings.len();
            }
            let seconds = server.shard_seconds()? - before;
            let (status, waiters) =
                (server.ask("status")?, members.sessions.len() - self.rings.len());
            ensure!(status["waiters"] == waiters, "{waiters} should be waiting: {status}");
            Ok(seconds * 1e6 / count as f64)
        })
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut cases = CASES.into_iter().map(Queues::start).collect::<Result<Vec<_>>>()?;
    let figures = interleave(args.rounds, || {
        cases.iter_mut().map(|case| case.microseconds(args.time)).collect()
    })?;
    let [short, spread, long] = &figures[..] else { unreachable!() };
    measures([
        ("µs of the shard's time for a hand-off with 40 waiters", short),
        ("with 4,000 waiters ÷ with 40", &long.over(short)),
        ("with 4,000 waiters ÷ with 40 on each of 98 locks", &long.over(spread)),
    ]);
    Ok(())
}
