//! Each answer sends the next request, so a fixed number are in flight.

use std::time::{Duration, Instant};

use anyhow::Result;
use heirlock::{Connection, Error, Event, Grant, LockId, Mode, Release, Request};

use super::Tally;
use super::sessions::{Sessions, check_lease};

/// Acquires and releases `next_lock`s while `goes_on`, which is given the time so far.
pub fn run(
    sessions: &mut Sessions,
    depth: usize,
    next_lock: impl FnMut() -> LockId,
    mut goes_on: impl FnMut(Duration) -> Result<bool>,
) -> Result<Tally> {
    let mut driver = Driver { next_lock, tally: Tally::new(), started: Instant::now() };
    for connection in sessions.iter_mut() {
        let now = driver.read_clock();
        (0..depth).try_for_each(|_| driver.acquire(connection, now))?;
        connection.flush();
    }
    while goes_on(driver.tally.elapsed)? {
        sessions.iter_mut().try_for_each(|connection| driver.turn(connection))?;
    }
    Ok(driver.tally)
}

/// Times are nanoseconds since `started`. A request's context is the time at which it was made.
struct Driver<NextLock> {
    next_lock: NextLock,
    tally: Tally,
    started: Instant,
}

impl<NextLock: FnMut() -> LockId> Driver<NextLock> {
    fn turn(&mut self, connection: &mut Connection) -> Result<()> {
        connection.poll(Some(Duration::ZERO))?;
        // One reading serves the batch, so a latency includes the time to fill the next one.
        let now = self.read_clock();
        while let Some(event) = connection.next_event() {
            match event {
                Event::Granted { grant, context, .. } => {
                    self.tally.record_latency(now - context);
                    if !is_plain(&grant) {
                        self.tally.record_error(format_args!("a wrong grant, {grant:?}"));
                    }
                    connection.release(grant.lock, Release::new().confirm(now))?;
                }
                Event::Released { context, .. } => {
                    self.tally.record_latency(now - context);
                    self.tally.pairs += 1;
                    self.acquire(connection, now)?;
                }
                Event::Refused { reason, .. } => {
                    self.tally.record_error(format_args!("a request was refused with {reason}"));
                    self.acquire(connection, now)?;
                }
                Event::Jeopardy => check_lease(connection)?,
                Event::Lost(error) => return Err(error.into()),
                _ => {}
            }
        }
        connection.flush();
        Ok(())
    }

    #[inline]
    fn acquire(&mut self, connection: &mut Connection, now: u64) -> Result<(), Error> {
        connection.acquire((self.next_lock)(), Request::new(Mode::Exclusive).context(now))
    }

    fn read_clock(&mut self) -> u64 {
        self.tally.elapsed = self.started.elapsed();
        self.tally.elapsed.as_nanos() as u64
    }
}

/// Whether this is what EX on an unused lock must get. The connection has matched its lock to a
/// request. `suspect` is left out: it is about the server's past, not about this answer.
fn is_plain(grant: &Grant) -> bool {
    grant.mode == Mode::Exclusive
        && grant.token.get() > 0
        && !(grant.unrecovered || grant.unverified)
}
