//! The futures that take and upgrade a lock.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::session::{Handle, Session};
use super::{Guard, lead};
use crate::client::Error;
use crate::client::core::{Admission, Entered, LocalRequest, Place, Seat};
use crate::model::{ByteRange, LockId, Mode, Refusal, Time, Token};

/// Why [`Client::lock`](super::Client::lock) gave no ordinary guard.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// The lock was granted, but it is [unrecovered](Guard::is_unrecovered) or
    /// [suspect](Guard::is_suspect): storage may lack a failed writer's data. Like a poisoned
    /// mutex, it comes this way until someone repairs the data and [settles](Guard::settle) it.
    #[error("{}", Error::Unrecovered(.0.lock_id()))]
    Unrecovered(Guard),
    /// `WouldBlock`, `Timeout` or `Limit`.
    #[error("{}", Error::Refused(*.0))]
    Refused(Refusal),
    /// Any other error: the session is closing or has ended, the range is empty, the server is too
    /// old for ranges, or the process has forked.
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

/// As [`Error`]'s, since this is what `?` in `main` prints.
impl fmt::Debug for LockError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(reason) => fmt::Debug::fmt(&Error::Refused(*reason), formatter),
            _ => fmt::Display::fmt(self, formatter),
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
    handle: Option<Handle>,
    attempt: Attempt,
}

impl Acquire {
    #[inline(always)]
    pub(super) fn new(handle: Handle, lock: LockId, mode: Mode) -> Self {
        Self { handle: Some(handle), attempt: Attempt::new(LocalRequest::new(lock, mode)) }
    }

    /// Locks only these bytes. The session takes as much around them as is free, and so need not ask
    /// again for the next. On a lock where it keeps being recalled it takes less.
    pub fn range(mut self, range: impl Into<ByteRange>) -> Self {
        self.attempt.request.range = range.into();
        self
    }

    /// Asks the server for no more than the [`range`](Self::range).
    pub fn exact(mut self) -> Self {
        self.attempt.request.is_exact = true;
        self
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
        self.attempt.timeout = Some(timeout);
        self
    }

    /// Blocks this thread until the request is answered.
    #[inline(always)]
    pub fn wait(mut self) -> Result<Guard, LockError> {
        // Taken apart, it stays in registers.
        let handle = self.handle.take().expect("it was ready before");
        let (place, Attempt { request, timeout, .. }) = (self.attempt.place.take(), &self.attempt);
        let (request @ LocalRequest { lock, range, mode, .. }, timeout) = (*request, *timeout);
        std::mem::forget(self);
        let may_be_cached = place.is_none() && range.is_whole();
        let cell = if may_be_cached { handle.enter_cell(lock, mode) } else { None };
        let (seat, token) = match cell {
            Some((seat, token)) => (Some(seat), token),
            None => match wait_in_queue(&handle, Attempt { request, timeout, place }) {
                Ok(Admission { token, needs_repair: false }) => (None, token),
                Ok(Admission { token, .. }) => {
                    let guard = Guard::new(handle, None, request.share(), token);
                    return Err(LockError::Unrecovered(guard));
                }
                Err(error) => return Err(error.into()),
            },
        };
        Ok(Guard::new(handle, seat, request.share(), token))
    }

    fn poll_queue(&mut self, waker: &Waker) -> Poll<Result<Guard, LockError>> {
        let session = self.handle.as_ref().expect("polled after it was ready");
        self.attempt.poll(session, waker).map(|answer| self.finish(answer))
    }

    #[inline(always)]
    fn guard(&mut self, seat: Option<Seat>, token: Token) -> Guard {
        let handle = self.handle.take().expect("it is granted once");
        Guard::new(handle, seat, self.attempt.request.share(), token)
    }

    fn finish(&mut self, answer: Result<Admission, Error>) -> Result<Guard, LockError> {
        let Admission { token, needs_repair } = answer.inspect_err(|_| self.handle = None)?;
        let guard = self.guard(None, token);
        if needs_repair { Err(LockError::Unrecovered(guard)) } else { Ok(guard) }
    }
}

#[inline(never)]
fn wait_in_queue(session: &Session, mut attempt: Attempt) -> Result<Admission, Error> {
    attempt.wait(session)
}

impl Future for Acquire {
    type Output = Result<Guard, LockError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let LocalRequest { lock, range, mode, .. } = self.attempt.request;
        if let (Some(handle), None, true) = (&self.handle, &self.attempt.place, range.is_whole())
            && let Some((seat, token)) = handle.enter_cell(lock, mode)
        {
            return Poll::Ready(Ok(self.guard(Some(seat), token)));
        }
        self.poll_queue(context.waker())
    }
}

