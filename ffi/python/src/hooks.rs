//! Hands each call of a hook to Python, and waits for the outcome on the library's thread.

use std::sync::mpsc::{SyncSender, sync_channel};

use futures_channel::mpsc::{UnboundedSender, unbounded};
use heirlock::{ByteRange, ClientBuilder, Flush, Invalidation, LockId, Mode, Token};
use pyo3::prelude::*;

use crate::convert::Wrap;
use crate::failure::Outcome;
use crate::local::Local;
use crate::operation::Operation;

/// One call of a hook. Dropping it unfinished is a failure.
#[pyclass(frozen, module = "heirlock._native")]
pub struct Chore {
    #[pyo3(get)]
    lock_id: u128,
    #[pyo3(get)]
    range: Wrap<ByteRange>,
    /// An invalidation has none.
    #[pyo3(get)]
    token: Option<u64>,
    #[pyo3(get)]
    mode: &'static str,
    #[pyo3(get)]
    keep: Option<&'static str>,
    reply: Local<SyncSender<Option<String>>>,
}

#[pymethods]
impl Chore {
    fn finish(&self, failure: Option<String>) -> Outcome<()> {
        // It fails only if the chore has been finished before.
        let _ = self.reply.get()?.try_send(failure);
        Ok(())
    }
}

/// Also gives the [feed](Operation::feed) of chores, which has one at a time.
pub fn install(
    mut builder: ClientBuilder,
    flushes: bool,
    invalidates: bool,
) -> (ClientBuilder, Operation) {
    let (sender, receiver) = unbounded();
    if flushes {
        let sender = sender.clone();
        builder = builder.on_flush(move |&Flush { lock, range, token, mode, keep, .. }| {
            Ok(call(&sender, lock, range, Some(token), mode, keep)?)
        });
    }
    if invalidates {
        builder =
            builder.on_invalidate(move |&Invalidation { lock, range, mode, keep, .. }| {
                Ok(call(&sender, lock, range, None, mode, keep)?)
            });
    }
    (builder, Operation::feed(receiver))
}

fn call(
    python: &UnboundedSender<Chore>,
    lock: LockId,
    range: ByteRange,
    token: Option<Token>,
    mode: Mode,
    keep: Option<Mode>,
) -> Result<(), String> {
    let (reply, outcome) = sync_channel(1);
    // A chore that cannot be sent is dropped, which ends the wait below.
    let _ = python.unbounded_send(Chore {
        lock_id: lock.get(),
        range: Wrap(range),
        token: token.map(Token::get),
        mode: mode.name(),
        keep: keep.map(Mode::name),
        reply: Local::new(reply),
    });
    outcome.recv().map_err(|_| "the hooks' thread or task has ended")?.map_or(Ok(()), Err)
}
