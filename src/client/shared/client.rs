//! The handle that applications hold.

use std::fmt;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::counted::Owner;
use super::inherited::ClaimBatch;
use super::pending::Answer;
use super::session::{Handle, Interest};
use super::{Acquire, AcquireAll, Claimed, ClientBuilder, Inherited, Pending, Wanted, lead};
use crate::client::core::{Common, Part, Session, Ticket};
use crate::client::{Config, Error, Notice};
use crate::model::{Backup, ByteRange, LockId, LockState, Member, Mode, NodeId, SessionId};
use crate::wire::Verdict;

/// One session, shared by any number of threads and tasks. Clones are cheap.
///
/// Every operation returns a future that runs on any executor and has a blocking `wait`. A thread
/// of the library's renews the lease and mends broken connections.
///
/// Dropping the last clone, guard and future before [`close`](Self::close) has finished stops
/// everything, flushes and heartbeats too, so the session fails once its lease has run out.
///
/// It does not survive `fork`. In the child its guards are invalid, its calls fail with
/// [`Error::Forked`], and nothing touches the parent's session.
///
/// ```
/// use heirlock::{Client, Mode};
///
/// # let server = heirlock::server::Server::start_temporary()?;
/// # let url = server.url();
/// let client = Client::connect(url)?;
/// let guard = client.lock("volume/7", Mode::Exclusive).wait()?;
/// println!("writing with token {}", guard.token());
/// drop(guard);
/// client.close().wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Client {
    /// It goes first, so that the owner finds no reference left.
    pub(super) handle: Handle,
    pub(super) _owner: Arc<Owner<Interest>>,
    pub(super) cluster: u128,
    pub(super) node: NodeId,
    pub(super) session: SessionId,
}

impl Client {
    /// Joins with no hooks and the default cache, and blocks until the session is ready.
    pub fn connect(config: impl Into<Config>) -> Result<Self, Error> {
        Self::builder(config).connect()
    }

    /// For a client with hooks or another cache size, or to join without blocking.
    pub fn builder(config: impl Into<Config>) -> ClientBuilder {
        ClientBuilder::new(config.into())
    }

    /// This session's node.
    pub fn node(&self) -> NodeId {
        self.node
    }

    /// This session's id.
    pub fn session(&self) -> SessionId {
        self.session
    }

    /// The id of the cluster. It stays the same across restarts and failovers, so a host can store
    /// it to notice that it has been pointed at another cluster.
    pub fn cluster(&self) -> u128 {
        self.cluster
    }

    /// As [`Guard::is_valid`](super::Guard::is_valid), for all of the session's locks.
    pub fn is_valid(&self) -> bool {
        self.handle.is_valid()
    }

    /// Takes a lock, or [some bytes](Acquire::range) of it. One that the session has cached costs no system call and no allocation,
    /// unless it is held only in NL or CR, beside which a writer may have come and failed.
    ///
    /// Local users obey the mode table among themselves, first come first served. Locks are not
    /// reentrant: asking again while holding a guard can wait for ever, even in a shared mode.
    #[inline(always)]
    pub fn lock(&self, lock: impl Into<LockId>, mode: Mode) -> Acquire {
        Acquire::new(self.handle.clone(), lock.into(), mode)
    }

