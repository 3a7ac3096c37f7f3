//! The session that holds the lock, and the ways to end it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::ensure;
use heirlock::internals::model::Time;
use heirlock::{Config, Connection, Error, Event, LockId, Release};

use super::await_readable;
use super::signals::Signals;

/// This fraction of the lease is kept for killing the command's tree.
const KILL_MARGIN_DIVISOR: u32 = 6;
/// The least that a release waits for the server. One that is lost leaves a mark.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for the server where the lease's end would do as well, or the user insists.
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Session<'a> {
    pub connection: Connection,
    kill_margin: Duration,
    signals: &'a Signals,
}

impl<'a> Session<'a> {
    pub fn start(config: Config, lease: Duration, signals: &'a Signals) -> Result<Self, Error> {
        let connection = Connection::start(config)?;
        Ok(Self { connection, kill_margin: lease / KILL_MARGIN_DIVISOR, signals })
    }

    /// When the killing must begin, unless the lease is renewed.
    pub fn kill_at(&self) -> Time {
        // The clock is read first, so that a pause between the two errs towards early.
        Time::now() + self.connection.lease_left().saturating_sub(self.kill_margin)
    }

    /// Waits for the server, a signal, `other` or the time `until`, and renews the lease.
    pub fn wait(&mut self, other: Option<BorrowedFd>, until: Time) -> Result<(), Error> {
        self.connection.flush();
        let timeout = self.connection.poll_timeout().min(until - Time::now());
        let sources = [self.connection.as_fd(), self.signals.as_fd()].into_iter().chain(other);
        await_readable(sources, Some(timeout))?;
        self.connection.poll(Some(Duration::ZERO))
    }

    /// Ends a session whose command has run, and clears the marks of the `settled` lock.
    pub fn release(mut self, settled: Option<LockId>) -> anyhow::Result<()> {
        if let Some(lock) = settled {
            self.connection.release(lock, Release::new().settled())?;
        }
        self.close(self.connection.lease_left().max(RELEASE_TIMEOUT))
    }

    /// Ends a session whose command never ran.
    pub fn withdraw(mut self) {
        let _ = self.close(self.connection.lease_left().min(RELEASE_TIMEOUT));
    }

    /// Fails the session, which marks a PW or EX lock. Unheard, it fails when its lease ends.
    pub fn abandon(mut self) {
        if self.connection.is_valid() {
            self.connection.abandon();
            let _ = self.await_end(SHORT_TIMEOUT);
        }
    }

    fn close(&mut self, patience: Duration) -> anyhow::Result<()> {
        self.connection.close().map_err(|_| Error::Lost)?;
        self.await_end(patience)
    }

    fn await_end(&mut self, patience: Duration) -> anyhow::Result<()> {
        let mut give_up_at = Time::now() + patience;
        loop {
            self.wait(None, give_up_at)?;
            while let Some(event) = self.connection.next_event() {
                match event {
                    Event::Closed => return Ok(()),
                    Event::Lost(error) => return Err(error.into()),
                    _ => {}
                }
            }
            if self.signals.next_interruption()?.is_some() {
                give_up_at = give_up_at.min(Time::now() + SHORT_TIMEOUT);
            }
            ensure!(Time::now() < give_up_at, "the server does not answer");
        }
    }
}
