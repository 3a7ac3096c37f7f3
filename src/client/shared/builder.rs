//! Setting a [`Client`] up, and starting its threads.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, io, thread};

use super::counted::Owner;
use super::hooks::{self, Hooks};
use super::pending::Answer;
use super::session::{Interest, Session};
use super::{Client, FlushCompletion, Pending, driver};
use crate::client::core::{CacheTerms, Common};
use crate::client::net::Network;
use crate::client::{Config, Error, Flush, Invalidation};
use crate::model::limits::CACHE_CAPACITY_DEFAULT;

type HookResult = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// A [`Client`]'s hooks and cache size. Made by [`Client::builder`].
#[must_use]
pub struct ClientBuilder {
    config: Config,
    cache_capacity: usize,
    spin: Duration,
    hooks: Hooks,
}

impl ClientBuilder {
    pub(super) fn new(config: Config) -> Self {
        let (spin, hooks) = (Duration::ZERO, Hooks::default());
        Self { config, cache_capacity: CACHE_CAPACITY_DEFAULT, spin, hooks }
    }

    /// How many idle locks or ranges to keep, 65,536 by default. The longest idle go first.
    /// With zero, each lock goes back to the server as soon as nobody here uses or awaits it, and
    /// the server hears of each downgrade at once.
    pub fn cache_capacity(self, cache_capacity: usize) -> Self {
        Self { cache_capacity, ..self }
    }

    /// How long a blocking `wait` polls for the server's answer before it sleeps, which saves the
    /// wake-up and keeps a core busy. By default it sleeps at once, and over RDMA it always does.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// Has `hook` write the cached data of [`Flush::range`] to storage before those bytes are
    /// released or downgraded. Guards may stand on the lock's other bytes meanwhile, so leave those
    /// alone. It is called only for bytes that have had a PW or EX guard since their last
    /// flush, and only once that guard is gone. It is also called before a new guard gets a newer
    /// token than those writes had. A PW guard that is upgraded gets one with no flush.
    ///
    /// It runs on a thread of its own, one call at a time, recalled locks first, and never starts
    /// in jeopardy. Those bytes admit nobody meanwhile, so the hook must not wait for them; and
    /// during a close it gets no other lock either. An error or a panic keeps the lock, and the
    /// call is repeated after 10 ms, doubling up to 1 s.
    pub fn on_flush<F>(self, hook: F) -> Self
    where
        F: Fn(&Flush) -> Result<(), Box<dyn std::error::Error + Send + Sync>>,
        F: Send + Sync + 'static,
    {
        self.on_flush_deferred(move |flush, completion| complete(completion, hook(&flush)))
    }

    /// Like [`on_flush`](Self::on_flush), which it replaces, for a host with I/O of its own:
    /// `hook` only starts the flush, and the completion reports on it later. Up to 1,024 flushes
    /// are in flight at once, one at a time for a lock.
    pub fn on_flush_deferred<F>(mut self, hook: F) -> Self
    where
        F: Fn(Flush, FlushCompletion) + Send + Sync + 'static,
    {
        self.hooks.flush = Some(Box::new(hook));
        self
    }

    /// Has `hook` drop what was cached of [`Invalidation::range`] under a PR, PW or EX guard, such
    /// as pages or a mapping, before those bytes are released or lowered to a mode that allows no
    /// caching. Guards may stand on the lock's other bytes, so leave those alone. It follows the
    /// [flush](Self::on_flush), on the same thread and by the same rules. It is not called when
    /// the session is lost, since the lock has then gone already.
    pub fn on_invalidate<F>(mut self, hook: F) -> Self
    where
        F: Fn(&Invalidation) -> Result<(), Box<dyn std::error::Error + Send + Sync>>,
        F: Send + Sync + 'static,
    {
        let deferred = move |invalidation, completion| {
            let explain = |cause| format!("what is cached cannot be dropped: {cause}").into();
            complete(completion, hook(&invalidation).map_err(explain));
        };
        self.hooks.invalidate = Some(Box::new(deferred));
        self
    }

    /// Joins, and blocks until the session is ready.
    pub fn connect(self) -> Result<Client, Error> {
        self.start().wait()
    }

    /// Starts joining. Dropping the future calls that off, and its [`timeout`](Pending::timeout)
    /// also covers the wait for an earlier life of the node.
    pub fn start(self) -> Pending<Result<Client, Error>> {
        self.start_with_threads().0
    }

    /// Like [`start`](Self::start), for a host that must know when the client's threads are gone,
    /// such as before it frees what the hooks use. They stop once the session has ended, or the
    /// last client, guard and future is dropped, and the hooks have returned.
    #[doc(hidden)]
    pub fn start_with_threads(self) -> (Pending<Result<Client, Error>>, Vec<JoinHandle<()>>) {
        let mut threads = Vec::new();
        let pending = match self.launch(&mut threads) {
            Ok(owner) => Pending::new(Some(owner.lend()), join(owner.clone())).keeping(owner),
            Err(error) => Pending::new(None, std::future::ready(Err(error))),
        };
        (pending, threads)
    }

    /// The same for [`connect`](Self::connect).
    #[doc(hidden)]
    pub fn connect_with_threads(self) -> Result<(Client, Vec<JoinHandle<()>>), Error> {
        let (client, mut threads) = self.start_with_threads();
        let client =
            client.wait().inspect_err(|_| threads.drain(..).for_each(|it| _ = it.join()))?;
        Ok((client, threads))
    }

    fn launch(self, threads: &mut Vec<JoinHandle<()>>) -> Result<Arc<Owner<Interest>>, Error> {
        let Self { config, cache_capacity: capacity, spin, hooks } = self;
        let (has_flush_hook, has_invalidate_hook) =
            (hooks.flush.is_some(), hooks.invalidate.is_some());
        let terms = CacheTerms { capacity, has_flush_hook, has_invalidate_hook };
        let ((session, network), (chore_waker, calls)) = (Network::open(&config)?, hooks::calls());
        let session = Arc::new(Session::new(session, terms, spin, chore_waker)?);
        network.watch_bell(&session.alarm.bell)?;
        // Made first, so that the driver stops if the other thread cannot start.
        let owner = Owner::new(Interest::new(session.clone()))?;
        let driven = session.clone();
        threads.push(spawn("heirlock-client", move || driver::run(&driven, network))?);
        if has_flush_hook || has_invalidate_hook {
            threads.push(spawn("heirlock-flush", move || hooks::run(&session, &hooks, &calls))?);
        }
        Ok(Arc::new(owner))
    }
}

async fn join(owner: Arc<Owner<Interest>>) -> Result<Client, Error> {
    Answer::new(owner.lend(), owner.with_common(Common::joined)).await?;
    let known =
        owner.with_common(|Common { session, .. }| session.identity().zip(session.cluster()));
    let ((node, session), cluster) = known?.expect("it has joined");
    owner.is_in_use.get_or_init(|| ());
    Ok(Client { handle: owner.lend(), _owner: owner, node, session, cluster })
}

fn complete(completion: FlushCompletion, outcome: HookResult) {
    match outcome {
        Ok(()) => completion.succeed(),
        Err(cause) => completion.fail(cause),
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
