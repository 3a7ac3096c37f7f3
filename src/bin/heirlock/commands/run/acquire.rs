//! Waiting for the locks, through as many sessions as that takes.

use std::os::fd::AsFd;
use std::time::Duration;

use heirlock::internals::model::Time;
use heirlock::{Backup, Config, Error, Event, LockId, Refusal};
use nix::sys::signal::Signal;

use super::locks::{Held, Locks};
use super::session::{PARTING_MIN, Session};
use super::signals::{self, Signals};
use super::{Args, await_readable, holders, say};
use crate::remedies::{FOR_SESSIONS, with_remedy};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// Each try at a server that is at a limit may cost it two writes of its record.
const RETRY_DELAY_MAX: Duration = Duration::from_secs(5);
/// How long the record may keep a granted lock from being used, before the user is told.
const RECORD_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// `which` names the lock, if there are several.
    #[error("{} is busy (would-block); {holder}", .which.as_deref().unwrap_or("it"))]
    Busy { which: Option<String>, holder: String },
    #[error("timeout{}; {holder}", .which.as_ref().map_or(String::new(), |it| format!(" at {it}")))]
    Timeout { which: Option<String>, holder: String },
    #[error("the server does not answer ({0}); check that `heirlock serve` runs, or allow longer")]
    Silence(String),
    #[error("no server is active ({0}); allow longer than a failover takes, or check etcd")]
    NoneActive(String),
    #[error("the server cannot write its record; see `heirlock status`")]
    Unrecorded,
    #[error("an operator has evicted its session")]
    Evicted,
    #[error("{0}")]
    TwoClusters(String),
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
    pub locks: Vec<Held>,
    /// One for each name, in the order named.
    pub tokens: Vec<u64>,
    /// Knowledge is lost. The grant says so only of a failure that had a backup (R4).
    pub suspect: bool,
}

pub fn acquire<'a>(
    config: &Config,
    is_tied: bool,
    args: &Args,
    signals: &'a Signals,
) -> Result<(Session<'a>, Acquired), Failure> {
    let timeout = args.timeout.filter(|timeout| !timeout.is_zero());
    let give_up_at = timeout.map_or(Time::NEVER, |timeout| Time::now() + timeout);
    let mut config = config.clone().backup(args.backup());
    // Without a timeout, a wrong address must not hang a script.
    let mut is_patient = timeout.is_some();
    let mut pause = RETRY_DELAY;
    loop {
        if timeout.is_some() {
            config = config.connect_timeout(PARTING_MIN.max(give_up_at - Time::now()));
        }
        let mut session = Session::start(config.clone(), args.lease, is_tied, signals)?;
        let failure =
            match Wait::begin(&mut session, args, give_up_at).and_then(|it| it.finish(signals)) {
                Ok(acquired) => return Ok((session, acquired)),
                Err(failure) => failure,
            };
        let cluster = session.connection.cluster();
        config = cluster.into_iter().fold(config, Config::cluster);
        is_patient |= cluster.is_some() || session.connection.core().standby_heard_at.is_some();
        session.withdraw(timeout.is_none() || matches!(failure, Failure::Interrupted(_)));
        let may_pass = match failure {
            // It leaves the queue meanwhile: a grant to a stopped process would end as a mark.
            Failure::Interrupted(signal) if signals::suspends(signal) => {
                signals::take_effect(signal).map_err(Error::from)?;
                continue;
            }
            Failure::Client(Error::Unreachable(_) | Error::Lost) | Failure::NoneActive(_) => {
                pause = RETRY_DELAY;
                is_patient
            }
            Failure::NotAdmitted | Failure::Refused(Refusal::Limit) | Failure::Unrecorded => {
                pause = RETRY_DELAY_MAX.min(2 * pause);
                timeout.is_some()
            }
            _ => false,
        };
        if may_pass && !args.is_nowait() {
            let pause = pause.min(give_up_at - Time::now());
            await_readable([signals.as_fd()], Some(pause)).map_err(Error::from)?;
        }
        if !may_pass || args.is_nowait() || Time::now() >= give_up_at {
            return Err(failure);
        }
    }
}

/// One session's wait.
struct Wait<'a, 'b> {
    session: &'a mut Session<'b>,
    args: &'a Args,
    locks: Locks<'a>,
    give_up_at: Time,
    is_answering: bool,
    is_queued: bool,
    suspect: bool,
    /// As the server has confirmed it, unless a change is under way.
    backup: Option<Backup>,
}

impl<'a, 'b> Wait<'a, 'b> {
    fn begin(
        session: &'a mut Session<'b>,
        args: &'a Args,
        give_up_at: Time,
    ) -> Result<Self, Failure> {
        let locks = Locks::ask(&mut session.connection, args)?;
        let (is_answering, is_queued, suspect, backup) = (false, false, false, Some(args.backup()));
        Ok(Self { session, args, locks, give_up_at, is_answering, is_queued, suspect, backup })
    }

