//! One client of the load: the only part of the drill that links the product.

use std::fs::File;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, bail};
use fastrand::Rng;
use heirlock::{Backup, Config, Connection, Event as Answer, LockId, Release, Token};

use super::history::{self, Event, Mode, Time, now};

pub const CLIENTS: usize = 6;
pub const LEASE: Duration = Duration::from_secs(2);
/// The locks that every client takes again and again.
pub const CONTENDED: Range<u32> = 0..4;

const MILLISECOND: Time = 1_000_000;
/// The longest that a lock is held, or left alone.
const PAUSE_MAX: Time = 20 * MILLISECOND;

pub fn node_of(client: usize) -> u32 {
    client as u32 + 1
}

/// The locks that a client never gives up. The next client waits for them, so a server that
/// forgets one causes a conflict.
pub fn kept_by(client: usize) -> Range<u32> {
    let first = 100 * node_of(client);
    first..first + 4
}

#[derive(clap::Args)]
pub struct Options {
    space: String,
    index: usize,
    /// How many its space has.
    clients: usize,
    seed_of_client: u64,
    servers: String,
}

/// Lives one session after another, until it is killed.
pub fn run(
    Options { space, index, clients, seed_of_client, servers }: Options,
) -> anyhow::Result<()> {
    let history = File::options().append(true).open(history::file_of(&space, index))?;
    let mut rng = Rng::with_seed(seed_of_client);
    // Writing through, a failed session leaves no marks for anyone to clear.
    let config = Config::new(servers).node(node_of(index)).backup(Backup::WriteThrough);
    let config = config.space(space).lease(LEASE).connect_timeout(Duration::from_secs(3600));
    loop {
        let locks = CONTENDED.chain(kept_by(index)).chain(kept_by((index + 1) % clients));
        let mut session = Session {
            connection: Connection::start(config.clone())?,
            locks: locks.map(|lock| (lock, State::Idle { until: 0 })).collect(),
            kept: kept_by(index),
            trusted_until: 0,
            history: &history,
            rng: rng.fork(),
        };
        while session.take_answers()? {
            session.note_trust()?;
            let pause = session.tend_locks()?.saturating_sub(now());
            session.connection.poll(Some(Duration::from_nanos(pause)))?;
        }
    }
}

#[derive(Clone, Copy)]
enum State {
    Idle { until: Time },
    Waiting { asked: Time },
    Held { token: Token, until: Time },
}

struct Session<'a> {
    connection: Connection,
    locks: Vec<(u32, State)>,
    kept: Range<u32>,
    trusted_until: Time,
    history: &'a File,
    rng: Rng,
}

impl Session<'_> {
    /// False once the session is lost.
    fn take_answers(&mut self) -> anyhow::Result<bool> {
        while let Some(answer) = self.connection.next_event() {
            match answer {
                Answer::Ready { session, .. } => {
                    self.record(Event::Joined { session: session.get() })?;
                }
                Answer::Granted { grant, .. } => self.take_grant(grant)?,
                Answer::Jeopardy => self.record(Event::Jeopardy)?,
                Answer::Resumed => self.record(Event::Resumed)?,
                Answer::Lost(error) => {
                    self.record(Event::Lost { cause: error.to_string() })?;
                    return Ok(false);
                }
                Answer::KnowledgeLost { .. } => self.record(Event::KnowledgeLost)?,
                // A hold is either brief or kept on purpose.
                Answer::Recall { .. } => {}
                other => bail!("unexpected: {other:?}"),
            }
        }
        Ok(true)
    }

    fn take_grant(&mut self, grant: heirlock::Grant) -> anyhow::Result<()> {
        let slot = self.locks.iter_mut().find(|(lock, _)| id(*lock) == grant.lock);
        let Some(&mut (lock, ref mut state @ State::Waiting { asked })) = slot else {
            bail!("never asked for: {grant:?}");
        };
        let mode = [Mode::Pr, Mode::Ex].into_iter().find(|&mode| theirs(mode) == grant.mode);
        let mode = mode.with_context(|| format!("in a mode never asked for: {grant:?}"))?;
        let is_kept = self.kept.contains(&lock);
        let until = if is_kept { Time::MAX } else { now() + self.rng.u64(..PAUSE_MAX) };
        *state = State::Held { token: grant.token, until };
        if grant.suspect {
            self.record(Event::KnowledgeLost)?;
        }
        self.record(Event::Granted { lock, mode, token: grant.token.get(), asked })
    }

    fn note_trust(&mut self) -> anyhow::Result<()> {
        // The clock first, so that a pause between the two readings cannot overstate the trust.
        let (at, left) = (now(), self.connection.lease_left());
        let until = at + left.as_nanos() as Time;
        if !left.is_zero() && until > self.trusted_until + MILLISECOND {
            self.trusted_until = until;
            self.record(Event::Trusted { until })?;
        }
        Ok(())
    }

    /// Asks and releases where it is time to, and says when it next is.
    fn tend_locks(&mut self) -> anyhow::Result<Time> {
        let mut next = Time::MAX;
        for place in 0..self.locks.len() {
            let (lock, state) = self.locks[place];
            let state = self.advance(lock, state)?;
            if let State::Idle { until } | State::Held { until, .. } = state {
                next = next.min(until);
            }
            self.locks[place].1 = state;
        }
        Ok(next)
    }

    fn advance(&mut self, lock: u32, state: State) -> anyhow::Result<State> {
        let (at, held) = (now(), self.connection.held(id(lock)).map(|held| held.token));
        Ok(match state {
            State::Idle { until } if until <= at => {
                let may_share = CONTENDED.contains(&lock) || self.kept.contains(&lock);
                let mode = if may_share && self.rng.bool() { Mode::Pr } else { Mode::Ex };
                self.connection.acquire(id(lock), theirs(mode))?;
                State::Waiting { asked: at }
            }
            State::Held { token, .. } if held != Some(token) => {
                self.record(Event::Vanished { lock })?;
                State::Idle { until: at }
            }
            State::Held { until, .. } if until <= at => {
                self.record(Event::Released { lock })?;
                self.connection.release(id(lock), Release::new())?;
                State::Idle { until: at + self.rng.u64(..PAUSE_MAX) }
            }
            state => state,
        })
    }

    fn record(&self, event: Event) -> anyhow::Result<()> {
        Ok(history::append(self.history, &(now(), event))?)
    }
}

fn id(lock: u32) -> LockId {
    LockId::new(lock.into())
}

fn theirs(mode: Mode) -> heirlock::Mode {
    match mode {
        Mode::Pr => heirlock::Mode::ProtectedRead,
        Mode::Ex => heirlock::Mode::Exclusive,
    }
}
