//! Locks, or ranges of one, that are held only so that the server's table is large during a run.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use heirlock::{ByteRange, Config, Connection, Error, Event, LockId, Mode, Release, Request};

use super::gaps::Gaps;
use super::sessions::{Sessions, check_event};

/// The longest there is, so that its heartbeats hardly disturb the run.
const LEASE: Duration = Duration::from_secs(60);
/// Unanswered requests, which bounds the buffers at both ends however many locks there are.
const WINDOW: u64 = 8192;

pub struct HeldLocks {
    /// One, or none if there is nothing to hold.
    sessions: Sessions,
    /// The ids are `prefix:0`, `prefix:1` and so on, and need no memory.
    prefix: u64,
    /// With these, it holds the ranges around them instead.
    gaps: Option<Gaps>,
    held: u64,
}

impl HeldLocks {
    /// Takes `count` locks, or fewer unless it `goes_on`, which is told how many so far.
    pub fn take(
        config: &Config,
        count: u64,
        gaps: Option<Gaps>,
        mut goes_on: impl FnMut(u64) -> bool,
    ) -> Result<Self> {
        let join = |config| Sessions::join(config, usize::from(count > 0));
        let quiet = config.clone().lease(LEASE);
        let mut sessions = match join(&quiet) {
            // The server's `--max-lease` is lower.
            Err(error) if matches!(error.downcast_ref(), Some(Error::Config(_))) => join(config)?,
            joined => joined?,
        };
        let prefix = fastrand::u64(..);
        let mut held = 0;
        for connection in sessions.iter_mut() {
            let indices = (0..count).take_while(|&it| it % WINDOW != 0 || goes_on(it)).fuse();
            let acquire = |it: &mut Connection, index| {
                let (lock, range) = place(prefix, gaps, index);
                it.acquire(lock, Request::new(Mode::Exclusive).range(range))
            };
            let things = if gaps.is_some() { "ranges" } else { "locks" };
            held = pipeline(connection, indices, acquire)
                .with_context(|| format!("cannot hold {count} {things}"))?;
        }
        Ok(Self { sessions, prefix, gaps, held })
    }

    pub fn renew(&mut self) -> Result<()> {
        self.sessions
            .iter_mut()
            .try_for_each(|it| count_answers(it, Some(Duration::ZERO)).map(drop))
    }

    /// A bare `close` would buffer every release at once.
    pub fn release(mut self) -> Result<()> {
        for connection in self.sessions.iter_mut() {
            pipeline(connection, 0..self.held, |it, index| {
                let (lock, range) = place(self.prefix, self.gaps, index);
                it.release(lock, Release::new().range(range).confirm(0))
            })?;
        }
        self.sessions.close()
    }
}

fn place(prefix: u64, gaps: Option<Gaps>, index: u64) -> (LockId, ByteRange) {
    gaps.map_or((LockId::pair(prefix, index), ByteRange::WHOLE), |it| (it.lock, it.held(index)))
}

/// Sends a request for each index, waits for the answers, and says how many there were.
fn pipeline(
    connection: &mut Connection,
    mut indices: impl Iterator<Item = u64>,
    send: impl Fn(&mut Connection, u64) -> Result<(), Error>,
) -> Result<u64> {
    let (mut sent, mut answered) = (0, 0);
    loop {
        while sent - answered < WINDOW
            && let Some(index) = indices.next()
        {
            send(connection, index)?;
            sent += 1;
        }
        if answered == sent {
            return Ok(answered);
        }
        answered += count_answers(connection, None)?;
    }
}

fn count_answers(connection: &mut Connection, timeout: Option<Duration>) -> Result<u64> {
    connection.poll(timeout)?;
    let mut answers = 0;
    while let Some(event) = connection.next_event() {
        match event {
            Event::Granted { .. } | Event::Released { .. } => answers += 1,
            Event::Refused { reason, .. } => {
                bail!(
                    "refused with {reason}; lower --held, or raise the server's --max-locks or --max-memory"
                )
            }
            event => check_event(event, connection)?,
        }
    }
    Ok(answers)
}
