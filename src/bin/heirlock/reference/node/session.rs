//! One session of a node. What it caches is good for that session only.

use std::rc::Rc;

use heirlock::{Client, Config, Error, Flush, FlushCompletion, Notice};
use tokio::sync::{Mutex, SetOnce, mpsc};

use super::Node;
use super::mirror::Mirror;
use super::stripes::Stripes;

/// Locks kept per stripe that the cache has room for: they are small, and save a round trip.
const LOCKS_PER_STRIPE: usize = 2;

type FlushRequest = (Flush, FlushCompletion);

pub struct Session {
    pub node: Rc<Node>,
    pub client: Client,
    pub stripes: Stripes,
    pub mirror: Mirror,
    /// The client has a bounded number of these under way.
    flush_requests: Mutex<mpsc::UnboundedReceiver<FlushRequest>>,
    ended: SetOnce<()>,
}

impl Session {
    pub async fn begin(node: Rc<Node>, config: Config) -> Result<Rc<Self>, Error> {
        // The hook runs on a thread of the client's, so it only passes the request on to this one.
        let (sender, flush_requests) = mpsc::unbounded_channel();
        let builder = Client::builder(config)
            .cache_capacity(LOCKS_PER_STRIPE * node.settings.stripes_max())
            .on_flush_deferred(move |flush, completion| _ = sender.send((flush, completion)));
        let client =
            tokio::task::spawn_blocking(|| builder.connect()).await.expect("it does not panic")?;
        tracing::info!(node = client.node(), session = %client.session(), "joined");
        Ok(Rc::new(Self {
            stripes: Stripes::new(node.settings.stripes_max()),
            mirror: Mirror::default(),
            flush_requests: Mutex::new(flush_requests),
            ended: SetOnce::new(),
            node,
            client,
        }))
    }

    /// Does the session's background work until it ends, and says how it did.
    pub async fn run(self: &Rc<Self>) -> Error {
        let cause = tokio::select! {
            cause = self.follow_notices() => cause,
            never = self.serve_flushes() => never,
            never = self.keep_mirroring() => never,
            never = self.flush_in_background() => never,
            never = self.clear_out_copies() => never,
        };
        let _ = self.ended.set(());
        cause
    }

    /// Hands over its duties as a backup, flushes, and closes the session.
    pub async fn leave(self: &Rc<Self>) -> Result<(), Error> {
        tokio::join!(self.resign_as_backup(), self.flush_oldest(0));
        self.client.close().await
    }

    /// Runs `work` unless the session ends first.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.ended.wait() => None,
            outcome = work => Some(outcome),
        }
    }

    /// Runs `work` in a task that ends with the session.
    pub fn spawn(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) + 'static) {
        let session = self.clone();
        tokio_uring::spawn(async move { session.unless_ended(work(&session)).await });
    }

    async fn follow_notices(self: &Rc<Self>) -> Error {
        loop {
            match self.client.next_notice().await {
                Ok(Notice::NodeFailed { node, session, .. }) => {
                    tracing::warn!(node, %session, "failed, and this node is its backup");
                    self.spawn(async move |this| this.inherit(session).await);
                }
                Ok(Notice::KnowledgeLost { node, session, .. }) => {
                    tracing::error!(node, %session, "the lock server has lost track of this failure's marks");
                }
                Ok(Notice::InheritedRecalled { lock, .. }) => {
                    tracing::debug!(%lock, "recalled: someone waits for an inherited lock");
                }
                Ok(Notice::Jeopardy) => tracing::warn!("in jeopardy; I/O waits"),
                Ok(Notice::Resumed) => tracing::info!("resumed"),
                Ok(_) => {}
                Err(cause) => return cause,
            }
        }
    }

    async fn serve_flushes(self: &Rc<Self>) -> Error {
        let mut requests = self.flush_requests.lock().await;
        while let Some((flush, completion)) = requests.recv().await {
            self.spawn(async move |session| {
                match session.flush_for_release(flush.lock.halves().1).await {
                    Ok(()) => completion.succeed(),
                    Err(fenced) => completion.fail(fenced),
                }
            });
        }
        // The hook has gone with the session, and the notices will say how that ended.
        std::future::pending().await
    }
}
