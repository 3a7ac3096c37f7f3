//! A cache node. As a *primary* it caches stripes and mirrors the dirty ones; as a *backup* it
//! keeps other nodes' copies, and flushes them if their owner fails.

mod backup;
mod copies;
mod export;
mod flush;
mod mirror;
mod session;
mod stripes;

use std::net::TcpListener;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use heirlock::{Backup, Config, Error, Keys, NodeId};
use tokio::sync::watch;

use super::peer::Peer;
use super::rpc::{Answer, Call};
use super::store::StoreClient;
use super::{STRIPE_BYTES, nbd, net, rpc};
use copies::Primaries;
use session::Session;

const REJOIN_DELAY: Duration = Duration::from_millis(100);
/// How long a node that is told to stop waits for the lock server, the store and its primaries.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Settings {
    pub servers: String,
    /// This node's, and the volume's.
    pub keys: Option<Keys>,
    pub node: NodeId,
    pub lease: Duration,
    pub store: String,
    pub backup: Option<(NodeId, Peer)>,
    pub flush_interval: Duration,
    pub cache_bytes: u64,
    /// False only to show what is lost without a backup that claims.
    pub claims: bool,
}

impl Settings {
    fn stripes_max(&self) -> usize {
        (self.cache_bytes / STRIPE_BYTES as u64) as usize
    }

    /// Also the most copies that it keeps for another node.
    fn dirty_max(&self) -> usize {
        self.stripes_max() / 2
    }
}

/// What outlasts a session.
struct Node {
    settings: Settings,
    store: StoreClient,
    primaries: Primaries,
    presence: watch::Sender<Presence>,
}

enum Presence {
    Joining,
    Joined(Rc<Session>),
    Leaving,
}

/// Serves until `stop` finishes, then flushes and leaves.
pub async fn run(
    settings: Settings,
    nbd_listener: TcpListener,
    mirror_listener: Option<TcpListener>,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    tokio::pin!(stop);
    let store = tokio::select! {
        store = StoreClient::connect(Peer::new(settings.store.clone()), settings.keys.clone()) => store,
        () = &mut stop => return Ok(()),
    };
    let primaries = Primaries::new(settings.node, store.volume, settings.dirty_max());
    let presence = watch::Sender::new(Presence::Joining);
    let node = Rc::new(Node { settings, store, primaries, presence });
    tokio_uring::spawn(nbd::serve(nbd_listener, node.clone()));
    if let Some(listener) = mirror_listener {
        tokio_uring::spawn(node.clone().serve_primaries(listener));
    }
    loop {
        let session = tokio::select! {
            session = node.join() => session?,
            () = &mut stop => return Ok(()),
        };
        node.presence.send_replace(Presence::Joined(session.clone()));
        let running = session.run();
        tokio::pin!(running);
        tokio::select! {
            cause = &mut running => tracing::warn!(%cause, "the session is over; joining again"),
            () = &mut stop => {
                node.presence.send_replace(Presence::Leaving);
                let leaving = tokio::time::timeout(LEAVE_TIMEOUT, session.leave());
                tokio::pin!(leaving);
                let left = tokio::select! { left = &mut leaving => left, _ = running => leaving.await };
                let left = left.context("gave up waiting to leave; the backup has what was not flushed")?;
                return left.context("cannot leave cleanly; the backup has what was not flushed");
            }
        }
        node.presence.send_replace(Presence::Joining);
        tokio::select! {
            () = session.flush_after_loss() => {}
            () = &mut stop => return Ok(()),
        }
    }
}

impl Node {
    /// Tries for as long as the lock server is away, or an earlier session of this node lingers.
    async fn join(self: &Rc<Self>) -> Result<Rc<Session>, Error> {
        let Settings { ref servers, ref keys, node, lease, .. } = self.settings;
        // It names its backup only once that has agreed.
        let config = Config::new(servers).node(node).lease(lease).backup(Backup::WriteThrough);
        let config = keys.iter().cloned().fold(config, Config::keys);
        loop {
            match Session::begin(self.clone(), config.clone()).await {
                Err(error @ Error::Unreachable(_)) => {
                    tracing::warn!(%error, "waiting for the lock server")
                }
                outcome => return outcome,
            }
            tokio::time::sleep(REJOIN_DELAY).await;
        }
    }

    async fn serve_primaries(self: Rc<Self>, listener: TcpListener) {
        net::accept(listener, |reader, writer| {
            let node = self.clone();
            node.primaries.note_connection(&writer);
            rpc::serve(reader, writer, self.settings.keys.clone(), move |call| {
                std::future::ready(node.answer_primary(call))
            })
        })
        .await;
    }

    /// A copy makes a write safe only at a node that could claim its lock.
    fn answer_primary(&self, call: Call) -> Answer {
        let can_claim = match &*self.presence.borrow() {
            Presence::Joined(session) => session.client.is_valid(),
            Presence::Joining | Presence::Leaving => false,
        };
        if !can_claim && !matches!(call, Call::Drop { .. }) {
            return Answer::refusal("the backup has no valid session, so it could not claim");
        }
        self.primaries.answer(call)
    }
}