    /// Takes several locks or ranges, all or none. No two such calls can deadlock, in this session or
    /// between sessions, and one that meets nobody takes one round trip.
    ///
    /// It gives one guard for each lock, in the order in which the locks are first named. Ranges of
    /// one lock are joined: from the first byte to the last, in the weakest mode that covers them
    /// all. That guard covers the gaps too, and [settling](super::Guard::settle) it vouches for them:
    /// repair all of its [unrecovered ranges](super::Guard::unrecovered_ranges), or split them off.
    ///
    /// ```
    /// # use heirlock::{Client, Mode};
    /// # let server = heirlock::server::Server::start_temporary()?;
    /// # let client = Client::connect(server.url())?;
    /// let copy = [("from", Mode::ProtectedRead, 0..4096), ("to", Mode::Exclusive, 4096..8192)];
    /// let guards = client.lock_all(copy).wait()?;
    /// assert_eq!(guards[1].mode(), Mode::Exclusive);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn lock_all(&self, locks: impl IntoIterator<Item: Into<Wanted>>) -> AcquireAll {
        AcquireAll::new(self.handle.clone(), locks.into_iter().map(Into::into))
    }

    /// Flushes a cached lock and lowers it to PR, so that a failure of this session does not mark
    /// it. What was cached stays valid, and writing again takes a new grant. Finishes when the
    /// server has confirmed, even if there was nothing to do. Dropping the future does not stop it.
    ///
    /// It is refused with `WouldBlock` while a hold in PW or EX has a CW, PW or EX guard, and reports
    /// [`Error::FlushFailed`] as [`Guard::release`](super::Guard::release) does.
    pub fn clean(&self, lock: impl Into<LockId>) -> Pending<Result<(), Error>> {
        let lock = lock.into();
        let ticket = self.handle.with_cache(lock, |cache| cache.clean(lock)).flatten();
        Pending::of(self.handle.clone(), Some(lock), ticket, std::convert::identity)
    }

    /// The next notice. Once the session has ended and all are read, the error says how it ended:
    /// [`Error::Closed`] after a clean close.
    ///
    /// Each notice goes to one caller, and dropping the future loses none.
    pub fn next_notice(&self) -> Pending<Result<Notice, Error>> {
        let handle = self.handle.clone();
        Pending::new(Some(handle.clone()), async move {
            loop {
                match handle.with_common(Common::take_notice)? {
                    Ok(notice) => return notice,
                    // Whatever the answer, the next look finds the reason for it.
                    Err(ticket) => _ = Answer::new(handle.clone(), Ok(ticket)).await,
                }
            }
        })
    }

    /// As the backup of `session`, takes over its hold on a lock, ahead of every waiter. If that
    /// session has not failed yet, the claim waits until it does. Dropping the future withdraws it.
    pub fn claim(
        &self,
        session: SessionId,
        lock: impl Into<LockId>,
    ) -> Pending<Result<Inherited, Error>> {
        let claims =
            ClaimBatch::start(self.handle.clone(), session, vec![(lock.into(), ByteRange::WHOLE)]);
        Pending::new(Some(self.handle.clone()), async {
            let (_, answer) = claims.finish().await?.pop().expect("one answer for one lock");
            answer.map_err(Error::Refused)
        })
    }

    /// [Claims](Self::claim) many locks, and gives their outcomes in the same order. Dropping the
    /// future withdraws the claims, and releases those already granted unsettled.
    pub fn claim_all(
        &self,
        session: SessionId,
        locks: impl IntoIterator<Item: Into<LockId>>,
    ) -> Pending<Result<Vec<Claimed>, Error>> {
        self.claim_ranges(session, locks.into_iter().map(|lock| (lock, ByteRange::WHOLE)))
    }

    /// The same for ranges, with the outcomes in the same order. Each inherits exactly
    /// [what `session` had](Inherited::ranges) of it, and can be released apart from the others.
    /// But a claim of `..` is a plain claim, which is refused with `TooLate` if any byte is.
    ///
    /// Equal claims share a hold. One that otherwise overlaps a claim or a guard from the same
    /// session is refused with `Overlap`.
    pub fn claim_ranges(
        &self,
        session: SessionId,
        ranges: impl IntoIterator<Item = (impl Into<LockId>, impl Into<ByteRange>)>,
    ) -> Pending<Result<Vec<Claimed>, Error>> {
        let locks = ranges.into_iter().map(|(lock, range)| (lock.into(), range.into())).collect();
        let claims = ClaimBatch::start(self.handle.clone(), session, locks);
        Pending::new(Some(self.handle.clone()), claims.finish())
    }

    /// Vouches that this node's mirror of `session` is unbroken since it was named, and that it
    /// has claimed every lock that it has data for. That ends the recovery period and clears the
    /// marks on the unclaimed locks. Dropping the future does not stop it.
    ///
    /// It is sent once the claims under way are answered. It is refused with `Cancelled` if one
    /// of them is withdrawn first, and with `Limit` or `Overlap` if one of them is refused so. A
    /// claim that you have seen refused so is undecided too: repeat it after `Limit`, claim its
    /// other bytes after `Overlap`, or [give up](Self::give_up).
    pub fn done(&self, session: SessionId) -> Pending<Result<(), Error>> {
        self.start(|common| common.conclude(session, Verdict::Done))
    }

    /// Ends the recovery period of `session` like [`done`](Self::done), but vouches for nothing:
    /// the unclaimed locks stay marked. Say this if the mirror was ever broken or lost.
    pub fn give_up(&self, session: SessionId) -> Pending<Result<(), Error>> {
        self.start(|common| common.conclude(session, Verdict::GiveUp))
    }

    /// Changes this session's backup, and finishes when that is durable. One change may be under
    /// way at a time. Dropping the future does not stop it.
    pub fn set_backup(&self, backup: Backup) -> Pending<Result<(), Error>> {
        self.start(|common| common.set_backup(backup, None))
    }

    /// [Sets](Self::set_backup) a node as the backup, under a number that its notice of this
    /// session's failure will carry. Tell the backup that number first, and have it keep its copies
    /// under it: another process with the same node may have had a later turn.
    ///
    /// Each number must be higher than the last. A backup in the [`Config`] has 1, and
    /// `set_backup` takes the next.
    pub fn name_backup(&self, node: NodeId, naming: u64) -> Pending<Result<(), Error>> {
        self.start(|common| common.set_backup(Backup::Node(node), Some(naming)))
    }

    /// Asks for [`Notice::BackupAbsent`] whenever this session's backup has no session, which may be
    /// now, and for [`Notice::BackupPresent`] when it has one again.
    pub fn watch_backup(&self) -> Result<(), Error> {
        self.tell(Session::watch_backup)
    }

    /// Shows up to 256 bytes to whoever lists the [members](Self::members), in place of the last.
    /// It does not wait, and the library says it again to each new server.
    pub fn publish(&self, bytes: &[u8]) -> Result<(), Error> {
        self.tell(|session| session.publish(bytes))
    }

    /// The live sessions, this one among them, by node, as of some time after this call.
    pub fn members(&self) -> Pending<Result<Vec<Member>, Error>> {
        let ticket = self.handle.with_common(Common::list_members).flatten();
        Pending::new(Some(self.handle.clone()), Answer::new(self.handle.clone(), ticket))
    }

    /// Asks for a [`Notice::MemberJoined`] for each live session, and then for a notice of each
    /// change. They add up to the true list across reconnects and failovers, though a session that
    /// comes and goes while this one is cut off is never seen. From now on the library keeps that
    /// list, so [`members`](Self::members) costs only a round trip.
    pub fn watch_members(&self) -> Result<(), Error> {
        self.tell(Session::watch_members)
    }

    /// Who holds and awaits a lock. It recalls nobody. A hold that is only cached counts, and in a
    /// server's grace some may be missing.
    pub fn inspect(&self, lock: impl Into<LockId>) -> Pending<Result<LockState, Error>> {
        let lock = lock.into();
        let ticket = self.handle.with_cache(lock, |it| it.lane_mut().inspect_for_user(lock));
        Pending::new(Some(self.handle.clone()), Answer::new(self.handle.clone(), ticket.flatten()))
    }

    /// The lock that `name` stands for. The server is told the name, if it has at most 255 bytes,
    /// so that `heirlock locks` and `heirlock top` can show it.
    pub fn name_lock(&self, name: &str) -> LockId {
        let lock = name.into();
        // In a forked child, the next call on the lock says what is wrong.
        let _ = self.handle.with_cache(lock, |it| it.lane_mut().name_lock(lock, name));
        lock
    }

    /// Ends the session cleanly, for every clone. It refuses waiting and new requests, recalls the
    /// guards and **waits until all are dropped**, flushes, releases, and has the server confirm.
    /// With no server in reach it waits for one, or until its [`timeout`](Pending::timeout).
    /// Dropping the future does not stop it, as long as a clone of the client remains.
    ///
    /// A lock is never released unflushed. After five failed flushes of one lock in a row this
    /// reports [`Error::FlushFailed`], while the session lives on and keeps retrying. Call `close`
    /// again to go on waiting, or [`abandon`](Self::abandon) to leave the data to the backup.
    pub fn close(&self) -> Pending<Result<(), Error>> {
        self.start(|common| Ok(common.close()))
    }

    /// Fails the session now, so that its backup need not wait for the lease. Call it only once
    /// this node has stopped writing, flushes included.
    ///
    /// Guards are invalid from this call on, and nothing more is flushed. It finishes when the
    /// session has ended; with no server in reach it waits for one, or until its
    /// [`timeout`](Pending::timeout).
    pub fn abandon(&self) -> Pending<()> {
        Pending::of(self.handle.clone(), None, self.handle.with_common(Common::abandon), drop)
    }

    /// Polls an operation on `lock` while this thread reads the server's answers, as `wait` does, but
    /// for `limit` at most. It gives up at once if another thread is reading them, and over RDMA.
    #[doc(hidden)]
    pub fn poll_for<T>(
        &self,
        lock: LockId,
        limit: Duration,
        poll: impl FnMut(&Waker) -> Poll<T>,
    ) -> Option<T> {
        lead::poll_for(&self.handle, lock, limit, poll)
    }

    fn tell(&self, act: impl FnOnce(&mut Session) -> Result<(), Error>) -> Result<(), Error> {
        self.handle.with_common(|common| {
            common.session.standing().check_alive()?;
            act(&mut common.session)
        })?
    }

    fn start(
        &self,
        operation: impl FnOnce(&mut Common) -> Result<Ticket, Error>,
    ) -> Pending<Result<(), Error>> {
        let ticket = self.handle.with_common(operation).flatten();
        Pending::of(self.handle.clone(), None, ticket, std::convert::identity)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Client");
        fields.field("node", &self.node).field("session", &self.session).finish_non_exhaustive()
    }
}
