//! One session of a node, and its background work. What it caches is good for that session only.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use futures_util::FutureExt;
use heirlock::mirror::Primary;
use heirlock::{Client, Config, Error, Inherited, LockId, Member, Notice, SessionId};
use tokio::sync::{Notify, SetOnce, mpsc};
use tokio::time::sleep;

use super::cache::Cache;
use super::idle::{IDLE_TIME, Idle};
use super::mirror::{Mirror, Tag};
use super::report::STORE;
use super::{Node, Presence};
use crate::reference::rpc::{Answer, Call};

/// A lock is kept for so many bytes of the cache: they are small, and save a round trip.
const CACHE_BYTES_PER_LOCK: usize = 4096;
/// For how many times its patience the store must be away before a node gives way.
const GIVE_WAY_AFTER: u32 = 2;

pub struct Session {
    pub node: Rc<Node>,
    pub client: Client,
    pub cache: RefCell<Cache>,
    pub mirror: Mirror,
    pub idle: Idle,
    pub inherited: RefCell<HashMap<(SessionId, LockId), Inherited>>,
    pub members_changed: Notify,
    /// No backup is flushing for an earlier session of this node.
    pub is_recovered: SetOnce<()>,
    ended: SetOnce<()>,
}

impl Session {
    pub async fn begin(node: Rc<Node>, config: Config) -> Result<Rc<Self>, Error> {
        // The hook runs on a thread of the client's, so it only passes the request on to this one.
        // The client has a bounded number of these under way.
        let (sender, mut flushes) = mpsc::unbounded_channel();
        let builder = Client::builder(config)
            .cache_capacity(node.settings.cache_bytes / CACHE_BYTES_PER_LOCK)
            .on_flush_deferred(move |flush, completion| _ = sender.send((flush.lock, completion)));
        let client = builder.start().await?;
        tracing::info!(node = client.node(), session = %client.session(), "joined");
        node.counts.sessions.add(1);
        let mirror = Mirror::new(client.session(), node.settings.unflushed_max());
        let (cache, idle, inherited, members_changed, is_recovered, ended) = Default::default();
        let session = Rc::new(Self {
            node,
            client,
            cache,
            mirror,
            idle,
            inherited,
            members_changed,
            is_recovered,
            ended,
        });
        session.spawn(async move |this| {
            while let Some((lock, completion)) = flushes.recv().await {
                this.tell(|primary| primary.flush(lock, Tag::Hook(completion)));
            }
        });
        Ok(session)
    }

    /// Does the session's background work until it ends, and says how it did.
    pub async fn run(self: &Rc<Self>) -> Error {
        if let Err(error @ Error::Unsupported) =
            self.client.watch_members().and(self.client.watch_backup())
        {
            tracing::warn!(%error, "cannot follow the other nodes, nor tell a stale copy from a good one");
        }
        self.spawn(async |this| this.keep_mirroring().await);
        self.spawn(async |this| this.flush_by_the_clock().await);
        self.spawn(async |this| this.clean_idle_stripes().await);
        self.spawn(async |this| this.give_way_if_cut_off().await);
        self.spawn(async |this| this.drop_needless_copies().await);
        self.spawn(async |this| this.await_own_recovery().await);
        let cause = loop {
            match self.client.next_notice().await {
                Ok(notice) => self.handle_notice(notice),
                Err(cause) => break cause,
            }
        };
        let _ = self.ended.set(());
        self.mirror.link.take().inspect(|link| link.break_off("the session is over"));
        cause
    }

