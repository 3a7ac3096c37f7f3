//! The poll-driven client.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::core::{Machine, Phase, Resumption};
use super::net::{Network, random};
use super::{Config, Error, Event, Held, Release, Request};
use crate::model::{Backup, ByteRange, LockId, Mode, NodeId, SessionId, Time, Token};
use crate::wire::Verdict;

/// One session, for a host with an event loop of its own. It takes no mutex, caches nothing,
/// and starts no thread except to look a host name up.
///
/// Requests only fill a buffer. [`poll`](Self::poll) sends it, reads answers and **renews the
/// lease**, so call it whenever the [descriptor](AsFd) is readable or
/// [`poll_timeout`](Self::poll_timeout) has passed, and then drain
/// [`next_event`](Self::next_event). Broken connections and server restarts are mended inside.
///
/// Dropping it without [`close`](Self::close) is a failure, once the lease has run out.
///
/// ```
/// use heirlock::{Connection, Event, Mode, Release};
///
/// # let server = heirlock::server::Server::start_temporary()?;
/// # let url = server.url();
/// let mut connection = Connection::connect(url)?;
/// connection.acquire("volume/7".into(), Mode::Exclusive)?;
/// 'session: loop {
///     connection.poll(None)?;
///     while let Some(event) = connection.next_event() {
///         match event {
///             Event::Granted { grant, .. } => {
///                 assert!(!grant.unrecovered && !grant.suspect);
///                 connection.release(grant.lock, Release::new())?;
///                 connection.close()?;
///             }
///             Event::Closed => break 'session,
///             Event::Lost(error) => return Err(error.into()),
///             _ => {}
///         }
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Connection {
    machine: Machine,
    network: Network,
}

impl Connection {
    /// Joins, and blocks until the session is ready. The first event is [`Event::Ready`].
    pub fn connect(config: impl Into<Config>) -> Result<Self, Error> {
        let mut connection = Self::start(config)?;
        while connection.machine.phase() == Phase::Joining {
            connection.exchange(Self::until_deadline)?;
        }
        connection.machine.failure().map_or(Ok(connection), Err)
    }

    /// Starts joining, and never blocks. [`Event::Ready`] follows, or [`Event::Lost`], as when no
    /// name resolves. Requests may be made at once.
    pub fn start(config: impl Into<Config>) -> Result<Self, Error> {
        let (session, network) = Network::open(&config.into())?;
        let mut connection = Self { machine: Machine::new(session, random()?), network };
        connection.flush();
        Ok(connection)
    }

    /// As [`Machine::resume`]. For `heirlock agent`; not part of the API.
    #[doc(hidden)]
    pub fn resume(
        config: Config,
        resumption: &Resumption,
        holds: impl IntoIterator<Item = (LockId, Mode, Token)>,
    ) -> Result<Self, Error> {
        // It has joined, so it never stops trying.
        let (session, network) = Network::open(&config.connect_timeout(Duration::MAX))?;
        Ok(Self { machine: Machine::resume(session, random()?, resumption, holds), network })
    }

    /// For `heirlock agent`; not part of the API.
    #[doc(hidden)]
    pub fn machine(&mut self) -> &mut Machine {
        &mut self.machine
    }

    /// This session's node, once it has joined.
    pub fn node(&self) -> Option<NodeId> {
        self.machine.session.identity().map(|(node, _)| node)
    }

    /// This session's id, once it has joined.
    pub fn session(&self) -> Option<SessionId> {
        self.machine.session.identity().map(|(_, session)| session)
    }

    /// The id of the cluster, once the session has joined. It stays the same across restarts and
    /// failovers, so a host can store it to notice that it has been pointed at another cluster.
    pub fn cluster(&self) -> Option<u128> {
        self.machine.session.cluster()
    }

    /// Whether the session's holds can be trusted at this instant. It reads the clock, so it is
    /// right even if the process was paused since the last poll.
    pub fn is_valid(&self) -> bool {
        Time::now() < self.machine.valid_until()
    }

    /// How much longer the holds can be trusted if no further heartbeat is answered.
    pub fn lease_left(&self) -> Duration {
        self.machine.valid_until() - Time::now()
    }

