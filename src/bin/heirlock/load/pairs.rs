//! Acquires locks, and releases each as soon as it is granted.

use anyhow::Result;
use heirlock::{Connection, Error, Event, Mode, Release, Request};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::gaps::Gaps;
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
        match self.source.keys.gaps {
            None => self.turn_on::<false>(meter),
            Some(_) => self.turn_on::<true>(meter),
        }
    }

    /// Compiled twice, so that a whole lock pays nothing for ranges.
    fn turn_on<const RANGES: bool>(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        let gaps = self.source.keys.gaps.filter(|_| RANGES);
        for (connection, room) in self.sessions.iter_mut().zip(&mut self.room) {
            poll_now(connection)?;
            // One reading serves the batch, so a latency includes the time to fill the next one.
            let now = meter.read_clock();
            *room += self.source.take_answers::<RANGES>(connection, now, meter)?;
            while *room > 0
                && let Some(due) = self.schedule.as_mut().map_or(Some(now), |it| it.take_due(now))
            {
                match gaps {
                    None => self.source.acquire(connection, due)?,
                    Some(gaps) => self.source.acquire_range(connection, gaps, due)?,
                }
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
    fn take_answers<const RANGES: bool>(
        &self,
        connection: &mut Connection,
        now: u64,
        meter: &mut Meter<'_>,
    ) -> Result<usize> {
        let mut ended = 0;
        while let Some(event) = connection.next_event() {
            match event {
                Event::Granted { grant, context, range, .. } => {
                    meter.answered(context >> 1);
                    let asked =
                        if context & 1 == 1 { Mode::ProtectedRead } else { Mode::Exclusive };
                    if !self.keys.is_right(&grant, asked) || RANGES && grant.range != range {
                        meter.error(format_args!("a wrong grant, {grant:?}"));
                    }
                    let release = Release::new().confirm(now);
                    connection
                        .release(grant.lock, if RANGES { release.range(range) } else { release })?;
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
        let request = request(mode, since);
        loop {
            match connection.acquire(lock, request) {
                // A session has one request per lock. The depth is no more than there are keys.
                Err(Error::RequestPending(_)) => lock = self.keys.after(lock),
                outcome => return outcome,
            }
        }
    }

    #[inline]
    fn acquire_range(
        &mut self,
        connection: &mut Connection,
        gaps: Gaps,
        since: u64,
    ) -> Result<(), Error> {
        loop {
            let (id, mode) = self.keys.draw(&mut self.random);
            match connection.acquire(gaps.lock, request(mode, since).range(gaps.free(id.get()))) {
                // It overlaps one that is in flight.
                Err(Error::RequestPending(_)) => {}
                outcome => return outcome,
            }
        }
    }
}

#[inline]
fn request(mode: Mode, since: u64) -> Request {
    Request::new(mode).context(since << 1 | u64::from(mode == Mode::ProtectedRead))
}
