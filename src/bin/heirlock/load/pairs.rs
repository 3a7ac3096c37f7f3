//! Acquires locks, and releases each as soon as it is granted.

use anyhow::Result;
use heirlock::{Connection, Error, Event, Mode, Release, Request};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::keys::KeySpace;
use super::meter::Meter;
use super::sessions::{Sessions, check_event, poll_now};
use crate::remedies::with_remedy;

/// A request's context is the time from which its latency counts, and one bit for PR.
pub struct Pairs<'a> {
    sessions: &'a mut Sessions,
    /// By session: how many more pairs it may start.
    room: Vec<usize>,
    source: Source<'a>,
    schedule: Option<Schedule>,
}

struct Source<'a> {
    keys: &'a KeySpace,
    random: SmallRng,
    /// Not in an open loop. A release has no schedule to fall behind, so with half of the samples
    /// it would keep the median low however long the backlog.
    times_releases: bool,
}

/// An open loop. A pair's latency counts from when it was due, however late it is sent.
struct Schedule {
    gap_nanoseconds: f64,
    started: u64,
}

impl<'a> Pairs<'a> {
    pub fn new(
        sessions: &'a mut Sessions,
        keys: &'a KeySpace,
        depth: usize,
        rate: Option<f64>,
    ) -> Self {
        Self {
            room: vec![depth; sessions.len()],
            sessions,
            source: Source {
                keys,
                random: SmallRng::seed_from_u64(fastrand::u64(..)),
                times_releases: rate.is_none(),
            },
            schedule: rate.map(|rate| Schedule { gap_nanoseconds: 1e9 / rate, started: 0 }),
        }
    }

    /// Gives each session a turn.
    pub fn turn(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        for (connection, room) in self.sessions.iter_mut().zip(&mut self.room) {
            poll_now(connection)?;
            // One reading serves the batch, so a latency includes the time to fill the next one.
            let now = meter.read_clock();
            *room += self.source.take_answers(connection, now, meter)?;
            while *room > 0
                && let Some(due) = self.schedule.as_mut().map_or(Some(now), |it| it.take_due(now))
            {
                self.source.acquire(connection, due)?;
                *room -= 1;
            }
            connection.flush();
        }
        Ok(())
    }

    /// Pairs that are due and have not been started.
    pub fn unsent(&self, now: u64) -> u64 {
        let unsent =
            |it: &Schedule| ((now as f64 / it.gap_nanoseconds) as u64).saturating_sub(it.started);
        self.schedule.as_ref().map_or(0, unsent)
    }
}

impl Schedule {
    #[inline]
    fn take_due(&mut self, now: u64) -> Option<u64> {
        let due = (self.started as f64 * self.gap_nanoseconds) as u64;
        self.started += u64::from(due <= now);
        (due <= now).then_some(due)
    }
}

impl Source<'_> {
    /// Says how many pairs have ended.
    #[inline]
    fn take_answers(
        &self,
        connection: &mut Connection,
        now: u64,
        meter: &mut Meter<'_>,
    ) -> Result<usize> {
        let mut ended = 0;
        while let Some(event) = connection.next_event() {
            match event {
                Event::Granted { grant, context, .. } => {
                    meter.answered(context >> 1);
                    let asked =
                        if context & 1 == 1 { Mode::ProtectedRead } else { Mode::Exclusive };
                    if !self.keys.is_right(&grant, asked) {
                        meter.error(format_args!("a wrong grant, {grant:?}"));
                    }
                    connection.release(grant.lock, Release::new().confirm(now))?;
                }
                Event::Released { context, .. } => {
                    if self.times_releases {
                        meter.answered(context);
                    }
                    meter.interval.pairs += 1;
                    ended += 1;
                }
                Event::Refused { reason, .. } => {
                    meter.error(format_args!("a request was refused with {}", with_remedy(reason)));
                    ended += 1;
                }
                event => check_event(event, connection)?,
            }
        }
        Ok(ended)
    }

    #[inline]
    fn acquire(&mut self, connection: &mut Connection, since: u64) -> Result<(), Error> {
        let (mut lock, mode) = self.keys.draw(&mut self.random);
        let request =
            Request::new(mode).context(since << 1 | u64::from(mode == Mode::ProtectedRead));
        loop {
            match connection.acquire(lock, request) {
                // A session has one request per lock. The depth is no more than there are keys.
                Err(Error::RequestPending(_)) => lock = self.keys.after(lock),
                outcome => return outcome,
            }
        }
    }
}
