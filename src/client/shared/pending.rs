//! The future of every operation but taking and upgrading a lock.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::counted::Owner;
use super::lead;
use super::session::{Handle, Interest};
use crate::client::Error;
use crate::client::core::Ticket;
use crate::model::{LockId, Refusal, Time};

/// An operation that is under way. Await it on any runtime, or block with [`wait`](Self::wait).
///
/// The call that returned it has started the operation, and says what dropping it does.
#[must_use = "await it or call `.wait()` to learn the outcome"]
pub struct Pending<T> {
    /// There is none if the session could not be started.
    handle: Option<Handle>,
    operation: Operation<T>,
    /// For a join. It goes last, and so finds no reference that a thread would have to wait for.
    owner: Option<Arc<Owner<Interest>>>,
}

enum Operation<T> {
    /// The usual kind: the answer on a ticket, and the lock that it is about, if any.
    Plain(Answer, Option<LockId>, fn(Result<(), Error>) -> T),
    Composed(Pin<Box<dyn Future<Output = T> + Send + Sync>>),
}

impl<T> Pending<T> {
    pub(super) fn new(
        handle: Option<Handle>,
        future: impl Future<Output = T> + Send + Sync + 'static,
    ) -> Self {
        Self { handle, operation: Operation::Composed(Box::pin(future)), owner: None }
    }

    pub(super) fn keeping(self, owner: Arc<Owner<Interest>>) -> Self {
        Self { owner: Some(owner), ..self }
    }

    /// For an operation whose answer comes on a ticket.
    pub(super) fn of(
        handle: Handle,
        lock: Option<LockId>,
        ticket: Result<Ticket, Error>,
        finish: fn(Result<(), Error>) -> T,
    ) -> Self {
        Self {
            handle: None,
            owner: None,
            operation: Operation::Plain(Answer::new(handle, ticket), lock, finish),
        }
    }

    /// Blocks this thread until the operation is over.
    pub fn wait(self) -> T {
        match &self.operation {
            Operation::Plain(Answer { handle, ticket: Ok(ticket) }, Some(lock), finish) => {
                finish(handle.check_process().and_then(|()| lead::wait_for(handle, *lock, ticket)))
            }
            _ => pollster::block_on(self),
        }
    }

    fn limited<U: 'static>(
        mut self,
        limit: Duration,
        finish: fn(T) -> Result<U, Error>,
    ) -> Pending<Result<U, Error>>
    where
        T: 'static,
    {
        let handle = match &self.operation {
            Operation::Plain(answer, ..) => Some(answer.handle.clone()),
            Operation::Composed(_) => self.handle.take(),
        };
        let owner = self.owner.take();
        let mut alarm = handle.clone().map(|handle| Alarm::set(handle, Time::now() + limit));
        let future = poll_fn(move |context| {
            // An operation that has no error of its own would pass for done in a forked child.
            alarm.as_ref().map_or(Ok(()), |Alarm(answer, _)| answer.handle.check_process())?;
            if let Poll::Ready(outcome) = Pin::new(&mut self).poll(context) {
                return Poll::Ready(finish(outcome));
            }
            let Alarm(answer, _) = alarm.as_mut().expect("only a session keeps anyone waiting");
            Pin::new(answer).poll(context).map(|it| it.and(Err(Error::Refused(Refusal::Timeout))))
        });
        Pending { owner, ..Pending::new(handle, future) }
    }
}

impl<T: 'static> Pending<Result<T, Error>> {
    /// Is refused with `Timeout` if the operation is not over this long from now. What becomes of
    /// it then is what dropping this future does.
    pub fn timeout(self, limit: Duration) -> Self {
        self.limited(limit, std::convert::identity)
    }
}

impl Pending<()> {
    /// Is refused with `Timeout` if the operation is not over this long from now. It goes on.
    pub fn timeout(self, limit: Duration) -> Pending<Result<(), Error>> {
        self.limited(limit, Ok)
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        match &mut self.operation {
            Operation::Plain(answer, _, finish) => Pin::new(answer).poll(context).map(*finish),
            Operation::Composed(future) => future.as_mut().poll(context),
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// The answer on a ticket, or the reason why there is no ticket.
pub struct Answer<T = ()> {
    pub handle: Handle,
    ticket: Result<Ticket<T>, Error>,
}

impl<T> Answer<T> {
    pub fn new(handle: Handle, ticket: Result<Ticket<T>, Error>) -> Self {
        Self { handle, ticket }
    }
}

impl<T> Future for Answer<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.handle.check_process()?;
        self.ticket.as_ref().map_err(Error::clone)?.poll(context.waker())
    }
}

impl<T> Drop for Answer<T> {
    fn drop(&mut self) {
        if let (Ok(ticket), Ok(())) = (&self.ticket, self.handle.check_process()) {
            ticket.discard();
        }
    }
}

/// The session's driver answers it at its time.
struct Alarm(Answer, Time);

impl Alarm {
    fn set(handle: Handle, time: Time) -> Self {
        let ticket = handle.with_common(|common| {
            common.session.outlast(time);
            common.set_alarm(time)
        });
        Self(Answer::new(handle, ticket), time)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if let Self(Answer { handle, ticket: Ok(ticket) }, time) = &*self {
            let _ = handle.with_common(|common| common.clear_alarm(*time, ticket));
        }
    }
}