    /// Sends a heartbeat. The test that this returns passes once every notice that the server
    /// has sent by now has arrived. For `heirlock run`; not part of the API.
    #[doc(hidden)]
    pub fn catch_up(&mut self) -> impl Fn(&Self) -> bool + use<> {
        let renewed_until = self.machine.session.renew_early(Time::now());
        move |connection| connection.machine.valid_until() >= renewed_until
    }

    /// For the commands, to say why a server does not answer; not part of the API.
    #[doc(hidden)]
    pub fn core(&self) -> &super::core::Session {
        &self.machine.session
    }

    /// The ordinary hold on a lock, if all of its bytes have the same.
    pub fn held(&self, lock: LockId) -> Option<Held> {
        self.machine.held(lock, None)
    }

    /// The hold on a lock that was inherited from `session`.
    pub fn inherited(&self, session: SessionId, lock: LockId) -> Option<Held> {
        self.machine.held(lock, Some(session))
    }

    /// What is held of a lock, in order. With `inherited_from`, what was inherited from that session.
    pub fn held_ranges(
        &self,
        lock: LockId,
        inherited_from: Option<SessionId>,
    ) -> Vec<(ByteRange, Held)> {
        self.machine.held_ranges(lock, inherited_from)
    }

    /// Asks for a lock or a [range](Request::range), or upgrades the hold on it. Several requests on
    /// one lock may be unanswered, if they do not overlap.
    ///
    /// A mode that the hold already covers is answered with that hold's grant. Between PR and CW
    /// the hold first drops to CR, where it stays if the request is refused.
    #[inline]
    pub fn acquire(&mut self, lock: LockId, request: impl Into<Request>) -> Result<(), Error> {
        self.machine.request(lock, None, request.into(), Time::now)
    }

    /// Gives a hold up. Flush first: the lock may be someone else's from this call on.
    #[inline]
    pub fn release(&mut self, lock: LockId, how: Release) -> Result<(), Error> {
        self.machine.lower(lock, None, how)
    }

    /// Lowers a hold to `mode`, at once. Naming the held mode only says `settled` or a value.
    pub fn downgrade(&mut self, lock: LockId, mode: Mode, how: Release) -> Result<(), Error> {
        self.machine.lower(lock, Some(mode), how)
    }

    /// Withdraws the requests on a lock, and says whether there was one. If so, it will be
    /// refused: a grant that wins the race is given back.
    pub fn cancel(&mut self, lock: LockId) -> bool {
        self.machine.cancel(lock, None)
    }

    /// The same for only the requests that overlap `range`. With `inherited_from`, for the claims on
    /// that session.
    pub fn cancel_range(
        &mut self,
        lock: LockId,
        inherited_from: Option<SessionId>,
        range: impl Into<ByteRange>,
    ) -> bool {
        self.machine.cancel_range(lock, inherited_from, range.into())
    }

    /// As the backup of `session`, takes over its hold on a lock, ahead of every waiter. If the
    /// session has not failed yet, the claim waits until it does.
    ///
    /// The grant is in the failed session's mode. The mode named here
    /// serves only where a restarted server cannot know that.
    pub fn claim(
        &mut self,
        session: SessionId,
        lock: LockId,
        request: impl Into<Request>,
    ) -> Result<(), Error> {
        self.machine.request(lock, Some(session), request.into(), Time::now)
    }

    /// Withdraws a claim, as [`cancel`](Self::cancel) does a request.
    pub fn cancel_claim(&mut self, session: SessionId, lock: LockId) -> bool {
        self.machine.cancel(lock, Some(session))
    }

    /// Vouches that this node's mirror of `session` is unbroken since it was named, and that it
    /// has claimed every lock that it has data for. That ends the recovery period and clears the
    /// marks on the unclaimed locks. It is sent once those claims are answered, and is refused
    /// instead if one of them is cancelled, times out or meets a limit.
    pub fn done(&mut self, session: SessionId) -> Result<(), Error> {
        self.machine.conclude(session, Verdict::Done)
    }

    /// Ends the recovery period of `session` like [`done`](Self::done), but vouches for nothing:
    /// the unclaimed locks stay marked. Say this if the mirror was ever broken or lost.
    pub fn give_up(&mut self, session: SessionId) -> Result<(), Error> {
        self.machine.conclude(session, Verdict::GiveUp)
    }

