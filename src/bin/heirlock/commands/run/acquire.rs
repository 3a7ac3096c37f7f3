//! Waiting for the lock.

use std::time::Duration;

use heirlock::internals::model::Time;
use heirlock::{Config, Error, Event, Grant, Refusal, Request};
use nix::sys::signal::Signal;

use super::Args;
use super::session::Session;
use super::signals::{self, Signals};
use crate::remedies::{FOR_SESSIONS, with_remedy};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("it is busy (would-block); `heirlock locks` shows who has it")]
    Busy,
    #[error("timeout; `heirlock locks` shows who has it")]
    Timeout,
    #[error("the server does not answer; check that `heirlock serve` runs")]
    Silence,
    #[error("refused: {}", with_remedy(*.0))]
    Refused(Refusal),
    #[error("refused: limit; {FOR_SESSIONS}")]
    NotAdmitted,
    #[error("interrupted by {0}")]
    Interrupted(Signal),
    #[error(transparent)]
    Client(#[from] Error),
}

pub struct Acquired {
    pub grant: Grant,
    /// Knowledge is lost. The grant says so only of a failure that had a backup (R4).
    pub suspect: bool,
}

pub fn acquire<'a>(
    config: &Config,
    args: &Args,
    signals: &'a Signals,
) -> Result<(Session<'a>, Acquired), Failure> {
    let timeout = args.timeout.filter(|timeout| !timeout.is_zero());
    let give_up_at = timeout.map_or(Time::NEVER, |timeout| Time::now() + timeout);
    loop {
        let mut session = Session::start(config.clone(), args.lease, signals)?;
        let failure = match await_grant(&mut session, args, signals, give_up_at) {
            Ok(acquired) => return Ok((session, acquired)),
            Err(failure) => failure,
        };
        session.withdraw();
        match failure {
            // It leaves the queue meanwhile: a grant to a stopped process would end as a mark.
            Failure::Interrupted(signal) if signals::suspends(signal) => {
                signals::take_effect(signal).map_err(Error::from)?;
            }
            failure => return Err(failure),
        }
    }
}

fn await_grant(
    session: &mut Session,
    args: &Args,
    signals: &Signals,
    give_up_at: Time,
) -> Result<Acquired, Failure> {
    let nowait = args.nowait || args.timeout == Some(Duration::ZERO);
    let (lock, request) = (session.connection.name_lock(&args.lock), Request::new(args.mode));
    session.connection.acquire(lock, if nowait { request.nowait() } else { request })?;
    let (mut granted, mut is_answering, mut suspect) = (None, false, false);
    loop {
        session.wait(None, give_up_at)?;
        if let Some(signal) = signals.next_interruption().map_err(Error::from)? {
            return Err(Failure::Interrupted(signal));
        }
        while let Some(event) = session.connection.next_event() {
            match event {
                // The notice comes over another connection, so the grant may have overtaken it.
                Event::Granted { grant, .. } => {
                    granted = Some((grant, session.connection.catch_up()))
                }
                Event::KnowledgeLost { .. } => suspect = true,
                Event::Refused { reason: Refusal::WouldBlock, .. } => return Err(Failure::Busy),
                Event::Refused { reason, .. } => return Err(Failure::Refused(reason)),
                Event::Lost(Error::Refused(Refusal::Limit)) => return Err(Failure::NotAdmitted),
                Event::Lost(error) => return Err(error.into()),
                Event::Ready { .. } | Event::Resumed => is_answering = true,
                Event::Jeopardy if nowait => return Err(Failure::Silence),
                Event::Jeopardy => is_answering = false,
                _ => {}
            }
        }
        // With the lease nearly over, the command would be killed as it starts.
        // `kill_at` is then the present, so it must read the clock first.
        if let Some((grant, has_caught_up)) = &granted
            && has_caught_up(&session.connection)
            && session.kill_at() > Time::now()
        {
            return Ok(Acquired { grant: *grant, suspect: suspect || grant.suspect });
        }
        if Time::now() >= give_up_at {
            return Err(if is_answering { Failure::Timeout } else { Failure::Silence });
        }
    }
}
