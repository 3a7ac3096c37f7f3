//! Setting a [`Client`] up, and starting its threads.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::{fmt, io, thread};

use super::flusher::{self, Hook};
use super::session::{Handle, Session};
use super::state::State;
use super::{Client, Flush, FlushCompletion, driver};
use crate::client::{Config, Connection, Error};
use crate::model::limits::CACHE_CAPACITY_DEFAULT;

/// A [`Client`]'s flush hook and cache size. Made by [`Client::builder`].
#[must_use]
pub struct ClientBuilder {
    config: Config,
    cache_capacity: usize,
    hook: Option<Hook>,
}

impl ClientBuilder {
    pub(super) fn new(config: Config) -> Self {
        Self { config, cache_capacity: CACHE_CAPACITY_DEFAULT, hook: None }
    }

    /// How many idle locks to keep, 65,536 by default. The one idle for longest goes first. With
    /// zero, each lock goes back to the server as soon as nobody here uses or awaits it.
    pub fn cache_capacity(self, cache_capacity: usize) -> Self {
        Self { cache_capacity, ..self }
    }

    /// Has `hook` write a lock's cached data to storage before the lock is released or
    /// downgraded. It is called only for locks that have had a PW or EX guard since their last
    /// flush, and only once that guard is gone.
    ///
    /// It runs on a thread of its own, one call at a time, recalled locks first, and never starts
    /// in jeopardy. The lock admits nobody meanwhile, so the hook must not wait for it; and
    /// during a close it gets no other lock either. An error or a panic keeps the lock, and the
    /// call is repeated after 10 ms, doubling up to 1 s.
    pub fn on_flush<F>(self, hook: F) -> Self
    where
        F: Fn(&Flush) -> Result<(), Box<dyn std::error::Error + Send + Sync>>,
        F: Send + Sync + 'static,
    {
        self.on_flush_deferred(move |flush, completion| match hook(&flush) {
            Ok(()) => completion.succeed(),
            Err(cause) => completion.fail(cause),
        })
    }

    /// Like [`on_flush`](Self::on_flush), which it replaces, for a host with I/O of its own:
    /// `hook` only starts the flush, and the completion reports on it later. Up to 1,024 flushes
    /// are in flight at once.
    pub fn on_flush_deferred<F>(self, hook: F) -> Self
    where
        F: Fn(Flush, FlushCompletion) + Send + Sync + 'static,
    {
        Self { hook: Some(Box::new(hook)), ..self }
    }

    /// Joins, and blocks until the session is ready.
    pub fn connect(self) -> Result<Client, Error> {
        self.connect_with_threads().map(|(client, _detached)| client)
    }

    /// Like [`connect`](Self::connect), for a host that must know when the client's threads are
    /// gone, such as before it frees what the flush hook uses. They stop once the session has
    /// ended, or the last client, guard and future is dropped, and the hook has returned.
    #[doc(hidden)]
    pub fn connect_with_threads(self) -> Result<(Client, Vec<JoinHandle<()>>), Error> {
        let seed = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let connection = Connection::connect(self.config)?;
        let (node, id) = connection.node().zip(connection.session()).expect("it has joined");
        let valid_until = connection.machine.valid_until();
        let state = State::new(self.cache_capacity, self.hook.is_some(), valid_until, seed);
        let session = Arc::new(Session::new(state)?);
        // Made first, so that one thread stops if the other cannot start.
        let handle = Arc::new(Handle(session.clone()));
        let mut threads = Vec::new();
        if let Some(hook) = self.hook {
            let session = session.clone();
            threads.push(spawn("heirlock-flush", move || flusher::run(&session, &hook))?);
        }
        threads.push(spawn("heirlock-client", move || driver::run(&session, connection))?);
        Ok((Client { handle, node, session: id }, threads))
    }
}

/// The client never joins its threads: the last handle may be dropped on either of them.
fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(body)
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("ClientBuilder");
        fields.field("config", &self.config).field("cache_capacity", &self.cache_capacity);
        fields.finish_non_exhaustive()
    }
}
