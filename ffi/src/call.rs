//! A waiting call, written once for both of its forms.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crate::failure::{Failure, Outcome};
use crate::session::Session;

/// Hands an answer to C by writing the call's outputs. Dropped instead, it gives back what was won.
pub trait Delivery: FnOnce() -> Outcome + Send + 'static {}

impl<T: FnOnce() -> Outcome + Send + 'static> Delivery for T {}

/// Does nothing until it is polled, and is withdrawn by being dropped.
pub trait Work: Future<Output: Delivery> + Send + 'static {}

impl<T: Future<Output: Delivery> + Send + 'static> Work for T {}

/// Which twin was called. Work on a lock has a `wait` of its own, which reads the server's answer
/// on the caller's thread, and spins if the options say so.
#[derive(Clone, Copy)]
pub enum Form {
    Blocking,
    Queued,
}

impl Form {
    pub async fn finish<F: Future>(
        self,
        future: F,
        wait: impl FnOnce(F) -> F::Output,
    ) -> F::Output {
        match self {
            Self::Blocking => wait(future),
            Self::Queued => future.await,
        }
    }
}

/// A call whose arguments have been checked.
pub struct Call<W> {
    pub work: W,
    /// Outlives the work and its delivery. A connect has none yet.
    pub session: Option<Arc<Session>>,
}

impl<W: Work> Call<W> {
    pub fn new(session: &Arc<Session>, work: W) -> Self {
        Self { work, session: Some(session.clone()) }
    }

    /// The blocking form.
    pub fn wait(self) -> Outcome {
        let _session = self.session;
        let mut work = pin!(self.work);
        // A cached lock is ready at once, and a real waker would cost it an allocation.
        let deliver = match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(deliver) => deliver,
            Poll::Pending => pollster::block_on(work),
        };
        deliver()
    }
}

/// The delivery of a call that has no outputs.
pub fn only<E: Into<Failure> + Send + 'static>(answer: Result<(), E>) -> impl Delivery {
    move || answer.map_err(Into::into)
}