    fn finish(mut self, signals: &Signals) -> Result<Acquired, Failure> {
        let (mut granted, mut complain_at) = (None, Time::NEVER);
        loop {
            self.session.wait(None, self.give_up_at.min(complain_at))?;
            if let Some(signal) = signals.next_interruption().map_err(Error::from)? {
                return Err(Failure::Interrupted(signal));
            }
            while let Some(event) = self.session.connection.next_event() {
                self.handle(event)?;
            }
            if granted.is_none() && self.locks.first_missing().is_none() {
                // The notice comes over another connection, so a grant may have overtaken it.
                granted = Some(self.session.connection.catch_up());
                complain_at = Time::now() + RECORD_PATIENCE;
            }
            // Until the command starts nothing is written, so a failure meanwhile is to leave no mark.
            let wanted = if self.is_queued && granted.is_none() {
                Backup::WriteThrough
            } else {
                self.args.backup()
            };
            if self.backup.take_if(|it| *it != wanted).is_some() {
                self.session.connection.set_backup(wanted)?;
            }
            // With the lease nearly over, the command would be killed as it starts.
            // `kill_at` is then the present, so it must read the clock first.
            if let Some(has_caught_up) = &granted
                && self.backup.is_some()
                && has_caught_up(&self.session.connection)
                && self.session.kill_at() > Time::now()
            {
                return Ok(self.acquired());
            }
            if Time::now() >= complain_at {
                complain_at = Time::NEVER;
                if self.backup.is_none() && self.is_answering {
                    say(format_args!("the command cannot start yet: {}", Failure::Unrecorded));
                }
            }
            if Time::now() >= self.give_up_at {
                return Err(match granted {
                    _ if !self.is_answering => self.silence(),
                    Some(_) if self.backup.is_none() => Failure::Unrecorded,
                    _ => self.timeout(),
                });
            }
        }
    }

    fn acquired(&self) -> Acquired {
        let locks = self.locks.held();
        let token = |name: &String| {
            let id = LockId::from(name.as_str());
            locks.iter().find(|it| it.grant.lock == id).expect("all are held").grant.token.get()
        };
        let tokens = self.args.locks().iter().map(token).collect();
        let suspect = self.suspect || locks.iter().any(|it| it.grant.suspect);
        Acquired { locks, tokens, suspect }
    }

    fn advance(&mut self) -> Result<(), Failure> {
        let busy = self.locks.advance(&mut self.session.connection)?.map(|it| it.name);
        let Some(name) = busy else { return Ok(()) };
        let holder = holders::describe(self.session, name.into(), self.args);
        Err(Failure::Busy {
            which: self.which(name),
            holder: holder.unwrap_or(holders::HINT.into()),
        })
    }

    fn timeout(&mut self) -> Failure {
        let name = self.locks.first_missing().map_or(self.args.locks()[0].as_str(), |it| it.name);
        match holders::describe(self.session, name.into(), self.args) {
            Some(holder) => Failure::Timeout { which: self.which(name), holder },
            None => self.silence(),
        }
    }

    fn which(&self, name: &str) -> Option<String> {
        self.locks.are_several().then(|| format!("lock {name:?}"))
    }

    fn handle(&mut self, event: Event) -> Result<(), Failure> {
        let core = self.session.connection.core();
        if let Some(mixture) = self.session.mixture() {
            return Err(Failure::TwoClusters(mixture.into()));
        }
        match event {
            Event::Queued { .. } => self.is_queued = true,
            Event::BackupSet { backup, .. } => self.backup = Some(backup),
            Event::KnowledgeLost { .. } => self.suspect = true,
            Event::Ready { .. } | Event::Resumed => self.is_answering = true,
            Event::Jeopardy if self.args.is_nowait() => return Err(self.silence()),
            Event::Jeopardy => self.is_answering = false,
            Event::Granted { grant, extents, .. } => {
                self.locks.note_grant(grant, extents);
                self.advance()?;
            }
            Event::Refused { lock, reason: Refusal::WouldBlock, .. } => {
                self.locks.note_busy(lock);
                self.advance()?;
            }
            Event::Refused { reason, .. } => return Err(Failure::Refused(reason)),
            Event::Lost(error) => {
                return Err(match error {
                    Error::Refused(Refusal::Limit) => Failure::NotAdmitted,
                    Error::Lost if self.session.is_evicted() => Failure::Evicted,
                    Error::Unreachable(_)
                        if core.standby_heard_at.is_some() || core.is_unrecorded =>
                    {
                        self.silence()
                    }
                    error => error.into(),
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn silence(&self) -> Failure {
        let core = self.session.connection.core();
        match core.standby_heard_at {
            _ if core.is_unrecorded => Failure::Unrecorded,
            Some(_) => Failure::NoneActive(core.excuses()),
            None => Failure::Silence(core.excuses()),
        }
    }
}
