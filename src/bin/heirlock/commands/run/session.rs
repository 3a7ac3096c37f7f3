//! The session that holds the lock, and the ways to end it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::ensure;
use heirlock::internals::model::Time;
use heirlock::{Config, Connection, Error, Event, Release};

use super::await_readable;
use super::locks::Held;
use super::signals::Signals;

/// This fraction of the lease is kept for killing the command's tree.
const KILL_MARGIN_DIVISOR: u32 = 6;
/// The least that a release waits for the server. One that is lost leaves a mark.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for the server where the lease's end would do as well, or the user insists.
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);
/// A release that would leave a mark waits up to this long for an election, while a standby answers.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(60);
/// A `run` that has not got its lock leaves within a twelfth of its lease, and these.
pub const PARTING_MIN: Duration = Duration::from_millis(250);
const PARTING_MAX: Duration = Duration::from_secs(1);

pub struct Session<'a> {
    pub connection: Connection,
    lease: Duration,
    /// By the user, which makes a mixed list of servers safe.
    is_tied: bool,
    parting_ends: Option<Time>,
    signals: &'a Signals,
}

impl<'a> Session<'a> {
    pub fn start(
        config: Config,
        lease: Duration,
        is_tied: bool,
        signals: &'a Signals,
    ) -> Result<Self, Error> {
        let connection = Connection::start(config)?;
        Ok(Self { connection, lease, is_tied, parting_ends: None, signals })
    }

    /// The two clusters that it has met, if it cannot tell which is meant (R9).
    pub fn mixture(&self) -> Option<&str> {
        self.connection.core().mixture().filter(|_| !self.is_tied)
    }

    pub fn is_evicted(&self) -> bool {
        self.connection.core().is_evicted_by_operator == Some(true)
    }

    /// When the killing must begin, unless the lease is renewed.
    pub fn kill_at(&self) -> Time {
        // The clock is read first, so that a pause between the two errs towards early.
        Time::now() + self.connection.lease_left().saturating_sub(self.lease / KILL_MARGIN_DIVISOR)
    }

    /// Waits for the server, a signal, `other` or the time `until`, and renews the lease.
    pub fn wait(&mut self, other: Option<BorrowedFd>, until: Time) -> Result<(), Error> {
        self.connection.flush();
        let timeout = self.connection.poll_timeout().min(until - Time::now());
        let sources = [self.connection.as_fd(), self.signals.as_fd()].into_iter().chain(other);
        await_readable(sources, Some(timeout))?;
        self.connection.poll(Some(Duration::ZERO))
    }

    /// Ends a session whose command has run, and clears the marks of the `settled` locks.
    pub fn release(mut self, settled: &[Held], is_writer: bool) -> anyhow::Result<()> {
        for Held { grant, .. } in settled {
            self.connection.release(grant.lock, Release::new().range(grant.range).settled())?;
        }
        let for_election = if is_writer { ELECTION_TIMEOUT } else { Duration::ZERO };
        self.close(self.connection.lease_left().max(RELEASE_TIMEOUT), for_election)
    }

    /// By when it is to be gone, now that it will not get the lock.
    pub fn start_parting(&mut self) -> Time {
        *self
            .parting_ends
            .get_or_insert(Time::now() + (self.lease / 12).clamp(PARTING_MIN, PARTING_MAX))
    }

    /// Ends a session whose command never ran. Unless it `has_time`, the user's timeout has run out.
    pub fn withdraw(mut self, has_time: bool) {
        let patience = if has_time { RELEASE_TIMEOUT } else { self.start_parting() - Time::now() };
        let _ = self.close(self.connection.lease_left().min(patience), Duration::ZERO);
    }

    /// Fails the session, which marks a PW or EX lock. Unheard, it fails when its lease ends.
    pub fn abandon(mut self) {
        if self.connection.is_valid() {
            self.connection.abandon();
            let _ = self.await_end(SHORT_TIMEOUT, Duration::ZERO);
        }
    }

    fn close(&mut self, patience: Duration, for_election: Duration) -> anyhow::Result<()> {
        self.connection.close().map_err(|_| Error::Lost)?;
        self.await_end(patience, for_election)
    }

    fn await_end(&mut self, patience: Duration, for_election: Duration) -> anyhow::Result<()> {
        let (mut give_up_at, mut latest) = (Time::now() + patience, Time::now() + for_election);
        loop {
            self.wait(None, give_up_at)?;
            while let Some(event) = self.connection.next_event() {
                match event {
                    Event::Closed => return Ok(()),
                    Event::Lost(error) => return Err(error.into()),
                    _ => {}
                }
            }
            if let Some(heard_at) = self.connection.core().standby_heard_at {
                give_up_at = give_up_at.max(latest.min(heard_at + RELEASE_TIMEOUT));
            }
            if self.signals.next_interruption()?.is_some() {
                (give_up_at, latest) = (give_up_at.min(Time::now() + SHORT_TIMEOUT), Time(0));
            }
            ensure!(Time::now() < give_up_at, "the server does not answer");
        }
    }
}