    /// Hands over its duties as a backup, flushes, and closes the session.
    pub async fn leave(self: &Rc<Self>) -> Result<(), Error> {
        let flushed = self.ask(|primary, tag| primary.sync(tag));
        self.unless_ended(async { tokio::join!(self.resign_as_backup(), flushed) }).await;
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
    pub fn spawn(self: &Rc<Self>, work: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let session = self.clone();
        tokio_uring::spawn(async move { session.unless_ended(work(&session)).await });
    }

    /// So a session that the list lacks has had any notice of its failure acted on.
    pub async fn members_after_notices(self: &Rc<Self>) -> Option<Vec<Member>> {
        let members = self.client.members().await.ok()?;
        while let Some(notice) = self.client.next_notice().now_or_never() {
            self.handle_notice(notice.ok()?);
        }
        Some(members)
    }

    fn handle_notice(self: &Rc<Self>, notice: Notice) {
        match notice {
            Notice::NodeFailed { node, session, naming, .. } => {
                tracing::warn!(node, %session, "failed, and this node is its backup");
                if self.node.settings.claims {
                    self.inherit(session, naming);
                }
            }
            Notice::KnowledgeLost { node, session, .. } => {
                tracing::error!(node, %session, "the lock server has lost track of this failure's marks");
            }
            Notice::InheritedRecalled { session, lock, .. } => {
                tracing::debug!(%lock, "recalled: someone waits for an inherited lock");
                self.tell_copies(|copies| copies.recalled(session, lock));
            }
            Notice::MemberLeft { session, .. } => {
                self.tell_copies(|copies| copies.left(session));
                self.members_changed.notify_waiters();
            }
            Notice::MemberJoined { .. } | Notice::MemberChanged { .. } => {
                self.members_changed.notify_waiters()
            }
            Notice::BackupAbsent { node, .. } if self.mirror.backup() == Some(node) => {
                self.mirror.link.borrow().iter().for_each(|it| it.break_off("it has no session"));
            }
            Notice::Jeopardy => tracing::warn!("in jeopardy; I/O waits"),
            Notice::Resumed => tracing::info!("resumed"),
            _ => {}
        }
    }

    async fn await_own_recovery(&self) {
        let is_waiting = |it: &Member| it.session == self.client.session() && it.is_being_recovered;
        loop {
            let change = self.members_changed.notified();
            match self.client.members().await {
                Ok(members) if members.iter().any(is_waiting) => change.await,
                Ok(_) | Err(Error::Unsupported) => break,
                Err(_) => return,
            }
        }
        let _ = self.is_recovered.set(());
    }

    async fn flush_by_the_clock(self: &Rc<Self>) {
        loop {
            sleep(self.node.settings.flush_interval).await;
            self.tell(Primary::start_storing);
        }
    }

    async fn clean_idle_stripes(&self) {
        loop {
            sleep(IDLE_TIME / 4).await;
            for stripe in self.idle.take_due() {
                match self.node.store.volume.lock(stripe) {
                    // If a writer is in the way, its flush notes the stripe again.
                    lock if self.mirror.is_clean(lock) => drop(self.client.clean(lock)),
                    _ => self.idle.note(stripe),
                }
            }
        }
    }

    /// A node that alone cannot reach the store would keep everyone from its stripes. It may give
    /// its session up if that loses nothing: it writes through, or its backup can flush for it.
    async fn give_way_if_cut_off(&self) {
        let Node { settings, store, waits, .. } = &*self.node;
        loop {
            sleep(settings.patience() / 4).await;
            let is_away = store.away_for() >= Some(GIVE_WAY_AFTER * settings.patience());
            let is_serving = matches!(*self.node.presence.borrow(), Presence::Serving(_));
            let is_reading = self.inherited.borrow().is_empty() && waits.longest(STORE).is_some();
            let is_in_the_way = is_serving && (self.mirror.unflushed_bytes() > 0 || is_reading);
            if is_away && is_in_the_way && (self.mirror.is_off() || self.backup_can_inherit().await)
            {
                tracing::warn!(
                    "the store is out of reach; giving up the session, so that others need not wait"
                );
                return self.client.abandon().await;
            }
        }
    }

    /// It dials anew, since a stream that has broken cannot end without the store.
    async fn backup_can_inherit(&self) -> bool {
        let Some((address, naming)) = self.mirror.named.borrow().clone() else { return false };
        let Ok(link) = self.node.dial(&address).await else { return false };
        let answer = link.call(&Call::CanInherit(self.client.session(), naming)).await;
        answer.is_ok_and(|it| it == Answer::DONE) && self.node.store.away_for().is_some()
    }
}
