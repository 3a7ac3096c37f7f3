//! The host's session, through its losses and the agent's restarts, and the fence around it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use heirlock::internals::client::core::Resumption;
use heirlock::internals::model::{ModeSet, Time};
use heirlock::{
    Config, Connection, Error, Event, Held, LockId, Mode, Release, Request, Token, Value,
};

use super::Letter;
use super::fence::Fence;
use super::watchdog::Device;

const REJOIN_PAUSE: Duration = Duration::from_secs(1);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Session {
    config: Config,
    fence: Option<Fence<Device>>,
    /// None from when the session is lost until no program holds more than NL.
    connection: Option<Connection>,
    /// The servers have confirmed all that this session holds, at some time.
    has_restated: bool,
    /// It is lost, and programs still believe in its locks.
    is_doomed: bool,
    /// The last join has met a refusal that waiting will not mend.
    is_turned_away: bool,
    rejoin_at: Time,
    /// The answers that wait for a lowering to be confirmed, by its lock and context.
    unconfirmed: BTreeMap<(LockId, u64), Vec<Letter>>,
    lowerings: u64,
}

impl Session {
    /// It joins at the first [`tend`](Self::tend) that finds no lock in use.
    pub fn new(config: Config, fence: Option<Fence<Device>>) -> Self {
        Self {
            config,
            fence,
            connection: None,
            has_restated: false,
            is_doomed: false,
            is_turned_away: false,
            rejoin_at: Time(0),
            unconfirmed: BTreeMap::new(),
            lowerings: 0,
        }
    }

    pub fn resume(
        &mut self,
        resumption: &Resumption,
        holds: impl IntoIterator<Item = (LockId, Mode, Token)>,
    ) -> Result<(), Error> {
        self.connection = Some(Connection::resume(self.config.clone(), resumption, holds)?);
        Ok(())
    }

    pub fn resumption(&mut self) -> Option<Resumption> {
        self.connection.as_mut()?.machine().resumption()
    }

    pub fn is_lost(&self) -> bool {
        self.connection.is_none()
    }

    /// Whether requests are to fail, rather than wait for a session.
    pub fn is_hopeless(&self) -> bool {
        self.is_doomed || self.is_turned_away
    }

    /// Sends what is buffered, which the journal must have by now. Says what to wait for, and how long.
    pub fn flush(&mut self) -> Option<(BorrowedFd<'_>, Duration)> {
        let connection = self.connection.as_mut()?;
        connection.flush();
        let timeout = connection.poll_timeout();
        Some(((*connection).as_fd(), timeout))
    }

    pub fn read(&mut self) -> Result<(), Error> {
        self.connection.iter_mut().try_for_each(|it| it.poll(Some(Duration::ZERO)))
    }

    /// Adds to `awaited` the locks for which others may have begun or ceased to wait, and to
    /// `letters` the answers that are now due.
    pub fn next_event(
        &mut self,
        awaited: &mut Vec<LockId>,
        letters: &mut Vec<Letter>,
    ) -> Option<Event> {
        loop {
            let machine = self.connection.as_mut()?.machine();
            let event = machine.next_event_noting(|lock| awaited.push(lock));
            self.has_restated = self.has_restated || machine.has_restated();
            match event? {
                Event::Recall { lock, .. } => awaited.push(lock),
                Event::Released { lock, context, .. } | Event::Downgraded { lock, context, .. } => {
                    letters.extend(self.unconfirmed.remove(&(lock, context)).unwrap_or_default());
                }
                event @ Event::Ready { .. } => {
                    self.is_turned_away = false;
                    return Some(event);
                }
                Event::Lost(error) => {
                    self.is_turned_away =
                        matches!(error, Error::Denied(_) | Error::Banned(_) | Error::Config(_));
                    letters.extend(std::mem::take(&mut self.unconfirmed).into_values().flatten());
                    (self.connection, self.has_restated) = (None, false);
                    return Some(Event::Lost(error));
                }
                event => return Some(event),
            }
        }
    }

    /// `is_in_use` says whether a program holds more than NL.
    pub fn tend_fence(&mut self, is_in_use: bool) -> io::Result<()> {
        let (now, lease_left) = (Time::now(), self.lease_left());
        self.fence.iter_mut().try_for_each(|fence| fence.tend(now, is_in_use, lease_left))
    }

