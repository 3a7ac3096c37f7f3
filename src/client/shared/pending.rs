//! The future of every operation that has no options.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::session::Handle;
use super::state::{State, Ticket};
use crate::client::Error;

/// An operation that is under way. Await it on any runtime, or block with [`wait`](Self::wait).
///
/// The call that returned it has started the operation, and says what dropping it does.
#[must_use = "await it or call `.wait()` to learn the outcome"]
pub struct Pending<T>(Operation<T>);

enum Operation<T> {
    /// The usual kind, which needs no allocation.
    Plain(Answer, fn(Result<(), Error>) -> T),
    Composed(Pin<Box<dyn Future<Output = T> + Send + Sync>>),
}

impl<T> Pending<T> {
    pub(super) fn new(future: impl Future<Output = T> + Send + Sync + 'static) -> Self {
        Self(Operation::Composed(Box::pin(future)))
    }

    /// Blocks this thread until the operation is over.
    pub fn wait(self) -> T {
        block_on(self)
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        match &mut self.0 {
            Operation::Plain(answer, finish) => Pin::new(answer).poll(context).map(*finish),
            Operation::Composed(future) => future.as_mut().poll(context),
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// Tries once before setting a real waker up, which allocates.
#[inline]
pub fn block_on<F: Future + Unpin>(mut future: F) -> F::Output {
    match Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => pollster::block_on(future),
    }
}

/// The answer on a ticket.
pub struct Answer {
    handle: Arc<Handle>,
    ticket: Option<Ticket>,
}

impl Answer {
    pub fn new(handle: Arc<Handle>, ticket: Ticket) -> Self {
        Self { handle, ticket: Some(ticket) }
    }

    pub fn to(handle: Arc<Handle>, start: impl FnOnce(&mut State) -> Ticket) -> Self {
        let ticket = handle.with(start);
        Self::new(handle, ticket)
    }

    pub fn pending(self) -> Pending<Result<(), Error>> {
        Pending(Operation::Plain(self, std::convert::identity))
    }

    /// For an operation whose only error is the session's end, which also ends it.
    pub fn pending_either_way(self) -> Pending<()> {
        Pending(Operation::Plain(self, drop))
    }
}

impl Future for Answer {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let ticket = self.ticket.expect("polled after it was ready");
        let mut stale = None;
        let answer =
            self.handle.with(|state| state.tickets.poll(ticket, context.waker(), &mut stale));
        if answer.is_ready() {
            self.ticket = None;
        }
        answer
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let mut stale = None;
            self.handle.with(|state| state.tickets.discard(ticket, &mut stale));
        }
    }
}
