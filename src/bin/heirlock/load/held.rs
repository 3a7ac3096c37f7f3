//! Locks that are held only so that the server's table is large during a run.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use heirlock::{Config, Connection, Error, Event, LockId, Mode, Release};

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
    held: u64,
}

impl HeldLocks {
    /// Takes `count` locks, or fewer unless it `goes_on`, which is told how many so far.
    pub fn take(config: &Config, count: u64, mut goes_on: impl FnMut(u64) -> bool) -> Result<Self> {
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
            let locks = ids(prefix, count)
                .take_while(|lock| {
                    let (_, index) = lock.halves();
                    index % WINDOW != 0 || goes_on(index)
                })
                .fuse();
            held = pipeline(connection, locks, |it, lock| it.acquire(lock, Mode::Exclusive))
                .with_context(|| format!("cannot hold {count} locks"))?;
        }
        Ok(Self { sessions, prefix, held })
    }

    pub fn renew(&mut self) -> Result<()> {
        self.sessions
            .iter_mut()
            .try_for_each(|it| count_answers(it, Some(Duration::ZERO)).map(drop))
    }

    /// A bare `close` would buffer every release at once.
    pub fn release(mut self) -> Result<()> {
        for connection in self.sessions.iter_mut() {
            let locks = ids(self.prefix, self.held);
            pipeline(connection, locks, |it, lock| it.release(lock, Release::new().confirm(0)))?;
        }
        self.sessions.close()
    }
}

fn ids(prefix: u64, count: u64) -> impl Iterator<Item = LockId> {
    (0..count).map(move |index| LockId::pair(prefix, index))
}

/// Sends a request for each lock, waits for the answers, and says how many there were.
fn pipeline(
    connection: &mut Connection,
    mut locks: impl Iterator<Item = LockId>,
    send: impl Fn(&mut Connection, LockId) -> Result<(), Error>,
) -> Result<u64> {
    let (mut sent, mut answered) = (0, 0);
    loop {
        while sent - answered < WINDOW
            && let Some(lock) = locks.next()
        {
            send(connection, lock)?;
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
