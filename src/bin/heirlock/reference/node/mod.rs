//! A cache node on [`heirlock::mirror`]. As a *primary* it caches a volume and mirrors its writes;
//! as a *backup* it keeps other nodes' copies, and flushes them if their owner fails.

mod backup;
mod cache;
mod export;
mod idle;
mod mirror;
mod report;
mod session;
mod spin;
mod streams;

use std::cell::RefCell;
use std::io;
use std::net::TcpListener;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream};
use heirlock::mirror::Offer;
use heirlock::{Backup, Config, Error, Keys, LockId, Mode, NodeId, Token};
use tokio::sync::watch;

use super::patch::Patch;
use super::peer::Peer;
use super::rpc::Caller;
use super::store::StoreClient;
use super::waits::Waits;
use super::{monitor, nbd};
use backup::Primaries;
use report::{Counts, STORE};
use session::Session;
use spin::Spin;

const REJOIN_DELAY: Duration = Duration::from_millis(100);
/// How long a node that is told to stop waits for the lock server, the store and its primaries.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(60);
const LEFTOVERS_IN_FLIGHT_MAX: usize = 256;

pub enum BackupChoice {
    None,
    Auto,
    Fixed(NodeId, Rc<Peer>),
}

/// Where a write must be for a flush, or its FUA, to be answered.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum FlushTo {
    /// Synced in the store, so that it survives a power cut
    Store,
    /// In the memory of two nodes, so that it survives the death of one
    Mirror,
}

pub struct Settings {
    /// Where the lock server is, and its keys.
    pub config: Config,
    /// This node's, and the volume's.
    pub keys: Option<Keys>,
    pub node: NodeId,
    pub lease: Duration,
    pub store: String,
    pub backup: BackupChoice,
    pub domain: String,
    /// Where other nodes find its mirror port. Empty if they cannot.
    pub mirror_address: String,
    pub flush_interval: Duration,
    pub flush_to: FlushTo,
    pub cache_bytes: usize,
    pub spin: Duration,
    /// False only to show what is lost without a backup that claims.
    pub claims: bool,
}

impl Settings {
    /// Also the most that it keeps for another node.
    fn unflushed_max(&self) -> usize {
        self.cache_bytes / 2
    }

    /// For how long the store or a backup may be silent.
    fn patience(&self) -> Duration {
        self.lease.max(Duration::from_secs(1))
    }
}

pub struct Listeners {
    pub nbd: TcpListener,
    pub mirror: Option<TcpListener>,
    pub metrics: Option<TcpListener>,
}

/// What outlasts a session.
struct Node {
    settings: Settings,
    offer: Offer,
    store: Rc<StoreClient>,
    primaries: Primaries,
    /// It is a backup from when it has joined, which may be long before it serves I/O.
    session: RefCell<Weak<Session>>,
    presence: watch::Sender<Presence>,
    /// How many lost sessions have writes that the store has yet to be offered.
    leftovers: watch::Sender<usize>,
    spin: Spin,
    waits: Waits,
    counts: Counts,
}

enum Presence {
    Joining,
    Serving(Rc<Session>),
    Leaving,
}

/// Serves until `stop` finishes, then flushes and leaves.
pub async fn run(
    settings: Settings,
    listeners: Listeners,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    tokio::pin!(stop);
    let starting = monitor::start(listeners.metrics)?;
    let address = Peer::new(settings.store.clone());
    let store = tokio::select! {
        store = StoreClient::connect(address, settings.keys.clone(), settings.patience()) => store,
        () = &mut stop => return Ok(()),
    };
    let node = Node::new(settings, store);
    starting.watch(node.clone());
    tokio_uring::spawn(nbd::serve(listeners.nbd, node.clone()));
    if let Some(listener) = listeners.mirror {
        tokio_uring::spawn(node.clone().serve_primaries(listener));
    }
    let (logger, spinner) = (node.clone(), node.clone());
    tokio_uring::spawn(async move { logger.waits.log_long_ones().await });
    tokio_uring::spawn(async move { spinner.spin.run().await });
    loop {
        let session = tokio::select! {
            session = node.join() => session?,
            () = &mut stop => return node.stop_without_a_session().await,
        };
        let running = session.run();
        tokio::pin!(running);
        tokio::select! {
            cause = &mut running => tracing::warn!(%cause, "the session is over; joining again"),
            Err(error) = node.open_for_io(&session) => {
                let _ = session.client.close().timeout(node.settings.patience()).await;
                return Err(error);
            }
            () = &mut stop => {
                node.presence.send_replace(Presence::Leaving);
                let leaving = tokio::time::timeout(LEAVE_TIMEOUT, async {
                    node.await_leftovers().await;
                    session.leave().await
                });
                tokio::pin!(leaving);
                let left = tokio::select! { left = &mut leaving => left, _ = running => leaving.await };
                let left = left.context("gave up waiting to leave; the backup has what was not flushed")?;
                return left.context("cannot leave cleanly; the backup has what was not flushed");
            }
        }
        node.presence.send_replace(Presence::Joining);
        node.primaries.copies.borrow_mut().session_ended();
        // Joining does not wait for this: it may have the only copy of another node's writes.
        node.leftovers.send_modify(|count| *count += 1);
        tokio_uring::spawn(node.clone().offer_leftovers(session.mirror.leftovers()));
    }
}

