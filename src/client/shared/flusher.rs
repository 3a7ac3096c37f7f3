//! The thread that calls the flush hook, so that a slow hook delays no heartbeat.

use std::fmt;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::session::Session;
use super::state::{Flush, Slot};
use crate::model::{LockId, Time};

pub type Hook = Box<dyn Fn(Flush, FlushCompletion) + Send + Sync>;

pub fn run(session: &Arc<Session>, hook: &Hook) {
    let next =
        || poll_fn(|context| session.with(|state| state.poll_flush(Time::now(), context.waker())));
    while let Some((slot, flush)) = pollster::block_on(next()) {
        let completion = FlushCompletion { session: Some(session.clone()), slot, lock: flush.lock };
        // Unwinding drops the completion, which fails the flush.
        let _ = catch_unwind(AssertUnwindSafe(|| hook(flush, completion)));
    }
}

/// Reports the outcome of a [deferred flush](super::ClientBuilder::on_flush_deferred), from any
/// thread. Dropping it counts as a failure.
#[must_use = "dropping it fails the flush"]
pub struct FlushCompletion {
    session: Option<Arc<Session>>,
    slot: Slot,
    lock: LockId,
}

impl FlushCompletion {
    /// Storage has everything that was written under the lock, which may now be handed on.
    pub fn succeed(mut self) {
        self.finish(Ok(()));
    }

    /// The lock is kept, and the hook is called again after a pause.
    pub fn fail(mut self, cause: impl fmt::Display) {
        self.finish(Err(cause.to_string().into()));
    }

    fn finish(&mut self, outcome: Result<(), Arc<str>>) {
        let Some(session) = self.session.take() else { return };
        if let Err(cause) = &outcome {
            tracing::warn!(lock = %self.lock, %cause, "a flush failed; the lock is kept");
        }
        session.with(|state| state.handle_flushed(self.slot, outcome, Time::now()));
    }
}

impl Drop for FlushCompletion {
    fn drop(&mut self) {
        if self.session.is_some() {
            self.finish(Err("the flush hook panicked or dropped its completion".into()));
        }
    }
}

impl fmt::Debug for FlushCompletion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("FlushCompletion").field("lock", &self.lock).finish_non_exhaustive()
    }
}
