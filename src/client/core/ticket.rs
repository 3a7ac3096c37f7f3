//! Where an answer waits for the future that asked.

use std::sync::{Arc, PoisonError};
use std::task::{Poll, Waker};

use crate::client::Error;
use crate::client::sync::{Mutex, MutexGuard};

/// The asker has one clone and the core another. The core answers with its own state locked, so an
/// asker who withdraws finds its request either waiting or answered.
pub struct Ticket<T = ()>(Arc<Mutex<Stub<T>>>);

struct Stub<T> {
    answer: Option<Result<T, Error>>,
    is_over: bool,
    waker: Option<Waker>,
}

impl<T> Ticket<T> {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Stub { answer: None, is_over: false, waker: None })))
    }

    pub fn answered(answer: Result<T, Error>) -> Self {
        Self(Arc::new(Mutex::new(Stub { answer: Some(answer), is_over: true, waker: None })))
    }

    /// Issues one into a list, which sheds its dead ones rather than grow.
    pub(super) fn listed_in(list: &mut Vec<Self>) -> Self {
        if list.len() == list.capacity() {
            list.retain(Self::is_awaited);
        }
        let ticket = Self::new();
        list.push(ticket.clone());
        ticket
    }

    /// Only the first answer counts. A waker is the application's code, so it is handed out, to be
    /// woken once no mutex is held.
    pub(super) fn answer(&self, answer: Result<T, Error>, woken: &mut Vec<Waker>) {
        let mut stub = self.stub();
        if !std::mem::replace(&mut stub.is_over, true) {
            stub.answer = Some(answer);
            woken.extend(stub.waker.take());
        }
    }

    pub(super) fn is_awaited(&self) -> bool {
        !self.stub().is_over
    }

    /// Tells it from any other that exists at the same time.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Takes the answer, or arranges for `waker` to hear of it.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<T, Error>> {
        let mut stub = self.stub();
        if let Some(answer) = stub.answer.take() {
            return Poll::Ready(answer);
        }
        let is_known = stub.waker.as_ref().is_some_and(|known| known.will_wake(waker));
        let stale = if is_known { None } else { stub.waker.replace(waker.clone()) };
        // Dropping a waker may drop a task, and with it a future.
        drop((stub, stale));
        Poll::Pending
    }

    pub fn take_answer(&self) -> Option<Result<T, Error>> {
        self.stub().answer.take()
    }

    /// Call it with no mutex held when the future goes, so that the core never drops a waker.
    pub fn forget_waker(&self) {
        let stale = self.stub().waker.take();
        drop(stale);
    }

    /// The same, for an answer that needs no undoing.
    pub fn discard(&self) {
        self.stub().is_over = true;
        self.forget_waker();
    }

    fn stub(&self) -> MutexGuard<'_, Stub<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Clone for Ticket<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
