//! The thread that calls the hooks, so that a slow one delays no heartbeat.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::task::{Wake, Waker};

use super::session::Session;
use crate::client::core::{Cache, Chore, Flush, Invalidation, Lanes, next_chore};
use crate::model::{LockId, Time};

pub type Hook<T> = Box<dyn Fn(T, FlushCompletion) + Send + Sync>;

#[derive(Default)]
pub struct Hooks {
    pub flush: Option<Hook<Flush>>,
    pub invalidate: Option<Hook<Invalidation>>,
}

struct Call(SyncSender<()>);

impl Wake for Call {
    fn wake(self: Arc<Self>) {
        // It fails if a call is waiting already, or there is no such thread.
        let _ = self.0.try_send(());
    }
}

/// What wakes the thread, and what it sleeps on.
pub fn calls() -> (Waker, Receiver<()>) {
    let (sender, receiver) = sync_channel(1);
    (Arc::new(Call(sender)).into(), receiver)
}

pub fn run(session: &Arc<Session>, hooks: &Hooks, calls: &Receiver<()>) {
    let mut last_shard = 0;
    while !session.caches.standing.has_halted() {
        let Some(chore) = next_chore(&mut &**session, &mut last_shard) else {
            calls.recv().expect("the session has the sender");
            continue;
        };
        let completion = FlushCompletion { session: Some(session.clone()), lock: chore.lock() };
        // Unwinding drops the completion, which fails the chore.
        let _ = catch_unwind(AssertUnwindSafe(|| match chore {
            Chore::Flush(it) => hooks.flush.as_ref().map(|hook| hook(it, completion)),
            Chore::Invalidate(it) => hooks.invalidate.as_ref().map(|hook| hook(it, completion)),
        }));
    }
}

/// After a change in their number, the shards that are left over are empty.
impl Lanes for &Session {
    type Part = Cache;

    fn count(&self) -> usize {
        self.shards.count()
    }

    fn with<R>(&mut self, shard: usize, act: impl FnOnce(&mut Cache) -> R) -> R {
        self.change(self.shards.lock(shard), |shard| act(&mut shard.cache))
    }
}

/// Reports the outcome of a [deferred flush](super::ClientBuilder::on_flush_deferred), from any
/// thread. Dropping it counts as a failure.
#[must_use = "dropping it fails the flush"]
pub struct FlushCompletion {
    session: Option<Arc<Session>>,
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
        let Some(session) = self.session.take().filter(|it| it.check_process().is_ok()) else {
            return;
        };
        // Once the session is over no lock is kept, and a host may well drop what it was doing.
        if let (Err(cause), false) = (&outcome, session.caches.standing.has_halted()) {
            tracing::warn!(lock = %self.lock, %cause, "a hook has failed; the lock is kept");
        }
        let _ =
            session.with_cache(self.lock, |it| it.finish_chore(self.lock, outcome, Time::now()));
    }
}

impl Drop for FlushCompletion {
    fn drop(&mut self) {
        if self.session.is_some() {
            let cause = if std::thread::panicking() {
                "the hook panicked"
            } else {
                "the hook dropped its completion"
            };
            self.finish(Err(cause.into()));
        }
    }
}

impl fmt::Debug for FlushCompletion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("FlushCompletion").field("lock", &self.lock).finish_non_exhaustive()
    }
}