impl Drop for Acquire {
    #[inline(always)]
    fn drop(&mut self) {
        if let (Some(handle), Some(place)) = (&self.handle, self.attempt.place.take()) {
            withdraw(handle, self.attempt.request, place);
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
        let (range, held) = (guard.range, Some(guard.mode));
        let request = LocalRequest { range, held, ..LocalRequest::new(guard.lock, mode) };
        Self { attempt: Attempt::new(request), guard }
    }

    /// As [`Acquire::nowait`].
    pub fn nowait(mut self) -> Self {
        self.attempt.request.nowait = true;
        self
    }

    /// As [`Acquire::timeout`].
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.attempt.timeout = Some(timeout);
        self
    }

    /// Blocks this thread until the request is answered.
    pub fn wait(mut self) -> Result<(), Error> {
        if !self.is_needed()? {
            return Ok(());
        }
        let answer = self.attempt.wait(self.guard.session());
        self.finish(answer?)
    }

    fn is_needed(&self) -> Result<bool, Error> {
        self.guard.session().check_process()?;
        let (held, wanted) = (self.guard.mode, self.attempt.request.mode);
        let is_needed = !held.covers(wanted);
        if is_needed && !wanted.covers(held) {
            return Err(Error::NotAnUpgrade { held, wanted });
        }
        Ok(is_needed)
    }

    fn finish(&mut self, Admission { token, needs_repair }: Admission) -> Result<(), Error> {
        let (lock, held) = (self.guard.lock, self.guard.share());
        let (id, mode) = (*self.guard.id.get_mut(), self.attempt.request.mode);
        self.guard.session().with_cache(lock, |it| it.finish_upgrade(held, id, mode))?;
        (self.guard.mode, self.guard.token) = (mode, token);
        if needs_repair { Err(Error::Unrecovered(lock)) } else { Ok(()) }
    }
}

impl Future for Upgrade<'_> {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if !this.is_needed()? {
            return Poll::Ready(Ok(()));
        }
        let admission = ready!(this.attempt.poll(this.guard.session(), context.waker()))?;
        Poll::Ready(this.finish(admission))
    }
}

impl Drop for Upgrade<'_> {
    fn drop(&mut self) {
        if let Some(place) = self.attempt.place.take() {
            withdraw(self.guard.session(), self.attempt.request, place);
        }
    }
}

/// What the two futures have in common.
struct Attempt {
    request: LocalRequest,
    timeout: Option<Duration>,
    place: Option<Place>,
}

impl Attempt {
    #[inline(always)]
    fn new(request: LocalRequest) -> Self {
        Self { request, timeout: None, place: None }
    }

    /// Says if it has been admitted without queueing.
    fn enter(&mut self, session: &Session, will_block: bool) -> Result<Option<Admission>, Error> {
        if self.place.is_some() {
            return session.check_process().map(|()| None);
        }
        self.request.deadline = self.timeout.map_or(Time::NEVER, |timeout| Time::now() + timeout);
        session.with_shard(self.request.lock, |shard| {
            match shard.cache.enter(&self.request)? {
                Entered::Now(admission) => return Ok(Some(admission)),
                Entered::Queued(place) => self.place = Some(place),
            }
            shard.may_send |= will_block;
            Ok(None)
        })?
    }

    fn poll(&mut self, session: &Session, waker: &Waker) -> Poll<Result<Admission, Error>> {
        if let Some(admission) = self.enter(session, false)? {
            return Poll::Ready(Ok(admission));
        }
        let place = self.place.as_ref().expect("it has queued");
        place.poll(waker).map(|answer| self.collect(session, answer))
    }

    fn wait(&mut self, session: &Session) -> Result<Admission, Error> {
        if let Some(admission) = self.enter(session, true)? {
            return Ok(admission);
        }
        let place = self.place.as_ref().expect("it has queued");
        self.collect(session, lead::wait_for(session, self.request.lock, place))
    }

    fn collect(
        &mut self,
        session: &Session,
        answer: Result<Admission, Error>,
    ) -> Result<Admission, Error> {
        self.place = None;
        session.caches.collect(answer)
    }
}

pub(super) fn withdraw(session: &Session, request: LocalRequest, place: Place) {
    if session.check_process().is_ok() {
        place.forget_waker();
        let _ = session.with_cache(request.lock, |cache| cache.withdraw(&request, &place));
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