impl Node {
    fn new(settings: Settings, store: Rc<StoreClient>) -> Rc<Self> {
        let group = format!("volume {}", store.volume.id);
        let offer = Offer::new(&group, &settings.domain, &settings.mirror_address);
        Rc::new(Self {
            offer: offer.expect("the flags have been checked"),
            primaries: Primaries::new(settings.node, settings.unflushed_max()),
            session: RefCell::default(),
            presence: watch::Sender::new(Presence::Joining),
            leftovers: watch::Sender::new(0),
            spin: Spin::new(settings.spin),
            waits: Waits::new(report::CAUSES),
            counts: Counts::default(),
            settings,
            store,
        })
    }

    fn session(&self) -> Option<Rc<Session>> {
        self.session.borrow().upgrade()
    }

    /// Once it has had a session it may have copies, and so nothing makes it stop trying.
    async fn join(self: &Rc<Self>) -> Result<Rc<Session>, Error> {
        let Settings { ref config, node, lease, .. } = self.settings;
        // It names its backup only once that has agreed.
        let config = config.clone().node(node).lease(lease).backup(Backup::WriteThrough);
        let config = config.program("heirlock cache-node").publish(self.offer.to_bytes());
        let mut last_logged = String::new();
        loop {
            let error = match Session::begin(self.clone(), config.clone()).await {
                Ok(session) => {
                    self.session.replace(Rc::downgrade(&session));
                    return Ok(session);
                }
                Err(error) => error,
            };
            let passes = matches!(error, Error::Unreachable(_) | Error::Lost | Error::Banned(_));
            if !passes && self.counts.sessions.get() == 0 {
                return Err(error);
            }
            if std::mem::replace(&mut last_logged, error.to_string()) != last_logged {
                tracing::warn!(%error, "waiting for the lock server");
            }
            tokio::time::sleep(REJOIN_DELAY).await;
        }
    }

    async fn stop_without_a_session(&self) -> anyhow::Result<()> {
        let offered = tokio::time::timeout(LEAVE_TIMEOUT, self.await_leftovers()).await;
        offered.context("stopped with writes that the store lacks; only a backup may have them")?;
        let bytes = self.primaries.copies.borrow().bytes();
        ensure!(
            bytes == 0,
            "stopped with {bytes} bytes of other nodes' writes, which it could not hand over without the lock server"
        );
        Ok(())
    }

    async fn dial(&self, peer: &Peer) -> io::Result<Rc<Caller>> {
        Caller::connect(peer, self.settings.keys.as_ref(), self.settings.patience()).await
    }

    async fn open_for_io(&self, session: &Rc<Session>) -> anyhow::Result<()> {
        self.await_leftovers().await;
        let (fence, stripe) = self.store.describe().await.highest_fence;
        let probe = || session.client.lock(self.store.volume.lock(stripe), Mode::Null);
        let open = || _ = self.presence.send_replace(Presence::Serving(session.clone()));
        // NL waits only for a grace, in which nothing is written, or for this stripe's recovery.
        let mut probed = probe().nowait().await.or_else(|error| error.into_guard());
        if probed.is_err() {
            open();
            probed = probe().await.or_else(|error| error.into_guard());
        }
        if let Ok(guard) = probed {
            let token = guard.token().get();
            drop(guard.release());
            ensure!(
                token >= fence,
                "the store has seen the token {fence}, and this lock server gives only {token}, so no \
                 write could be flushed; use the volume's own lock server, or set this one's clock \
                 right and restart it, or stop the store and all of its nodes and remove its .tokens file"
            );
        }
        open();
        Ok(())
    }

    async fn await_leftovers(&self) {
        let _ = self.leftovers.subscribe().wait_for(|&count| count == 0).await;
    }

    /// Mostly the backup has seen to them, and the store refuses. But a lock server that has
    /// forgotten the session tells no backup.
    async fn offer_leftovers(self: Rc<Self>, leftovers: Vec<(LockId, Token, Patch)>) {
        let writes = leftovers.into_iter().map(|(lock, token, patch)| {
            self.waits.during(
                STORE,
                Some(lock.halves().1),
                self.store.write(lock.halves().1, token, patch),
            )
        });
        let outcomes: Vec<_> =
            stream::iter(writes).buffer_unordered(LEFTOVERS_IN_FLIGHT_MAX).collect().await;
        if !outcomes.is_empty() {
            let fenced = outcomes.iter().filter(|it| it.is_err()).count();
            tracing::warn!(stripes = outcomes.len(), fenced, "flushed a lost session's stripes");
        }
        self.leftovers.send_modify(|count| *count -= 1);
    }
}
