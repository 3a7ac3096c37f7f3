//! The future that takes several locks, all or none (X8).
//!
//! It first tries them all at once, without waiting. From the first that is refused it lets go of
//! the later ones, and waits for each in order of id. So it never waits while it keeps a higher lock,
//! and what it has let go of is only cached, which any recall takes away.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::acquire::withdraw;
use super::session::{Handle, Session};
use super::{Guard, lead};
use crate::client::Error;
use crate::client::core::{Admission, Entered, LocalRequest, Place};
use crate::model::{ByteRange, LockId, Mode, Refusal, Time};

/// One of the locks of [`Client::lock_all`](super::Client::lock_all). It converts from
/// `(lock, mode)` and `(lock, mode, range)`.
#[derive(Clone, Copy, Debug)]
pub struct Wanted(LocalRequest);

impl<L: Into<LockId>> From<(L, Mode)> for Wanted {
    fn from((lock, mode): (L, Mode)) -> Self {
        Self(LocalRequest::new(lock.into(), mode))
    }
}

impl<L: Into<LockId>, R: Into<ByteRange>> From<(L, Mode, R)> for Wanted {
    fn from((lock, mode, range): (L, Mode, R)) -> Self {
        Self(LocalRequest { range: range.into(), ..LocalRequest::new(lock.into(), mode) })
    }
}

/// Why [`Client::lock_all`](super::Client::lock_all) gave no ordinary guards. It is as
/// [`LockError`](super::LockError).
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum LockAllError {
    /// All were granted, but some are [unrecovered](Guard::is_unrecovered) or
    /// [suspect](Guard::is_suspect).
    #[error(
        "storage may lack a failed writer's data for some of the locks; repair it, then settle"
    )]
    Unrecovered(Vec<Guard>),
    /// `WouldBlock`, `Timeout` or `Limit`. None is held.
    #[error("{}", Error::Refused(*.0))]
    Refused(Refusal),
    /// Any other error, as for [`LockError::Session`](super::LockError::Session).
    #[error(transparent)]
    Session(Error),
}

impl LockAllError {
    /// The guards if some locks are unrecovered, or else the plain error.
    pub fn into_guards(self) -> Result<Vec<Guard>, Error> {
        match self {
            Self::Unrecovered(guards) => Ok(guards),
            Self::Refused(reason) => Err(Error::Refused(reason)),
            Self::Session(error) => Err(error),
        }
    }
}

/// As [`Error`]'s, since this is what `?` in `main` prints.
impl fmt::Debug for LockAllError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(reason) => fmt::Debug::fmt(&Error::Refused(*reason), formatter),
            _ => fmt::Display::fmt(self, formatter),
        }
    }
}

impl From<Error> for LockAllError {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(reason) => Self::Refused(reason),
            error => Self::Session(error),
        }
    }
}

/// A request for several locks, made by [`Client::lock_all`](super::Client::lock_all).
///
/// It starts when it is first polled. Dropping it at any point withdraws it, and unlocks what it has.
#[must_use = "nothing is locked until it is awaited or `.wait()` is called"]
pub struct AcquireAll {
    handle: Handle,
    /// Those that have no guard yet, in order of id, and what has become of each.
    rest: VecDeque<(LocalRequest, Option<Result<Entered, Error>>)>,
    guards: Vec<Guard>,
    /// Where the caller has first named each lock, in order of id.
    positions: Vec<usize>,
    needs_repair: bool,
    nowait: bool,
    timeout: Option<Duration>,
    has_started: bool,
}

impl AcquireAll {
    pub(super) fn new(handle: Handle, wanted: impl Iterator<Item = Wanted>) -> Self {
        let mut wanted = Vec::from_iter(wanted.map(|Wanted(request)| request).zip(0..));
        wanted.sort_unstable_by_key(|&(request, position)| (request.lock, position));
        let of_one_lock = wanted.chunk_by(|one, next| one.0.lock == next.0.lock);
        let (rest, positions): (VecDeque<_>, _) =
            of_one_lock.map(|all| ((join(all), None), all[0].1)).unzip();
        let guards = Vec::with_capacity(rest.len());
        Self {
            handle,
            rest,
            guards,
            positions,
            needs_repair: false,
            nowait: false,
            timeout: None,
            has_started: false,
        }
    }

    /// As [`Acquire::nowait`](super::Acquire::nowait), for each of the locks.
    pub fn nowait(mut self) -> Self {
        self.nowait = true;
        self
    }

    /// As [`Acquire::timeout`](super::Acquire::timeout), for all of them together.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// As [`Acquire::exact`](super::Acquire::exact), for each of the ranges.
    pub fn exact(mut self) -> Self {
        self.rest.iter_mut().for_each(|(request, _)| request.is_exact = true);
        self
    }