    /// Changes this session's backup. Rely on it only after [`Event::BackupSet`].
    pub fn set_backup(&mut self, backup: Backup) -> Result<(), Error> {
        self.machine.set_backup(backup)
    }

    /// As [`Client::name_backup`](crate::Client::name_backup). [`Event::BackupSet`] answers it.
    pub fn name_backup(&mut self, node: NodeId, naming: u64) -> Result<(), Error> {
        self.machine.open_session()?.set_backup(Backup::Node(node), Some(naming), None)
    }

    /// Asks for [`Event::BackupAbsent`] and [`Event::BackupPresent`], from now on.
    pub fn watch_backup(&mut self) -> Result<(), Error> {
        self.machine.open_session()?.watch_backup()
    }

    /// As [`Client::publish`](crate::Client::publish).
    pub fn publish(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.machine.open_session()?.publish(bytes)
    }

    /// Asks for the live sessions. [`Event::Members`] answers it.
    pub fn list_members(&mut self) -> Result<(), Error> {
        self.machine.open_session()?.list_members(None)
    }

    /// As [`Client::watch_members`](crate::Client::watch_members), with events for its notices.
    pub fn watch_members(&mut self) -> Result<(), Error> {
        self.machine.open_session()?.watch_members()
    }

    /// Asks who holds and awaits a lock. [`Event::Inspected`] answers it.
    pub fn inspect(&mut self, lock: LockId) -> Result<(), Error> {
        self.machine.inspect(lock)
    }

    /// As [`Client::name_lock`](crate::Client::name_lock).
    pub fn name_lock(&mut self, name: &str) -> LockId {
        self.machine.name_lock(name)
    }

    /// Cancels every request, releases every hold and ends the session with no recovery. Flush
    /// first, and keep polling until [`Event::Closed`].
    pub fn close(&mut self) -> Result<(), Error> {
        self.machine.close()
    }

    /// Fails the session now, so that its backup need not wait for the lease. Call it only once
    /// this node has stopped writing, and keep polling until [`Event::Lost`].
    pub fn abandon(&mut self) {
        self.machine.abandon();
    }

    /// Sends what is buffered, waits up to `timeout` for something to happen (`None`: no limit),
    /// reads and runs the timers. It may return early with no event.
    pub fn poll(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        self.exchange(|this| match timeout.unwrap_or(Duration::MAX) {
            Duration::ZERO => Duration::ZERO,
            timeout => timeout.min(this.poll_timeout()),
        })
    }

    /// Sends what is buffered, as far as the sockets take it. Call this before waiting on the
    /// descriptor if requests were made or events taken since the last poll.
    pub fn flush(&mut self) {
        for line in self.machine.lines() {
            self.network.write(line, self.machine.link(line));
        }
    }

    /// How long the host may wait on the descriptor before it must poll anyway. Call it just
    /// before each wait: over RDMA, it is what makes the descriptor announce the next answer.
    pub fn poll_timeout(&mut self) -> Duration {
        if self.machine.has_events() { Duration::ZERO } else { self.until_deadline() }
    }

    /// The next answer or notice among what has been read.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.machine.next_event()
    }

    fn until_deadline(&mut self) -> Duration {
        let mut lines = self.machine.lines();
        if lines.any(|line| self.network.has_input(line) && self.machine.link(line).wants_input())
            || !self.network.prepare_to_sleep()
        {
            return Duration::ZERO;
        }
        self.machine.deadline() - Time::now()
    }

    fn exchange(&mut self, timeout: impl FnOnce(&mut Self) -> Duration) -> Result<(), Error> {
        // First, since a failed write moves the deadline up to the reconnect.
        self.flush();
        let timeout = timeout(self);
        self.network.wait(timeout)?;
        for line in self.machine.lines() {
            self.network.read(line, self.machine.link(line));
        }
        self.machine.handle_time(Time::now(), |session| self.network.keep_alive(session));
        self.network.truncate(self.machine.lines().len());
        self.network.run_errands(&mut self.machine.session);
        self.flush();
        Ok(())
    }
}

/// Readable when [`poll`](Connection::poll) has work. It stays the same across reconnects.
impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.network.as_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Connection");
        fields.field("node", &self.node()).field("session", &self.session()).finish_non_exhaustive()
    }
}