    /// Replaces a lost session when it may. The new one is of `cluster`, if any.
    pub fn tend(&mut self, is_in_use: bool, cluster: Option<u128>) -> Result<(), Error> {
        let (now, was_doomed) = (Time::now(), self.is_doomed);
        self.is_doomed = self.is_lost() && is_in_use;
        if self.is_doomed && !was_doomed {
            tracing::error!("locks are in use that other hosts may now get; stop using them");
        }
        if self.is_lost() && !is_in_use && now >= self.rejoin_at {
            self.rejoin_at = now + REJOIN_PAUSE;
            let config = cluster.into_iter().fold(self.config.clone(), Config::cluster);
            self.connection = Some(Connection::start(config)?);
        }
        Ok(())
    }

    fn lease_left(&self) -> Duration {
        lease_left(self.connection.as_ref().filter(|_| self.has_restated))
    }

    /// Arms the watchdog for a grant, and says whether that may be passed on.
    pub fn cover(&mut self) -> io::Result<bool> {
        let lease_left = || lease_left(self.connection.as_ref());
        match &mut self.fence {
            Some(fence) => fence.cover(Time::now(), lease_left),
            None => Ok(!lease_left().is_zero()),
        }
    }

    pub fn held(&self, lock: LockId) -> Option<Held> {
        self.connection.as_ref()?.held(lock)
    }

    /// The modes for which other hosts wait behind this one's hold.
    pub fn awaited(&mut self, lock: LockId) -> ModeSet {
        self.connection.as_mut().map_or(ModeSet::EMPTY, |it| it.machine().awaited(lock))
    }

    /// Says whether it has asked. It does not while it could not pass the grant on.
    pub fn ask(&mut self, name: &str, request: Request) -> bool {
        let lease_left = self.lease_left();
        let is_ample = self.fence.as_ref().is_none_or(|fence| fence.is_ample(lease_left));
        let connection = self.connection.as_mut().filter(|_| is_ample && !lease_left.is_zero());
        connection.is_some_and(|connection| {
            let lock = connection.name_lock(name);
            connection.acquire(lock, request).is_ok()
        })
    }

    pub fn cancel(&mut self, lock: LockId) {
        self.connection.as_mut().map(|connection| connection.cancel(lock));
    }

    /// Says whether an answer will come.
    pub fn inspect(&mut self, lock: LockId) -> bool {
        self.connection.as_mut().is_some_and(|connection| connection.inspect(lock).is_ok())
    }

    /// Lowers a hold to `keep`, or releases it. Says whether it could.
    pub fn lower(&mut self, lock: LockId, keep: Option<Mode>, value: Option<Value>) -> bool {
        let connection = self.connection.as_mut().expect("there is a hold");
        self.lowerings += 1;
        let how = value.into_iter().fold(Release::new().confirm(self.lowerings), Release::value);
        let outcome = match keep {
            Some(mode) => connection.downgrade(lock, mode, how),
            None => connection.release(lock, how),
        };
        outcome.map(|()| self.unconfirmed.insert((lock, self.lowerings), Vec::new())).is_ok()
    }

    /// Where to put what is to be sent once the lock's lowerings are confirmed, unless they are.
    pub fn after_lowerings(&mut self, lock: LockId) -> Option<&mut Vec<Letter>> {
        self.unconfirmed.range_mut((lock, 0)..=(lock, u64::MAX)).next_back().map(|(_, it)| it)
    }

    /// Ends it, if a server answers soon. No program may hold more than NL.
    pub fn close(&mut self, letters: &mut Vec<Letter>) -> Result<(), Error> {
        letters.extend(std::mem::take(&mut self.unconfirmed).into_values().flatten());
        let Some(connection) = self.connection.as_mut() else { return Ok(()) };
        let give_up_at = Time::now() + CLOSE_TIMEOUT;
        connection.close()?;
        while Time::now() < give_up_at {
            connection.poll(Some(give_up_at - Time::now()))?;
            let mut events = std::iter::from_fn(|| connection.next_event());
            if events.any(|event| matches!(event, Event::Closed | Event::Lost(_))) {
                self.connection = None;
                break;
            }
        }
        Ok(())
    }
}

fn lease_left(connection: Option<&Connection>) -> Duration {
    connection.map_or(Duration::ZERO, Connection::lease_left)
}