    /// Blocks this thread until the request is answered.
    pub fn wait(mut self) -> Result<Vec<Guard>, LockAllError> {
        match self.drive(|session, lock, place| Poll::Ready(lead::wait_for(session, lock, place))) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => unreachable!("each answer is waited for"),
        }
    }

    fn drive(
        &mut self,
        answer: impl Fn(&Session, LockId, &Place) -> Poll<Result<Admission, Error>>,
    ) -> Poll<Result<Vec<Guard>, LockAllError>> {
        self.handle.check_process()?;
        if !std::mem::replace(&mut self.has_started, true) {
            self.rest.iter().try_for_each(|(request, _)| request.range.check())?;
            self.try_all();
        }
        while let Some((request, entered)) = self.rest.front_mut() {
            let enter = || self.handle.with_cache(request.lock, |cache| cache.enter(request))?;
            let admission = match entered.get_or_insert_with(enter) {
                Ok(Entered::Now(admission)) => Ok(*admission),
                Ok(Entered::Queued(place)) => ready!(answer(&self.handle, request.lock, place)),
                Err(error) => Err(error.clone()),
            };
            *entered = None;
            match self.handle.caches.collect(admission) {
                Ok(Admission { token, needs_repair }) => {
                    self.guards.push(Guard::new(self.handle.clone(), None, request.share(), token));
                    self.needs_repair |= needs_repair;
                    self.rest.pop_front();
                }
                Err(Error::Refused(Refusal::WouldBlock)) if !self.nowait => {
                    self.let_go_of_the_rest()
                }
                Err(error) => {
                    self.let_go_of_the_rest();
                    self.guards.clear();
                    return Poll::Ready(Err(error.into()));
                }
            }
        }
        let mut guards = Vec::from_iter(self.guards.drain(..).zip(&self.positions));
        guards.sort_unstable_by_key(|it| it.1);
        let guards = guards.into_iter().map(|it| it.0).collect();
        Poll::Ready(if self.needs_repair {
            Err(LockAllError::Unrecovered(guards))
        } else {
            Ok(guards)
        })
    }

    /// Each shard's requests go in one write.
    fn try_all(&mut self) {
        let deadline = self.timeout.map_or(Time::NEVER, |timeout| Time::now() + timeout);
        let shards = &self.handle.shards;
        for first in 0..self.rest.len() {
            let (LocalRequest { lock, .. }, None) = self.rest[first] else { continue };
            let (index, shard) = shards.lock_for(lock);
            self.handle.change(shard, |shard| {
                let its_own = self
                    .rest
                    .range_mut(first..)
                    .filter(|it| it.0.lock.shard(shards.count()) == index);
                for (request, entered) in its_own.filter(|(_, entered)| entered.is_none()) {
                    (request.nowait, request.deadline) = (true, deadline);
                    *entered = Some(shard.cache.enter(request));
                }
                shard.send();
            });
        }
    }

    fn let_go_of_the_rest(&mut self) {
        for (request, entered) in &mut self.rest {
            match entered.take() {
                Some(Ok(Entered::Now(_))) => {
                    _ = self.handle.with_cache(request.lock, |cache| cache.leave(request.share()));
                }
                Some(Ok(Entered::Queued(place))) => withdraw(&self.handle, *request, place),
                Some(Err(_)) | None => {}
            }
            request.nowait = false;
        }
    }
}

/// One request for all that is wanted of a lock. A second would queue behind a rival that waits for
/// the first. An empty range stays empty, and so is refused.
fn join(all: &[(LocalRequest, usize)]) -> LocalRequest {
    let ranges = || all.iter().map(|(request, _)| request.range);
    let range = ranges().find(|it| it.is_empty()).or_else(|| ranges().reduce(ByteRange::hull));
    let mode = Mode::ALL.into_iter().find(|mode| all.iter().all(|it| mode.covers(it.0.mode)));
    let (range, mode) = range.zip(mode).expect("there is one, and EX covers every mode");
    LocalRequest { range, mode, ..all[0].0 }
}

impl Future for AcquireAll {
    type Output = Result<Vec<Guard>, LockAllError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().drive(|_, _, place| place.poll(context.waker()))
    }
}

impl Drop for AcquireAll {
    fn drop(&mut self) {
        self.let_go_of_the_rest();
    }
}

impl fmt::Debug for AcquireAll {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rest = Vec::from_iter(self.rest.iter().map(|(request, _)| request));
        formatter.debug_tuple("AcquireAll").field(&self.guards).field(&rest).finish()
    }
}
