//! The futures that take and upgrade a lock.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::Guard;
use super::pending::block_on;
use super::session::{Handle, Session};
use super::state::{Admission, LocalRequest, QueuePlace};
use crate::client::Error;
use crate::model::{CoarseTime, LockId, Mode, Refusal, Time};

/// Why [`Client::lock`](super::Client::lock) gave no ordinary guard.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// The lock was granted, but it is [unrecovered](Guard::is_unrecovered) or
    /// [suspect](Guard::is_suspect): storage may lack a failed writer's data. Like a poisoned
    /// mutex, it comes this way until someone repairs the data and [settles](Guard::settle) it.
    #[error("{}", Error::Unrecovered(.0.lock_id()))]
    Unrecovered(Guard),
    /// `WouldBlock`, `Timeout` or `Limit`.
    #[error("refused: {0}")]
    Refused(Refusal),
    /// The session is closing or has ended.
    #[error(transparent)]
    Session(Error),
}

impl LockError {
    /// The guard of an unrecovered lock, or else the plain error.
    pub fn into_guard(self) -> Result<Guard, Error> {
        match self {
            Self::Unrecovered(guard) => Ok(guard),
            Self::Refused(reason) => Err(Error::Refused(reason)),
            Self::Session(error) => Err(error),
        }
    }
}

impl From<Error> for LockError {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(reason) => Self::Refused(reason),
            error => Self::Session(error),
        }
    }
}

/// A request for a lock, made by [`Client::lock`](super::Client::lock).
///
/// It joins the queue when it is first polled. Dropping it at any point withdraws it.
#[must_use = "nothing is locked until it is awaited or `.wait()` is called"]
pub struct Acquire {
    /// Passes to the guard.
    handle: Option<Arc<Handle>>,
    attempt: Attempt,
}

impl Acquire {
    #[inline]
    pub(super) fn new(handle: Arc<Handle>, lock: LockId, mode: Mode) -> Self {
        Self { handle: Some(handle), attempt: Attempt::new(lock, mode, None) }
    }

    /// Is refused with `WouldBlock` rather than wait for anything but the server's answer: for a
    /// holder, an earlier request, a flush, or the end of jeopardy. Other sessions are still
    /// recalled, so a lock that they merely cache comes free for a retry.
    pub fn nowait(mut self) -> Self {
        self.attempt.request.nowait = true;
        self
    }

    /// Is refused with `Timeout` if it has not been granted this long after the first poll.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.attempt.request.timeout = Some(timeout);
        self
    }

    /// Blocks this thread until the request is answered.
    #[inline]
    pub fn wait(mut self) -> Result<Guard, LockError> {
        match self.take_from_cache() {
            Some(guard) => Ok(guard),
            None => block_on(self),
        }
    }

    #[inline(always)]
    fn take_from_cache(&mut self) -> Option<Guard> {
        let LocalRequest { lock, mode, .. } = self.attempt.request;
        let session = self.handle.as_ref().filter(|_| self.attempt.place.is_none())?;
        let admission =
            session.quietly(|state| state.admit_from_cache(lock, mode, CoarseTime::now()))?;
        Some(self.guard(admission))
    }

    #[inline(always)]
    fn guard(&mut self, Admission { slot, token, .. }: Admission) -> Guard {
        let LocalRequest { lock, mode, .. } = self.attempt.request;
        Guard { handle: self.handle.take(), slot, lock, mode, token }
    }

    fn poll_queue(&mut self, waker: &Waker) -> Poll<Result<Guard, LockError>> {
        let session = self.handle.as_ref().expect("polled after it was ready");
        let admission =
            ready!(self.attempt.poll(session, waker)).inspect_err(|_| self.handle = None)?;
        let guard = self.guard(admission);
        Poll::Ready(if admission.needs_repair {
            Err(LockError::Unrecovered(guard))
        } else {
            Ok(guard)
        })
    }
}

impl Future for Acquire {
    type Output = Result<Guard, LockError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.take_from_cache() {
            Some(guard) => Poll::Ready(Ok(guard)),
            None => self.poll_queue(context.waker()),
        }
    }
}

impl Drop for Acquire {
    #[inline]
    fn drop(&mut self) {
        if let Some(handle) = &self.handle {
            self.attempt.withdraw(handle);
        }
    }
}

/// A request for a stronger mode, made by [`Guard::upgrade`].
///
/// It joins the queue when it is first polled. Dropping it leaves the guard as it was.
#[must_use = "nothing is upgraded until it is awaited or `.wait()` is called"]
pub struct Upgrade<'a> {
    guard: &'a mut Guard,
    attempt: Attempt,
}

impl<'a> Upgrade<'a> {
    pub(super) fn new(guard: &'a mut Guard, mode: Mode) -> Self {
        Self { attempt: Attempt::new(guard.lock, mode, Some(guard.mode)), guard }
    }

    /// As [`Acquire::nowait`].
    pub fn nowait(mut self) -> Self {
        self.attempt.request.nowait = true;
        self
    }

    /// As [`Acquire::timeout`].
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.attempt.request.timeout = Some(timeout);
        self
    }

    /// Blocks this thread until the request is answered.
    pub fn wait(self) -> Result<(), Error> {
        block_on(self)
    }
}

impl Future for Upgrade<'_> {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { guard, attempt } = self.get_mut();
        let (held, wanted) = (guard.mode, attempt.request.mode);
        if held.covers(wanted) {
            return Poll::Ready(Ok(()));
        }
        if !wanted.covers(held) {
            return Poll::Ready(Err(Error::NotAnUpgrade { held, wanted }));
        }
        let admission = ready!(attempt.poll(guard.session(), context.waker()))?;
        (guard.mode, guard.token) = (wanted, admission.token);
        Poll::Ready(if admission.needs_repair {
            Err(Error::Unrecovered(guard.lock))
        } else {
            Ok(())
        })
    }
}

impl Drop for Upgrade<'_> {
    fn drop(&mut self) {
        self.attempt.withdraw(self.guard.session());
    }
}

/// What the two futures have in common.
struct Attempt {
    request: LocalRequest,
    place: Option<QueuePlace>,
}

impl Attempt {
    #[inline]
    fn new(lock: LockId, mode: Mode, held: Option<Mode>) -> Self {
        Self {
            request: LocalRequest { lock, mode, held, nowait: false, timeout: None },
            place: None,
        }
    }

    fn poll(&mut self, session: &Session, waker: &Waker) -> Poll<Result<Admission, Error>> {
        let mut stale = None;
        let answer = match self.place {
            Some(place) => session.with(|state| state.collect(place, waker, &mut stale)),
            None => session.with(|state| {
                state.check_lease_in(CoarseTime::now(), Time::now);
                let place = *self.place.insert(state.enqueue(&self.request, Time::now)?);
                state.collect(place, waker, &mut stale)
            }),
        };
        if answer.is_ready() {
            self.place = None;
        }
        answer
    }

    fn withdraw(&mut self, session: &Session) {
        if let Some(place) = self.place.take() {
            let mut stale = None;
            session.with(|state| state.withdraw(place, &mut stale));
        }
    }
}

impl fmt::Debug for Acquire {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Acquire").field(&self.attempt.request).finish()
    }
}

impl fmt::Debug for Upgrade<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Upgrade").field(&self.attempt.request).finish()
    }
}
